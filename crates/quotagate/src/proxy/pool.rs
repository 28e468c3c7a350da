//! One worker's connections to the upstream.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};

use super::delivery::Delivery;
use super::spare::Spare;
use super::upload::Upload;
use super::upstream::Upstream;

/// An idle connection is closed after one or two of these. Servers close theirs after as little as five
/// seconds, and a POST that met such a close could not be repeated.
const IDLE_ROUND: Duration = Duration::from_secs(2);

/// An HTTP/1 connection. It carries a timer, because moving one on is far cheaper than making one.
pub(super) struct Link {
    sender: http1::SendRequest<Upload>,
    pub(super) timer: Pin<Box<Sleep>>,
}

pub(super) trait Answering:
    Future<Output = Result<Response<Incoming>, TrySendError<Request<Upload>>>>
{
}
impl<F: Future<Output = Result<Response<Incoming>, TrySendError<Request<Upload>>>>> Answering for F {}

/// A request that is on its way.
pub(super) struct Sent<F> {
    pub(super) answer: F,
    pub(super) link: Link,
    pub(super) spare: Spare,
    pub(super) deadline: Instant,
}

pub(super) enum Failure {
    /// No connection could be made.
    Unreachable(std::io::Error),
    Failed(hyper::Error),
}

pub(super) struct Pool {
    pub(super) upstream: Arc<Upstream>,
    /// The most recently used last, each with whether it has been used in this round.
    idle: Mutex<Vec<(Link, bool)>>,
    multiplexed: tokio::sync::Mutex<Option<http2::SendRequest<Upload>>>,
}

impl Pool {
    pub(super) fn start(upstream: Arc<Upstream>) -> Arc<Self> {
        let pool = Arc::new(Self { upstream, idle: Mutex::default(), multiplexed: None.into() });
        tokio::spawn(close_idle(Arc::downgrade(&pool)));
        pool
    }

    /// The usual case, with no allocation for its future: sends at once on a kept connection, if there
    /// is one and the request is of the kind that can be sent again.
    pub(super) fn send_at_once(
        &self,
        request: &mut Option<Request<Upload>>,
        timeout: Duration,
    ) -> Option<Sent<impl Answering + use<>>> {
        let spare = Spare::of(request.as_ref()?)?;
        let mut link = self.take_idle()?;
        let answer = link.sender.try_send_request(request.take()?);
        let deadline = Instant::now() + timeout;
        link.timer.as_mut().reset(deadline);
        Some(Sent { answer, link, spare, deadline })
    }

    pub(super) async fn send_http1(
        self: &Arc<Self>,
        mut request: Request<Upload>,
        fresh: bool,
        delivery: &Delivery,
    ) -> Result<Response<AnswerBody>, Failure> {
        let mut kept = if fresh { None } else { self.take_idle() };
        let was_sent = delivery.is_sent();
        loop {
            let was_kept = kept.is_some();
            let mut link = match kept.take() {
                Some(link) => link,
                None => self.connect_http1().await?,
            };
            delivery.set_sent(true);
            match link.sender.try_send_request(request).await {
                Ok(response) => return Ok(self.lend(link, response)),
                Err(mut error) => {
                    let unsent = error.take_message();
                    delivery.set_sent(was_sent || unsent.is_none());
                    request = unsent.filter(|_| was_kept).ok_or(Failure::Failed(error.into_error()))?;
                }
            }
        }
    }

    /// Lends a connection to an answer's body, which returns it.
    pub(super) fn lend(self: &Arc<Self>, link: Link, response: Response<Incoming>) -> Response<AnswerBody> {
        response.map(|body| AnswerBody::new(body, Some((link, Arc::clone(self)))))
    }

    pub(super) async fn send_http2(
        &self,
        mut request: Request<Upload>,
        delivery: &Delivery,
    ) -> Result<Response<AnswerBody>, Failure> {
        let mut again = true;
        loop {
            let spare = again.then(|| Spare::of(&request)).flatten();
            let mut sender = self.connect_http2().await?;
            let was_sent = delivery.is_sent();
            delivery.set_sent(true);
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(|body| AnswerBody::new(body, None))),
                Err(error) => error,
            };
            let unsent = error.take_message();
            delivery.set_sent(was_sent || unsent.is_none());
            request = unsent
                .filter(|_| again)
                .or_else(|| spare?.into_request())
                .ok_or(Failure::Failed(error.into_error()))?;
            again = false;
        }
    }

    /// Whether a request could be sent without waiting for a connection.
    pub(super) fn is_connected(&self, http2: bool) -> bool {
        if http2 {
            let kept = self.multiplexed.try_lock();
            return kept.is_ok_and(|kept| kept.as_ref().is_some_and(|sender| !sender.is_closed()));
        }
        self.idle.lock().iter().rev().any(|(link, _)| link.sender.is_ready())
    }

    fn take_idle(&self) -> Option<Link> {
        let mut idle = self.idle.lock();
        // One that is not ready has closed, or is still finishing its last exchange.
        let position = idle.iter().rposition(|(link, _)| link.sender.is_ready())?;
        Some(idle.remove(position).0)
    }

    async fn connect_http1(&self) -> Result<Link, Failure> {
        let stream = TokioIo::new(self.upstream.connect(false).await.map_err(Failure::Unreachable)?);
        let (sender, connection) =
            http1::Builder::new().writev(false).handshake(stream).await.map_err(Failure::Failed)?;
        tokio::spawn(connection.with_upgrades());
        Ok(Link { sender, timer: Box::pin(tokio::time::sleep(IDLE_ROUND)) })
    }

    async fn connect_http2(&self) -> Result<http2::SendRequest<Upload>, Failure> {
        let mut kept = self.multiplexed.lock().await;
        if let Some(sender) = kept.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        // All callers share this connection, so a few that stop reading must not use up its window.
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.initial_stream_window_size(512 << 10).initial_connection_window_size(1 << 30);
        http.max_header_list_size(64 << 10);
        let stream = TokioIo::new(self.upstream.connect(true).await.map_err(Failure::Unreachable)?);
        let (sender, connection) = http.handshake(stream).await.map_err(Failure::Failed)?;
        tokio::spawn(connection);
        Ok(kept.insert(sender).clone())
    }
}

async fn close_idle(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_ROUND).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle.lock().retain_mut(|(link, used)| std::mem::take(used) && !link.sender.is_closed());
    }
}

/// The body of the upstream's answer. Once it has been read to its end, its connection can be reused.
#[derive(Default)]
pub(crate) struct AnswerBody {
    /// `None` once it has ended.
    body: Option<Incoming>,
    connection: Option<(Link, Arc<Pool>)>,
}

impl AnswerBody {
    fn new(body: Incoming, connection: Option<(Link, Arc<Pool>)>) -> Self {
        Self { body: Some(body), connection }
    }
}

impl Drop for AnswerBody {
    fn drop(&mut self) {
        if let Some((link, pool)) =
            self.connection.take().filter(|(link, _)| self.is_end_stream() && !link.sender.is_closed())
        {
            pool.idle.lock().push((link, true));
        }
    }
}

impl Body for AnswerBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if frame.is_none() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}
