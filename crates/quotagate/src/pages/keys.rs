//! Listing, making and revoking keys: a user's own, or for an operator anyone's.

use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use quotagate_core::{Budget, Caller, Policy, WhenSpent};
use quotagate_db::{Error, IssuedKey, Key, KeyFilter, NewKey, User};
use quotagate_insight::words::{list as listed, number};

use super::fields::Pager;
use super::{Fields, Grant, Visit, frame, href};
use crate::admin::{Failure, Result, random};

/// Longer than any session, and so than any form can be sent again.
const FORM_MEMORY: SignedDuration = SignedDuration::from_hours(9);

#[derive(Template)]
#[template(path = "keys.html")]
struct Keys<'a> {
    grant: Option<&'a Grant>,
    csrf: &'a str,
    /// Tells a form that is sent again from a new one.
    form_id: String,
    /// What was typed, if the form has to be corrected.
    form: &'a Fields,
    /// The user whom an operator has narrowed the list to.
    only: String,
    issued: Option<IssuedKey>,
    keys: Vec<Key>,
    pager: Pager,
    now: Timestamp,
    /// The budgets that a key's own figure applies to.
    figure_budgets: String,
    /// On the account page, the highest figure that a key can have.
    ceiling: Option<u64>,
    max_per_user: u32,
}

impl Keys<'_> {
    fn state(&self, key: &Key) -> &'static str {
        match key.revoked_at {
            Some(_) => "Revoked",
            None if key.is_live(self.now) => "Active",
            None => "Expired",
        }
    }

    fn is_live(&self, key: &Key) -> bool {
        key.is_live(self.now)
    }

    fn most(&self) -> Option<String> {
        self.ceiling.map(number)
    }

    fn figure(&self, key: &Key) -> Option<String> {
        key.limit.map(number)
    }
}

/// A key that asks for all it can get. Like any key, it has the stored roles and not those of the link.
struct Greediest<'a>(&'a User);

impl Caller for Greediest<'_> {
    fn user(&self) -> &str {
        &self.0.id
    }

    fn has_role(&self, role: &str) -> bool {
        self.0.roles.iter().any(|own| own == role)
    }

    fn key_limit(&self) -> Option<u64> {
        Some(u64::MAX)
    }

    fn negotiated_limit(&self, budget: &str) -> Option<u64> {
        self.0.limits.get(budget).copied()
    }
}

/// The budgets that a key's own figure applies to. Users do not see shadow budgets.
fn with_figure<'p>(visit: &Visit, policy: &'p Policy) -> impl Iterator<Item = &'p Budget> {
    let sees_all = visit.is_operator();
    let is_seen = move |budget: &&Budget| sees_all || budget.when_spent != WhenSpent::Shadow;
    policy.budgets().iter().filter(|budget| budget.key_default.is_some()).filter(is_seen)
}

/// The figure above which no budget would give the user's key more. An operator is not held to it.
fn ceiling(visit: &Visit, policy: &Policy) -> Option<u64> {
    let user = visit.admin.storage.directory.user(&visit.grant.as_ref()?.user).unwrap_or_default();
    with_figure(visit, policy).map(|budget| budget.limit_for(Some(&Greediest(&user)))).max()
}

pub(super) async fn list(visit: &Visit<'_>) -> Result<Response> {
    show(visit, &visit.fields, None, None).await
}

async fn show(
    visit: &Visit<'_>,
    query: &Fields,
    issued: Option<IssuedKey>,
    fault: Option<Failure>,
) -> Result<Response> {
    let user = if visit.is_operator() { query.text("user") } else { visit.chosen_user() };
    let filter = KeyFilter { user, item: None };
    let (keys, next) = match visit.admin.storage.directory.list_keys(&filter, &query.paging()).await {
        Ok(page) => (page.items, page.next),
        // The secret must reach its owner, whatever else fails.
        Err(_) if issued.is_some() => (issued.iter().map(|issued| issued.key.clone()).collect(), None),
        Err(error) => return Err(error.into()),
    };
    let policy = visit.admin.limiter.policy();
    let page = Keys {
        grant: visit.grant.as_ref(),
        csrf: &visit.csrf,
        form_id: format!("{:032x}", random().map_err(Failure::internal)?),
        form: if fault.is_some() { &visit.fields } else { query },
        only: query.value("user").to_owned(),
        issued,
        keys,
        pager: query.pager("keys", next.as_deref()),
        now: visit.call.time,
        figure_budgets: listed(with_figure(visit, &policy).map(|budget| &budget.name), "and"),
        ceiling: ceiling(visit, &policy),
        max_per_user: policy.key_caps().1,
    };
    visit.page(&frame::KEYS, &page, fault)
}

/// The secret is in this answer and nowhere else, so there is no redirect.
pub(super) async fn create(visit: &Visit<'_>) -> Result<Response> {
    match issue(visit).await {
        Ok(issued) => show(visit, &Fields::default(), Some(issued), None).await,
        Err(fault) => show(visit, &Fields::default(), None, Some(fault)).await,
    }
}

async fn issue(visit: &Visit<'_>) -> Result<IssuedKey> {
    let Visit { admin, call, fields, .. } = visit;
    let later = |length| call.time.checked_add(length).map_err(Failure::internal);
    let days = fields.parsed::<u16>("days", "a number of days")?;
    let new = NewKey {
        user: visit.chosen_user().unwrap_or_default(),
        name: fields.text("name").unwrap_or_default(),
        scopes: fields.words("scope"),
        item: fields.text("item"),
        limit: fields.figure("limit")?,
        expires_at: days.map(|days| later(SignedDuration::from_hours(i64::from(days) * 24))).transpose()?,
    };
    let mut caps = admin.key_caps();
    if let Some(grant) = &visit.grant {
        let is_granted = new.scopes.iter().all(|scope| grant.scopes.contains(scope))
            && new.item.iter().all(|item| grant.items.contains(item));
        if !is_granted {
            let detail = "Your link does not allow this scope or item.";
            return Err(Failure::new(StatusCode::FORBIDDEN, "forbidden", detail));
        }
        let policy = admin.limiter.policy();
        if let Some(most) = ceiling(visit, &policy).filter(|&most| new.limit > Some(most)) {
            return Err(Failure::invalid(
                "limit",
                format!("must be {} at most, which is your ceiling", number(most)),
            ));
        }
        caps.max_per_user = Some(policy.key_caps().1);
    }
    let form_id = u128::from_str_radix(fields.required("form")?, 16);
    let form_id = form_id.map_err(|_| Failure::invalid("form", "is not this page's"))?;
    if !admin.storage.database.is_first_use(form_id, later(FORM_MEMORY)?, call.time).await? {
        let detail = "This form was sent before, so no second key was made. A secret is shown only once.";
        return Err(Failure::new(StatusCode::CONFLICT, "conflict", detail));
    }
    admin.create_key(call, new, caps).await
}

pub(super) async fn revoke(visit: &Visit<'_>) -> Result<Response> {
    let id = visit.fields.required("id")?;
    if let Some(grant) = &visit.grant {
        // A leaked key must be stopped while the database is unavailable too.
        let directory = &visit.admin.storage.directory;
        let owner = match directory.known_key(id) {
            Some(key) => key.user().to_owned(),
            None => directory.get_key(id).await?.user,
        };
        if owner != grant.user {
            return Err(Error::NoSuchKey.into());
        }
    }
    visit.admin.revoke_key(visit.call, id).await?;
    let back = Fields::default().with("user", visit.fields.value("user")).with("done", "revoke");
    Ok(Redirect::to(&back.href("keys")).into_response())
}
