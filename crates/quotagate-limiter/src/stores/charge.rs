//! One request through both gates: this node's memory, and then the stores.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use quotagate_core::{Algorithm, Backend, Claim, Counters, Mode, Now, Plan, Policy};
use smallvec::{SmallVec, smallvec};

use super::Stores;
use super::job::{Outcome, Purpose};
use super::send::{AllSent, Errand, Permits};
use super::timeouts::before;
use crate::receipt::is_open;

/// What the stores said, in the order of a plan's claims.
type Answers = SmallVec<[Option<Claim>; 4]>;

pub(crate) struct Charged {
    pub(crate) backend: Backend,
    /// The claims as the stores hold them, if there may be something to settle.
    pub(crate) booked: Option<Plan>,
}

/// A plan that memory has charged, while the stores are asked.
struct Passage<'a> {
    stores: &'a Stores,
    counters: &'a Counters,
    policy: &'a Arc<Policy>,
    plan: &'a mut Plan,
    now: Now,
    is_waiting: bool,
    permits: Permits,
}

/// If the caller hangs up now, the request is never sent, so its slots and long-term charges go back.
impl Drop for Passage<'_> {
    fn drop(&mut self) {
        if self.is_waiting {
            let Self { stores, counters, policy, plan, now, .. } = self;
            let is_stored =
                |claim: &Claim| stores.has_share(policy.budget_of(claim)) && needs_admission(claim.mode);
            counters.note_refunds(policy, plan, *now, is_stored);
            counters
                .refund(policy, plan, *now, |claim| policy.budget_of(claim).holds_slot() || is_stored(claim));
            stores.add_to_backlog(policy, plan, is_stored);
        }
    }
}

impl Stores {
    pub(crate) async fn charge(
        &self,
        counters: &Counters,
        policy: &Arc<Policy>,
        plan: &mut Plan,
        now: Now,
    ) -> Charged {
        let deadline = self.context.timeouts.deadline();
        let permits = match self.try_permits(policy, plan) {
            Ok(permits) => permits,
            Err(_) => Box::pin(before(deadline, self.permits(policy, plan))).await.unwrap_or_default(),
        };
        let recalled = self.recall(policy, plan, now);
        let mut passage = Passage { stores: self, counters, policy, plan, now, is_waiting: true, permits };
        passage.charge_memory(&recalled);
        counters.note_limits(policy, passage.plan, now);
        let plan = &*passage.plan;

        // A refusal by memory is put to the stores too, since only they know the whole wait, and
        // `attempts` budgets count there. But once that has been done, it is not repeated for a second.
        let refuses =
            |at: usize, claim: &Claim| is_refusal(claim) || recalled[at].as_ref().is_some_and(is_refusal);
        let refusing = || plan.claims.iter().enumerate().filter(|&(at, claim)| refuses(at, claim));
        let refused = refusing().next().is_some();
        let is_settled = refusing().any(|(at, claim)| {
            recalled[at].is_some()
                || claim.cost > claim.capacity
                || self.home(policy.budget_of(claim)).is_none()
        });
        // A store that has not spoken lately may know of a longer wait, such as a durable budget's.
        let is_unheard = |at: usize, claim: &Claim| {
            let budget = policy.budget_of(claim);
            let is_up = || self.home(budget).is_some_and(|link| link.is_up(plan.subject(claim).0));
            recalled[at].is_none() && claim.can_refuse() && !budget.holds_slot() && is_up()
        };
        let asks_again = is_settled
            && plan.claims.iter().enumerate().any(|(at, claim)| is_unheard(at, claim))
            && refusing().all(|(_, claim)| claim.cost <= claim.capacity)
            && refusing().take(1).any(|(_, claim)| {
                self.refusals.is_due(policy.budget_of(claim), plan.subject(claim), now.steady)
            });
        let is_asked =
            |at, claim: &Claim| !is_settled || claim.granted > 0 || asks_again && is_unheard(at, claim);

        let mut answers: Answers = smallvec![None; plan.claims.len()];
        let mut has_failed = false;
        let mut may_have_run = false;
        let errand = Errand { purpose: Purpose::Ask, refused, permits: &passage.permits };
        for (positions, mut sent) in self.send_as(policy, plan, errand, is_asked, limit_to_memory) {
            match sent.answer(deadline).await {
                Ok(claims) => positions.iter().zip(claims).for_each(|(&at, claim)| answers[at] = Some(claim)),
                Err(outcome) => {
                    has_failed = true;
                    may_have_run |= outcome == Outcome::Unknown;
                    self.count_fallback(policy, &plan.claims[positions[0]]);
                }
            }
        }

        let admitted = !refused && !answers.iter().flatten().any(is_refusal);
        passage.give_back(&answers, admitted, may_have_run);
        let booked = if admitted { booking(policy, passage.plan, &answers) } else { None };
        if !admitted {
            for (_, mut sent) in self.give_back(&passage, &mut answers) {
                let _ = sent.answer(deadline).await;
            }
        }
        passage.merge(&answers, &recalled);
        passage.is_waiting = false;
        let backend =
            if has_failed { Backend::Fallback } else { self.backend(policy, passage.plan, is_settled) };
        Charged { backend, booked }
    }

