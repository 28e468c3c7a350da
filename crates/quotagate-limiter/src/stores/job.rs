//! The one thing that stores are asked to do.

use std::sync::Arc;

use quotagate_core::{Budget, Claim, Count, Mode, Plan, Policy};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::lane::Lane;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Someone waits for the answer, so it is now or never.
    Ask,
    /// A refund or a late charge, which is kept through an outage.
    Settle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    NotRun,
    /// It was sent and may have run, so it is never sent again.
    Unknown,
    Done,
}

/// Claims to charge together. What a claim is `granted` already is given back first, so a refund is a
/// job of peeks, and renewing a lease is one of overdrafts.
pub(crate) struct Job {
    pub(crate) policy: Arc<Policy>,
    pub(crate) plan: Plan,
    /// Whether a claim elsewhere refuses the request.
    pub(crate) refused: bool,
    pub(crate) purpose: Purpose,
    pub(crate) outcome: Outcome,
    /// When it is no longer worth sending.
    pub(super) expires: Instant,
    pub(super) lane: Arc<Lane>,
    pub(super) reply: Option<oneshot::Sender<Job>>,
    /// Makes a clean stop wait for it.
    pub(super) _pending: Option<TaskTrackerToken>,
}

impl Job {
    #[cfg(feature = "redis")]
    pub(super) fn first_subject(&self) -> &[u8] {
        self.plan.claims.first().map_or(&[], |claim| self.plan.subject(claim).0)
    }

    pub(super) fn answer(mut self) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(self);
        }
    }
}

/// An answer that no one took came too late, or its caller hung up. No receipt knows of it, so what a
/// receipt would give back goes back now.
impl Drop for Job {
    fn drop(&mut self) {
        if self.purpose == Purpose::Ask && self.outcome == Outcome::Done && !self.plan.claims.is_empty() {
            let is_lent = |budget: &Budget| budget.holds_slot() || matches!(budget.count, Count::Failures(_));
            let refund = refund_of(&self.plan, |claim| is_lent(self.policy.budget_of(claim)));
            if refund.claims.iter().any(|claim| claim.granted > 0) {
                self.lane.send(
                    &self.policy,
                    subset(&refund, |claim| claim.granted > 0),
                    Purpose::Settle,
                    false,
                );
            }
        }
    }
}

/// A plan that gives back the chosen claims of `plan`, and keeps the others in place with nothing granted.
pub(super) fn refund_of(plan: &Plan, chosen: impl Fn(&Claim) -> bool) -> Plan {
    let mut refund = plan.clone();
    for claim in &mut refund.claims {
        (claim.granted, claim.mode) = (if chosen(claim) { claim.granted } else { 0 }, Mode::Peek);
    }
    refund
}

fn subset(plan: &Plan, chosen: impl Fn(&Claim) -> bool) -> Plan {
    let mut part = plan.clone();
    part.claims.retain(|claim| chosen(claim));
    part
}
