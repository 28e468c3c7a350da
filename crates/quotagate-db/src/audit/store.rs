//! Adding and removing blocks, with the totals that retention reads. Callers hold the lock of [`SERIAL`].

use super::block::{Block, FULL_BYTES};
use super::lane::Class;
use crate::Result;
use crate::counter::Counter;
use crate::session::{Session, Value, values};

/// Numbers the records of all nodes in the order of their commits.
pub(super) const SERIAL: Counter = Counter("audit_serial");
/// What a block's two rows and their index entries take besides its own bytes.
const ROW_BYTES: usize = 300;

/// A block with its records' serial numbers.
pub(super) struct Numbered<'a> {
    pub(super) block: &'a Block,
    pub(super) first_serial: i64,
    pub(super) last_serial: i64,
    pub(super) serials: Vec<u8>,
}

impl Numbered<'_> {
    fn bytes(&self) -> i64 {
        (self.block.data.len() + self.block.bloom.len() + self.serials.len() + ROW_BYTES) as i64
    }
}

pub(super) fn stored_bytes(class: Class) -> Counter {
    Counter(match class {
        Class::Users => "audit_user_bytes",
        Class::Anonymous => "audit_anonymous_bytes",
    })
}

pub(super) async fn insert(tx: &mut Session, blocks: &[Numbered<'_>]) -> Result<()> {
    let into = "audit_blocks (id, first_serial, first_time, last_time, part, slow, mergeable, raw_bytes, bytes, bloom)";
    tx.insert(into, "", blocks, |numbered| {
        let block = numbered.block;
        values![
            numbered.last_serial,
            numbered.first_serial,
            block.first_time,
            block.last_time,
            block.lane.part,
            i64::from(block.lane.slow),
            i64::from(block.raw_bytes < FULL_BYTES / 3),
            block.raw_bytes as i64,
            numbered.bytes(),
            block.bloom.as_slice(),
        ]
    })
    .await?;
    // A statement of a few blocks stays in the processor's cache, and within its deadline on a slow link.
    for few in blocks.chunks(16) {
        tx.insert("audit_data (id, serials, data)", "", few, |numbered| {
            values![numbered.last_serial, numbered.serials.as_slice(), numbered.block.data.as_slice()]
        })
        .await?;
    }
    let sizes: Vec<_> = blocks.iter().map(|numbered| (numbered.block.lane.part, numbered.bytes())).collect();
    account(tx, &sizes, 1).await
}

/// Removes the blocks that meet `condition`, and returns how many there were.
pub(super) async fn remove(tx: &mut Session, condition: &str, values: &[Value<'_>]) -> Result<usize> {
    let sizes =
        tx.rows(&format!("DELETE FROM audit_blocks WHERE {condition} RETURNING part, bytes"), values).await?;
    account(tx, &sizes, -1).await?;
    Ok(sizes.len())
}

async fn account(tx: &mut Session, sizes: &[(i64, i64)], sign: i64) -> Result<()> {
    for class in Class::BOTH {
        let bytes: i64 =
            sizes.iter().filter(|(part, _)| Class::of(*part) == class).map(|(_, bytes)| bytes).sum();
        stored_bytes(class).add(tx, sign * bytes).await?;
    }
    Ok(())
}
