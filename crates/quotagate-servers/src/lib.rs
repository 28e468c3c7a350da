//! Real servers for Quotagate's tests. Each runs in a scratch folder on a free loopback port, and is
//! stopped and removed when it is dropped.

mod postgres;

use std::io;
use std::net::{Ipv4Addr, TcpListener};

pub use postgres::Postgres;

/// A loopback port that was free a moment ago.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}
