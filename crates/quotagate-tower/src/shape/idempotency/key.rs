//! Which key a request names, whose it is, and what makes two requests the same.

use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use quotagate_core::{Caller as _, Problem};
use quotagate_db::RecordId;
use sha2::{Digest, Sha256};

use crate::visit::Visit;

pub(super) fn read(headers: &HeaderMap, max_length: u64) -> Result<Vec<u8>, Problem> {
    let invalid = |detail: String| Problem::new(StatusCode::BAD_REQUEST, "idempotency_key_invalid", detail);
    let mut keys = headers.get_all("idempotency-key").iter().map(|line| RecordId::unquote(line.as_bytes()));
    let key = keys.next().unwrap_or_default();
    if keys.any(|other| other != key) {
        return Err(invalid("The request has more than one Idempotency-Key.".into()));
    }
    if !(1..=max_length).contains(&(key.len() as u64)) {
        return Err(invalid(format!("An Idempotency-Key has 1 to {max_length} characters.")));
    }
    Ok(key)
}

/// A key is its user's, or else that of whatever tells one anonymous caller from another.
pub(super) fn scoped(key: &[u8], visit: &Visit, headers: &HeaderMap) -> RecordId {
    if let Some(caller) = &visit.caller {
        return RecordId::of_user(caller.user(), key);
    }
    let lines = |names: &[&str]| {
        let lines = names.iter().flat_map(|&name| headers.get_all(name)).map(HeaderValue::as_bytes);
        Some(lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(&b'\n'))
            .filter(|all| !all.is_empty())
    };
    match (lines(&[AUTHORIZATION.as_str(), "x-api-key"]), lines(&[COOKIE.as_str()])) {
        (Some(credentials), _) => RecordId::of("credentials", &credentials, key),
        (None, Some(cookies)) => RecordId::of("cookies", &cookies, key),
        (None, None) => {
            let address = visit.origin.address.map(|address| address.to_string());
            RecordId::of("address", address.unwrap_or_default().as_bytes(), key)
        }
    }
}

/// A hash that the body is still to be added to. It starts with the key, which is stored nowhere, so a
/// body with a password in it cannot be guessed from the database. Nodes may differ in their port.
pub(super) fn fingerprint<B>(key: &[u8], request: &Request<B>) -> Sha256 {
    let (uri, host) = (request.uri(), request.headers().get(HOST).and_then(|host| host.to_str().ok()));
    let host = host.map(|host| {
        host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(host, |(name, _)| name)
    });
    let host = uri.host().or(host).unwrap_or_default().to_ascii_lowercase();
    let head =
        format!("\n{}\n{host}\n{}\n{}\n", request.method(), uri.path(), uri.query().unwrap_or_default());
    Sha256::new().chain_update(key).chain_update(head)
}
