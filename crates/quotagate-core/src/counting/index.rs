//! Finds a row by its hash.
//!
//! A general hash table keeps its tags apart from its values, which costs a second cache miss. Rows are
//! never removed one by one, so linear probing over one array is all that is needed.

/// A slot is 8 bits of the hash above the row's position plus one, or 0 if it is free.
#[derive(Clone, Default)]
pub(super) struct Index {
    slots: Box<[u32]>,
    used: usize,
}

const POSITION: u32 = (1 << 24) - 1;

impl Index {
    /// The highest position that a row can have.
    pub(super) const LAST_POSITION: usize = POSITION as usize - 1;

    /// An index with room for `rows`, and for half as many again.
    pub(super) fn with_room(rows: usize) -> Self {
        Self { slots: vec![0; rows * 2 + 8].into(), used: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.used
    }

    pub(super) fn is_full(&self) -> bool {
        self.used >= self.slots.len() / 4 * 3
    }

    /// The slot of the row that `is_it` accepts, or else the free slot where that row belongs.
    #[inline]
    fn probe(&self, hash: u64, mut is_it: impl FnMut(u32) -> bool) -> Option<(usize, u32)> {
        let mut at = ((u64::from(hash as u32) * self.slots.len() as u64) >> 32) as usize;
        loop {
            let slot = *self.slots.get(at)?;
            if slot == 0 || (slot & !POSITION == tag(hash) && is_it((slot & POSITION) - 1)) {
                return Some((at, slot));
            }
            at = if at + 1 == self.slots.len() { 0 } else { at + 1 };
        }
    }

    #[inline]
    pub(super) fn find(&self, hash: u64, is_it: impl FnMut(u32) -> bool) -> Option<u32> {
        (self.probe(hash, is_it)?.1 & POSITION).checked_sub(1)
    }

    /// Notes a row's position, in place of its `old` one. A new row needs an index that is not full.
    pub(super) fn set(&mut self, hash: u64, old: Option<u32>, position: u32) {
        if let Some((at, slot)) = self.probe(hash, |known| Some(known) == old) {
            self.used += usize::from(slot == 0);
            self.slots[at] = tag(hash) | (position + 1);
        }
    }

    /// The positions of all rows, in ascending order.
    pub(super) fn positions(&self) -> Vec<u32> {
        let mut positions: Vec<u32> =
            self.slots.iter().filter_map(|slot| (slot & POSITION).checked_sub(1)).collect();
        positions.sort_unstable();
        positions
    }
}

#[inline]
fn tag(hash: u64) -> u32 {
    (hash >> 32) as u32 & !POSITION
}
