//! Step 5, admit: charging all of a request's budgets at once, which gives the verdict.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use quotagate_core::{Budget, Facts, Matched, Mode, Party, Plan, Policy, Question, Verdict};
use quotagate_limiter::{Decision, Limiter};

use super::attributes::Attributes;
use super::authorize::Denial;
use crate::context::RequestContext;

/// What a request is about to be charged.
pub(crate) struct Charges {
    pub(crate) plan: Plan,
    timeout: Duration,
    denial: Option<Denial>,
    /// Whether the gateway rejects the request for its credentials or its body, whatever the budgets say.
    is_rejected: bool,
    /// Whether an earlier step may have waited. A charge must not start in the past.
    may_be_late: bool,
}

/// What was decided about a request.
pub struct Admission {
    /// The charges with their results, and what is left to settle.
    pub decision: Decision,
    /// How long the upstream may take to start its response.
    pub timeout: Duration,
    pub(crate) denial: Option<Denial>,
    /// Whether it failed authorization, even if a budget's refusal is what the client gets.
    pub(crate) is_denied: bool,
}

impl Admission {
    /// Whether the request may go on.
    #[inline]
    pub fn passes(&self) -> bool {
        self.denial.is_none() && self.decision.plan.verdict() == Verdict::Pass
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = out.debug_struct("Admission");
        out.field("passes", &self.passes()).field("charges", &self.decision.plan).finish_non_exhaustive()
    }
}

/// Works out the counters, limits and costs of a request. A rejected caller pays only on their address.
#[inline]
pub(crate) fn charges(context: &RequestContext, matched: &Matched, denial: Option<Denial>) -> Charges {
    let party = if denial.is_some() { Party::Stranger } else { context.party() };
    Charges {
        plan: context.policy.plan(matched, party),
        timeout: matched.timeout(),
        is_rejected: denial.is_some(),
        may_be_late: context.has_read_form || !context.policy.identity().is_empty(),
        denial,
    }
}

/// Charges a request. This is the only place that does. A `question` comes from the decision port, and may
/// ask for another amount or action.
#[inline]
#[allow(clippy::manual_async_fn, reason = "an `async fn` would hold the charges twice")]
pub(crate) fn admit(
    limiter: &Limiter,
    context: &mut RequestContext,
    charges: Charges,
    question: Option<&Question<'_>>,
) -> impl Future<Output = Admission> {
    async move {
        let now = if charges.may_be_late { limiter.now() } else { context.arrived };
        let mut decision = match question.filter(|_| !charges.is_rejected) {
            Some(question) => limiter.ask(&context.policy, charges.plan, now, question).await,
            None => limiter.charge(&context.policy, charges.plan, now).await,
        };
        // A rejection counts like the upstream's own 401: it is a failure, and an item does not pay for it.
        if let Some(mut receipt) = decision.receipt.take_if(|_| charges.is_rejected) {
            receipt.refund_for_status(StatusCode::UNAUTHORIZED);
        }
        let mut denial = charges.denial;
        let is_denied = denial.is_some();
        if let Some(Denial::TooManyChecks(refused)) = &denial
            && decision.plan.verdict() == Verdict::Pass
        {
            // The client gets the refusal of the built-in budget that limits calls to the verify URL.
            context.policy = Arc::clone(&refused.policy);
            decision.plan = refused.plan.clone();
            denial = None;
        }
        Admission { decision, timeout: charges.timeout, denial, is_denied }
    }
}

/// Refuses a request without reading its body, if a budget that does not depend on the body is spent.
pub(crate) async fn refuse_unread(
    limiter: &Limiter,
    context: &mut RequestContext,
    charges: &Charges,
) -> Option<Admission> {
    let mut plan = charges.plan.clone();
    plan.claims.retain(|claim| context.policy.budget_of(claim).rows().is_none());
    if !limiter.foresees_refusal(&context.policy, &plan, limiter.now()) {
        return None;
    }
    let charges = Charges { plan, denial: None, may_be_late: true, ..*charges };
    let admission = admit(limiter, context, charges, None).await;
    if !admission.passes() {
        return Some(admission);
    }
    // Quota came back in between. The request is charged again once its body is known.
    let Decision { receipt, plan, .. } = admission.decision;
    receipt.unwrap_or_else(|| limiter.receipt_for(&context.policy, &plan)).refund();
    None
}

impl Charges {
    /// Puts the costs that were read from the body into the charges.
    pub(crate) async fn add_attributes(
        &mut self,
        limiter: &Limiter,
        context: &RequestContext,
        info: Facts<'_>,
        attributes: &Attributes,
    ) {
        let policy = &context.policy;
        let trims = tightest_trims(limiter, policy, std::mem::take(&mut self.plan)).await;
        let rows = |budget: &Budget| {
            let others =
                trims.iter().filter(|(trim, _)| trim.rows() == budget.rows() && trim.name != budget.name);
            others.map(|&(_, remaining)| remaining).fold(attributes.rows(budget), u64::min)
        };
        self.plan = policy.plan_rows(&policy.classify(&info), context.party(), rows);
        self.is_rejected = attributes.problem.as_ref().is_some_and(|problem| !problem.is_unsent());
        self.may_be_late = true;
    }
}

/// For each array that several budgets count, the `trim` budget with the least left, and how much that is.
/// The other budgets are then charged only for the rows that it lets through.
async fn tightest_trims<'p>(
    limiter: &Limiter,
    policy: &'p Arc<Policy>,
    mut plan: Plan,
) -> Vec<(&'p Budget, u64)> {
    let arrays: Vec<_> = plan.claims.iter().filter_map(|claim| policy.budget_of(claim).rows()).collect();
    plan.claims.retain(|claim| {
        let sharing = arrays.iter().filter(|&&array| policy.budget_of(claim).rows() == Some(array)).count();
        claim.mode == Mode::Partial && sharing > 1
    });
    if plan.claims.is_empty() {
        return Vec::new();
    }
    let mut claims = read_counters(limiter, policy, plan).await.claims;
    claims.sort_by_key(|claim| (policy.budget_of(claim).rows(), claim.remaining()));
    claims.dedup_by_key(|claim| policy.budget_of(claim).rows());
    claims.iter().map(|claim| (policy.budget_of(claim), claim.remaining())).collect()
}

/// Fills in how the counters of a plan stand. Nothing is spent.
pub(crate) async fn read_counters(limiter: &Limiter, policy: &Arc<Policy>, mut plan: Plan) -> Plan {
    for claim in &mut plan.claims {
        claim.mode = Mode::Peek;
        claim.granted = 0;
    }
    limiter.charge(policy, plan, limiter.now()).await.plan
}
