//! What a store must be able to do.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use quotagate_core::Backend;

use super::job::Job;
use super::resets::Reset;

/// Why a store did not serve. It never holds a password.
#[derive(Debug)]
pub(crate) struct Fault(pub(crate) String);

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        Self(cause.to_owned())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// Counts a store's responses on one connection. A store is up for as long as this moves.
#[derive(Clone, Default)]
pub(crate) struct Responses(Arc<AtomicU64>);

impl Responses {
    pub(crate) fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub(super) fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The nodes whose shares a call changes.
#[derive(Clone, Default)]
pub(crate) struct Nodes {
    /// This one. Its share moves with each charge of a long-term budget.
    pub(crate) own: u64,
    /// The id that it had before, whose share memory still includes.
    pub(crate) former: Option<u64>,
    /// Those whose leases have ended lately. Their shares can be dropped, and their charges stay in the totals.
    pub(crate) departed: Vec<u64>,
}

/// What a node tells a store twice a second.
#[derive(Clone, Copy)]
pub(crate) struct CheckIn {
    pub(crate) node: u64,
    /// How long the node's shares are to be kept, if it has any there.
    pub(crate) lease: Option<Duration>,
    /// How far the node has read the store's log of resets.
    pub(crate) position: i64,
}

/// The store's response. Times are Unix milliseconds by its clock.
#[derive(Default)]
pub(crate) struct CheckedIn {
    /// When the node's lease was to end. It is not what the node was last told if the store has lost data.
    pub(crate) old_lease: Option<i64>,
    /// When it ends now. One that has ended is not renewed.
    pub(crate) new_lease: Option<i64>,
    /// See [`Nodes::departed`].
    pub(crate) departed: Vec<u64>,
    /// When the log began. The store holds no counts from before then.
    pub(crate) log_began: i64,
    /// The log's next entries, each after its position.
    pub(crate) resets: Vec<(i64, Reset)>,
}

/// Counters outside this process.
pub(crate) trait Store: Send + Sync + 'static {
    type Connection: Send + Sync;
    const BACKEND: Backend;
    /// Jobs that arrive while this many calls are under way go together in the next.
    const MOST_CALLS_AT_ONCE: usize;
    const JOBS_PER_CALL: usize;
    const ROUND_TRIPS_PER_CALL: u32;
    /// Whether each thread has a connection of its own.
    const IS_PER_THREAD: bool;

    /// How many servers share the counters. Each fails alone, and their number never falls.
    fn parts(&self) -> usize {
        1
    }

    /// Which of them holds a subject. Asked only of a store that splits subjects.
    fn part_of(&self, _subject: &[u8]) -> usize {
        0
    }

    fn connect(
        &self,
        part: usize,
        responses: Responses,
    ) -> impl Future<Output = Result<Self::Connection, Fault>> + Send;

    /// Whether the connection still leads to the right server.
    fn is_current(&self, _connection: &Self::Connection) -> bool {
        true
    }

    /// Succeeds only if a charge would, and takes as long.
    fn probe(&self, connection: &Self::Connection) -> impl Future<Output = Result<(), Fault>> + Send;

    /// One round trip on a connection that is idle.
    fn ping(&self, connection: &Self::Connection) -> impl Future<Output = Result<(), Fault>> + Send {
        self.probe(connection)
    }

    /// Whether only the counters of one subject can be charged together.
    fn splits_subjects(&self) -> bool {
        false
    }

    /// Runs jobs in order, each all or nothing, and sets the outcome of each where it is known.
    fn run(
        &self,
        connection: &Self::Connection,
        nodes: &Nodes,
        jobs: &mut [Box<Job>],
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Clears a part's counters of the subjects that start with `prefix`, but for slots, and counts them.
    fn clear(&self, part: usize, prefix: &[u8]) -> impl Future<Output = Result<u64, Fault>> + Send;

    /// Adds a reset that has been applied here to the log.
    fn log_reset(&self, reset: &Reset) -> impl Future<Output = Result<(), Fault>> + Send;

    fn check_in(&self, request: CheckIn) -> impl Future<Output = Result<CheckedIn, Fault>> + Send;
}
