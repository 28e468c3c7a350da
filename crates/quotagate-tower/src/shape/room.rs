//! The memory for bodies that are read whole. A body takes room as it arrives, so a slow sender holds
//! only what it has sent, and no sender can take it all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderValue, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use quotagate_core::Problem;
use quotagate_limiter::warn_rarely;

use super::ShapeLimits;

/// An answer this small always finds room: a crowd of senders must not cost a create its record.
const SMALL_ANSWER: usize = 64 << 10;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Sender {
    User(String),
    Address(Option<IpAddr>),
    Upstream,
}

pub(super) struct Room {
    pub(super) limits: ShapeLimits,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    anonymous: usize,
    by_sender: HashMap<Sender, usize>,
}

/// Why a buffer takes no more.
#[derive(Debug, PartialEq)]
pub(super) enum Full {
    Body,
    Room,
}

/// A body's bytes. Their room is free again when it is dropped.
pub(super) struct Buffer {
    pub(super) bytes: Vec<u8>,
    room: Arc<Room>,
    sender: Sender,
    held: usize,
    limit: usize,
}

impl Room {
    pub(super) fn new(limits: ShapeLimits) -> Arc<Self> {
        Arc::new(Self { limits, taken: Mutex::default() })
    }

    /// A buffer for `body`, unless that is known to have more than `limit` bytes.
    pub(super) fn buffer(self: &Arc<Self>, sender: Sender, body: &impl Body, limit: usize) -> Option<Buffer> {
        let hint = body.size_hint();
        let limit = hint.upper().unwrap_or(u64::MAX).min(limit as u64);
        let buffer = |limit| Buffer { bytes: Vec::new(), room: Arc::clone(self), sender, held: 0, limit };
        (hint.lower() <= limit).then(|| buffer(limit as usize))
    }

    /// One sender may have a quarter, and all anonymous ones half, but either at least one body.
    fn take(&self, sender: &Sender, held: usize, more: usize) -> bool {
        let share = |parts: usize| (self.limits.bodies / parts).max(self.limits.body);
        let mut taken = self.taken.lock();
        let own = taken.by_sender.get(sender).copied().unwrap_or(0) + more;
        let anonymous = taken.anonymous + if matches!(sender, Sender::Address(_)) { more } else { 0 };
        let fits = match sender {
            Sender::Upstream if held + more <= SMALL_ANSWER => true,
            Sender::Upstream => taken.total + more <= share(1) && own <= share(2),
            _ => taken.total + more <= share(1) && own <= share(4) && anonymous <= share(2),
        };
        if fits {
            (taken.total, taken.anonymous) = (taken.total + more, anonymous);
            taken.by_sender.insert(sender.clone(), own);
        }
        fits
    }

    fn give_back(&self, sender: &Sender, held: usize) {
        let mut taken = self.taken.lock();
        taken.total -= held;
        taken.anonymous -= if matches!(sender, Sender::Address(_)) { held } else { 0 };
        if taken.by_sender.get_mut(sender).is_some_and(|own| std::mem::replace(own, *own - held) == held) {
            taken.by_sender.remove(sender);
        }
    }

    pub(super) fn too_large(&self) -> Problem {
        let detail =
            format!("The request's body must be read, so it may have at most {} bytes.", self.limits.body);
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", detail)
    }
}

impl Buffer {
    /// Takes the room for `size` bytes in all.
    pub(super) fn reserve(&mut self, size: usize) -> Result<(), Full> {
        if size > self.limit {
            return Err(Full::Body);
        }
        if size > self.held {
            let wanted = size.max(self.held * 2).min(self.limit);
            if !self.room.take(&self.sender, self.held, wanted - self.held) {
                warn_rarely!("no memory is left for a body that must be read; see --body-memory");
                return Err(Full::Room);
            }
            self.held = wanted;
            self.bytes.reserve_exact(wanted - self.bytes.len());
        }
        Ok(())
    }

    pub(super) fn push(&mut self, piece: &[u8]) -> Result<(), Full> {
        self.reserve(self.bytes.len() + piece.len())?;
        self.bytes.extend_from_slice(piece);
        Ok(())
    }

    /// Reads a request's body to its end.
    pub(super) async fn fill(mut self, body: impl Body<Data = Bytes>) -> Result<Self, Problem> {
        let (room, mut body) = (Arc::clone(&self.room), pin!(body));
        let reading = async {
            while let Some(frame) = body.frame().await {
                let frame = frame
                    .map_err(|_| Problem::bad_request("The request's body is malformed or was cut off."))?;
                frame.data_ref().map_or(Ok(()), |piece| self.push(piece)).map_err(|full| match full {
                    Full::Body => room.too_large(),
                    Full::Room => {
                        let detail = "Too many large bodies are arriving just now.";
                        Problem::new(StatusCode::SERVICE_UNAVAILABLE, "body_memory_full", detail)
                            .with_header(RETRY_AFTER, HeaderValue::from_static("1"))
                    }
                })?;
            }
            Ok::<_, Problem>(())
        };
        tokio::time::timeout(room.limits.body_time, reading).await.map_err(|_| {
            let detail = format!("The request's body did not arrive within {:?}.", room.limits.body_time);
            Problem::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", detail)
        })??;
        Ok(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.held > 0 {
            self.room.give_back(&self.sender, self.held);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_sender_and_no_anonymous_crowd_takes_all_the_room() {
        let room = Room::new(ShapeLimits { body: 10, bodies: 40, ..ShapeLimits::default() });
        let hold = |sender| {
            let mut buffer = room.buffer(sender, &String::from("0123456789"), 10).unwrap();
            buffer.push(&[0; 10]).map(|()| buffer)
        };
        let address = |last| Sender::Address(Some([192, 0, 2, last].into()));
        let user = |name: &str| Sender::User(name.into());

        let first = hold(address(1)).unwrap();
        assert_eq!(hold(address(1)).err(), Some(Full::Room));
        let _second = hold(address(2)).unwrap();
        assert_eq!(hold(address(3)).err(), Some(Full::Room));
        let _users = [hold(user("ada")).unwrap(), hold(user("bob")).unwrap()];
        assert_eq!(hold(user("eve")).err(), Some(Full::Room));
        assert!(hold(Sender::Upstream).is_ok());
        drop(first);
        assert!(hold(address(1)).is_ok());
    }
}
