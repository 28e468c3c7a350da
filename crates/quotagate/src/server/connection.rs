//! One client's connection, from the handshake to its close.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use http::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::activity::Activity;
use super::connection_caps::ConnectionCaps;
use super::drain::Drain;
use super::handler::Handler;
use super::limits::Limits;
use super::socket::Socket;
use super::timer::ConnectionTimer;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MAX_HEAD: u32 = 64 << 10;
const MAX_STREAMS: u32 = 128;
/// h2 counts each unread frame as 256 bytes, and ends a connection when they pass half of its window. A burst
/// of small gRPC messages can fill a stream's window, so the connection's window is 32 times as large.
const STREAM_WINDOW: u32 = 256 << 10;

/// One port on one worker.
pub(super) struct Port<H> {
    pub(super) handler: Arc<H>,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) limits: Limits,
    pub(super) caps: Arc<ConnectionCaps>,
    pub(super) draining: Arc<Drain>,
}

impl<H: Handler> Port<H> {
    pub(super) async fn serve(self: Arc<Self>, stream: TcpStream, peer: IpAddr, open: TaskTrackerToken) {
        let Some(permit) = self.caps.take(peer, open) else { return };
        let activity = Arc::new(Activity::new(permit));
        let first_head_by = Instant::now() + self.limits.head_timeout;
        let opening = timeout_at(first_head_by, self.open(stream, Arc::clone(&activity)));
        let Some(Ok(Ok((socket, is_http2)))) = self.draining.token.run_until_cancelled(opening).await else {
            return;
        };

        let client = Arc::new(self.handler.connected(peer.to_canonical()));
        let service = service_fn(|request| {
            let in_flight = activity.begin(&request);
            // Without the box, hyper would copy the future several times, and keep memory for it while idle.
            Box::pin(H::call(Arc::clone(&client), request))
                .map(|response| Ok::<_, Infallible>(response.map(|body| in_flight.with_body(body))))
        });
        let timer = ConnectionTimer {
            limits: &self.limits,
            activity: &activity,
            draining: &self.draining,
            first_head_by,
        };
        if is_http2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.max_header_list_size(MAX_HEAD).max_concurrent_streams(MAX_STREAMS);
            http.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(32 * STREAM_WINDOW);
            let mut connection = Box::pin(http.serve_connection(TokioIo::new(socket), service));
            timer.run(connection.as_mut(), http2::Connection::graceful_shutdown).await;
        } else {
            let mut http = http1::Builder::new();
            http.max_header_size(MAX_HEAD as usize).header_read_timeout(None).writev(false);
            let connection = pin!(http.serve_connection(TokioIo::new(socket), service).with_upgrades());
            match timer.run(connection, http1::UpgradeableConnection::graceful_shutdown).await {
                Some(Err(error)) if error.is_parse_too_large() => {
                    H::unreadable(&client, StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
                }
                Some(Err(error)) if error.is_parse() => H::unreadable(&client, StatusCode::BAD_REQUEST),
                _ => {}
            }
        }
    }

    /// Does the TLS handshake, and finds out whether the client speaks HTTP/2.
    async fn open(&self, stream: TcpStream, activity: Arc<Activity>) -> io::Result<(Socket, bool)> {
        let stream = match &self.tls {
            None => Either::Left(stream),
            Some(tls) => Either::Right(Box::new(Box::pin(tls.accept(stream)).await?)),
        };
        let mut socket = Socket::new(stream, activity);
        let is_http2 = socket.starts_with(HTTP2_PREFACE).await?;
        Ok((socket, is_http2))
    }
}
