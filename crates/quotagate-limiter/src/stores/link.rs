//! A store, and the lanes that lead to it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Context;
use super::health::Health;
use super::lane::Lane;
use super::store::Store;

const CLEAR_AGAIN: Duration = Duration::from_secs(1);

type StartLane = Box<dyn Fn() -> (Arc<Lane>, oneshot::Receiver<()>) + Send + Sync>;
type Clear = Box<dyn Fn(Vec<u8>, oneshot::Sender<()>) -> BoxFuture<'static, ()> + Send + Sync>;

pub(super) struct Link {
    pub(super) health: Arc<Health>,
    pub(super) splits_subjects: bool,
    /// On the runtime that opened the link.
    first_lane: Arc<Lane>,
    /// With a lane on its own thread, a request wakes no other.
    own_lanes: Option<ThreadLocal<Mutex<Arc<Lane>>>>,
    start_lane: StartLane,
    clear: Clear,
    context: Arc<Context>,
}

impl Link {
    /// Returns when the store has answered, or has been found to be away.
    pub(super) async fn open<S: Store>(store: Arc<S>, context: &Arc<Context>) -> Self {
        let (health, splits_subjects) = (Arc::new(Health::new(S::BACKEND)), store.splits_subjects());
        let parts = (Arc::clone(&store), Arc::clone(&health), Arc::clone(context));
        let start_lane: StartLane = Box::new(move || {
            let (store, health, context) = parts.clone();
            Lane::start(store, health, context)
        });
        let (first_lane, tried) = start_lane();
        let _ = tried.await;
        let own_lanes = S::IS_WATCHED.then(ThreadLocal::new);
        own_lanes.as_ref().map(|lanes| lanes.get_or(|| Mutex::new(Arc::clone(&first_lane))));
        let clear: Clear =
            Box::new(move |prefix, trying| Box::pin(clear(Arc::clone(&store), prefix, trying)));
        Self {
            health,
            splits_subjects,
            first_lane,
            own_lanes,
            start_lane,
            clear,
            context: Arc::clone(context),
        }
    }

    /// The lane for this thread.
    pub(super) fn lane(&self) -> Arc<Lane> {
        let Some(lanes) = &self.own_lanes else { return Arc::clone(&self.first_lane) };
        if let Some(lane) = lanes.get().map(|lane| Arc::clone(&lane.lock())).filter(|lane| !lane.has_ended())
        {
            return lane;
        }
        if Handle::try_current().is_err() || self.context.ended.is_cancelled() {
            return Arc::clone(&self.first_lane);
        }
        let (lane, _) = (self.start_lane)();
        *lanes.get_or(|| Mutex::new(Arc::clone(&lane))).lock() = Arc::clone(&lane);
        lane
    }

    /// Returns after the first try. If that fails, the counts are cleared when the store is back.
    pub(super) async fn clear(&self, prefix: &[u8]) {
        let (trying, tried) = oneshot::channel();
        tokio::spawn(
            self.context.ended.clone().run_until_cancelled_owned((self.clear)(prefix.to_vec(), trying)),
        );
        let _ = tried.await;
    }
}

async fn clear<S: Store>(store: Arc<S>, prefix: Vec<u8>, trying: oneshot::Sender<()>) {
    let Err(cause) = store.clear(&prefix).await else { return };
    tracing::warn!(store = %S::BACKEND.name(), %cause, "counts will be reset there when the store is back");
    drop(trying);
    loop {
        tokio::time::sleep(CLEAR_AGAIN).await;
        if store.clear(&prefix).await.is_ok() {
            return;
        }
    }
}
