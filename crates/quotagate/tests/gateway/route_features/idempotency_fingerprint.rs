//! Which requests under one `Idempotency-Key` are the same.

use std::io::Write;

use super::*;

const ON: &str = "[[route]]\nidempotency = true\n";

#[tokio::test]
async fn callers_who_share_an_address_cookies_or_an_application_key_never_share_a_response() {
    let (gateway, upstream) = serve(ON).await;
    let cases = [
        (("user-agent", "same"), "x-auth-token"),
        (("user-agent", "same"), "x-tenant-id"),
        (("cookie", "theme=dark"), "x-auth-token"),
        (("cookie", "theme=dark"), "x-customer"),
        (("x-api-key", "application"), "x-user-token"),
    ];
    for (number, ((shared, value), own)) in cases.into_iter().enumerate() {
        let call = || create(&gateway, &number.to_string()).header(shared, value).json(&json!({}));
        call().header(own, "ada").await.assert_status(200);
        for other in [call().header(own, "bob"), call().header(own, "ada").header(own, "bob"), call()] {
            other.await.assert_problem(422, "idempotency_key_reused");
        }
        assert!(is_replay(&call().header(own, "ada").await), "{own}");
    }
    assert_eq!(upstream.count(), cases.len());
}

#[tokio::test]
async fn another_caller_is_refused_while_the_first_request_runs() {
    let (gateway, upstream) = serve(ON).await;
    let call = |token| create(&gateway, "k").held().header("x-auth-token", token);
    let first = call("ada").spawn();
    upstream.reached(1).await;
    call("bob").await.assert_problem(422, "idempotency_key_reused");
    call("ada").await.assert_problem(503, "idempotency_unavailable");
    upstream.release();
    first.await.unwrap().assert_status(200);
}

#[tokio::test]
async fn a_retry_may_change_harmless_headers_their_order_and_the_protocol() {
    let (gateway, upstream) = serve_behind_proxy(ON).await;
    let call = |attempt| with_harmless_headers(create(&gateway, "k").caller("192.0.2.1"), attempt);
    call(1).header("x-one", "1").header("x-two", "2").json(&json!({})).await.assert_status(200);
    let retry = call(2).header("x-two", "2").header("x-one", "1").json(&json!({}));
    assert!(is_replay(&gateway.connect(Protocol::Http2).await.send(retry).await));
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_retry_may_change_what_its_credential_or_the_policy_makes_irrelevant() {
    let (gateway, upstream) = serve(&everywhere("idempotency = { ignore_headers = [\"X-Attempt\"] }")).await;
    let key = gateway.key("ada").await;
    let cases = [
        (("user-agent", "anonymous"), "x-attempt"),
        (("x-api-key", &*key.secret), "x-auth-token"),
        (("x-api-key", "theirs"), "x-timestamp"),
        (("x-api-key", "theirs"), "x-signature"),
        (("x-api-key", "theirs"), "cookie"),
    ];
    for ((name, value), changed) in cases {
        let call = |attempt| create(&gateway, changed).header(name, value).header(changed, attempt);
        call("n=1").await.assert_status(200);
        assert!(is_replay(&call("n=2").await), "{changed}");
    }
    assert_eq!(upstream.count(), cases.len());
}

#[tokio::test]
async fn an_upload_is_the_same_under_a_new_boundary() {
    let (gateway, upstream) = serve(ON).await;
    let upload = |boundary: &str, file: &str, content: &str| {
        let part =
            format!("Content-Disposition: form-data; name=\"f\"; filename=\"{file}\"\r\n\r\n{content}");
        create(&gateway, "k")
            .header("content-type", &format!("multipart/form-data; boundary={boundary}"))
            .body(full(format!("--{boundary}\r\n{part}\r\n--{boundary}--\r\n")))
    };
    let first = upload("0f3a", "a.txt", "one").await;
    let retry = upload("----Longer9c1d", "a.txt", "one").await;
    assert_eq!((retry.status, is_replay(&retry), &retry.body), (200, true, &first.body));
    for other in [upload("0f3a", "a.txt", "two"), upload("77", "b.txt", "one")] {
        other.await.assert_problem(422, "idempotency_key_reused");
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_body_is_the_same_when_it_is_compressed_at_another_time() {
    let (gateway, _upstream) = serve(ON).await;
    let compressed = |time, content: &str| {
        let mut gzip = flate2::GzBuilder::new().mtime(time).write(Vec::new(), flate2::Compression::fast());
        gzip.write_all(content.as_bytes()).unwrap();
        create(&gateway, "k").header("content-encoding", "gzip").body(full(gzip.finish().unwrap()))
    };
    compressed(1, "one").await.assert_status(200);
    assert!(is_replay(&compressed(2, "one").await));
    compressed(1, "two").await.assert_problem(422, "idempotency_key_reused");
}
