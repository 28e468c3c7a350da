//! What the stores hold for an admitted request, until it is settled.

use std::sync::Arc;
use std::time::Duration;

use quotagate_core::{Claim, Mode, Plan, Policy};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::job::{Outcome, Purpose, refund_of};
use super::{AllSent, Stores};

/// A lease survives one renewal that fails.
const RENEWALS_PER_WINDOW: u64 = 3;

pub(crate) struct Booking {
    stores: Arc<Stores>,
    policy: Arc<Policy>,
    /// The claims, with the stores' grants and stamps.
    plan: Plan,
    /// Dropping this frees the slots that a task is renewing.
    held: Option<oneshot::Sender<()>>,
    under_way: AllSent,
}

impl Booking {
    pub(crate) fn new(stores: &Arc<Stores>, policy: &Arc<Policy>, mut plan: Plan) -> Box<Self> {
        let is_held = |claim: &Claim| claim.cost > 0 && !claim.leased && policy.budget_of(claim).holds_slot();
        let held = plan.claims.iter().any(is_held).then(|| {
            let (mut slots, (held, freed)) = (plan.clone(), oneshot::channel());
            slots.claims.retain(|claim| is_held(claim));
            plan.claims.retain(|claim| !is_held(claim));
            stores.context.pending.spawn(hold(Arc::clone(stores), Arc::clone(policy), slots, freed));
            held
        });
        let (stores, policy) = (Arc::clone(stores), Arc::clone(policy));
        Box::new(Self { stores, policy, plan, held, under_way: AllSent::new() })
    }

    pub(crate) fn refund(&mut self, chosen: impl Fn(&Claim) -> bool) {
        if self.plan.claims.iter().any(|claim| claim.cost > 0 && chosen(claim)) {
            self.under_way.extend(self.stores.refund(&self.policy, &self.plan, &chosen));
            for claim in self.plan.claims.iter_mut().filter(|claim| chosen(claim)) {
                (claim.granted, claim.cost) = (0, 0);
            }
        }
    }

    pub(crate) fn charge_late(&mut self, plan: &Plan) {
        self.under_way.extend(self.stores.send(&self.policy, plan, (Purpose::Settle, false), |_, _| true));
    }

    pub(crate) fn free_slots(&mut self) {
        self.held = None;
    }

    /// Waits, no longer than the deadline, until the stores have what was sent.
    pub(crate) async fn settled(&mut self) {
        let deadline = self.stores.deadline();
        for mut sent in std::mem::take(&mut self.under_way) {
            let _ = sent.answer(deadline).await;
        }
    }
}

impl Stores {
    fn refund(&self, policy: &Arc<Policy>, booked: &Plan, chosen: impl Fn(&Claim) -> bool) -> AllSent {
        for claim in booked.claims.iter().filter(|claim| chosen(claim)) {
            self.refusals.forget(policy.budget_of(claim), booked.subject(claim));
        }
        self.send(policy, &refund_of(booked, chosen), (Purpose::Settle, false), |_, claim| claim.granted > 0)
    }

    /// Also takes the slots that a store was not there to grant.
    async fn renew(&self, policy: &Arc<Policy>, slots: &mut Plan) {
        let deadline = Instant::now() + self.context.patience;
        for mut sent in self.send(policy, slots, (Purpose::Ask, false), |_, _| true) {
            let answer = sent.answer(deadline).await;
            for (index, &position) in sent.positions.iter().enumerate() {
                match &answer {
                    Ok(claims) => slots.claims[position] = claims[index],
                    Err(Outcome::NotRun) => {}
                    // Giving the old slot back once more could free another request's. It lapses.
                    Err(_) => slots.claims[position].granted = 0,
                }
            }
        }
    }
}

/// Renews the leases of a live request's slots, and frees them when it ends or the limiter closes.
async fn hold(stores: Arc<Stores>, policy: Arc<Policy>, mut slots: Plan, mut freed: oneshot::Receiver<()>) {
    slots.claims.iter_mut().for_each(|claim| claim.mode = Mode::Overdraw);
    let shortest = slots.claims.iter().map(|claim| policy.budget_of(claim).window.unsigned_abs()).min();
    let interval = Duration::from_micros(shortest.unwrap_or(0) / RENEWALS_PER_WINDOW);
    loop {
        tokio::select! {
            biased;
            _ = &mut freed => break,
            () = stores.context.closing.cancelled() => break,
            () = sleep(interval) => stores.renew(&policy, &mut slots).await,
        }
    }
    let deadline = Instant::now() + stores.context.patience;
    for mut sent in stores.refund(&policy, &slots, |_| true) {
        let _ = sent.answer(deadline).await;
    }
    // A request may have been refused while the refund was on its way.
    slots
        .claims
        .iter()
        .for_each(|claim| stores.refusals.forget(policy.budget_of(claim), slots.subject(claim)));
}
