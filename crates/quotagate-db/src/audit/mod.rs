//! The audit log.
//!
//! A record is encoded (`row`) into a lane of the `queue`. Once a second the `writer` cuts each lane into
//! compressed `block`s with a `bloom` filter each, and puts them in the `store`. A `scan` opens only the
//! blocks whose lane, times and filter fit. `tidy` merges small blocks and applies `retention`.
//!
//! A flood costs only its own sender's records: each caller has a `fair_share` of the queue, and a heavy one
//! is the `owner` of its blocks. While the database fails, blocks are copied to the `spool`.

mod block;
mod bloom;
mod export;
mod fair_share;
mod filter;
#[cfg(fuzzing)]
pub mod fuzzing;
mod lane;
mod owner;
mod queue;
mod record;
mod retention;
mod row;
mod scan;
mod search;
mod spool;
mod store;
mod tidy;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::AbortHandle;

pub use export::{Format, RecordWriter};
pub use filter::AuditFilter;
pub use record::{Entry, Event, Kind, Record};
pub use search::Follower;

use crate::{Database, Result};

const WRITE_EVERY: Duration = Duration::from_secs(1);
const TIDY_EVERY: Duration = Duration::from_secs(5);
/// Fewer than the reading connections, so that searches cannot hold up changes to keys.
const PARALLEL_SCANS: usize = 4;

/// How much the audit log keeps.
#[derive(Clone, Copy, Debug)]
pub struct AuditSettings {
    /// Older records are removed; 90 days by default.
    pub max_age: Duration,
    /// The most that the records of requests take; 2 GiB by default. The heaviest callers lose theirs first.
    pub max_bytes: u64,
    /// How much may wait to be written, for users', anonymous and admin records each; 64 MiB by default.
    pub queue_bytes: usize,
}

impl Default for AuditSettings {
    fn default() -> Self {
        Self { max_age: Duration::from_hours(90 * 24), max_bytes: 2 << 30, queue_bytes: 64 << 20 }
    }
}

/// The record of every request and admin change. Cheap to clone.
#[derive(Clone)]
pub struct AuditLog {
    shared: Arc<Shared>,
    background: Arc<Background>,
}

struct Shared {
    database: Database,
    settings: AuditSettings,
    clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    queue: Arc<queue::Queue>,
    writer: Mutex<writer::Writer>,
    scans: Semaphore,
    failing: AtomicBool,
}

struct Background([AbortHandle; 2]);

impl AuditLog {
    /// Starts writing and tidying in tasks of the current Tokio runtime. `clock` tells records' ages.
    pub fn start(
        database: Database,
        settings: AuditSettings,
        clock: impl Fn() -> Timestamp + Send + Sync + 'static,
    ) -> Result<Self> {
        let queue = Arc::new(queue::Queue::new(settings.queue_bytes));
        let writer = Mutex::new(writer::Writer::new(Arc::clone(&queue), database.file("audit-spool"))?);
        let scans = Semaphore::new(PARALLEL_SCANS);
        let (clock, failing) = (Box::new(clock), AtomicBool::new(false));
        let shared = Arc::new(Shared { database, settings, clock, queue, writer, scans, failing });
        let writing = repeat(&shared, WRITE_EVERY, "writing", |shared| async move { shared.flush().await });
        let tidying = repeat(&shared, TIDY_EVERY, "tidying", |shared| async move { shared.tidy().await });
        Ok(Self { shared, background: Arc::new(Background([writing, tidying])) })
    }

    /// Queues a record, or counts it as lost if the queue is full. Never waits for I/O.
    pub fn record(&self, entry: Entry<'_>) {
        self.shared.queue.push(&entry);
    }

    /// How many records did not fit the queue since the start.
    pub fn lost(&self) -> u64 {
        self.shared.queue.lost()
    }

    /// Roughly how many bytes wait to be written.
    pub fn queued_bytes(&self) -> usize {
        self.shared.queue.bytes()
    }

    /// Whether the latest attempt to write failed.
    pub fn is_failing(&self) -> bool {
        self.shared.failing.load(Relaxed)
    }

    /// Writes everything that was recorded before the call. After an error it still waits in the queue.
    pub async fn flush(&self) -> Result<()> {
        self.shared.flush().await
    }

    /// Merges small blocks and applies retention now. It also happens by itself.
    pub async fn tidy(&self) -> Result<()> {
        self.shared.tidy().await
    }

    /// Stops the background tasks and writes what is left. The error says how many records were not
    /// stored, and whether the next start will store them. After it, this may be called again.
    pub async fn close(&self) -> Result<()> {
        self.background.stop();
        let mut writer = self.shared.writer.lock().await;
        let flushed = writer.flush(&self.shared.database, (self.shared.clock)()).await;
        flushed.map_err(|cause| writer.not_stored(cause))
    }
}

impl std::fmt::Debug for AuditLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AuditLog").field("settings", &self.shared.settings).finish_non_exhaustive()
    }
}

impl Shared {
    async fn flush(&self) -> Result<()> {
        let outcome = self.writer.lock().await.flush(&self.database, (self.clock)()).await;
        self.failing.store(outcome.is_err(), Relaxed);
        outcome
    }

    async fn tidy(&self) -> Result<()> {
        tidy::run(&self.database, &self.settings, (self.clock)()).await
    }
}

impl Background {
    fn stop(&self) {
        self.0.iter().for_each(AbortHandle::abort);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Runs `job` for ever, and logs when it starts and stops failing.
fn repeat<F: Future<Output = Result<()>> + Send + 'static>(
    shared: &Arc<Shared>,
    every: Duration,
    name: &'static str,
    job: fn(Arc<Shared>) -> F,
) -> AbortHandle {
    let shared = Arc::clone(shared);
    let task = tokio::spawn(async move {
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + every, every);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut failing = false;
        loop {
            ticks.tick().await;
            let outcome = job(Arc::clone(&shared)).await;
            match &outcome {
                Err(error) if !failing => tracing::warn!(%error, "{name} the audit log failed; trying again"),
                Ok(()) if failing => tracing::info!("{name} the audit log works again"),
                _ => {}
            }
            failing = outcome.is_err();
        }
    });
    task.abort_handle()
}
