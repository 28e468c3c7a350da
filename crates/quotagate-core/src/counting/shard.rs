//! Rows of counters, packed into one buffer.
//!
//! A row is a subject followed by its counters, so a request finds them all in one cache miss, and a
//! caller who made one request costs about 30 bytes. A row that gains a counter moves to the end of the
//! buffer; a sweep copies the live rows to a new one.
//!
//! ```text
//! row:  subject length u16 | cell count u16 | subject | cells, sorted by id
//! cell: budget id u32 | amount u32 | stamp i64        (amount = SPILLED: the stamp indexes `spilled`)
//! ```

use std::hash::{BuildHasher, Hasher, RandomState};
use std::ops::Range;

use hashbrown::HashTable;
use slab::Slab;

use super::counter::{Charge, Counter};

type Cell = [u8; CELL];
const CELL: usize = 16;
const HEAD: usize = 4;
const SPILLED: u32 = u32::MAX;
/// A row's share of the index, at its emptiest.
const INDEX_BYTES: usize = 12;

/// A keyed hash, so that no client can aim its subjects at one shard or one probe sequence.
#[inline]
pub(super) fn hash(keys: &RandomState, subject: &[u8]) -> u64 {
    let mut hasher = keys.build_hasher();
    hasher.write(subject);
    hasher.finish()
}

/// A subject, and where its row is if it has one. Valid until the next sweep.
pub(super) struct Row<'a> {
    pub(super) subject: &'a [u8],
    pub(super) hash: u64,
    pub(super) offset: Option<u32>,
}

pub(super) struct Shard {
    keys: RandomState,
    index: HashTable<u32>,
    rows: Vec<u8>,
    /// Counters that do not fit a cell: several charges, or a large amount.
    spilled: Slab<Counter>,
    spilled_bytes: usize,
    /// The size at which the next sweep is due.
    pub(super) sweep_at: usize,
}

