//! What is known of a request.

use std::borrow::Cow;
use std::net::IpAddr;

use http::HeaderMap;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};

use crate::time::Micros;

/// A request as a policy sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts<'a> {
    /// The method.
    pub method: &'a str,
    /// The path as it was sent.
    pub path: &'a str,
    /// The query, without its `?`.
    pub query: &'a str,
    /// The host, perhaps with a port. If it is empty, the request meets every budget's `hosts`.
    pub host: &'a str,
    /// The client's address.
    pub address: Option<IpAddr>,
    /// The header fields, for method overrides and preflights.
    pub headers: Option<&'a HeaderMap>,
    /// The Unix time, at which a `query_span` with no end ends.
    pub wall: Micros,
}

impl<'a> Facts<'a> {
    /// A request with a method, a path with or without a query, and an address.
    #[inline]
    pub fn new(method: &'a str, target: &'a str, address: Option<IpAddr>) -> Self {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Self { method, path, query, address, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_preflight(&self) -> bool {
        let asks = |headers: &HeaderMap| {
            headers.contains_key(ORIGIN) && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
        };
        // With an override, the upstream would run another method for a caller who has not signed in.
        self.method == "OPTIONS"
            && self.headers.is_some_and(asks)
            && super::Readings::of(self).methods.each().count() == 1
    }

    /// The decoded values of a query parameter, under every spelling that some framework takes for its
    /// name: in any case, percent-encoded, with `[]`, or after a `;`.
    pub(crate) fn parameter_values(&self, name: &str) -> impl Iterator<Item = Cow<'a, str>> {
        let pairs = self.query.split(';').flat_map(|part| form_urlencoded::parse(part.as_bytes()));
        let is_name = move |sent: &str| {
            let sent = sent.trim();
            sent.split_at_checked(name.len()).is_some_and(|(head, tail)| {
                head.eq_ignore_ascii_case(name) && (tail.is_empty() || tail.starts_with('['))
            })
        };
        pairs.filter(move |(sent, _)| is_name(sent)).map(|(_, value)| value)
    }
}
