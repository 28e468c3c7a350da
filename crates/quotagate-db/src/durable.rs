//! The rows that durable budgets count in. What a row's state means is the limiter's business.

use crate::session::{Session, Value, values};
use crate::{Database, Reset, Result};

const ROWS_PER_LOCK: usize = 128;
const ROWS_PER_DELETE: u64 = 1000;
const POSTGRES_CLOCK: &str = "SELECT (EXTRACT(EPOCH FROM clock_timestamp()) * 1000000)::BIGINT";

/// One counter.
#[derive(Debug)]
pub struct CountRow {
    /// Its key.
    pub id: Vec<u8>,
    /// Its charges.
    pub state: Vec<u8>,
    /// The Unix time, in microseconds, after which it may be removed.
    pub expires: i64,
}

/// Counters that no other node can touch until this is committed or dropped.
pub struct LockedCounts {
    tx: Session,
    /// Each one's id and state. The state of a new one is empty.
    pub rows: Vec<(Vec<u8>, Vec<u8>)>,
    /// PostgreSQL's Unix time in microseconds, so that all nodes count by one clock. SQLite has none.
    pub clock: Option<i64>,
}

impl LockedCounts {
    /// Stores the counters that changed. When this returns they are on disk.
    pub async fn commit(mut self, changed: &[CountRow]) -> Result<()> {
        if changed.is_empty() {
            return self.tx.roll_back().await;
        }
        let upsert = "ON CONFLICT (id) DO UPDATE SET state = excluded.state, expires = excluded.expires";
        self.tx
            .insert("durable_counts", upsert, changed, |row| {
                values![&row.id[..], &row.state[..], row.expires]
            })
            .await?;
        self.tx.commit().await
    }
}

impl Database {
    /// Locks and reads counters, making those that do not exist.
    pub async fn lock_counts(&self, mut ids: Vec<Vec<u8>>) -> Result<LockedCounts> {
        // Every node locks in the same order, so none can deadlock.
        ids.sort_unstable();
        ids.dedup();
        let mut tx = self.write().await?;
        let mut rows = Vec::with_capacity(ids.len());
        for ids in ids.chunks(ROWS_PER_LOCK) {
            let blanks: Vec<_> = (2..ids.len() + 2).map(|number| format!("(${number}, $1, 0)")).collect();
            let sql = format!(
                "INSERT INTO durable_counts VALUES {} \
                 ON CONFLICT (id) DO UPDATE SET state = durable_counts.state RETURNING id, state",
                blanks.join(",")
            );
            let values: Vec<Value> =
                [&[][..]].into_iter().chain(ids.iter().map(Vec::as_slice)).map(Value::from).collect();
            rows.extend(tx.rows::<(Vec<u8>, Vec<u8>)>(&sql, &values).await?);
        }
        let clock = if tx.is_postgres() { Some(tx.number(POSTGRES_CLOCK, &[]).await?) } else { None };
        Ok(LockedCounts { tx, rows, clock })
    }

    /// Removes the counters whose ids start with `prefix`. No id goes on with the byte 255 after it.
    pub async fn clear_counts(&self, prefix: &[u8]) -> Result<u64> {
        let end = [prefix, &[u8::MAX]].concat();
        self.delete_counts("id >= $1 AND id < $2 ORDER BY id", &values![prefix, end], "FOR UPDATE").await
    }

    /// Removes expired counters. `now` is Unix time in microseconds; PostgreSQL goes by its own.
    pub async fn sweep_counts(&self, now: i64) -> Result<u64> {
        let now = match self.read().await? {
            mut session if session.is_postgres() => session.number(POSTGRES_CLOCK, &[]).await?,
            _ => now,
        };
        self.delete_counts("expires <= $1", &values![now], "FOR UPDATE SKIP LOCKED").await
    }

    /// The resets that were announced since a Unix time in milliseconds, for a node that was stopped then.
    pub async fn resets_since(&self, time: i64) -> Result<Vec<Reset>> {
        let sql = "SELECT subject FROM resets WHERE created > $1";
        let notices: Vec<(String,)> = self.read().await?.rows(sql, &values![time]).await?;
        Ok(notices.iter().map(|(json,)| serde_json::from_str(json)).collect::<Result<_, _>>()?)
    }

    /// Deletes in small transactions, so that charges get their turn.
    async fn delete_counts(&self, condition: &str, values: &[Value<'_>], locking: &str) -> Result<u64> {
        let mut total = 0;
        loop {
            let mut tx = self.write().await?;
            let locking = if tx.is_postgres() { locking } else { "" };
            let chosen =
                format!("SELECT id FROM durable_counts WHERE {condition} LIMIT {ROWS_PER_DELETE} {locking}");
            let deleted =
                tx.execute(&format!("DELETE FROM durable_counts WHERE id IN ({chosen})"), values).await?;
            tx.commit().await?;
            total += deleted;
            if deleted < ROWS_PER_DELETE {
                return Ok(total);
            }
        }
    }
}
