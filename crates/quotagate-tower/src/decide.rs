//! From a request's facts to its verdict: identify, authorize, plan and charge.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use quotagate_core::{Auth, Backend, Facts, Party, Question, Shaping, Verdict};
use quotagate_limiter::{Decision, Limiter};

use crate::authorize::{Denial, authorize};
use crate::identify::{Identity, Profile, Proof};
use crate::record::Outcome;
use crate::shape::reads_body;
use crate::visit::Visit;

/// What was decided about a request.
pub struct Ruling {
    /// The charged plan, and what is left to settle.
    pub decision: Decision,
    /// How long the upstream may take to start its answer.
    pub timeout: Duration,
    pub(crate) denial: Option<Denial>,
    /// What is left to do to a request that passes through. If that takes its body, it is not charged yet.
    pub(crate) shaping: Option<Box<Shaping>>,
    /// Whether the upstream call has taken a receipt, and so settles the charges.
    pub(crate) call_has_receipt: bool,
}

/// How far a request is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Steps<'q> {
    /// It is counted as anonymous.
    Count,
    /// Its caller is identified too.
    Decide,
    /// It passes through the gate, so it can be shaped as well.
    Shape,
    /// It is only described, and a question says what to charge.
    Ask(&'q Question<'q>),
}

impl Visit<'_> {
    /// Finds out who is calling and whether they may, and charges their budgets.
    pub(crate) async fn decide_by(
        &mut self,
        limiter: &Limiter,
        facts: &Facts<'_>,
        known: Option<Arc<Profile>>,
        steps: Steps<'_>,
    ) -> Ruling {
        let (gate, policy) = (self.gate, &self.policy);
        let (plan, timeout, mut denial, shaping) = {
            let matched = match steps {
                Steps::Ask(question) => policy.classify_asked(facts, question),
                _ => policy.classify(facts),
            };
            self.trace.describe(facts, &matched);

            let auth =
                if steps != Steps::Count && !matched.preflight { matched.auth() } else { Auth::Ignore };
            let identity = match known {
                _ if auth == Auth::Ignore => Identity::Anonymous,
                Some(profile) => gate.identifier.signed_in(profile, Proof::None),
                None => match gate.identifier.at_once(policy, facts) {
                    Some(identity) => identity,
                    None => {
                        let trusted = self.origin.via_trusted_proxy;
                        Box::pin(gate.identifier.ask_sources(policy, facts, trusted)).await
                    }
                },
            };
            let denial = match steps {
                Steps::Ask(question) if question.is_request && gate.own.claims(facts) => {
                    Some(Denial::OwnPath)
                }
                _ => authorize(&identity, auth, &matched),
            };
            if let Identity::SignedIn(caller, proof) = identity {
                (self.caller, self.proof) = (Some(caller), proof);
            }
            let party = match (&denial, &self.caller) {
                (Some(_), _) => Party::Stranger,
                (None, Some(caller)) => Party::SignedIn(caller),
                (None, None) => Party::Anonymous,
            };
            let shapes = steps == Steps::Shape && denial.is_none();
            let shaping = if shapes { policy.shaping(facts, &matched) } else { None };
            (policy.plan(&matched, party), matched.timeout(), denial, shaping)
        };
        if shaping.as_ref().is_some_and(|shaping| reads_body(shaping, policy)) {
            let decision = Decision { plan, now: self.now, backend: Backend::Memory, receipt: None };
            return Ruling { decision, timeout, denial, shaping, call_has_receipt: false };
        }
        // A source may have been waited for, and a charge must not start in the past.
        let now = if policy.identity().is_empty() { self.now } else { limiter.now() };
        let mut decision = match steps {
            Steps::Ask(question) if denial.is_none() => limiter.ask(policy, plan, now, question).await,
            _ => limiter.charge(policy, plan, now).await,
        };

        if let Some(denied) = &denial {
            // As with the upstream's own 401: a failure, which an item does not pay for.
            if let Some(mut receipt) = decision.receipt.take() {
                receipt.answered(StatusCode::UNAUTHORIZED, &HeaderMap::new());
            }
            (self.trace.outcome, self.trace.denied) = (Outcome::Denied, true);
            if let (Denial::TooManyChecks(refused), Verdict::Pass) = (denied, decision.plan.verdict()) {
                (self.policy, decision.plan) = (Arc::clone(&refused.policy), refused.plan.clone());
                denial = None;
            }
        }
        self.note_refusals(&decision.plan);
        Ruling { decision, timeout, denial, shaping, call_has_receipt: false }
    }
}