    pub(crate) fn recalls_refusal(&self, policy: &Policy, plan: &Plan, now: Now) -> bool {
        self.recall(policy, plan, now).iter().flatten().any(is_refusal)
    }

    fn recall(&self, policy: &Policy, plan: &Plan, now: Now) -> Answers {
        let recall = |claim: &Claim| {
            let budget = policy.budget_of(claim);
            let link = self.home(budget).filter(|_| claim.can_refuse())?;
            let subject = plan.subject(claim);
            self.refusals.recall(budget, subject, claim, now.steady, link.is_up(subject.0))
        };
        plan.claims.iter().map(recall).collect()
    }

    /// After a refusal: undoes what other groups granted, and remembers how the counters stand.
    fn give_back(&self, passage: &Passage, answers: &mut Answers) -> AllSent {
        let Passage { policy, plan, now, permits, .. } = passage;
        let mut refund = (*plan).clone();
        for (undone, answer) in refund.claims.iter_mut().zip(answers) {
            let (mode, subject) = (std::mem::replace(&mut undone.mode, Mode::Peek), plan.subject(undone));
            undone.granted = 0;
            let Some(answer) = answer else { continue };
            if needs_admission(mode) {
                (undone.granted, undone.stamp) = (std::mem::take(&mut answer.granted), answer.stamp);
                answer.used = answer.used.saturating_sub(undone.granted);
            }
            if answer.can_refuse() {
                self.refusals.remember(policy.budget_of(answer), subject, *answer, now.steady);
            }
        }
        let errand = Errand { purpose: Purpose::Settle, refused: false, permits };
        self.send(policy, &refund, errand, |_, claim| claim.granted > 0)
    }

    fn count_fallback(&self, policy: &Policy, claim: &Claim) {
        self.home(policy.budget_of(claim))
            .inspect(|link| _ = link.state.health.fallbacks.fetch_add(1, Relaxed));
    }

    /// Where a request was counted, given that no store failed it. One that memory settled asked none.
    fn backend(&self, policy: &Policy, plan: &Plan, is_settled: bool) -> Backend {
        let home = |claim: &Claim| self.home(policy.budget_of(claim));
        let is_away = |claim: &Claim| home(claim).is_some_and(|link| !link.is_up(plan.subject(claim).0));
        if is_settled && plan.claims.iter().any(is_away) {
            return Backend::Fallback;
        }
        plan.claims.iter().filter_map(home).map(|link| link.state.health.backend).max().unwrap_or_default()
    }
}

fn booking(policy: &Policy, plan: &Plan, answers: &Answers) -> Option<Plan> {
    plan.claims.iter().any(|claim| is_open(policy.budget_of(claim), claim)).then(|| {
        let mut booked = plan.clone();
        for (claim, answer) in booked.claims.iter_mut().zip(answers) {
            // The cost is what a lease renews, whether the store holds it yet or not.
            claim.cost = claim.granted;
            (claim.granted, claim.stamp) = answer.map_or((0, 0), |answer| (answer.granted, answer.stamp));
        }
        booked
    })
}

