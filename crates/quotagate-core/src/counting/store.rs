//! All counters of a process, and the one atomic operation on them.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use super::Algorithm;
use super::counter::{Charge, Counter};
use super::shard::{Row, Shard};
use super::terms::Terms;
use crate::plan::{Claim, Plan};
use crate::policy::{Budget, Policy};
use crate::subject::Subject;
use crate::time::{Micros, Now};

pub(super) const SHARDS: usize = 256;
/// Sweeping a smaller shard would cost more than it frees.
pub(super) const SMALLEST_SWEEP: usize = 1024;

/// Exact counters under a memory cap, safe to share between threads.
pub struct Counters {
    hasher: SipHasher13,
    shards: Box<[Mutex<Shard>]>,
    pub(super) shard_cap: usize,
    pub(super) budgets: RwLock<Known>,
    pub(super) next_shard: AtomicUsize,
    pub(super) evicted: AtomicU64,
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
pub(super) struct Known {
    by_id: HashMap<u32, Budget>,
    next_id: u32,
}

impl Known {
    pub(super) fn terms(&self, id: u32, now: Micros) -> Option<Terms<'_>> {
        let budget = self.by_id.get(&(id & !1))?;
        Some(if id & 1 == 1 {
            marker_terms(budget, now)
        } else {
            // The slowest refill with the whole burst, so that no caller's bucket looks emptier than it is.
            Terms { limit: budget.lowest_limit(), ..Terms::of(budget, budget.limit, now) }
        })
    }
}

fn marker_terms(budget: &Budget, now: Micros) -> Terms<'static> {
    Terms { algorithm: &Algorithm::Fixed, window: budget.window, limit: 1, capacity: 1, now }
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
            let mut admitted = !refused;
            for claim in &*claims {
                let budget = policy.budget_of(claim);
                let (shard, row) = rows.of(claim);
                admitted &=
                    !shard.counter(row, budget.id).blocks(claim, &Terms::of(budget, claim.limit, now.steady));
            }
            for claim in claims {
                let budget = policy.budget_of(claim);
                let (shard, row) = rows.of(claim);
                shard.update(
                    row,
                    budget.id,
                    #[inline(always)]
                    |counter| counter.charge(claim, budget, now, admitted),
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
                    let (shard, row) = rows.of(claim);
                    shard.update(row, budget.id, |counter| counter.start_by(claim.stamp));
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
                let (shard, row) = rows.of(claim);
                let left = shard
                    .counter(row, budget.id)
                    .refunded(charge, &Terms::of(budget, claim.limit, now.steady));
                shard.put(row, budget.id, &left.counter());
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
    pub(super) fn put(&self, subject: &[u8], id: u32, counter: &Counter, now: Now) {
        let mut row = Row::of(subject, &self.hasher);
        let mut shard = self.shards[shard_of(&row)].lock();
        shard.find(&mut row);
        shard.put(&mut row, id, counter);
        self.sweep_if_due(&mut shard, now);
    }

    /// Runs `work` with the rows of all of a plan's subjects locked.
    #[inline(always)]
    fn with_rows(&self, plan: &mut Plan, now: Now, work: impl FnOnce(&mut [Claim], Locked)) {
        let (claims, mut subjects) = plan.split();
        let Some(first) = subjects.next() else { return };
        let second = subjects.next();
        let (mut one_row, mut one_shard, mut rows, mut shards);
        let locked = if second.is_none() {
            one_row = [(Row::of(first, &self.hasher), 0)];
            one_shard = [self.shards[shard_of(&one_row[0].0)].lock()];
            one_shard[0].find(&mut one_row[0].0);
            Locked { rows: &mut one_row, shards: &mut one_shard }
        } else {
            (rows, shards) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
            for subject in [first].into_iter().chain(second).chain(subjects) {
                rows.push((Row::of(subject, &self.hasher), 0));
            }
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

impl<'b> Locked<'_, 'b> {
    #[inline(always)]
    fn of(&mut self, claim: &Claim) -> (&mut Shard, &mut Row<'b>) {
        let (row, guard) = &mut self.rows[claim.subject as usize];
        (&mut self.shards[*guard], row)
    }
}
