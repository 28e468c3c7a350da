//! A store, and the lanes that lead to it: one to each of its parts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Context;
use super::health::Health;
use super::lane::Lane;
use super::store::{Fault, Store};

const CLEAR_AGAIN: Duration = Duration::from_secs(1);

/// By part.
type Lanes = Mutex<Vec<Option<Arc<Lane>>>>;

pub(super) struct Link {
    pub(super) health: Arc<Health>,
    pub(super) splits_subjects: bool,
    store: Arc<dyn AnyStore>,
    /// On the runtime that opened the link.
    first_lanes: Vec<Arc<Lane>>,
    /// With lanes on its own thread, a request wakes no other.
    own_lanes: Option<ThreadLocal<Lanes>>,
    context: Arc<Context>,
}

/// What a link needs of a store, whatever its type.
trait AnyStore: Send + Sync {
    fn parts(&self) -> usize;
    fn part_of(&self, subject: &[u8]) -> usize;
    fn start_lane(self: Arc<Self>, part: usize, link: &Link) -> (Arc<Lane>, oneshot::Receiver<()>);
    fn clear<'a>(&'a self, part: usize, prefix: &'a [u8]) -> BoxFuture<'a, Result<(), Fault>>;
}

impl<S: Store> AnyStore for S {
    fn parts(&self) -> usize {
        Store::parts(self)
    }

    fn part_of(&self, subject: &[u8]) -> usize {
        Store::part_of(self, subject)
    }

    fn start_lane(self: Arc<Self>, part: usize, link: &Link) -> (Arc<Lane>, oneshot::Receiver<()>) {
        Lane::start(self, part, Arc::clone(&link.health), Arc::clone(&link.context))
    }

    fn clear<'a>(&'a self, part: usize, prefix: &'a [u8]) -> BoxFuture<'a, Result<(), Fault>> {
        Box::pin(Store::clear(self, part, prefix))
    }
}

impl Link {
    /// Returns when each part of the store has answered, or has been found to be away.
    pub(super) async fn open<S: Store>(store: Arc<S>, context: &Arc<Context>) -> Self {
        let mut link = Self {
            health: Arc::new(Health::new(S::BACKEND)),
            splits_subjects: store.splits_subjects(),
            store,
            first_lanes: Vec::new(),
            own_lanes: S::IS_WATCHED.then(ThreadLocal::new),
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

    fn part_of(&self, subject: &[u8]) -> usize {
        if self.splits_subjects { self.store.part_of(subject) } else { 0 }
    }

    /// Whether a subject is counted in the store, as far as any thread knows.
    #[inline]
    pub(super) fn is_up(&self, subject: &[u8]) -> bool {
        self.health.is_up() || self.health.is_part_up(self.part_of(subject))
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

    /// Returns after the first try. A part for which that fails is cleared when it is back, and the others
    /// only once.
    pub(super) async fn clear(&self, prefix: &[u8]) {
        let known = self.store.parts();
        let clear = |part| {
            let (store, prefix, name) =
                (Arc::clone(&self.store), prefix.to_vec(), self.health.backend.name());
            let (trying, tried) = oneshot::channel::<()>();
            tokio::spawn(self.context.ended.clone().run_until_cancelled_owned(async move {
                let Err(cause) = store.clear(part, &prefix).await else { return };
                tracing::warn!(store = %name, %cause, "counts will be reset there when the store is back");
                drop(trying);
                // A cluster that has never answered has more parts than are known.
                for part in std::iter::once(part)
                    .chain((known..).take_while(|&more| known == 1 && more < store.parts()))
                {
                    while store.clear(part, &prefix).await.is_err() {
                        tokio::time::sleep(CLEAR_AGAIN).await;
                    }
                }
            }));
            tried
        };
        join_all((0..known).map(clear)).await;
    }
}
