//! Keeps requests away from the counters whose shares are being written back.
//!
//! A charge reaches memory first and the store later. A share that was read in between would hold a unit
//! that the store then adds again, or refuses. So each charge holds a permit until both have it, and a
//! write-back waits for the permits that are out. Only requests for its own subjects wait for it in turn.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

pub(super) type Subjects = HashSet<Box<[u8]>>;

#[derive(Default)]
pub(super) struct Pause(ArcSwap<Period>);

/// The time from one change of the paused subjects to the next.
#[derive(Default)]
struct Period {
    paused: Arc<Subjects>,
    ended: CancellationToken,
    dropped: CancellationToken,
    /// Keeps the next period alive, so that it is dropped only after the permits of all earlier ones.
    next: OnceLock<Arc<Period>>,
}

impl Drop for Period {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

#[derive(Clone)]
pub(super) struct Permit {
    _period: Arc<Period>,
}

/// Dropping it lets the requests go on.
pub(super) struct Paused<'a> {
    pause: &'a Pause,
    /// Is cancelled when no permit from before the pause is left.
    pub(super) drained: CancellationToken,
}

impl Pause {
    /// A permit, or else a token that is cancelled when it is worth asking again.
    #[inline]
    pub(super) fn permit<'a>(
        &self,
        mut subjects: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Permit, CancellationToken> {
        let period = self.0.load_full();
        if !period.paused.is_empty() && subjects.any(|subject| period.paused.contains(subject)) {
            return Err(period.ended.clone());
        }
        Ok(Permit { _period: period })
    }

    pub(super) fn begin(&self, subjects: Arc<Subjects>) -> Paused<'_> {
        Paused { pause: self, drained: self.next_period(subjects) }
    }

    fn next_period(&self, paused: Arc<Subjects>) -> CancellationToken {
        let mut next = Period::default();
        next.paused = paused;
        let next = Arc::new(next);
        let last = self.0.swap(Arc::clone(&next));
        let _ = last.next.set(next);
        last.ended.cancel();
        last.dropped.clone()
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.pause.next_period(Arc::default());
    }
}
