//! A store, and the lanes that lead to it: one to each of its parts.

use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Context;
use super::after_reset::AfterReset;
use super::backlog::Backlog;
use super::health::Health;
use super::lane::Lane;
use super::pause::Pause;
use super::resets::Reset;
use super::store::{CheckIn, CheckedIn, Fault, Nodes, Store};
use super::timeouts::within;

/// By part.
type Lanes = Mutex<Vec<Option<Arc<Lane>>>>;

pub(super) struct Link {
    pub(super) state: Arc<LinkState>,
    pub(super) splits_subjects: bool,
    store: Arc<dyn AnyStore>,
    /// On the runtime that opened the link.
    first_lanes: Vec<Arc<Lane>>,
    /// With lanes on its own thread, a request wakes no other.
    own_lanes: Option<ThreadLocal<Lanes>>,
    context: Arc<Context>,
}

/// What a link's lanes share.
pub(super) struct LinkState {
    pub(super) health: Health,
    pub(super) backlog: Backlog,
    pub(super) pause: Pause,
    pub(super) nodes: ArcSwap<Nodes>,
    pub(super) after_reset: Mutex<AfterReset>,
}

/// What a link needs of a store, whatever its type.
trait AnyStore: Send + Sync {
    fn parts(&self) -> usize;
    fn part_of(&self, subject: &[u8]) -> usize;
    fn start_lane(self: Arc<Self>, part: usize, link: &Link) -> (Arc<Lane>, oneshot::Receiver<()>);
    fn clear<'a>(&'a self, part: usize, prefix: &'a [u8]) -> BoxFuture<'a, Result<u64, Fault>>;
    fn log_reset<'a>(&'a self, reset: &'a Reset) -> BoxFuture<'a, Result<(), Fault>>;
    fn check_in(&self, request: CheckIn) -> BoxFuture<'_, Result<CheckedIn, Fault>>;
}

impl<S: Store> AnyStore for S {
    fn parts(&self) -> usize {
        Store::parts(self)
    }

    fn part_of(&self, subject: &[u8]) -> usize {
        Store::part_of(self, subject)
    }

    fn start_lane(self: Arc<Self>, part: usize, link: &Link) -> (Arc<Lane>, oneshot::Receiver<()>) {
        Lane::start(self, part, Arc::clone(&link.state), Arc::clone(&link.context))
    }

    fn clear<'a>(&'a self, part: usize, prefix: &'a [u8]) -> BoxFuture<'a, Result<u64, Fault>> {
        Box::pin(Store::clear(self, part, prefix))
    }

    fn log_reset<'a>(&'a self, reset: &'a Reset) -> BoxFuture<'a, Result<(), Fault>> {
        Box::pin(Store::log_reset(self, reset))
    }

    fn check_in(&self, request: CheckIn) -> BoxFuture<'_, Result<CheckedIn, Fault>> {
        Box::pin(Store::check_in(self, request))
    }
}

impl Link {
    /// Returns when each part of the store has answered, or has been found to be away.
    pub(super) async fn open<S: Store>(store: Arc<S>, context: &Arc<Context>) -> Self {
        let state = LinkState {
            health: Health::new(S::BACKEND),
            backlog: Backlog::default(),
            pause: Pause::default(),
            nodes: ArcSwap::default(),
            after_reset: Mutex::default(),
        };
        let mut link = Self {
            state: Arc::new(state),
            splits_subjects: store.splits_subjects(),
            store,
            first_lanes: Vec::new(),
            own_lanes: S::IS_PER_THREAD.then(ThreadLocal::new),
            context: Arc::clone(context),
        };
        let start = |part| Arc::clone(&link.store).start_lane(part, &link);
        let (lanes, tried): (Vec<_>, Vec<_>) = (0..link.store.parts()).map(start).unzip();
        if let Some(own) = &link.own_lanes {
            *own.get_or_default().lock() = lanes.iter().cloned().map(Some).collect();
        }
        link.first_lanes = lanes;
        join_all(tried).await;
        link
    }

    pub(super) fn name(&self) -> &'static str {
        self.state.health.backend.name()
    }

    fn part_of(&self, subject: &[u8]) -> usize {
        if self.splits_subjects { self.store.part_of(subject) } else { 0 }
    }

    /// Whether a subject is counted in the store, as far as any thread knows.
    #[inline]
    pub(super) fn is_up(&self, subject: &[u8]) -> bool {
        self.state.health.is_up() || self.state.health.is_part_up(self.part_of(subject))
    }

    /// This thread's lane for a subject.
    pub(super) fn lane(&self, subject: &[u8]) -> Arc<Lane> {
        let part = self.part_of(subject);
        // A lane to another part is slower, but its calls are sent on.
        let first_lane = || Arc::clone(self.first_lanes.get(part).unwrap_or(&self.first_lanes[0]));
        let Some(lanes) = &self.own_lanes else { return first_lane() };
        let mut lanes = lanes.get_or_default().lock();
        if let Some(lane) = lanes.get(part).and_then(Option::as_ref).filter(|lane| !lane.has_ended()) {
            return Arc::clone(lane);
        }
        if Handle::try_current().is_err() || self.context.ended.is_cancelled() {
            return first_lane();
        }
        let count = lanes.len().max(part + 1);
        lanes.resize(count, None);
        Arc::clone(lanes[part].insert(Arc::clone(&self.store).start_lane(part, self).0))
    }

    /// Clears the parts that are not `cleared` yet, adds them to that list, and logs the reset once all are.
    /// Returns how many counters went.
    pub(super) async fn reset(
        &self,
        reset: &Reset,
        prefix: &[u8],
        cleared: &mut Vec<usize>,
    ) -> Result<u64, Fault> {
        let parts: Vec<_> = (0..self.store.parts()).filter(|part| !cleared.contains(part)).collect();
        let results = join_all(parts.iter().map(|&part| self.store.clear(part, prefix))).await;
        cleared.extend(parts.iter().zip(&results).filter(|(_, result)| result.is_ok()).map(|(part, _)| part));
        let counters = results.into_iter().sum::<Result<u64, _>>()?;
        self.log_reset(reset).await?;
        cleared.clear();
        Ok(counters)
    }

    pub(super) async fn log_reset(&self, reset: &Reset) -> Result<(), Fault> {
        within(2 * self.context.timeouts.call, self.store.log_reset(reset)).await
    }

    pub(super) async fn check_in(&self, request: CheckIn) -> Result<CheckedIn, Fault> {
        within(2 * self.context.timeouts.call, self.store.check_in(request)).await
    }
}
