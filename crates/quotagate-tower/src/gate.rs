//! The way of one request, from its head to its answer's head.

use std::net::IpAddr;
use std::time::Duration;

use http::header::HOST;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use quotagate_core::{FORWARDED_FOR, Facts, Now, Origin, Party, Problem, TrustedProxies, same_field_name};
use quotagate_limiter::{Limiter, Receipt, warn_rarely};
use smallvec::SmallVec;
use tokio_util::task::TaskTracker;

use crate::body::{GateBody, Held};
use crate::request_id::{REQUEST_ID, RequestId};

/// Meters requests on their way to an upstream.
pub struct Gate {
    limiter: Limiter,
    trusted: TrustedProxies,
    /// Upstream calls that go on without their callers.
    detached: TaskTracker,
}

/// What the upstream call of an admitted request needs to know.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// How long the upstream may take to start its answer.
    pub timeout: Duration,
}

type Answer<B> = (Result<Response<B>, Problem>, Option<Receipt>);

impl Gate {
    /// A gate that takes a client's address from these proxies.
    pub fn new(limiter: Limiter, trusted: TrustedProxies) -> Self {
        Self { limiter, trusted, detached: TaskTracker::new() }
    }

    /// Whether a peer is a trusted proxy.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted.trusts_peer(peer)
    }

    /// Counts a request from `peer`, and answers it with a refusal or with what `upstream` gives.
    pub async fn handle<In, Out, Call>(
        &self,
        mut request: Request<In>,
        peer: IpAddr,
        upstream: impl FnOnce(Request<In>, Admission) -> Call,
    ) -> Response<GateBody<Out>>
    where
        Call: Future<Output = Result<Response<Out>, Problem>> + Send + 'static,
        Out: Send + 'static,
    {
        let (policy, now) = (self.limiter.policy(), self.limiter.now());
        let origin = self.trusted.origin(peer, request.headers());
        let id = RequestId::of(request.headers(), origin.via_trusted_proxy);
        let cors_origin = policy.cors_origin(request.headers());

        let (plan, admission) = {
            let matched = policy.classify(&facts(&request, origin, now));
            if !matched.exempt {
                warn_of_address(origin, peer, request.headers());
            }
            (policy.plan(&matched, Party::Anonymous), Admission { timeout: matched.timeout() })
        };
        let mut decision = self.limiter.charge(&policy, plan, now).await;

        let (mut response, own) = match policy.refusal(&decision.plan, id.as_str()) {
            Some(refusal) => (refusal.map(GateBody::own), true),
            None => {
                drop_forged_fields(request.headers_mut());
                request.headers_mut().insert(REQUEST_ID, id.0.clone());
                let call = upstream(request, admission);
                let answer = match decision.receipt.take() {
                    Some(receipt) if receipt.outlives_caller() => self.detach(call, receipt).await,
                    receipt => settle(call.await, receipt),
                };
                match answer {
                    (Ok(response), receipt) => (hold_until_end(response, receipt), false),
                    (Err(problem), _) => (problem.into_response(id.as_str()).map(GateBody::own), true),
                }
            }
        };

        let headers = response.headers_mut();
        policy.write_limit_headers(&decision.plan, decision.backend, decision.now, headers);
        if let Some(origin) = cors_origin {
            policy.write_cors_headers(origin, own, headers);
        }
        headers.insert(REQUEST_ID, id.0);
        response
    }

    /// Waits for the upstream calls whose callers have hung up.
    pub async fn drain(&self) {
        self.detached.close();
        self.detached.wait().await;
    }

    fn detach<B: Send + 'static>(
        &self,
        call: impl Future<Output = Result<Response<B>, Problem>> + Send + 'static,
        receipt: Receipt,
    ) -> impl Future<Output = Answer<B>> {
        let task = self.detached.spawn(async move { settle(call.await, Some(receipt)) });
        let stopped = || Problem::new(StatusCode::BAD_GATEWAY, "upstream_failed", "The call was cut short.");
        async move { task.await.unwrap_or_else(|_| (Err(stopped()), None)) }
    }
}

fn warn_of_address(origin: Origin, peer: IpAddr, headers: &HeaderMap) {
    if origin.address.is_none() {
        warn_rarely!(%peer, "no readable client address in a trusted proxy's X-Forwarded-For: such requests share one counter");
    } else if !origin.via_trusted_proxy && headers.contains_key(FORWARDED_FOR) {
        warn_rarely!(%peer, "X-Forwarded-For ignored: if this peer is your proxy, name it in --trust-proxy, or all its clients share one counter");
    }
}

fn facts<B>(request: &Request<B>, origin: Origin, now: Now) -> Facts<'_> {
    let (uri, headers) = (request.uri(), request.headers());
    Facts {
        method: request.method().as_str(),
        path: uri.path(),
        query: uri.query().unwrap_or_default(),
        host: uri.host().or_else(|| headers.get(HOST)?.to_str().ok()).unwrap_or_default(),
        address: origin.address,
        headers: Some(headers),
        wall: now.wall,
    }
}

/// Whether an upstream could take a field of this name for one that the gateway sets.
pub fn is_gateway_field(name: &str) -> bool {
    name.get(.."quotagate-".len()).is_some_and(|start| same_field_name(start, "quotagate-"))
        || same_field_name(name, "x-request-id")
}

fn drop_forged_fields(headers: &mut HeaderMap) {
    let forged: SmallVec<[HeaderName; 2]> =
        headers.keys().filter(|name| is_gateway_field(name.as_str())).cloned().collect();
    for name in forged {
        headers.remove(name);
    }
}

fn settle<B>(result: Result<Response<B>, Problem>, mut receipt: Option<Receipt>) -> Answer<B> {
    if let (Ok(response), Some(receipt)) = (&result, &mut receipt) {
        receipt.answered(response.status(), response.headers());
    }
    (result, receipt)
}

fn hold_until_end<B>(mut response: Response<B>, mut receipt: Option<Receipt>) -> Response<GateBody<B>> {
    if let Some(receipt) = receipt.take_if(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        response.extensions_mut().insert(Held::new(receipt));
    }
    response.map(|body| GateBody::upstream(body, receipt))
}
