//! What is done around the count. Only a request that its policy shapes comes here.
//!
//! | Step | Module |
//! |---|---|
//! | Read the body, count its rows, claim its key; then charge, and trim | `intake`, `rows`, `idempotency` |
//! | Clamp the page size, and name the spent `flag` budgets | here |
//! | Answer from the cache, or find that it must be filled | `cache` |
//! | Call the upstream, and keep its answer as it passes | `relay` |

mod cache;
#[cfg(all(fuzzing, feature = "sql"))]
pub mod fuzzing;
#[cfg_attr(not(feature = "sql"), path = "no_idempotency.rs")]
mod idempotency;
mod intake;
mod json;
mod relay;
mod request_headers;
mod room;
mod rows;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCESS_CONTROL_EXPOSE_HEADERS;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri};
use http_body::Body;
use quotagate_core::{Caller, Policy, Problem, SPENT, Shaping};

use self::cache::{Cache, Found};
use self::idempotency::Turn;
use self::intake::Intake;
use self::room::Room;
use crate::body::GateBody;
use crate::decide::Ruling;
use crate::delivery::Admission;
use crate::gate::settle;
use crate::visit::Visit;

const PAGE_SIZE: HeaderName = HeaderName::from_static("quotagate-page-size");
const DROPPED: HeaderName = HeaderName::from_static("quotagate-dropped");
const CACHE: HeaderName = HeaderName::from_static("x-cache");
const EXPOSED: &str = "idempotent-replayed, quotagate-dropped, quotagate-page-size, x-cache";

/// The memory and time that shaping may take.
#[derive(Clone, Copy, Debug)]
pub struct ShapeLimits {
    /// The bytes of one body that must be read, or of one answer that is stored for a replay.
    pub body: usize,
    /// The bytes of all of them together.
    pub bodies: usize,
    /// How long a body that must be read may take to arrive.
    pub body_time: Duration,
    /// The bytes of the cache.
    pub cache: usize,
}

impl Default for ShapeLimits {
    fn default() -> Self {
        Self { body: 8 << 20, bodies: 256 << 20, body_time: Duration::from_secs(30), cache: 128 << 20 }
    }
}

/// What shaped requests share.
pub(crate) struct Shaper {
    room: Arc<Room>,
    cache: Arc<Cache>,
    #[cfg(feature = "sql")]
    pub(crate) records: Option<quotagate_db::Idempotency>,
}

impl Shaper {
    pub(crate) fn new(limits: ShapeLimits) -> Self {
        Self {
            room: Room::new(limits),
            cache: Cache::new(limits.cache),
            #[cfg(feature = "sql")]
            records: None,
        }
    }

    pub(crate) fn set_limits(&mut self, limits: ShapeLimits) {
        (self.room, self.cache) = (Room::new(limits), Cache::new(limits.cache));
    }
}

/// Whether the charge waits until the body has been read.
pub(crate) fn reads_body(shaping: &Shaping, policy: &Policy) -> bool {
    shaping.has_rows || shaping.idempotency(policy).is_some()
}

/// A request that goes on, and what the gateway has done to it.
struct Onward<In> {
    request: Request<In>,
    page_size: Option<u64>,
    intake: Intake,
}

