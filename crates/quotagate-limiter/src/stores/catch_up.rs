//! The task that keeps one store up to date with this node: it checks in twice a second, notices lost data
//! and new resets, and has the backlog written back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use quotagate_core::{Backend, Budget, Policy};
use tokio::time::{Instant, sleep_until, timeout};

use super::Stores;
use super::link::Link;
use super::node::NodeState;
use super::resets::LogReader;
use super::store::{CheckIn, CheckedIn, Fault, Nodes};
use super::write_back::WriteBack;
use crate::{Limiter, warn_rarely};

const CHECK_IN_EVERY: Duration = Duration::from_millis(500);
/// A long write-back leaves this much time between two check-ins.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// A store keeps a node's shares for this long, in case it returns with charges that the store lacks.
const LEASE: Duration = Duration::from_secs(7 * 86_400);
/// The same for a node that has stopped with nothing left to write back. Many never return.
const LEASE_AFTER_STOP: Duration = Duration::from_secs(3600);

struct CatchUp {
    backend: Backend,
    log: LogReader,
    /// The node's id at its last check-in, and when that lease ends.
    lease: Option<(u64, i64)>,
    /// Whether a check-in since then may have renewed it.
    lease_is_in_doubt: bool,
    write_back: WriteBack,
    /// The unshared budgets that are being given shares.
    sharing: BTreeSet<String>,
}

impl Stores {
    /// Returns when the resets from while the node was stopped are applied, as far as the stores respond.
    pub(crate) async fn start_catching_up(self: &Arc<Self>, limiter: &Limiter) {
        self.node.change(|node| node.adopt(&limiter.policy()));
        self.publish_id();
        for link in self.links() {
            let mut task = CatchUp::new(link);
            if link.state.health.is_up() {
                task.check_in(limiter, self, link).await;
            }
            let limiter = limiter.downgrade();
            let closing = self.context.closing.clone();
            let running = async move {
                let mut next = Instant::now();
                while !closing.is_cancelled() {
                    closing.run_until_cancelled(sleep_until(next)).await;
                    next = Instant::now() + CHECK_IN_EVERY;
                    let Some(limiter) = limiter() else { return };
                    if task.take_turn(&limiter).await {
                        next = Instant::now();
                    }
                }
                task.write_back.abandon();
            };
            self.context.pending.spawn(self.context.ended.clone().run_until_cancelled_owned(running));
        }
    }

    /// A store would let a counter expire with its old window, and one that is new to a budget lacks its counts.
    pub(crate) fn follow_reload(&self, previous: &Policy, policy: &Policy) {
        for link in self.links() {
            let windows = |policy: &Policy| -> BTreeSet<_> {
                let budgets = policy.budgets().iter().filter(|budget| self.shares_in(link, budget));
                budgets.map(|budget| (budget.identity(), budget.window)).collect()
            };
            if !windows(policy).is_subset(&windows(previous)) {
                link.state.backlog.add_prefix(Vec::new());
            }
        }
    }

    /// Shortens the node's leases, if every store has all of its charges.
    pub(super) async fn depart(&self, limiter: &Limiter) {
        if self.links().all(|link| link.state.health.is_up() && link.state.backlog.is_empty()) {
            let node = self.node.read(|node| node.id);
            let request = CheckIn { node, lease: Some(LEASE_AFTER_STOP), position: i64::MAX };
            let with_shares = self.links().filter(|link| self.has_shares(limiter, link));
            let departing = join_all(with_shares.map(|link| link.check_in(request)));
            let _ = timeout(self.context.timeouts.call, departing).await;
        }
    }

    fn has_shares(&self, limiter: &Limiter, link: &Link) -> bool {
        limiter.policy().budgets().iter().any(|budget| self.shares_in(link, budget))
    }

    /// The identities of the budgets that have shares in a store.
    fn shared_budgets(&self, limiter: &Limiter, link: &Link) -> BTreeSet<String> {
        let policy = limiter.policy();
        policy.budgets().iter().filter(|budget| self.shares_in(link, budget)).map(Budget::identity).collect()
    }

    fn publish_id(&self) {
        let nodes =
            self.node.read(|node| Nodes { own: node.id, former: node.former_id, departed: Vec::new() });
        self.links().for_each(|link| link.state.nodes.store(Arc::new(nodes.clone())));
    }
}

/// The store's time at the last check-in that it still knows of.
fn last_known_check_in(response: &CheckedIn) -> Option<i64> {
    let [lease, after_stop] = [LEASE, LEASE_AFTER_STOP].map(|length| length.as_millis() as i64);
    let now = response.new_lease? - lease;
    response.old_lease.map(|ends| ends - if ends - now <= after_stop { after_stop } else { lease })
}

impl CatchUp {
    fn new(link: &Link) -> Self {
        // The node may have stopped during an outage, or the store may have lost data meanwhile.
        link.state.backlog.add_prefix(Vec::new());
        Self {
            backend: link.state.health.backend,
            log: LogReader::default(),
            lease: None,
            lease_is_in_doubt: false,
            write_back: WriteBack::new(link),
            sharing: BTreeSet::new(),
        }
    }

