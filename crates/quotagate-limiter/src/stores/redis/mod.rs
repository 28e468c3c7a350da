//! Counts on Redis or Valkey.

mod connection;
mod sentinel;
mod settings;
pub(super) mod wire;

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use quotagate_core::{Backend, Micros, SECOND};
use redis::{InfoDict, RedisError};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use self::connection::{Connection, Script};
use self::settings::Shape;
pub use self::settings::{BadRedisSettings, RedisSettings};
use super::job::{Job, Outcome};
use super::store::{Fault, Store};
use crate::clock::micros;

/// Errors with which a server turns a script away before it has changed anything.
const NOT_RUN: [&str; 11] = [
    "OOM",
    "READONLY",
    "LOADING",
    "MISCONF",
    "NOREPLICAS",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "BUSY",
    "TRYAGAIN",
    "MOVED",
    "ASK",
];

pub(crate) struct Redis {
    settings: RedisSettings,
    patience: Duration,
    primary: Option<watch::Receiver<sentinel::Primary>>,
    charge: Script,
    started: Instant,
    /// The server's clock at `started`, or a little earlier: a reading is old when it arrives.
    clock_at_start: AtomicI64,
    eviction_checked: AtomicBool,
    roll_call: Mutex<Option<Connection>>,
}

impl Redis {
    pub(crate) async fn new(settings: RedisSettings, patience: Duration) -> Self {
        let primary = match &settings.shape {
            Shape::Sentinel { group, sign_in } => {
                Some(sentinel::follow(&settings.servers, group, sign_in).await)
            }
            _ => None,
        };
        Self {
            settings,
            patience,
            primary,
            charge: Script::new(include_str!("charge.lua")),
            started: Instant::now(),
            clock_at_start: 0.into(),
            eviction_checked: false.into(),
            roll_call: Mutex::default(),
        }
    }

    /// Puts a node on the list of live ones for `lease`, and returns the list.
    pub(crate) async fn roll_call(&self, node: &str, lease: Duration) -> Result<Vec<String>, Fault> {
        let mut kept = self.roll_call.lock().await;
        let connection = match kept.take().filter(|connection| self.is_current(connection)) {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let (script, keys) = (Script::new(include_str!("nodes.lua")), [self.key("nodes/1")]);
        let lease = lease.as_millis().to_string();
        let nodes = connection.run(&script, &keys, &[node.as_bytes(), lease.as_bytes()]).await?;
        *kept = Some(connection);
        Ok(nodes)
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.settings.prefix)
    }

    fn note_clock(&self, clock: Micros) {
        self.clock_at_start.store(clock - micros(self.started.elapsed()), Relaxed);
    }

    async fn call(&self, connection: &Connection, jobs: &mut [Job]) -> Result<(), Fault> {
        let clock = self.clock_at_start.load(Relaxed) + micros(self.started.elapsed());
        let call = wire::encode(&self.settings.prefix, jobs, clock, clock + micros(self.patience));
        match connection.run::<Vec<u8>>(&self.charge, &call.keys, &[&call.argument]).await {
            Ok(reply) => {
                self.note_clock(call.decode(&reply, jobs).ok_or(Fault::from("its answer is too short"))?);
                Ok(())
            }
            Err(error) => {
                if error.code().is_some_and(|code| NOT_RUN.contains(&code)) {
                    jobs.iter_mut().for_each(|job| job.outcome = Outcome::NotRun);
                }
                Err(error.into())
            }
        }
    }

    /// Hosted servers often hide `CONFIG`, but not `INFO`.
    async fn check_eviction(&self, connection: &Connection, key: &str) {
        let info = connection.send::<InfoDict>(key, redis::cmd("INFO").arg("memory")).await;
        let policy = info.ok().and_then(|info| info.get::<String>("maxmemory_policy"));
        if let Some(policy) = policy.filter(|policy| policy != "noeviction") {
            tracing::warn!(%policy, "when full, Redis may evict counters, which refills budgets: set its maxmemory-policy to noeviction");
        }
    }
}

impl Store for Redis {
    type Connection = Connection;
    const BACKEND: Backend = Backend::Redis;
    const CALLS_AT_ONCE: usize = 2;
    const JOBS_PER_CALL: usize = 128;
    const IS_WATCHED: bool = true;

