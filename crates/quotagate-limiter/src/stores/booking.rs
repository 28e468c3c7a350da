//! What the stores hold for an admitted request, until it is settled.

use std::sync::Arc;
use std::time::Duration;

use quotagate_core::{Claim, Mode, Plan, Policy};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::Stores;
use super::job::{Outcome, Purpose, refund_of};
use super::send::{AllSent, Errand, Permits};
use super::timeouts::before;
use crate::Limiter;

/// A lease survives one renewal that fails.
const RENEWALS_PER_WINDOW: u64 = 3;

pub(crate) struct Booking {
    limiter: Limiter,
    stores: Arc<Stores>,
    policy: Arc<Policy>,
    /// The claims, with the stores' grants and stamps.
    plan: Plan,
    /// Dropping this frees the slots that a task is renewing.
    held: Option<oneshot::Sender<()>>,
    under_way: AllSent,
    /// Settlements that wait for a write-back of their counters.
    deferred: Vec<JoinHandle<AllSent>>,
}

/// Refunds or late charges, as memory knows them and as the stores do.
struct Settlement {
    own: Plan,
    stored: Plan,
}

impl Booking {
    pub(crate) fn new(
        limiter: &Limiter,
        stores: &Arc<Stores>,
        policy: &Arc<Policy>,
        mut plan: Plan,
    ) -> Box<Self> {
        let is_held = |claim: &Claim| claim.cost > 0 && !claim.leased && policy.budget_of(claim).holds_slot();
        let held = plan.claims.iter().any(is_held).then(|| {
            let (held, freed) = oneshot::channel();
            let mut slots = plan.clone();
            slots.claims.retain(|claim| is_held(claim));
            plan.claims.retain(|claim| !is_held(claim));
            stores.context.pending.spawn(hold(Arc::clone(stores), Arc::clone(policy), slots, freed));
            held
        });
        Box::new(Self {
            limiter: limiter.clone(),
            stores: Arc::clone(stores),
            policy: Arc::clone(policy),
            plan,
            held,
            under_way: AllSent::new(),
            deferred: Vec::new(),
        })
    }

    /// Gives back the chosen claims, in memory and in the stores. `own` is the plan as memory charged it.
    pub(crate) fn refund(&mut self, own: &mut Plan, chosen: impl Fn(&Claim) -> bool) {
        if !own.claims.iter().any(|claim| claim.granted > 0 && chosen(claim)) {
            return;
        }
        self.settle(Settlement { own: refund_of(own, &chosen), stored: refund_of(&self.plan, &chosen) });
        for claim in own.claims.iter_mut().chain(&mut self.plan.claims).filter(|claim| chosen(claim)) {
            claim.granted = 0;
        }
    }

    /// Charges a plan of overdrafts, in memory and in the stores.
    pub(crate) fn charge_late(&mut self, plan: Plan) {
        self.settle(Settlement { own: plan.clone(), stored: plan });
    }

    fn settle(&mut self, settlement: Settlement) {
        let Self { limiter, stores, policy, .. } = self;
        let permits = stores.try_permits(policy, &settlement.own).ok();
        if permits.is_none()
            && let Ok(runtime) = Handle::try_current()
        {
            let context = Arc::clone(&stores.context);
            let (limiter, stores, policy) = (limiter.clone(), Arc::clone(stores), Arc::clone(policy));
            let deferred = async move {
                let permits = stores.permits(&policy, &settlement.own).await;
                stores.settle(&limiter, &policy, settlement, &permits)
            };
            return self.deferred.push(context.pending.spawn_on(deferred, &runtime));
        }
        self.under_way.extend(stores.settle(limiter, policy, settlement, &permits.unwrap_or_default()));
    }

    pub(crate) fn free_slots(&mut self) {
        self.held = None;
    }

    /// Waits until the stores have what was sent, or have failed.
    pub(crate) async fn settled(&mut self) {
        let deadline = self.stores.context.timeouts.deadline();
        for deferred in std::mem::take(&mut self.deferred) {
            self.under_way.extend(before(deadline, deferred).await.and_then(Result::ok).unwrap_or_default());
        }
        for (_, mut sent) in std::mem::take(&mut self.under_way) {
            let _ = sent.answer(deadline).await;
        }
    }
}

impl Stores {
    fn settle(
        &self,
        limiter: &Limiter,
        policy: &Arc<Policy>,
        settlement: Settlement,
        permits: &Permits,
    ) -> AllSent {
        let Settlement { mut own, stored } = settlement;
        // A charge that a store did not confirm may have been written back since.
        let is_booked = |claim: &Claim| {
            let is_it = |booked: &Claim| {
                booked.budget == claim.budget && stored.subject(booked) == own.subject(claim)
            };
            stored.claims.iter().any(|booked| booked.granted == claim.granted && is_it(booked))
        };
        let unbooked = refund_of(&own, |claim| !is_booked(claim));
        let is_stored = |claim: &Claim| self.has_share(policy.budget_of(claim));
        limiter.counters().note_refunds(policy, &own, limiter.now(), is_stored);
        limiter.refund(policy, &mut own, |_| true);
        if own.claims.iter().any(|claim| claim.mode == Mode::Overdraw) {
            limiter.charge_late(policy, own);
        }
        self.add_to_backlog(policy, &unbooked, |claim| claim.granted > 0);
        self.send_settlement(policy, &stored, permits)
    }

    fn send_settlement(&self, policy: &Arc<Policy>, plan: &Plan, permits: &Permits) -> AllSent {
        for claim in plan.claims.iter().filter(|claim| claim.granted > 0) {
            self.refusals.forget(policy.budget_of(claim), plan.subject(claim));
        }
        let errand = Errand { purpose: Purpose::Settle, refused: false, permits };
        self.send(policy, plan, errand, |_, claim| claim.granted > 0 || claim.mode == Mode::Overdraw)
    }

    /// Also takes the slots that a store was not there to grant.
    async fn renew(&self, policy: &Arc<Policy>, slots: &mut Plan) {
        let errand = Errand { purpose: Purpose::Ask, refused: false, permits: &Permits::default() };
        for (positions, mut sent) in self.send(policy, slots, errand, |_, _| true) {
            let answer = sent.answer(None).await;
            for (index, &position) in positions.iter().enumerate() {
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
    for (_, mut sent) in stores.send_settlement(&policy, &refund_of(&slots, |_| true), &Permits::default()) {
        let _ = sent.answer(None).await;
    }
    // A request may have been refused while the refund was on its way.
    for claim in &slots.claims {
        stores.refusals.forget(policy.budget_of(claim), slots.subject(claim));
    }
}
