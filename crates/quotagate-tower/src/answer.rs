//! What the caller is told of a ruling.

use bytes::Bytes;
use http::{HeaderMap, Response};

use crate::decide::Ruling;
use crate::request_id::REQUEST_ID;
use crate::visit::Visit;

impl Visit<'_> {
    /// The answer to a request that may not go on. A spent budget wins over a 401 or 403.
    #[inline]
    pub fn refusal(&self, ruling: &Ruling) -> Option<Response<Bytes>> {
        let denied = || Some(ruling.denial.as_ref()?.problem().into_response(self.request_id()));
        self.policy.refusal(&ruling.decision.plan, self.request_id()).or_else(denied)
    }

    /// Adds the limit headers, CORS and the request's id to an answer: the gateway's `own`, or the
    /// upstream's.
    #[inline]
    pub fn write_headers(&mut self, ruling: &Ruling, own: bool, answer: &mut HeaderMap) {
        let decision = &ruling.decision;
        self.policy.write_limit_headers(&decision.plan, decision.backend, decision.now, answer);
        if let Some(origin) = self.cors_origin.take() {
            self.policy.write_cors_headers(origin, own, answer);
        }
        answer.insert(REQUEST_ID, self.id.0.clone());
    }
}
