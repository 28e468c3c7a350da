//! Whether a store serves, and how far away it is.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use quotagate_core::Backend;
use tokio::sync::Notify;

use super::store::Fault;
use crate::limiter::StoreHealth;
use crate::warn_rarely;

const MOST_CAUSES: usize = 16;

pub(super) struct Health {
    pub(super) backend: Backend,
    lanes_down: AtomicUsize,
    /// The part of each lane that is down.
    parts_down: Mutex<Vec<usize>>,
    /// The causes that have been logged in this outage.
    causes: Mutex<Vec<String>>,
    outages: AtomicU64,
    /// Tells the other lanes of an outage. An idle one would otherwise learn of it only after the store is
    /// back, and report a second one.
    pub(super) outage_began: Notify,
    pub(super) calls: AtomicU64,
    pub(super) fallbacks: AtomicU64,
    /// A moving average in microseconds, or 0 before the first is measured.
    round_trip: AtomicU64,
}

impl Health {
    pub(super) fn new(backend: Backend) -> Self {
        Self {
            backend,
            lanes_down: 0.into(),
            parts_down: Mutex::default(),
            causes: Mutex::default(),
            outages: 0.into(),
            outage_began: Notify::new(),
            calls: 0.into(),
            fallbacks: 0.into(),
            round_trip: 0.into(),
        }
    }

    pub(super) fn round_trip(&self) -> Duration {
        Duration::from_micros(self.round_trip.load(Relaxed))
    }

    pub(super) fn set_round_trip(&self, time: Duration) {
        self.round_trip.store((time.as_micros() as u64).max(1), Relaxed);
    }

    pub(super) fn note_round_trip(&self, time: Duration) {
        self.set_round_trip((self.round_trip() * 7 + time) / 8);
    }

    pub(super) fn is_up(&self) -> bool {
        self.lanes_down.load(Relaxed) == 0
    }

    pub(super) fn is_part_up(&self, part: usize) -> bool {
        self.is_up() || !self.parts_down.lock().contains(&part)
    }

    pub(super) fn lane_failed(&self, part: usize, cause: &Fault) {
        let (is_news, is_first) = self.change(|down| {
            down.push(part);
            (down.iter().filter(|&&other| other == part).count() == 1, down.len() == 1)
        });
        if is_news {
            self.outage_began.notify_waiters();
        }
        if is_first {
            self.outages.fetch_add(1, Relaxed);
            *self.causes.lock() = vec![cause.0.clone()];
            tracing::warn!(store = %self.backend.name(), %cause, "store unavailable: counting in memory");
        }
    }

    /// Logs why a lane stays down, unless that has been said.
    pub(super) fn lane_still_down(&self, cause: Fault) {
        let mut causes = self.causes.lock();
        if !causes.contains(&cause.0) && causes.len() < MOST_CAUSES {
            warn_rarely!(store = %self.backend.name(), %cause, "the store still cannot be used");
            causes.push(cause.0);
        }
    }

    pub(super) fn lane_recovered(&self, part: usize) {
        if self.lane_ended_down(part) {
            tracing::info!(store = %self.backend.name(), "store is back: counting there again");
        }
    }

    /// Returns whether it was the last that was down.
    pub(super) fn lane_ended_down(&self, part: usize) -> bool {
        self.change(|down| {
            down.iter().position(|&other| other == part).map(|at| down.swap_remove(at));
            down.is_empty()
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Vec<usize>) -> T) -> T {
        let mut down = self.parts_down.lock();
        let result = change(&mut down);
        self.lanes_down.store(down.len(), Relaxed);
        result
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
