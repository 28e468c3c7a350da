//! A request that a spent budget refuses, beside nginx and HAProxy.

use anyhow::Result;

use crate::compare::compare;
use crate::report::{Comparison, Target};
use crate::rig::Rig;
use crate::servers::{self, POLICY};
use crate::wrk::Wrk;

pub(super) fn run(rig: &Rig) -> Result<Vec<Comparison>> {
    let upstream = servers::upstream(rig)?;
    let ours = servers::quotagate(rig, &upstream, POLICY, &[])?;
    let peers = servers::peers(rig, &upstream)?;
    let target = Target::Faster { must: 0.9, aim: 1.0 };
    Ok(vec![compare(rig, "Refusal", &Wrk::new("/deny", 429), &ours, &peers, target)?])
}
