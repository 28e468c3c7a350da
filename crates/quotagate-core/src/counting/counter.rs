//! One counter: a short list of charges, oldest first.
//!
//! A charge holds its stamp, not its expiry, so a reloaded window applies to what is already spent.

use smallvec::SmallVec;

use super::Algorithm;
use crate::plan::Claim;
use crate::time::{Micros, SECOND};

/// Rolling charges in the same sixtieth of a window share an entry, which takes the latest stamp.
const CELLS: Micros = 60;

#[inline(always)]
pub(super) fn cell_width(window: Micros) -> Micros {
    (window / CELLS).max(1)
}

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

    fn has_expired(&self, stamp: Micros) -> bool {
        stamp + self.window <= self.now
    }

    /// Whether a stamp lies in the same cell as a later one.
    #[inline(always)]
    fn same_cell(&self, earlier: Micros, later: Micros) -> bool {
        later - earlier <= later.rem_euclid(cell_width(self.window))
    }

    /// How many whole units a bucket has regained since `stamp`.
    #[inline]
    fn drained_since(&self, stamp: Micros) -> u64 {
        scale((self.now - stamp).max(0).unsigned_abs(), self.limit, self.window.unsigned_abs(), 0)
    }

    /// How long a bucket takes to regain `units`.
    #[inline]
    fn time_to_drain(&self, units: u64) -> Micros {
        let time = scale(units, self.window.unsigned_abs(), self.limit, self.limit - 1);
        time.min(Algorithm::HELD.unsigned_abs()).cast_signed()
    }

    /// What a bucket owes of `amount`: as with the other algorithms, a debt lasts one window at most.
    fn owed(&self, amount: u64) -> u64 {
        amount.min(self.capacity().saturating_add(self.limit))
    }
}

