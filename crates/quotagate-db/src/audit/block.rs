//! Blocks: runs of encoded records, compressed together.

use super::bloom;
use super::lane::Lane;
use super::owner::{Owner, Owners};
use super::row::Row;
use crate::{Error, Result};

/// The first byte of a block. It covers the rows, the filter and the choice of lanes.
const VERSION: u8 = 1;
/// A search decompresses a whole block for one record, and every block costs two rows.
pub(super) const FULL_BYTES: usize = 96 * 1024;
/// A smaller block is merged with its neighbours.
pub(super) const SMALL_BYTES: usize = FULL_BYTES / 3;
const MAX_BYTES: usize = 2 * FULL_BYTES;

pub(super) struct Block {
    pub(super) lane: Lane,
    pub(super) owner: Owner,
    pub(super) records: i64,
    pub(super) first_time: i64,
    pub(super) last_time: i64,
    pub(super) raw_bytes: usize,
    pub(super) bloom: Vec<u8>,
    pub(super) data: Vec<u8>,
}

impl Block {
    /// Cuts each owner's rows into blocks of even size, so that a busy lane leaves no small one to merge.
    pub(super) fn cut(lane: Lane, rows: &[u8], blocks: &mut Vec<Self>) {
        for (owner, rows) in Owners::find(rows, lane.owner()).split(rows) {
            let size = rows.len().div_ceil(rows.len().div_ceil(FULL_BYTES).max(1));
            let mut rest = &*rows;
            blocks.extend(std::iter::from_fn(|| Self::take(lane, owner, &mut rest, size)));
        }
    }

    /// Takes rows off the front until they fill `size` bytes.
    pub(super) fn take(lane: Lane, owner: Owner, rows: &mut &[u8], size: usize) -> Option<Self> {
        let all = *rows;
        Row::take(&mut { all })?;
        let mut bloom = bloom::Builder::new();
        let (mut records, mut first_time, mut last_time) = (0, i64::MAX, i64::MIN);
        while all.len() - rows.len() < size
            && let Some(row) = Row::take(rows)
        {
            records += 1;
            first_time = first_time.min(row.time_ms());
            last_time = last_time.max(row.time_ms());
            bloom.add(row);
        }
        let raw = &all[..all.len() - rows.len()];
        let data = [&[VERSION], lz4_flex::block::compress_prepend_size(raw).as_slice()].concat();
        Some(Self {
            lane,
            owner,
            records,
            first_time,
            last_time,
            raw_bytes: raw.len(),
            bloom: bloom.finish(),
            data,
        })
    }
}

/// The rows of the stored block `id`.
pub(super) fn unpack(id: i64, data: &[u8]) -> Result<Vec<u8>> {
    let rows = match data {
        [VERSION, packed @ ..] => lz4_flex::block::uncompressed_size(packed)
            .ok()
            .filter(|(size, _)| *size <= MAX_BYTES)
            .and_then(|(size, packed)| lz4_flex::block::decompress(packed, size).ok()),
        _ => None,
    };
    rows.ok_or_else(|| Error::damaged(format_args!("audit block {id}")))
}

/// The serial numbers of a block's records, as runs of a first number and a count. Merging joins the
/// runs, so a record keeps its number, and cursors stay true.
pub(super) mod serials {
    pub(in crate::audit) fn run(first: i64, count: i64) -> Vec<u8> {
        [&first.to_le_bytes()[..], &(count as u32).to_le_bytes()].concat()
    }

    pub(in crate::audit) fn runs(serials: &[i64]) -> Vec<u8> {
        serials.chunk_by(|a, b| a + 1 == *b).flat_map(|next| run(next[0], next.len() as i64)).collect()
    }

    pub(in crate::audit) fn each(runs: &[u8]) -> impl Iterator<Item = i64> {
        runs.as_chunks::<12>().0.iter().flat_map(|&[first @ .., a, b, c, d]| {
            let first = i64::from_le_bytes(first);
            first..first.saturating_add(u32::from_le_bytes([a, b, c, d]).into())
        })
    }
}
