//! The one task that writes a node's records. Whatever is waiting goes into one commit.

use std::collections::HashSet;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::format::STATUS_ENCRYPTED;
use super::{Ending, Fingerprint, RecordId, Ticket, has_lapsed, now};
use crate::session::{Session, values};
use crate::{Database, Error, Result};

const BATCH: usize = 256;
const RENEW_EVERY: Duration = Duration::from_secs(1);
const LEASE_MS: i64 = 4000;
const SWEEP_EVERY: Duration = Duration::from_secs(60);
const SWEEP_ROWS: u64 = 500;
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) id: RecordId,
    pub(super) attempt: i64,
    /// In milliseconds.
    pub(super) keep: i64,
}

pub(super) enum Change {
    Claim(Fingerprint, oneshot::Sender<Option<Ticket>>),
    End(Ending, Option<oneshot::Sender<()>>),
}

pub(super) enum Job {
    Change(Claim, Change),
    Close(oneshot::Sender<()>),
}

pub(super) struct Writer {
    database: Database,
    jobs: mpsc::WeakUnboundedSender<Job>,
    node: i64,
    /// The attempts that have not ended.
    running: HashSet<i64>,
    /// Whether the last write got as far as its commit.
    tried_commit: bool,
    renew_at: Instant,
    sweep_at: Instant,
}

impl Writer {
    pub(super) fn new(database: Database, jobs: mpsc::WeakUnboundedSender<Job>) -> Result<Self> {
        let (node, now) = (getrandom::u64()?.cast_signed(), Instant::now());
        Ok(Self {
            database,
            jobs,
            node,
            running: HashSet::new(),
            tried_commit: false,
            renew_at: now,
            sweep_at: now,
        })
    }