/// `(value * times + plus) / over`. Dividing 128 bits is slow, so it is done only when it must be.
#[inline]
fn scale(value: u64, times: u64, over: u64, plus: u64) -> u64 {
    let product = u128::from(value) * u128::from(times) + u128::from(plus);
    match u64::try_from(product) {
        Ok(small) => small / over,
        Err(_) => (product / u128::from(over)).try_into().unwrap_or(u64::MAX),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Charge {
    pub(super) stamp: Micros,
    pub(super) amount: u64,
}

/// Most counters have one charge, and then everything here works in registers. A bucket never has more:
/// its charge is what it owed at that stamp.
#[derive(Clone, Debug, Default)]
pub(super) struct Counter {
    /// Its amount is 0 only if the counter is empty.
    newest: Charge,
    older: Option<Box<Older>>,
}

/// The charges before the newest, oldest first. There is at least one.
#[derive(Clone, Debug, Default)]
struct Older {
    /// A few stand inline, which saves an occasional caller a cache miss.
    charges: SmallVec<[Charge; 3]>,
    total: u64,
}

impl Counter {
    /// Keeps sums of charges far from overflow, and exact as doubles.
    pub(super) const MAX_TOTAL: u64 = 1 << 53;

    #[inline(always)]
    pub(super) fn single(charge: Charge) -> Self {
        Self { newest: charge, older: None }
    }

    #[inline(always)]
    pub(super) fn as_single(&self) -> Option<Charge> {
        self.older.is_none().then_some(self.newest)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.newest.amount == 0
    }

    /// The charges, oldest first.
    pub(super) fn charges(&self) -> impl Iterator<Item = Charge> {
        let older = self.older.iter().flat_map(|older| &older.charges);
        older.chain([&self.newest]).copied().filter(|charge| charge.amount > 0)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.older.as_ref().map_or(0, |older| {
            size_of::<Older>()
                + if older.charges.spilled() { older.charges.capacity() * size_of::<Charge>() } else { 0 }
        })
    }

    #[inline(always)]
    fn total(&self) -> u64 {
        self.newest.amount + self.older.as_ref().map_or(0, |older| older.total)
    }

    /// Drops what has expired, and says how much is still spent.
    #[inline(always)]
    pub(super) fn used(&mut self, terms: &Terms) -> u64 {
        let Charge { stamp, amount } = self.newest;
        if terms.is_bucket() {
            let used = terms.owed(amount).saturating_sub(terms.drained_since(stamp));
            self.newest.amount = if used == 0 { 0 } else { amount };
            return used;
        }
        if self.older.as_ref().is_some_and(|older| terms.has_expired(older.charges[0].stamp)) {
            self.older = self.older.take().and_then(|older| older.without_expired(terms));
        }
        if terms.has_expired(stamp) {
            self.newest.amount = 0;
        }
        self.total()
    }

    /// How long until no more than `target` is spent. Call [`Self::used`] first.
    #[inline(always)]
    pub(super) fn time_until(&self, target: u64, terms: &Terms) -> Micros {
        let mut left = self.total();
        let frees_enough = |charge: &&Charge| {
            left -= charge.amount;
            left <= target
        };
        let older = self.older.as_ref().and_then(|older| older.charges.iter().find(frees_enough));
        let time = match *older.unwrap_or(&self.newest) {
            Charge { amount: 0, .. } => 0,
            // No one knows when a request will end.
            _ if matches!(terms.algorithm, Algorithm::Concurrent) => SECOND,
            Charge { stamp, amount } if terms.is_bucket() => {
                stamp + terms.time_to_drain(terms.owed(amount).saturating_sub(target)) - terms.now
            }
            Charge { stamp, .. } => stamp + terms.window - terms.now,
        };
        time.max(0)
    }

    /// Spends `amount`, and returns the stamp that a refund must name. Call [`Self::used`] first.
    #[inline(always)]
    pub(super) fn add(&mut self, amount: u64, stamp: Micros, terms: &Terms) -> Micros {
        let amount = amount.min(Self::MAX_TOTAL.saturating_sub(self.total()));
        let newest = self.newest;
        self.newest = match terms.algorithm {
            _ if amount == 0 => newest,
            _ if newest.amount == 0 => Charge { stamp, amount },
            Algorithm::Fixed | Algorithm::Calendar(_) => Charge { amount: newest.amount + amount, ..newest },
            Algorithm::Bucket { .. } => {
                let owed = terms.owed(newest.amount);
                let drained = terms.drained_since(newest.stamp).min(owed);
                self.newest = Charge {
                    stamp: newest.stamp + terms.time_to_drain(drained),
                    amount: owed - drained + amount,
                };
                return stamp;
            }
            Algorithm::Concurrent if stamp != newest.stamp => {
                *self = self.with_slots(Charge { stamp, amount });
                return stamp;
            }
            // Threads read the clock before they take the lock, so a stamp can arrive a little late.
            _ if stamp <= newest.stamp || terms.same_cell(newest.stamp, stamp) => {
                Charge { stamp: newest.stamp.max(stamp), amount: newest.amount + amount }
            }
            _ => {
                self.older = Some(Older::push(self.older.take(), newest));
                Charge { stamp, amount }
            }
        };
        self.newest.stamp
    }

    /// Leased slots come before those that are held, whenever they were taken.
    #[cold]
    fn with_slots(&self, slots: Charge) -> Self {
        let mut charges: Vec<Charge> = self.charges().collect();
        match charges.binary_search_by_key(&slots.stamp, |charge| charge.stamp) {
            Ok(position) => charges[position].amount += slots.amount,
            Err(position) => charges.insert(position, slots),
        }
        charges.into_iter().collect()
    }

    /// Moves the start of a fixed or calendar window back to `stamp`.
    pub(super) fn start_by(&mut self, stamp: Micros) {
        self.newest.stamp = self.newest.stamp.min(stamp);
    }

    /// Undoes a charge, as far as it has not expired. No later charge gains from it.
    pub(super) fn refund(&mut self, charge: Charge, terms: &Terms) {
        self.used(terms);
        if charge.stamp == Claim::NEWEST {
            return self.refund_newest(charge.amount, terms);
        }
        let holds_it = |held: &Charge| match terms.algorithm {
            Algorithm::Bucket { .. } => true,
            Algorithm::Rolling => held.stamp >= charge.stamp && terms.same_cell(charge.stamp, held.stamp),
            Algorithm::Fixed | Algorithm::Calendar(_) => held.stamp <= charge.stamp,
            Algorithm::Concurrent => held.stamp == charge.stamp,
        };
        let mut due = if terms.is_bucket() { self.still_in_bucket(charge, terms) } else { charge.amount };
        if holds_it(&self.newest) && due < self.newest.amount {
            self.newest.amount -= due;
            return;
        }
        let lessen = |held: Charge| {
            let given = if holds_it(&held) { std::mem::take(&mut due) } else { 0 };
            Charge { amount: held.amount.saturating_sub(given), ..held }
        };
        *self = self.charges().map(lessen).collect();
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
    fn refund_newest(&mut self, mut due: u64, terms: &Terms) {
        while due > 0 && self.used(terms) > 0 {
            let stamp = if terms.is_bucket() { terms.now } else { self.newest.stamp };
            let amount = due.min(self.newest.amount);
            self.refund(Charge { stamp, amount }, terms);
            due -= amount;
        }
    }
}

/// From charges that are in order, oldest first.
impl FromIterator<Charge> for Counter {
    fn from_iter<I: IntoIterator<Item = Charge>>(charges: I) -> Self {
        charges.into_iter().filter(|charge| charge.amount > 0).fold(Self::default(), |before, newest| Self {
            older: (!before.is_empty()).then(|| Older::push(before.older, before.newest)),
            newest,
        })
    }
}

impl Older {
    fn without_expired(mut self: Box<Self>, terms: &Terms) -> Option<Box<Self>> {
        let expired = self.charges.iter().take_while(|charge| terms.has_expired(charge.stamp)).count();
        self.total -= self.charges.drain(..expired).map(|charge| charge.amount).sum::<u64>();
        (!self.charges.is_empty()).then_some(self)
    }

    fn push(older: Option<Box<Self>>, charge: Charge) -> Box<Self> {
        let mut older = older.unwrap_or_default();
        older.charges.push(charge);
        older.total += charge.amount;
        older
    }
}
