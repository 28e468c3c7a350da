//! Putting a gateway together, running it, and stopping it.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use quotagate_core::{Policy, TrustedProxies, parse_duration};
use quotagate_limiter::{Limiter, Settings, warn_rarely};
use quotagate_tower::Gate;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::proxy::{Proxy, Upstream};
use crate::server::{Limits, Server};

/// The flags that `serve` and `demo` share.
#[derive(clap::Args)]
pub(crate) struct Deployment {
    /// Where clients connect
    #[arg(long, env = "QUOTAGATE_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8080", value_parser = crate::server::parse_address)]
    listen: SocketAddr,
    /// The proxies in front: their number, or a list of networks (`loopback` and `private` are names)
    #[arg(long, env = "QUOTAGATE_TRUST_PROXY", value_name = "HOPS|NETWORKS")]
    trust_proxy: Option<TrustedProxies>,
    /// A PEM certificate chain, to serve HTTPS
    #[arg(long, env = "QUOTAGATE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, env = "QUOTAGATE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Threads that serve requests [default: one for each core]
    #[arg(long, env = "QUOTAGATE_WORKERS", value_name = "N")]
    workers: Option<NonZeroU16>,
    /// How long a stop waits for requests in flight
    #[arg(long, env = "QUOTAGATE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// The least important log lines to write: error, warn, info or debug
    #[arg(long, env = "QUOTAGATE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub(crate) log_level: tracing::Level,
    /// The memory that counters may take before the least-used ones are dropped
    #[arg(long, env = "QUOTAGATE_COUNTER_MEMORY", value_name = "SIZE", default_value = "512MiB", value_parser = parse_memory, help_heading = "Limits")]
    counter_memory: usize,
    #[command(flatten)]
    limits: Limits,
}

pub(crate) fn parse_memory(text: &str) -> Result<usize, String> {
    let size = text.parse::<ByteSize>().ok().filter(|&size| size >= ByteSize::mb(1));
    size.and_then(|size| size.as_u64().try_into().ok()).ok_or("give 1MiB or more, with a unit".into())
}

pub(crate) struct Gateway {
    limiter: Limiter,
    gate: Arc<Gate>,
    server: Server,
    url: String,
    drain_timeout: Duration,
    stop_signals: [Signal; 2],
}

impl Gateway {
    /// Starts to accept connections.
    pub(crate) async fn start(policy: Policy, upstream: Upstream, flags: Deployment) -> anyhow::Result<Self> {
        let stop_signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let certificate = flags.tls_cert.zip(flags.tls_key);
        let tls = certificate.map(|(chain, key)| crate::tls::acceptor(&chain, &key)).transpose()?;
        let scheme = if tls.is_some() { "https" } else { "http" };

        let limiter =
            Limiter::new(policy, Settings { counter_memory: flags.counter_memory, ..Settings::default() });
        let gate = Arc::new(Gate::new(limiter.clone(), flags.trust_proxy.unwrap_or_default()));
        let upstream = Arc::new(upstream);
        let server = Server::start(flags.workers, flags.limits)?;
        let address = server.listen(flags.listen, tls, || {
            Proxy::new(Arc::clone(&gate), Arc::clone(&upstream), scheme, flags.limits.stall_timeout)
        })?;
        let url = format!("{scheme}://{address}");
        Ok(Self { limiter, gate, server, url, drain_timeout: flags.drain_timeout, stop_signals })
    }

    pub(crate) fn limiter(&self) -> &Limiter {
        &self.limiter
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    /// What to print once it is ready.
    pub(crate) fn banner(&self) -> String {
        format!("listening on {}\n", self.url)
    }

    /// Serves until SIGTERM or SIGINT, then drains. A second signal cuts the drain short.
    pub(crate) async fn run(
        mut self,
        alongside: impl Future<Output = ()> + Send + 'static,
    ) -> anyhow::Result<()> {
        tokio::spawn(alongside);
        tokio::spawn(tidy(self.limiter.clone()));
        stop_requested(&mut self.stop_signals).await;

        tracing::info!("draining");
        let drained = async {
            self.server.drain().await;
            self.gate.drain().await;
        };
        tokio::select! {
            () = drained => {}
            () = tokio::time::sleep(self.drain_timeout) => tracing::warn!("the drain timed out; closing what is left"),
            () = stop_requested(&mut self.stop_signals) => {}
        }
        self.server.stop();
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

async fn tidy(limiter: Limiter) {
    let mut reported = 0;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        limiter.tidy();
        let evicted = limiter.usage().evicted;
        if evicted > std::mem::replace(&mut reported, evicted) {
            warn_rarely!(evicted, "counter memory is full: the least-used counters go; see --counter-memory");
        }
    }
}
