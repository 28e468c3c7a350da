//! Resets, which must reach every node and every store, and must never be undone.
//!
//! Each store keeps a log of the resets that have been applied to it, beside its counters. A node clears its
//! memory for each one that is new to it. It applies a reset to any store whose log lacks it, which covers
//! an outage and a store that has gone back to an older snapshot.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use quotagate_core::{Policy, Whose};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Stores;
use super::backlog::Prefixes;
use super::link::Link;
use super::node::random;
use super::store::Fault;
use crate::{Cleared, Limiter, StoreCleared, warn_rarely};

const DAY_MS: i64 = 86_400_000;
/// How long a node remembers a reset. The stores' logs keep it for longer.
const REMEMBERED_MS: i64 = 7 * DAY_MS;
/// How far two nodes' clocks may be apart.
const CLOCK_SKEW_MS: i64 = 1000;
/// The time that the node which made a reset has for applying it to all stores.
const MAKERS_TURN: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long restoring a log may hold up a write-back.
const RESTORING_TURN: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Reset {
    pub(crate) id: ResetId,
    pub(crate) target: Target,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ResetId {
    /// Unix time in milliseconds.
    pub(crate) made: i64,
    pub(crate) nonce: i64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    User(String),
    Address(IpAddr),
    All,
}

impl Reset {
    pub(super) fn prefix(&self, policy: &Policy) -> Vec<u8> {
        policy.subject_prefix(match &self.target {
            Target::User(user) => Whose::User(user),
            Target::Address(address) => Whose::Address(*address),
            Target::All => Whose::Everyone,
        })
    }
}

/// The resets that this node's memory has had.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct KnownResets {
    /// Memory holds nothing from before this Unix time in milliseconds, or has had those resets.
    since: i64,
    resets: Vec<Known>,
}

#[derive(Deserialize, Serialize)]
struct Known {
    reset: Reset,
    /// The stores that must have it, whatever their logs say.
    owed_to: BTreeSet<String>,
    #[serde(skip)]
    not_before: Option<Instant>,
    /// By store, the parts that a failed attempt has cleared.
    #[serde(skip)]
    cleared_parts: BTreeMap<&'static str, Vec<usize>>,
}

impl KnownResets {
    pub(super) fn since(time: i64) -> Self {
        Self { since: time, resets: Vec::new() }
    }

    /// The list is sorted by id.
    fn find(&self, id: ResetId) -> Result<usize, usize> {
        self.resets.binary_search_by_key(&id, |known| known.reset.id)
    }

    pub(super) fn is_owed(&self, id: ResetId, link: &Link) -> bool {
        self.find(id).is_ok_and(|at| self.resets[at].owed_to.contains(link.name()))
    }

    fn get(&mut self, id: ResetId) -> Option<&mut Known> {
        self.find(id).ok().map(|at| &mut self.resets[at])
    }

    fn add(&mut self, reset: Reset, owed_to: BTreeSet<String>, now: i64) {
        self.since = self.since.max(now - REMEMBERED_MS);
        self.resets.drain(..self.resets.partition_point(|known| known.reset.id.made < now - REMEMBERED_MS));
        if let Err(at) = self.find(reset.id) {
            let not_before = owed_to.is_empty().then(|| Instant::now() + MAKERS_TURN);
            self.resets.insert(at, Known { reset, owed_to, not_before, cleared_parts: BTreeMap::new() });
        }
    }
}

/// How much of a store's log this node has read.
#[derive(Default)]
pub(super) struct LogReader {
    pub(super) position: i64,
    pub(super) began: i64,
    pub(super) logged: HashSet<ResetId>,
}

impl Stores {
    pub(crate) async fn reset(&self, limiter: &Limiter, whose: Whose<'_>) -> Cleared {
        let target = match whose {
            Whose::User(user) => Target::User(user.to_owned()),
            Whose::Address(address) => Target::Address(address),
            Whose::Everyone => Target::All,
        };
        let _turn = self.resetting.lock().await;
        let now = limiter.now().wall / 1000;
        let reset = Reset { id: ResetId { made: now, nonce: random().cast_signed() }, target };
        let prefix = reset.prefix(&limiter.policy());
        let memory = limiter.clear_memory(|subject| subject.starts_with(&prefix));
        let owed_to = self.links().map(|link| link.name().to_owned()).collect();
        self.node.change(|node| node.resets.add(reset.clone(), owed_to, now));
        let mut stores = Vec::new();
        for link in self.links() {
            let counters = self.apply(&reset, &prefix, link).await.map_err(|fault| fault.0);
            stores.push(StoreCleared { store: link.name(), counters });
        }
        Cleared { memory, stores }
    }

