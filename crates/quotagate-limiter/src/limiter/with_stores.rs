//! A limiter that also counts on Redis or in the database.

use std::sync::Arc;

use quotagate_core::{Now, Plan, Policy};

use super::{Decision, Limiter, Settings, Shared, StoreHealth};
use crate::stores::{Booking, StoreSettings, Stores};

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
    #[doc(hidden)]
    pub async fn roll_call(&self, node: &str, lease: std::time::Duration) -> Option<Vec<String>> {
        self.0.stores.as_ref()?.roll_call(node, lease).await
    }

    pub(super) async fn charge_stores(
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
