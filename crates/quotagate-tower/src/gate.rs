//! The way of one request, from its head to its answer's head.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::HOST;
use http::{Request, Response, StatusCode};
use http_body::Body;
use prometheus_client::registry::Registry;
use quotagate_core::{Facts, Problem, TrustedProxies};
use quotagate_limiter::{Limiter, Receipt};
use tokio_util::either::Either;
use tokio_util::task::TaskTracker;

use crate::body::{GateBody, Held};
use crate::decide::Steps;
use crate::delivery::Admission;
use crate::identify::{Identifier, Profile};
use crate::own::{OwnRoutes, Pages};
use crate::record::Recorder;
use crate::shape::{ShapeLimits, Shaper};
use crate::visit::Visit;

/// Meters requests on their way to an upstream.
pub struct Gate {
    pub(crate) limiter: Limiter,
    pub(crate) trusted: TrustedProxies,
    pub(crate) identifier: Identifier,
    pub(crate) recorder: Recorder,
    pub(crate) own: OwnRoutes,
    pub(crate) shaper: Shaper,
    /// Upstream calls that go on without their callers.
    pub(crate) detached: TaskTracker,
}

type Answer<B> = (Result<Response<B>, Problem>, Option<Receipt>);

impl Gate {
    /// A gate that takes a client's address from these proxies.
    pub fn new(limiter: Limiter, trusted: TrustedProxies) -> Self {
        Self {
            limiter,
            trusted,
            identifier: Identifier::default(),
            recorder: Recorder::default(),
            own: OwnRoutes::new(),
            shaper: Shaper::new(ShapeLimits::default()),
            detached: TaskTracker::new(),
        }
    }

    /// Knows the keys and users of `directory`, and records every request in `audit`.
    #[cfg(feature = "sql")]
    #[must_use]
    pub fn with_database(
        mut self,
        directory: quotagate_db::Directory,
        audit: quotagate_db::AuditLog,
    ) -> Self {
        (self.identifier.directory, self.recorder.audit) = (Some(directory), Some(audit));
        self
    }

    /// Keeps idempotency records. Without them, a request that needs one gets 503.
    #[cfg(feature = "sql")]
    #[must_use]
    pub fn with_idempotency(mut self, records: quotagate_db::Idempotency) -> Self {
        self.shaper.records = Some(records);
        self
    }

    /// Sets the memory and time that bodies and the cache may take.
    #[must_use]
    pub fn with_shape_limits(mut self, limits: ShapeLimits) -> Self {
        self.shaper.set_limits(limits);
        self
    }

    /// Names the upstream, such as `http://127.0.0.1:3000`, for a verify URL that is only a path.
    #[cfg(feature = "identity")]
    #[must_use]
    pub fn with_upstream_url(mut self, url: String) -> Self {
        self.identifier.tokens.upstream_url = url;
        self
    }

    /// Has `pages` answer the paths under `/_quotagate/` that the gate has no use for.
    #[must_use]
    #[doc(hidden)]
    pub fn with_pages(mut self, pages: impl Pages) -> Self {
        self.own.pages = Some(Box::new(pages));
        self
    }

    /// Adds the metrics of requests to a registry.
    pub fn register(&self, registry: &mut Registry) {
        registry.register_collector(Box::new(Arc::clone(&self.recorder.metrics)));
    }