    async fn connect(&self) -> Result<Connection, Fault> {
        let servers = &self.settings.servers;
        Ok(match (&self.settings.shape, &self.primary) {
            (Shape::Cluster, _) => Connection::to_cluster(servers.clone(), self.patience).await?,
            (_, Some(primary)) => {
                let primary = primary.borrow().clone().map_err(Fault)?;
                Connection::to_server(primary, self.patience).await?
            }
            _ => Connection::to_server(servers[0].clone(), self.patience).await?,
        })
    }

    fn is_current(&self, connection: &Connection) -> bool {
        let (Some(primary), Connection::Server(_, address)) = (&self.primary, connection) else {
            return true;
        };
        primary.borrow().as_ref().is_ok_and(|primary| primary.addr() == address)
    }

    /// Writes from a script, as a charge does: `PING` is also answered when full or read-only.
    async fn probe(&self, connection: &Connection) -> Result<(), Fault> {
        let script = Script::new("redis.call('SET', KEYS[1], '1', 'PX', '1000') return redis.call('TIME')");
        let keys = connection.key_on_each_primary(&self.key("probe")).await?;
        let write = |key| connection.run::<(Micros, Micros)>(&script, std::slice::from_ref(key), &[]);
        if let Some((seconds, fraction)) = try_join_all(keys.iter().map(write)).await?.pop() {
            self.note_clock(seconds * SECOND + fraction);
        }
        if !self.eviction_checked.swap(true, Relaxed) {
            join_all(keys.iter().map(|key| self.check_eviction(connection, key))).await;
        }
        Ok(())
    }

    fn splits_subjects(&self) -> bool {
        matches!(self.settings.shape, Shape::Cluster)
    }

    async fn run(&self, connection: &Connection, jobs: &mut [Job]) -> Result<(), Fault> {
        if !self.splits_subjects() {
            return self.call(connection, jobs).await;
        }
        // The sort is stable, so one subject's jobs stay in order.
        jobs.sort_by(|a, b| a.first_subject().cmp(b.first_subject()));
        let by_subject = jobs.chunk_by_mut(|a, b| a.first_subject() == b.first_subject());
        let calls: Vec<_> = by_subject.map(|jobs| self.call(connection, jobs)).collect();
        join_all(calls).await.into_iter().collect()
    }

    async fn clear(&self, prefix: &[u8]) -> Result<(), Fault> {
        let (connection, script) = (self.connect().await?, Script::new(include_str!("clear.lua")));
        let pattern = wire::key(&self.settings.prefix, prefix) + "*";
        for primary in connection.key_on_each_primary(&self.key("probe")).await? {
            let mut cursor = 0;
            loop {
                let mut scan = redis::cmd("SCAN");
                scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(1000);
                let (next, keys): (u64, Vec<String>) = connection.send(&primary, &scan).await?;
                let together = if self.splits_subjects() { 1 } else { 1000 };
                try_join_all(keys.chunks(together).map(|keys| connection.run::<()>(&script, keys, &[])))
                    .await?;
                cursor = next;
                if cursor == 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Self {
        // A server quotes the arguments of a command that it does not know, which may be `AUTH`.
        error.to_string().split(", with args").next().unwrap_or_default().into()
    }
}

#[cfg(test)]
impl Redis {
    /// The key that holds the time, in microseconds, for a store made by [`Self::with_manual_clock`].
    pub(crate) const CLOCK_KEY: &str = "clock";

    /// Has the script read the time from a key.
    pub(crate) fn with_manual_clock(mut self) -> Self {
        let manual = format!("{{0, call('GET', '{}')}}", Self::CLOCK_KEY);
        self.charge = Script::new(&include_str!("charge.lua").replace("call('TIME')", &manual));
        self
    }

    pub(crate) async fn set_clock(&self, connection: &Connection, time: Micros) {
        connection.send::<()>("", redis::cmd("SET").arg(Self::CLOCK_KEY).arg(time)).await.unwrap();
        // Its estimate of the clock may lag, but never lead.
        self.note_clock(time - 30 * SECOND);
    }
}
