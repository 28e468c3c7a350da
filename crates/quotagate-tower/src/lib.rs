//! Quotagate's HTTP pipeline, and a [`QuotagateLayer`] that puts it in front of an axum or hyper service.
//!
//! ```no_run
#![doc = include_str!("../examples/axum.rs")]
//! ```
//!
//! Start with [`QuotagateLayer::from_policy`]. For stores, keys or trusted proxies, build a [`Gate`].
//! [`Gate::handle`] takes a request through these steps, each of which is a module under `pipeline`:
//!
//! ```text
//! match -> identify -> authorize -> read attributes -> admit -> forward -> observe -> settle -> respond -> record
//! ```
//!
//! A service that only decides, and forwards nothing, uses a [`DescribedRequest`].
//!
//! The feature `axum` (on by default) reads the peer from axum's `ConnectInfo`, `redis` adds counts that
//! nodes share, `sql` API keys, durable budgets and the audit log, and `identity` JWT and the verify URL.
#![warn(missing_debug_implementations)]

mod body;
mod built_in_budgets;
mod built_in_routes;
mod cache;
mod caller;
mod context;
mod described;
#[cfg(all(fuzzing, feature = "sql"))]
pub mod fuzzing;
mod gate;
mod handle;
mod headers;
#[cfg_attr(not(feature = "sql"), path = "idempotency/unsupported.rs")]
mod idempotency;
mod layer;
mod pipeline;
mod protocols;
mod request_id;
mod upkeep;

pub use body::{GateBody, MemoryLimits, PartlyRead};
pub use caller::{Caller, Profile};
pub use described::DescribedRequest;
pub use gate::Gate;
pub use layer::{Quotagate, QuotagateLayer};
pub use pipeline::admit::Admission;
pub use pipeline::forward::UpstreamCall;
pub use pipeline::identify::check_identity;
pub use pipeline::settle::HeldSlots;
pub use quotagate_core::{Policy, Source, TrustedProxies};
pub use quotagate_limiter::{self as limiter, Limiter};

// For the `quotagate` binary alone.
#[doc(hidden)]
pub use built_in_routes::{BUILT_IN_POLICY, Pages};
#[doc(hidden)]
pub use caller::cookies::PAGE_COOKIES;
#[doc(hidden)]
pub use headers::is_gateway_header;
#[doc(hidden)]
pub use pipeline::record::{BudgetTraffic, Traffic, TrafficMeter};
#[doc(hidden)]
pub use protocols::grpc;