    /// Whether a peer is a trusted proxy.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted.trusts_peer(peer)
    }

    /// Counts a request from `peer`, and answers it with a refusal or with what `upstream` gives. An
    /// `Arc<Profile>` among its extensions is a caller whom the application has signed in. A body that had to
    /// be read is made again from its bytes.
    #[allow(clippy::manual_async_fn, reason = "an `async fn` would hold the request twice")]
    pub fn handle<In, Out, Call>(
        &self,
        mut request: Request<In>,
        peer: IpAddr,
        upstream: impl FnOnce(Request<In>, Admission) -> Call,
    ) -> impl Future<Output = Response<GateBody<Out>>>
    where
        In: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + From<Bytes>,
        Call: Future<Output = Result<Response<Out>, Problem>> + Send + 'static,
        Out: Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        async move {
            let mut visit = self.arrive(peer, request.headers());
            let mut ruling = {
                let facts = facts(&visit, &request);
                if self.own.claims(&facts) {
                    return Box::pin(visit.answer_own(request)).await.map(GateBody::own);
                }
                let known = known_caller(&request);
                visit.decide_by(&self.limiter, &facts, known, Steps::Shape).await
            };
            visit.warn_of_address(peer, request.headers());
            if let Some(shaping) = ruling.shaping.take() {
                return Box::pin(visit.shape(shaping, ruling, request, upstream)).await;
            }

            let (mut response, own) = 'answer: {
                if let Some(refusal) = visit.refusal(&ruling) {
                    break 'answer (refusal.map(GateBody::own), true);
                }
                visit.introduce(request.headers_mut());
                let (call, receipt) = visit.call_upstream(&mut ruling, request, upstream);
                let problem = match self.pass(call, receipt).await {
                    Ok(response) => break 'answer (response, false),
                    Err(problem) => problem,
                };
                if problem.is_unsent() {
                    Box::pin(visit.refund_unsent(&mut ruling)).await;
                }
                (problem.into_response(visit.request_id()).map(GateBody::own), true)
            };
            visit.write_headers(&ruling, own, response.headers_mut());
            visit.finish(response.status());
            response
        }
    }

    /// Waits for the upstream calls whose callers have hung up.
    pub async fn drain(&self) {
        self.detached.close();
        self.detached.wait().await;
    }

    /// Awaits the upstream's answer, and settles.
    #[inline]
    pub(crate) fn pass<B: Body + Send + 'static>(
        &self,
        call: impl Future<Output = Result<Response<B>, Problem>> + Send + 'static,
        receipt: Option<Receipt>,
    ) -> impl Future<Output = Result<Response<GateBody<B>>, Problem>> {
        // Most requests have nothing to settle, and their future holds the call only once.
        let finish = |(result, receipt): Answer<B>| result.map(|response| hold_until_end(response, receipt));
        match receipt {
            None => Either::Left(call.map(move |result| finish((result, None)))),
            Some(receipt) if receipt.outlives_caller() => {
                Either::Right(Either::Left(self.detach(call, receipt).map(finish)))
            }
            receipt => {
                Either::Right(Either::Right(Box::pin(
                    async move { finish(settle(call.await, receipt).await) },
                )))
            }
        }
    }

    fn detach<B: Send + 'static>(
        &self,
        call: impl Future<Output = Result<Response<B>, Problem>> + Send + 'static,
        receipt: Receipt,
    ) -> impl Future<Output = Answer<B>> {
        let task = self.detached.spawn(async move { settle(call.await, Some(receipt)).await });
        async move { task.await.unwrap_or_else(|_| (Err(cut_short()), None)) }
    }
}

#[inline]
pub(crate) fn facts<'a, B>(visit: &Visit, request: &'a Request<B>) -> Facts<'a> {
    let (uri, headers) = (request.uri(), request.headers());
    Facts {
        method: request.method().as_str(),
        path: uri.path(),
        query: uri.query().unwrap_or_default(),
        host: uri.host().or_else(|| headers.get(HOST)?.to_str().ok()).unwrap_or_default(),
        headers: Some(headers),
        ..visit.facts()
    }
}

#[inline]
pub(crate) fn known_caller<B>(request: &Request<B>) -> Option<Arc<Profile>> {
    request.extensions().get().cloned()
}

pub(crate) fn cut_short() -> Problem {
    Problem::new(StatusCode::BAD_GATEWAY, "upstream_failed", "The call was cut short.")
}

pub(crate) async fn settle<B>(
    result: Result<Response<B>, Problem>,
    mut receipt: Option<Receipt>,
) -> Answer<B> {
    if let Some(receipt) = &mut receipt {
        match &result {
            Ok(response) => receipt.answered(response.status(), response.headers()),
            Err(problem) if problem.is_unsent() => receipt.undelivered(),
            Err(_) => {}
        }
        // The caller's next request may reach another node.
        receipt.settled().await;
    }
    (result, receipt)
}

pub(crate) fn hold_until_end<B: Body>(
    mut response: Response<B>,
    mut receipt: Option<Receipt>,
) -> Response<GateBody<B>> {
    if let Some(receipt) = receipt.take_if(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        response.extensions_mut().insert(Held::new(receipt));
    }
    response.map(|body| GateBody::upstream(body, receipt))
}
