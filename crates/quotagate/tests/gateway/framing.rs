//! Where one message ends and the next begins, whatever a caller sends.

use crate::support::*;

const GET: &str = "GET /next HTTP/1.1\r\nhost: api\r\n\r\n";

fn post(lines: &str, body: &str) -> String {
    format!("POST /first HTTP/1.1\r\nhost: api\r\n{lines}\r\n\r\n{body}")
}

#[tokio::test]
async fn unclear_framing_gets_400_and_a_closed_connection() {
    let (gateway, upstream) = serve("").await;
    for request in [
        post("content-length: 3\r\ncontent-length: 4", "abcd"),
        post("content-length: -1", ""),
        post("content-length: +3", "abc"),
        post("content-length: 99999999999999999999999", ""),
        post("content-length : 3", "abc"),
        post("transfer-encoding: chunked, gzip", "0\r\n\r\n"),
        post("x-folded: a\r\n b", ""),
        "POST / HTTP/1.0\r\nhost: api\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n".to_owned(),
        "\u{1}\u{2} not http\r\n\r\n".to_owned(),
    ] {
        let mut caller = gateway.raw(&format!("{request}{GET}")).await;
        assert_eq!(caller.answer().await.status, 400, "{request:?}");
        caller.assert_closed().await;
    }
    assert_eq!(upstream.count(), 0);
    gateway.get("/").await.assert_status(200);
}

#[tokio::test]
async fn a_length_beside_chunking_ends_the_connection() {
    let (gateway, upstream) = serve("").await;
    for lines in
        ["content-length: 4\r\ntransfer-encoding: chunked", "transfer-encoding: chunked\r\ncontent-length: 4"]
    {
        let mut caller = gateway.raw(&(post(lines, "3\r\nabc\r\n0\r\n\r\n") + GET)).await;
        let response = caller.answer().await;
        assert!(response.status == 400 || response.body == "abc", "{response:#?}");
        caller.assert_closed().await;
    }
    assert!(
        upstream.seen().iter().all(|seen| seen.uri == "/first" && seen.header("content-length") != Some("4"))
    );
}

#[tokio::test]
async fn an_unknown_transfer_coding_gets_501() {
    let (gateway, upstream) = serve("").await;
    for lines in
        ["transfer-encoding: rot13, chunked", "transfer-encoding: rot13\r\ntransfer-encoding: chunked"]
    {
        gateway.raw(&post(lines, "0\r\n\r\n")).await.answer().await.assert_problem(501, "not_implemented");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_broken_chunk_is_the_callers_fault() {
    let (gateway, _upstream) = serve("").await;
    let mut caller = gateway.raw(&post("transfer-encoding: chunked", "3\r\nabc\r\nzz\r\n")).await;
    if let Some(response) = caller.answer_or_close().await {
        response.assert_problem(400, "bad_request");
        caller.assert_closed().await;
    }
    assert_eq!(gateway.get("/").await.body, "ok");
}

#[tokio::test]
async fn a_missing_repeated_or_invalid_host_gets_400() {
    let (gateway, upstream) = serve("").await;
    for lines in
        ["", "host: a.test\r\nhost: b.test\r\n", "host: a b\r\n", "host: a.test/b\r\n", "host: u@a.test\r\n"]
    {
        let response = gateway.raw(&format!("GET / HTTP/1.1\r\n{lines}\r\n")).await.answer().await;
        assert_eq!(response.status, 400, "{lines:?}");
        response.assert_problem(400, "bad_request");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn http_1_0_needs_no_host() {
    let (gateway, upstream) = serve("").await;
    assert_eq!(gateway.raw("GET / HTTP/1.0\r\n\r\n").await.answer().await.assert_status(200).body, "ok");
    assert!(upstream.last().header("host").is_some());
}

#[tokio::test]
async fn a_body_keeps_its_framing_whatever_the_method_or_connection_header() {
    let (gateway, upstream) = serve("").await;
    let chunks = format!("{:x}\r\n{GET}\r\n0\r\n\r\n", GET.len());
    for framing in [
        format!("transfer-encoding: chunked\r\n\r\n{chunks}"),
        format!("connection: content-length\r\ncontent-length: {}\r\n\r\n{GET}", GET.len()),
    ] {
        let response =
            gateway.raw(&format!("GET /first HTTP/1.1\r\nhost: api\r\n{framing}")).await.answer().await;
        assert_eq!(response.body, GET, "{framing:?}");
    }
    assert!(upstream.seen().iter().all(|seen| seen.uri == "/first"));
}

#[tokio::test]
async fn a_refused_requests_body_is_never_read_as_a_request() {
    let (gateway, upstream) = serve(&budget("writes", 1, r#"match = ["POST /first"]"#)).await;
    gateway.post("/first").await.assert_status(200);
    let hidden = "GET /hidden HTTP/1.1\r\nhost: api\r\n\r\n";
    let mut caller = gateway.raw(&(post(&format!("content-length: {}", hidden.len()), hidden) + GET)).await;
    caller.answer().await.assert_refused_by("writes");
    if let Some(response) = caller.answer_or_close().await {
        response.assert_status(200);
        assert_eq!(upstream.last().uri, "/next");
    }
    assert!(upstream.seen().iter().all(|seen| seen.uri != "/hidden"));
}

#[tokio::test]
async fn pipelined_requests_are_each_counted_and_answered_in_order() {
    let (gateway, _upstream) = serve(&budget("api", 2, "")).await;
    let mut caller =
        gateway.raw(&(post("content-length: 3", "one") + &post("content-length: 3", "two") + GET)).await;
    assert_eq!(caller.answer().await.body, "one");
    assert_eq!(caller.answer().await.body, "two");
    caller.answer().await.assert_refused_by("api");
}

#[tokio::test]
async fn a_response_to_head_has_its_length_and_no_body() {
    let (gateway, _upstream) = serve(&budget("api", 1, "")).await;
    let head = "HEAD / HTTP/1.1\r\nhost: api\r\n\r\n";
    let mut caller = gateway.raw(&format!("{head}{head}{GET}")).await;
    assert_mentions(&caller.head().await, &["http/1.1 200", "content-length: 2\r\n"]);
    assert!(caller.head().await.starts_with("http/1.1 429"));
    assert!(caller.head().await.starts_with("http/1.1 429"));
}

#[tokio::test]
async fn expect_gets_a_go_ahead_or_the_refusal_at_once() {
    let (gateway, _upstream) = serve(&budget("api", 1, "")).await;
    let request = post("expect: 100-continue\r\ncontent-length: 3", "");
    let mut caller = gateway.raw(&request).await;
    caller.answer().await.assert_status(100);
    caller.send("abc").await;
    assert_eq!(caller.answer().await.assert_status(200).body, "abc");
    gateway.raw(&request).await.answer().await.assert_refused_by("api");
}
