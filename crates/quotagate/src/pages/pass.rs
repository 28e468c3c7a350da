//! Signed, expiring passes: what a link or a cookie holds. No node has to remember them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

/// Whose account a link opens, and what their keys may be given.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Grant {
    pub(crate) user: String,
    pub(crate) scopes: Vec<String>,
    pub(crate) items: Vec<String>,
    /// What the application's own sign-in says of the user. They only choose the figures shown.
    pub(crate) roles: Vec<String>,
    pub(crate) org: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Pass {
    pub(super) grant: Option<Grant>,
    pub(super) expires: Timestamp,
}

/// A signature is good for one use alone. The name holds the format's version.
#[derive(Clone, Copy)]
pub(super) struct Purpose(&'static str);

impl Purpose {
    pub(super) const LINK: Self = Self("link/1:");
    pub(super) const COOKIE: Self = Self("cookie/1:");
    pub(super) const FORM: Self = Self("form/1:");
}

pub(super) struct Signer(Hmac<Sha256>);

impl Signer {
    pub(super) fn new(secret: &[u8]) -> anyhow::Result<Self> {
        Ok(Self(Hmac::new_from_slice(secret)?))
    }

    fn mac(&self, purpose: Purpose, text: &str) -> Hmac<Sha256> {
        self.0.clone().chain_update(purpose.0).chain_update(text)
    }

    pub(super) fn sign(&self, purpose: Purpose, text: &str) -> String {
        BASE64.encode(self.mac(purpose, text).finalize().into_bytes())
    }

    pub(super) fn has_signed(&self, purpose: Purpose, text: &str, signature: &str) -> bool {
        BASE64
            .decode(signature)
            .is_ok_and(|signature| self.mac(purpose, text).verify_slice(&signature).is_ok())
    }

    pub(super) fn write(&self, purpose: Purpose, pass: &Pass) -> String {
        let text = BASE64.encode(serde_json::json!(pass).to_string());
        format!("{text}.{}", self.sign(purpose, &text))
    }

    /// The pass, if it was written for this purpose and has not expired.
    pub(super) fn read(&self, purpose: Purpose, written: &str, now: Timestamp) -> Option<Pass> {
        let (text, _) = written.split_once('.').filter(|(text, mac)| self.has_signed(purpose, text, mac))?;
        serde_json::from_slice(&BASE64.decode(text).ok()?).ok().filter(|pass: &Pass| now < pass.expires)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_holds_for_one_secret_and_purpose_until_it_expires() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let [signer, other] = [b"one", b"two"].map(|secret| Signer::new(secret).unwrap());
        let cookie = signer.write(Purpose::COOKIE, &Pass { grant: None, expires: at(60) });
        assert!(signer.read(Purpose::COOKIE, &cookie, at(59)).is_some());
        assert!(signer.read(Purpose::COOKIE, &cookie, at(60)).is_none());
        assert!(signer.read(Purpose::LINK, &cookie, at(0)).is_none());
        assert!(other.read(Purpose::COOKIE, &cookie, at(0)).is_none());
    }
}
