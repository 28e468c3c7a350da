//! Letting a page's scripts read the gateway's answers and the limit headers.

use std::collections::BTreeSet;

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ORIGIN,
    VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::HeaderStyles;
use super::headers::{BACKEND, RATELIMIT, RATELIMIT_POLICY, TRIO};
use crate::policy::{Budget, Policy};

/// The names of all the fields that the gateway may add to an answer.
pub(crate) fn exposed_headers(styles: HeaderStyles, budgets: &[Budget]) -> HeaderValue {
    let mut names = vec![BACKEND];
    if styles.has(HeaderStyles::IETF) {
        names.extend([RATELIMIT, RATELIMIT_POLICY]);
    }
    if styles.has(HeaderStyles::TRIO) {
        names.extend(TRIO.clone());
    }
    if styles.has(HeaderStyles::X_RATELIMIT) {
        names.extend(
            budgets.iter().flat_map(|budget| super::BudgetHeaders::new(budget).x_ratelimit().clone()),
        );
    }
    let names: BTreeSet<&str> =
        names.iter().map(HeaderName::as_str).chain(["retry-after", "x-request-id"]).collect();
    HeaderValue::try_from(Vec::from_iter(names).join(", ")).unwrap_or(HeaderValue::from_static("*"))
}

impl Policy {
    /// The request's `Origin`, if it is one of `cors_origins`.
    #[inline]
    pub fn cors_origin(&self, request: &HeaderMap) -> Option<HeaderValue> {
        self.cors_origins.first()?;
        let origin = request.get(ORIGIN)?;
        let listed = self
            .cors_origins
            .iter()
            .any(|allowed| allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
        let any =
            || self.cors_origins.iter().any(|allowed| allowed == "*").then(|| HeaderValue::from_static("*"));
        listed.then(|| origin.clone()).or_else(any)
    }

    /// Exposes the limit headers to an allowed origin. Whether it may read an upstream's answer at all
    /// is the upstream's business; the gateway only allows its `own` answers.
    pub fn write_cors_headers(&self, origin: HeaderValue, own: bool, answer: &mut HeaderMap) {
        answer.append(ACCESS_CONTROL_EXPOSE_HEADERS, self.exposed.clone());
        if own {
            if origin != "*" {
                answer.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
            }
            answer.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            answer.append(VARY, HeaderValue::from_static("Origin"));
        }
    }
}
