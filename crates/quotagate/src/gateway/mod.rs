//! Putting a gateway together, running it, and stopping it.

mod background;
mod counts;
mod flags;
mod storage;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use quotagate_core::Policy;
use quotagate_limiter::{Limiter, Settings};
use quotagate_tower::Gate;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::counts::Counts;
pub(crate) use self::flags::Deployment;
pub(crate) use self::storage::{DEFAULT_FOLDER, Storage};
use crate::admin::{Admin, AdminPort, Token, reachable};
use crate::pages::AccountPage;
use crate::proxy::{Proxy, Upstream};
use crate::server::Server;

pub(crate) struct Gateway {
    limiter: Limiter,
    counts: Counts,
    storage: Storage,
    gate: Arc<Gate>,
    server: Server,
    admin: AdminPort,
    url: String,
    drain_timeout: Duration,
    stop_signals: [Signal; 2],
}

impl Gateway {
    /// Starts to accept connections.
    pub(crate) async fn start(policy: Policy, upstream: Upstream, flags: Deployment) -> anyhow::Result<Self> {
        let stop_signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let admin_address = flags.admin_address();
        let token = flags.admin_token.as_deref().map(Token::given).transpose()?;
        let certificate = flags.tls_cert.zip(flags.tls_key);
        let tls = certificate.map(|(chain, key)| crate::tls::acceptor(&chain, &key)).transpose()?;
        let scheme = if tls.is_some() { "https" } else { "http" };

        let stores = flags.counts.check()?;
        let storage = Storage::open(flags.storage).await?;
        let settings = Settings { counter_memory: flags.counter_memory, ..Settings::default() };
        let counts = Counts::open(policy, settings, stores, &storage).await?;
        let limiter = counts.limiter();
        let gate = Gate::new(limiter.clone(), flags.trust_proxy.unwrap_or_default())
            .with_database(storage.directory.clone(), storage.audit.clone())
            .with_idempotency(storage.idempotency.clone())
            .with_shape_limits(flags.shaping.into())
            .with_upstream_url(upstream.origin());

        let server = Server::start(flags.workers, flags.limits)?;
        let admin = Admin::new(limiter.clone(), storage.clone(), &gate, server.connections(), token).await?;
        let gate = Arc::new(gate.with_pages(AccountPage::new(&admin)));
        let admin = (admin.listen(&server, admin_address, flags.limits.stall_timeout))
            .context("cannot start the admin API (see --admin-listen)")?;
        let upstream = Arc::new(upstream);
        let address = server.listen(flags.listen, tls, || {
            Proxy::new(Arc::clone(&gate), Arc::clone(&upstream), scheme, flags.limits.stall_timeout)
        })?;
        let public_url = flags.public_url.unwrap_or_else(|| format!("{scheme}://{}", reachable(address)));
        admin.admin.pages.public_url.get_or_init(|| public_url);
        let (url, drain_timeout) = (format!("{scheme}://{address}"), flags.drain_timeout);
        Ok(Self { limiter, counts, storage, gate, server, admin, url, drain_timeout, stop_signals })
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn limiter(&self) -> &Limiter {
        &self.limiter
    }

    pub(crate) fn gate(&self) -> Arc<Gate> {
        Arc::clone(&self.gate)
    }

    pub(crate) fn admin(&self) -> &AdminPort {
        &self.admin
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    /// What to print once it is ready.
    pub(crate) fn banner(&self) -> String {
        format!("admin on {}\nlistening on {}\n", self.admin.url, self.url)
    }

    /// Serves until SIGTERM or SIGINT, then drains. A second signal cuts the drain short.
    pub(crate) async fn run(
        mut self,
        alongside: impl Future<Output = ()> + Send + 'static,
    ) -> anyhow::Result<()> {
        tokio::spawn(alongside);
        let background = background::start(&self.limiter, &self.storage);
        stop_requested(&mut self.stop_signals).await;

        tracing::info!("draining");
        let drained = async {
            self.server.drain().await;
            self.gate.drain().await;
            self.admin.drain().await;
        };
        tokio::select! {
            () = drained => {}
            () = tokio::time::sleep(self.drain_timeout) => tracing::warn!("the drain timed out; closing what is left"),
            () = stop_requested(&mut self.stop_signals) => {}
        }
        self.limiter.flush().await;
        // Requests that are cut off leave their records as the workers stop, so the log closes last.
        self.server.stop();
        drop(background);
        let saved = self.counts.close().await;
        self.storage.close().await.and(saved)?;
        tracing::info!("stopped");
        Ok(())
    }
}

async fn stop_requested([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}
