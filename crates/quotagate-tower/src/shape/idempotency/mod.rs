//! Running a write once for each `Idempotency-Key`. The key is claimed in the database before the call,
//! and is only ever freed when it is certain that nothing was done.

mod fingerprint;
mod key;
pub(super) mod stored;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body::Body;
use quotagate_core::{Idempotency, Problem};
use quotagate_db::{Ending, Fingerprint, KeyState, RecordId, RecordKey, Ticket};
use quotagate_limiter::warn_rarely;

use self::fingerprint::Hasher;
use super::relay::Keeper;
use super::room::{Buffer, Room, Sender};
use super::{Shaper, work_on};
use crate::visit::Visit;

/// A request under a key, with a [`Hasher`] until its body has been read and a [`Fingerprint`] after.
pub(super) struct Asked<F = Hasher> {
    key: RecordKey,
    fingerprint: F,
    rules: Idempotency,
}

pub(super) enum Turn {
    First(Box<First>),
    Replay(Box<Response<Bytes>>),
}

/// The one request under its key that goes to the upstream.
pub(super) struct First {
    ticket: Ticket,
    key: RecordKey,
    rules: Idempotency,
    room: Arc<Room>,
    patience: Duration,
    /// The answer's head, unless it leaves the key free.
    head: Option<(StatusCode, HeaderMap)>,
}

impl Visit<'_> {
    pub(super) fn idempotent<B>(&self, rules: &Idempotency, request: &Request<B>) -> Result<Asked, Problem> {
        let sent = key::read(request.headers(), rules.max_key_length)?;
        let (key, owner) = key::scoped(&sent, self, request.headers());
        let fingerprint = Hasher::new(&sent, owner, request, &rules.ignore_headers);
        Ok(Asked { key, fingerprint, rules: rules.clone() })
    }
}

impl Asked {
    pub(super) fn with_body(self, body: &[u8]) -> Asked<Fingerprint> {
        Asked { key: self.key, fingerprint: self.fingerprint.finish(body), rules: self.rules }
    }
}

impl Asked<Fingerprint> {
    pub(super) async fn take_turn(self, shaper: &Shaper) -> Result<Turn, Problem> {
        let Self { key, fingerprint, rules } = self;
        let id = key.id();
        let records = shaper
            .records
            .as_ref()
            .ok_or_else(|| unavailable("This service keeps no idempotency records."))?;
        let state = records.claim(id, fingerprint, rules.keep).await.map_err(|error| {
            warn_rarely!(%error, "requests with an Idempotency-Key are turned away");
            unavailable("The key cannot be checked just now. The request was not carried out.")
        })?;
        match state {
            KeyState::Claimed(ticket) => {
                let room = Arc::clone(&shaper.room);
                Ok(Turn::First(Box::new(First {
                    ticket,
                    key,
                    rules,
                    room,
                    patience: Duration::ZERO,
                    head: None,
                })))
            }
            KeyState::Answered(answer) => {
                let replay =
                    work_on(answer.size(), move || stored::replay(key.decrypt(answer)?, &rules)).await?;
                Ok(Turn::Replay(Box::new(replay.ok_or_else(|| unknown(id))?)))
            }
            KeyState::Running => Err(unavailable("The first request with this key is still running.")),
            KeyState::Unknown => Err(unknown(id)),
            KeyState::OtherRequest => {
                let detail = "This key was used for another request. Use a new key for each.";
                Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "idempotency_key_reused", detail))
            }
        }
    }
}

fn unavailable(detail: &'static str) -> Problem {
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, "idempotency_unavailable", detail)
        .with_header(RETRY_AFTER, HeaderValue::from_static("1"))
}

fn unknown(id: RecordId) -> Problem {
    let detail = "The first request with this key may have been carried out, but its answer was not kept. \
                  Check before you send it again under a new key.";
    Problem::new(StatusCode::CONFLICT, "idempotency_outcome_unknown", detail).with("record", id.to_string())
}

impl First {
    /// Frees the key of a request that is refused after all.
    pub(super) async fn release(self) {
        self.ticket.end(Ending::Released).await;
    }

    /// From here on, the request may have been carried out.
    pub(super) fn sent(mut self, timeout: Duration) -> Self {
        self.ticket.mark_sent();
        Self { patience: timeout, ..self }
    }
}

impl Keeper for First {
    fn begin(&mut self, answer: Result<&Response<impl Body>, &Problem>) -> Option<Buffer> {
        // A gateway that failed behind this one knows no more than this one would.
        let is_lost = |status| matches!(status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT);
        match answer {
            Err(problem) if problem.code == Problem::UNREACHABLE || !is_lost(problem.status) => None,
            Err(problem) => {
                self.head = Some((problem.status, HeaderMap::new()));
                None
            }
            Ok(answer) if self.rules.releases(answer.status()) => None,
            Ok(answer) => {
                self.head = Some((answer.status(), answer.headers().clone()));
                let buffer = self.room.buffer(Sender::Upstream, answer.body(), self.room.limits.body);
                buffer.filter(|_| !is_lost(answer.status()) && !answer.status().is_informational())
            }
        }
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    async fn end(self, body: Option<Buffer>) {
        let Self { ticket, key, rules, room, head, .. } = self;
        let Some((status, headers)) = head else { return ticket.end(Ending::Released).await };
        let size = body.as_ref().map_or(0, |body| body.bytes.len());
        let prepare =
            move || key.encrypt(stored::prepare(status, headers, &body?.bytes, &rules, room.limits.body)?);
        let answer = work_on(size, prepare).await.ok().flatten();
        if answer.is_none() {
            warn_rarely!(%status, "an answer under an Idempotency-Key was not stored: its retries get 409");
        }
        ticket.end(answer.map_or(Ending::Unknown, Ending::Answered)).await;
    }
}
