//! A client that connects anew for each request, beside nginx. Both keep their upstream connections.

use anyhow::Result;

use crate::compare::compare;
use crate::report::{AS_A_PROXY, Comparison};
use crate::rig::Rig;
use crate::servers::{self, NGINX, POLICY};
use crate::wrk::Wrk;

pub(super) fn run(rig: &Rig) -> Result<Vec<Comparison>> {
    let upstream = servers::upstream(rig)?;
    let ours = servers::quotagate(rig, &upstream, POLICY, &[])?.counting("user-day", 1);
    let nginx = servers::nginx(rig, &upstream, NGINX)?;
    let load = Wrk { fields: &["Connection: close"], ..Wrk::new("/", 200) };
    Ok(vec![compare(rig, "A new connection a request", &load, &ours, &[nginx], AS_A_PROXY)?])
}
