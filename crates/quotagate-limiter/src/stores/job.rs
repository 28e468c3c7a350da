//! The one thing that stores are asked to do.

use std::sync::Arc;

use quotagate_core::{Budget, Claim, Count, Mode, Plan, Policy, Share};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::lane::{Lane, Waiting};
use super::pause::Permit;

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
    /// In a write-back, this node's share of each claim's counter. The store leaves what the share held
    /// before in the claim's `granted`.
    pub(crate) shares: Vec<Share>,
    /// Whether a claim elsewhere refuses the request.
    pub(crate) refused: bool,
    pub(crate) purpose: Purpose,
    pub(crate) outcome: Outcome,
    /// When a settlement is no longer worth sending.
    pub(super) expires: Option<Instant>,
    pub(super) lane: Arc<Lane>,
    pub(super) reply: Option<oneshot::Sender<Box<Job>>>,
    pub(super) waiting: Option<Waiting>,
    pub(super) permit: Option<Permit>,
    /// Makes a clean stop wait for it.
    pub(super) pending: Option<TaskTrackerToken>,
}

impl Job {
    pub(super) fn new(lane: Arc<Lane>, policy: &Arc<Policy>, plan: Plan, purpose: Purpose) -> Box<Self> {
        Box::new(Self {
            policy: Arc::clone(policy),
            plan,
            shares: Vec::new(),
            refused: false,
            purpose,
            outcome: Outcome::NotRun,
            expires: None,
            lane,
            reply: None,
            waiting: None,
            permit: None,
            pending: None,
        })
    }

    #[cfg(feature = "redis")]
    pub(super) fn first_subject(&self) -> &[u8] {
        self.plan.claims.first().map_or(&[], |claim| self.plan.subject(claim).0)
    }

    /// Whether the store must ignore it once it is overdue: its request has gone on without it, or a
    /// write-back may have counted it.
    #[cfg(feature = "redis")]
    pub(super) fn is_perishable(&self) -> bool {
        self.purpose == Purpose::Ask || self.plan.claims.iter().any(|claim| self.changes_share(claim))
    }

    /// Runs it on counters that have been read from a database.
    #[cfg(any(feature = "sql", test))]
    pub(super) fn run_on(&mut self, ledger: &mut quotagate_core::Ledger, nodes: &super::store::Nodes) {
        if self.shares.is_empty() {
            ledger.charge(&self.policy, &mut self.plan, self.refused);
        } else {
            ledger.replace_shares(&self.policy, &mut self.plan, &self.shares, nodes.former);
        }
    }

    pub(super) fn changes_share(&self, claim: &Claim) -> bool {
        let changes = claim.mode != Mode::Peek || claim.granted > 0 || !self.shares.is_empty();
        changes && self.policy.budget_of(claim).is_long_term()
    }

    pub(super) fn is_wanted(&self) -> bool {
        match self.expires {
            Some(expires) => Instant::now() < expires,
            None => self.reply.as_ref().is_some_and(|reply| !reply.is_closed()),
        }
    }

    /// Leaves the chosen claims' changes to a write-back.
    pub(super) fn add_to_backlog(&self, chosen: impl Fn(&Claim) -> bool) {
        for claim in self.plan.claims.iter().filter(|claim| chosen(claim)) {
            self.lane.link.backlog.add(self.plan.subject(claim).0);
        }
    }

    pub(super) fn answer(mut self: Box<Self>) {
        self.waiting = None;
        if self.outcome == Outcome::Done {
            self.add_to_backlog(|claim| claim.refund_missed);
            // Whoever waits for the answer has a permit too, if memory is still to be changed.
            self.permit = self.permit.take().filter(|_| self.purpose == Purpose::Ask);
        } else {
            self.add_to_backlog(|claim| self.changes_share(claim));
            self.plan.claims.clear();
            self.permit = None;
        }
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(self);
        }
    }
}

/// A job that still has its claims was never sent, or its answer came after its request had gone on or
/// hung up.
impl Drop for Job {
    fn drop(&mut self) {
        let is_done = self.outcome == Outcome::Done;
        if self.plan.claims.is_empty() || is_done && self.purpose == Purpose::Settle {
            return;
        }
        self.add_to_backlog(|claim| self.changes_share(claim));
        // No receipt knows of it, so what a receipt would give back goes back now.
        let is_lent = |budget: &Budget| {
            !budget.is_long_term() && (budget.holds_slot() || matches!(budget.count, Count::Failures(_)))
        };
        let mut refund = refund_of(&self.plan, |claim| is_done && is_lent(self.policy.budget_of(claim)));
        refund.claims.retain(|claim| claim.granted > 0);
        if !refund.claims.is_empty() {
            Lane::send(Self::new(Arc::clone(&self.lane), &self.policy, refund, Purpose::Settle));
        }
    }
}

/// A plan that gives back the chosen claims of `plan`, and keeps the others in place with nothing granted.
pub(super) fn refund_of(plan: &Plan, chosen: impl Fn(&Claim) -> bool) -> Plan {
    let mut refund = plan.clone();
    for claim in &mut refund.claims {
        claim.granted = if chosen(claim) { claim.granted } else { 0 };
        claim.mode = Mode::Peek;
    }
    refund
}
