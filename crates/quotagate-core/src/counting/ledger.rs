//! Counters that rest in a database between charges.

use std::collections::BTreeMap;

use super::Algorithm;
use super::charges::Charges;
use super::counter::Charge;
use super::terms::Terms;
use crate::plan::Plan;
use crate::policy::Policy;
use crate::time::{Micros, Now};

const VERSION: u8 = 1;

/// Stored counters, read at one moment, and what charges make of them.
pub struct Ledger {
    entries: BTreeMap<Vec<u8>, Entry>,
    now: Micros,
}

#[derive(Default)]
struct Entry {
    charges: Charges,
    /// How far its time is ahead of the clock. When the clock steps back, its time does not.
    lead: Micros,
    /// When it will be empty, if it has to be written.
    expires: Option<Micros>,
    has_stepped: bool,
}

impl Ledger {
    /// The ids of a plan's counters. Each starts with its subject.
    pub fn ids(policy: &Policy, plan: &Plan) -> Vec<Vec<u8>> {
        let id =
            |claim| [plan.subject(claim).0, &[0], policy.budget_of(claim).identity().as_bytes()].concat();
        plan.claims.iter().map(id).collect()
    }

    /// Reads ids and states at the Unix time `now`. A state that cannot be read is an empty counter.
    pub fn new(rows: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>, now: Micros) -> Self {
        let entry = |state: &[u8]| {
            let ([VERSION], rest) = state.split_first_chunk()? else { return None };
            let (times, mut rest) = rest.split_first_chunk::<16>()?;
            let [seen, lead] = [0, 1].map(|at| Micros::from_le_bytes(times.as_chunks().0[at]));
            let charges = Charges::read(&mut rest, 0).filter(|_| rest.is_empty())?;
            let is_sound = (0..Charges::LATEST).contains(&seen) && (0..Charges::LATEST).contains(&lead);
            is_sound.then(|| Entry {
                charges,
                lead: lead.max(seen - now),
                expires: None,
                has_stepped: seen - now > lead,
            })
        };
        Self {
            entries: rows.into_iter().map(|(id, state)| (id, entry(&state).unwrap_or_default())).collect(),
            now,
        }
    }

    /// Gives back what the claims are `granted` already, and then charges them as memory would.
    /// `refused` is whether a claim elsewhere refuses the request.
    pub fn charge(&mut self, policy: &Policy, plan: &mut Plan, refused: bool) {
        let ids = Self::ids(policy, plan);
        let mut were_refunded = Vec::with_capacity(ids.len());
        let mut admitted = !refused;
        for (claim, id) in plan.claims.iter().zip(&ids) {
            let entry = self.entries.entry(id.clone()).or_default();
            let terms = Terms::of(policy.budget_of(claim), claim.limit, self.now + entry.lead);
            were_refunded.push(claim.granted > 0);
            if claim.granted > 0 {
                let charge = Charge { stamp: claim.stamp, amount: claim.granted };
                entry.charges = entry.charges.counter().refunded(charge, &terms);
            }
            admitted &= !entry.charges.counter().blocks(claim, &terms);
        }
        for ((claim, id), was_refunded) in plan.claims.iter_mut().zip(ids).zip(were_refunded) {
            let (entry, budget) = (self.entries.entry(id).or_default(), policy.budget_of(claim));
            let now = Now { steady: self.now + entry.lead, wall: self.now };
            let mut counter = entry.charges.counter();
            // Whoever holds a stored slot may die, so it is always leased.
            let was_leased = std::mem::replace(&mut claim.leased, true);
            counter.charge(claim, budget, now, admitted);
            claim.leased = was_leased;
            if claim.granted > 0 || was_refunded || entry.has_stepped {
                let lasts = match budget.algorithm {
                    Algorithm::Concurrent => budget.window,
                    _ => counter.time_until(0, &Terms::of(budget, claim.limit, now.steady)),
                };
                entry.expires = Some(self.now + lasts);
            }
            entry.charges = counter.charges();
        }
    }

    /// The id, the state and the expiry of each counter that has to be written.
    pub fn changes(self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>, Micros)> {
        self.entries.into_iter().filter_map(move |(id, entry)| {
            let expires = entry.expires?;
            let mut state = vec![VERSION];
            state.extend([self.now + entry.lead, entry.lead].map(Micros::to_le_bytes).as_flattened());
            entry.charges.write(&mut state);
            Some((id, state, expires))
        })
    }
}
