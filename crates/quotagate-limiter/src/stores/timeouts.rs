//! How long a store is waited for.

use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::store::Fault;

pub(super) const TOO_SLOW: &str = "it did not answer in time";
const SHORTEST_SILENCE: Duration = Duration::from_millis(100);
const LONGEST_SILENCE: Duration = Duration::from_secs(1);
/// Opening a connection with TLS and a password takes four, with no response in between.
const ROUND_TRIPS_OF_SILENCE: u32 = 5;

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// The longest that a request waits, if the user has set that.
    cap: Option<Duration>,
    /// How long a call is given before its connection is replaced.
    pub(super) call: Duration,
}

impl Timeouts {
    pub(super) fn new(cap: Option<Duration>) -> Self {
        Self { cap, call: cap.unwrap_or_default().max(2 * LONGEST_SILENCE) }
    }

    /// When a request that starts to wait now must go on, whatever the store does.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.cap.map(|cap| Instant::now() + cap)
    }

    /// How long a store may leave all calls unanswered before it counts as down.
    pub(super) fn silence(&self, round_trip: Duration) -> Duration {
        self.cap.unwrap_or((round_trip * ROUND_TRIPS_OF_SILENCE).clamp(SHORTEST_SILENCE, LONGEST_SILENCE))
    }

    /// Whether a store that takes this long is worth waiting for.
    pub(super) fn allows(&self, time: Duration) -> bool {
        time <= self.cap.unwrap_or(LONGEST_SILENCE)
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    timeout(limit, work).await.map_err(|_| TOO_SLOW)?
}

#[inline]
pub(super) async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
}
