//! One counter: a short list of charges, oldest first.
//!
//! A charge holds its stamp, not its expiry, so a reloaded window applies to what is already spent.

use smallvec::SmallVec;

use super::Algorithm;
use crate::time::{Micros, SECOND};

/// Rolling charges in the same sixtieth of a window share an entry, which takes the latest stamp.
const CELLS: Micros = 60;

/// What a counter is held to at one moment.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub(super) algorithm: &'a Algorithm,
    pub(super) window: Micros,
    pub(super) limit: u64,
    pub(super) now: Micros,
}

impl Terms<'_> {
    pub(super) fn capacity(&self) -> u64 {
        self.algorithm.capacity(self.limit)
    }

    fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::Bucket { .. })
    }

    fn same_cell(&self, first: Micros, second: Micros) -> bool {
        let width = (self.window / CELLS).max(1);
        first.div_euclid(width) == second.div_euclid(width)
    }

    /// How many whole units a bucket has regained since `stamp`.
    fn drained_since(&self, stamp: Micros) -> u64 {
        let elapsed = u128::from((self.now - stamp).max(0).unsigned_abs());
        let units = elapsed * u128::from(self.limit) / u128::from(self.window.unsigned_abs());
        units.try_into().unwrap_or(u64::MAX)
    }

    /// How long a bucket takes to regain `units`.
    fn time_to_drain(&self, units: u64) -> Micros {
        let time = (u128::from(units) * u128::from(self.window.unsigned_abs())).div_ceil(self.limit.into());
        time.try_into().unwrap_or(Micros::MAX).min(Algorithm::HELD)
    }

    /// What a bucket owes of `amount`: as with the other algorithms, a debt lasts one window at most.
    fn owed(&self, amount: u64) -> u64 {
        amount.min(self.capacity().saturating_add(self.limit))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Charge {
    pub(super) stamp: Micros,
    pub(super) amount: u64,
}

/// A bucket has one charge at most: what it owed at that stamp.
#[derive(Clone, Debug, Default)]
pub(super) struct Counter {
    charges: SmallVec<[Charge; 1]>,
    total: u64,
}

impl Counter {
    /// Keeps sums of charges far from overflow, and exact as doubles.
    const MAX_TOTAL: u64 = 1 << 53;

    #[inline]
    pub(super) fn single(charge: Charge) -> Self {
        let length = usize::from(charge.amount > 0);
        Self { charges: SmallVec::from_buf_and_len([charge], length), total: charge.amount }
    }

    #[inline]
    pub(super) fn charges(&self) -> &[Charge] {
        &self.charges
    }

    pub(super) fn heap_bytes(&self) -> usize {
        if self.charges.spilled() { self.charges.capacity() * size_of::<Charge>() } else { 0 }
    }

    /// Drops what has expired, and says how much is still spent.
    #[inline]
    pub(super) fn used(&mut self, terms: &Terms) -> u64 {
        let Some(&oldest) = self.charges.first() else { return 0 };
        if terms.is_bucket() {
            let used = terms.owed(oldest.amount).saturating_sub(terms.drained_since(oldest.stamp));
            if used == 0 {
                *self = Self::default();
            }
            return used;
        }
        if oldest.stamp + terms.window <= terms.now {
            let expired = self.charges.partition_point(|charge| charge.stamp + terms.window <= terms.now);
            self.total -= self.charges.drain(..expired).map(|charge| charge.amount).sum::<u64>();
        }
        self.total
    }

    /// How long until no more than `target` is spent. Call [`Self::used`] first.
    #[inline]
    pub(super) fn time_until(&self, target: u64, terms: &Terms) -> Micros {
        let mut left = self.total;
        for charge in &self.charges {
            let time = if terms.is_bucket() {
                terms.time_to_drain(terms.owed(charge.amount).saturating_sub(target))
            } else if charge.stamp == Algorithm::HELD {
                // No one knows when a request will end.
                return SECOND;
            } else {
                left -= charge.amount;
                if left > target {
                    continue;
                }
                terms.window
            };
            return (charge.stamp + time - terms.now).max(0);
        }
        0
    }

    /// Spends `amount`, and returns the stamp that a refund must name. Call [`Self::used`] first.
    #[inline]
    pub(super) fn add(&mut self, amount: u64, stamp: Micros, terms: &Terms) -> Micros {
        let amount = amount.min(Self::MAX_TOTAL - self.total);
        self.total += amount;
        match (self.charges.last_mut(), terms.algorithm) {
            (Some(open), Algorithm::Fixed | Algorithm::Calendar(_)) => {
                open.amount += amount;
                return open.stamp;
            }
            (Some(level), Algorithm::Bucket { .. }) => {
                let owed = terms.owed(level.amount);
                let drained = terms.drained_since(level.stamp).min(owed);
                level.stamp += terms.time_to_drain(drained);
                level.amount = owed - drained + amount;
                self.total = level.amount;
            }
            // Threads read the clock before they take the lock, so a stamp can arrive a little late.
            (Some(last), _) if stamp <= last.stamp || terms.same_cell(last.stamp, stamp) => {
                *last = Charge { stamp: last.stamp.max(stamp), amount: last.amount + amount };
                return last.stamp;
            }
            _ => self.charges.push(Charge { stamp, amount }),
        }
        stamp
    }

    /// Undoes a charge, as far as it has not expired. No later charge gains from it.
    pub(super) fn refund(&mut self, charge: Charge, terms: &Terms) {
        self.used(terms);
        let holds_it = |held: &Charge| match terms.algorithm {
            Algorithm::Bucket { .. } => true,
            Algorithm::Rolling => held.stamp >= charge.stamp && terms.same_cell(held.stamp, charge.stamp),
            _ => held.stamp == charge.stamp,
        };
        let Some(index) = self.charges.iter().position(holds_it) else { return };
        let drained = if terms.is_bucket() { terms.drained_since(charge.stamp) } else { 0 };
        let held = &mut self.charges[index];
        let amount = charge.amount.saturating_sub(drained).min(held.amount);
        held.amount -= amount;
        self.total -= amount;
        if held.amount == 0 {
            self.charges.remove(index);
        }
    }
}
