//! The policy in force and its counters.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;
use quotagate_core::{
    Backend, Budget, Claim, Counters, CountersUsage, Facts, Micros, Mode, Now, Party, Plan, Policy, Standing,
    Subject, WhenSpent, Whose,
};

use crate::clock::Clock;
use crate::receipt::Receipt;
use crate::saved::{self, Moment};
#[cfg(feature = "stores")]
use crate::stores::{Booking, StoreSettings, Stores};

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
    #[cfg(feature = "stores")]
    stores: Option<Arc<Stores>>,
}

/// How a store has served a limiter.
#[derive(Clone, Copy, Debug)]
pub struct StoreHealth {
    /// `redis` or `database`.
    pub store: &'static str,
    /// Whether counting takes place there.
    pub is_up: bool,
    /// How often it has become unavailable.
    pub outages: u64,
    /// The calls made to it, each for one request or more.
    pub calls: u64,
    /// The requests that memory counted in its place.
    pub fallbacks: u64,
}

impl Shared {
    fn new(mut policy: Policy, settings: Settings) -> Self {
        let counters = Counters::new(settings.counter_memory);
        counters.adopt(&mut policy);
        Self {
            policy: ArcSwap::from_pointee(policy),
            counters,
            clock: settings.clock,
            #[cfg(feature = "stores")]
            stores: None,
        }
    }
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
    pub fn new(policy: Policy, settings: Settings) -> Self {
        Self(Arc::new(Shared::new(policy, settings)))
    }

    /// The policy in force. A request keeps the one that it started with.
    #[inline]
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy.load_full()
    }

    /// Puts another policy in force. Budgets that are still the same keep their counts.
    pub fn reload(&self, mut policy: Policy) {
        for budget in self.0.counters.adopt(&mut policy) {
            tracing::info!(%budget, "budget starts afresh: it is new, or has a new `per` or algorithm");
        }
        self.0.policy.store(Arc::new(policy));
        self.forget_refusals(&[]);
    }

    /// The time by this limiter's clock.
    #[inline]
    pub fn now(&self) -> Now {
        self.0.clock.now()
    }

    /// Matches, plans and charges a request in one call.
    #[inline]
    #[allow(clippy::manual_async_fn, reason = "an `async fn` would hold the facts twice")]
    pub fn decide(&self, mut facts: Facts<'_>, party: Party<'_>) -> impl Future<Output = Decision> + Send {
        async move {
            #[cfg(feature = "stores")]
            if self.0.stores.is_some() {
                return Box::pin(async {
                    let (policy, now) = (self.policy(), self.now());
                    self.charge(&policy, plan(&policy, &mut facts, party, now), now).await
                })
                .await;
            }
            let (now, policy) = (self.now(), self.0.policy.load());
            self.charge_memory(&policy, plan(&policy, &mut facts, party, now), now)
        }
    }

    /// Charges a plan that `policy` made.
    #[inline]
    #[allow(clippy::manual_async_fn, reason = "an `async fn` would hold the plan twice")]
    pub fn charge(
        &self,
        policy: &Arc<Policy>,
        plan: Plan,
        now: Now,
    ) -> impl Future<Output = Decision> + Send {
        async move {
            #[cfg(feature = "stores")]
            if let Some(stores) = self.0.stores.as_ref().filter(|stores| stores.concern(policy, &plan)) {
                return Box::pin(self.charge_stores(stores, policy, plan, now)).await;
            }
            self.charge_memory(policy, plan, now)
        }
    }

    #[inline(always)]
    fn charge_memory(&self, policy: &Arc<Policy>, mut plan: Plan, now: Now) -> Decision {
        self.0.counters.charge(policy, &mut plan, now);
        self.decision(policy, plan, now)
    }

    /// Whether this node knows, without asking a store, that a plan would be refused. Nothing is spent.
    pub fn foresees_refusal(&self, policy: &Policy, plan: &Plan, now: Now) -> bool {
        #[cfg(feature = "stores")]
        if self.0.stores.as_ref().is_some_and(|stores| stores.recalls_refusal(policy, plan, now)) {
            return true;
        }
        let mut peek = plan.clone();
        peek.claims.retain(Claim::can_refuse);
        peek.claims.iter_mut().for_each(|claim| claim.mode = Mode::Peek);
        self.0.counters.charge(policy, &mut peek, now);
        peek.claims.iter().any(|claim| !claim.fits)
    }

    #[inline(always)]
    fn decision(&self, policy: &Arc<Policy>, plan: Plan, now: Now) -> Decision {
        for claim in plan
            .claims
            .iter()
            .filter(|claim| !claim.fits && !matches!(claim.mode, Mode::Peek | Mode::Overdraw))
        {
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
        let plan = policy.usage_plan(party, address, item);
        let decision = self.charge(&policy, plan, self.now()).await;
        let this_node_only = decision.backend == Backend::Fallback;
        policy
            .standings(&decision.plan)
            .into_iter()
            .map(|standing| Standing { this_node_only, ..standing })
            .collect()
    }

    /// Clears counts, here and in the stores; one that is away follows when it is back. Requests in
    /// flight keep their `concurrent` slots. Other nodes must each call [`Self::reset_own`].
    pub async fn reset(&self, whose: Whose<'_>) {
        #[cfg(feature = "stores")]
        if let Some(stores) = &self.0.stores {
            stores.clear(&self.policy().subject_prefix(whose)).await;
        }
        self.reset_own(whose);
    }

    /// Clears counts in this node's memory alone.
    pub fn reset_own(&self, whose: Whose<'_>) {
        let prefix = self.policy().subject_prefix(whose);
        self.0.counters.clear(|subject| subject.0.starts_with(&prefix));
        self.forget_refusals(&prefix);
    }

    #[cfg_attr(not(feature = "stores"), allow(unused_variables))]
    fn forget_refusals(&self, prefix: &[u8]) {
        #[cfg(feature = "stores")]
        self.0.stores.iter().for_each(|stores| stores.forget(prefix));
    }

    /// Writes memory's counts to a file. This blocks the calling thread, but no request.
    pub fn save_counts(&self, file: &Path) -> std::io::Result<()> {
        let now = self.now();
        saved::save(&self.0.counters, file, now, self.moment(now))
    }

    /// Takes up saved counts, and returns the Unix time at which they were saved. A file that cannot be
    /// read is set aside and logged. Call it before the first request.
    pub fn restore_counts(&self, file: &Path) -> Option<Micros> {
        let now = self.now();
        saved::restore(&self.0.counters, file, now, self.moment(now))
    }

    fn moment(&self, now: Now) -> Moment {
        if self.0.clock.is_manual() { Moment::by_wall_clock(now) } else { Moment::by_system(now) }
    }

    /// Frees expired counters, a part at a time. Call it every second.
    pub fn tidy(&self) {
        self.0.counters.sweep_some(self.now());
    }

    /// The counters in this node's memory that are nearest their limits: see [`Counters::fullest`]. This
    /// blocks the calling thread while it reads them all.
    pub fn fullest<'p>(
        &self,
        policy: &'p Policy,
        most: usize,
        figure: impl Fn(&Budget, Subject) -> u64,
    ) -> Vec<(&'p Budget, Vec<u8>, Standing)> {
        self.0.counters.fullest(policy, self.now(), most, figure)
    }

    /// The ids of a user's keys that have counters in this node's memory, whoever issued them.
    pub fn keys_counted(&self, user: &str) -> std::collections::BTreeSet<String> {
        let policy = self.policy();
        if !policy.budgets().iter().any(|budget| budget.per.names().any(|part| part == "key")) {
            return Default::default();
        }
        self.0.counters.keys_under(&policy.subject_prefix(Whose::User(user)))
    }

    /// How full the counters are.
    pub fn usage(&self) -> CountersUsage {
        self.0.counters.usage()
    }

    pub(crate) fn refund(&self, policy: &Policy, plan: &mut Plan, chosen: impl Fn(&Claim) -> bool) {
        self.0.counters.refund(policy, plan, self.now(), chosen);
    }

    /// Gives each claim's cost back from its counter's newest charges, here and in the stores.
    pub(crate) async fn take_back(&self, policy: &Arc<Policy>, mut plan: Plan) {
        for claim in &mut plan.claims {
            (claim.granted, claim.stamp) = (claim.cost, Claim::NEWEST);
        }
        #[cfg(feature = "stores")]
        if let Some(stores) = &self.0.stores {
            let mut booking = Booking::new(stores, policy, plan.clone());
            booking.refund(|_| true);
            booking.settled().await;
        }
        self.refund(policy, &mut plan, |_| true);
    }

    pub(crate) fn charge_late(&self, policy: &Policy, mut plan: Plan) {
        self.0.counters.charge(policy, &mut plan, self.now());
    }

    fn log_first_refusal(&self, policy: &Policy, plan: &Plan, claim: &Claim, now: Now) {
        if self.0.counters.first_refusal(policy, plan, claim, now) {
            let action = match policy.budget_of(claim).when_spent {
                _ if claim.can_refuse() => "refused",
                WhenSpent::Trim => "trimmed",
                WhenSpent::Flag => "flagged",
                _ => "would refuse",
            };
            tracing::info!(budget = %policy.budget_of(claim).name, limit = claim.limit, "{action} {}", plan.subject(claim));
        }
    }
}

