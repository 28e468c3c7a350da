//! One worker's connections to the upstream.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::upload::Upload;
use super::upstream::Upstream;

/// An idle connection is closed after one or two of these. Servers close theirs after as little as five
/// seconds, and a POST that met such a close could not be repeated.
const IDLE_ROUND: Duration = Duration::from_secs(2);

type Http1 = http1::SendRequest<Upload>;

pub(super) enum Failure {
    /// Nothing was sent.
    Unreachable(std::io::Error),
    /// The request may have been carried out.
    Failed(hyper::Error),
}

pub(super) struct Pool {
    pub(super) upstream: Arc<Upstream>,
    /// The most recently used last, each with whether it has been used in this round.
    idle: Mutex<Vec<(Http1, bool)>>,
    multiplexed: tokio::sync::Mutex<Option<http2::SendRequest<Upload>>>,
}

impl Pool {
    pub(super) fn start(upstream: Arc<Upstream>) -> Arc<Self> {
        let pool = Arc::new(Self { upstream, idle: Mutex::default(), multiplexed: None.into() });
        tokio::spawn(close_idle(Arc::downgrade(&pool)));
        pool
    }

    pub(super) async fn send_http1(
        self: &Arc<Self>,
        mut request: Request<Upload>,
    ) -> Result<Response<AnswerBody>, Failure> {
        let mut reused = self.take_idle();
        loop {
            // The upstream may be closing a kept connection at this very moment.
            let was_kept = reused.is_some();
            let spare = (was_kept && is_repeatable(&request)).then(|| copy(&request));
            let mut sender = match reused.take() {
                Some(sender) => sender,
                None => Box::pin(self.connect_http1()).await?,
            };
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => {
                    return Ok(response.map(|body| AnswerBody::new(body, Some((sender, Arc::clone(self))))));
                }
                Err(error) => error,
            };
            let unsent = error.take_message().filter(|_| was_kept);
            let error = error.into_error();
            request = unsent.or(spare.filter(|_| !error.is_parse())).ok_or(Failure::Failed(error))?;
        }
    }

    pub(super) async fn send_http2(
        &self,
        mut request: Request<Upload>,
    ) -> Result<Response<AnswerBody>, Failure> {
        let mut again = true;
        loop {
            let spare = (again && is_repeatable(&request)).then(|| copy(&request));
            let mut error = match self.connect_http2().await?.try_send_request(request).await {
                Ok(response) => return Ok(response.map(|body| AnswerBody::new(body, None))),
                Err(error) => error,
            };
            let unsent = error.take_message().filter(|_| again);
            request = unsent.or(spare).ok_or(Failure::Failed(error.into_error()))?;
            again = false;
        }
    }

    fn take_idle(&self) -> Option<Http1> {
        let mut idle = self.idle.lock();
        // One that is not ready has closed, or is still finishing its last exchange.
        let position = idle.iter().rposition(|(sender, _)| sender.is_ready())?;
        Some(idle.remove(position).0)
    }

    async fn connect_http1(&self) -> Result<Http1, Failure> {
        let stream = TokioIo::new(self.upstream.connect(false).await.map_err(Failure::Unreachable)?);
        let (sender, connection) =
            http1::Builder::new().writev(false).handshake(stream).await.map_err(Failure::Failed)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    async fn connect_http2(&self) -> Result<http2::SendRequest<Upload>, Failure> {
        let mut kept = self.multiplexed.lock().await;
        if let Some(sender) = kept.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let stream = TokioIo::new(self.upstream.connect(true).await.map_err(Failure::Unreachable)?);
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), stream).await.map_err(Failure::Failed)?;
        tokio::spawn(connection);
        Ok(kept.insert(sender).clone())
    }
}

async fn close_idle(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_ROUND).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle.lock().retain_mut(|(sender, used)| std::mem::take(used) && !sender.is_closed());
    }
}

fn is_repeatable(request: &Request<Upload>) -> bool {
    request.method().is_idempotent() && request.body().is_end_stream()
}

fn copy(request: &Request<Upload>) -> Request<Upload> {
    let mut copy = Request::new(Upload::default());
    copy.method_mut().clone_from(request.method());
    copy.uri_mut().clone_from(request.uri());
    copy.headers_mut().clone_from(request.headers());
    copy
}

/// The body of the upstream's answer. Once it has been read to its end, its connection can be reused.
#[derive(Default)]
pub(crate) struct AnswerBody {
    /// `None` once it has ended.
    body: Option<Incoming>,
    connection: Option<(Http1, Arc<Pool>)>,
}

impl AnswerBody {
    fn new(body: Incoming, connection: Option<(Http1, Arc<Pool>)>) -> Self {
        Self { body: Some(body), connection }
    }
}

impl Drop for AnswerBody {
    fn drop(&mut self) {
        if let Some((sender, pool)) =
            self.connection.take().filter(|(sender, _)| self.is_end_stream() && !sender.is_closed())
        {
            pool.idle.lock().push((sender, true));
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
