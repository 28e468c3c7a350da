//! What is known of one request, from its arrival until its record is written.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, StatusCode};
use quotagate_core::{FORWARDED_FOR, Facts, Now, Origin, Policy};
use quotagate_limiter::warn_rarely;

use crate::gate::Gate;
use crate::identify::{Caller, Proof};
use crate::record::{Outcome, Trace};
use crate::request_id::RequestId;

/// One request's way through a [`Gate`]. Dropping it writes the request's record, so there is exactly
/// one however the request ends.
pub struct Visit<'g> {
    pub(crate) gate: &'g Gate,
    /// The policy whose budgets answer it.
    pub(crate) policy: Arc<Policy>,
    pub(crate) now: Now,
    pub(crate) origin: Origin,
    pub(crate) id: RequestId,
    pub(crate) cors_origin: Option<HeaderValue>,
    pub(crate) caller: Option<Caller>,
    pub(crate) proof: Proof,
    pub(crate) trace: Trace,
}

impl Gate {
    /// Starts the visit of a request from `peer`.
    #[inline]
    pub(crate) fn arrive(&self, peer: IpAddr, headers: &HeaderMap) -> Visit<'_> {
        let (policy, origin) = (self.limiter.policy(), self.trusted.origin(peer, headers));
        Visit {
            gate: self,
            now: self.limiter.now(),
            origin,
            id: RequestId::of(headers, origin.via_trusted_proxy),
            cors_origin: policy.cors_origin(headers),
            policy,
            caller: None,
            proof: Proof::None,
            trace: Trace::default(),
        }
    }

    /// Records a request from `peer` whose head could not be parsed.
    #[doc(hidden)]
    pub fn record_unreadable(&self, peer: IpAddr, status: StatusCode) {
        let mut visit = self.arrive(peer, &HeaderMap::new());
        visit.trace.outcome = Outcome::Denied;
        visit.finish(status);
    }
}

impl Visit<'_> {
    /// The facts that arrival gives: the client's address and the time.
    #[inline]
    pub fn facts<'a>(&self) -> Facts<'a> {
        Facts { address: self.origin.address, wall: self.now.wall, ..Facts::default() }
    }

    /// The policy that it is decided by.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// The request's id, which needs no escaping.
    pub fn request_id(&self) -> &str {
        self.id.as_str()
    }

    /// Who has signed in, once it is decided.
    pub fn caller(&self) -> Option<&Caller> {
        self.caller.as_ref()
    }

    /// Ends it with the answer's status. Without this call the record says 499: the caller hung up.
    #[inline]
    pub fn finish(mut self, status: StatusCode) {
        self.trace.status = Some(status);
    }

    pub(crate) fn warn_of_address(&self, peer: IpAddr, headers: &HeaderMap) {
        if self.trace.outcome == Outcome::Exempt {
        } else if self.origin.address.is_none() {
            warn_rarely!(%peer, "no readable client address in a trusted proxy's X-Forwarded-For: such requests share one counter");
        } else if !self.origin.via_trusted_proxy && headers.keys().any(|name| name == FORWARDED_FOR) {
            warn_rarely!(%peer, "X-Forwarded-For ignored: if this peer is your proxy, name it in --trust-proxy, or all its clients share one counter");
        }
    }
}
