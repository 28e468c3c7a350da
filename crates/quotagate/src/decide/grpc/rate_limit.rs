//! `ShouldRateLimit`

use http::{HeaderMap, StatusCode};
use quotagate_core::{Action, Facts, Policy, Problem, Question, SECOND, Verdict};
use quotagate_tower::{Ruling, Visit};

use super::descriptors::{Described, describe};
use super::messages::{
    DescriptorStatus, Duration, HeadersToAdd, OK, OVER_LIMIT, RateLimit, RateLimitRequest, RateLimitResponse,
    unit, write_header,
};
use super::{SHOULD_RATE_LIMIT, encode};
use crate::decide::{Asker, introduction, invalid, wait_for_slots_to_lapse};

/// The protocol has one way to refuse. This field lets Envoy's config turn the 429 into the real status.
const REAL_STATUS: &str = "quotagate-status";

/// One described request on its way through the gate.
struct Case<'g> {
    visit: Visit<'g>,
    budget: Option<u32>,
    ruling: Option<Ruling>,
}

impl Asker {
    /// Gives the encoded response.
    #[inline]
    pub(super) async fn should_rate_limit(&self, call: RateLimitRequest) -> Result<Vec<u8>, Box<Problem>> {
        let mut described = describe(&call)?;
        let mut cases = self.open(&described)?;

        let mut refusal = None;
        let is_alone = cases.len() == 1;
        for (position, (case, described)) in cases.iter_mut().zip(&described).enumerate() {
            let mut question =
                Question { budgets: case.budget.as_slice(), refundable: !is_alone, ..described.question() };
            if refusal.is_some() && question.action == Action::Charge {
                question.action = Action::Peek;
            }
            let Facts { address, wall, .. } = case.visit.facts();
            let request = match question.is_request {
                true => Facts::new(&described.method, &described.target, address),
                false => Facts::new("POST", SHOULD_RATE_LIMIT, address),
            };
            let facts = Facts { host: &described.host, headers: Some(&described.headers), wall, ..request };
            let mut ruling = case.visit.ask(&facts, described.known.clone(), &question).await;
            wait_for_slots_to_lapse(case.visit.policy(), &mut ruling.decision.plan);
            refusal = refusal.or_else(|| Some((position, case.visit.refusal(&ruling)?)));
            case.ruling = Some(ruling);
        }
        if let Some((refused, _)) = refusal.as_ref().filter(|_| !is_alone) {
            Box::pin(undo(&mut cases[..*refused], &described)).await;
        }

        let mut response = RateLimitResponse { overall_code: OK, ..RateLimitResponse::default() };
        for position in 0..call.descriptors.len() {
            let own =
                cases.iter().zip(&described).find(|(_, described)| described.members >> position & 1 == 1);
            response.statuses.extend(own.and_then(|(case, _)| case.status()));
        }
        let (mut for_client, mut for_upstream) = (HeaderMap::new(), HeaderMap::new());
        let mut status = StatusCode::OK;
        if let Some((refused, answer)) = refusal {
            let (head, body) = answer.into_parts();
            (response.overall_code, response.raw_body) = (OVER_LIMIT, body);
            (status, for_client) = (head.status, head.headers);
            cases[refused].write_headers(true, &mut for_client);
            if status != StatusCode::TOO_MANY_REQUESTS {
                for_client.insert(REAL_STATUS, status.as_u16().into());
            }
        } else if let (Some(Case { visit, ruling: Some(ruling), .. }), Some(described)) =
            (cases.first(), described.first_mut())
        {
            for_upstream = std::mem::take(&mut described.headers);
            visit.introduce_described(ruling, &mut for_upstream);
            cases.iter_mut().rev().for_each(|case| case.write_headers(false, &mut for_client));
        }
        cases.into_iter().for_each(|case| case.visit.finish(status));

        let mut out = encode(&response);
        for (name, value) in &for_client {
            write_header(HeadersToAdd::Response, name.as_ref(), value.as_bytes(), &mut out);
        }
        for (name, value) in introduction(&for_upstream) {
            write_header(HeadersToAdd::Request, name.as_ref(), value.as_bytes(), &mut out);
        }
        Ok(out)
    }

    /// Finds every named budget before anything is charged.
    fn open(&self, all: &[Described]) -> Result<Vec<Case<'_>>, Box<Problem>> {
        let find = |policy: &Policy, described: &Described| {
            let named =
                described.budget.as_ref().map(|name| policy.named_budget(name, &described.question()));
            let field = || format!("descriptors[{}].budget", described.members.trailing_zeros());
            named.transpose().map_err(|fault| invalid(&field(), fault))
        };
        // A visit leaves a record, so none begins until all the names are known to be good.
        for described in all.iter().filter(|described| described.budget.is_some()) {
            find(&self.port.gate.limiter().policy(), described)?;
        }
        let open = |described: &Described| {
            let visit = self.port.gate.arrive_described(self.peer, described.address, &described.headers);
            Ok(Case { budget: find(visit.policy(), described)?, visit, ruling: None })
        };
        all.iter().map(open).collect()
    }
}

/// A refusal spends nothing, so what the call has charged before it goes back.
async fn undo(cases: &mut [Case<'_>], described: &[Described<'_>]) {
    let charges =
        cases.iter_mut().zip(described).filter(|(_, asked)| asked.question().action == Action::Charge);
    for (case, _) in charges {
        if let Some(ruling) = &mut case.ruling {
            ruling.decision.undo(case.visit.policy()).await;
        }
    }
}

impl Case<'_> {
    fn write_headers(&mut self, is_refusal: bool, headers: &mut HeaderMap) {
        if let Some(ruling) = &self.ruling {
            self.visit.write_headers(ruling, is_refusal, headers);
        }
    }

    /// The figures of the budget that refuses, or else of the one with the least left.
    fn status(&self) -> Option<DescriptorStatus> {
        let ruling = self.ruling.as_ref()?;
        let plan = &ruling.decision.plan;
        let claim = match plan.verdict() {
            Verdict::Pass => {
                plan.claims.iter().filter(|claim| claim.can_refuse()).min_by_key(|claim| claim.remaining())
            }
            _ => plan.blamed(),
        };
        let code = if ruling.passes() { OK } else { OVER_LIMIT };
        let Some(claim) = claim else {
            return Some(DescriptorStatus { code, ..DescriptorStatus::default() });
        };
        let (budget, narrow) =
            (self.visit.policy().budget_of(claim), |n: u64| n.try_into().unwrap_or(u32::MAX));
        Some(DescriptorStatus {
            code,
            current_limit: Some(RateLimit {
                requests_per_unit: narrow(claim.limit),
                unit: unit(budget.window / SECOND),
                name: budget.name.clone(),
            }),
            limit_remaining: narrow(claim.remaining()),
            duration_until_reset: Some(Duration {
                seconds: claim.reset.unsigned_abs().div_ceil(SECOND.unsigned_abs()),
            }),
        })
    }
}
