//! All counters of a process, and the one atomic operation on them.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use super::Algorithm;
use super::counter::{Charge, Counter, Terms};
use super::shard::{Row, Shard};
use crate::plan::{Claim, Plan};
use crate::policy::{Budget, Policy};
use crate::subject::Subject;
use crate::time::{Micros, Now};

const SHARDS: usize = 256;
/// Sweeping a smaller shard would cost more than it frees.
const SMALLEST_SWEEP: usize = 1024;

/// Exact counters under a memory cap, safe to share between threads.
pub struct Counters {
    hasher: SipHasher13,
    shards: Box<[Mutex<Shard>]>,
    shard_cap: usize,
    budgets: RwLock<Known>,
    next_shard: AtomicUsize,
    evicted: AtomicU64,
}

/// How full the counters are.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountersUsage {
    /// Callers, items and other subjects that have a counter.
    pub subjects: usize,
    /// The memory that counts towards the cap.
    pub bytes: usize,
    /// Live counters dropped at the cap so far.
    pub evicted: u64,
}

/// The budgets in force, by id. Ids are even; the odd one after each marks its logged refusals.
#[derive(Default)]
struct Known {
    by_id: HashMap<u32, Budget>,
    next_id: u32,
}

impl Known {
    fn terms(&self, id: u32, now: Micros) -> Option<Terms<'_>> {
        let budget = self.by_id.get(&(id & !1))?;
        Some(if id & 1 == 1 { marker_terms(budget, now) } else { terms(budget, budget.lowest_limit(), now) })
    }
}

pub(super) fn terms(budget: &Budget, limit: u64, now: Micros) -> Terms<'_> {
    Terms { algorithm: &budget.algorithm, window: budget.window, limit, now }
}

/// Charges a claim whose `used` has been read, now that the verdict is known.
#[inline(always)]
pub(super) fn apply(claim: &mut Claim, counter: &mut Counter, budget: &Budget, now: Now, admitted: bool) {
    let terms = terms(budget, claim.limit, now.steady);
    claim.granted = claim.grant(admitted);
    claim.fits = claim.has_room();
    if claim.granted > 0 {
        let stamp = budget.algorithm.stamp(budget.window, now, claim.leased);
        claim.stamp = counter.add(claim.granted, stamp, &terms);
        claim.used = claim.used.saturating_add(claim.granted);
    }
    claim.reset = counter.time_until(claim.reset_target(admitted), &terms);
}

fn marker_terms(budget: &Budget, now: Micros) -> Terms<'static> {
    Terms { algorithm: &Algorithm::Fixed, window: budget.window, limit: 1, now }
}

