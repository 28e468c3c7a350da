//! What is measured. A scenario is one file here and one entry in [`SCENARIOS`].

mod cache;
mod database;
mod decisions;
mod grpc;
mod idempotency;
pub(crate) mod library;
mod many_budgets;
mod many_keys;
mod pages;
mod proxy;
mod redis;
mod refusal;
mod replay;
mod trim;

use anyhow::Result;

use crate::report::Comparison;
use crate::rig::Rig;

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) run: fn(&Rig) -> Result<Vec<Comparison>>,
}

pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario { name: "proxy", about: "A request proxied under three budgets", run: proxy::run },
    Scenario { name: "redis", about: "A request counted on Redis, beside Traefik", run: redis::run },
    Scenario { name: "refusal", about: "A request refused with 429", run: refusal::run },
    Scenario { name: "grpc", about: "A gRPC decision over three budgets", run: grpc::in_memory },
    Scenario { name: "grpc-redis", about: "The same, counted on Redis", run: grpc::on_redis },
    Scenario {
        name: "decisions",
        about: "Forward auth and the JSON API, beside the proxy",
        run: decisions::run,
    },
    Scenario { name: "cache", about: "A cache hit, beside nginx's proxy_cache", run: cache::run },
    Scenario { name: "idempotency", about: "An idempotent create, and its replay", run: idempotency::run },
    Scenario { name: "trim", about: "Bodies of 1 KiB to 8 MiB trimmed", run: trim::run },
    Scenario { name: "library", about: "A decision in the library, beside governor", run: library::run },
    Scenario {
        name: "many-budgets",
        about: "A policy of 1,000 budgets beside a small one",
        run: many_budgets::run,
    },
    Scenario { name: "replay", about: "A log of 10,000,000 lines replayed", run: replay::run },
    Scenario {
        name: "many-keys",
        about: "Requests spread over 1,000,000 keys, beside one key",
        run: many_keys::run,
    },
    Scenario {
        name: "pages",
        about: "Each page, with 100,000 users and 10,000,000 records",
        run: pages::run,
    },
    Scenario {
        name: "database",
        about: "The audit log and keys, on SQLite and PostgreSQL",
        run: database::run,
    },
];
