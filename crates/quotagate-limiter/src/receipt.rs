//! Settling a request's charges once its answer is known.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use quotagate_core::{Budget, Claim, Cost, Mode, Plan, Policy, Verdict};

use crate::limiter::Limiter;

/// Charges that depend on how a request ends. Dropping it frees the request's `concurrent` slots, and
/// leaves every other charge as it stands.
pub struct Receipt(Box<Open>);

struct Open {
    limiter: Limiter,
    policy: Arc<Policy>,
    plan: Plan,
}

impl Receipt {
    #[inline]
    pub(crate) fn of(limiter: &Limiter, policy: &Arc<Policy>, plan: &Plan) -> Option<Self> {
        let is_open = |budget: &Budget| awaits_upstream(budget) || budget.depends_on_status();
        (any_charged(policy, plan, is_open) && plan.verdict() == Verdict::Pass).then(|| {
            Self(Box::new(Open { limiter: limiter.clone(), policy: Arc::clone(policy), plan: plan.clone() }))
        })
    }

    /// Whether the upstream call must go on if the caller hangs up. Hanging up would otherwise free a
    /// slot while the upstream still works, or dodge the cost in its answer.
    pub fn outlives_caller(&self) -> bool {
        any_charged(&self.0.policy, &self.0.plan, awaits_upstream)
    }

    /// Settles what the head of the upstream's answer decides: refunds, and costs in its fields.
    pub fn answered(&mut self, status: StatusCode, headers: &HeaderMap) {
        let Open { limiter, policy, plan } = &mut *self.0;
        limiter.refund(policy, plan, |claim| policy.budget_of(claim).gives_back(status.as_u16()));

        let rest = |claim: &Claim| match &policy.budget_of(claim).cost {
            Cost::ResponseHeader(name) if claim.granted > 0 => {
                let stated =
                    headers.get_all(name).iter().filter_map(|value| parse_cost(value.to_str().ok()?));
                stated.max().unwrap_or(0).saturating_sub(claim.granted)
            }
            _ => 0,
        };
        if plan.claims.iter().any(|claim| rest(claim) > 0) {
            let mut late = plan.clone();
            late.claims.retain_mut(|claim| {
                (claim.cost, claim.mode) = (rest(claim), Mode::Overdraw);
                claim.cost > 0
            });
            limiter.charge_late(policy, late);
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let Self { limiter, policy, plan } = self;
        if any_charged(policy, plan, Budget::holds_slot) {
            limiter.refund(policy, plan, |claim| policy.budget_of(claim).holds_slot());
        }
    }
}

#[inline]
fn any_charged(policy: &Policy, plan: &Plan, test: impl Fn(&Budget) -> bool) -> bool {
    plan.claims.iter().any(|claim| claim.granted > 0 && test(policy.budget_of(claim)))
}

fn awaits_upstream(budget: &Budget) -> bool {
    budget.holds_slot() || matches!(budget.cost, Cost::ResponseHeader(_))
}

/// A fraction is rounded up.
fn parse_cost(text: &str) -> Option<u64> {
    text.trim().parse::<f64>().ok().filter(|cost| cost.is_finite()).map(|cost| cost.ceil() as u64)
}
