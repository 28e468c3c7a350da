//! Counting outside this process: Redis, and the database for durable budgets.
//!
//! Memory is always the first gate and a store the second, so falling back is only skipping the second.

mod booking;
mod charge;
#[cfg(all(fuzzing, feature = "redis"))]
pub mod fuzzing;
mod health;
mod job;
mod lane;
mod link;
#[cfg(feature = "redis")]
mod redis;
mod refusals;
#[cfg(feature = "sql")]
mod sql;
mod store;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use quotagate_core::{Budget, Claim, Plan, Policy};
use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::booking::Booking;
use self::job::{Job, Outcome, Purpose};
use self::lane::{Lane, TOO_SLOW};
use self::link::Link;
#[cfg(feature = "redis")]
pub use self::redis::{BadRedisSettings, RedisSettings};
use self::refusals::Refusals;
use crate::limiter::StoreHealth;

/// Which stores a limiter counts in besides its memory.
#[derive(Debug)]
pub struct StoreSettings {
    /// Where nodes share their counts.
    #[cfg(feature = "redis")]
    pub redis: Option<RedisSettings>,
    /// Where durable budgets count.
    #[cfg(feature = "sql")]
    pub database: Option<quotagate_db::Database>,
    /// The longest that a request waits for them.
    pub timeout: Duration,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            #[cfg(feature = "redis")]
            redis: None,
            #[cfg(feature = "sql")]
            database: None,
            timeout: Duration::from_millis(100),
        }
    }
}

/// What all lanes of a limiter share.
struct Context {
    timeout: Duration,
    /// How long a connection is given before it is replaced.
    patience: Duration,
    /// Settlements and leases that a clean stop waits for.
    pending: TaskTracker,
    closing: CancellationToken,
    ended: CancellationToken,
}

pub(crate) struct Stores {
    shared: Option<Link>,
    durable: Option<Link>,
    #[cfg(feature = "redis")]
    redis: Option<Arc<redis::Redis>>,
    refusals: Refusals,
    context: Arc<Context>,
}

/// Some claims of a plan, on their way to a store.
struct Sent {
    positions: SmallVec<[usize; 4]>,
    lane: Arc<Lane>,
    answer: Option<oneshot::Receiver<Job>>,
}

type AllSent = SmallVec<[Sent; 2]>;

impl Stores {
    fn none(timeout: Duration) -> Self {
        let (pending, closing, ended) = Default::default();
        let patience = timeout.max(Duration::from_secs(2));
        Self {
            shared: None,
            durable: None,
            #[cfg(feature = "redis")]
            redis: None,
            refusals: Refusals::new(),
            context: Arc::new(Context { timeout, patience, pending, closing, ended }),
        }
    }

    pub(crate) async fn open(settings: StoreSettings) -> Self {
        let mut stores = Self::none(settings.timeout);
        #[cfg(feature = "redis")]
        if let Some(settings) = settings.redis {
            let store = Arc::new(redis::Redis::new(settings, stores.context.patience).await);
            stores.shared = Some(Link::open(Arc::clone(&store), &stores.context).await);
            stores.redis = Some(store);
        }
        #[cfg(feature = "sql")]
        if let Some(database) = settings.database {
            let store = Arc::new(sql::Sql::new(database, crate::Clock::default()));
            tokio::spawn(stores.context.ended.clone().run_until_cancelled_owned(Arc::clone(&store).sweep()));
            stores.durable = Some(Link::open(store, &stores.context).await);
        }
        stores
    }

    /// Whether any of a plan's claims counts in a store.
    #[inline]
    pub(crate) fn concern(&self, policy: &Policy, plan: &Plan) -> bool {
        plan.claims.iter().any(|claim| self.home(policy.budget_of(claim)).is_some())
    }

    #[inline]
    fn home(&self, budget: &Budget) -> Option<&Link> {
        if budget.durable && self.durable.is_some() { self.durable.as_ref() } else { self.shared.as_ref() }
    }

    fn links(&self) -> impl Iterator<Item = &Link> {
        self.shared.iter().chain(&self.durable)
    }

    pub(crate) fn health(&self) -> Vec<StoreHealth> {
        self.links().map(|link| link.health.report()).collect()
    }

    pub(crate) async fn clear(&self, prefix: &[u8]) {
        futures_util::future::join_all(self.links().map(|link| link.clear(prefix))).await;
    }

    /// Forgets the refusals of the subjects that start with `prefix`.
    pub(crate) fn forget(&self, prefix: &[u8]) {
        self.refusals.clear(prefix);
    }

    /// Frees the slots that are still held, and sends what waits, as far as the stores answer.
    pub(crate) async fn close(&self) {
        let Context { patience, pending, closing, .. } = &*self.context;
        closing.cancel();
        pending.close();
        if timeout(*patience, pending.wait()).await.is_err() {
            tracing::warn!(count = pending.len(), "some refunds and late charges did not reach their store");
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) async fn roll_call(&self, node: &str, lease: Duration) -> Option<Vec<String>> {
        lane::within(self.context.patience, self.redis.as_ref()?.roll_call(node, lease)).await.ok()
    }

    /// Sends the chosen claims to their stores, in as few groups as can be charged in one step.
    fn send(
        &self,
        policy: &Arc<Policy>,
        plan: &Plan,
        errand: (Purpose, bool),
        chosen: impl Fn(usize, &Claim) -> bool,
    ) -> AllSent {
        self.send_as(policy, plan, errand, chosen, |_| {})
    }

    /// The same, with a change to each claim that is sent.
    fn send_as(
        &self,
        policy: &Arc<Policy>,
        plan: &Plan,
        (purpose, refused): (Purpose, bool),
        chosen: impl Fn(usize, &Claim) -> bool,
        change: impl Fn(&mut Claim),
    ) -> AllSent {
        let mut sent = AllSent::new();
        for link in self.links() {
            let mut positions = SmallVec::<[usize; 4]>::new();
            for (at, claim) in plan.claims.iter().enumerate() {
                let is_here = self.home(policy.budget_of(claim)).is_some_and(|home| std::ptr::eq(home, link));
                if is_here && chosen(at, claim) {
                    positions.push(at);
                }
            }
            let group =
                |&position: &usize| link.splits_subjects.then(|| plan.subject(&plan.claims[position]).0);
            if link.splits_subjects {
                positions.sort_by_key(group);
            }
            for positions in positions.chunk_by(|a, b| group(a) == group(b)) {
                let (lane, mut part) = (link.lane(group(&positions[0]).unwrap_or_default()), plan.clone());
                part.claims.clear();
                part.claims.extend(positions.iter().map(|&position| plan.claims[position]));
                part.claims.iter_mut().for_each(&change);
                let answer = lane.send(policy, part, purpose, refused);
                sent.push(Sent { positions: SmallVec::from_slice(positions), lane, answer });
            }
        }
        sent
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.context.timeout
    }
}

impl Drop for Stores {
    fn drop(&mut self) {
        self.context.ended.cancel();
    }
}

impl Sent {
    /// The claims as the store left them, or else what is known of the job's fate.
    async fn answer(&mut self, deadline: Instant) -> Result<Vec<Claim>, Outcome> {
        match timeout_at(deadline, self.answer.take().ok_or(Outcome::NotRun)?).await {
            Ok(Ok(mut job)) if job.outcome == Outcome::Done => Ok(std::mem::take(&mut job.plan.claims)),
            Ok(Ok(job)) => Err(job.outcome),
            Ok(Err(_)) => Err(Outcome::Unknown),
            Err(_) => {
                self.lane.fail(&TOO_SLOW.into());
                Err(Outcome::Unknown)
            }
        }
    }
}
