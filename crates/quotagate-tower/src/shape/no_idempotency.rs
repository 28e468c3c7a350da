//! Idempotency without the feature `sql`: with nowhere to keep a record, no keyed request may run.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body::Body;
use quotagate_core::{Idempotency, Problem};

use super::Shaper;
use super::relay::Keeper;
use super::room::Buffer;
use crate::visit::Visit;

#[allow(dead_code, reason = "no request gets a turn")]
pub(super) enum Turn {
    First(Never),
    Replay(Box<Response<Bytes>>),
}

pub(super) enum Never {}

impl Visit<'_> {
    pub(super) fn idempotent<B>(&self, _: &Idempotency, _: &Request<B>) -> Result<Never, Problem> {
        let detail = "This service keeps no idempotency records.";
        Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "idempotency_unavailable", detail))
    }
}

impl Never {
    pub(super) fn with_body(self, _: &[u8]) -> Self {
        self
    }

    pub(super) async fn take_turn(self, _: &Shaper) -> Result<Turn, Problem> {
        match self {}
    }

    pub(super) async fn release(self) {}

    pub(super) fn sent(self, _: Duration) -> Self {
        self
    }
}

impl Keeper for Never {
    fn begin(&mut self, _: Result<&Response<impl Body>, &Problem>) -> Option<Buffer> {
        match *self {}
    }

    fn patience(&self) -> Duration {
        match *self {}
    }

    async fn end(self, _: Option<Buffer>) {}
}
