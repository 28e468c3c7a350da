//! `/v1/idempotency`

use axum::Extension;
use http::StatusCode;
use quotagate_db::{Entry, Freeing, RecordId};
use serde::Deserialize;
use utoipa::ToSchema;

use super::call::Call;
use super::input::Body;
use super::{Failure, Result, State};

/// A user's key.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StuckKey {
    user: String,
    /// As it was sent in `Idempotency-Key`, quoted or bare.
    key: String,
}

/// Free an idempotency key whose outcome is unknown
///
/// The next request with it is carried out, so check first that the earlier one was not.
#[utoipa::path(post, path = "/v1/idempotency/free", request_body = StuckKey,
    responses((status = 204, description = "The key is free")))]
pub(super) async fn free_key(
    admin: State,
    call: Extension<Call>,
    Body(stuck): Body<StuckKey>,
) -> Result<StatusCode> {
    let StuckKey { user, key } = stuck;
    let id = RecordId::of_user(&user, &RecordId::unquote(key.as_bytes()));
    let conflict = |code, detail| Err(Failure::new(StatusCode::CONFLICT, code, detail));
    match admin.storage.idempotency.free(id).await? {
        Freeing::Absent => Err(Failure::not_found("this user has no such key")),
        Freeing::Running => conflict("key_running", "the request with this key is still running"),
        Freeing::Answered => conflict("key_answered", "this key has a stored answer, which a retry gets"),
        Freeing::Freed => {
            let entry = call.entry(StatusCode::NO_CONTENT, "idempotency.free", &user);
            admin.storage.audit.record(Entry { user: Some(&user), ..entry });
            Ok(StatusCode::NO_CONTENT)
        }
    }
}
