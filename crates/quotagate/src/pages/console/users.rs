//! The list of users, and one user's usage and settings.

use askama::Template;
use axum::response::{IntoResponse, Redirect, Response};
use quotagate_core::Whose;
use quotagate_db::{User, UserUpdate};
use quotagate_insight::words::rate;

use crate::admin::{Failure, Result};
use crate::pages::fields::Pager;
use crate::pages::meters::Meters;
use crate::pages::{Fields, Grant, Visit, frame, href};

#[derive(Template)]
#[template(path = "users.html")]
struct Users {
    users: Vec<User>,
    pager: Pager,
}

#[derive(Template)]
#[template(path = "user.html")]
struct OneUser<'a> {
    id: &'a str,
    csrf: &'a str,
    meters: Meters,
    form: Fields,
    /// Each budget's field, name and usual rate.
    budgets: Vec<(String, &'a str, String)>,
}

fn figure_field(budget: &str) -> String {
    format!("limits.{budget}")
}

pub(in crate::pages) async fn list(visit: &Visit<'_>) -> Result<Response> {
    let page = visit.admin.storage.directory.list_users(&visit.fields.paging()).await?;
    let pager = visit.fields.pager("users", page.next.as_deref());
    visit.page(&frame::USERS, &Users { users: page.items, pager }, None)
}

/// Any id has a page, since a user of the application's own sign-in need not be stored.
pub(in crate::pages) async fn show(visit: &Visit<'_>) -> Result<Response> {
    let user =
        visit.admin.storage.directory.get_user(visit.fields.required("id")?).await?.unwrap_or_default();
    let figures = user.limits.iter().map(|(budget, figure)| (figure_field(budget), figure.to_string()));
    let settings = [("roles".into(), user.roles.join(", ")), ("org".into(), user.org.unwrap_or_default())];
    page(visit, figures.chain(settings).collect(), None).await
}

async fn page(visit: &Visit<'_>, form: Fields, fault: Option<Failure>) -> Result<Response> {
    let (id, policy) = (visit.fields.required("id")?, visit.admin.limiter.policy());
    let meters = Meters::read(visit, &Grant { user: id.into(), ..Grant::default() }).await?;
    let budgets = (policy.budgets().iter())
        .map(|budget| (figure_field(&budget.name), budget.name.as_str(), rate(budget, budget.limit)))
        .collect();
    visit.page(&frame::USERS, &OneUser { id, csrf: &visit.csrf, meters, form, budgets }, fault)
}

pub(in crate::pages) async fn set(visit: &Visit<'_>) -> Result<Response> {
    let (fields, policy) = (&visit.fields, visit.admin.limiter.policy());
    let id = fields.required("id")?;
    let saved = async {
        let mut update = UserUpdate {
            roles: Some(fields.words("roles")),
            org: Some(fields.text("org")),
            ..UserUpdate::default()
        };
        for budget in policy.budgets() {
            update.limits.insert(budget.name.clone(), fields.figure(&figure_field(&budget.name))?);
        }
        visit.admin.set_user(visit.call, id, update).await
    };
    match saved.await {
        Ok(_) => Ok(back_to(id, "set")),
        Err(fault) => page(visit, fields.clone(), Some(fault)).await,
    }
}

pub(in crate::pages) async fn reset(visit: &Visit<'_>) -> Result<Response> {
    let id = visit.fields.required("id")?;
    let cleared = visit.admin.reset(visit.call, Whose::User(id)).await?;
    Ok(back_to(id, if cleared.is_empty() { "reset-nothing" } else { "reset" }))
}

fn back_to(id: &str, done: &str) -> Response {
    Redirect::to(&format!("{}&done={done}", href("user", "id", id))).into_response()
}
