//! A counter in a store: the total of all nodes, and beside it one node's share of that total.
//!
//! Every charge and refund goes to both. A node that finds the store behind replaces its share, and the
//! total moves by the difference, so doing that twice changes nothing. `shares.lua` does the same on Redis.

use super::Algorithm;
use super::charges::Charges;
use super::counter::Charge;
use super::share::Share;
use super::terms::{Terms, slice_width};
use crate::plan::Claim;
use crate::time::{Micros, SECOND};

/// How far a store's stamp for a charge may be from the one that its node works out.
const STAMP_SLACK: Micros = 2 * SECOND;

pub(super) struct Stored<'a> {
    total: &'a mut Charges,
    share: &'a mut Charges,
    terms: Terms<'a>,
}

impl<'a> Stored<'a> {
    /// Drops what has expired.
    pub(super) fn new(total: &'a mut Charges, share: &'a mut Charges, terms: Terms<'a>) -> Self {
        total.expire(&terms);
        share.expire(&terms);
        // Another node's share may have moved a fixed window's start back, and so its end.
        if *terms.algorithm == Algorithm::Fixed && (total.is_empty() || share.start() < total.start()) {
            *share = Charges::default();
        }
        let mut stored = Self { total, share, terms };
        stored.align_fixed_window();
        stored
    }

    /// The units in the share.
    pub(super) fn held(&self) -> u64 {
        self.share.counter().used(&self.terms)
    }

    /// Adds to the share what the total has just been charged.
    pub(super) fn add_to_share(&mut self, amount: u64, stamp: Micros) {
        self.share.add(amount, stamp, &self.terms);
        self.align_fixed_window();
    }

    /// Undoes a charge, and says whether the share held all of it. If the store has lost the charge, no
    /// other node's units go back in its place.
    pub(super) fn refund(&mut self, charge: Charge) -> bool {
        let held = self.held();
        let given = self.share.refund(charge, &self.terms);
        if charge.stamp == Claim::NEWEST {
            self.total.refund(charge, &self.terms);
        } else if self.terms.is_bucket() {
            let lost =
                charge.amount.saturating_sub(self.terms.drained_since(charge.stamp)).saturating_sub(held);
            self.total.refund(Charge { amount: charge.amount - lost, ..charge }, &self.terms);
            return lost == 0;
        } else {
            let found = self.total.refund(Charge { amount: given, ..charge }, &self.terms);
            self.total.refund(newest(given - found), &self.terms);
        }
        given == charge.amount
    }

    /// The units of another node's share that the total holds.
    pub(super) fn part_of_total(&self, other: &Charges) -> u64 {
        let is_earlier = *self.terms.algorithm == Algorithm::Fixed && other.start() < self.total.start();
        if is_earlier { 0 } else { other.counter().used(&self.terms) }
    }

    /// Makes the share what its node says, and returns whether that changed anything. `others` is the sum of
    /// the other nodes' shares, and `stamp` that of a charge made now.
    pub(super) fn replace(&mut self, own: &Share, others: u64, stamp: Micros) -> bool {
        let terms = self.terms;
        let charges = own.charges.iter().map(|&(age, amount)| Charge { stamp: terms.now - age, amount });
        let charges: Vec<_> = charges.filter(|charge| !terms.has_expired(charge.stamp)).collect();
        let spent: u64 = charges.iter().map(|charge| charge.amount).sum();
        let held = self.held();
        let forgotten = held.saturating_sub(spent).saturating_sub(own.refunded);
        let in_no_share = self.total.counter().used(&terms).saturating_sub(others).saturating_sub(held);
        let counted = if own.may_be_counted { spent.saturating_sub(held).min(in_no_share) } else { 0 };
        if *terms.algorithm == Algorithm::Rolling && spent != held {
            self.replace_charges(charges, forgotten, counted);
            return true;
        }
        if spent > held {
            self.total.add(spent - held - counted, stamp, &terms);
            self.share.add(spent - held, stamp, &terms);
            if *terms.algorithm == Algorithm::Fixed {
                self.total.start_by(charges[0].stamp);
            }
            self.align_fixed_window();
        } else {
            let excess = newest(held - spent - forgotten);
            self.total.refund(excess, &terms);
            self.share.refund(excess, &terms);
        }
        spent + forgotten != held
    }

    /// Memory and the store expire a sliding window's oldest charges at different moments, so the
    /// difference of their sums would not be what the store lacks.
    fn replace_charges(&mut self, charges: Vec<Charge>, forgotten: u64, counted: u64) {
        let slack = STAMP_SLACK.min(slice_width(self.terms.window));
        let old = self.share.counter().live_charges(&self.terms);
        let new = merged(&charges, &oldest(without(old.clone(), &charges, slack), forgotten));
        let replaced = merged(&old, &oldest(charges, counted));
        let total = merged(&self.total.counter().live_charges(&self.terms), &new);
        *self.total = Charges::spent_in_order(&without(total, &replaced, slack), &self.terms);
        *self.share = Charges::spent_in_order(&new, &self.terms);
    }

    fn align_fixed_window(&mut self) {
        if *self.terms.algorithm == Algorithm::Fixed {
            self.share.start_by(self.total.start());
        }
    }
}

fn newest(amount: u64) -> Charge {
    Charge { stamp: Claim::NEWEST, amount }
}

fn merged(first: &[Charge], second: &[Charge]) -> Vec<Charge> {
    let mut charges = [first, second].concat();
    charges.sort_by_key(|charge| charge.stamp);
    charges
}

fn oldest(mut charges: Vec<Charge>, mut units: u64) -> Vec<Charge> {
    for charge in &mut charges {
        charge.amount = charge.amount.min(units);
        units -= charge.amount;
    }
    charges
}

/// Takes each of `taken` from the first charges that are no older than it, or else from the newest.
fn without(mut charges: Vec<Charge>, taken: &[Charge], slack: Micros) -> Vec<Charge> {
    let mut taken = taken.iter().peekable();
    let mut due = 0;
    for charge in &mut charges {
        while let Some(next) = taken.next_if(|next| next.stamp - slack <= charge.stamp) {
            due += next.amount;
        }
        take(charge, &mut due);
    }
    due += taken.map(|rest| rest.amount).sum::<u64>();
    charges.iter_mut().rev().for_each(|charge| take(charge, &mut due));
    charges
}

fn take(charge: &mut Charge, due: &mut u64) {
    let amount = charge.amount.min(*due);
    charge.amount -= amount;
    *due -= amount;
}
