//! The limit headers, in their three styles.

use bytes::Bytes;
use http::header::{Entry, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::Verdict;
use crate::counting::Algorithm;
use crate::plan::{Claim, Plan};
use crate::policy::{Budget, Policy};
use crate::time::{Micros, Now, SECOND, whole_seconds};

/// The names of a limit, what is left of it, and its reset.
pub(super) type Triple = [HeaderName; 3];

pub(super) const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(super) const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
pub(super) const BACKEND: HeaderName = HeaderName::from_static("x-ratelimit-backend");
pub(super) static TRIO: Triple = triple(["ratelimit-limit", "ratelimit-remaining", "ratelimit-reset"]);
static X_RATELIMIT: Triple = triple(["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]);

const fn triple([limit, remaining, reset]: [&'static str; 3]) -> Triple {
    [HeaderName::from_static(limit), HeaderName::from_static(remaining), HeaderName::from_static(reset)]
}

/// Where a request was counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    /// In this process.
    #[default]
    Memory,
    /// On Redis.
    Redis,
    /// In the database, at least for one budget.
    Database,
    /// In this process, because a store that should have counted it is unavailable.
    Fallback,
}

impl Backend {
    /// The name in `x-ratelimit-backend`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Memory | Self::Fallback => "memory",
            Self::Redis => "redis",
            Self::Database => "database",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HeaderStyles(u8);

impl HeaderStyles {
    pub(crate) const IETF: Self = Self(1);
    pub(super) const TRIO: Self = Self(2);
    pub(crate) const X_RATELIMIT: Self = Self(4);
    pub(crate) const NAMES: [(&str, Self); 3] =
        [("ietf", Self::IETF), ("trio", Self::TRIO), ("x-ratelimit", Self::X_RATELIMIT)];

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn has(self, style: Self) -> bool {
        self.0 & style.0 != 0
    }
}

/// A budget's header text, prepared when the policy loads.
#[derive(Clone, Debug, Default)]
pub(crate) struct BudgetHeaders {
    /// What follows the quota in `RateLimit-Policy`.
    parameters: String,
    /// Its whole item there, at the budget's own limit.
    policy_item: String,
    /// Its item in `RateLimit`, up to what is left.
    standing_start: String,
    suffixed: Option<Triple>,
}

impl BudgetHeaders {
    pub(crate) fn new(budget: &Budget) -> Self {
        let parameters = match budget.algorithm {
            Algorithm::Concurrent => ";qu=\"concurrent-requests\"".to_owned(),
            _ => format!(";w={}", budget.window / SECOND),
        };
        let suffixed =
            |suffix| X_RATELIMIT.clone().map(|name| format!("{name}-{suffix}").parse().unwrap_or(name));
        Self {
            policy_item: format!("\"{}\";q={}{parameters}", budget.name, budget.limit),
            parameters,
            standing_start: format!("\"{}\";r=", budget.name),
            suffixed: budget.header_suffix.as_ref().map(suffixed),
        }
    }

    pub(super) fn x_ratelimit(&self) -> &Triple {
        self.suffixed.as_ref().unwrap_or(&X_RATELIMIT)
    }
}

impl Policy {
    /// Adds the limit headers of a charged plan to an answer, and `Retry-After` if it was refused.
    pub fn write_limit_headers(&self, plan: &Plan, backend: Backend, now: Now, headers: &mut HeaderMap) {
        if backend == Backend::Fallback {
            headers.insert(BACKEND, HeaderValue::from_static(backend.name()));
        }
        let mut named = None;
        if let Verdict::Refuse { claim, retry_after } = plan.verdict() {
            headers.insert(RETRY_AFTER, retry_after.into());
            named = plan.claims.get(claim);
        }
        let shown = || plan.claims.iter().filter(|claim| claim.can_refuse());
        // The named budget, else the one with the least left, else the one that refills last.
        let urgency = |claim: &&Claim| {
            (!named.is_some_and(|named| std::ptr::eq(named, *claim)), claim.remaining(), -claim.reset)
        };
        if shown().next().is_none() {
            return;
        }
        if self.styles.has(HeaderStyles::IETF) {
            let by_budget = plan.claims_by_budget();
            let mut claims = SmallVec::<[&Claim; 8]>::new();
            for same in by_budget {
                let claim = if let [only] = same { Some(only) } else { same.iter().min_by_key(urgency) };
                claim.filter(|claim| claim.can_refuse()).inspect(|claim| claims.push(claim));
            }
            self.write_ietf(&claims, headers);
        }
        if self.styles.has(HeaderStyles::TRIO)
            && let Some(claim) = shown().min_by_key(urgency)
        {
            write_triple(&TRIO, claim, 0, headers);
        }
        if self.styles.has(HeaderStyles::X_RATELIMIT) {
            let names = |claim: &Claim| self.budget_of(claim).headers.x_ratelimit();
            let mut claims: SmallVec<[&Claim; 8]> = shown().collect();
            claims.sort_by_key(|claim| (names(claim)[0].as_str(), urgency(claim)));
            claims.dedup_by_key(|claim| &names(claim)[0]);
            for claim in claims {
                write_triple(names(claim), claim, now.wall, headers);
            }
            headers.insert(BACKEND, HeaderValue::from_static(backend.name()));
        }
    }

    fn write_ietf(&self, claims: &[&Claim], headers: &mut HeaderMap) {
        let mut number = itoa::Buffer::new();
        let mut text = String::with_capacity(96 * claims.len());
        for claim in claims {
            let budget = self.budget_of(claim);
            if claim.limit == budget.limit {
                text += &budget.headers.policy_item;
            } else {
                text.extend([
                    "\"",
                    &budget.name,
                    "\";q=",
                    number.format(claim.limit),
                    &budget.headers.parameters,
                ]);
            }
            text += ", ";
        }
        let policies_end = text.len();
        for claim in claims {
            text += &self.budget_of(claim).headers.standing_start;
            text += number.format(claim.remaining());
            text += ";t=";
            text += number.format(whole_seconds(claim.reset));
            text += ", ";
        }
        // Both values share one allocation. Each ends in a separator, which is cut off.
        let mut policies = Bytes::from(text);
        let mut standings = policies.split_off(policies_end);
        for list in [&mut policies, &mut standings] {
            list.truncate(list.len().saturating_sub(2));
        }
        write_list(RATELIMIT_POLICY, policies, headers);
        write_list(RATELIMIT, standings, headers);
    }
}

/// Writes a list on one line, after the upstream's own items if it has any in this style.
fn write_list(name: HeaderName, items: Bytes, headers: &mut HeaderMap) {
    let Ok(value) = HeaderValue::from_maybe_shared(items) else { return };
    match headers.entry(name) {
        Entry::Vacant(entry) => drop(entry.insert(value)),
        Entry::Occupied(mut entry) => {
            let theirs = entry.iter().map(HeaderValue::as_bytes).filter(|line| line.starts_with(b"\""));
            let joined = theirs.chain([value.as_bytes()]).collect::<Vec<_>>().join(&b", "[..]);
            entry.insert(HeaderValue::from_bytes(&joined).unwrap_or(value));
        }
    }
}

/// Writes a claim's figures, with its reset counted from `epoch`. An upstream's tighter ones stay.
fn write_triple([limit, remaining, reset]: &Triple, claim: &Claim, epoch: Micros, headers: &mut HeaderMap) {
    let theirs = headers.get(remaining).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    if theirs.is_none_or(|theirs| theirs >= claim.remaining()) {
        headers.insert(limit, claim.limit.into());
        headers.insert(remaining, claim.remaining().into());
        headers.insert(reset, whole_seconds(epoch + claim.reset).into());
    }
}
