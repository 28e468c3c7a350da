//! Calling the upstream: its address, each worker's connections to it, timeouts and retries.

mod delivery;
mod errors;
mod pool;
mod request_copy;
mod retry;
mod send;
mod server;
mod upload;

pub(crate) use self::errors::{close_connection, upstream_failed};
pub(crate) use self::pool::{HttpVersion, Pool, ResponseBody};
pub(crate) use self::send::send;
pub(crate) use self::server::{Upstream, UpstreamUrl};
pub(crate) use self::upload::{Upload, is_forwarding_header};
