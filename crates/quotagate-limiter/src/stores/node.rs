//! Who this node is to the stores. It is saved with the counts, since it says what they mean there.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use quotagate_core::{Micros, Now, Policy, SECOND};
use serde::{Deserialize, Serialize};

use super::resets::KnownResets;

#[derive(Deserialize, Serialize)]
pub(crate) struct NodeState {
    /// Names its shares. It has 32 bits, so that Redis can add it to a counter's id and find it there.
    pub(super) id: u64,
    pub(super) former_id: Option<u64>,
    /// The budgets for which a store may have counted charges of memory outside this node's share. Once the
    /// shares are written, each has the store's time of that, since an older snapshot would lack them.
    pub(super) unshared: BTreeMap<String, Option<i64>>,
    pub(super) resets: KnownResets,
}

impl NodeState {
    /// A node with an empty memory. It heeds the last minute's resets too, since clocks differ.
    pub(crate) fn new(now: Now) -> Self {
        Self::since(now.wall - 60 * SECOND)
    }

    /// A node whose memory has had the resets up to a Unix time.
    pub(crate) fn since(time: Micros) -> Self {
        let resets = KnownResets::since(time / 1000);
        Self { id: random() >> 32, former_id: None, unshared: BTreeMap::new(), resets }
    }

    pub(super) fn take_new_id(&mut self) {
        self.id = random() >> 32;
        self.former_id = None;
    }

    /// Makes it a new node, which leaves what memory has charged so far in the stores' totals.
    pub(crate) fn start_over(&mut self, policy: &Policy) {
        let former_id = self.id;
        self.take_new_id();
        self.former_id = Some(former_id);
        self.unshared = policy.budgets().iter().map(|budget| (budget.identity(), None)).collect();
    }

    /// A budget with a short window has no shares, and a later policy may lengthen it.
    pub(crate) fn adopt(&mut self, policy: &Policy) {
        let unshared = policy.budgets().iter().filter_map(|budget| {
            let shared_at =
                if budget.is_long_term() { *self.unshared.get(&budget.identity())? } else { None };
            Some((budget.identity(), shared_at))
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