    pub(super) async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Job>) {
        let (mut arrived, mut batch, mut closed) = (Vec::new(), Vec::new(), None);
        loop {
            let patience =
                if batch.is_empty() && self.sweep_at > Instant::now() { RENEW_EVERY } else { Duration::ZERO };
            if timeout(patience, queue.recv_many(&mut arrived, BATCH)).await == Ok(0) {
                return;
            }
            for job in arrived.drain(..) {
                match job {
                    Job::Change(_, Change::Claim(_, reply)) if reply.is_closed() => {}
                    Job::Change(claim, change) => batch.push((claim, change)),
                    Job::Close(reply) => closed = Some(reply),
                }
            }
            if !batch.is_empty() || (!self.running.is_empty() && self.renew_at <= Instant::now()) {
                // Nodes that lock rows in one order cannot deadlock.
                batch.sort_by_key(|(claim, _)| claim.id);
                match self.write(&batch).await {
                    Ok(changed) => {
                        batch.drain(..).zip(changed).for_each(|(job, changed)| self.report(job, changed))
                    }
                    Err(error) => {
                        batch.retain(|(_, change)| self.tried_commit || matches!(change, Change::End(..)));
                        batch.iter_mut().for_each(|(_, change)| prepare_retry(change, &error));
                        sleep(RETRY_AFTER).await;
                        continue;
                    }
                }
            }
            if let Some(reply) = closed.take() {
                let _ = reply.send(());
                let _ = self.resign().await;
                return;
            }
            if self.sweep_at <= Instant::now() && !self.sweep().await.is_ok_and(|rows| rows == SWEEP_ROWS) {
                self.sweep_at = Instant::now() + SWEEP_EVERY;
            }
        }
    }

    /// Whether each job changed its row.
    async fn write(&mut self, batch: &[(Claim, Change)]) -> Result<Vec<bool>> {
        self.tried_commit = false;
        let (mut tx, started) = (self.database.write().await?, Instant::now());
        let mut changed = Vec::with_capacity(batch.len());
        for (claim, change) in batch {
            changed.push(self.apply(&mut tx, claim, change).await? > 0);
        }
        let renews = self.renew_at <= Instant::now();
        if renews {
            let sql = format!(
                "INSERT INTO idempotency_nodes VALUES ($1, {} + $2) ON CONFLICT (id) DO UPDATE SET lease = excluded.lease",
                now(&tx)
            );
            tx.execute(&sql, &values![self.node, LEASE_MS]).await?;
        }
        self.tried_commit = true;
        tx.commit().await?;
        if renews {
            self.renew_at = started + RENEW_EVERY;
        }
        Ok(changed)
    }

    async fn apply(&self, tx: &mut Session, claim: &Claim, change: &Change) -> Result<u64> {
        let (id, attempt, keep, now) = (&claim.id.0[..], claim.attempt, claim.keep, now(tx));
        match change {
            Change::Claim(request, _) => {
                let sql = format!(
                    "INSERT INTO idempotency (id, attempt, expires, request, node, headers) \
                     VALUES ($1, $2, {now} + $3, $4, $5, $6) \
                     ON CONFLICT (id) DO UPDATE SET attempt = $2, expires = excluded.expires, request = $4, node = $5, \
                     status = NULL, headers = $6, body = NULL WHERE {}",
                    has_lapsed(tx)
                );
                let headers = request.headers_column();
                tx.execute(&sql, &values![id, attempt, keep, &request.exact[..], self.node, &headers[..]])
                    .await
            }
            Change::End(Ending::Released, _) => {
                tx.execute("DELETE FROM idempotency WHERE id = $1 AND attempt = $2", &values![id, attempt])
                    .await
            }
            Change::End(ending, _) => {
                let body =
                    if let Ending::Answered(ciphertext) = ending { Some(&ciphertext.0[..]) } else { None };
                let sql = format!(
                    "UPDATE idempotency SET node = NULL, expires = {now} + $3, status = $4, body = $5 \
                     WHERE id = $1 AND attempt = $2"
                );
                let status = body.and(Some(STATUS_ENCRYPTED));
                tx.execute(&sql, &values![id, attempt, keep, status, body]).await
            }
        }
    }

    fn report(&mut self, (claim, change): (Claim, Change), changed: bool) {
        match change {
            Change::Claim(_, reply) => {
                self.running.extend(changed.then_some(claim.attempt));
                let jobs = self.jobs.upgrade().filter(|_| changed);
                // A ticket that no one waits for any more is dropped here, which frees its key.
                let _ =
                    reply.send(jobs.map(|jobs| Ticket { claim, jobs, if_dropped: Some(Ending::Released) }));
            }
            Change::End(_, reply) => {
                self.running.remove(&claim.attempt);
                reply.map(|reply| reply.send(()));
            }
        }
    }

    /// Removes some expired records. It waits for no lock that another node holds.
    async fn sweep(&self) -> Result<u64> {
        let mut tx = self.database.write().await?;
        let lock = if tx.is_postgres() { "FOR UPDATE SKIP LOCKED" } else { "" };
        let lapsed =
            format!("SELECT id FROM idempotency WHERE {} LIMIT {SWEEP_ROWS} {lock}", has_lapsed(&tx));
        let rows = tx.execute(&format!("DELETE FROM idempotency WHERE id IN ({lapsed})"), &[]).await?;
        let dead = format!("SELECT id FROM idempotency_nodes WHERE lease < {} {lock}", now(&tx));
        tx.execute(&format!("DELETE FROM idempotency_nodes WHERE id IN ({dead})"), &[]).await?;
        tx.commit().await?;
        Ok(rows)
    }

    async fn resign(&self) -> Result<()> {
        let mut tx = self.database.write().await?;
        tx.execute("DELETE FROM idempotency_nodes WHERE id = $1", &values![self.node]).await?;
        tx.commit().await
    }
}

/// A failed commit may have gone through. Its claims get no ticket, so they are undone; its endings are
/// written again, but without an answer that the database will never take.
fn prepare_retry(change: &mut Change, error: &Error) {
    match change {
        Change::Claim(..) => *change = Change::End(Ending::Released, None),
        Change::End(ending @ Ending::Answered(_), _) if !matches!(error, Error::Unavailable(_)) => {
            tracing::warn!(%error, "an answer under an Idempotency-Key was not stored");
            *ending = Ending::Unknown;
        }
        Change::End(..) => {}
    }
}
