//! Users: their roles, organisation and negotiated figures.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::change::UserChange;
use super::{Directory, fields};
use crate::session::{Session, Value, values};
use crate::{Error, Page, Paging, Result};

const MAX_FIGURES: usize = 1000;

type Columns = (Option<i64>, String, String, Option<String>, String);

/// Someone who was set or has a key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
pub struct User {
    /// The application's own id for them.
    pub id: String,
    /// Their roles.
    pub roles: Vec<String>,
    /// Their organisation.
    pub org: Option<String>,
    /// Negotiated figures, by budget name.
    pub limits: BTreeMap<String, u64>,
}

impl User {
    pub(super) fn new(id: &str) -> Self {
        Self { id: id.into(), ..Self::default() }
    }
}

/// Changes to a user. An absent field stays as it is.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UserUpdate {
    /// Roles in place of the present ones.
    pub roles: Option<Vec<String>>,
    /// A new organisation; `null` removes it.
    #[serde(deserialize_with = "fields::clearable", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub org: Option<Option<String>>,
    /// Figures to set, by budget name; `null` removes one, and budgets not named keep theirs.
    pub limits: BTreeMap<String, Option<u64>>,
}

impl Directory {
    /// Changes a user, making them if they are new. It may fail with [`Error::Pending`].
    pub async fn set_user(&self, id: &str, update: UserUpdate, now: Timestamp) -> Result<User> {
        fields::id("user", id)?;
        match self.change_user(id, update.clone(), now).await {
            Err(cause) if cause.is_database_fault() => {
                let before = self.user(id).map_or_else(|| User::new(id), Arc::unwrap_or_clone);
                let mut after = before.clone();
                update.apply(&mut after)?;
                self.0.memory.hold_user_change(id, UserChange::between(&before, &after));
                Err(self.failed(cause, !self.0.memory.user_changes(id).is_empty()).await)
            }
            changed => changed,
        }
    }

    /// Stores the user's pending changes, and then this one.
    pub(super) async fn change_user(&self, id: &str, update: UserUpdate, now: Timestamp) -> Result<User> {
        let (mut tx, seq) = self.begin_change(1, now).await?;
        let mut user = find(&mut tx, id).await?.unwrap_or_else(|| User::new(id));
        let pending = self.0.memory.user_changes(id);
        pending.iter().for_each(|earlier| earlier.apply(&mut user));
        update.apply(&mut user)?;
        let sql = "INSERT INTO users (id, seq, roles, org, limits) VALUES ($1, $2, $3, $4, $5) \
                   ON CONFLICT (id) DO UPDATE SET seq = $2, roles = $3, org = $4, limits = $5";
        let limits = serde_json::to_string(&user.limits)?;
        tx.execute(sql, &values![id, seq, user.roles.join(","), user.org.as_deref(), limits]).await?;
        tx.commit().await?;
        self.0.memory.forget_user_changes(id, &pending);
        self.0.memory.put_user(seq, user.clone());
        Ok(user)
    }

    /// Reads a user from the database.
    pub async fn get_user(&self, id: &str) -> Result<Option<User>> {
        fields::id("user", id)?;
        find(&mut self.0.database.read().await?, id).await
    }

    /// Lists users in the order of their ids.
    pub async fn list_users(&self, paging: &Paging) -> Result<Page<User>> {
        let wanted = paging.wanted()?;
        let after = paging.cursor.as_deref().unwrap_or_default();
        fields::text("cursor", after)?;
        let mut session = self.0.database.read().await?;
        let users =
            select(&mut session, "WHERE id > $1 ORDER BY id LIMIT $2", &values![after, wanted as i64])
                .await?;
        Ok(Page::of(users.into_iter().map(|(_, user)| (user.id.clone(), user)).collect(), wanted))
    }
}

impl UserUpdate {
    fn apply(self, user: &mut User) -> Result<()> {
        if let Some(roles) = self.roles {
            user.roles = fields::words("roles", roles)?;
        }
        if let Some(org) = self.org {
            org.as_deref().map_or(Ok(()), |org| fields::id("org", org))?;
            user.org = org;
        }
        for (budget, figure) in self.limits {
            fields::id("limits", &budget)?;
            fields::figure("limits", figure)?;
            match figure {
                Some(figure) => user.limits.insert(budget, figure),
                None => user.limits.remove(&budget),
            };
        }
        if user.limits.len() > MAX_FIGURES {
            return Err(Error::invalid("limits", format!("must name at most {MAX_FIGURES} budgets")));
        }
        Ok(())
    }
}

async fn find(session: &mut Session, id: &str) -> Result<Option<User>> {
    Ok(select(session, "WHERE id = $1", &values![id]).await?.pop().map(|(_, user)| user))
}

/// The users that `clauses` (from `WHERE` on) select, each with the change that last touched them.
pub(super) async fn select(
    session: &mut Session,
    clauses: &str,
    values: &[Value<'_>],
) -> Result<Vec<(i64, User)>> {
    let sql = format!("SELECT seq, id, roles, org, limits FROM users {clauses}");
    let rows: Vec<Columns> = session.rows(&sql, values).await?;
    rows.into_iter()
        .map(|(seq, id, roles, org, limits)| {
            let user = User { id, roles: fields::split(&roles), org, limits: serde_json::from_str(&limits)? };
            Ok((seq.unwrap_or(0), user))
        })
        .collect()
}
