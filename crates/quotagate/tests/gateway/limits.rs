//! The stated limits on size, time, connections and memory.

use std::net::Ipv4Addr;
use std::time::Duration;

use crate::support::*;

const GET: &str = "GET / HTTP/1.1\r\nhost: api\r\n\r\n";

async fn serve_with(flags: &[&str]) -> (Gateway, Upstream) {
    Setup::new("").flags(flags).serve().await
}

/// Checks that the gateway hangs up, with a 408 or without.
async fn assert_timed_out(mut caller: Raw) {
    if let Some(response) = caller.answer_or_close().await {
        response.assert_status(408);
        caller.assert_closed().await;
    }
}

#[tokio::test]
async fn a_head_may_be_64_kib() {
    let (gateway, upstream) = serve("").await;
    for (kib, status) in [(63, 200), (65, 431), (1024, 431)] {
        let request = format!("GET / HTTP/1.1\r\nhost: api\r\nx-padding: {}\r\n\r\n", "x".repeat(kib << 10));
        assert_eq!(gateway.raw(&request).await.answer().await.status, status, "{kib} KiB");
    }
    for (kib, status) in [(63, 200), (65, 431)] {
        let call = gateway.get("/").header("x-padding", &"x".repeat(kib << 10));
        assert_eq!(gateway.connect(Protocol::Http2).await.send(call).await.status, status, "{kib} KiB");
    }
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_head_may_have_100_headers() {
    let (gateway, _upstream) = serve("").await;
    for (fields, status) in [(90, 200), (100, 431), (5000, 431)] {
        let request = format!("GET / HTTP/1.1\r\nhost: api\r\n{}\r\n", "x: x\r\n".repeat(fields));
        assert_eq!(gateway.raw(&request).await.answer().await.status, status, "{fields} fields");
    }
}

#[tokio::test]
async fn a_head_that_never_ends_is_cut_off() {
    let (gateway, _upstream) = serve_with(&["--head-timeout", "1s"]).await;
    let mut callers = Vec::new();
    for start in ["", "GET / HTTP/1.1\r\nhost:", "PRI * HTTP/2.0\r\n"] {
        callers.push(gateway.raw(start).await);
    }
    let mut second_request = gateway.raw(GET).await;
    second_request.answer().await.assert_status(200);
    second_request.send("GET / HT").await;
    callers.push(second_request);
    for caller in callers {
        assert_timed_out(caller).await;
    }
}

#[tokio::test]
async fn trickling_a_head_buys_no_time() {
    let (gateway, _upstream) = serve_with(&["--head-timeout", "500ms"]).await;
    let mut caller = gateway.raw("GET / HTTP/1.1\r\nx-padding: ").await;
    let cut_off = until("the gateway to hang up", async || !caller.send("x").await);
    tokio::time::timeout(Duration::from_secs(9), cut_off).await.expect("sooner than the default of 10 s");
}

#[tokio::test]
async fn the_head_timeout_spares_a_connection_between_requests() {
    let (gateway, _upstream) = serve_with(&["--head-timeout", "1s"]).await;
    let mut caller = gateway.raw(GET).await;
    caller.answer().await.assert_status(200);
    tokio::time::sleep(Duration::from_millis(1500)).await;
    caller.send(GET).await;
    caller.answer().await.assert_status(200);
}

#[tokio::test]
async fn idle_connections_are_closed_and_waiting_ones_are_not() {
    let (gateway, upstream) = serve_with(&["--idle-timeout", "500ms", "--stall-timeout", "500ms"]).await;
    let waiting = gateway.get("/").held().spawn();
    upstream.reached(1).await;
    let mut http2 = gateway.connect(Protocol::Http2).await;
    http2.send(gateway.get("/")).await.assert_status(200);
    let mut http1 = gateway.raw(GET).await;
    http1.answer().await.assert_status(200);

    http1.assert_closed().await;
    until("HTTP/2 to close", async || matches!(&http2, Connection::Http2(sender) if sender.is_closed()))
        .await;
    upstream.release();
    waiting.await.unwrap().assert_status(200);
}

#[tokio::test]
async fn a_caller_that_stops_sending_its_body_is_cut_off() {
    let (gateway, _upstream) = serve_with(&["--stall-timeout", "300ms"]).await;
    assert_timed_out(gateway.raw("POST / HTTP/1.1\r\nhost: api\r\ncontent-length: 10\r\n\r\nhalf").await)
        .await;

    let (_never_sends, body) = streamed();
    let mut connection = gateway.connect(Protocol::Http2).await;
    connection.send(gateway.post("/").body(body)).await.assert_problem(408, "request_timeout");
}

#[tokio::test]
async fn a_caller_that_stops_reading_lets_go_of_the_upstream() {
    let upstream = RawUpstream::new().await;
    let gateway = Setup::new("").flags(&["--stall-timeout", "300ms"]).start(&upstream.url()).await;
    let endless = "HTTP/1.1 200 OK\r\ncontent-length: 1000000000000\r\n\r\n";
    let piece = vec![b'x'; 1 << 20];

    let _http1 = gateway.raw(GET).await;
    let mut server = upstream.reply(endless).await;
    until("the HTTP/1 call to end", async || !server.send(&piece).await).await;

    let mut connection = gateway.connect(Protocol::Http2).await;
    let (_unread, mut server) = tokio::join!(connection.begin(gateway.get("/")), upstream.reply(endless));
    until("the HTTP/2 call to end", async || !server.send(&piece).await).await;
}

#[tokio::test]
async fn a_connection_past_the_cap_is_rejected_until_there_is_room() {
    let (gateway, upstream) = serve_with(&["--max-connections", "2", "--workers", "1"]).await;
    let busy = [(); 2].map(|()| gateway.get("/").held().header("connection", "close").spawn());
    upstream.reached(2).await;
    let status = async || gateway.raw(GET).await.answer_or_close().await.map(|response| response.status);
    assert!(matches!(status().await, None | Some(503)));
    upstream.release();
    for call in busy {
        call.await.unwrap().assert_status(200);
    }
    until("room for a connection", async || status().await == Some(200)).await;
}

#[tokio::test]
async fn one_address_cannot_take_every_connection() {
    let (gateway, _upstream) =
        serve_with(&["--max-connections-per-address", "2", "--trust-proxy", "127.0.0.9"]).await;
    let served_from = async |host: u8| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, host], 0).into()).unwrap();
        let mut caller = Raw(tokio::io::BufReader::new(socket.connect(gateway.address()).await.unwrap()));
        caller.send(GET).await;
        caller.answer_or_close().await.map(|_| caller)
    };
    let mut held = Vec::new();
    for host in [2, 2, 3, 9, 9, 9] {
        held.push(served_from(host).await.expect("within its share, or a trusted proxy"));
    }
    assert!(served_from(2).await.is_none());
    held.remove(0);
    until("room for the address", async || served_from(2).await.is_some()).await;
}

