//! `/v1/usage` and `/v1/reset`

use std::collections::HashSet;
use std::net::IpAddr;

use axum::{Extension, Json};
use http::StatusCode;
use jiff::Timestamp;
use quotagate_core::{Caller, Party, Standing};
use quotagate_db::{Entry, Error, Key, KeyFilter, Paging, Reset, User};
pub(crate) use quotagate_tower::whose;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::call::Call;
use super::input::{Body, Query};
use super::{Admin, Failure, Result, State};
use crate::pages::Grant;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Subject {
    /// A user, for their counters and those of their live keys.
    user: Option<String>,
    /// An address. Without `user`, the counters are those of anonymous requests from it.
    #[param(value_type = Option<String>)]
    address: Option<IpAddr>,
    /// An item, to add the counters that are kept per item.
    item: Option<String>,
}

/// How a caller's counters stand.
#[derive(Serialize, ToSchema)]
pub(super) struct Usage {
    /// Each has `budget`, `counter` (whose it is), `limit`, `used`, `remaining`, `window_seconds`,
    /// `reset_seconds` (until more units arrive) and `shadow`. While a store is away, `this_node_only` is true.
    #[schema(value_type = Vec<Object>)]
    counters: Vec<Standing>,
}

/// Whose counts to clear. Give exactly one field.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Clearing {
    /// A user's, with those of their keys.
    user: Option<String>,
    /// An address's.
    #[schema(value_type = Option<String>)]
    address: Option<IpAddr>,
    /// Everyone's.
    all: bool,
}

/// A user as the database knows them, perhaps holding one of their keys.
pub(crate) struct Holder<'a> {
    pub(crate) user: &'a User,
    /// Its id and its own figure.
    pub(crate) key: Option<(&'a str, Option<u64>)>,
}

impl Caller for Holder<'_> {
    fn user(&self) -> &str {
        &self.user.id
    }

    fn key(&self) -> Option<&str> {
        self.key.map(|(id, _)| id)
    }

    fn org(&self) -> Option<&str> {
        self.user.org.as_deref()
    }

    fn has_role(&self, role: &str) -> bool {
        self.user.roles.iter().any(|own| own == role)
    }

    fn key_limit(&self) -> Option<u64> {
        self.key?.1
    }

    fn negotiated_limit(&self, budget: &str) -> Option<u64> {
        self.user.limits.get(budget).copied()
    }
}

/// Read a user's or an address's counters
///
/// Nothing is spent.
#[utoipa::path(get, path = "/v1/usage", params(Subject),
    responses((status = 200, description = "Each counter once", body = Usage)))]
pub(super) async fn get_usage(admin: State, Query(subject, _): Query<Subject>) -> Result<Json<Usage>> {
    let (address, item) = (subject.address.map(|address| address.to_canonical()), subject.item.as_deref());
    let counters = match (subject.user, address) {
        (Some(user), _) => {
            let keys = admin.live_keys(&user).await?;
            let whose =
                Grant { user, items: item.into_iter().map(str::to_owned).collect(), ..Grant::default() };
            admin.standings_of(&whose, &keys, address).await
        }
        (None, Some(_)) => admin.limiter.standings(Party::Anonymous, address, item).await,
        (None, None) => return Err(Failure::invalid("user", "or `address` is required")),
    };
    Ok(Json(Usage { counters }))
}

impl Admin {
    /// The counters of a user and of these keys, each once.
    pub(crate) async fn standings_of(
        &self,
        whose: &Grant,
        keys: &[Key],
        address: Option<IpAddr>,
    ) -> Vec<Standing> {
        let stored = self.storage.directory.user(&whose.user);
        let stored =
            stored.as_deref().cloned().unwrap_or_else(|| User { id: whose.user.clone(), ..User::default() });
        let signed_in = User {
            roles: [&stored.roles[..], &whose.roles].concat(),
            org: stored.org.clone().or_else(|| whose.org.clone()),
            ..stored.clone()
        };
        let (mut counters, mut seen) = (Vec::new(), HashSet::new());
        // The application's own sign-in names keys that only their counters know of.
        let mut foreign = match self.limiter.policy().identity().is_empty() {
            true => Default::default(),
            false => self.limiter.keys_counted(&whose.user),
        };
        foreign.retain(|id| keys.iter().all(|key| key.id != *id));
        let own = keys.iter().map(|key| (&stored, Some((key.id.as_str(), key.limit)), key.item.as_ref()));
        let foreign = foreign.iter().take(100).map(|id| (&signed_in, Some((id.as_str(), None)), None));
        for (user, key, item) in
            std::iter::once((&signed_in, None, None)).chain(own).chain(foreign).collect::<Vec<_>>()
        {
            let holder = Holder { user, key };
            let items = item.map_or(&whose.items[..], std::slice::from_ref);
            for at in 0..items.len().max(1) {
                let item = items.get(at).map(String::as_str);
                let mut found = self.limiter.standings(Party::SignedIn(&holder), address, item).await;
                found.retain(|standing| seen.insert((standing.budget.clone(), standing.counter.clone())));
                counters.append(&mut found);
            }
        }
        counters
    }

    pub(crate) async fn live_keys(&self, user: &str) -> Result<Vec<Key>> {
        let (filter, now) = (KeyFilter { user: Some(user.into()), item: None }, Timestamp::now());
        let (mut keys, mut paging) = (Vec::new(), Paging { cursor: None, limit: Some(1000) });
        loop {
            let page = self.storage.directory.list_keys(&filter, &paging).await?;
            keys.extend(page.items.into_iter().filter(|key| key.is_live(now)));
            paging.cursor = page.next;
            if paging.cursor.is_none() {
                return Ok(keys);
            }
        }
    }
}

/// Clear counts
///
/// It holds on this node when the call returns, and on the others within 2 s.
#[utoipa::path(post, path = "/v1/reset", request_body = Clearing,
    responses((status = 204, description = "The counts are cleared")))]
pub(super) async fn reset_counts(
    admin: State,
    call: Extension<Call>,
    Body(clearing): Body<Clearing>,
) -> Result<StatusCode> {
    let reset = match (clearing.user, clearing.address, clearing.all) {
        (Some(user), None, false) => Reset::User(user),
        (None, Some(address), false) => Reset::Address(address.to_canonical()),
        (None, None, true) => Reset::All,
        _ => return Err(Failure::invalid("user", "or `address` or `all` is required, and only one of them")),
    };
    admin.reset(&call, reset).await
}

impl Admin {
    pub(crate) async fn reset(&self, call: &Call, reset: Reset) -> Result<StatusCode> {
        let (action, target) = match &reset {
            Reset::User(user) => ("reset.user", user.clone()),
            Reset::Address(address) => ("reset.address", address.to_string()),
            Reset::All => ("reset.all", String::new()),
        };
        let announced = match self.storage.directory.announce_reset(&reset, call.time).await {
            Err(error @ Error::Invalid { .. }) => return Err(error.into()),
            announced => announced,
        };
        self.limiter.reset(whose(&reset)).await;
        crate::gateway::announce_reset(&self.limiter, &self.storage, &reset).await;
        let status = if announced.is_ok() { StatusCode::NO_CONTENT } else { StatusCode::SERVICE_UNAVAILABLE };
        let user = matches!(reset, Reset::User(_)).then_some(target.as_str());
        self.storage.audit.record(Entry { user, ..call.entry(status, action, &target) });
        announced.map(|()| status).map_err(|error| {
            Failure::unavailable(format!(
                "this node's counts are cleared, but other nodes were not told: {error}"
            ))
        })
    }
}