#[inline(always)]
fn plan(policy: &Policy, facts: &mut Facts, party: Party, now: Now) -> Plan {
    facts.wall = now.wall;
    policy.plan(&policy.classify(facts), party)
}

#[cfg(feature = "stores")]
impl Limiter {
    /// A limiter that also counts in stores. One that is away does not stop it. Their upkeep runs on the
    /// current runtime, and each thread that charges gets a connection to Redis on its own.
    pub async fn with_stores(policy: Policy, settings: Settings, stores: StoreSettings) -> Self {
        Self::beside(policy, settings, Stores::open(stores).await)
    }

    pub(crate) fn beside(policy: Policy, settings: Settings, stores: Stores) -> Self {
        Self(Arc::new(Shared { stores: Some(Arc::new(stores)), ..Shared::new(policy, settings) }))
    }

    /// How each store has served.
    pub fn store_health(&self) -> Vec<StoreHealth> {
        self.0.stores.iter().flat_map(|stores| stores.health()).collect()
    }

    /// Frees this node's slots in the stores and sends the refunds that wait. Call it at a clean stop,
    /// while the runtimes that served requests still run.
    pub async fn flush(&self) {
        if let Some(stores) = &self.0.stores {
            stores.close().await;
        }
    }

    /// Keeps `node` on Redis's list of live nodes for `lease`, and returns that list if Redis answers.
    #[cfg(feature = "redis")]
    pub async fn roll_call(&self, node: &str, lease: std::time::Duration) -> Option<Vec<String>> {
        self.0.stores.as_ref()?.roll_call(node, lease).await
    }

    async fn charge_stores(
        &self,
        stores: &Arc<Stores>,
        policy: &Arc<Policy>,
        mut plan: Plan,
        now: Now,
    ) -> Decision {
        let charged = stores.charge(&self.0.counters, policy, &mut plan, now).await;
        let mut decision = Decision { backend: charged.backend, ..self.decision(policy, plan, now) };
        if let (Some(receipt), Some(booked)) = (&mut decision.receipt, charged.booked) {
            receipt.book(Booking::new(stores, policy, booked));
        }
        decision
    }
}