#[tokio::test]
async fn http2_streams_are_capped() {
    const SETTINGS: u8 = 4;
    const MAX_CONCURRENT_STREAMS: [u8; 2] = [0, 3];
    let (gateway, _upstream) = serve("").await;
    let mut caller = gateway.raw("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\u{4}\0\0\0\0\0").await;
    let frame = caller.read_exactly(9).await;
    assert_eq!(frame[3], SETTINGS);
    let settings = caller.read_exactly(frame[2].into()).await;
    let cap = settings.chunks(6).find_map(|setting| setting.strip_prefix(&MAX_CONCURRENT_STREAMS)).unwrap();
    assert!((100..=1000).contains(&u32::from_be_bytes(cap.try_into().unwrap())));
}

#[tokio::test]
async fn a_flood_of_addresses_neither_frees_a_spent_caller_nor_shuts_out_newcomers() {
    // 40 counters an address, so that 2,000 addresses need far more than the cap.
    let policy: String = (0..40).map(|number| budget(&format!("b{number}"), 3, "")).collect();
    let flags = ["--trust-proxy", "1", "--counter-memory", "1MiB"];
    let (gateway, _upstream) = Setup::new(&policy).flags(&flags).serve().await;
    let mut connection = gateway.connect(Protocol::Http1).await;
    let mut send = async |number: u32| {
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number);
        connection.send(gateway.get("/").caller(&address.to_string())).await
    };
    for status in [200, 200, 200, 429] {
        send(0).await.assert_status(status);
    }
    for newcomer in 1..=2000 {
        send(newcomer).await.assert_status(200);
    }
    send(0).await.assert_status(429);

    let mut forgotten = 0;
    for early in 1..=50 {
        forgotten += usize::from(send(early).await.remaining("b0") == 2);
    }
    assert!(forgotten > 0, "the flood never reached the cap");
}