impl Counters {
    /// Empty counters that take about `memory_cap` bytes at most.
    pub fn new(memory_cap: usize) -> Self {
        let random = RandomState::new();
        let hasher = SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1));
        let shard_cap = (memory_cap / SHARDS).clamp(SMALLEST_SWEEP, Shard::LARGEST);
        Self {
            shards: (0..SHARDS).map(|_| Mutex::new(Shard::new(hasher, shard_cap))).collect(),
            hasher,
            shard_cap,
            budgets: RwLock::default(),
            next_shard: AtomicUsize::new(0),
            evicted: AtomicU64::new(0),
        }
    }

    /// Puts a policy in force, and returns the names of the budgets that start afresh. A budget keeps
    /// its counts if its name, `per` and algorithm are those of one in the previous policy.
    pub fn adopt(&self, policy: &mut Policy) -> Vec<String> {
        let mut known = self.budgets.write();
        let previous: HashMap<String, Budget> =
            known.by_id.drain().map(|(_, budget)| (budget.identity(), budget)).collect();
        let mut afresh = Vec::new();
        for budget in &mut policy.budgets {
            if let Some(previous) = previous.get(&budget.identity()) {
                budget.succeed(previous);
            } else {
                budget.id = known.next_id;
                known.next_id = known.next_id.wrapping_add(2);
                afresh.push(budget.name.clone());
            }
            known.by_id.insert(budget.id, budget.clone());
        }
        afresh
    }

    /// Checks every claim of a plan and charges them together, in one step that no other thread can
    /// see half of. The results are left in the claims.
    #[inline]
    pub fn charge(&self, policy: &Policy, plan: &mut Plan, now: Now) {
        self.charge_part(policy, plan, now, false);
    }

    /// Like [`Self::charge`], for a request that a counter elsewhere may have `refused`.
    pub fn charge_part(&self, policy: &Policy, plan: &mut Plan, now: Now, refused: bool) {
        self.with_rows(plan, now, |claims, mut rows| {
            for claim in &mut *claims {
                let budget = policy.budget_of(claim);
                let terms = terms(budget, claim.limit, now.steady);
                claim.capacity = terms.capacity();
                claim.used = rows.update(claim.subject, budget.id, |counter| counter.used(&terms));
            }
            let admitted = !refused && !claims.iter().any(Claim::blocks);
            for claim in claims {
                let budget = policy.budget_of(claim);
                rows.update(
                    claim.subject,
                    budget.id,
                    #[inline(always)]
                    |counter| apply(claim, counter, budget, now, admitted),
                );
            }
        });
    }

    /// Lets the fixed and calendar windows of a charged plan end no later than its claims' `reset`.
    pub fn end_windows_at_reset(&self, policy: &Policy, plan: &mut Plan, now: Now) {
        self.with_rows(plan, now, |claims, mut rows| {
            for claim in claims.iter_mut().filter(|claim| claim.reset > 0) {
                let budget = policy.budget_of(claim);
                if matches!(budget.algorithm, Algorithm::Fixed | Algorithm::Calendar(_)) {
                    claim.stamp = now.steady + claim.reset - budget.window;
                    rows.update(claim.subject, budget.id, |counter| counter.start_by(claim.stamp));
                }
            }
        });
    }

    /// Gives back what the chosen claims of a charged plan were granted.
    pub fn refund(&self, policy: &Policy, plan: &mut Plan, now: Now, chosen: impl Fn(&Claim) -> bool) {
        self.with_rows(plan, now, |claims, mut rows| {
            for claim in claims.iter_mut().filter(|claim| claim.granted > 0 && chosen(claim)) {
                let budget = policy.budget_of(claim);
                let charge = Charge { stamp: claim.stamp, amount: std::mem::take(&mut claim.granted) };
                let terms = terms(budget, claim.limit, now.steady);
                rows.update(claim.subject, budget.id, |counter| counter.refund(charge, &terms));
            }
        });
    }

    /// Whether this is the first time in a window that someone asks about this claim's counter.
    pub fn first_refusal(&self, policy: &Policy, plan: &Plan, claim: &Claim, now: Now) -> bool {
        let (budget, Subject(subject)) = (policy.budget_of(claim), plan.subject(claim));
        let terms = marker_terms(budget, now.steady);
        let mut row = Row::of(subject, &self.hasher);
        let mut shard = self.shards[shard_of(&row)].lock();
        shard.find(&mut row);
        let first = shard.update(&mut row, budget.id | 1, |marker| {
            let first = marker.used(&terms) == 0;
            if first {
                marker.add(1, now.steady, &terms);
            }
            first
        });
        self.sweep_if_due(&mut shard, now);
        first
    }

    /// Frees the expired counters in the next 1/32 of the table. A table that grows sweeps itself;
    /// calling this every second also shrinks one that has gone quiet.
    pub fn sweep_some(&self, now: Now) {
        for _ in 0..SHARDS / 32 {
            self.sweep(&mut self.shards[self.next_shard.fetch_add(1, Relaxed) % SHARDS].lock(), now);
        }
    }

    /// Clears the counters of every subject that `chosen` accepts, but for slots of requests in flight.
    pub fn clear(&self, chosen: impl Fn(Subject) -> bool) {
        let budgets = self.budgets().into_iter();
        let slots: Vec<u32> = budgets
            .filter(|budget| budget.algorithm == Algorithm::Concurrent)
            .map(|budget| budget.id)
            .collect();
        for shard in &self.shards {
            let mut shard = shard.lock();
            let positions = shard.positions();
            if positions.iter().any(|&position| chosen(Subject(shard.subject(position)))) {
                shard.rebuild(&positions, |subject, id, _| slots.contains(&id) || !chosen(Subject(subject)));
            }
        }
    }

    /// The ids of the keys that have counters under a user's prefix. This reads every subject.
    pub fn keys_under(&self, prefix: &[u8]) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        for shard in self.shards.iter().map(Mutex::lock) {
            let own = shard.all_subjects().filter(|subject| subject.starts_with(prefix));
            keys.extend(own.filter_map(|subject| Subject(subject).key().map(str::to_owned)));
        }
        keys
    }

    /// How full the table is.
    pub fn usage(&self) -> CountersUsage {
        let mut usage = CountersUsage { evicted: self.evicted.load(Relaxed), ..CountersUsage::default() };
        for shard in self.shards.iter().map(Mutex::lock) {
            usage.subjects += shard.subjects();
            usage.bytes += shard.bytes();
        }
        usage
    }

    pub(super) fn budgets(&self) -> Vec<Budget> {
        self.budgets.read().by_id.values().cloned().collect()
    }

    pub(super) fn shards(&self) -> &[Mutex<Shard>] {
        &self.shards
    }

    /// Replaces one counter.
    pub(super) fn put(&self, subject: &[u8], id: u32, counter: Counter, now: Now) {
        let mut row = Row::of(subject, &self.hasher);
        let mut shard = self.shards[shard_of(&row)].lock();
        shard.find(&mut row);
        shard.update(&mut row, id, |old| *old = counter);
        self.sweep_if_due(&mut shard, now);
    }

    /// Runs `work` with the rows of all of a plan's subjects locked.
    #[inline(always)]
    fn with_rows(&self, plan: &mut Plan, now: Now, work: impl FnOnce(&mut [Claim], Locked)) {
        let (claims, mut subjects) = plan.split();
        let (mut one_row, mut one_shard, mut rows, mut shards);
        let locked = if subjects.len() == 1 {
            one_row = [(Row::of(subjects.next().unwrap_or_default(), &self.hasher), 0)];
            one_shard = [self.shards[shard_of(&one_row[0].0)].lock()];
            one_shard[0].find(&mut one_row[0].0);
            Locked { rows: &mut one_row, shards: &mut one_shard }
        } else {
            (rows, shards) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
            subjects.for_each(|subject| rows.push((Row::of(subject, &self.hasher), 0)));
            // Locks are taken in ascending order, so that two plans cannot deadlock.
            let mut lowest = 0;
            while let Some(next) =
                rows.iter().map(|(row, _)| shard_of(row)).filter(|&shard| shard >= lowest).min()
            {
                let shard = self.shards[next].lock();
                for (row, guard) in rows.iter_mut().filter(|(row, _)| shard_of(row) == next) {
                    shard.find(row);
                    *guard = shards.len();
                }
                shards.push(shard);
                lowest = next + 1;
            }
            Locked { rows: &mut rows, shards: &mut shards }
        };
        work(claims, Locked { rows: locked.rows, shards: locked.shards });
        for shard in locked.shards {
            self.sweep_if_due(shard, now);
        }
    }

    #[inline]
    fn sweep_if_due(&self, shard: &mut Shard, now: Now) {
        if shard.bytes() > shard.sweep_at {
            self.sweep(shard, now);
        }
    }

    #[cold]
    fn sweep(&self, shard: &mut Shard, now: Now) {
        let known = self.budgets.read();
        let used = |id, counter: &mut Counter| match known.terms(id, now.steady) {
            Some(terms) => counter.used(&terms) as f32 / terms.capacity() as f32,
            None => 0.0,
        };
        shard.rebuild(&shard.positions(), |_, id, counter| used(id, counter) > 0.0);

        // Freeing a quarter at a time keeps the cost of each new subject constant.
        let mut excess = shard.bytes().saturating_sub(self.shard_cap / 4 * 3);
        if excess > 0 {
            let mut positions = shard.positions();
            positions.sort_by_cached_key(|&position| {
                let shares = shard.counters(position).map(|(id, mut counter)| used(id, &mut counter));
                let share = shares.fold(0.0, f32::max);
                (share >= 1.0, !Subject(shard.subject(position)).is_anonymous(), share.to_bits())
            });
            positions.retain(|&position| {
                let keep = excess == 0;
                if !keep {
                    excess = excess.saturating_sub(shard.row_bytes(position));
                    let counters = shard.counters(position).filter(|(id, _)| id & 1 == 0).count();
                    self.evicted.fetch_add(counters as u64, Relaxed);
                }
                keep
            });
            positions.sort_unstable();
            shard.rebuild(&positions, |_, _, _| true);
        }
        shard.sweep_at = (shard.bytes() * 3 / 2).clamp(SMALLEST_SWEEP, self.shard_cap);
    }
}

/// Uses bits that the shard's own index does not.
fn shard_of(row: &Row) -> usize {
    (row.hash >> 40) as usize % SHARDS
}

/// A plan's rows, each with the position of its shard's guard.
struct Locked<'a, 'b> {
    rows: &'a mut [(Row<'b>, usize)],
    shards: &'a mut [MutexGuard<'b, Shard>],
}

impl Locked<'_, '_> {
    #[inline(always)]
    fn update<R>(&mut self, subject: u32, id: u32, change: impl FnOnce(&mut Counter) -> R) -> R {
        let (row, guard) = &mut self.rows[subject as usize];
        self.shards[*guard].update(row, id, change)
    }
}
