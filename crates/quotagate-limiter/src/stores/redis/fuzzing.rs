//! The fuzz targets' way to the reader of the script's replies, with no server.

use std::sync::Arc;
use std::time::Duration;

use quotagate_core::{Backend, Plan, Policy};
use tokio::time::Instant;

use super::wire;
use crate::stores::Stores;
use crate::stores::health::Health;
use crate::stores::job::{Job, Outcome, Purpose};
use crate::stores::lane::Lane;
use crate::stores::store::{Fault, Store};

/// Sends plans in one call, and fills in those that `reply` answers. It needs a runtime.
pub fn read_reply(policy: &Arc<Policy>, plans: Vec<Plan>, reply: &[u8]) -> Option<Vec<Plan>> {
    let (health, stores) = (Arc::new(Health::new(Nowhere::BACKEND)), Stores::none(Duration::ZERO));
    let (lane, _) = Lane::start(Arc::new(Nowhere), health, Arc::clone(&stores.context));
    let job = |plan| Job {
        policy: Arc::clone(policy),
        plan,
        refused: false,
        purpose: Purpose::Ask,
        outcome: Outcome::NotRun,
        expires: Instant::now(),
        lane: Arc::clone(&lane),
        reply: None,
        _pending: None,
    };
    let mut jobs: Vec<_> = plans.into_iter().map(job).collect();
    wire::encode("", &jobs, 0, 0).decode(reply, &mut jobs)?;
    Some(jobs.iter().filter(|job| job.outcome == Outcome::Done).map(|job| job.plan.clone()).collect())
}

/// A job belongs to a lane, and a lane to a store.
struct Nowhere;

impl Store for Nowhere {
    type Connection = std::convert::Infallible;
    const BACKEND: Backend = Backend::Redis;
    const CALLS_AT_ONCE: usize = 1;
    const JOBS_PER_CALL: usize = 1;
    const IS_WATCHED: bool = false;

    async fn connect(&self) -> Result<Self::Connection, Fault> {
        std::future::pending().await
    }

    async fn probe(&self, connection: &Self::Connection) -> Result<(), Fault> {
        match *connection {}
    }

    async fn run(&self, connection: &Self::Connection, _: &mut [Job]) -> Result<(), Fault> {
        match *connection {}
    }

    async fn clear(&self, _: &[u8]) -> Result<(), Fault> {
        Ok(())
    }
}
