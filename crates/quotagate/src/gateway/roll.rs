//! The list of live nodes on Redis. It shows which of them have another database, and carries resets to those.

use std::time::Duration;

use quotagate_db::Reset;
use quotagate_limiter::Limiter;

use super::Storage;
use crate::admin::whose;

/// How long an entry stays, and so how long a node that has died still counts as live.
pub(super) const PRESENCE: Duration = Duration::from_secs(3);

/// A node's entry is its database's id and its own. A reset's is a database's id, its own, and the reset.
#[derive(Default)]
pub(super) struct Roll {
    /// The entries from other databases.
    foreign: Vec<String>,
}

impl Roll {
    /// Stays on the list as `name` for `lease`. The list is empty while Redis is away.
    pub(super) async fn call(limiter: &Limiter, storage: &Storage, name: &str, lease: Duration) -> Self {
        let database = storage.database.instance_id();
        let mut entries = limiter.roll_call(&format!("{database}/{name}"), lease).await.unwrap_or_default();
        entries.retain(|entry| !entry.starts_with(database));
        Self { foreign: entries }
    }

    /// Whether a live node has another database.
    pub(super) fn is_split(&self) -> bool {
        self.foreign.iter().any(|entry| reset_in(entry).is_none())
    }

    pub(super) fn apply_resets_since(&self, earlier: &Self, limiter: &Limiter) {
        let new = self.foreign.iter().filter(|entry| !earlier.foreign.contains(entry));
        new.filter_map(|entry| reset_in(entry)).for_each(|reset| limiter.reset_own(whose(&reset)));
    }
}

fn reset_in(entry: &str) -> Option<Reset> {
    serde_json::from_str(entry.splitn(3, '/').nth(2)?).ok()
}

/// Tells the nodes that will not read of it in this node's database.
pub(crate) async fn announce_reset(limiter: &Limiter, storage: &Storage, reset: &Reset) {
    let name = format!("{:016x}/{}", rand::random::<u64>(), serde_json::json!(reset));
    Roll::call(limiter, storage, &name, PRESENCE).await;
}