impl Visit<'_> {
    /// Takes a request from its ruling to its answer.
    pub(crate) async fn shape<In, Out, Call>(
        mut self,
        shaping: Box<Shaping>,
        mut ruling: Ruling,
        mut request: Request<In>,
        upstream: impl FnOnce(Request<In>, Admission) -> Call,
    ) -> Response<GateBody<Out>>
    where
        In: Body<Data = Bytes> + From<Bytes>,
        Call: Future<Output = Result<Response<Out>, Problem>> + Send + 'static,
        Out: Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        let intake = match reads_body(&shaping, &self.policy) {
            true => Box::pin(self.take_in(&shaping, &mut ruling, &mut request)).await,
            false => Ok(Intake::default()),
        };
        if let Some(refusal) = self.refusal(&ruling) {
            return self.conclude_shaped(&ruling, true, refusal.map(GateBody::own));
        }
        let answer = 'answer: {
            let mut intake = match intake {
                Ok(intake) => intake,
                Err(problem) => break 'answer Err(*problem),
            };
            let page_size = self.clamp_page_size(&shaping, request.uri_mut());
            let found = self.look_in_cache(&shaping, &ruling, &request);
            let (answer, is_replay) = match (found, intake.turn.take()) {
                (Found::Hit(answer), _) => (answer, false),
                (_, Some(Turn::Replay(answer))) => (*answer, true),
                (found, turn) => {
                    let onward = Onward { request, page_size, intake: Intake { turn, ..intake } };
                    break 'answer Box::pin(self.go_on(&shaping, &mut ruling, found, onward, upstream)).await;
                }
            };
            if let Some(mut receipt) = ruling.decision.receipt.take() {
                // A replay does not pay the cost in the first answer again.
                let none = HeaderMap::new();
                receipt.answered(answer.status(), if is_replay { &none } else { answer.headers() });
                receipt.settled().await;
            }
            Ok(answer.map(GateBody::own))
        };
        match answer {
            Ok(answer) => self.conclude_shaped(&ruling, false, answer),
            Err(problem) => {
                if problem.is_unsent() {
                    self.refund_unsent(&mut ruling).await;
                }
                let answer = problem.into_response(self.request_id()).map(GateBody::own);
                self.conclude_shaped(&ruling, true, answer)
            }
        }
    }

    fn conclude_shaped<B>(mut self, ruling: &Ruling, own: bool, mut answer: Response<B>) -> Response<B> {
        if self.cors_origin.is_some() {
            answer.headers_mut().append(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED));
        }
        self.write_headers(ruling, own, answer.headers_mut());
        self.finish(answer.status());
        answer
    }

    fn clamp_page_size(&self, shaping: &Shaping, uri: &mut Uri) -> Option<u64> {
        let caller = self.caller.as_ref().map(|caller| caller as &dyn Caller);
        let mut size = None;
        for rule in shaping.page_sizes(&self.policy) {
            let (clamped, query) = rule.clamp(uri.query().unwrap_or_default(), caller);
            if uri.query() != Some(&query) {
                // Only a target that is within a few bytes of the longest can fail here; it keeps no query.
                let target = |query| format!("{}?{query}", uri.path()).try_into().ok();
                let mut parts = uri.clone().into_parts();
                parts.path_and_query = target(query).or_else(|| target(rule.clamp("", caller).1));
                *uri = Uri::from_parts(parts).unwrap_or_default();
            }
            size = Some(clamped);
        }
        size
    }

    /// Calls the upstream, unless a call that is under way brings the answer.
    async fn go_on<In, Out, Call>(
        &mut self,
        shaping: &Shaping,
        ruling: &mut Ruling,
        found: Found,
        Onward { mut request, page_size, intake }: Onward<In>,
        upstream: impl FnOnce(Request<In>, Admission) -> Call,
    ) -> Result<Response<GateBody<Out>>, Problem>
    where
        Call: Future<Output = Result<Response<Out>, Problem>> + Send + 'static,
        Out: Body<Data = Bytes, Error: Send> + Send + 'static,
    {
        let gate = self.gate;
        let filling = match found {
            Found::Miss(miss) => match miss.wait_or_fill(&gate.limiter, &gate.shaper).await {
                Ok(hit) => {
                    let receipt = ruling.decision.receipt.take();
                    return settle(Ok(hit), receipt).await.0.map(|hit| hit.map(GateBody::own));
                }
                Err(filling) => Some(filling),
            },
            _ => None,
        };
        self.introduce(request.headers_mut());
        let told = [(PAGE_SIZE, page_size), (DROPPED, Some(intake.dropped).filter(|&rows| rows > 0))];
        let tell = move |headers: &mut HeaderMap| {
            for (name, figure) in told.iter().filter_map(|(name, figure)| Some((name, (*figure)?))) {
                headers.insert(name, figure.into());
            }
        };
        tell(request.headers_mut());
        if let Some(names) = self.policy.spent_flags(&ruling.decision.plan) {
            request.headers_mut().insert(SPENT, names);
        }
        let mut write =
            shaping.outdates_cache.then(|| gate.shaper.cache.write(request.uri().path())).flatten();
        let (call, receipt) = self.call_upstream(ruling, request, upstream);
        let call = async move {
            let mut answer = call.await?;
            write.iter_mut().for_each(|write| write.answered(answer.status(), answer.headers()));
            tell(answer.headers_mut());
            Ok(answer)
        };
        let mut answer = match (filling, intake.turn) {
            (Some(filling), _) => gate.relay(call, receipt, filling).await,
            (_, Some(Turn::First(first))) => gate.relay(call, receipt, first.sent(ruling.timeout)).await,
            _ => gate.pass(call, receipt).await,
        };
        if shaping.cache(&self.policy).is_some() {
            let miss = HeaderValue::from_static("MISS");
            match &mut answer {
                Ok(answer) => drop(answer.headers_mut().insert(CACHE, miss)),
                Err(problem) => *problem = problem.clone().with_header(CACHE, miss),
            }
        }
        answer
    }
}

/// Whether a field of an answer is true of one exchange alone, so that it is not stored.
fn is_momentary(name: &HeaderName) -> bool {
    let name = name.as_str();
    ["set-cookie", "ratelimit", "x-ratelimit"].iter().any(|start| name.starts_with(start))
        || matches!(name, "x-request-id" | "content-length" | "age" | "authentication-info")
}

/// Removes the fields that vouch for a body which has been changed.
fn remove_digests(headers: &mut HeaderMap) {
    for name in ["content-md5", "digest", "content-digest", "repr-digest"] {
        headers.remove(name);
    }
}

/// Runs work on a body of `size` bytes: on this thread, unless that would hold up other requests.
async fn work_on<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Problem> {
    if size <= 256 << 10 {
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await.map_err(|_| crate::gate::cut_short())
}
