//! Who is calling. An API key comes first, then a JWT, the verify URL, and a trusted proxy's word.

mod caller;
pub(crate) mod cookies;
pub(crate) mod credentials;
mod profile;
#[cfg_attr(not(feature = "identity"), path = "no_tokens.rs")]
mod tokens;

use std::sync::Arc;

use http::HeaderMap;
use quotagate_core::{FactNames, Facts, Plan, Policy};
use quotagate_limiter::warn_rarely;

pub use self::caller::Caller;
use self::credentials::Found;
pub use self::profile::Profile;
use self::tokens::Tokens;
pub use self::tokens::check_identity;

/// What came of looking at a request's credentials.
pub(crate) enum Identity {
    Anonymous,
    SignedIn(Caller, Proof),
    /// A token that signs no one in, and a sentence that says why.
    Wrong(&'static str),
    /// Credentials of which the upstream might choose another than the gateway.
    Ambiguous,
    /// The source that would know cannot be reached.
    Unavailable,
    /// The address has sent too many wrong credentials for one more to be checked.
    Unchecked(Arc<RefusedCheck>),
}

/// The built-in budget's refusal of a call to the verify URL.
pub(crate) struct RefusedCheck {
    pub(crate) policy: Arc<Policy>,
    pub(crate) plan: Plan,
}

/// What a caller signed in with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Proof {
    None,
    #[cfg_attr(not(feature = "sql"), allow(dead_code))]
    Key,
    Jwt,
    Verify,
    Proxy,
}

/// What a source says of a token or cookie.
#[derive(Clone)]
enum Finding {
    Valid(Arc<Profile>),
    Wrong(&'static str),
    Unavailable,
    #[cfg_attr(not(feature = "identity"), allow(dead_code))]
    Unchecked(Arc<RefusedCheck>),
}

#[derive(Default)]
pub(crate) struct Identifier {
    #[cfg(feature = "sql")]
    pub(crate) directory: Option<quotagate_db::Directory>,
    pub(crate) tokens: Tokens,
}

impl Identifier {
    /// The identity, unless the policy's sources must be asked.
    #[inline]
    pub(crate) fn at_once(&self, policy: &Policy, facts: &Facts) -> Option<Identity> {
        let (Some(headers), sources) = (facts.headers, policy.identity()) else {
            return Some(Identity::Anonymous);
        };
        match if self.has_keys() { credentials::key(headers) } else { Found::None } {
            Found::None => sources.is_empty().then_some(Identity::Anonymous),
            Found::One(secret)
                if sources.is_empty() || !credentials::has_token_besides_key(sources, headers) =>
            {
                Some(self.by_key(&secret, facts.wall / 1000))
            }
            _ => Some(Identity::Ambiguous),
        }
    }

    pub(crate) async fn ask_sources(
        &self,
        policy: &Arc<Policy>,
        facts: &Facts<'_>,
        trusted: bool,
    ) -> Identity {
        let (Some(headers), sources) = (facts.headers, policy.identity()) else { return Identity::Anonymous };
        let Ok(tokens) = credentials::tokens(sources, headers) else { return Identity::Ambiguous };
        if let (Some(source), Some(jwt)) = (&sources.jwt, tokens.jwt) {
            return self.conclude(self.tokens.check_jwt(source, jwt, facts.wall).await, Proof::Jwt);
        }
        if let Some(source) = &sources.verify {
            let (has_token, mut sent) = (!tokens.to_verify.is_empty(), tokens.to_verify);
            sent.extend(cookies::select(headers, &source.cookies).map(|line| (http::header::COOKIE, line)));
            if !sent.is_empty() {
                match self.tokens.verify(source, policy, sent, facts).await {
                    // A browser goes on sending a cookie after its session has ended.
                    Finding::Wrong(_) if !has_token => {}
                    finding => return self.conclude(finding, Proof::Verify),
                }
            }
        }
        sources.header.as_ref().map_or(Identity::Anonymous, |names| self.by_proxy(names, headers, trusted))
    }

    fn by_proxy(&self, names: &FactNames<http::HeaderName>, headers: &HeaderMap, trusted: bool) -> Identity {
        if !names.user.iter().filter_map(|name| headers.get(name)).any(|user| !user.is_empty()) {
            return Identity::Anonymous;
        }
        if !trusted {
            warn_rarely!("[identity.header] ignored: if this peer is your proxy, name it in --trust-proxy");
            return Identity::Anonymous;
        }
        // A proxy that appends has let its client's own line through.
        if names.all().any(|name| headers.get_all(name).iter().nth(1).is_some()) {
            return Identity::Ambiguous;
        }
        let stated = |name: &_| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).into());
        self.conclude(Profile::read(names, stated), Proof::Proxy)
    }

    fn conclude(&self, finding: Finding, proof: Proof) -> Identity {
        match finding {
            Finding::Valid(profile) => self.signed_in(profile, proof),
            Finding::Wrong(why) => Identity::Wrong(why),
            Finding::Unavailable => Identity::Unavailable,
            Finding::Unchecked(refused) => Identity::Unchecked(refused),
        }
    }
}

#[cfg(feature = "sql")]
impl Identifier {
    #[inline]
    pub(crate) fn has_keys(&self) -> bool {
        self.directory.is_some()
    }

    #[inline]
    fn by_key(&self, secret: &[u8], now_ms: i64) -> Identity {
        use quotagate_db::Rejection;

        match self.directory.as_ref().map(|directory| directory.authenticate(secret, now_ms)) {
            Some(Ok(key)) => Identity::SignedIn(key.into(), Proof::Key),
            Some(Err(Rejection::Expired)) => Identity::Wrong("The key has expired."),
            Some(Err(Rejection::Revoked)) => Identity::Wrong("The key was revoked."),
            Some(Err(Rejection::Unknown)) | None => Identity::Wrong("The key is not known."),
        }
    }

    pub(crate) fn signed_in(&self, profile: Arc<Profile>, proof: Proof) -> Identity {
        let settings = self.directory.as_ref().and_then(|directory| directory.user(&profile.user));
        Identity::SignedIn(Caller::from(profile).with_settings(settings), proof)
    }
}

#[cfg(not(feature = "sql"))]
impl Identifier {
    pub(crate) fn has_keys(&self) -> bool {
        false
    }

    fn by_key(&self, _secret: &[u8], _now_ms: i64) -> Identity {
        Identity::Anonymous
    }

    pub(crate) fn signed_in(&self, profile: Arc<Profile>, proof: Proof) -> Identity {
        Identity::SignedIn(profile.into(), proof)
    }
}
