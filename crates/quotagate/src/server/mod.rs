//! Accepting connections and serving HTTP on them.
//!
//! Each worker is a thread with a runtime of its own. A connection stays on one worker, with the
//! upstream connections that it uses, so a request never crosses threads.

mod activity;
mod body;
mod connection;
mod drain;
mod shares;
mod side_port;
mod socket;

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU16, NonZeroUsize};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response};
use hyper::body::{Body, Incoming};
use quotagate_core::{TrustedProxies, parse_duration};
use quotagate_limiter::warn_rarely;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Handle};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::body::read_body;
use self::connection::Port;
use self::drain::Drain;
use self::shares::Shares;

/// Looking for new input only between long runs of tasks makes writes go out in bursts, which wake the
/// other side less often.
const TASKS_PER_POLL: u32 = 1024;

/// Answers the requests of one port on one worker.
pub(crate) trait Handler: Send + Sync + 'static {
    type Body: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + Unpin + 'static;
    /// What is worked out once for each connection.
    type Client: Send + Sync + 'static;

    fn connected(self: &Arc<Self>, peer: IpAddr) -> Self::Client;

    /// Hears of a head that could not be parsed, which has been answered with `status`.
    fn unreadable(_client: &Self::Client, _status: http::StatusCode) {}

    fn call(
        client: Arc<Self::Client>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
}

/// How much of the server a client can hold, and for how long.
#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Limits")]
pub(crate) struct Limits {
    /// How long a request's head may take to arrive
    #[arg(long, env = "QUOTAGATE_HEAD_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    head_timeout: Duration,
    /// How long a connection stays open between requests
    #[arg(long, env = "QUOTAGATE_IDLE_TIMEOUT", value_name = "TIME", default_value = "75s", value_parser = parse_duration)]
    idle_timeout: Duration,
    /// How long a client may pause in sending its body or reading the answer
    #[arg(long, env = "QUOTAGATE_STALL_TIMEOUT", value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    pub(crate) stall_timeout: Duration,
    /// Open connections; more are closed at once [default: 50000, or what the open-files limit allows]
    #[arg(long, env = "QUOTAGATE_MAX_CONNECTIONS", value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// Open connections of one address that is not in --trust-proxy [default: a quarter of
    /// --max-connections, and no cap for loopback]
    #[arg(long, env = "QUOTAGATE_MAX_CONNECTIONS_PER_ADDRESS", value_name = "N")]
    max_connections_per_address: Option<NonZeroUsize>,
}

pub(crate) struct Server {
    workers: Vec<(Handle, JoinHandle<()>)>,
    limits: Limits,
    max_connections: usize,
    shares: Arc<Shares>,
    connections: TaskTracker,
    draining: Arc<Drain>,
    stopping: CancellationToken,
}

impl Server {
    pub(crate) fn start(
        workers: Option<NonZeroU16>,
        limits: Limits,
        proxies: TrustedProxies,
    ) -> anyhow::Result<Self> {
        let count = workers.map_or_else(std::thread::available_parallelism, |count| Ok(count.into()))?;
        let stopping = CancellationToken::new();
        let worker = |number| {
            let (runtime, stopping) = (
                Builder::new_current_thread().event_interval(TASKS_PER_POLL).enable_all().build()?,
                stopping.clone(),
            );
            let handle = runtime.handle().clone();
            let thread = std::thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                runtime.block_on(stopping.cancelled());
                runtime.shutdown_background();
            });
            thread.map(|thread| (handle, thread))
        };
        let workers =
            (0..count.get()).map(worker).collect::<Result<_, _>>().context("cannot start the workers")?;
        // A proxied connection takes two descriptors.
        let room = (raise_open_files_limit().saturating_sub(128) / 2).clamp(16, 50_000) as usize;
        let max_connections = limits.max_connections.map_or(room, NonZeroUsize::get);
        let shares = Arc::new(Shares::new(limits.max_connections_per_address, max_connections, proxies));
        let (connections, draining) = Default::default();
        Ok(Self { workers, limits, max_connections, shares, connections, draining, stopping })
    }

    /// Serves a port, with a handler for each worker. Returns the address that was bound.
    pub(crate) fn listen<H: Handler>(
        &self,
        address: SocketAddr,
        tls: Option<TlsAcceptor>,
        handler: impl Fn() -> H,
    ) -> anyhow::Result<SocketAddr> {
        let port = |(worker, _): &(Handle, _)| {
            let _on_worker = worker.enter();
            let (handler, draining) = (Arc::new(handler()), Arc::clone(&self.draining));
            let shares = Arc::clone(&self.shares);
            let port = Port { handler, tls: tls.clone(), limits: self.limits, shares, draining };
            (worker.clone(), Arc::new(port))
        };
        let ports: Vec<_> = self.workers.iter().map(port).collect();
        let first = ports.first().context("there is no worker")?.0.clone();
        let _on_first = first.enter();
        let listener = bind(address)?;
        let bound = listener.local_addr()?;
        let accepting = accept(listener, ports, self.connections.clone(), self.max_connections);
        first.spawn(self.draining.token.clone().run_until_cancelled_owned(accepting));
        Ok(bound)
    }

    /// Stops accepting, closes idle connections, and waits for the others to finish.
    pub(crate) async fn drain(&self) {
        self.draining.begin();
        self.connections.close();
        self.connections.wait().await;
    }

    /// Drops whatever still runs on the workers.
    pub(crate) fn stop(self) {
        self.stopping.cancel();
        for (_, thread) in self.workers {
            drop(thread.join());
        }
    }
}

pub(crate) fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    listening_socket(address).with_context(|| format!("cannot listen on {address}"))
}

fn listening_socket(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit these.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// Deals connections to the workers in turn.
async fn accept<H: Handler>(
    listener: TcpListener,
    ports: Vec<(Handle, Arc<Port<H>>)>,
    open: TaskTracker,
    max: usize,
) {
    for (position, (worker, port)) in ports.iter().enumerate().cycle() {
        match listener.accept().await {
            Ok(_) if open.len() >= max => {
                warn_rarely!("turning connections away: {max} are open; see --max-connections")
            }
            Ok((stream, peer)) if position == 0 => {
                worker.spawn(Arc::clone(port).serve(stream, peer.ip(), open.token()));
            }
            Ok((stream, peer)) => {
                let (port, token, stream) = (Arc::clone(port), open.token(), stream.into_std());
                worker.spawn(async move {
                    if let Ok(stream) = stream.and_then(tokio::net::TcpStream::from_std) {
                        port.serve(stream, peer.ip(), token).await;
                    }
                });
            }
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn_rarely!("cannot accept connections: {error}");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

fn raise_open_files_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If it cannot be raised, the connection cap follows the limit as it is.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Runs a command's own work, which serves no requests, on the main thread.
pub(crate) fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

pub(crate) fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    (text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next()))
        .ok_or("write an address and a port, such as 127.0.0.1:8080, or 0.0.0.0:8080 for every interface")
}
