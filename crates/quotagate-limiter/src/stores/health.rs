//! Whether a store serves, for the log and the metrics.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use quotagate_core::Backend;
use tokio::sync::Notify;

use super::store::Fault;
use crate::limiter::StoreHealth;

pub(super) struct Health {
    pub(super) backend: Backend,
    lanes_down: AtomicUsize,
    outages: AtomicU64,
    /// Tells the other lanes of an outage. An idle one would otherwise learn of it only after the store is
    /// back, and report a second one.
    pub(super) outage_began: Notify,
    pub(super) calls: AtomicU64,
    pub(super) fallbacks: AtomicU64,
}

impl Health {
    pub(super) fn new(backend: Backend) -> Self {
        Self {
            backend,
            lanes_down: 0.into(),
            outages: 0.into(),
            outage_began: Notify::new(),
            calls: 0.into(),
            fallbacks: 0.into(),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.lanes_down.load(Relaxed) == 0
    }

    pub(super) fn lane_failed(&self, cause: &Fault) {
        if self.lanes_down.fetch_add(1, Relaxed) == 0 {
            self.outages.fetch_add(1, Relaxed);
            self.outage_began.notify_waiters();
            tracing::warn!(store = %self.backend.name(), %cause, "store unavailable: counting in memory");
        }
    }

    pub(super) fn lane_recovered(&self) {
        if self.lanes_down.fetch_sub(1, Relaxed) == 1 {
            tracing::info!(store = %self.backend.name(), "store is back: counting there again");
        }
    }

    pub(super) fn lane_ended_down(&self) {
        self.lanes_down.fetch_sub(1, Relaxed);
    }

    pub(super) fn report(&self) -> StoreHealth {
        StoreHealth {
            store: self.backend.name(),
            is_up: self.is_up(),
            outages: self.outages.load(Relaxed),
            calls: self.calls.load(Relaxed),
            fallbacks: self.fallbacks.load(Relaxed),
        }
    }
}
