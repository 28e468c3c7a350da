//! What a request leaves behind: one audit record, and its part in the metrics.

mod metrics;
mod traffic;

use std::sync::Arc;

use http::StatusCode;
use quotagate_core::{Facts, Matched, Plan, Verdict};
use smallvec::SmallVec;

use self::metrics::Metrics;
pub(crate) use self::metrics::Outcome;
pub use self::metrics::TrafficMeter;
pub use self::traffic::{BudgetTraffic, Traffic};
use crate::identify::credentials::KEY_PREFIX;
use crate::visit::Visit;

/// The status that nginx made the custom for a caller who hung up before the answer.
const HUNG_UP: u16 = 499;

#[derive(Default)]
pub(crate) struct Recorder {
    #[cfg(feature = "sql")]
    pub(crate) audit: Option<quotagate_db::AuditLog>,
    pub(crate) metrics: Arc<Metrics>,
}

/// What a record needs of a request after the upstream has taken it.
#[derive(Default)]
pub(crate) struct Trace {
    /// The method, the path and the item, back to back, and where the first two end.
    text: SmallVec<[u8; 96]>,
    ends: [usize; 2],
    /// The position of the budget that refused, or would have.
    blamed: Option<u32>,
    pub(crate) outcome: Outcome,
    /// Stays set if a budget then refuses the request.
    pub(crate) denied: bool,
    pub(crate) asked: Option<Box<Asked>>,
    pub(crate) status: Option<StatusCode>,
}

/// What a call to the decision port asked, where that is more than the usual charge.
#[cfg_attr(not(feature = "sql"), allow(dead_code))]
pub(crate) struct Asked {
    pub(crate) action: &'static str,
    pub(crate) budgets: String,
    pub(crate) cost: Option<u64>,
}

impl Trace {
    #[inline]
    pub(crate) fn describe(&mut self, facts: &Facts, matched: &Matched) {
        let path = matched.blanked_path.as_deref().unwrap_or(facts.path);
        // One pattern's item may be another's secret.
        let is_shown = |item: &&str| {
            !item.contains(KEY_PREFIX) && (matched.blanked_path.is_none() || path.contains(item))
        };
        let item = matched.items.first().map(|item| &**item).filter(is_shown).unwrap_or_default();

        self.text.extend_from_slice(facts.method.as_bytes());
        self.ends[0] = self.text.len();
        match path.contains('_') && path.contains(KEY_PREFIX) {
            true => self.text.extend_from_slice(without_keys(path).as_bytes()),
            false => self.text.extend_from_slice(path.as_bytes()),
        }
        self.ends[1] = self.text.len();
        self.text.extend_from_slice(item.as_bytes());
        if matched.exempt {
            self.outcome = Outcome::Exempt;
        }
    }
}

/// A key that a client put in the path by mistake is still a secret.
fn without_keys(path: &str) -> String {
    let holds_key = |segment: &str| {
        let after_prefix = segment.split(KEY_PREFIX).skip(1);
        after_prefix
            .map(|rest| rest.bytes().take_while(u8::is_ascii_hexdigit).count())
            .any(|digits| digits >= 32)
    };
    let segments = path.split('/').map(|segment| if holds_key(segment) { "***" } else { segment });
    segments.collect::<Vec<_>>().join("/")
}

impl Visit<'_> {
    #[inline]
    pub(crate) fn note_refusals(&mut self, plan: &Plan) {
        let metrics = &self.gate.recorder.metrics;
        metrics.count_budgets(&self.policy, plan);
        let Some(blamed) = plan.blamed() else { return };
        self.trace.blamed = Some(blamed.budget);
        if plan.verdict() != Verdict::Pass {
            self.trace.outcome = Outcome::Refused;
            return metrics.count_refusal(&self.policy.budget_of(blamed).name, false);
        }
        for claims in plan.claims_by_budget() {
            if let Some(claim) = claims.iter().find(|claim| !claim.fits) {
                metrics.count_refusal(&self.policy.budget_of(claim).name, true);
            }
        }
    }

    /// The audit log's entry for this request, as far as it has come.
    #[cfg(feature = "sql")]
    #[inline]
    pub(crate) fn entry(&self, status: u16, duration_us: u64) -> quotagate_db::Entry<'_> {
        use quotagate_core::Caller as _;

        let Trace { text, ends: [method_end, path_end], blamed, .. } = &self.trace;
        let text = str::from_utf8(text).unwrap_or_default();
        let budget = blamed.and_then(|at| self.policy.budgets().get(at as usize));
        quotagate_db::Entry {
            time_ms: self.now.wall / 1000,
            event: self.trace.asked.as_deref().map_or(quotagate_db::Event::Request, |asked| {
                quotagate_db::Event::Question {
                    action: asked.action,
                    budgets: &asked.budgets,
                    cost: asked.cost,
                }
            }),
            denied: self.trace.denied || self.trace.outcome == Outcome::Denied,
            request_id: self.request_id(),
            method: text.get(..*method_end).unwrap_or_default(),
            path: text.get(*method_end..*path_end).unwrap_or_default(),
            status,
            address: self.origin.address.map(quotagate_core::client_address),
            user: self.caller().map(|caller| caller.user()),
            key: self.caller().and_then(|caller| caller.key()),
            item: text.get(*path_end..),
            budget: budget.map(|budget| budget.name.as_str()),
            duration_us,
        }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let recorder = &self.gate.recorder;
        let status = self.trace.status.map_or(HUNG_UP, |status| status.as_u16());
        let duration_us = self.gate.limiter.now().steady.abs_diff(self.now.steady);
        recorder.metrics.count_request(self.trace.outcome, status, duration_us);
        #[cfg(feature = "sql")]
        if let Some(audit) = &recorder.audit {
            audit.record(self.entry(status, duration_us));
        }
    }
}
