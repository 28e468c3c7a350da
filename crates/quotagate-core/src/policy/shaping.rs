//! What a policy does to a request besides counting it: page sizes, the cache, idempotency and rows.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode};
use smallvec::SmallVec;

use super::{Budget, Pointer, Policy, Route, WhenSpent};
use crate::matching::{Facts, Matched};
use crate::plan::{Caller, Plan};

/// Tells the upstream which `flag` budgets are spent.
pub const SPENT: HeaderName = HeaderName::from_static("quotagate-spent");

/// A route's `page_size`.
#[derive(Clone, Debug)]
pub struct PageSize {
    /// The query parameter.
    pub param: String,
    /// The size for a request that names none.
    pub default: u64,
    /// The ceiling, unless a role has another.
    pub max: u64,
    /// Ceilings by role.
    pub roles: Vec<(String, u64)>,
}

impl PageSize {
    /// The size that a caller gets, and their query with that size as the parameter's only value.
    pub fn clamp(&self, query: &str, caller: Option<&dyn Caller>) -> (u64, String) {
        let by_role =
            self.roles.iter().filter(|(role, _)| caller.is_some_and(|caller| caller.has_role(role)));
        let ceiling = by_role.map(|&(_, figure)| figure).max().unwrap_or(self.max);
        let facts = Facts { query, ..Facts::default() };
        let asked = facts.parameter_values(&self.param).next().and_then(|value| {
            let digits = value.trim();
            let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
            is_number.then(|| digits.parse().unwrap_or(u64::MAX))
        });
        let size = asked.filter(|&size| size >= 1).unwrap_or(self.default).min(ceiling);
        (size, facts.query_with(&self.param, itoa::Buffer::new().format(size)))
    }
}

/// A route's `cache`. With neither time it is off.
#[derive(Clone, Debug, Default)]
pub struct Caching {
    /// The longest that an answer to an anonymous request is reused.
    pub anonymous: Option<Duration>,
    /// The longest that an answer is reused for the credential that asked for it.
    pub signed_in: Option<Duration>,
    /// Cookies that no answer depends on.
    pub ignore_cookies: Vec<String>,
    /// Request headers that no response depends on, besides those known to be harmless.
    pub ignore_headers: Vec<HeaderName>,
}

impl Caching {
    /// Whether it keeps anyone's answers.
    pub fn is_on(&self) -> bool {
        self.anonymous.or(self.signed_in).is_some()
    }
}

/// A route's `idempotency`.
#[derive(Clone, Debug)]
pub struct Idempotency {
    /// How long a key is remembered.
    pub keep: Duration,
    /// The longest key, in bytes.
    pub max_key_length: u64,
    /// Stands in for a 2xx in a replay.
    pub replay_status: Option<StatusCode>,
    /// Statuses that leave the key free, besides 4xx and 503.
    pub release: Vec<RangeInclusive<u16>>,
    /// What is neither stored nor replayed.
    pub omit: Vec<Pointer>,
    /// Members that a replay gains. Their text may quote the stored body, as in `{/id}`.
    pub add: Vec<(String, serde_json::Value)>,
    /// Request headers that a retry may change, besides those known to be harmless.
    pub ignore_headers: Vec<HeaderName>,
}

impl Idempotency {
    /// Whether an answer with this status means that nothing was done.
    pub fn releases(&self, status: StatusCode) -> bool {
        status.is_client_error()
            || status == StatusCode::SERVICE_UNAVAILABLE
            || self.release.iter().any(|statuses| statuses.contains(&status.as_u16()))
    }
}

/// The shaping that applies to one request. Its methods take the policy that gave it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shaping {
    /// Positions of routes.
    page_sizes: SmallVec<[u32; 4]>,
    cache: Option<u32>,
    idempotency: Option<u32>,
    /// Whether it meets a budget whose cost is rows.
    pub has_rows: bool,
    /// Whether it meets a `flag` budget.
    pub has_flags: bool,
    /// Whether it is a write, in a policy that caches.
    pub outdates_cache: bool,
}

