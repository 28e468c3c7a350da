//! Telling the upstream who is calling, and leaving it nothing that says otherwise.

use http::{HeaderMap, HeaderName, HeaderValue};
use quotagate_core::{Caller as _, IdentitySources, same_field_name};
use smallvec::SmallVec;

use crate::identify::{Caller, Proof, cookies, credentials};
use crate::request_id::REQUEST_ID;
use crate::visit::Visit;

const USER: HeaderName = HeaderName::from_static("quotagate-user");
const KEY: HeaderName = HeaderName::from_static("quotagate-key");
const ROLES: HeaderName = HeaderName::from_static("quotagate-roles");
const SCOPES: HeaderName = HeaderName::from_static("quotagate-scopes");

/// Whether an upstream could take a field of this name for one that the gateway sets.
pub fn is_gateway_field(name: &str) -> bool {
    name.get(.."quotagate-".len()).is_some_and(|start| same_field_name(start, "quotagate-"))
        || same_field_name(name, "x-request-id")
}

impl Visit<'_> {
    /// Makes a request's fields ready for the upstream: takes out API keys and forged fields, and puts
    /// in the caller and the request's id.
    pub(crate) fn introduce(&self, headers: &mut HeaderMap) {
        let has_keys = self.gate.identifier.has_keys();
        remove_fields(headers, |name, value| {
            is_gateway_field(name.as_str()) || (has_keys && credentials::key_in(name, value).is_some())
        });
        self.gate.own.remove_cookies(headers);
        if !self.policy.identity().is_empty() {
            self.remove_other_callers(self.policy.identity(), headers);
        }
        if let Some(caller) = &self.caller {
            write_caller(caller, headers);
        }
        headers.insert(REQUEST_ID, self.id.0.clone());
    }

    /// A browser or proxy adds cookies and fields unasked. They give way to the credential that counted.
    fn remove_other_callers(&self, sources: &IdentitySources, headers: &mut HeaderMap) {
        if let Some(names) = &sources.header {
            let believed = self.origin.via_trusted_proxy && matches!(self.proof, Proof::None | Proof::Proxy);
            remove_fields(headers, |sent, _| {
                names.all().any(|name| credentials::reads_as(sent, name))
                    && !(believed && names.all().any(|name| name == sent))
            });
        }
        if let (Some(verify), Proof::Key | Proof::Jwt) = (&sources.verify, self.proof) {
            cookies::remove(headers, &verify.cookies);
        }
    }
}

#[inline]
fn remove_fields(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName, &HeaderValue) -> bool) {
    let mut names = SmallVec::<[HeaderName; 2]>::new();
    for (name, _) in headers.iter().filter(|(name, value)| unwanted(name, value)) {
        names.push(name.clone());
    }
    for name in &names {
        headers.remove(name);
    }
}

fn write_caller(caller: &Caller, headers: &mut HeaderMap) {
    let mut write = |name, text: &str| {
        // As UTF-8: `from_str` takes ASCII alone.
        if let Ok(value) = HeaderValue::from_bytes(text.as_bytes()) {
            headers.insert(name, value);
        }
    };
    write(USER, caller.user());
    if let Some(key) = caller.key() {
        write(KEY, key);
    }
    if caller.roles().next().is_some() {
        write(ROLES, &caller.roles().collect::<SmallVec<[&str; 8]>>().join(","));
    }
    if !caller.scopes().is_empty() {
        write(SCOPES, &caller.scopes().join(","));
    }
}
