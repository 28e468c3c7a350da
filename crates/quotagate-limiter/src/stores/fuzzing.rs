//! The fuzz targets' way to the reader of Redis's replies, with no server.

use quotagate_core::Plan;

use super::job::Outcome;
use super::redis::wire;

/// Fills in the plans of one call, which share a counter for each budget, and keeps those that are answered.
pub fn read_reply(plans: Vec<Plan>, reply: &[u8]) -> Option<Vec<Plan>> {
    let counters: Vec<_> =
        plans.iter().flat_map(|plan| &plan.claims).map(|claim| claim.budget as usize).collect();
    let mut jobs: Vec<_> = plans.into_iter().map(|plan| (plan, Outcome::NotRun)).collect();
    let asked = jobs.iter_mut().map(|(plan, outcome)| (true, &mut plan.claims[..], outcome));
    wire::read_reply(reply, &counters, asked)?;
    Some(jobs.into_iter().filter(|(_, outcome)| *outcome == Outcome::Done).map(|(plan, _)| plan).collect())
}
