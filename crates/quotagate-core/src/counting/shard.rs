//! Rows of counters, packed into one buffer.
//!
//! A row is a subject followed by its counters, so a request finds them all in one cache miss, and a
//! caller who made one request costs 32 bytes. A row that gains a counter moves to the end of the
//! buffer; a sweep copies the live rows to a new one.
//!
//! ```text
//! row:  subject length u16 | counter count u16 | subject, padded to whole cells | counters, sorted by id
//! counter: budget id u32 | amount u32 | stamp i64      (amount = SPILLED: the stamp indexes `spilled`)
//! ```

use std::ops::Range;

use siphasher::sip::SipHasher13;
use slab::Slab;

use super::counter::{Charge, Counter};
use super::index::Index;

type Cell = [u8; CELL];
const CELL: usize = 16;
const HEAD: usize = 4;
const SPILLED: u32 = u32::MAX;
/// A row's share of the index.
const INDEX_BYTES: usize = 8;

/// A subject, and where its row is if it has one. Valid until the next sweep.
pub(super) struct Row<'a> {
    pub(super) subject: &'a [u8],
    pub(super) hash: u64,
    position: Option<u32>,
    counters: Range<usize>,
}

impl<'a> Row<'a> {
    /// The hash is keyed, so that no client can aim its subjects at one shard or one run of slots.
    #[inline]
    pub(super) fn of(subject: &'a [u8], hasher: &SipHasher13) -> Self {
        Self { subject, hash: hasher.hash(subject), position: None, counters: 0..0 }
    }
}

#[derive(Clone, Default)]
pub(super) struct Shard {
    hasher: SipHasher13,
    index: Index,
    cells: Vec<Cell>,
    /// Counters that do not fit a cell: several charges, or a large amount.
    spilled: Slab<Counter>,
    spilled_bytes: usize,
    /// The size at which the next sweep is due.
    pub(super) sweep_at: usize,
    /// The size that it never passes for long.
    cap: usize,
}

impl Shard {
    /// Half of what the index can address, which leaves room for the rows of any one request.
    pub(super) const LARGEST: usize = Index::LAST_POSITION * CELL / 2;

    pub(super) fn new(hasher: SipHasher13, cap: usize) -> Self {
        Self { hasher, cap, ..Self::default() }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.cells.len() * CELL + self.index.len() * INDEX_BYTES + self.spilled_bytes
    }

