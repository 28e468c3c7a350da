//! Peeks, partial grants, late charges and refunds, each made of plain charges.

use std::sync::Arc;

use quotagate_core::{Action, Budget, Claim, Count, Mode, Now, Plan, Policy, Question, Verdict};

use super::{Decision, Limiter};

impl Decision {
    /// Makes a refundable charge as if another budget had refused it: only `attempts` stay spent.
    pub async fn undo(&mut self, policy: &Policy) {
        let Some(mut receipt) = self.receipt.take() else { return };
        let goes_back = |budget: &Budget| budget.count != Count::Attempts;
        receipt.refund_chosen(goes_back);
        receipt.settled().await;
        for claim in self.plan.claims.iter_mut().filter(|claim| goes_back(policy.budget_of(claim))) {
            claim.used = claim.used.saturating_sub(std::mem::take(&mut claim.granted));
        }
    }
}

impl Limiter {
    /// Like [`Self::charge`], with the amount and the action of a question.
    #[inline]
    pub async fn ask(
        &self,
        policy: &Arc<Policy>,
        mut plan: Plan,
        now: Now,
        question: &Question<'_>,
    ) -> Decision {
        question.price(policy, &mut plan);
        match question.action {
            Action::Charge => self.charge(policy, plan, now).await,
            Action::Peek => Box::pin(self.charge_as(Mode::Peek, policy, plan, now)).await,
            Action::Partial => Box::pin(self.grant_what_fits(policy, plan, question)).await,
            Action::Late | Action::TakeBack => Box::pin(self.correct(policy, plan, question.action)).await,
        }
    }

    /// Charges in another mode, and judges the result by the claims' own.
    async fn charge_as(&self, mode: Mode, policy: &Arc<Policy>, mut plan: Plan, now: Now) -> Decision {
        let own: Vec<_> =
            plan.claims.iter_mut().map(|claim| std::mem::replace(&mut claim.mode, mode)).collect();
        let mut decision = self.charge(policy, plan, now).await;
        decision.plan.claims.iter_mut().zip(own).for_each(|(claim, mode)| claim.mode = mode);
        decision
    }

    /// What has already happened cannot be refused.
    async fn correct(&self, policy: &Arc<Policy>, mut plan: Plan, action: Action) -> Decision {
        if action == Action::TakeBack {
            self.take_back(policy, plan.clone()).await;
            plan.claims.iter_mut().for_each(|claim| claim.cost = 0);
        }
        let mode = if action == Action::Late { Mode::Overdraw } else { Mode::Peek };
        let mut decision = self.charge_as(mode, policy, plan, self.now()).await;
        decision.plan.claims.iter_mut().for_each(|claim| claim.fits = true);
        decision
    }

    /// Every budget must be charged the same, so the room is read first. If another request takes some
    /// of it in between, less is asked.
    async fn grant_what_fits(
        &self,
        policy: &Arc<Policy>,
        mut plan: Plan,
        question: &Question<'_>,
    ) -> Decision {
        let is_priced = |claim: &Claim| question.prices(policy, claim);
        let room = |seen: &Plan| {
            let limiting = seen.claims.iter().filter(|claim| is_priced(claim) && claim.can_refuse());
            // Asking for one unit gets a refusal with the wait for it.
            limiting.map(Claim::remaining).min().unwrap_or(u64::MAX).max(1)
        };
        let mut most = room(&self.charge_as(Mode::Peek, policy, plan.clone(), self.now()).await.plan);
        loop {
            for claim in plan.claims.iter_mut().filter(|claim| is_priced(claim)) {
                claim.cost = claim.cost.min(most);
            }
            let decision = self.charge(policy, plan.clone(), self.now()).await;
            let before = std::mem::replace(&mut most, room(&decision.plan));
            if decision.plan.verdict() == Verdict::Pass || most >= before {
                return decision;
            }
            // An `attempts` budget has counted this request now.
            for (claim, tried) in plan.claims.iter_mut().zip(&decision.plan.claims) {
                claim.cost -= tried.granted.min(claim.cost);
            }
        }
    }
}
