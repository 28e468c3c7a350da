//! Counters that rest in a database between charges.

use std::collections::BTreeMap;

use super::Algorithm;
use super::counter::{Charge, Counter};
use super::store::{apply, terms};
use crate::plan::{Claim, Plan};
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
    counter: Counter,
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
            let counter = Counter::read(&mut rest, 0).filter(|_| rest.is_empty())?;
            let is_sound = (0..Counter::LATEST).contains(&seen) && (0..Counter::LATEST).contains(&lead);
            is_sound.then(|| Entry {
                counter,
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
        for (claim, id) in plan.claims.iter_mut().zip(&ids) {
            let entry = self.entries.entry(id.clone()).or_default();
            let terms = terms(policy.budget_of(claim), claim.limit, self.now + entry.lead);
            were_refunded.push(claim.granted > 0);
            if claim.granted > 0 {
                entry.counter.refund(Charge { stamp: claim.stamp, amount: claim.granted }, &terms);
            }
            (claim.capacity, claim.used) = (terms.capacity(), entry.counter.used(&terms));
        }
        let admitted = !refused && !plan.claims.iter().any(Claim::blocks);
        for ((claim, id), was_refunded) in plan.claims.iter_mut().zip(ids).zip(were_refunded) {
            let (entry, budget) = (self.entries.entry(id).or_default(), policy.budget_of(claim));
            let now = Now { steady: self.now + entry.lead, wall: self.now };
            // Whoever holds a stored slot may die, so it is always leased.
            let was_leased = std::mem::replace(&mut claim.leased, true);
            apply(claim, &mut entry.counter, budget, now, admitted);
            claim.leased = was_leased;
            if claim.granted > 0 || was_refunded || entry.has_stepped {
                let lasts = match budget.algorithm {
                    Algorithm::Concurrent => budget.window,
                    _ => entry.counter.time_until(0, &terms(budget, claim.limit, now.steady)),
                };
                entry.expires = Some(self.now + lasts);
            }
        }
    }

    /// The id, the state and the expiry of each counter that has to be written.
    pub fn changes(self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>, Micros)> {
        self.entries.into_iter().filter_map(move |(id, entry)| {
            let expires = entry.expires?;
            let mut state = vec![VERSION];
            state.extend([self.now + entry.lead, entry.lead].map(Micros::to_le_bytes).as_flattened());
            entry.counter.write(&mut state);
            Some((id, state, expires))
        })
    }
}
