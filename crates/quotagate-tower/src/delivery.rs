//! Handing a request to the upstream, and giving its charges back if it is never sent.
//!
//! Most requests have no receipt. One is made from the charged plan only when the call has failed, or
//! has to wait for a connection, during which its caller may hang up.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Request;
use quotagate_limiter::Receipt;

use crate::decide::Ruling;
use crate::visit::Visit;

/// What the upstream call of an admitted request needs to know.
#[derive(Clone, Copy, Debug)]
pub struct Admission<'a> {
    /// How long the upstream may take to start its answer.
    pub timeout: Duration,
    is_sent: &'a OnceLock<Arc<AtomicBool>>,
}

impl Admission<'_> {
    /// Says that the request must wait for a connection. Set the flag before sending it: a caller who
    /// hangs up before that gets the charges back.
    pub fn wait_for_connection(&self) -> Arc<AtomicBool> {
        Arc::clone(self.is_sent.get_or_init(Arc::default))
    }
}

impl Visit<'_> {
    /// Starts the upstream call. The receipt, if there is one, must be settled with the call's result.
    #[inline]
    pub(crate) fn call_upstream<In, Call>(
        &self,
        ruling: &mut Ruling,
        request: Request<In>,
        upstream: impl FnOnce(Request<In>, Admission) -> Call,
    ) -> (Call, Option<Receipt>) {
        let is_sent = OnceLock::new();
        let call = upstream(request, Admission { timeout: ruling.timeout, is_sent: &is_sent });
        if let Some(is_sent) = is_sent.into_inner() {
            self.receipt(ruling).undelivered_until(is_sent);
        }
        ruling.call_has_receipt = ruling.decision.receipt.is_some();
        (call, ruling.decision.receipt.take())
    }

    /// Gives back the charges of a request that was never sent, and leaves them out of its limit headers.
    #[cold]
    pub(crate) async fn refund_unsent(&self, ruling: &mut Ruling) {
        if !ruling.call_has_receipt {
            let receipt = self.receipt(ruling);
            receipt.undelivered();
            receipt.settled().await;
        }
        for claim in &mut ruling.decision.plan.claims {
            if self.policy.budget_of(claim).gives_back_unsent() {
                claim.used = claim.used.saturating_sub(std::mem::take(&mut claim.granted));
            }
        }
    }

    fn receipt<'r>(&self, ruling: &'r mut Ruling) -> &'r mut Receipt {
        let decision = &mut ruling.decision;
        decision.receipt.get_or_insert_with(|| self.gate.limiter.receipt_for(&self.policy, &decision.plan))
    }
}
