//! Which requests may share an answer. A key is everything that the upstream is told of who asks and
//! where, spelled out in full: no hash of it can collide with another caller's.

use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use quotagate_core::{Caching, Caller as _};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::identify::{Proof, cookies, credentials};
use crate::shape::request_headers;
use crate::visit::Visit;

pub(super) type Key = SmallVec<[u8; 256]>;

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
        // No header's name starts with a colon, so a client cannot send one that passes for these.
        if let Some(caller) = &self.caller {
            write(key, ":user", caller.user().as_bytes());
            caller.key().inspect(|id| write(key, ":key", id.as_bytes()));
            caller.roles().for_each(|role| write(key, ":role", role.as_bytes()));
            caller.scopes().iter().for_each(|scope| write(key, ":scope", scope.as_bytes()));
        }
        // An entry that was stored while a header was ignored must not outlive that setting.
        let ignored_headers = rules.ignore_headers.iter().map(HeaderName::as_str);
        for name in ignored_headers.chain(rules.ignore_cookies.iter().map(String::as_str)) {
            write(key, ":ignored", name.as_bytes());
        }
        // No list of harmless headers can hide these.
        let mut is_particular = false;
        for (name, value) in headers {
            match name.as_str() {
                "cache-control" | "pragma" | "if-none-match" | "if-modified-since" => is_particular = true,
                "range" | "if-range" | "if-match" | "if-unmodified-since" | "upgrade" => return None,
                "cookie" => self.write_cookies(rules, value, key)?,
                _ if self.is_api_key(name, value) => {}
                text if self.was_verified(name) => write(key, text, &Sha256::digest(value.as_bytes())),
                _ if self.is_identity_header(name) => return None,
                _ => {}
            }
        }
        for (name, value) in request_headers::significant(headers, &rules.ignore_headers) {
            match name.as_str() {
                "host" | "cookie" | "if-none-match" | "if-modified-since" => {}
                _ if self.is_api_key(name, value) || self.was_verified(name) => {}
                // The upstream may revoke it at any time, and the gateway would not know.
                _ if request_headers::looks_like_credential(name) => return None,
                text => write(key, text, &request_headers::significant_part(name, value)),
            }
        }
        Some(is_particular)
    }

    /// Whether a line holds the caller's API key, for which the key's id stands.
    fn is_api_key(&self, name: &HeaderName, value: &HeaderValue) -> bool {
        self.proof == Proof::Key && credentials::key_in(name, value).is_some()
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

    fn is_identity_header(&self, name: &HeaderName) -> bool {
        let sources = self.policy.identity();
        let tokens = sources.verify.iter().flat_map(|verify| &verify.headers);
        let mut named = tokens.chain(sources.header.iter().flat_map(|names| names.all()));
        // The gateway's own fields are taken out before the upstream sees them.
        named.any(|own| credentials::reads_as(name, own)) && !crate::is_gateway_field(name.as_str())
    }
}
