//! A store in this process, behind a network that fails on request. Time is tokio's, paused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quotagate_core::{Backend, Ledger, Micros, Plan, SECOND};
use tokio::time::{Instant, sleep};

use crate::clock::micros;
use crate::stores::Stores;
use crate::stores::job::{Job, Outcome};
use crate::stores::link::Link;
use crate::stores::store::{Fault, Store};
use crate::{Decision, Limiter, ManualClock, Settings};

pub(super) const TICK: Duration = Duration::from_millis(10);
pub(super) const DEADLINE: Duration = Duration::from_millis(100);
/// The start of a day.
const START: Micros = 20_000 * 86_400 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Condition {
    #[default]
    Well,
    Refusing,
    Hanging,
    Slow,
    /// Calls run, but their answers are lost.
    Mute,
}

#[derive(Default)]
pub(super) struct Server {
    pub(super) rows: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(super) clock_error: Micros,
}

pub(super) struct Path {
    server: Arc<Mutex<Server>>,
    started: Instant,
    pub(super) condition: Mutex<Condition>,
}

impl Path {
    async fn travel(&self) -> Result<Condition, Fault> {
        let condition = *self.condition.lock();
        match condition {
            Condition::Refusing => return Err("refused".into()),
            Condition::Hanging => std::future::pending().await,
            Condition::Slow => sleep(DEADLINE * 2).await,
            Condition::Well | Condition::Mute => sleep(TICK / 10).await,
        }
        Ok(condition)
    }
}

impl Store for Path {
    type Connection = ();
    const BACKEND: Backend = Backend::Redis;
    const CALLS_AT_ONCE: usize = 2;
    const JOBS_PER_CALL: usize = 8;
    const IS_WATCHED: bool = true;

    async fn connect(&self, _: usize) -> Result<(), Fault> {
        self.travel().await.map(drop)
    }

    async fn probe(&self, (): &()) -> Result<(), Fault> {
        self.run(&(), &mut []).await
    }

    async fn run(&self, (): &(), jobs: &mut [Job]) -> Result<(), Fault> {
        let travelled = self.travel().await;
        let condition =
            travelled.inspect_err(|_| jobs.iter_mut().for_each(|job| job.outcome = Outcome::NotRun))?;
        let mut server = self.server.lock();
        let now = START + micros(self.started.elapsed()) + server.clock_error;
        let mut ledger = Ledger::new(server.rows.clone(), now);
        jobs.iter_mut().for_each(|job| ledger.charge(&job.policy, &mut job.plan, job.refused));
        server.rows.extend(ledger.changes().map(|(id, state, _)| (id, state)));
        if condition == Condition::Mute {
            return Err("cut off".into());
        }
        jobs.iter_mut().for_each(|job| job.outcome = Outcome::Done);
        Ok(())
    }

    async fn clear(&self, _: usize, prefix: &[u8]) -> Result<(), Fault> {
        self.travel().await?;
        self.server.lock().rows.retain(|id, _| !id.starts_with(prefix));
        Ok(())
    }
}

pub(super) struct Node {
    pub(super) limiter: Limiter,
    pub(super) clock: ManualClock,
    pub(super) path: Arc<Path>,
}

impl Node {
    pub(super) async fn ask(&self, path: &str, caller: u8) -> Decision {
        self.ask_for(path, caller, |_| {}).await
    }

    pub(super) async fn ask_for(&self, path: &str, caller: u8, change: impl FnOnce(&mut Plan)) -> Decision {
        let policy = self.limiter.policy();
        let mut plan = super::plan(&policy, path, caller);
        change(&mut plan);
        self.limiter.charge(&policy, plan, self.limiter.now()).await
    }

    pub(super) fn set(&self, condition: Condition) {
        *self.path.condition.lock() = condition;
    }

    pub(super) fn calls(&self) -> u64 {
        self.limiter.store_health()[0].calls
    }
}

/// Nodes on one server. Their clocks follow tokio's.
pub(super) async fn nodes<const N: usize>(policy: &str) -> ([Arc<Node>; N], Arc<Mutex<Server>>) {
    let (server, started, mut nodes) = (Arc::default(), Instant::now(), Vec::new());
    for _ in 0..N {
        let path = Arc::new(Path { server: Arc::clone(&server), started, condition: Mutex::default() });
        let (mut stores, clock) = (Stores::none(DEADLINE), ManualClock::default());
        stores.shared = Some(Link::open(Arc::clone(&path), &stores.context).await);
        clock.step_wall(START);
        let settings = Settings { clock: clock.clone().into(), ..Settings::default() };
        nodes.push(Arc::new(Node {
            limiter: Limiter::beside(super::policy(policy), settings, stores),
            clock,
            path,
        }));
    }
    let clocks: Vec<_> = nodes.iter().map(|node| node.clock.clone()).collect();
    tokio::spawn(async move {
        let mut ticks = tokio::time::interval_at(started + TICK, TICK);
        loop {
            ticks.tick().await;
            clocks.iter().for_each(|clock| clock.advance(micros(TICK)));
        }
    });
    (std::array::from_fn(|index| Arc::clone(&nodes[index])), server)
}
