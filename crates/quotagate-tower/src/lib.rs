//! Quotagate's HTTP pipeline, and a [`QuotagateLayer`] that puts it in front of an axum or hyper service.
//!
//! ```no_run
#![doc = include_str!("../examples/axum.rs")]
//! ```
//!
//! A [`Gate`] knows neither where a request came from nor where it goes.
//!
//! | Step | Call | Module |
//! |---|---|---|
//! | Arrive: the policy, the address and an id | [`Gate::arrive`] | `visit` |
//! | Identify the caller | [`Visit::ask`] | `identify` |
//! | Authorize: `auth`, scopes and items | | `authorize` |
//! | Plan and charge the budgets | | `decide` |
//! | Shape: rows, idempotency, page sizes and the cache | [`Gate::handle`] | `shape` |
//! | Introduce the caller to the upstream | [`Visit::introduce`] | `introduce` |
//! | Call the upstream, and settle | [`Gate::handle`] | `gate`, `body` |
//! | Answer with the limit headers | [`Visit::refusal`], [`Visit::write_headers`] | `answer` |
//! | Record: the audit log and metrics | [`Visit::finish`], or dropping it | `record` |
//!
//! [`Gate::handle`] takes a request through all of them, and answers `/_quotagate/` itself (`own`). A
//! service that only decides makes the same calls and leaves out the upstream.
//!
//! The feature `axum` (on by default) reads the peer from axum's `ConnectInfo`, `redis` adds counts that
//! nodes share, `sql` API keys, durable budgets and the audit log, and `identity` JWT and the verify URL.

mod answer;
mod authorize;
mod body;
mod built_in;
mod decide;
mod described;
mod gate;
mod identify;
mod introduce;
mod layer;
mod own;
mod record;
mod request_id;
mod shape;
mod visit;

pub use body::{GateBody, Held};
pub use decide::Ruling;
pub use gate::{Admission, Gate};
pub use identify::{Caller, Profile, check_identity};
pub use introduce::is_gateway_field;
pub use layer::{Quotagate, QuotagateLayer};
pub use own::{OWN_RULES, PAGE_COOKIES, Pages};
pub use quotagate_core::{Policy, Source, TrustedProxies};
pub use quotagate_limiter::{self as limiter, Limiter};
pub use record::{BudgetTraffic, Traffic, TrafficMeter};
pub use shape::ShapeLimits;
#[cfg(all(fuzzing, feature = "sql"))]
pub use shape::fuzzing;
pub use visit::Visit;
