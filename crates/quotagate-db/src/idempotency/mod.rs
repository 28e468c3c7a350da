//! Idempotency records: who may run the request under a key, and what came of it.
//!
//! A claim is committed before its ticket is given out, and nothing but its owner's word, an operator or
//! its expiry removes it. Leases only tell a call that is running from one whose node has died, so no
//! clock or pause can make a request run twice.

mod encryption;
mod format;
mod id;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

pub use self::encryption::{Ciphertext, RecordKey, StoredResponse};
pub use self::format::Fingerprint;
pub use self::id::RecordId;
use self::writer::{Change, Claim, Job, Writer};
use crate::session::{Session, TIMEOUT, values};
use crate::{Database, Error, Result};

/// What is kept of a response, before it is encrypted.
pub struct StoredAnswer {
    /// Its status.
    pub status: u16,
    /// Each field's name and value, a line each.
    pub headers: Vec<u8>,
    /// Its body.
    pub body: Vec<u8>,
}

/// How a key stands for one request.
pub enum KeyState {
    /// It was free, and this request may now run.
    Claimed(Ticket),
    /// The same request has been answered.
    Answered(StoredResponse),
    /// The same request is under way.
    Running,
    /// The same request may have been carried out, but no answer was kept.
    Unknown,
    /// It was used for another request.
    OtherRequest,
}

/// What came of a claimed request.
pub enum Ending {
    /// Nothing was done, so the key is free again.
    Released,
    /// It may have been carried out.
    Unknown,
    /// It was answered.
    Answered(Ciphertext),
}

/// What came of asking to free a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freeing {
    /// Its outcome was unknown, and it is now free.
    Freed,
    /// Its request is under way.
    Running,
    /// It has an answer to replay.
    Answered,
    /// There is no such key.
    Absent,
}

/// The records of one database. Cheap to clone. Its queries run on the runtime that started it.
#[derive(Clone)]
pub struct Idempotency(Arc<Inner>);

struct Inner {
    database: Database,
    jobs: mpsc::UnboundedSender<Job>,
    runtime: Handle,
}

/// The right to run a request. If it is dropped, the key is freed before [`Self::mark_sent`], and its
/// outcome is unknown after.
pub struct Ticket {
    claim: Claim,
    jobs: mpsc::UnboundedSender<Job>,
    if_dropped: Option<Ending>,
}

/// The database's own time in Unix milliseconds, on which all nodes agree.
fn now(session: &Session) -> &'static str {
    match session.is_postgres() {
        true => "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)",
        false => "CAST(unixepoch('subsec') * 1000 AS BIGINT)",
    }
}

/// A condition on a row of `idempotency`.
fn is_running(session: &Session) -> String {
    format!(
        "EXISTS (SELECT 1 FROM idempotency_nodes n WHERE n.id = idempotency.node AND n.lease > {})",
        now(session)
    )
}

fn has_lapsed(session: &Session) -> String {
    format!("(idempotency.expires <= {} AND NOT {})", now(session), is_running(session))
}

impl Idempotency {
    /// Starts the task that writes records and removes expired ones.
    pub async fn start(database: Database) -> Result<Self> {
        let mut tx = database.write().await?;
        if !tx.is_postgres() {
            // No other process has this file, so every earlier node is dead. With no condition, SQLite would
            // write even to an empty table, and the gateway could not start on a full disk.
            tx.run("DELETE FROM idempotency_nodes WHERE lease > 0").await?;
        }
        tx.commit().await?;
        let (jobs, queue) = mpsc::unbounded_channel();
        tokio::spawn(Writer::new(database.clone(), jobs.downgrade())?.run(queue));
        Ok(Self(Arc::new(Inner { database, jobs, runtime: Handle::current() })))
    }

