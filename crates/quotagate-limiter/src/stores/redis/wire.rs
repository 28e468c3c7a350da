//! What `charge.lua` is told, and what it answers. All numbers are little-endian; positions start at 1.
//!
//! ```text
//! call:    deadline f64 | terms u32 | requests u32 | each terms | each key's counters | each request
//! terms:   field (u32 length, text) | algorithm u8 | mode u8 | window, limit, capacity, cost,
//!          the period's end, the next one's, the amount to undo, its stamp: f64
//! key:     counters u32 | each one's terms u32
//! request: perishable u8 | refused u8 | claims u32 | each one's counter u32 and terms u32
//! reply:   clock f64 | late u8 | each claim's fits u8 and granted, used, reset, stamp: f64
//! ```
//!
//! Terms and counters that several requests share are sent, read and written once.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use quotagate_core::{Algorithm, Budget, Claim, Micros, Mode};
use smallvec::SmallVec;

use crate::stores::job::{Job, Outcome, Purpose};

/// Leaves nothing that a cluster or a key pattern gives a meaning to.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'@');
const CLAIM_REPLY: usize = 33;

pub(super) fn key(prefix: &str, subject: &[u8]) -> String {
    let mut key = String::with_capacity(prefix.len() + 6 + 3 * subject.len());
    key.extend([prefix, "count/"]);
    key.extend(percent_encode(subject, ESCAPED));
    key
}

/// The keys and the argument for `jobs`. `clock` is the server's, as far as it is known.
pub(super) fn encode(prefix: &str, jobs: &[Job], clock: Micros, deadline: Micros) -> (Vec<String>, Vec<u8>) {
    let mut call = Call { clock, ..Call::default() };
    let mut claims = Vec::with_capacity(jobs.len() * 4);
    for job in jobs {
        for claim in &job.plan.claims {
            claims.push(call.place(job.policy.budget_of(claim), job.plan.subject(claim).0, claim));
        }
    }
    let mut out = Vec::with_capacity(16 + call.encoded_terms.len() + 20 * claims.len());
    out.extend((deadline as f64).to_le_bytes());
    put(&mut out, call.terms.len());
    put(&mut out, jobs.len());
    out.extend(&call.encoded_terms);
    let (mut firsts, mut next) = (Vec::with_capacity(call.rows.len()), 1);
    for (_, counters) in &call.rows {
        put(&mut out, counters.len());
        counters.iter().for_each(|&(_, terms)| put(&mut out, terms + 1));
        firsts.push(next);
        next += counters.len();
    }
    let mut claims = claims.into_iter();
    for job in jobs {
        out.extend([u8::from(job.purpose == Purpose::Ask), u8::from(job.refused)]);
        put(&mut out, job.plan.claims.len());
        for [row, counter, terms] in claims.by_ref().take(job.plan.claims.len()) {
            put(&mut out, firsts[row] + counter);
            put(&mut out, terms + 1);
        }
    }
    (call.rows.iter().map(|(subject, _)| key(prefix, subject)).collect(), out)
}

/// Fills in the jobs, and returns the server's clock.
pub(super) fn decode(reply: &[u8], jobs: &mut [Job]) -> Option<Micros> {
    let (clock, rest) = reply.split_first_chunk()?;
    let (late, rest) = rest.split_first()?;
    let mut results = rest.as_chunks::<CLAIM_REPLY>().0.iter();
    for job in jobs {
        if *late == 1 && job.purpose == Purpose::Ask {
            job.outcome = Outcome::NotRun;
            continue;
        }
        for claim in &mut job.plan.claims {
            let [fits, numbers @ ..] = results.next()?;
            let number = |position: usize| f64::from_le_bytes(numbers.as_chunks().0[position]);
            (claim.fits, claim.granted, claim.used) = (*fits == 1, number(0) as u64, number(1) as u64);
            (claim.reset, claim.stamp) = (number(2) as Micros, number(3) as Micros);
        }
        job.outcome = Outcome::Done;
    }
    Some(f64::from_le_bytes(*clock) as Micros)
}

/// A subject, and the field and terms of each of its counters.
type Row<'a> = (&'a [u8], SmallVec<[(usize, usize); 4]>);

#[derive(Default)]
struct Call<'a> {
    clock: Micros,
    /// A reload can put two budgets with the same counters in one call.
    fields: Vec<String>,
    terms: Vec<Terms<'a>>,
    encoded_terms: Vec<u8>,
    rows: Vec<Row<'a>>,
    row_of: HashMap<&'a [u8], usize>,
}

struct Terms<'a> {
    budget: &'a Budget,
    asked: (Mode, u64, u64, u64, Micros),
    field: usize,
}

impl<'a> Call<'a> {
    /// The positions of a claim's row, of its counter in that row, and of its terms.
    fn place(&mut self, budget: &'a Budget, subject: &'a [u8], claim: &Claim) -> [usize; 3] {
        let terms = self.terms(budget, claim);
        let field = self.terms[terms].field;
        let row = match self.rows.last() {
            Some((last, _)) if *last == subject => self.rows.len() - 1,
            _ => *self.row_of.entry(subject).or_insert_with(|| {
                self.rows.push((subject, SmallVec::new()));
                self.rows.len() - 1
            }),
        };
        let counters = &mut self.rows[row].1;
        let counter = counters.iter().position(|&(known, _)| known == field).unwrap_or_else(|| {
            counters.push((field, terms));
            counters.len() - 1
        });
        [row, counter, terms]
    }

    fn terms(&mut self, budget: &'a Budget, claim: &Claim) -> usize {
        let stamp = if claim.granted > 0 { claim.stamp } else { 0 };
        let asked = (claim.mode, claim.limit, claim.cost, claim.granted, stamp);
        let same = |terms: &Terms| std::ptr::eq(terms.budget, budget) && terms.asked == asked;
        if let Some(position) = self.terms.iter().position(same) {
            return position;
        }
        let identity = budget.identity();
        let (algorithm, ends) = match &budget.algorithm {
            Algorithm::Rolling => (0, [0; 2]),
            Algorithm::Fixed => (1, [0; 2]),
            // The period may end before the call arrives.
            Algorithm::Calendar(calendar) => {
                let end = |time| time + calendar.time_left(budget.window, time);
                (2, [end(self.clock), end(end(self.clock))])
            }
            Algorithm::Bucket { .. } => (3, [0; 2]),
            Algorithm::Concurrent => (4, [0; 2]),
        };
        let mode = match claim.mode {
            Mode::Enforce => 0,
            Mode::Attempt => 1,
            Mode::Observe => 2,
            Mode::Overdraw => 3,
            Mode::Peek => 4,
            Mode::Partial => 5,
        };
        let out = &mut self.encoded_terms;
        put(out, identity.len());
        out.extend(identity.bytes().chain([algorithm, mode]));
        let amounts =
            [claim.limit, budget.algorithm.capacity(claim.limit), claim.cost].map(|units| units as f64);
        let rest = [ends[0] as f64, ends[1] as f64, claim.granted as f64, stamp as f64];
        out.extend(
            [budget.window as f64]
                .iter()
                .chain(&amounts)
                .chain(&rest)
                .flat_map(|number| number.to_le_bytes()),
        );

        let field = self.fields.iter().position(|known| *known == identity).unwrap_or_else(|| {
            self.fields.push(identity);
            self.fields.len() - 1
        });
        self.terms.push(Terms { budget, asked, field });
        self.terms.len() - 1
    }
}

fn put(out: &mut Vec<u8>, number: usize) {
    out.extend((number as u32).to_le_bytes());
}
