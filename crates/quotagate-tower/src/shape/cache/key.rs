//! Which requests may share an answer. A key is everything that the upstream is told of who asks and
//! where, spelled out in full: no hash of it can collide with another caller's.

use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use quotagate_core::{Caching, Caller as _};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::identify::{Proof, cookies, credentials};
use crate::visit::Visit;

pub(super) type Key = SmallVec<[u8; 256]>;

/// An application may take its callers from any field. One with such a word in its name likely does.
const CREDENTIAL_WORDS: [&str; 12] = [
    "auth",
    "token",
    "key",
    "secret",
    "session",
    "cookie",
    "credential",
    "signature",
    "jwt",
    "passw",
    "cert",
    "user",
];

pub(super) fn write(key: &mut Key, label: &str, value: &[u8]) {
    for part in [label.as_bytes(), value] {
        key.extend_from_slice(&(part.len() as u32).to_le_bytes());
        key.extend_from_slice(part);
    }
}

/// The key of an answer that varies by `names`.
pub(super) fn variant(key: &[u8], names: &[HeaderName], request: &HeaderMap) -> Key {
    let mut variant = Key::from(key);
    for name in names {
        write(&mut variant, "", name.as_ref());
        request.get_all(name).iter().for_each(|line| write(&mut variant, "=", line.as_bytes()));
    }
    variant
}

/// Whether a `name=value` pair is one of these cookies, and could be read as no other.
pub(super) fn is_harmless(pair: &[u8], names: &[String]) -> bool {
    let mut parts = pair.trim_ascii().splitn(2, |&byte| byte == b'=');
    let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let hides_another = value.contains(&b'=') && value.iter().any(|byte| b", \t".contains(byte));
    names.iter().any(|own| own.as_bytes() == name) && !hides_another
}

/// Whether a framework could route by a field, or build its links from it, as by `X-Original-URL`.
fn tells_of_the_target(name: &str) -> bool {
    name == "forwarded"
        || name.starts_with("x-forwarded-")
        || name.starts_with('x') && ["host", "url", "uri", "scheme"].iter().any(|end| name.ends_with(end))
}

impl Visit<'_> {
    /// Writes a request's key, and says whether it has directives or validators. `None` bypasses the cache.
    pub(super) fn write_cache_key(
        &self,
        rules: &Caching,
        uri: &Uri,
        headers: &HeaderMap,
        key: &mut Key,
    ) -> Option<bool> {
        write(key, uri.path(), uri.query().unwrap_or_default().as_bytes());
        let authority = uri.authority().map(|authority| authority.as_str().as_bytes());
        let hosts = headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
        for host in authority.into_iter().chain(hosts.filter(|&host| Some(host) != authority)) {
            write(key, "host", host);
        }
        if let Some(caller) = &self.caller {
            write(key, "user", caller.user().as_bytes());
            caller.key().inspect(|id| write(key, "key", id.as_bytes()));
            caller.roles().for_each(|role| write(key, "role", role.as_bytes()));
            caller.scopes().iter().for_each(|scope| write(key, "scope", scope.as_bytes()));
        }
        let mut is_particular = false;
        for (name, value) in headers {
            match name.as_str() {
                "host" | "accept" | "accept-encoding" | "user-agent" | "sec-fetch-user"
                | "x-forwarded-for" => {}
                "cache-control" | "pragma" | "if-none-match" | "if-modified-since" => is_particular = true,
                "range" | "if-range" | "if-match" | "if-unmodified-since" | "upgrade" => return None,
                "cookie" => self.write_cookies(rules, value, key)?,
                // The key's id stands for it.
                _ if self.proof == Proof::Key && credentials::key_in(name, value).is_some() => {}
                text if self.was_verified(name) => write(key, text, &Sha256::digest(value.as_bytes())),
                _ if self.may_name_a_caller(name) => return None,
                text if tells_of_the_target(text) => write(key, text, value.as_bytes()),
                _ => {}
            }
        }
        Some(is_particular)
    }

    fn write_cookies(&self, rules: &Caching, line: &HeaderValue, key: &mut Key) -> Option<()> {
        let sessions = self.policy.identity().verify.as_ref().map_or(&[][..], |verify| &verify.cookies);
        for pair in line.as_bytes().split(|&byte| byte == b';').filter(|pair| !pair.trim_ascii().is_empty()) {
            if cookies::could_be(pair.trim_ascii(), sessions) {
                (self.proof == Proof::Verify)
                    .then(|| write(key, COOKIE.as_str(), &Sha256::digest(pair.trim_ascii())))?;
            } else if !is_harmless(pair, &rules.ignore_cookies) {
                return None;
            }
        }
        Some(())
    }

    fn was_verified(&self, name: &HeaderName) -> bool {
        let sources = self.policy.identity();
        match self.proof {
            Proof::None | Proof::Key => false,
            Proof::Jwt => name == AUTHORIZATION,
            Proof::Verify => sources.verify.as_ref().is_some_and(|verify| verify.headers.contains(name)),
            Proof::Proxy => sources.header.as_ref().is_some_and(|names| names.all().any(|own| own == name)),
        }
    }

    fn may_name_a_caller(&self, name: &HeaderName) -> bool {
        let sources = self.policy.identity();
        let tokens = sources.verify.iter().flat_map(|verify| &verify.headers);
        let mut named = tokens.chain(sources.header.iter().flat_map(|names| names.all()));
        // The gateway's own fields are taken out before the upstream sees them.
        !crate::is_gateway_field(name.as_str())
            && (CREDENTIAL_WORDS.iter().any(|word| name.as_str().contains(word))
                || named.any(|own| credentials::reads_as(name, own)))
    }
}