    pub(super) fn subjects(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub(super) fn find(&self, row: &mut Row) {
        row.position = self.index.find(row.hash, |position| self.subject(position) == row.subject);
        if let Some(position) = row.position {
            // The length is taken from the request, so that the counters load while the head does.
            row.counters = self.counters_at(position, row.subject.len());
        }
    }

    /// Runs `change` on one counter of a row. A counter that stays empty takes no memory.
    #[inline(always)]
    pub(super) fn update<R>(&mut self, row: &mut Row, id: u32, change: impl FnOnce(&mut Counter) -> R) -> R {
        let cells = &mut self.cells[row.counters.clone()];
        let found = locate(cells, id);
        let (_, amount, stamp) = found.map_or((id, 0, 0), |at| unpack(&cells[at]));
        if amount == SPILLED {
            return self.update_spilled(stamp as usize, change);
        }
        let mut counter = Counter::single(Charge { stamp, amount: amount.into() });
        let result = change(&mut counter);
        match (found, pack(id, &counter)) {
            (Ok(at), Some(cell)) => cells[at] = cell,
            _ => self.store(row, id, found, counter),
        }
        result
    }

    #[inline(never)]
    fn update_spilled<R>(&mut self, key: usize, change: impl FnOnce(&mut Counter) -> R) -> R {
        let counter = &mut self.spilled[key];
        self.spilled_bytes -= counter.heap_bytes();
        let result = change(counter);
        self.spilled_bytes += counter.heap_bytes();
        result
    }

    /// Stores a counter that is new to its row, or has outgrown its cell.
    #[inline(never)]
    fn store(&mut self, row: &mut Row, id: u32, found: Result<usize, usize>, counter: Counter) {
        if counter.is_empty() {
            return;
        }
        let cell = pack(id, &counter).unwrap_or_else(|| {
            self.spilled_bytes += size_of::<Counter>() + counter.heap_bytes();
            cell(id, SPILLED, self.spilled.insert(counter) as i64)
        });
        match found {
            Ok(at) => self.cells[row.counters.start + at] = cell,
            Err(at) => {
                let position = self.move_to_end(row);
                self.cells.insert(row.counters.start + at, cell);
                row.counters.end += 1;
                self.cells[position][2..HEAD].copy_from_slice(&(row.counters.len() as u16).to_le_bytes());
            }
        }
    }

    /// Makes a row the last one, so that it can grow, and returns its position.
    fn move_to_end(&mut self, row: &mut Row) -> usize {
        let end = self.cells.len();
        match row.position {
            Some(position) if row.counters.end == end => return position as usize,
            Some(position) => self.cells.extend_from_within(position as usize..row.counters.end),
            None => {
                if self.index.is_full() {
                    self.grow_index();
                }
                self.cells.resize(end + (HEAD + row.subject.len()).div_ceil(CELL), [0; CELL]);
                let bytes = self.cells[end..].as_flattened_mut();
                bytes[..2].copy_from_slice(&(row.subject.len() as u16).to_le_bytes());
                bytes[HEAD..][..row.subject.len()].copy_from_slice(row.subject);
            }
        }
        self.index.set(row.hash, row.position.replace(end as u32), end as u32);
        row.counters = self.counters_at(end as u32, row.subject.len());
        end
    }

    fn grow_index(&mut self) {
        let mut index = Index::with_room(self.index.len());
        for position in self.positions() {
            index.set(self.hasher.hash(self.subject(position)), None, position);
        }
        self.index = index;
    }

    /// In no order.
    pub(super) fn all_subjects(&self) -> impl Iterator<Item = &[u8]> {
        self.index.iter().map(|position| self.subject(position))
    }

    /// The positions of all rows, oldest first.
    pub(super) fn positions(&self) -> Vec<u32> {
        self.index.positions()
    }

    #[inline]
    pub(super) fn subject(&self, position: u32) -> &[u8] {
        let bytes = self.cells[position as usize..].as_flattened();
        &bytes[HEAD..][..u16::from_le_bytes([bytes[0], bytes[1]]).into()]
    }

    #[inline]
    fn counters_at(&self, position: u32, subject_length: usize) -> Range<usize> {
        let head = &self.cells[position as usize];
        let start = position as usize + (HEAD + subject_length).div_ceil(CELL);
        start..start + usize::from(u16::from_le_bytes([head[2], head[3]]))
    }

    /// Copies of a row's counters, with their budgets' ids.
    pub(super) fn counters(&self, position: u32) -> impl Iterator<Item = (u32, Counter)> {
        let cells = &self.cells[self.counters_at(position, self.subject(position).len())];
        cells.iter().map(unpack).map(|(id, amount, stamp)| match amount {
            SPILLED => (id, self.spilled[stamp as usize].clone()),
            _ => (id, Counter::single(Charge { stamp, amount: amount.into() })),
        })
    }

    /// What a row takes, with its share of the index.
    pub(super) fn row_bytes(&self, position: u32) -> usize {
        let cells = self.counters_at(position, self.subject(position).len()).end - position as usize;
        let spilled = (self.counters(position).filter(|(id, counter)| pack(*id, counter).is_none()))
            .map(|(_, counter)| size_of::<Counter>() + counter.heap_bytes());
        cells * CELL + INDEX_BYTES + spilled.sum::<usize>()
    }

    /// Rebuilds the shard from the rows at `positions`, with the counters that `keep` accepts.
    pub(super) fn rebuild(
        &mut self,
        positions: &[u32],
        mut keep: impl FnMut(&[u8], u32, &mut Counter) -> bool,
    ) {
        let mut fresh = Self { sweep_at: self.sweep_at, ..Self::new(self.hasher, self.cap) };
        fresh.index = Index::with_room(positions.len());
        let mut spilled = std::mem::take(&mut self.spilled);
        fresh.spilled.reserve_exact(spilled.len());
        // Spare room is memory too, so there is no more of it than the cap would let the rows use.
        let room = self.cap.saturating_sub(self.bytes()) / CELL + self.cells.len() / 64;
        fresh.cells.reserve_exact(self.cells.len() + room.min(self.cells.len() / 2));
        for &position in positions {
            let mut row = Row::of(self.subject(position), &self.hasher);
            for (id, amount, stamp) in
                self.cells[self.counters_at(position, row.subject.len())].iter().map(unpack)
            {
                let mut counter = match amount {
                    SPILLED => std::mem::take(&mut spilled[stamp as usize]),
                    _ => Counter::single(Charge { stamp, amount: amount.into() }),
                };
                if keep(row.subject, id, &mut counter) {
                    let end = row.counters.len();
                    fresh.store(&mut row, id, Err(end), counter);
                }
            }
        }
        if fresh.subjects() < positions.len() / 2 {
            fresh.grow_index();
            fresh.spilled.shrink_to_fit();
            fresh.cells.shrink_to(fresh.cells.len() * 3 / 2);
        }
        *self = fresh;
    }
}

/// Like `binary_search`. A short row is scanned, because the processor can run ahead through a scan.
#[inline(always)]
fn locate(cells: &[Cell], id: u32) -> Result<usize, usize> {
    if cells.len() <= 8
        && let Some(at) = cells.iter().position(|cell| unpack(cell).0 == id)
    {
        return Ok(at);
    }
    cells.binary_search_by_key(&id, |cell| unpack(cell).0)
}

#[inline(always)]
fn cell(id: u32, amount: u32, stamp: i64) -> Cell {
    (u128::from(id) | u128::from(amount) << 32 | u128::from(stamp.cast_unsigned()) << 64).to_le_bytes()
}

#[inline(always)]
fn unpack(cell: &Cell) -> (u32, u32, i64) {
    let bits = u128::from_le_bytes(*cell);
    (bits as u32, (bits >> 32) as u32, (bits >> 64) as i64)
}

#[inline(always)]
fn pack(id: u32, counter: &Counter) -> Option<Cell> {
    let only = counter.as_single().filter(|only| only.amount < SPILLED.into())?;
    Some(cell(id, only.amount as u32, only.stamp))
}
