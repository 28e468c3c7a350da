//! A counter's charges as a list of its own, for the changes that reach past the newest: a new entry, a
//! refund, or a trip to storage.

use smallvec::SmallVec;

use super::Algorithm;
use super::counter::{Cell, Charge, Counter};
use super::terms::Terms;
use crate::plan::Claim;
use crate::time::Micros;

/// Oldest first, and none is empty.
#[derive(Clone, Debug, Default)]
pub(super) struct Charges(SmallVec<[Cell; 7]>);

impl Charges {
    pub(super) fn counter(&self) -> Counter<'_> {
        let Some((newest, older)) = self.0.split_last() else { return Counter::default() };
        let older_total = older.iter().map(|cell| Charge::from_cell(cell).amount).sum();
        Counter { newest: Charge::from_cell(newest), older, older_total, arriving: Charge::default() }
    }

    fn iter(&self) -> impl Iterator<Item = Charge> {
        self.0.iter().map(Charge::from_cell)
    }

    /// The counter that these charges make, with those of one slice merged.
    pub(super) fn spent_in_order(charges: &[Charge], terms: &Terms) -> Self {
        let mut spent = Self::default();
        charges.iter().for_each(|charge| spent.add(charge.amount, charge.stamp, terms));
        spent
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The stamp of a fixed or calendar window.
    pub(super) fn start(&self) -> Micros {
        self.counter().newest.stamp
    }

    pub(super) fn start_by(&mut self, stamp: Micros) {
        self.change(|counter| counter.start_by(stamp));
    }

    pub(super) fn expire(&mut self, terms: &Terms) {
        self.change(|counter| _ = counter.used(terms));
    }

    /// Call [`Self::expire`] first.
    pub(super) fn add(&mut self, amount: u64, stamp: Micros, terms: &Terms) {
        self.change(|counter| _ = counter.add(amount, stamp, terms));
    }

    /// Undoes a charge, and returns the units that went back.
    pub(super) fn refund(&mut self, charge: Charge, terms: &Terms) -> u64 {
        if charge.amount == 0 {
            return 0;
        }
        let before = self.counter().used(terms);
        *self = self.counter().refunded(charge, terms);
        before.saturating_sub(self.counter().used(terms))
    }

    fn change(&mut self, change: impl FnOnce(&mut Counter)) {
        let mut counter = self.counter();
        change(&mut counter);
        *self = counter.charges();
    }
}

/// From charges that are in order.
impl FromIterator<Charge> for Charges {
    fn from_iter<I: IntoIterator<Item = Charge>>(charges: I) -> Self {
        Self(charges.into_iter().filter(|charge| charge.amount > 0).map(Charge::to_cell).collect())
    }
}

impl Counter<'_> {
    pub(super) fn charges(&self) -> Charges {
        let mut cells = SmallVec::with_capacity(self.older.len() + 2);
        self.older.iter().for_each(|&cell| cells.push(cell));
        let Charge { stamp, amount } = self.arriving;
        if amount > 0 {
            match self.older.binary_search_by_key(&stamp, |cell| Charge::from_cell(cell).stamp) {
                Ok(at) => {
                    cells[at] =
                        Charge { stamp, amount: Charge::from_cell(&cells[at]).amount + amount }.to_cell();
                }
                Err(at) => cells.insert(at, self.arriving.to_cell()),
            }
        }
        if self.newest.amount > 0 {
            cells.push(self.newest.to_cell());
        }
        Charges(cells)
    }

    /// What is still spent, oldest first. A bucket's is one charge, as if it were made now.
    pub(super) fn live_charges(mut self, terms: &Terms) -> Vec<Charge> {
        let used = self.used(terms);
        if terms.is_bucket() {
            self.newest = Charge { stamp: terms.now, amount: used };
        }
        self.charges().iter().collect()
    }

    /// What is left once a charge is undone, as far as it has not expired. No later charge gains from it.
    pub(super) fn refunded(mut self, charge: Charge, terms: &Terms) -> Charges {
        self.used(terms);
        if charge.stamp == Claim::NEWEST {
            return self.without_newest(charge.amount, terms);
        }
        let holds_it = |held: &Charge| match terms.algorithm {
            Algorithm::Bucket { .. } => true,
            Algorithm::Rolling => held.stamp >= charge.stamp && terms.same_slice(charge.stamp, held.stamp),
            Algorithm::Fixed | Algorithm::Calendar(_) => held.stamp <= charge.stamp,
            Algorithm::Concurrent => held.stamp == charge.stamp,
        };
        let mut due = if terms.is_bucket() { self.still_in_bucket(charge, terms) } else { charge.amount };
        // Under a window that a reload has lengthened, several charges can hold it. It is in the first of them.
        let is_older = self.older.last().is_some_and(|last| holds_it(&Charge::from_cell(last)));
        if !is_older && holds_it(&self.newest) && due < self.newest.amount {
            self.newest.amount -= due;
            return self.charges();
        }
        let lessen = |held: Charge| {
            let given = if holds_it(&held) { std::mem::take(&mut due) } else { 0 };
            Charge { amount: held.amount.saturating_sub(given), ..held }
        };
        self.charges().iter().map(lessen).collect()
    }

    /// The whole units of a charge that have not drained. The part of a unit that has must not benefit
    /// later charges, so their draining is set back by as much.
    fn still_in_bucket(&mut self, charge: Charge, terms: &Terms) -> u64 {
        let drained = terms.drained_since(charge.stamp);
        let left = charge.amount.saturating_sub(drained);
        if (1..self.newest.amount).contains(&left) {
            self.newest.stamp += (terms.now - charge.stamp - terms.time_to_drain(drained)).max(0);
            if self.newest.stamp > terms.now {
                self.newest.stamp -= terms.time_to_drain(1);
                return left - 1;
            }
        }
        left
    }

    #[cold]
    fn without_newest(self, mut due: u64, terms: &Terms) -> Charges {
        let mut left = self.charges();
        loop {
            let mut counter = left.counter();
            if due == 0 || counter.used(terms) == 0 {
                return counter.charges();
            }
            let stamp = if terms.is_bucket() { terms.now } else { counter.newest.stamp };
            let amount = due.min(counter.newest.amount);
            left = counter.refunded(Charge { stamp, amount }, terms);
            due -= amount;
        }
    }
}
