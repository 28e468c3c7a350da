//! Reading, clearing, saving and tidying counts: all that is not a request's.

use std::net::IpAddr;
use std::path::Path;

use quotagate_core::{Backend, Budget, CountersUsage, Micros, Now, Party, Policy, Standing, Subject, Whose};

use super::Limiter;
use crate::saved::{self, Moment};

impl Limiter {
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
    #[doc(hidden)]
    pub fn reset_own(&self, whose: Whose<'_>) {
        let prefix = self.policy().subject_prefix(whose);
        self.0.counters.clear(|subject| subject.0.starts_with(&prefix));
        self.forget_refusals(&prefix);
    }

    #[cfg_attr(not(feature = "stores"), allow(unused_variables))]
    pub(super) fn forget_refusals(&self, prefix: &[u8]) {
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

    /// Frees a part of the expired counters. Decisions do this by themselves, unless a timer calls it every
    /// second, which also frees the memory of a limiter that is idle.
    pub fn tidy(&self) {
        self.0.sweeps.run_on_timer(&self.0.counters, self.now());
    }

    /// The counters in this node's memory that are nearest their limits: see [`Counters::fullest`]. This
    /// blocks the calling thread while it reads them all.
    #[doc(hidden)]
    pub fn fullest<'p>(
        &self,
        policy: &'p Policy,
        most: usize,
        figure: impl Fn(&Budget, Subject) -> u64,
    ) -> Vec<(&'p Budget, Vec<u8>, Standing)> {
        self.0.counters.fullest(policy, self.now(), most, figure)
    }

    /// The ids of a user's keys that have counters in this node's memory, whoever issued them.
    #[doc(hidden)]
    pub fn keys_counted(&self, user: &str) -> std::collections::BTreeSet<String> {
        let policy = self.policy();
        if !policy.budgets().iter().any(|budget| budget.per.names().any(|part| part == "key")) {
            return Default::default();
        }
        self.0.counters.keys_under(&policy.subject_prefix(Whose::User(user)))
    }

    /// How full the counters are.
    pub fn usage(&self) -> CountersUsage {
        let now = self.now();
        while self.0.sweeps.run_if_due(&self.0.counters, now) {}
        self.0.counters.usage()
    }
}
