//! Durable counts: the same counter as in memory, run inside a transaction.

use std::sync::Arc;
use std::time::Duration;

use quotagate_core::{Backend, Ledger};
use quotagate_db::{CountRow, Database};

use super::job::{Job, Outcome};
use super::store::{Fault, Store};
use crate::clock::Clock;

const SWEEP_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Sql {
    database: Database,
    clock: Clock,
    /// PostgreSQL's clock is the one that all nodes share.
    prefers_server_clock: bool,
}

impl Sql {
    pub(crate) fn new(database: Database, clock: Clock) -> Self {
        Self { database, prefers_server_clock: !clock.is_manual(), clock }
    }

    /// Removes expired rows, for ever. After a failure, the next round catches up.
    pub(super) async fn sweep(self: Arc<Self>) {
        loop {
            let _ = self.database.sweep_counts(self.clock.now().wall).await;
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }
}

impl Store for Sql {
    type Connection = ();
    const BACKEND: Backend = Backend::Database;
    // Whatever arrives during one commit shares the next.
    const CALLS_AT_ONCE: usize = 1;
    const JOBS_PER_CALL: usize = 512;
    const IS_WATCHED: bool = false;

    async fn connect(&self, _: usize) -> Result<(), Fault> {
        Ok(())
    }

    async fn probe(&self, (): &()) -> Result<(), Fault> {
        let row = CountRow { id: vec![0], state: self.clock.now().wall.to_le_bytes().into(), expires: 0 };
        Ok(self.database.lock_counts(vec![row.id.clone()]).await?.commit(&[row]).await?)
    }

    async fn run(&self, (): &(), jobs: &mut [Job]) -> Result<(), Fault> {
        // Until the commit is sent, a failure changes nothing.
        let set = |jobs: &mut [Job], outcome| jobs.iter_mut().for_each(|job| job.outcome = outcome);
        set(jobs, Outcome::NotRun);
        let ids = jobs.iter().flat_map(|job| Ledger::ids(&job.policy, &job.plan)).collect();
        let mut locked = self.database.lock_counts(ids).await?;
        let now = locked.clock.filter(|_| self.prefers_server_clock).unwrap_or_else(|| self.clock.now().wall);

        let mut ledger = Ledger::new(std::mem::take(&mut locked.rows), now);
        jobs.iter_mut().for_each(|job| ledger.charge(&job.policy, &mut job.plan, job.refused));
        let changed: Vec<_> =
            ledger.changes().map(|(id, state, expires)| CountRow { id, state, expires }).collect();
        set(jobs, Outcome::Unknown);
        locked.commit(&changed).await?;
        set(jobs, Outcome::Done);
        Ok(())
    }

    async fn clear(&self, _: usize, prefix: &[u8]) -> Result<(), Fault> {
        self.database.clear_counts(prefix).await?;
        Ok(())
    }
}

impl From<quotagate_db::Error> for Fault {
    fn from(error: quotagate_db::Error) -> Self {
        Self(error.to_string())
    }
}
