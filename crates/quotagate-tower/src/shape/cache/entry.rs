//! One stored answer. The rules of RFC 9111 are applied when it is stored, so a plain hit only compares
//! two times.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{
    AGE, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, DATE, ETAG, EXPIRES, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    LAST_MODIFIED, PRAGMA,
};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_cache_semantics::{BeforeRequest, CacheOptions, CachePolicy};
use quotagate_core::{Micros, Now, SECOND};

use super::Terms;
use super::writes::Version;
use crate::shape::{CACHE, is_momentary};

pub(super) struct Entry {
    pub(super) version: Version,
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
    rules: CachePolicy,
    received: Now,
    /// How old it was when it came, and how long it stays fresh from then.
    first_age: Micros,
    lifetime: Micros,
}

fn system_time(wall: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(wall.unsigned_abs())
}

/// The named fields alone. Directives are put in lower case, in which alone the library knows them.
fn fields(headers: &HeaderMap, names: &[HeaderName]) -> HeaderMap {
    let lines = headers.iter().filter(|(name, _)| names.contains(name));
    let copy = |(name, value): (&HeaderName, &HeaderValue)| {
        let text = value.to_str().unwrap_or("no-store");
        let text =
            if name == CACHE_CONTROL || name == PRAGMA { text.to_ascii_lowercase() } else { text.into() };
        Some((name.clone(), text.try_into().ok()?))
    };
    lines.filter_map(copy).collect()
}

fn directives(request: &HeaderMap) -> Request<()> {
    let mut bare = Request::new(());
    *bare.headers_mut() = fields(request, &[CACHE_CONTROL, PRAGMA]);
    bare
}

impl Entry {
    /// An entry that still lacks its body, if the answer may be reused.
    pub(super) fn of<B>(
        answer: &Response<B>,
        (request, terms): (&HeaderMap, Terms),
        (shared, version): (bool, Version),
        received: Now,
    ) -> Option<Self> {
        let (request, time) = (directives(request), system_time(received.wall));
        let judge = |answer: &_| {
            CachePolicy::new_options(
                &request,
                answer,
                time,
                CacheOptions { shared, ..CacheOptions::default() },
            )
        };
        let mut bare = Response::new(());
        *bare.status_mut() = answer.status();
        *bare.headers_mut() = fields(answer.headers(), &[CACHE_CONTROL, PRAGMA, EXPIRES, DATE, AGE]);
        judge(&bare).is_storable().then_some(())?;

        let says = |name, word: &str| {
            bare.headers()
                .get_all(name)
                .iter()
                .any(|line| line.to_str().is_ok_and(|line| line.contains(word)))
        };
        let has_lifetime = says(CACHE_CONTROL, "max-age")
            || (shared && says(CACHE_CONTROL, "s-maxage"))
            || says(EXPIRES, "")
            || says(PRAGMA, "no-cache");
        if !has_lifetime {
            let seconds = terms.max_age.unsigned_abs().div_ceil(SECOND.unsigned_abs());
            bare.headers_mut().append(CACHE_CONTROL, format!("max-age={seconds}").try_into().ok()?);
        }
        let rules = judge(&bare);
        let micros = |length: Duration| Micros::try_from(length.as_micros()).unwrap_or(Micros::MAX);
        let (first_age, lifetime) = (micros(rules.age(time)), micros(rules.time_to_live(time)));
        (lifetime > 0 && first_age < Micros::MAX).then_some(())?;

        // The values are copied, or each would keep the connection's whole read buffer alive.
        let mut headers = HeaderMap::with_capacity(answer.headers().len() + 12);
        for (name, value) in answer.headers().iter().filter(|(name, _)| !is_momentary(name)) {
            headers.append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?);
        }
        headers.insert(CACHE, HeaderValue::from_static("HIT"));
        Some(Self {
            version,
            status: answer.status(),
            headers,
            body: Bytes::new(),
            rules,
            received,
            first_age,
            lifetime,
        })
    }

    pub(super) fn with_body(self, body: &[u8]) -> Self {
        Self { body: Bytes::copy_from_slice(body), ..self }
    }

    pub(super) fn size(&self) -> usize {
        let text = self.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        self.body.len() + 2 * text.sum::<usize>() + 128 * self.headers.capacity()
    }

    /// The answer to a request, if it is fresh enough for that.
    pub(super) fn answer(&self, request: &HeaderMap, terms: Terms, now: Micros) -> Option<Response<Bytes>> {
        let kept_for = (now - self.received.steady).max(0);
        if kept_for >= self.lifetime.min(terms.max_age)
            || terms.is_particular && !self.satisfies(request, kept_for)
        {
            return None;
        }
        let mut answer = Response::new(self.body.clone());
        (*answer.status_mut(), *answer.headers_mut()) = (self.status, self.headers.clone());
        answer.headers_mut().insert(AGE, (self.first_age.saturating_add(kept_for) / SECOND).into());
        if terms.is_particular && self.is_known_to(request) {
            (*answer.status_mut(), *answer.body_mut()) = (StatusCode::NOT_MODIFIED, Bytes::new());
            answer.headers_mut().remove(CONTENT_TYPE);
        } else if terms.is_head && !self.body.is_empty() {
            answer.headers_mut().insert(CONTENT_LENGTH, self.body.len().into());
            *answer.body_mut() = Bytes::new();
        }
        Some(answer)
    }

    fn satisfies(&self, request: &HeaderMap, kept_for: Micros) -> bool {
        let now = system_time(self.received.wall + kept_for);
        matches!(self.rules.before_request(&directives(request), now), BeforeRequest::Fresh(_))
    }

    /// Whether the request's validator names this very answer.
    fn is_known_to(&self, request: &HeaderMap) -> bool {
        fn opaque(tag: &[u8]) -> &[u8] {
            tag.trim_ascii().strip_prefix(b"W/").unwrap_or(tag.trim_ascii())
        }
        let own = self.headers.get(ETAG).map(|tag| opaque(tag.as_bytes()));
        let mut tags =
            request.get_all(IF_NONE_MATCH).iter().flat_map(|line| line.as_bytes().split(|&c| c == b','));
        self.status == StatusCode::OK
            && match request.get(IF_MODIFIED_SINCE).filter(|_| !request.contains_key(IF_NONE_MATCH)) {
                Some(since) => self.headers.get(LAST_MODIFIED) == Some(since),
                None => tags.any(|tag| tag == b"*" || Some(opaque(tag)) == own),
            }
    }
}
