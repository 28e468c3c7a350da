//! One client's connection, from the handshake to its close.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::activity::{Activity, Phase};
use super::socket::Socket;
use super::{Handler, Limits};

const MAX_HEAD: u32 = 64 << 10;
const MAX_STREAMS: u32 = 128;
/// How long an idle HTTP/2 client has to acknowledge that the connection is closing.
const GOODBYE: Duration = Duration::from_secs(1);

/// One port on one worker.
pub(super) struct Port<H> {
    handler: Arc<H>,
    http: Builder<TokioExecutor>,
    tls: Option<TlsAcceptor>,
    limits: Limits,
    draining: CancellationToken,
}

impl<H: Handler> Port<H> {
    pub(super) fn new(handler: H, tls: Option<TlsAcceptor>, limits: Limits, draining: CancellationToken) -> Self {
        let mut http = Builder::new(TokioExecutor::new());
        http.http1().max_header_size(MAX_HEAD as usize).header_read_timeout(None).writev(false);
        http.http2().max_header_list_size(MAX_HEAD).max_concurrent_streams(MAX_STREAMS);
        Self { handler: Arc::new(handler), http, tls, limits, draining }
    }

    pub(super) async fn serve(self: Arc<Self>, stream: TcpStream, peer: IpAddr, open: TaskTrackerToken) {
        let activity = Arc::new(Activity::new(open));
        let first_head_by = Instant::now() + self.limits.head_timeout;
        match &self.tls {
            None => self.speak_http(stream, peer, activity, first_head_by).await,
            // Boxed, so that plain connections do not carry the room for it.
            Some(tls) => {
                Box::pin(async {
                    let handshake = self.draining.run_until_cancelled(timeout_at(first_head_by, tls.accept(stream)));
                    if let Some(Ok(Ok(stream))) = handshake.await {
                        self.speak_http(stream, peer, activity, first_head_by).await;
                    }
                })
                .await;
            }
        }
    }

    async fn speak_http<S>(&self, stream: S, peer: IpAddr, activity: Arc<Activity>, first_head_by: Instant)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let client = Arc::new(self.handler.connected(peer.to_canonical()));
        let service = service_fn(|request| {
            let (in_flight, client) = (activity.begin(&request), Arc::clone(&client));
            async move { Ok::<_, Infallible>(H::call(client, request).await.map(|body| in_flight.with_body(body))) }
        });
        let socket = TokioIo::new(Socket::new(stream, Arc::clone(&activity)));
        let mut connection = pin!(self.http.serve_connection_with_upgrades(socket, service));

        // One timer serves every phase. It is moved only when it would fire too late, so a busy
        // connection hardly ever touches it.
        let mut timer = pin!(sleep_until(first_head_by));
        let mut draining = pin!(self.draining.cancelled());
        let (mut state, mut deadline) = (activity.state(), Some(first_head_by));
        let (mut closing, mut watching) = (false, false);
        poll_fn(|context| {
            loop {
                if connection.as_mut().poll(context).is_ready() {
                    return Poll::Ready(());
                }
                let (phase, progress) = activity.state();
                if (phase, progress) != std::mem::replace(&mut state, (phase, progress)) {
                    deadline = self.patience(phase, closing).map(|patience| Instant::now() + patience);
                }
                // A task's waker never changes, so both need to be polled only until they have it.
                let mut close = !closing && (!watching || self.draining.is_cancelled()) && draining.as_mut().poll(context).is_ready();
                if let Some(deadline) = deadline.filter(|&at| !watching || timer.is_elapsed() || at < timer.deadline()) {
                    timer.as_mut().reset(deadline);
                    if deadline <= Instant::now() || timer.as_mut().poll(context).is_ready() {
                        if closing || phase != Phase::Idle {
                            return Poll::Ready(());
                        }
                        close = true;
                    }
                }
                watching = true;
                if !close {
                    return Poll::Pending;
                }
                closing = true;
                connection.as_mut().graceful_shutdown();
                state.1 = state.1.wrapping_sub(1);
            }
        })
        .await;
    }

    fn patience(&self, phase: Phase, closing: bool) -> Option<Duration> {
        match phase {
            Phase::Head => Some(self.limits.head_timeout),
            Phase::Busy => None,
            Phase::Sending => Some(self.limits.stall_timeout),
            // While draining, the end of an answer may still be on its way to a slow reader.
            Phase::Idle if closing && !self.draining.is_cancelled() => Some(GOODBYE),
            Phase::Idle => Some(self.limits.idle_timeout),
        }
    }
}
