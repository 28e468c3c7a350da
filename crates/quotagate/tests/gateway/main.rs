//! Tests of the real binary, as its users meet it: through sockets, files, signals and its log.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "this is how a test fails")]

mod support;

mod addresses;
mod admin_access;
mod admin_input;
mod admin_keys;
mod admin_usage;
mod audit_floods;
mod audit_log;
mod bursts;
mod callers;
mod client;
mod cluster;
mod commands;
mod cors;
mod counting;
mod database_tls;
mod docs;
mod file_limits;
mod forwarding;
mod framing;
mod headers;
mod insight;
mod limits;
mod matching;
mod pages;
mod releases;
mod reload;
mod replay_behind_proxies;
mod settlement;
mod shaping;
mod shared_counts;
mod shutdown;
mod storage;
mod storage_failures;
mod store_outages;
mod streaming;
mod times;
mod tls;
mod unsent;
mod upgrades;
mod upstream_faults;
mod ways;
