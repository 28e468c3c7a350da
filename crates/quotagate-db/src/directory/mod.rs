//! Keys and users: stored in the database, and read from a copy in memory.

mod caller;
mod feed;
mod fields;
mod key;
mod key_facts;
mod key_row;
mod keys;
mod memory;
mod secret;
mod users;

use std::sync::Arc;

pub use caller::{Caller, Rejection};
pub use feed::Reset;
pub use key::{IssuedKey, Key, KeyCaps, KeyFilter, KeyUpdate, NewKey};
pub use secret::KEY_PREFIX;
pub use users::{User, UserUpdate};

use crate::{Database, Result};

/// Every key and user. Cheap to clone.
///
/// A change made through it holds on this node when the call returns, and on another node after that
/// node's next [`refresh`](Self::refresh).
#[derive(Clone)]
pub struct Directory(Arc<Inner>);

struct Inner {
    database: Database,
    memory: memory::Memory,
    /// Tells this node's reset notices from the others'.
    node: i64,
    /// Memory holds every change up to this one.
    applied: tokio::sync::Mutex<i64>,
}

impl Directory {
    /// Reads every key and user into memory.
    pub async fn load(database: Database) -> Result<Self> {
        let node = getrandom::u64()?.cast_signed();
        let directory =
            Self(Arc::new(Inner { database, memory: memory::Memory::new(), node, applied: 0.into() }));
        // Resets from before this node started are not meant for it.
        directory.refresh().await?;
        Ok(directory)
    }

    /// Finds whose key `secret` is, with no query.
    pub fn authenticate(&self, secret: &[u8], now_ms: i64) -> Result<Arc<Caller>, Rejection> {
        self.0.memory.authenticate(&secret::digest(secret), now_ms)
    }

    /// A key's own figure, with no query.
    pub fn key_limit(&self, id: &str) -> Option<u64> {
        self.0.memory.key_limit(id)
    }

    /// The roles, organisation and figures of a user, with no query. `None` if they were never set.
    pub fn user(&self, id: &str) -> Option<Arc<User>> {
        self.0.memory.user(id)
    }
}

impl std::fmt::Debug for Directory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Directory").finish_non_exhaustive()
    }
}