impl Passage<'_> {
    fn charge_memory(&mut self, recalled: &Answers) {
        if !recalled.iter().flatten().any(is_refusal) {
            return self.counters.charge(self.policy, self.plan, self.now);
        }
        // An `attempts` budget that is known to be spent is not charged here either.
        let spent = |(_, known): &(&mut Claim, &Option<Claim>)| known.as_ref().is_some_and(is_refusal);
        self.plan
            .claims
            .iter_mut()
            .zip(recalled)
            .filter(spent)
            .for_each(|(claim, _)| claim.mode = Mode::Enforce);
        self.counters.charge_part(self.policy, self.plan, self.now, true);
    }

    /// Gives back to memory what the stores did not grant. One that did not answer `may_have_run` its job.
    fn give_back(&mut self, answers: &Answers, admitted: bool, may_have_run: bool) {
        let excess = |claim: &Claim, answer: &Option<Claim>| match answer {
            _ if !admitted && needs_admission(claim.mode) => claim.granted,
            Some(answer) => claim.granted.saturating_sub(answer.granted),
            None => 0,
        };
        if self.plan.claims.iter().zip(answers).all(|(claim, answer)| excess(claim, answer) == 0) {
            return;
        }
        let mut refund = self.plan.clone();
        for ((claim, answer), undone) in self.plan.claims.iter_mut().zip(answers).zip(&mut refund.claims) {
            undone.granted = excess(claim, answer);
            claim.granted -= undone.granted;
            claim.used = claim.used.saturating_sub(undone.granted);
        }
        let is_stored = |claim: &Claim| {
            let is_granted = |answer: &Claim| answer.budget == claim.budget && answer.granted > 0;
            self.stores.has_share(self.policy.budget_of(claim))
                && (may_have_run || !admitted && answers.iter().flatten().any(is_granted))
        };
        self.counters.note_refunds(self.policy, &refund, self.now, is_stored);
        self.counters.refund(self.policy, &mut refund, self.now, |_| true);
        // Without a permit, a write-back may have taken the charge to the store meanwhile.
        if self.permits.iter().all(Option::is_none) {
            self.stores.add_to_backlog(self.policy, &refund, |_| true);
        }
    }

    /// Leaves in each claim the stricter of memory's figures and the store's.
    fn merge(&mut self, answers: &Answers, recalled: &Answers) {
        let mut ends_sooner = false;
        for (claim, answer) in self.plan.claims.iter().zip(answers) {
            // The store has evicted or dropped a counter that this node has charged.
            if answer.is_some_and(|theirs| theirs.used == theirs.granted) && claim.used > claim.granted {
                self.stores.add_to_backlog(self.policy, self.plan, |other| std::ptr::eq(other, claim));
            }
        }
        for ((claim, answer), recalled) in self.plan.claims.iter_mut().zip(answers).zip(recalled) {
            claim.store_stamp = answer.filter(|answer| answer.granted > 0).map_or(0, |answer| answer.stamp);
            let Some(theirs) = answer.or(*recalled) else { continue };
            // A window that another node opened ends before the one that this node opened for it.
            let algorithm = &self.policy.budget_of(claim).algorithm;
            if matches!(algorithm, Algorithm::Fixed | Algorithm::Calendar(_))
                && (1..claim.reset).contains(&theirs.reset)
            {
                (claim.reset, ends_sooner) = (theirs.reset, true);
            }
            if claim.blocks() && theirs.blocks() {
                claim.reset = claim.reset.max(theirs.reset);
            } else if theirs.used >= claim.used {
                claim.reset = theirs.reset;
            }
            claim.used = claim.used.max(theirs.used);
            claim.fits &= theirs.fits;
        }
        if ends_sooner {
            self.counters.end_windows_at_reset(self.policy, self.plan, self.now);
        }
    }
}

/// Turns a claim that memory has charged into one for a store, which must grant no more than memory did.
fn limit_to_memory(claim: &mut Claim) {
    match (claim.mode, std::mem::take(&mut claim.granted)) {
        (Mode::Attempt, 0) => claim.mode = Mode::Enforce,
        (Mode::Observe | Mode::Partial, 0) => claim.mode = Mode::Peek,
        (Mode::Partial, granted) => claim.cost = granted,
        _ => {}
    }
}

fn is_refusal(claim: &Claim) -> bool {
    claim.can_refuse() && !claim.fits
}

fn needs_admission(mode: Mode) -> bool {
    matches!(mode, Mode::Enforce | Mode::Observe | Mode::Partial)
}
