//! A request whose charge depends on its body: read it, count its rows, claim its key, charge, and trim.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, TRAILER};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body::Body;
use quotagate_core::{
    Budget, Caller as _, Mode, Party, Plan, Pointer, Policy, Problem, Shaping, Verdict, WhenSpent,
    client_network,
};

use super::idempotency::Turn;
use super::room::{Buffer, Sender};
use super::rows::{self, Array};
use super::{remove_digests, work_on};
use crate::decide::Ruling;
use crate::gate::facts;
use crate::visit::Visit;

/// What came of reading a request.
#[derive(Default)]
pub(super) struct Intake {
    pub(super) dropped: u64,
    pub(super) turn: Option<Turn>,
}

/// A request that has been read, but not yet charged.
#[derive(Default)]
struct Examined {
    body: Option<Buffer>,
    arrays: Vec<(Pointer, Array)>,
    /// What a budget is asked for whose array is not among them.
    uncounted: u64,
    turn: Option<Turn>,
}

impl Examined {
    fn rows(&self, budget: &Budget) -> u64 {
        let array = self.arrays.iter().find(|(pointer, _)| budget.rows() == Some(pointer));
        array.map_or(self.uncounted, |(_, array)| array.rows)
    }
}

impl Visit<'_> {
    /// Charges `ruling`, which so far holds only a plan. A request that is rejected here is refunded,
    /// unless it is at fault for a body that had to be read: limits must bound that work. It pays for no rows.
    pub(super) async fn take_in<In: Body<Data = Bytes> + From<Bytes>>(
        &mut self,
        shaping: &Shaping,
        ruling: &mut Ruling,
        request: &mut Request<In>,
    ) -> Result<Intake, Box<Problem>> {
        let (limiter, policy) = (&self.gate.limiter, Arc::clone(&self.policy));
        let planned = std::mem::take(&mut ruling.decision.plan);
        let (mut without_rows, now) = (planned.clone(), limiter.now());
        without_rows.claims.retain(|claim| policy.budget_of(claim).rows().is_none());
        if limiter.foresees_refusal(&policy, &without_rows, now) {
            ruling.decision = limiter.charge(&policy, without_rows, now).await;
            if ruling.decision.plan.verdict() != Verdict::Pass {
                self.note_refusals(&ruling.decision.plan);
                return Ok(Intake::default());
            }
            // Quota came back in between.
            ruling.decision.receipt.take().iter_mut().for_each(|receipt| receipt.refund());
        }

        let had_body = !request.body().is_end_stream();
        let (examined, fault) = match self.examine(shaping, &planned, request).await {
            Ok(examined) => (examined, None),
            Err(problem) => {
                let was_read = had_body && request.body().is_end_stream();
                let is_counted = was_read && problem.status.is_client_error();
                (Examined::default(), Some(if is_counted { problem } else { problem.unsent() }))
            }
        };
        let tightest = self.tightest_trims(planned).await;
        let rows = |budget: &Budget| {
            let others = tightest
                .iter()
                .filter(|(trims, _)| trims.rows() == budget.rows() && trims.name != budget.name);
            others.map(|&(_, room)| room).fold(examined.rows(budget), u64::min)
        };
        let plan = {
            let party = self.caller.as_ref().map_or(Party::Anonymous, |caller| Party::SignedIn(caller));
            policy.plan_rows(&policy.classify(&facts(self, request)), party, rows)
        };
        ruling.decision = limiter.charge(&policy, plan, limiter.now()).await;
        self.note_refusals(&ruling.decision.plan);

        if let Some(problem) = fault {
            // The upstream has had no chance to turn a stranger away, so the item does not pay.
            if let Some(mut receipt) = ruling.decision.receipt.take_if(|_| !problem.is_unsent()) {
                receipt.answered(StatusCode::UNAUTHORIZED, &HeaderMap::new());
            }
            return Err(problem.into());
        }
        if ruling.decision.plan.verdict() != Verdict::Pass {
            if let Some(Turn::First(first)) = examined.turn {
                first.release().await;
            }
            return Ok(Intake::default());
        }
        Ok(put_back(examined, &policy, &ruling.decision.plan, request).await.map_err(Problem::unsent)?)
    }

    async fn examine<In: Body<Data = Bytes> + From<Bytes>>(
        &mut self,
        shaping: &Shaping,
        planned: &Plan,
        request: &mut Request<In>,
    ) -> Result<Examined, Problem> {
        let (policy, room) = (&self.policy, &self.gate.shaper.room);
        let has_body = !request.body().is_end_stream();
        let may_have_rows = has_body || !(request.method().is_safe() || request.method() == Method::DELETE);
        let budgets = planned.claims.iter().map(|claim| policy.budget_of(claim)).filter(|_| may_have_rows);
        // A shadow budget refuses nothing, not even a body that it cannot count.
        let arrays_of = |shadows: bool| {
            let chosen = budgets.clone().filter(|budget| (budget.when_spent == WhenSpent::Shadow) == shadows);
            let mut arrays: Vec<Pointer> = chosen.filter_map(Budget::rows).cloned().collect();
            arrays.sort();
            arrays.dedup();
            arrays
        };
        let (binding, mut shadowed) = (arrays_of(false), arrays_of(true));
        shadowed.retain(|array| !binding.contains(array));
        let asked = shaping.idempotency(policy).map(|rules| self.idempotent(rules, request)).transpose()?;
        if !binding.is_empty() {
            rows::check_head(&facts(self, request), request.headers(), &binding)?;
            // Without one, some frameworks would read the body as a form.
            request.headers_mut().entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }

        let mut examined = Examined { uncounted: may_have_rows.into(), ..Examined::default() };
        let sender = match &self.caller {
            Some(caller) => Sender::User(caller.user().to_owned()),
            None => {
                let network = |address| client_network(address, policy.ipv6_prefix()).0;
                Sender::Address(self.origin.address.map(network))
            }
        };
        let mut buffer = room.buffer(sender, request.body(), room.limits.body);
        if asked.is_none() && binding.is_empty() {
            let size = request.body().size_hint().exact().filter(|_| !shadowed.is_empty());
            if buffer.as_mut().zip(size).is_none_or(|(buffer, size)| buffer.reserve(size as usize).is_err()) {
                return Ok(examined);
            }
        }
        let buffer = buffer.ok_or_else(|| room.too_large())?;
        let body = buffer.fill(std::mem::replace(request.body_mut(), Bytes::new().into())).await?;

        let (body, arrays, asked) = work_on(body.bytes.len(), move || {
            let count = |pointer: Pointer| rows::count(&body.bytes, &pointer).map(|array| (pointer, array));
            let mut arrays = binding.into_iter().map(count).collect::<Result<Vec<_>, _>>()?;
            arrays.extend(shadowed.into_iter().flat_map(count));
            let asked = asked.map(|asked| asked.with_body(&body.bytes));
            Ok::<_, Problem>((body, arrays, asked))
        })
        .await??;
        if let Some(asked) = asked {
            examined.turn = Some(asked.take_turn(&self.gate.shaper).await?);
        }
        match examined.turn {
            Some(Turn::Replay(_)) => examined.uncounted = 0,
            _ => (examined.body, examined.arrays) = (Some(body), arrays),
        }
        Ok(examined)
    }

    /// For each array that several budgets count, the `trim` budget with the least room, and that room.
    /// The others are then asked only for the rows that it will let through.
    async fn tightest_trims(&mut self, mut plan: Plan) -> Vec<(Budget, u64)> {
        let (limiter, policy) = (&self.gate.limiter, &self.policy);
        let arrays: Vec<_> = plan.claims.iter().filter_map(|claim| policy.budget_of(claim).rows()).collect();
        plan.claims.retain_mut(|claim| {
            let sharing =
                arrays.iter().filter(|&&array| policy.budget_of(claim).rows() == Some(array)).count();
            std::mem::replace(&mut claim.mode, Mode::Peek) == Mode::Partial && sharing > 1
        });
        if plan.claims.is_empty() {
            return Vec::new();
        }
        let mut claims = limiter.charge(policy, plan, limiter.now()).await.plan.claims;
        claims.sort_by_key(|claim| (policy.budget_of(claim).rows(), claim.remaining()));
        claims.dedup_by_key(|claim| policy.budget_of(claim).rows());
        claims.iter().map(|claim| (policy.budget_of(claim).clone(), claim.remaining())).collect()
    }
}

