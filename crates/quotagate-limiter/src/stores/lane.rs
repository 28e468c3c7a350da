//! A queue of jobs, and the task that carries them to a store and finds the way back after an outage.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use quotagate_core::{Plan, Policy};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, interval_at, sleep, timeout};

use super::Context;
use super::health::Health;
use super::job::{Job, Outcome, Purpose};
use super::store::{Fault, Store};
use crate::warn_rarely;

/// Jobs that may wait for one lane, as refunds do through an outage.
const QUEUE: usize = 20_000;
/// Jobs that are worth a call of their own.
const CROWD: usize = 32;
const PROBE_WHEN_IDLE: Duration = Duration::from_secs(1);
const PROBE_WHEN_DOWN: Duration = Duration::from_millis(250);
pub(super) const TOO_SLOW: &str = "it did not answer in time";

pub(super) struct Lane {
    queue: mpsc::Sender<Box<Job>>,
    part: usize,
    is_up: AtomicBool,
    failed: Notify,
    health: Arc<Health>,
    context: Arc<Context>,
}

impl Lane {
    /// Starts a lane on the current runtime. The receiver ends when the store has been tried once.
    pub(super) fn start<S: Store>(
        store: Arc<S>,
        part: usize,
        health: Arc<Health>,
        context: Arc<Context>,
    ) -> (Arc<Self>, oneshot::Receiver<()>) {
        let ((queue, jobs), (trying, tried)) = (mpsc::channel(QUEUE), oneshot::channel());
        let ended = context.ended.clone();
        let lane = Arc::new(Self { queue, part, is_up: true.into(), failed: Notify::new(), health, context });
        if !lane.health.is_part_up(part) {
            lane.fail(&"another connection has failed".into());
        }
        let carrier =
            Carrier { store, lane: Arc::clone(&lane), jobs, again: VecDeque::new(), trying: Some(trying) };
        tokio::spawn(ended.run_until_cancelled_owned(carrier.run()));
        (lane, tried)
    }

    pub(super) fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    /// Whether its runtime has stopped.
    pub(super) fn has_ended(&self) -> bool {
        self.queue.is_closed()
    }

    /// From now on no request waits for this lane, until a probe succeeds.
    pub(super) fn fail(&self, cause: &Fault) {
        if self.is_up.swap(false, Relaxed) {
            self.health.lane_failed(self.part, cause);
            self.failed.notify_one();
        }
    }

    /// Queues a job, and returns where its answer will come, unless it is not worth waiting for.
    pub(super) fn send(
        self: &Arc<Self>,
        policy: &Arc<Policy>,
        plan: Plan,
        purpose: Purpose,
        refused: bool,
    ) -> Option<oneshot::Receiver<Job>> {
        let (is_up, settles) = (self.is_up(), purpose == Purpose::Settle);
        if !is_up && !settles {
            return None;
        }
        let lifetime = match purpose {
            Purpose::Ask => self.context.patience,
            Purpose::Settle => {
                let windows = plan.claims.iter().map(|claim| policy.budget_of(claim).window.unsigned_abs());
                Duration::from_micros(windows.max().unwrap_or(0))
            }
        };
        let (reply, answer) = oneshot::channel();
        let job = Job {
            policy: Arc::clone(policy),
            plan,
            refused,
            purpose,
            outcome: Outcome::NotRun,
            expires: Instant::now() + lifetime,
            lane: Arc::clone(self),
            reply: Some(reply),
            _pending: settles.then(|| self.context.pending.token()),
        };
        if let Err(mpsc::error::TrySendError::Full(_)) = self.queue.try_send(Box::new(job)) {
            warn_rarely!(store = %self.health.backend.name(), "too much waits for the store: further refunds and late charges stay in memory");
        }
        is_up.then_some(answer)
    }
}

struct Carrier<S> {
    store: Arc<S>,
    lane: Arc<Lane>,
    jobs: mpsc::Receiver<Box<Job>>,
    /// Settlements that the store turned away.
    again: VecDeque<Job>,
    trying: Option<oneshot::Sender<()>>,
}

impl<S: Store> Carrier<S> {
    async fn run(mut self) {
        loop {
            if let Err(fault) = self.use_a_connection().await {
                self.lane.fail(&fault);
                self.lane.health.lane_still_down(fault);
                self.trying = None;
                sleep(PROBE_WHEN_DOWN).await;
            }
        }
    }