impl Shard {
    pub(super) fn new(keys: RandomState) -> Self {
        let (index, rows, spilled) = Default::default();
        Self { keys, index, rows, spilled, spilled_bytes: 0, sweep_at: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.rows.len() + self.index.len() * INDEX_BYTES + self.spilled_bytes
    }

    pub(super) fn subjects(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub(super) fn find(&self, hash: u64, subject: &[u8]) -> Option<u32> {
        self.index.find(hash, |&offset| subject_at(&self.rows, offset) == subject).copied()
    }

    /// Runs `change` on one counter of a row. A counter that stays empty takes no memory.
    #[inline]
    pub(super) fn update<R>(&mut self, row: &mut Row, id: u32, change: impl FnOnce(&mut Counter) -> R) -> R {
        let range = row.offset.map_or(0..0, |offset| cells_at(&self.rows, offset));
        let (cells, _) = self.rows[range.clone()].as_chunks::<CELL>();
        let position = cells.binary_search_by_key(&id, |cell| unpack(cell).0);
        let (_, amount, stamp) = position.map_or((id, 0, 0), |position| unpack(&cells[position]));

        let mut unpacked;
        let counter = match self.spilled.get_mut(stamp as usize).filter(|_| amount == SPILLED) {
            Some(counter) => counter,
            None => {
                unpacked = Counter::single(Charge { stamp, amount: amount.into() });
                &mut unpacked
            }
        };
        let before = counter.heap_bytes();
        let result = change(counter);
        if amount == SPILLED {
            self.spilled_bytes = self.spilled_bytes + counter.heap_bytes() - before;
            return result;
        }
        let cell = match pack(id, counter) {
            Some(cell) => cell,
            None => {
                let counter = std::mem::take(counter);
                self.spill(id, counter)
            }
        };
        match position {
            Ok(position) => self.rows[range].as_chunks_mut().0[position] = cell,
            Err(position) if unpack(&cell).1 > 0 => self.insert(row, position, cell),
            Err(_) => {}
        }
        result
    }

    #[cold]
    fn spill(&mut self, id: u32, counter: Counter) -> Cell {
        self.spilled_bytes += size_of::<Counter>() + counter.heap_bytes();
        cell(id, SPILLED, self.spilled.insert(counter) as i64)
    }

    fn insert(&mut self, row: &mut Row, position: usize, cell: Cell) {
        let end = self.rows.len() as u32;
        let offset = match row.offset {
            None => {
                self.rows.extend((row.subject.len() as u16).to_le_bytes().into_iter().chain([0, 0]));
                self.rows.extend_from_slice(row.subject);
                let Self { index, keys, rows, .. } = self;
                index.insert_unique(row.hash, end, |&offset| hash(keys, subject_at(rows, offset)));
                end
            }
            Some(offset) if cells_at(&self.rows, offset).end == self.rows.len() => offset,
            Some(offset) => {
                self.rows.extend_from_within(offset as usize..cells_at(&self.rows, offset).end);
                if let Some(indexed) = self.index.find_mut(row.hash, |&indexed| indexed == offset) {
                    *indexed = end;
                }
                end
            }
        };
        let cells = cells_at(&self.rows, offset);
        self.rows.extend_from_slice(&cell);
        self.rows[cells.start + position * CELL..].rotate_right(CELL);
        let count = (cells.len() / CELL + 1) as u16;
        self.rows[offset as usize + 2..][..2].copy_from_slice(&count.to_le_bytes());
        row.offset = Some(offset);
    }

    /// The offsets of all rows, oldest first.
    pub(super) fn offsets(&self) -> Vec<u32> {
        let mut offsets: Vec<u32> = self.index.iter().copied().collect();
        offsets.sort_unstable();
        offsets
    }

    pub(super) fn subject(&self, offset: u32) -> &[u8] {
        subject_at(&self.rows, offset)
    }

    /// Copies of a row's counters, with their budgets' ids.
    pub(super) fn counters(&self, offset: u32) -> impl Iterator<Item = (u32, Counter)> {
        let (cells, _) = self.rows[cells_at(&self.rows, offset)].as_chunks::<CELL>();
        cells.iter().map(unpack).map(|(id, amount, stamp)| match amount {
            SPILLED => (id, self.spilled.get(stamp as usize).cloned().unwrap_or_default()),
            _ => (id, Counter::single(Charge { stamp, amount: amount.into() })),
        })
    }

    /// What a row takes, with its share of the index.
    pub(super) fn row_bytes(&self, offset: u32) -> usize {
        let spilled = (self.counters(offset).filter(|(id, counter)| pack(*id, counter).is_none()))
            .map(|(_, counter)| size_of::<Counter>() + counter.heap_bytes());
        cells_at(&self.rows, offset).end - offset as usize + INDEX_BYTES + spilled.sum::<usize>()
    }

    /// Rebuilds the shard from the rows at `offsets`, with the counters that `keep` accepts.
    pub(super) fn rebuild(
        &mut self,
        offsets: &[u32],
        mut keep: impl FnMut(&[u8], u32, &mut Counter) -> bool,
    ) {
        let mut fresh = Self::new(self.keys.clone());
        fresh.index = HashTable::with_capacity(offsets.len());
        fresh.rows.reserve_exact(self.rows.len());
        for &offset in offsets {
            let subject = self.subject(offset);
            let mut row = Row { subject, hash: hash(&self.keys, subject), offset: None };
            for (id, mut counter) in self.counters(offset) {
                if keep(subject, id, &mut counter) {
                    fresh.update(&mut row, id, |empty| *empty = counter);
                }
            }
        }
        let Self { index, keys, rows, .. } = &mut fresh;
        index.shrink_to_fit(|&offset| hash(keys, subject_at(rows, offset)));
        rows.shrink_to(rows.len() * 3 / 2);
        fresh.sweep_at = self.sweep_at;
        *self = fresh;
    }
}

#[inline]
fn cells_at(rows: &[u8], offset: u32) -> Range<usize> {
    let head = &rows[offset as usize..][..HEAD];
    let start = offset as usize + HEAD + usize::from(u16::from_le_bytes([head[0], head[1]]));
    start..start + CELL * usize::from(u16::from_le_bytes([head[2], head[3]]))
}

#[inline]
fn subject_at(rows: &[u8], offset: u32) -> &[u8] {
    &rows[offset as usize + HEAD..cells_at(rows, offset).start]
}

#[inline]
fn cell(id: u32, amount: u32, stamp: i64) -> Cell {
    (u128::from(id) | u128::from(amount) << 32 | u128::from(stamp.cast_unsigned()) << 64).to_le_bytes()
}

#[inline]
fn unpack(cell: &Cell) -> (u32, u32, i64) {
    let bits = u128::from_le_bytes(*cell);
    (bits as u32, (bits >> 32) as u32, (bits >> 64) as i64)
}

#[inline]
fn pack(id: u32, counter: &Counter) -> Option<Cell> {
    match counter.charges() {
        [] => Some(cell(id, 0, 0)),
        [only] if only.amount < SPILLED.into() => Some(cell(id, only.amount as u32, only.stamp)),
        _ => None,
    }
}
