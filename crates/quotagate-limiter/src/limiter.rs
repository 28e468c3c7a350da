//! The policy in force and its counters.

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use quotagate_core::{
    Backend, Claim, Counters, CountersUsage, Facts, Now, Party, Plan, Policy, Standing, Whose,
};

use crate::clock::Clock;
use crate::receipt::Receipt;

/// How a [`Limiter`] is deployed.
#[derive(Debug)]
pub struct Settings {
    /// The bytes that counters may take before the least-used ones are dropped.
    pub counter_memory: usize,
    /// Where the time comes from.
    pub clock: Clock,
}

impl Default for Settings {
    fn default() -> Self {
        Self { counter_memory: 512 << 20, clock: Clock::default() }
    }
}

/// Decides requests by a policy. Its clones share the policy and the counts.
#[derive(Clone)]
pub struct Limiter(Arc<Shared>);

struct Shared {
    policy: ArcSwap<Policy>,
    counters: Counters,
    clock: Clock,
}

/// What came of charging a request.
pub struct Decision {
    /// The charged plan, which has the verdict and each budget's figures.
    pub plan: Plan,
    /// When it was charged.
    pub now: Now,
    /// Where it was counted.
    pub backend: Backend,
    /// What is left to settle, if anything.
    pub receipt: Option<Receipt>,
}

impl Limiter {
    /// A limiter with nothing spent.
    pub fn new(mut policy: Policy, settings: Settings) -> Self {
        let counters = Counters::new(settings.counter_memory);
        counters.adopt(&mut policy);
        Self(Arc::new(Shared { policy: ArcSwap::from_pointee(policy), counters, clock: settings.clock }))
    }

    /// The policy in force. A request keeps the one that it started with.
    #[inline]
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy.load_full()
    }

    /// Puts another policy in force. Budgets that are still the same keep their counts.
    pub fn reload(&self, mut policy: Policy) {
        for budget in self.0.counters.adopt(&mut policy) {
            tracing::info!(%budget, "budget starts afresh: its name, `per` or algorithm is new");
        }
        self.0.policy.store(Arc::new(policy));
    }

    /// The time by this limiter's clock.
    #[inline]
    pub fn now(&self) -> Now {
        self.0.clock.now()
    }

    /// Matches, plans and charges a request in one call.
    #[inline]
    pub async fn decide(&self, facts: Facts<'_>, party: Party<'_>) -> Decision {
        let (policy, now) = (self.0.policy.load(), self.now());
        let plan = policy.plan(&policy.classify(&Facts { wall: now.wall, ..facts }), party);
        self.charge(&policy, plan, now).await
    }

    /// Charges a plan that `policy` made.
    #[inline]
    pub async fn charge(&self, policy: &Arc<Policy>, mut plan: Plan, now: Now) -> Decision {
        self.0.counters.charge(policy, &mut plan, now);
        for claim in plan.claims.iter().filter(|claim| !claim.fits) {
            self.log_first_refusal(policy, &plan, claim, now);
        }
        Decision { receipt: Receipt::of(self, policy, &plan), plan, now, backend: Backend::Memory }
    }

    /// How a party's counters stand. Those that need an address or an item are left out unless one is
    /// given. Nothing is spent.
    pub async fn standings(
        &self,
        party: Party<'_>,
        address: Option<IpAddr>,
        item: Option<&str>,
    ) -> Vec<Standing> {
        let policy = self.policy();
        let mut plan = policy.usage_plan(party, address, item);
        self.0.counters.charge(&policy, &mut plan, self.now());
        policy.standings(&plan)
    }

    /// Clears counts. Requests in flight keep their `concurrent` slots.
    pub async fn reset(&self, whose: Whose<'_>) {
        let prefix = self.policy().subject_prefix(whose);
        self.0.counters.clear(|subject| subject.0.starts_with(&prefix));
    }

    /// Frees expired counters, a part at a time. Call it every second.
    pub fn tidy(&self) {
        self.0.counters.sweep_some(self.now());
    }

    /// How full the counters are.
    pub fn usage(&self) -> CountersUsage {
        self.0.counters.usage()
    }

    pub(crate) fn refund(&self, policy: &Policy, plan: &mut Plan, chosen: impl Fn(&Claim) -> bool) {
        self.0.counters.refund(policy, plan, self.now(), chosen);
    }

    pub(crate) fn charge_late(&self, policy: &Policy, mut plan: Plan) {
        self.0.counters.charge(policy, &mut plan, self.now());
    }

    fn log_first_refusal(&self, policy: &Policy, plan: &Plan, claim: &Claim, now: Now) {
        if self.0.counters.first_refusal(policy, plan, claim, now) {
            let action = if claim.can_refuse() { "refused" } else { "would refuse" };
            tracing::info!(budget = %policy.budget_of(claim).name, limit = claim.limit, "{action} {}", plan.subject(claim));
        }
    }
}
