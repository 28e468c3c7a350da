//! Sending a plan's claims to the stores that count them.

use std::sync::Arc;

use quotagate_core::{Claim, Plan, Policy};
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::Stores;
use super::job::{Job, Purpose};
use super::lane::{Lane, Sent};
use super::pause::Permit;

/// Each job, after the positions of its claims in their plan.
pub(super) type AllSent = SmallVec<[(SmallVec<[usize; 4]>, Sent); 2]>;

/// For each store in which a plan has shares, the permit to change them. Without one, a change of memory
/// is left to a write-back.
pub(super) type Permits = [Option<Permit>; 2];

#[derive(Clone, Copy)]
pub(super) struct Errand<'a> {
    pub(super) purpose: Purpose,
    /// Whether a claim elsewhere refuses the request.
    pub(super) refused: bool,
    pub(super) permits: &'a Permits,
}

impl Stores {
    /// The error is cancelled when it is worth asking again.
    #[inline]
    pub(super) fn try_permits(&self, policy: &Policy, plan: &Plan) -> Result<Permits, CancellationToken> {
        let mut permits = Permits::default();
        for (link, permit) in self.links().zip(&mut permits) {
            let claims = plan.claims.iter().filter(|claim| self.shares_in(link, policy.budget_of(claim)));
            if claims.clone().next().is_some() {
                *permit = Some(link.state.pause.permit(claims.map(|claim| plan.subject(claim).0))?);
            }
        }
        Ok(permits)
    }

    /// Waits while any of a plan's shares is being written back.
    pub(super) async fn permits(&self, policy: &Policy, plan: &Plan) -> Permits {
        loop {
            match self.try_permits(policy, plan) {
                Ok(permits) => return permits,
                Err(resumed) => resumed.cancelled().await,
            }
        }
    }

    /// Has the shares of the chosen claims written back.
    pub(super) fn add_to_backlog(&self, policy: &Policy, plan: &Plan, chosen: impl Fn(&Claim) -> bool) {
        for claim in plan.claims.iter().filter(|claim| chosen(claim)) {
            let budget = policy.budget_of(claim);
            if let Some(link) = self.home(budget).filter(|_| budget.is_long_term()) {
                link.state.backlog.add(plan.subject(claim).0);
            }
        }
    }

    /// Sends the chosen claims to their stores, in as few groups as can be charged in one step.
    pub(super) fn send(
        &self,
        policy: &Arc<Policy>,
        plan: &Plan,
        errand: Errand,
        chosen: impl Fn(usize, &Claim) -> bool,
    ) -> AllSent {
        self.send_as(policy, plan, errand, chosen, |_| {})
    }

    /// The same, with a change to each claim that is sent.
    pub(super) fn send_as(
        &self,
        policy: &Arc<Policy>,
        plan: &Plan,
        errand: Errand,
        chosen: impl Fn(usize, &Claim) -> bool,
        change: impl Fn(&mut Claim),
    ) -> AllSent {
        let mut sent = AllSent::new();
        for (link, permit) in self.links().zip(errand.permits) {
            let mut positions = SmallVec::<[usize; 4]>::new();
            for (at, claim) in plan.claims.iter().enumerate() {
                if self.counts_in(link, policy.budget_of(claim)) && chosen(at, claim) {
                    positions.push(at);
                }
            }
            let group =
                |&position: &usize| link.splits_subjects.then(|| plan.subject(&plan.claims[position]).0);
            if link.splits_subjects {
                positions.sort_by_key(group);
            }
            for positions in positions.chunk_by(|a, b| group(a) == group(b)) {
                let mut part = plan.clone();
                part.claims.clear();
                part.claims.extend(positions.iter().map(|&position| plan.claims[position]));
                part.claims.iter_mut().for_each(&change);
                let lane = link.lane(group(&positions[0]).unwrap_or_default());
                let mut job = Job::new(lane, policy, part, errand.purpose);
                job.refused = errand.refused;
                job.permit = permit.clone();
                sent.push((SmallVec::from_slice(positions), Lane::send(job)));
            }
        }
        sent
    }
}
