//! Quotagate's HTTP pipeline, and a [`QuotagateLayer`] that puts it in front of an axum or hyper service.
//!
//! ```no_run
#![doc = include_str!("../examples/axum.rs")]
//! ```
//!
//! Start with [`QuotagateLayer::from_policy`]. For stores, keys or trusted proxies, build a [`Gate`], which
//! knows neither where a request came from nor where it goes. [`Gate::handle`] takes a request through
//! every step below, and answers `/_quotagate/` itself (`own`). A service that only decides takes the
//! steps one by one.
//!
//! | Step | Module | To only decide |
//! |---|---|---|
//! | Arrive: the policy, the address and an id | `visit` | [`Gate::arrive_described`], [`Gate::arrive_forwarded`] |
//! | Identify the caller | `identify` | [`Visit::ask`] |
//! | Authorize: `auth`, scopes and items | `authorize` | The same call |
//! | Plan and charge the budgets | `decide` | The same call |
//! | Shape: rows, idempotency, page sizes and the cache | `shape` | |
//! | Introduce the caller to the upstream | `introduce` | [`Visit::introduce_described`] |
//! | Call the upstream, and settle | `delivery`, `gate`, `body` | |
//! | Answer with the limit headers | `answer` | [`Visit::refusal`], [`Visit::write_headers`] |
//! | Record: the audit log and metrics | `record` | [`Visit::finish`], or dropping it |
//!
//! The feature `axum` (on by default) reads the peer from axum's `ConnectInfo`, `redis` adds counts that
//! nodes share, `sql` API keys, durable budgets and the audit log, and `identity` JWT and the verify URL.

mod answer;
mod authorize;
mod body;
mod built_in;
mod decide;
mod delivery;
mod described;
mod gate;
mod identify;
mod introduce;
mod layer;
mod own;
mod record;
mod request_id;
mod shape;
mod upkeep;
mod visit;

pub use body::{GateBody, Held};
pub use decide::Ruling;
pub use delivery::Admission;
pub use gate::Gate;
pub use identify::{Caller, Profile, check_identity};
pub use layer::{Quotagate, QuotagateLayer};
pub use quotagate_core::{Policy, Source, TrustedProxies};
pub use quotagate_limiter::{self as limiter, Limiter};
pub use shape::ShapeLimits;
#[cfg(all(fuzzing, feature = "sql"))]
pub use shape::fuzzing;
pub use visit::Visit;

// For the `quotagate` binary alone.
#[doc(hidden)]
pub use introduce::is_gateway_field;
#[doc(hidden)]
pub use own::{OWN_RULES, PAGE_COOKIES, Pages};
#[doc(hidden)]
pub use record::{BudgetTraffic, Traffic, TrafficMeter};
