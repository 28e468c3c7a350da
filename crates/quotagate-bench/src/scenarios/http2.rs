//! HTTP/2 from the client, on 4 connections of 16 streams, and HTTP/1.1 to the upstream. Beside nginx.

use anyhow::Result;

use crate::compare::compare;
use crate::h2load::H2load;
use crate::probe::Probe;
use crate::report::{AS_A_PROXY, Comparison};
use crate::rig::Rig;
use crate::servers::{self, NGINX, POLICY};

pub(super) fn run(rig: &Rig) -> Result<Vec<Comparison>> {
    let upstream = servers::upstream(rig)?;
    let ours = servers::quotagate(rig, &upstream, POLICY, &[])?.counting("user-day", 1);
    let nginx = servers::nginx(rig, &upstream, &NGINX.replace("@LISTEN@", "@LISTEN@ http2"))?;
    let probe = Probe { version: "--http2-prior-knowledge", ..Probe::new("/") };
    let load = H2load { probe, flags: &["-c4", "-m16"], count: None, proof: &["Application protocol: h2c"] };
    Ok(vec![compare(rig, "HTTP/2", &load, &ours, &[nginx], AS_A_PROXY)?])
}
