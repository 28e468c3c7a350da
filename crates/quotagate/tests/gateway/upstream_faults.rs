//! An upstream that is away, slow or broken.

use tokio::net::TcpSocket;

use crate::support::*;

const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

async fn serve_raw() -> (Gateway, RawUpstream) {
    let upstream = RawUpstream::new().await;
    (Setup::new("").flags(&["--workers", "1"]).start(&upstream.url()).await, upstream)
}

/// Leaves one connection in the gateway's pool, and gives the upstream's end of it.
async fn pooled_connection(gateway: &Gateway, upstream: &RawUpstream) -> Raw {
    let call = gateway.get("/warm-up").spawn();
    let server = upstream.reply(OK).await;
    call.await.unwrap().assert_status(200);
    server
}

#[tokio::test]
async fn an_absent_upstream_gets_502_until_it_is_back() {
    // Bound but not yet listening, so connections are refused and no one else can take the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    let gateway = Setup::new(&budget("api", 9, "")).start(&format!("http://{address}")).await;
    let response = gateway.get("/").await;
    assert_eq!(response.assert_problem(502, "upstream_unreachable").remaining("api"), 9);
    assert!(!response.json().to_string().contains(&address), "the upstream's address is private");

    let upstream = RawUpstream(socket.listen(8).unwrap());
    pooled_connection(&gateway, &upstream).await;
}

#[tokio::test]
async fn a_broken_response_gets_502_and_its_connection_is_dropped() {
    let (gateway, upstream) = serve_raw().await;
    for reply in [
        "this is not HTTP\r\n\r\n",
        "HTTP/1.1 200 OK\r\ncontent-length: many\r\n\r\n",
        "HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab",
    ] {
        let call = gateway.get("/").spawn();
        let mut server = upstream.reply(reply).await;
        call.await.unwrap().assert_problem(502, "upstream_failed");
        server.assert_closed().await;
    }
}

#[tokio::test]
async fn a_response_with_both_framings_follows_its_chunks_or_gets_502() {
    let (gateway, upstream) = serve_raw().await;
    let call = gateway.get("/").spawn();
    let reply =
        "HTTP/1.1 200 OK\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n";
    let _server = upstream.reply(reply).await;
    let response = call.await.unwrap();
    assert!(response.status == 502 || response.body == "abc", "{response:#?}");
}

#[tokio::test]
async fn a_cut_off_answer_never_looks_complete() {
    let (gateway, upstream) = serve_raw().await;
    let mut caller = gateway.raw("GET / HTTP/1.1\r\nhost: api\r\n\r\n").await;
    let server = upstream.reply("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n").await;
    caller.read_through("half\r\n").await;
    drop(server);
    caller.assert_closed().await;
}

#[tokio::test]
async fn interim_and_close_delimited_answers_are_understood() {
    let (gateway, upstream) = serve_raw().await;
    let call = gateway.get("/").spawn();
    upstream.reply("HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\nHTTP/1.0 200 OK\r\n\r\nto the end").await;
    assert_eq!(call.await.unwrap().assert_status(200).body, "to the end");
}

#[tokio::test]
async fn the_first_matching_routes_timeout_gives_504_and_cancels_the_call() {
    let policy = r#"
        route = [
            { match = ["/slow/{*rest}"], except = ["/slow/allowed"], timeout = "300ms" },
            { match = ["/{*rest}"], timeout = "1h" },
        ]
    "#;
    let (gateway, upstream) = serve(policy).await;
    let allowed = gateway.get("/slow/allowed").held().spawn();
    upstream.reached(1).await;
    gateway.get("/slow/report").held().await.assert_problem(504, "upstream_timeout");
    until("the call to be cancelled", async || upstream.cancelled() == upstream.count() - 1).await;
    upstream.release();
    allowed.await.unwrap().assert_status(200);
}

#[tokio::test]
async fn a_get_is_retried_once_when_a_reused_connection_dies() {
    let (gateway, upstream) = serve_raw().await;
    let mut reused = pooled_connection(&gateway, &upstream).await;
    for (second_try, status, left) in [(OK, 200, 1198), ("junk\r\n\r\n", 502, 1197)] {
        let call = gateway.get("/again").spawn();
        assert!(reused.head().await.starts_with("get /again"));
        drop(reused);
        reused = upstream.reply(second_try).await;
        assert_eq!(call.await.unwrap().assert_status(status).remaining("default"), left);
    }
}

#[tokio::test]
async fn a_request_that_may_have_run_is_not_called_unsent_when_its_retry_finds_no_upstream() {
    let (gateway, upstream) = serve_raw().await;
    let mut reused = pooled_connection(&gateway, &upstream).await;
    let call = gateway.call("DELETE /").spawn();
    reused.head().await;
    drop((upstream, reused));
    call.await.unwrap().assert_problem(502, "upstream_failed");
}

#[tokio::test]
async fn a_request_that_may_have_run_is_not_called_unsent_on_http2_either() {
    const HEADERS_FRAME: u8 = 1;
    let upstream = RawUpstream::new().await;
    let gateway = Setup::new("").flags(&["--upstream-http2"]).start(&upstream.url()).await;
    let call = gateway.call("DELETE /").spawn();
    let mut server = upstream.accept().await;
    server.read_through("SM\r\n\r\n").await;
    loop {
        let frame = server.read_exactly(9).await;
        server.read_exactly(u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize).await;
        if frame[3] == HEADERS_FRAME {
            break;
        }
    }
    drop((upstream, server));
    call.await.unwrap().assert_problem(502, "upstream_failed");
}

#[tokio::test]
async fn a_responses_head_may_have_100_headers() {
    let (gateway, upstream) = serve_raw().await;
    for (fields, status) in [(85, 200), (1000, 502)] {
        let call = gateway.get("/").spawn();
        let padding = "x-padding: x\r\n".repeat(fields);
        upstream
            .reply(&format!("HTTP/1.1 200 OK\r\n{padding}connection: close\r\ncontent-length: 0\r\n\r\n"))
            .await;
        call.await.unwrap().assert_status(status);
    }
}

#[tokio::test]
async fn a_post_or_a_request_with_a_body_is_never_retried() {
    let (gateway, upstream) = serve_raw().await;
    for call in [gateway.post("/"), gateway.call("PUT /").body(full("payload"))] {
        let mut reused = pooled_connection(&gateway, &upstream).await;
        let call = call.spawn();
        reused.head().await;
        drop(reused);
        // A retry would wait for a response that never comes.
        call.await.unwrap().assert_problem(502, "upstream_failed");
    }
}

#[tokio::test]
async fn a_get_on_a_fresh_connection_is_not_retried() {
    let (gateway, upstream) = serve_raw().await;
    let call = gateway.get("/").spawn();
    upstream.reply("").await;
    call.await.unwrap().assert_problem(502, "upstream_failed");
}

#[tokio::test]
async fn an_idle_connection_that_the_upstream_closed_fails_no_request() {
    let (gateway, upstream) = serve_raw().await;
    let mut idle = pooled_connection(&gateway, &upstream).await;
    tokio::io::AsyncWriteExt::shutdown(&mut idle.0).await.unwrap();
    idle.assert_closed().await;
    let call = gateway.post("/").spawn();
    let _server = upstream.reply(OK).await;
    call.await.unwrap().assert_status(200);
}