/// Gives a request its body again, less the rows that were not granted.
async fn put_back<In: From<Bytes>>(
    Examined { body, arrays, turn, .. }: Examined,
    policy: &Policy,
    charged: &Plan,
    request: &mut Request<In>,
) -> Result<Intake, Problem> {
    let Some(mut body) = body else { return Ok(Intake { dropped: 0, turn }) };
    let shortened = |(pointer, array): (Pointer, Array)| {
        let own = charged.claims.iter().filter(|claim| policy.budget_of(claim).rows() == Some(&pointer));
        let kept = own.filter(|claim| claim.mode == Mode::Partial).map(|claim| claim.granted).min()?;
        (kept < array.rows).then_some((array, kept))
    };
    let kept: Vec<_> = arrays.into_iter().filter_map(shortened).collect();
    let dropped = kept.iter().map(|(array, kept)| array.rows - kept).sum();
    if dropped > 0 {
        remove_digests(request.headers_mut());
        body = work_on(body.bytes.len(), move || {
            rows::trim(&mut body.bytes, &kept);
            body
        })
        .await?;
    }
    let headers = request.headers_mut();
    headers.remove(TRAILER);
    if !body.bytes.is_empty() {
        headers.insert(CONTENT_LENGTH, body.bytes.len().into());
    }
    if turn.is_some() {
        // The stored answer must be readable here, and by a retry that accepts other codings.
        headers.insert(http::header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    *request.body_mut() = Bytes::from_owner(body).into();
    Ok(Intake { dropped, turn })
}