impl Shaping {
    /// One as a rule, and more if readings of the path meet different routes.
    pub fn page_sizes<'p>(&self, policy: &'p Policy) -> impl Iterator<Item = &'p PageSize> {
        self.page_sizes.iter().filter_map(|&at| policy.routes.get(at as usize)?.page_size.as_ref())
    }

    /// The cache's settings, for a GET or HEAD.
    pub fn cache<'p>(&self, policy: &'p Policy) -> Option<&'p Caching> {
        policy.routes.get(self.cache? as usize)?.cache.as_ref()
    }

    /// The idempotency settings, for a write with an `Idempotency-Key`.
    pub fn idempotency<'p>(&self, policy: &'p Policy) -> Option<&'p Idempotency> {
        policy.routes.get(self.idempotency? as usize)?.idempotency()
    }
}

/// Which kinds of shaping a policy has at all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shapes {
    any: bool,
    caches: bool,
}

impl Shapes {
    pub(crate) fn of(budgets: &[Budget], routes: &[Route]) -> Self {
        let caches = routes.iter().any(Route::caches);
        let any = caches
            || routes.iter().any(|route| route.page_size.is_some() || route.idempotency().is_some())
            || budgets.iter().any(|budget| budget.rows().is_some() || budget.when_spent == WhenSpent::Flag);
        Self { any, caches }
    }
}

impl Policy {
    /// What is to be done to a request besides counting it, if anything.
    #[inline]
    pub fn shaping(&self, facts: &Facts, matched: &Matched) -> Option<Box<Shaping>> {
        if self.shapes.any && !matched.preflight { self.find_shaping(facts, matched) } else { None }
    }

    fn find_shaping(&self, facts: &Facts, matched: &Matched) -> Option<Box<Shaping>> {
        let (reads, writes) = (is_read(facts.method), is_write(facts.method));
        let routes = || matched.routes.iter();
        let mut shaping = Shaping { outdates_cache: writes && self.shapes.caches, ..Shaping::default() };
        // A route that only another reading meets cannot raise the ceiling of the one that is meant.
        for (route, as_sent) in routes().filter(|(route, _)| route.page_size.is_some()) {
            shaping.page_sizes.push(route.position);
            if *as_sent {
                break;
            }
        }
        if reads {
            let first = routes().find(|(route, _)| route.cache.is_some());
            let cached = first.filter(|(route, as_sent)| *as_sent && !matched.disguised && route.caches());
            shaping.cache = cached.map(|(route, _)| route.position);
        } else if writes && facts.headers.is_some_and(|headers| headers.contains_key("idempotency-key")) {
            // `false` relaxes, so it holds only as sent.
            let mut set = routes().filter(|(route, _)| route.idempotency.is_some());
            let first = set.find(|(route, as_sent)| *as_sent || route.idempotency().is_some());
            shaping.idempotency = first.and_then(|(route, _)| route.idempotency().and(Some(route.position)));
        }
        for budget in matched.hits.iter().map(|hit| &self.budgets[hit.budget as usize]) {
            shaping.has_rows |= budget.rows().is_some();
            shaping.has_flags |= budget.when_spent == WhenSpent::Flag;
        }
        (shaping != Shaping::default()).then(|| Box::new(shaping))
    }

    /// The value of [`SPENT`] for a charged plan: the names of the `flag` budgets that had no room.
    pub fn spent_flags(&self, plan: &Plan) -> Option<HeaderValue> {
        let spent = plan.claims.iter().filter(|claim| !claim.fits).map(|claim| self.budget_of(claim));
        let flags = spent.filter(|budget| budget.when_spent == WhenSpent::Flag);
        let mut names: SmallVec<[&str; 4]> = flags.map(|budget| budget.name.as_str()).collect();
        names.dedup();
        names.first().and_then(|_| names.join(", ").try_into().ok())
    }
}

pub(super) fn is_read(method: &str) -> bool {
    matches!(method, "GET" | "HEAD")
}

pub(super) fn is_write(method: &str) -> bool {
    !is_read(method) && !matches!(method, "OPTIONS" | "TRACE" | "QUERY")
}