    /// Claims a key for the request with this fingerprint, or says why not. After an error nothing may be run.
    pub async fn claim(&self, id: RecordId, request: Fingerprint, keep: Duration) -> Result<KeyState> {
        let records = Arc::clone(&self.0);
        let claiming = self.0.runtime.spawn(async move {
            let claiming = async {
                if let Some(state) = records.find(id, &request).await? {
                    return Ok(state);
                }
                let keep = keep.as_millis().try_into().unwrap_or(i64::MAX / 2);
                let (claim, (reply, ticket)) =
                    (Claim { id, attempt: getrandom::u64()?.cast_signed(), keep }, oneshot::channel());
                let _ = records.jobs.send(Job::Change(claim, Change::Claim(request, reply)));
                match ticket.await.map_err(|_| Error::Unavailable("a claim could not be written".into()))? {
                    Some(ticket) => Ok(KeyState::Claimed(ticket)),
                    // Another request came first. If it has let go already, a retry finds that out.
                    None => Ok(records.find(id, &request).await?.unwrap_or(KeyState::Running)),
                }
            };
            timeout(2 * TIMEOUT, claiming).await.map_err(|_| Error::timed_out())?
        });
        claiming.await.map_err(|_| Error::Unavailable("it is being closed".into()))?
    }

    /// Frees a key whose outcome is unknown, and no other.
    pub async fn free(&self, id: RecordId) -> Result<Freeing> {
        let mut tx = self.0.database.write().await?;
        let sql =
            format!("DELETE FROM idempotency WHERE id = $1 AND status IS NULL AND NOT {}", is_running(&tx));
        let freed = tx.execute(&sql, &values![&id.0[..]]).await?;
        let sql = format!("SELECT status FROM idempotency WHERE id = $1 AND NOT {}", has_lapsed(&tx));
        let left: Option<(Option<i64>,)> = tx.row(&sql, &values![&id.0[..]]).await?;
        tx.commit().await?;
        Ok(match left {
            _ if freed > 0 => Freeing::Freed,
            Some((Some(_),)) => Freeing::Answered,
            Some((None,)) => Freeing::Running,
            None => Freeing::Absent,
        })
    }

    /// Writes the endings that still wait, and gives up this node's lease. Call it when no request is left.
    pub async fn close(&self) -> Result<()> {
        let (reply, written) = oneshot::channel();
        let _ = self.0.jobs.send(Job::Close(reply));
        if timeout(TIMEOUT, written).await.is_err() {
            let what = "the outcomes of the last idempotent requests".into();
            return Err(Error::NotStored { what, kept_in: None, cause: Error::timed_out().into() });
        }
        let _ = timeout(TIMEOUT, self.0.jobs.closed()).await;
        Ok(())
    }
}

impl Inner {
    async fn find(&self, id: RecordId, request: &Fingerprint) -> Result<Option<KeyState>> {
        let mut session = self.database.read().await?;
        let sql = format!(
            "SELECT request, CAST(CASE WHEN {} THEN 1 ELSE 0 END AS BIGINT), status, headers, \
             CASE WHEN request = $2 OR headers = $3 THEN body END FROM idempotency WHERE id = $1 AND NOT {}",
            is_running(&session),
            has_lapsed(&session)
        );
        let headers = request.headers_column();
        let found = session.row(&sql, &values![&id.0[..], &request.exact[..], &headers[..]]).await?;
        Ok(found.map(|row| format::read(row, request)))
    }
}

impl Ticket {
    /// Says that the request is about to leave.
    pub fn mark_sent(&mut self) {
        self.if_dropped = Some(Ending::Unknown);
    }

    /// Records the end, and waits a few seconds at most for that. If the database is away, it is written
    /// when that is back.
    pub async fn end(mut self, ending: Ending) {
        let (reply, written) = oneshot::channel();
        self.if_dropped = None;
        let _ = self.jobs.send(Job::Change(self.claim, Change::End(ending, Some(reply))));
        let _ = timeout(TIMEOUT, written).await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(ending) = self.if_dropped.take() {
            let _ = self.jobs.send(Job::Change(self.claim, Change::End(ending, None)));
        }
    }
}
