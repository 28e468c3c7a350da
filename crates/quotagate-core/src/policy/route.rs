//! A `[[route]]`.

use std::time::Duration;

use crate::matching::Scope;

/// The sign-in that a route needs, from the least strict to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Auth {
    /// Credentials are not looked at.
    Ignore,
    /// Credentials are checked if they are sent.
    Optional,
    /// The caller must sign in.
    Required,
    /// The caller needs a key that is tied to the request's `{item}`.
    ItemKey,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    pub(crate) scope: Scope,
    pub(crate) auth: Option<Auth>,
    pub(crate) scopes: Vec<String>,
    pub(crate) timeout: Option<Duration>,
}

impl Route {
    pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
}
