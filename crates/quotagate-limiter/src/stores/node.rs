//! Who this node is to the stores. It is saved with the counts, since it says what they mean there.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use quotagate_core::{Budget, Micros, Now, Policy, SECOND};
use serde::{Deserialize, Serialize};

use super::resets::KnownResets;

#[derive(Deserialize, Serialize)]
pub(crate) struct NodeState {
    /// Names its shares. It has 48 bits, so that Redis can add it to a counter's id in a double.
    pub(super) id: u64,
    /// The budgets for which memory may hold charges that a store has counted, but not in this node's share.
    pub(super) unshared: BTreeSet<String>,
    pub(super) resets: KnownResets,
}

impl NodeState {
    /// A node with an empty memory. It heeds the last minute's resets too, since clocks differ.
    pub(crate) fn new(now: Now) -> Self {
        Self::since(now.wall - 60 * SECOND)
    }

    /// A node whose memory has had the resets up to a Unix time.
    pub(crate) fn since(time: Micros) -> Self {
        Self { id: random() >> 16, unshared: BTreeSet::new(), resets: KnownResets::since(time / 1000) }
    }

    /// Makes it a new node, which leaves what memory has charged so far in the stores' totals.
    pub(crate) fn start_over(&mut self, policy: &Policy) {
        self.id = random() >> 16;
        self.unshared = policy.budgets().iter().map(Budget::identity).collect();
    }

    /// A budget with a short window has no shares, and a later policy may lengthen it.
    pub(crate) fn adopt(&mut self, policy: &Policy) {
        let unshared = policy.budgets().iter().filter_map(|budget| {
            Some(budget.identity()).filter(|name| !budget.is_long_term() || self.unshared.contains(name))
        });
        self.unshared = unshared.collect();
    }
}

/// The state, and how often it has changed.
pub(crate) struct Node(Mutex<(NodeState, u64)>);

impl Node {
    pub(super) fn new(state: NodeState) -> Self {
        Self(Mutex::new((state, 0)))
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&NodeState) -> T) -> T {
        read(&self.0.lock().0)
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let mut node = self.0.lock();
        node.1 += 1;
        change(&mut node.0)
    }

    /// The state as JSON and its revision, unless that revision has been saved.
    pub(crate) fn to_save(&self, saved: Option<u64>) -> Option<(Vec<u8>, u64)> {
        let (state, revision) = &*self.0.lock();
        (saved != Some(*revision)).then(|| Some((serde_json::to_vec(state).ok()?, *revision)))?
    }
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}
