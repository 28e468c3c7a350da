//! The steps for a request that is only described: it stays with the proxy or application that asks.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Response};
use quotagate_core::{Action, Amount, Facts, Matched, Problem, Question, SPENT, TrustedProxies, Verdict};
use quotagate_limiter::{Limiter, warn_rarely};

use crate::decide::{Ruling, Steps};
use crate::gate::Gate;
use crate::identify::{Caller, Profile};
use crate::record::{Asked, Outcome};
use crate::request_id::REQUEST_ID;
use crate::visit::Visit;

impl Ruling {
    /// Whether the request may go on.
    #[inline]
    pub fn passes(&self) -> bool {
        self.denial.is_none() && self.decision.plan.verdict() == Verdict::Pass
    }
}

impl Gate {
    /// The limiter that it counts with.
    pub fn limiter(&self) -> &Limiter {
        &self.limiter
    }

    /// Starts the visit of a request whose client is at `address`, by the word of `peer`. The fields
    /// may be the client's own, so their id and `[identity.header]` count only if `peer` is trusted.
    #[inline]
    pub fn arrive_described(&self, peer: IpAddr, address: Option<IpAddr>, headers: &HeaderMap) -> Visit<'_> {
        let mut visit = self.arrive(peer, headers);
        visit.origin.address = address.map(|address| address.to_canonical());
        visit
    }

    /// Likewise, where `peer` is a proxy that has put its own peer last in `X-Forwarded-For`.
    #[inline]
    pub fn arrive_forwarded(&self, peer: IpAddr, headers: &HeaderMap) -> Visit<'_> {
        let mut visit = self.arrive(peer, headers);
        if !visit.origin.via_trusted_proxy {
            visit.origin.address = TrustedProxies::Hops(1).origin(peer, headers).address;
        }
        visit
    }
}

impl Visit<'_> {
    /// Finds out who is calling and whether they may, and puts a question to their budgets. `known` is a
    /// caller whom the application has signed in itself, so that no credential is looked at. One who is
    /// turned away is charged as a stranger, whatever the question.
    #[inline]
    pub async fn ask(
        &mut self,
        facts: &Facts<'_>,
        known: Option<Arc<Profile>>,
        question: &Question<'_>,
    ) -> Ruling {
        if !question.budgets.is_empty()
            || (question.action, question.amount) != (Action::Charge, Amount::Hits(1))
        {
            let (Amount::Hits(cost) | Amount::Units(cost)) = question.amount;
            let names = question.budgets.iter().map(|&at| self.policy.budgets()[at as usize].name.as_str());
            let budgets = names.collect::<Vec<_>>().join(",");
            self.trace.asked =
                Some(Box::new(Asked { action: question.action.name(), budgets, cost: Some(cost) }));
        }
        let ruling = self.decide_by(&self.gate.limiter, facts, known, Steps::Ask(question)).await;
        let plan = &ruling.decision.plan;
        if facts.address.is_none() && plan.claims.iter().any(|claim| plan.subject(claim).lacks_address()) {
            warn_rarely!("a decision was asked for with no client address: such requests share one counter");
        }
        ruling
    }

    /// Makes a request's fields ready for the upstream: takes out API keys and forged fields, and puts in
    /// the caller, the request's id and the spent `flag` budgets.
    #[inline]
    pub fn introduce_described(&self, ruling: &Ruling, headers: &mut HeaderMap) {
        self.introduce(headers);
        if let Some(names) = self.policy.spent_flags(&ruling.decision.plan) {
            headers.insert(SPENT, names);
        }
    }

    /// Gives the record of a call that is put to no budget its method, path and caller.
    #[doc(hidden)]
    pub fn note(&mut self, method: &str, path: &str, caller: Option<Caller>) {
        self.trace.describe(&Facts::new(method, path, None), &Matched::default());
        (self.caller, self.trace.outcome) = (caller, Outcome::Exempt);
    }

    /// Gives the record of a call that ends a receipt its action.
    #[doc(hidden)]
    pub fn note_action(&mut self, action: &'static str) {
        self.trace.asked = Some(Box::new(Asked { action, budgets: String::new(), cost: None }));
    }

    /// Ends it with a problem of the call itself, and gives the answer.
    pub fn fail(mut self, problem: Problem) -> Response<Bytes> {
        let mut response = problem.into_response(self.request_id());
        response.headers_mut().insert(REQUEST_ID, self.id.0.clone());
        self.trace.outcome = Outcome::Denied;
        self.finish(response.status());
        response
    }
}