    /// Returns whether there is more to write back at once.
    async fn take_turn(&mut self, limiter: &Limiter) -> bool {
        let Some(stores) = limiter.stores() else { return false };
        let Some(link) = stores.links().find(|link| link.state.health.backend == self.backend) else {
            return false;
        };
        // A frozen store must not hold up a stop.
        let is_hopeless = stores.context.closing.is_cancelled() && !link.state.health.is_up();
        if is_hopeless || !self.check_in(limiter, stores, link).await {
            return false;
        }
        stores.read_back(limiter, link, &self.log).await;
        stores.apply_missing(limiter, link, &self.log).await;
        stores.restore_log(limiter, link, &self.log).await;

        let mut unshared = stores.shared_budgets(limiter, link);
        stores.node.read(|node| unshared.retain(|name| node.unshared.get(name) == Some(&None)));
        if !unshared.is_subset(&self.sharing) {
            link.state.backlog.add_prefix(Vec::new());
        }
        self.sharing = unshared;

        let id = stores.node.read(|node| node.id);
        let started = Instant::now();
        self.write_back.take_backlog();
        while !self.write_back.is_done() {
            if started.elapsed() > LONGEST_TURN {
                return true;
            }
            if !self.write_back.next_round(limiter, stores, link, &self.sharing).await {
                return false;
            }
        }
        if let Some((_, lease_ends)) = self.lease.filter(|&(leased, _)| leased == id)
            && !self.sharing.is_empty()
            && !link.state.backlog.has_prefixes()
        {
            let now = lease_ends - (LEASE - started.elapsed().min(LEASE)).as_millis() as i64;
            let shared = std::mem::take(&mut self.sharing).into_iter().map(|name| (name, Some(now)));
            stores.node.change(|node| node.unshared.extend(shared.filter(|_| node.id == id)));
        }
        false
    }

    /// Returns whether the store responded.
    async fn check_in(&mut self, limiter: &Limiter, stores: &Stores, link: &Link) -> bool {
        let result = self.try_check_in(limiter, stores, link).await;
        if let Err(cause) = &result
            && self.lease_is_in_doubt
            && link.state.health.is_up()
        {
            warn_rarely!(store = %link.name(), %cause, "cannot read resets from the store, or write counts back to it");
        }
        self.lease_is_in_doubt = result.is_err();
        result.is_ok()
    }

    async fn try_check_in(&mut self, limiter: &Limiter, stores: &Stores, link: &Link) -> Result<(), Fault> {
        let mut has_lost_data = link.state.backlog.take_reconnect();
        loop {
            if has_lost_data {
                self.log = LogReader::default();
                link.state.backlog.add_prefix(Vec::new());
            }
            let node = stores.node.read(|node| node.id);
            let lease = stores.has_shares(limiter, link).then_some(LEASE);
            let response = link.check_in(CheckIn { node, lease, position: self.log.position }).await?;
            let expected = self.lease.filter(|&(id, _)| id == node && lease.is_some()).map(|(_, ends)| ends);
            self.lease = response.new_lease.map(|ends| (node, ends));
            let has_twin = expected.is_some() && response.old_lease > expected && !self.lease_is_in_doubt;
            if lease.is_some() && (expected.is_none() || response.old_lease < expected) {
                let budgets = stores.shared_budgets(limiter, link);
                let known_until = last_known_check_in(&response);
                stores.node.change(|node| {
                    for (_, shared_at) in node.unshared.iter_mut().filter(|(name, _)| budgets.contains(*name))
                    {
                        shared_at.take_if(|time| Some(*time) > known_until);
                    }
                });
            }
            if has_twin {
                tracing::warn!("another node started from a copy of this data folder: taking a new node id");
                // The stores keep these counts, which both nodes would otherwise write back as their own.
                limiter.counters().clear(limiter.now(), |_| true, |budget| stores.has_share(budget));
                stores.node.change(NodeState::take_new_id);
                stores.publish_id();
            } else if lease.is_some() && response.new_lease.is_none() {
                stores.node.change(|state| state.start_over(&limiter.policy()));
                stores.publish_id();
                stores.links().for_each(|link| link.state.backlog.add_prefix(Vec::new()));
            } else if response.old_lease < expected && !has_lost_data {
                tracing::warn!(store = %link.name(), "the store has lost data: writing this node's counts back");
                has_lost_data = true;
            } else {
                self.take_up(response, limiter, stores, link);
                return Ok(());
            }
        }
    }

    fn take_up(&mut self, response: CheckedIn, limiter: &Limiter, stores: &Stores, link: &Link) {
        link.state.nodes.rcu(|nodes| Nodes { departed: response.departed.clone(), ..Nodes::clone(nodes) });
        self.log.began = response.log_began;
        let policy = limiter.policy();
        for (position, reset) in &response.resets {
            self.log.position = *position;
            self.log.logged.insert(reset.id);
            // Clearing may have taken charges from after the reset with it.
            link.state.backlog.add_prefix(reset.prefix(&policy));
        }
        stores.learn(limiter, response.resets.into_iter().map(|(_, reset)| reset).collect());
    }
}
