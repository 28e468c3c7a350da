//! Real servers for Quotagate's tests. Each runs in a scratch folder on a free loopback port, and is
//! stopped and removed when it is dropped.

mod postgres;
mod redis;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

pub use postgres::Postgres;
pub use redis::{Redis, RedisCluster, RedisSentinels};

/// Has `openssl` write a certificate for the loopback address.
const SELF_SIGNED: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=scratch \
                           -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
                           -keyout server.key -out server.crt";

/// A loopback port that was free a moment ago.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

fn output(command: &mut Command) -> io::Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        let program = command.get_program().display();
        return Err(io::Error::other(format!(
            "{program} failed: {}",
            String::from_utf8_lossy(&output.stderr)
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
