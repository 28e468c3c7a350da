//! Where a gateway's counts live: its memory and the file that saves it, Redis, and the database.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use quotagate_core::Policy;
use quotagate_db::{KeyFilter, Paging};
use quotagate_limiter::{Limiter, RedisSettings, Settings, StoreSettings, warn_rarely};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Storage;
use super::roll::{PRESENCE, Roll};
use crate::admin::whose;
use crate::cli::BadInput;

const SAVE_EVERY: Duration = Duration::from_secs(30);
const ROLL_CALL_EVERY: Duration = Duration::from_secs(1);
const SPLIT: &str = "another live gateway on this Redis has a different database, so each has its own keys, \
                     durable counts and idempotency records: give all of them the same --database, or \
                     unrelated gateways each their own --redis-prefix";

#[derive(clap::Args)]
#[command(next_help_heading = "Storage")]
pub(crate) struct CountFlags {
    /// Shares counts with other nodes: redis://HOST, redis+sentinel://HOST,HOST/GROUP or
    /// redis+cluster://HOST,HOST (rediss for TLS)
    #[arg(long, env = "QUOTAGATE_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
    /// What the keys in Redis start with; nodes with the same prefix share their counts
    #[arg(long, env = "QUOTAGATE_REDIS_PREFIX", value_name = "TEXT", default_value = "quotagate:")]
    redis_prefix: String,
    /// How long a request waits for Redis or the database before it is counted in memory alone
    #[arg(long, env = "QUOTAGATE_STORE_TIMEOUT", value_name = "TIME", default_value = "100ms", value_parser = parse_timeout)]
    store_timeout: Duration,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let time = text.trim().parse::<jiff::SignedDuration>().ok().and_then(|time| time.try_into().ok());
    let range = Duration::from_millis(1)..=Duration::from_secs(60);
    time.filter(|time| range.contains(time)).ok_or("give a time from 1ms to 60s, with a unit")
}

impl CountFlags {
    /// Not left to clap, whose error would repeat a password in the URL.
    pub(super) fn check(&self) -> Result<StoreSettings, BadInput> {
        let redis = self.redis.as_deref().map(|url| RedisSettings::new(url, &self.redis_prefix)).transpose();
        let redis = redis.map_err(|error| BadInput(format!("--redis: {error}")))?;
        Ok(StoreSettings { redis, database: None, timeout: self.store_timeout })
    }
}

/// A limiter, and the upkeep of its counts.
pub(super) struct Counts {
    node: Node,
    stopping: CancellationToken,
    upkeep: [JoinHandle<()>; 2],
}

#[derive(Clone)]
struct Node {
    limiter: Limiter,
    storage: Storage,
    /// On the list of live nodes.
    name: String,
}

impl Counts {
    pub(super) async fn open(
        policy: Policy,
        settings: Settings,
        stores: StoreSettings,
        storage: &Storage,
    ) -> anyhow::Result<Self> {
        let stores = StoreSettings { database: Some(storage.database.clone()), ..stores };
        let limiter = Limiter::with_stores(policy, settings, stores).await;
        let name = format!("{:016x}", getrandom::u64()?);
        let node = Node { limiter, storage: storage.clone(), name };
        node.refuse_a_split().await?;
        if let Some(saved_at) = node.limiter.restore_counts(&node.file()) {
            for reset in storage.database.resets_since(saved_at / 1000).await? {
                node.limiter.reset_own(whose(&reset));
            }
        }
        let stopping = CancellationToken::new();
        let saving = tokio::spawn(node.clone().keep_saving(stopping.clone()));
        let upkeep = [saving, tokio::spawn(node.clone().stay_present(stopping.clone()))];
        Ok(Self { node, stopping, upkeep })
    }

    pub(super) fn limiter(&self) -> Limiter {
        self.node.limiter.clone()
    }

    /// Saves the counts for the next start. Call it when no request is left.
    pub(super) async fn close(self) -> anyhow::Result<()> {
        self.stopping.cancel();
        for task in self.upkeep {
            task.await?;
        }
        self.node.save().await
    }
}

impl Node {
    fn file(&self) -> PathBuf {
        self.storage.folder.join("counts")
    }

    async fn save(&self) -> anyhow::Result<()> {
        let (limiter, file) = (self.limiter.clone(), self.file());
        let saved = tokio::task::spawn_blocking(move || limiter.save_counts(&file)).await?;
        saved.with_context(|| format!("cannot save the counts in {}", self.file().display()))
    }

    async fn keep_saving(self, stopping: CancellationToken) {
        while stopping.run_until_cancelled(sleep(SAVE_EVERY)).await.is_some() {
            if let Err(error) = self.save().await {
                tracing::warn!("{error:#}");
            }
        }
    }

    async fn stay_present(self, stopping: CancellationToken) {
        let present = async {
            let mut roll = Roll::default();
            loop {
                let earlier = std::mem::replace(&mut roll, self.roll(PRESENCE).await);
                roll.apply_resets_since(&earlier, &self.limiter);
                if roll.is_split() && self.needs_database().await.unwrap_or(false) {
                    warn_rarely!("{SPLIT}");
                }
                sleep(ROLL_CALL_EVERY).await;
            }
        };
        stopping.run_until_cancelled(present).await;
        self.roll(Duration::ZERO).await;
    }

    /// A node that crashed just now is no reason to refuse, so it is given the time to lapse.
    async fn refuse_a_split(&self) -> anyhow::Result<()> {
        if self.roll(Duration::ZERO).await.is_split() && self.needs_database().await? {
            sleep(PRESENCE + ROLL_CALL_EVERY / 4).await;
            if self.roll(Duration::ZERO).await.is_split() {
                bail!(BadInput(SPLIT.to_owned()));
            }
        }
        self.roll(PRESENCE).await;
        Ok(())
    }

    async fn roll(&self, lease: Duration) -> Roll {
        Roll::call(&self.limiter, &self.storage, &self.name, lease).await
    }

    async fn needs_database(&self) -> anyhow::Result<bool> {
        let first = Paging { limit: Some(1), ..Paging::default() };
        Ok(self.limiter.policy().needs_database()
            || !self.storage.directory.list_keys(&KeyFilter::default(), &first).await?.items.is_empty())
    }
}