    /// Returns when the connection has failed, or leads to the wrong server.
    async fn use_a_connection(&mut self) -> Result<(), Fault> {
        let (store, context) = (Arc::clone(&self.store), Arc::clone(&self.lane.context));
        let connection = within(context.patience, store.connect(self.lane.part)).await?;
        if S::IS_WATCHED {
            within(context.patience, store.probe(&connection)).await?;
        }
        self.trying = None;
        while store.is_current(&connection) {
            if self.lane.is_up() {
                self.serve(&connection).await?;
                continue;
            }
            // A store that is slower than the deadline would only make requests wait again.
            let started = Instant::now();
            within(context.patience, store.probe(&connection)).await?;
            if started.elapsed() > context.timeout {
                sleep(PROBE_WHEN_DOWN).await;
                continue;
            }
            // What the outage left behind goes first, until one call has room for all that waits.
            loop {
                let batch = self.batch(None);
                let is_last = batch.len() < S::JOBS_PER_CALL;
                let called = call(&*store, &self.lane, &connection, batch).await;
                self.finish(called)?;
                if is_last {
                    break;
                }
            }
            self.lane.is_up.store(true, Relaxed);
            self.lane.health.lane_recovered(self.lane.part);
        }
        Ok(())
    }

    /// Carries jobs until the lane is down or the connection is no longer the right one.
    async fn serve(&mut self, connection: &S::Connection) -> Result<(), Fault> {
        let (store, lane) = (Arc::clone(&self.store), Arc::clone(&self.lane));
        let mut calls = FuturesUnordered::new();
        let mut ticks = interval_at(Instant::now() + PROBE_WHEN_IDLE, PROBE_WHEN_IDLE);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut is_idle, mut result) = (true, Ok(()));
        let mut outage = pin!(lane.health.outage_began.notified());
        while result.is_ok() && lane.is_up() && store.is_current(connection) {
            tokio::select! {
                biased;
                Some(called) = calls.next() => result = self.finish(called),
                Some(job) = self.jobs.recv(), if calls.len() < S::CALLS_AT_ONCE => {
                    is_idle = false;
                    self.gather().await;
                    calls.push(call(&*store, &lane, connection, self.batch(Some(*job))));
                }
                () = lane.failed.notified() => {}
                () = &mut outage, if S::IS_WATCHED && calls.is_empty() => {
                    outage.set(lane.health.outage_began.notified());
                    result = within(lane.context.patience, store.probe(connection)).await;
                }
                _ = ticks.tick(), if S::IS_WATCHED && calls.is_empty() => {
                    if std::mem::replace(&mut is_idle, true) {
                        result = within(lane.context.patience, store.probe(connection)).await;
                    }
                }
            }
        }
        if let Err(fault) = &result {
            lane.fail(fault);
        }
        while let Some(called) = calls.next().await {
            result = result.and(self.finish(called));
        }
        result
    }

    /// Much of a call's cost is the same for any number of jobs. While jobs come in crowds, this lets the
    /// requests that have already reached the worker join the call. It never waits for one.
    async fn gather(&mut self) {
        let mut seen = 0;
        while (seen + 1..CROWD).contains(&self.jobs.len()) {
            seen = self.jobs.len();
            tokio::task::yield_now().await;
        }
    }

    /// The jobs that are waiting already.
    fn batch(&mut self, first: Option<Job>) -> Vec<Job> {
        let now = Instant::now();
        let mut batch = Vec::with_capacity(S::JOBS_PER_CALL.min(self.jobs.len() + 1));
        let waiting =
            std::iter::from_fn(|| self.again.pop_front().or_else(|| Some(*self.jobs.try_recv().ok()?)));
        batch.extend(first.into_iter().chain(waiting).filter(|job| job.expires > now).take(S::JOBS_PER_CALL));
        batch
    }

    fn finish(&mut self, (jobs, result): Called) -> Result<(), Fault> {
        for mut job in jobs {
            if (job.purpose, job.outcome) == (Purpose::Settle, Outcome::NotRun) {
                job.reply = None;
                self.again.push_back(job);
            } else {
                job.answer();
            }
        }
        result
    }
}

impl<S> Drop for Carrier<S> {
    fn drop(&mut self) {
        if !self.lane.is_up.swap(false, Relaxed) {
            self.lane.health.lane_ended_down(self.lane.part);
        }
    }
}

type Called = (Vec<Job>, Result<(), Fault>);

async fn call<S: Store>(store: &S, lane: &Lane, connection: &S::Connection, mut jobs: Vec<Job>) -> Called {
    if jobs.is_empty() {
        return (jobs, Ok(()));
    }
    lane.health.calls.fetch_add(1, Relaxed);
    jobs.iter_mut().for_each(|job| job.outcome = Outcome::Unknown);
    let result = within(lane.context.patience, store.run(connection, &mut jobs)).await;
    (jobs, result)
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    timeout(limit, work).await.map_err(|_| TOO_SLOW)?
}
