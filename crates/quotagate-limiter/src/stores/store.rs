//! What a store must be able to do.

use std::fmt;

use quotagate_core::Backend;

use super::job::Job;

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

/// Counters outside this process.
pub(crate) trait Store: Send + Sync + 'static {
    type Connection: Send + Sync;
    const BACKEND: Backend;
    /// Jobs that arrive while this many calls are under way go together in the next.
    const CALLS_AT_ONCE: usize;
    const JOBS_PER_CALL: usize;
    /// Whether each thread has a connection of its own, which it probes while there is no traffic.
    const IS_WATCHED: bool;

    /// How many servers share the counters. Each fails alone, and their number never falls.
    fn parts(&self) -> usize {
        1
    }

    /// Which of them holds a subject. Asked only of a store that splits subjects.
    fn part_of(&self, _subject: &[u8]) -> usize {
        0
    }

    fn connect(&self, part: usize) -> impl Future<Output = Result<Self::Connection, Fault>> + Send;

    /// Whether the connection still leads to the right server.
    fn is_current(&self, _connection: &Self::Connection) -> bool {
        true
    }

    /// Succeeds only if a charge would.
    fn probe(&self, connection: &Self::Connection) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Whether only the counters of one subject can be charged together.
    fn splits_subjects(&self) -> bool {
        false
    }

    /// Runs jobs in order, each all or nothing, and sets the outcome of each where it is known.
    fn run(
        &self,
        connection: &Self::Connection,
        jobs: &mut [Job],
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Clears a part's counters of the subjects that start with `prefix`, but for slots.
    fn clear(&self, part: usize, prefix: &[u8]) -> impl Future<Output = Result<(), Fault>> + Send;
}
