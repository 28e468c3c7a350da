//! Moving records from the queue to the database, exactly once.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::task::JoinHandle;

use super::block::{Block, serials};
use super::lane::{Class, Lane};
use super::queue::Queue;
use super::row;
use super::store::{self, Numbered, SERIAL};
use crate::session::values;
use crate::{Database, Error, Result};

const WARN_EVERY_MS: u64 = 10_000;

/// All progress is kept in fields, so a flush may be abandoned at any point and taken up by the next.
pub(super) struct Writer {
    queue: Arc<Queue>,
    id: i64,
    /// How many batches are known to be stored.
    written: i64,
    sealing: Option<JoinHandle<Batch>>,
    /// Sent again, unchanged, until the database confirms it.
    sealed: Option<Batch>,
    lost_reported: u64,
    reported_at_ms: i64,
}

#[derive(Default)]
struct Batch {
    blocks: Vec<Block>,
    /// The room that it holds in the queue, by class.
    room: [usize; 2],
}

impl Writer {
    pub(super) fn new(queue: Arc<Queue>) -> Result<Self> {
        let id = getrandom::u64()?.cast_signed();
        Ok(Self { queue, id, written: 0, sealing: None, sealed: None, lost_reported: 0, reported_at_ms: 0 })
    }

    pub(super) async fn flush(&mut self, database: &Database, now: Timestamp) -> Result<()> {
        self.report_losses(now.as_millisecond());
        self.finish_batch(database, now).await?;
        let queue = Arc::clone(&self.queue);
        self.sealing = Some(tokio::task::spawn_blocking(move || Batch::seal(&queue)));
        self.finish_batch(database, now).await
    }

    pub(super) fn unwritten(&self) -> i64 {
        self.sealed.as_ref().map_or(0, Batch::records) + self.queue.records() as i64
    }

    async fn finish_batch(&mut self, database: &Database, now: Timestamp) -> Result<()> {
        if let Some(sealing) = &mut self.sealing {
            let batch = sealing.await;
            self.sealing = None;
            self.sealed = Some(batch.map_err(|error| Error::Failed(error.to_string()))?);
        }
        if let Some(batch) = self.sealed.as_ref().filter(|batch| !batch.blocks.is_empty()) {
            batch.store(database, self.id, self.written + 1, now).await?;
            self.written += 1;
            Class::BOTH.into_iter().for_each(|class| self.queue.release(class, batch.room[class as usize]));
        }
        self.sealed = None;
        Ok(())
    }

    fn report_losses(&mut self, now_ms: i64) {
        let lost = self.queue.lost();
        if lost > self.lost_reported && now_ms.abs_diff(self.reported_at_ms) >= WARN_EVERY_MS {
            tracing::warn!(records = lost - self.lost_reported, "the audit queue is full; records were lost");
            (self.lost_reported, self.reported_at_ms) = (lost, now_ms);
        }
    }
}

impl Batch {
    fn seal(queue: &Queue) -> Self {
        let mut batch = Self::default();
        let mut rows = Vec::new();
        for lane in Lane::all() {
            rows.clear();
            queue.drain(lane, &mut rows);
            batch.room[Class::of(lane.part) as usize] += rows.len();
            if lane == Lane::SYSTEM
                && let Some(gap) = queue.take_gap()
            {
                row::encode_gap(gap.since_ms, gap.records, &mut rows);
            }
            Block::cut(lane, &rows, &mut batch.blocks);
        }
        batch
    }

    fn records(&self) -> i64 {
        self.blocks.iter().map(|block| block.records).sum()
    }

    async fn store(&self, database: &Database, writer: i64, number: i64, now: Timestamp) -> Result<()> {
        let mut tx = database.write().await?;
        let mut next = SERIAL.reserve(&mut tx, self.records(), 0).await?;
        let claim = "INSERT INTO audit_writers (id, batch, seen) VALUES ($1, $2, $3) \
                     ON CONFLICT (id) DO UPDATE SET batch = $2, seen = $3 WHERE audit_writers.batch < $2";
        if tx.execute(claim, &values![writer, number, now.as_millisecond()]).await? == 0 {
            // An earlier attempt was committed, and only its answer was lost.
            return Ok(());
        }
        let mut numbered = Vec::new();
        for block in &self.blocks {
            let serials = serials::run(next, block.records);
            numbered.push(Numbered {
                block,
                first_serial: next,
                last_serial: next + block.records - 1,
                serials,
            });
            next += block.records;
        }
        store::insert(&mut tx, &numbered).await?;
        tx.commit().await
    }
}
