//! Records as they go in and as they come out.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Something to record. Empty text counts as absent, and text that is too long is cut.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry<'a> {
    /// When the request arrived, in Unix milliseconds.
    pub time_ms: i64,
    /// A request or an admin change.
    pub event: Event<'a>,
    /// The request's id. A lower-case UUID takes the least room.
    pub request_id: &'a str,
    /// The HTTP method.
    pub method: &'a str,
    /// The path, with no query and no secret.
    pub path: &'a str,
    /// The answer's status.
    pub status: u16,
    /// The client's address.
    pub address: Option<IpAddr>,
    /// Who called, or whom an admin change concerns.
    pub user: Option<&'a str>,
    /// The key's public id.
    pub key: Option<&'a str>,
    /// The item that was touched.
    pub item: Option<&'a str>,
    /// The budget that refused, or would have.
    pub budget: Option<&'a str>,
    /// How long it took, in microseconds.
    pub duration_us: u64,
}

/// What an [`Entry`] is about.
#[derive(Clone, Copy, Debug, Default)]
pub enum Event<'a> {
    /// A request to the API.
    #[default]
    Request,
    /// A change made through the admin API or a page.
    Admin {
        /// What was done, such as `key.revoke`.
        action: &'a str,
        /// What it was done to, such as a key's id.
        target: &'a str,
    },
}

/// What a record is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A request to the API.
    #[default]
    Request = 0,
    /// A change made through the admin API or a page.
    Admin = 1,
    /// Records that could not be kept, from this time on.
    Gap = 2,
}

/// A stored record.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct Record {
    /// When the request arrived.
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    /// What it is about.
    pub kind: Kind,
    /// The request's id.
    pub request_id: String,
    /// The HTTP method.
    pub method: String,
    /// The path, never the query.
    pub path: String,
    /// The answer's status.
    pub status: u16,
    /// The client's address.
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    /// Who called, or whom an admin change concerns.
    pub user: Option<String>,
    /// The key's public id.
    pub key: Option<String>,
    /// The item that was touched.
    pub item: Option<String>,
    /// The budget that refused, or would have.
    pub budget: Option<String>,
    /// How long it took.
    pub duration_ms: f64,
    /// What an admin change did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// What an admin change was done to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// How many records a gap stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<u64>,
}
