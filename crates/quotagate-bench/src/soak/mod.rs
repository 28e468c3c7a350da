//! Long runs that check rather than measure: the soak, and the flood of addresses.
//!
//! The soak runs in rounds, each with users of its own, so that what a Redis restart loses blurs the
//! counts of one round only. Every request has a number, which is its `X-Request-Id` and its line in
//! the ledger. The caller, the upstream and the audit log each fill in what they saw of it.

mod checks;
mod counts;
mod flood;
mod ledger;
mod load;
mod node;
mod reconcile;
mod steadiness;
mod upstream;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use quotagate_servers::{Postgres, Redis};
use rustix::process::Signal;

use self::checks::Checks;
use self::ledger::{Ledger, Round, Trouble};
use self::load::{Load, USERS};
use self::node::Node;
use self::steadiness::Steadiness;
use self::upstream::Upstream;
use crate::rig::gateway_binary;

const POLICY: &str = include_str!("../../configs/soak.toml");
/// Every other reload puts this first, which moves all of the other budgets.
const EXTRA_BUDGET: &str = "[budget.added]\nlimit = 1_000_000\nwindow = \"1s\"\n";
const TROUBLES: [Trouble; 3] = [Trouble::None, Trouble::RedisRestart, Trouble::UpstreamRestart];

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Options {
    /// How long the load lasts
    #[arg(long, default_value_t = 20.0)]
    minutes: f32,
    /// Requests a second, to both nodes together
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(100..=20_000))]
    rate: u32,
    /// The gateway to run; by default the one built beside this program
    #[arg(long, value_name = "PATH", global = true)]
    binary: Option<PathBuf>,
    #[command(subcommand)]
    instead: Option<Other>,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Sends one node more addresses than its counters can hold
    Flood(flood::Options),
}

pub(crate) fn run(options: Options) -> Result<()> {
    let binary = gateway_binary(options.binary.as_deref())?;
    match options.instead {
        Some(Other::Flood(options)) => flood::run(&binary, &options),
        None => {
            let rounds = ((options.minutes * 6.0) as usize).max(TROUBLES.len());
            soak(&binary, rounds, Duration::from_secs(10), options.rate)
        }
    }
}

/// The servers of a soak.
struct Site {
    nodes: [Node; 2],
    upstream: Upstream,
    redis: Redis,
}

fn soak(binary: &Path, count: usize, length: Duration, rate: u32) -> Result<()> {
    let (postgres, redis, ledger) = (Postgres::start()?, Redis::start()?, Arc::new(Ledger::default()));
    let upstream = Upstream::start(Arc::clone(&ledger))?;
    // On a busy machine the default deadline would pass now and then, and hide the exact counts.
    let flags = format!(
        "--upstream http://{} --redis {} --database {} --store-timeout 2s --workers 2 --cache-memory 8MiB",
        upstream.address,
        redis.url(),
        postgres.fresh_database()?
    );
    let start = || Node::start(binary, tempfile::tempdir()?, POLICY, &flags);
    let first = start()?;
    let keys = first.admin.create_keys((0..count * USERS).map(ledger::user_name))?;
    let mut site = Site { nodes: [first, start()?], upstream, redis };
    let load =
        Load::new(&site.nodes, Arc::clone(&ledger), keys, (length.as_secs_f64() * f64::from(rate)) as usize);

    let (mut checks, mut steadiness, mut rounds) = (Checks::default(), Steadiness::default(), Vec::new());
    for (number, trouble) in TROUBLES.into_iter().cycle().take(count).enumerate() {
        let fallbacks = site.sum("store_fallbacks_total", "")?;
        let requests = std::thread::scope(|scope| {
            let sending = scope.spawn(|| load.send_round(number, length));
            site.disturb(trouble, length)?;
            sending.join().map_err(|_| anyhow!("the load failed"))?
        })?;
        let round = Round { number, trouble, requests };
        site.come_to_rest(&mut checks, number)?;
        let fallbacks = site.sum("store_fallbacks_total", "")? - fallbacks;
        checks.expect(
            "Nodes count alone when Redis is away, and only then",
            (fallbacks > 0) == (trouble == Trouble::RedisRestart),
            || format!("{fallbacks} requests in round {number}"),
        );
        counts::check_round(&mut checks, &ledger, &round, &site.nodes)?;
        eprintln!(
            "Round {} of {count}: {}; {} failed checks",
            number + 1,
            steadiness.sample(&site.nodes)?,
            checks.failures()
        );
        rounds.push(round);
    }

    let metrics = site.nodes.iter().map(Node::metrics).collect::<Result<Vec<_>>>()?;
    for node in &mut site.nodes {
        checks.expect("SIGTERM ends a node with 0", node.process.terminate()?, || node.complaints());
        checks.expect("No node logs an error or a panic", node.complaints().is_empty(), || node.complaints());
    }
    // A new node knows only what the others left in the database.
    let witness = start().context("cannot start a node to read the database")?;
    counts::check_durable(&mut checks, &ledger, &rounds, &witness)?;
    reconcile::reconcile(&mut checks, &ledger, &rounds, &metrics, &witness)?;
    steadiness.check(&mut checks, length);
    checks.conclude()
}

impl Site {
    /// Two reloads, and between them the round's trouble.
    fn disturb(&mut self, trouble: Trouble, length: Duration) -> Result<()> {
        sleep(length / 10);
        self.reload(&format!("{EXTRA_BUDGET}{POLICY}"))?;
        sleep(length / 5);
        match trouble {
            Trouble::None => sleep(length / 10),
            Trouble::RedisRestart => {
                self.redis.stop()?;
                sleep(length / 10);
                self.redis.start_again()?;
            }
            Trouble::UpstreamRestart => self.upstream.restart(length / 10)?,
        }
        sleep(length / 5);
        self.reload(POLICY)
    }

    /// One node is told, and the other finds out.
    fn reload(&self, policy: &str) -> Result<()> {
        self.nodes.iter().try_for_each(|node| node.replace_policy(policy))?;
        self.nodes[0].process.signal(Signal::HUP)
    }

    fn come_to_rest(&self, checks: &mut Checks, round: usize) -> Result<()> {
        let stores_are_up = soon(|| Ok(self.sum("store_up", "")? == 4))?;
        checks.expect("Both stores are in use within 5 s", stores_are_up, || format!("round {round}"));
        let all_closed = soon(|| Ok(self.sum("open_connections", "")? == 0))?;
        checks.expect("No connection outlives its client", all_closed, || format!("round {round}"));
        Ok(())
    }

    fn sum(&self, metric: &str, label: &str) -> Result<u64> {
        self.nodes.iter().map(|node| node.metrics()?.sum(metric, label)).sum()
    }
}

/// Whether it comes true within 5 s.
fn soon(mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > Duration::from_secs(5) {
            return Ok(false);
        }
        sleep(Duration::from_millis(20));
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `cargo test --workspace` has built the gateway, one folder above this test.
    #[test]
    #[ignore = "needs PostgreSQL, Redis and the gateway's binary"]
    fn a_short_soak_reconciles() -> Result<()> {
        let binary = std::env::current_exe()?.with_file_name("../quotagate");
        soak(&binary, TROUBLES.len(), Duration::from_secs(2), 400)
    }
}
