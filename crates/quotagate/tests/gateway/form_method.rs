//! A form's `_method` field counts like `?_method=`.

use crate::support::*;

const URL_ENCODED: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=b";
const PROTECTED: &str = "[[route]]\nmatch = 'DELETE /things/{id}'\nauth = 'required'\n";

fn form(gateway: &Gateway, path: &str, media_type: &str, body: Body) -> Call {
    gateway.post(path).header("content-type", media_type).body(body)
}

fn multipart(name: &str, value: &str) -> String {
    format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n--b--\r\n")
}

/// A body with no declared length.
fn chunked(text: &str) -> Body {
    let (mut sender, body) = streamed();
    let text = text.to_owned();
    tokio::spawn(async move {
        for piece in text.as_bytes().chunks(4000) {
            let _ = sender.send_data(piece.to_vec().into()).await;
        }
    });
    body
}

#[tokio::test]
async fn the_field_meets_the_auth_of_its_method() {
    let (gateway, upstream) = serve(PROTECTED).await;
    for request in [
        form(&gateway, "/things/1", URL_ENCODED, full("a=1&_method=DELETE")),
        form(&gateway, "/things/1", URL_ENCODED, chunked("%5Fmethod=delete")),
        form(&gateway, "/things/1", MULTIPART, full(multipart("_method", "DELETE"))),
        form(&gateway, "/things/1", URL_ENCODED, full("compressed")).header("content-encoding", "gzip"),
        gateway.post("/things/1").body(full("_method=DELETE")),
    ] {
        request.await.assert_problem(401, "unauthorized");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn the_field_meets_the_budget_of_its_method_and_other_forms_pass_unchanged() {
    let (gateway, _upstream) = serve(&budget("deletes", 1, "match = 'DELETE /things/{id}'")).await;
    let delete = || form(&gateway, "/things/1", URL_ENCODED, full("_method=DELETE"));
    assert_eq!(delete().await.assert_status(200).body, "_method=DELETE");
    delete().await.assert_refused_by("deletes");
    for (media_type, text) in [
        (URL_ENCODED, "_method=PUT".to_owned()),
        (URL_ENCODED, format!("payment_method=DELETE&a={}", "b".repeat(5000))),
        (MULTIPART, multipart("note", "_method=DELETE")),
    ] {
        for body in [full(text.clone()), chunked(&text)] {
            assert_eq!(form(&gateway, "/things/1", media_type, body).await.assert_status(200).body, text);
        }
    }
}

#[tokio::test]
async fn a_form_that_is_too_large_to_read_meets_every_method_and_arrives_whole() {
    let upstream = Upstream::new().await;
    let policy = budget("deletes", 2, "match = 'DELETE /things/{id}'");
    let gateway = Setup::new(&policy).flags(&["--max-body", "1MiB"]).start(&upstream.url()).await;
    let text = format!("a={}", "0123456789".repeat(120_000));
    for body in [full(text.clone()), chunked(&text)] {
        assert_eq!(form(&gateway, "/things/1", URL_ENCODED, body).await.assert_status(200).body, text);
    }
    form(&gateway, "/things/1", URL_ENCODED, full(text)).await.assert_refused_by("deletes");
}

#[tokio::test]
async fn a_form_is_streamed_where_no_other_method_would_change_the_verdict() {
    let policy = PROTECTED.to_owned() + &budget("uploads", 9, "match = 'POST /uploads'");
    let (gateway, upstream) = serve(&policy).await;
    for (count, path) in [(1, "/other"), (2, "/uploads")] {
        let (mut sender, body) = streamed();
        let response = form(&gateway, path, URL_ENCODED, body).spawn();
        sender.send_data("a=1".into()).await.unwrap();
        upstream.reached(count).await;
        drop(sender);
        response.await.unwrap().assert_status(200);
    }
}

#[tokio::test]
async fn a_form_that_breaks_off_is_not_passed_on_as_complete() {
    let (gateway, _upstream) = serve(&budget("deletes", 1, "match = 'DELETE /things/{id}'")).await;
    let head = "POST /things/1 HTTP/1.1\r\nhost: api\r\ntransfer-encoding: chunked\r\n\r\n";
    gateway.raw(&format!("{head}3\r\na=1\r\nnot a chunk\r\n")).await.answer().await.assert_status(400);
}
