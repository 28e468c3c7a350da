//! Settling a request's charges once its answer is known.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{HeaderMap, StatusCode};
use quotagate_core::{Budget, Claim, Cost, Mode, Plan, Policy, Verdict};

use crate::limiter::Limiter;
#[cfg(feature = "stores")]
use crate::stores::Booking;

/// Charges that depend on how a request ends. Dropping it frees the request's `concurrent` slots, unless
/// they are leased, and leaves every other charge as it stands.
pub struct Receipt(Box<Open>);

struct Open {
    limiter: Limiter,
    policy: Arc<Policy>,
    plan: Plan,
    is_sent: Option<Arc<AtomicBool>>,
    #[cfg(feature = "stores")]
    booking: Option<Box<Booking>>,
}

impl Receipt {
    #[inline]
    pub(crate) fn of(limiter: &Limiter, policy: &Arc<Policy>, plan: &Plan) -> Option<Self> {
        let is_open =
            plan.claims.iter().any(|claim| claim.granted > 0 && is_open(policy.budget_of(claim), claim));
        (is_open && plan.verdict() == Verdict::Pass).then(|| Self::new(limiter, policy, plan))
    }

    pub(crate) fn new(limiter: &Limiter, policy: &Arc<Policy>, plan: &Plan) -> Self {
        Self(Box::new(Open {
            limiter: limiter.clone(),
            policy: Arc::clone(policy),
            plan: plan.clone(),
            is_sent: None,
            #[cfg(feature = "stores")]
            booking: None,
        }))
    }

    #[cfg(feature = "stores")]
    pub(crate) fn book(&mut self, booking: Box<Booking>) {
        self.0.booking = Some(booking);
    }

    /// Gives back every charge that still stands, with the slots.
    pub fn refund(&mut self) {
        self.0.give_back(|_| true);
        self.free_slots();
    }

    pub(crate) fn refund_chosen(&mut self, chosen: impl Fn(&Budget) -> bool) {
        self.0.give_back(chosen);
    }

    /// Gives back the charges of a request that was never sent to the upstream. Only `attempts` stay spent.
    pub fn undelivered(&mut self) {
        self.0.give_back(Budget::gives_back_unsent);
    }

    /// Makes dropping it count as [`Self::undelivered`] for as long as `is_sent` is false.
    pub fn undelivered_until(&mut self, is_sent: Arc<AtomicBool>) {
        self.0.is_sent = Some(is_sent);
    }

    /// Frees the `concurrent` slots now, leased ones too.
    pub fn free_slots(&mut self) {
        self.0.give_back(Budget::holds_slot);
        #[cfg(feature = "stores")]
        self.0.booking.iter_mut().for_each(|booking| booking.free_slots());
    }

    /// Settling is on its way to the stores at once. This waits until every node can see it, or a store has
    /// failed.
    #[inline]
    pub async fn settled(&mut self) {
        #[cfg(feature = "stores")]
        if let Some(booking) = &mut self.0.booking {
            Box::pin(booking.settled()).await;
        }
    }

    /// Whether the upstream call must go on if the caller hangs up. Hanging up would otherwise free a
    /// slot while the upstream still works, or dodge the cost in its answer.
    pub fn outlives_caller(&self) -> bool {
        any_charged(&self.0.policy, &self.0.plan, awaits_upstream)
    }

    /// Settles what the head of the upstream's answer decides: refunds, and costs in its fields.
    pub fn answered(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.0.give_back(|budget| budget.gives_back(status.as_u16()));

        let (limiter, policy, plan) = (&self.0.limiter, &self.0.policy, &self.0.plan);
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
                claim.granted = 0;
                claim.cost > 0
            });
            #[cfg(feature = "stores")]
            if let Some(booking) = &mut self.0.booking {
                return booking.charge_late(late);
            }
            limiter.charge_late(policy, late);
        }
    }
}

impl Open {
    fn give_back(&mut self, chosen: impl Fn(&Budget) -> bool) {
        let chosen = |claim: &Claim| chosen(self.policy.budget_of(claim));
        #[cfg(feature = "stores")]
        if let Some(booking) = &mut self.booking {
            return booking.refund(&mut self.plan, chosen);
        }
        self.limiter.refund(&self.policy, &mut self.plan, chosen);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if self.is_sent.as_ref().is_some_and(|is_sent| !is_sent.load(Relaxed)) {
            self.give_back(Budget::gives_back_unsent);
        }
        let Self { limiter, policy, plan, .. } = self;
        if any_charged(policy, plan, Budget::holds_slot) {
            limiter.refund(policy, plan, |claim| !claim.leased && policy.budget_of(claim).holds_slot());
        }
    }
}

/// Whether a charge may yet be settled.
#[inline]
pub(crate) fn is_open(budget: &Budget, claim: &Claim) -> bool {
    claim.leased || awaits_upstream(budget) || budget.depends_on_status() || budget.rows().is_some()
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