    /// Clears memory for those of a log's resets that are new to this node.
    pub(super) fn learn(&self, limiter: &Limiter, mut resets: Vec<Reset>) {
        let now = limiter.now().wall / 1000;
        self.node.read(|node| {
            let since = node.resets.since.max(now - REMEMBERED_MS);
            resets.retain(|reset| reset.id.made > since && node.resets.find(reset.id).is_err());
        });
        if resets.is_empty() {
            return;
        }
        let mut prefixes = Prefixes::default();
        resets.iter().for_each(|reset| prefixes.insert(reset.prefix(&limiter.policy())));
        for link in self.links() {
            self.note_cleared(limiter, link, resets.iter().map(|reset| reset.id).collect(), &prefixes);
        }
        limiter.clear_memory(|subject| prefixes.cover(subject));
        self.node.change(|node| {
            for reset in resets {
                // A write-back since the reset may have brought old counts back.
                let prefix = reset.prefix(&limiter.policy());
                let is_stale = |link: &&Link| {
                    link.state.after_reset.lock().has_raised(&prefix, reset.id.made - CLOCK_SKEW_MS)
                };
                let owed_to = self.links().filter(is_stale).map(|link| link.name().to_owned()).collect();
                node.resets.add(reset, owed_to, now);
            }
        });
    }

    /// Applies the resets that a store lacks.
    pub(super) async fn apply_missing(&self, limiter: &Limiter, link: &Link, log: &LogReader) {
        let Ok(_turn) = self.resetting.try_lock() else { return };
        let oldest = log.began.max(oldest_in_logs(limiter));
        let is_missing = |known: &&Known| {
            let id = known.reset.id;
            (known.owed_to.contains(link.name()) || id.made > oldest && !log.logged.contains(&id))
                && known.not_before.is_none_or(|time| time <= Instant::now())
        };
        let missing: Vec<_> = self.node.read(|node| {
            node.resets.resets.iter().filter(is_missing).map(|known| known.reset.clone()).collect()
        });
        for reset in missing {
            if let Err(cause) = self.apply(&reset, &reset.prefix(&limiter.policy()), link).await {
                warn_rarely!(store = %link.name(), %cause, "a reset has not reached the store yet");
                return;
            }
        }
    }

    /// Logs the resets from before a store lost all its data again, newest first. The store has nothing to
    /// clear, but a node that has not read of them yet would write its old counts back.
    pub(super) async fn restore_log(&self, limiter: &Limiter, link: &Link, log: &LogReader) {
        let times = oldest_in_logs(limiter)..=log.began;
        let is_lost = |known: &&Known| {
            let id = known.reset.id;
            times.contains(&id.made) && !log.logged.contains(&id) && !known.owed_to.contains(link.name())
        };
        let lost: Vec<_> = self.node.read(|node| {
            node.resets.resets.iter().rev().filter(is_lost).map(|known| known.reset.clone()).collect()
        });
        let until = Instant::now() + RESTORING_TURN;
        for reset in lost {
            if link.log_reset(&reset).await.is_err() || Instant::now() > until {
                return;
            }
        }
    }

    async fn apply(&self, reset: &Reset, prefix: &[u8], link: &Link) -> Result<u64, Fault> {
        let parts = self.node.change(|node| node.resets.get(reset.id)?.cleared_parts.remove(link.name()));
        let mut parts = parts.unwrap_or_default();
        let result = link.reset(reset, prefix, &mut parts).await;
        // Memory may have remembered a refusal while the store still had the counts.
        self.refusals.clear(|subject| subject.starts_with(prefix));
        self.node.change(|node| {
            let Some(known) = node.resets.get(reset.id) else { return };
            if result.is_ok() {
                known.owed_to.remove(link.name());
            }
            // After a success, the next reading of the log has the reset.
            known.not_before = Some(Instant::now() + if result.is_ok() { MAKERS_TURN } else { RETRY_AFTER });
            known.cleared_parts.insert(link.name(), parts);
        });
        result
    }
}

/// A log may have dropped a reset from before this time, which is near the end of a node's memory of it.
fn oldest_in_logs(limiter: &Limiter) -> i64 {
    limiter.now().wall / 1000 - REMEMBERED_MS + DAY_MS
}
