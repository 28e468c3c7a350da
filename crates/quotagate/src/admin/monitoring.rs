//! `/healthz` and `/metrics`. Neither waits for the database.

use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use quotagate_limiter::StoreHealth;
use serde::Serialize;
use utoipa::ToSchema;

use super::{Admin, Failure, Result, State};
use crate::policy_files::{FAILED_RELOADS, RELOADS};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// How a gateway is.
#[derive(Serialize, ToSchema)]
pub(super) struct Health {
    /// `ok`, or `degraded` while Redis or the database cannot be read or written.
    status: &'static str,
}

/// Check that the gateway serves
///
/// A degraded gateway still serves, so it answers 200 too.
#[utoipa::path(get, path = "/healthz", security(()),
    responses((status = 200, description = "It serves", body = Health)))]
pub(super) async fn health(admin: State) -> Json<Health> {
    let is_well = admin.limiter.store_health().iter().all(|store| store.is_up)
        && admin.storage.is_reachable()
        && !admin.storage.audit.is_failing();
    Json(Health { status: if is_well { "ok" } else { "degraded" } })
}

/// Read the metrics
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "For Prometheus",
    body = String, content_type = "application/openmetrics-text")))]
pub(super) async fn metrics(admin: State) -> Result<impl IntoResponse> {
    let mut text = String::new();
    encode_registry(&mut text, &admin.metrics).map_err(Failure::internal)?;
    encode(&mut text, &readings(&admin)).map_err(Failure::internal)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text))
}

fn register_stores(stores: &[StoreHealth], registry: &mut Registry) {
    let up = Family::<_, Gauge>::default();
    let [outages, calls, fallbacks] = [(); 3].map(|()| Family::<_, Counter>::default());
    for health in stores {
        let store = [("store", health.store)];
        up.get_or_create(&store).set(health.is_up.into());
        for (family, value) in
            [(&outages, health.outages), (&calls, health.calls), (&fallbacks, health.fallbacks)]
        {
            family.get_or_create(&store).inc_by(value);
        }
    }
    registry.register("store_up", "Whether counting takes place in a store", up);
    registry.register("store_outages", "Times that a store became unavailable", outages);
    registry.register("store_calls", "Calls to a store, each for one request or more", calls);
    registry.register("store_fallbacks", "Requests that memory counted in a store's place", fallbacks);
}

/// The figures that are read when they are asked for.
fn readings(admin: &Admin) -> Registry {
    let (counters, storage) = (admin.limiter.usage(), &admin.storage);
    let mut registry = Registry::with_prefix("quotagate");
    for (name, help, value) in [
        ("counter_subjects", "Callers, items and other subjects with a counter in memory", counters.subjects),
        ("counter_memory_bytes", "The memory that counters take", counters.bytes),
        ("open_connections", "Clients' open connections", admin.connections.len()),
        ("database_up", "Whether the database answers", storage.is_reachable().into()),
        ("audit_writable", "Whether audit records can be written", (!storage.audit.is_failing()).into()),
        ("audit_queue_bytes", "Audit records that wait to be written", storage.audit.queued_bytes()),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    for (name, help, value) in [
        ("counters_evicted", "Live counters dropped at the memory cap", counters.evicted),
        ("audit_records_lost", "Audit records that did not fit the queue", storage.audit.lost()),
        ("policy_reloads", "Reloads that took effect", RELOADS.load(Relaxed)),
        ("policy_reload_failures", "Reloads that left the old policy in force", FAILED_RELOADS.load(Relaxed)),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    register_stores(&admin.limiter.store_health(), &mut registry);
    registry
}
