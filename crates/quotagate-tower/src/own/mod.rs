//! The paths under `/_quotagate/`, which the gateway answers itself and the upstream never sees.

mod routes;

use std::pin::Pin;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use quotagate_core::{Auth, Facts, same_field_name};

use crate::built_in::BuiltIn;
use crate::identify::cookies;

/// The policy of the paths under `/_quotagate/`.
///
/// Revoking has a budget apart, so that whoever holds a leaked key cannot keep it from being revoked.
pub const OWN_RULES: &str = r#"
[budget.quotagate]
except = ["DELETE /_quotagate/key", "/_quotagate/account/{*rest}"]
per = "key"
limit = 120
window = "1m"

[budget.quotagate-pages]
match = "/_quotagate/account/{*rest}"
per = "address"
limit = 600
window = "1m"

[budget.quotagate-revoke]
match = "DELETE /_quotagate/key"
per = "key"
limit = 120
window = "1m"

[[route]]
match = "/_quotagate/{*rest}"
auth = "required"
"#;

/// The cookies of the account page and of the console.
pub const PAGE_COOKIES: [&str; 2] = ["quotagate_account", "quotagate_console"];

/// Answers further paths under `/_quotagate/`. Its requests are counted by their address and recorded
/// with their path, and it checks their credentials itself.
pub trait Pages: Send + Sync + 'static {
    /// Whether it has a page at this path.
    fn has(&self, path: &str) -> bool;

    /// Answers a request, whose body is at most 64 KiB. Its extensions hold its
    /// [`Origin`](quotagate_core::Origin), and `X-Request-Id` is the gateway's.
    fn answer(&self, request: Request<Bytes>) -> Pin<Box<dyn Future<Output = Response<Bytes>> + Send + '_>>;
}

pub(crate) struct OwnRoutes {
    budgets: BuiltIn,
    pub(crate) pages: Option<Box<dyn Pages>>,
}

impl OwnRoutes {
    pub(crate) fn new() -> Self {
        Self { budgets: BuiltIn::new(OWN_RULES), pages: None }
    }

    /// A browser sends the pages' cookies only to the pages, but another client may send them anywhere.
    #[inline]
    pub(crate) fn remove_cookies(&self, headers: &mut HeaderMap) {
        let is_ours = |pair: &[u8]| PAGE_COOKIES.iter().any(|name| pair.starts_with(name.as_bytes()));
        if self.pages.is_some() && cookies::pairs(headers).any(is_ours) {
            cookies::keep(headers, |pair| !is_ours(pair));
        }
    }

    /// Whether any reading of a request lies under `/_quotagate/`.
    #[inline]
    pub(crate) fn claims(&self, facts: &Facts) -> bool {
        let rewrites = |name: &http::HeaderName| {
            ["x-original-url", "x-rewrite-url"].iter().any(|usual| same_field_name(name.as_str(), usual))
        };
        (may_spell_prefix(facts.path) || facts.headers.is_some_and(|headers| headers.keys().any(rewrites)))
            && self.budgets.limiter.policy().classify(facts).auth() == Auth::Required
    }
}

/// Whether the path holds `_q`, perhaps percent-encoded once or twice. Nearly none does.
#[inline]
fn may_spell_prefix(path: &str) -> bool {
    let path = path.as_bytes();
    (0..path.len()).any(|at| {
        matches!(
            path[at..],
            [b'_', b'q' | b'Q' | b'%', ..] | [b'%', b'5' | b'%', ..] | [b'%', b'2', b'5' | b'%', ..]
        )
    })
}
