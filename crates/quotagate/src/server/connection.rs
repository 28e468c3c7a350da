//! One client's connection, from the handshake to its close.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use http::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::activity::{Activity, Phase};
use super::drain::Drain;
use super::socket::Socket;
use super::{Handler, Limits, Shares};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MAX_HEAD: u32 = 64 << 10;
const MAX_STREAMS: u32 = 128;
/// h2 ends a connection whose unread frames, at 256 bytes each, pass half of its window. So that is far
/// larger than a stream's, which a burst of small gRPC messages may fill.
const STREAM_WINDOW: u32 = 256 << 10;
/// How long an idle client has to acknowledge that the connection is closing.
const GOODBYE: Duration = Duration::from_secs(1);

/// One port on one worker.
pub(super) struct Port<H> {
    pub(super) handler: Arc<H>,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) limits: Limits,
    pub(super) shares: Arc<Shares>,
    pub(super) draining: Arc<Drain>,
}

impl<H: Handler> Port<H> {
    pub(super) async fn serve(self: Arc<Self>, stream: TcpStream, peer: IpAddr, open: TaskTrackerToken) {
        let Some(place) = self.shares.take(peer, open) else { return };
        let activity = Arc::new(Activity::new(place));
        let first_head_by = Instant::now() + self.limits.head_timeout;
        let opening = timeout_at(first_head_by, self.open(stream, Arc::clone(&activity)));
        let Some(Ok(Ok((socket, is_http2)))) = self.draining.token.run_until_cancelled(opening).await else {
            return;
        };

        let client = Arc::new(self.handler.connected(peer.to_canonical()));
        let service = service_fn(|request| {
            let in_flight = activity.begin(&request);
            // hyper would copy the future itself several times, and keep room for it while idle.
            Box::pin(H::call(Arc::clone(&client), request))
                .map(|response| Ok::<_, Infallible>(response.map(|body| in_flight.with_body(body))))
        });
        if is_http2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.max_header_list_size(MAX_HEAD).max_concurrent_streams(MAX_STREAMS);
            http.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(32 * STREAM_WINDOW);
            let mut connection = Box::pin(http.serve_connection(TokioIo::new(socket), service));
            self.drive(connection.as_mut(), http2::Connection::graceful_shutdown, &activity, first_head_by)
                .await;
        } else {
            let mut http = http1::Builder::new();
            http.max_header_size(MAX_HEAD as usize).header_read_timeout(None).writev(false);
            let connection = pin!(http.serve_connection(TokioIo::new(socket), service).with_upgrades());
            let ending = self.drive(
                connection,
                http1::UpgradeableConnection::graceful_shutdown,
                &activity,
                first_head_by,
            );
            match ending.await {
                Some(Err(error)) if error.is_parse_too_large() => {
                    H::unreadable(&client, StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
                }
                Some(Err(error)) if error.is_parse() => H::unreadable(&client, StatusCode::BAD_REQUEST),
                _ => {}
            }
        }
    }

    /// Shakes hands, and finds out whether the client speaks HTTP/2.
    async fn open(&self, stream: TcpStream, activity: Arc<Activity>) -> io::Result<(Socket, bool)> {
        let stream = match &self.tls {
            None => Either::Left(stream),
            Some(tls) => Either::Right(Box::new(Box::pin(tls.accept(stream)).await?)),
        };
        let mut socket = Socket::new(stream, activity);
        let is_http2 = socket.starts_with(HTTP2_PREFACE).await?;
        Ok((socket, is_http2))
    }

    /// Runs a connection until it ends or runs out of patience, and closes it gracefully when it has
    /// been idle too long or the server drains.
    async fn drive<C: Future>(
        &self,
        mut connection: Pin<&mut C>,
        close: fn(Pin<&mut C>),
        activity: &Activity,
        first_head_by: Instant,
    ) -> Option<C::Output> {
        let mut timer = pin!(sleep_until(first_head_by));
        let (mut state, mut deadline) = (activity.state(), Some(first_head_by));
        // A task keeps its waker, so the timer needs polling only until it has it.
        let (mut timer_has_waker, mut closing) = (false, false);
        let mut draining = pin!(self.draining.begun());
        poll_fn(|context| {
            loop {
                if let Poll::Ready(ending) = connection.as_mut().poll(context) {
                    return Poll::Ready(Some(ending));
                }
                let (phase, progress) = activity.state();
                if (phase, progress) != std::mem::replace(&mut state, (phase, progress)) {
                    deadline = self.patience(phase, activity).map(|patience| Instant::now() + patience);
                }
                // One timer serves every phase. It is moved only when it has fired or would fire too
                // late, so a busy connection hardly ever touches it.
                let expired = deadline.is_some_and(|deadline| {
                    if timer_has_waker && !timer.is_elapsed() && deadline >= timer.deadline() {
                        return false;
                    }
                    if deadline != timer.deadline() {
                        timer.as_mut().reset(deadline);
                    }
                    timer_has_waker = timer.as_mut().poll(context).is_pending();
                    timer.is_elapsed()
                });
                if expired && phase == Phase::Busy {
                    deadline = Some(Instant::now() + self.limits.stall_timeout);
                    continue;
                }
                if expired && (closing || phase != Phase::Idle) {
                    return Poll::Ready(None);
                }
                if !expired && (closing || draining.as_mut().poll(context).is_pending()) {
                    return Poll::Pending;
                }
                closing = true;
                close(connection.as_mut());
                if expired {
                    deadline = Some(Instant::now() + GOODBYE);
                }
            }
        })
        .await
    }

    fn patience(&self, phase: Phase, activity: &Activity) -> Option<Duration> {
        match phase {
            Phase::Head => Some(self.limits.head_timeout),
            // An HTTP/2 stream has a task of its own, and can stall without waking the connection.
            Phase::Busy => activity.is_multiplexed().then_some(self.limits.stall_timeout),
            Phase::Sending => Some(self.limits.stall_timeout),
            Phase::Idle => Some(self.limits.idle_timeout),
        }
    }
}
