//! A request that three budgets admit, beside nginx and HAProxy.

use anyhow::Result;

use crate::compare::compare;
use crate::report::{Comparison, Target};
use crate::rig::Rig;
use crate::servers::{self, POLICY};
use crate::wrk::Wrk;

pub(super) fn run(rig: &Rig) -> Result<Vec<Comparison>> {
    let upstream = servers::upstream(rig)?;
    let ours = servers::quotagate(rig, &upstream, POLICY, &[])?.counting("user-day", 1);
    let peers = servers::peers(rig, &upstream)?;
    let target = Target::Faster { must: 1.0, aim: 1.1 };
    Ok(vec![compare(rig, "Proxy, memory", &Wrk::new("/", 200), &ours, &peers, target)?])
}
