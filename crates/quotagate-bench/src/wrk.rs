//! HTTP/1 load from wrk, with the checks that make its figures mean something.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::admin::{Admin, agent};
use crate::compare::{Load, Outcome};
use crate::rig::{Core, Rig};
use crate::servers::Server;

const CONNECTIONS: u64 = 64;

pub(crate) struct Wrk {
    /// Requested in turn.
    pub(crate) paths: Vec<String>,
    /// Further header lines.
    pub(crate) fields: &'static [&'static str],
    /// What every answer should be.
    pub(crate) status: u16,
}

impl Wrk {
    pub(crate) fn new(path: &str, status: u16) -> Self {
        Self { paths: vec![path.to_owned()], fields: &[], status }
    }

    /// Checks the status of one answer, and reads what is left of the server's counters.
    fn probe(&self, server: &Server) -> Result<Vec<u64>> {
        let agent = agent();
        let url = format!("http://{}{}", server.process.address, self.paths.first().context("no path")?);
        let call = || match &server.body {
            Some(body) => agent.post(&url).send(body),
            None => agent.get(&url).header("authorization", format!("Bearer {}", server.token)).call(),
        };
        // The first may spend a budget's last unit.
        call()?;
        let answer = call()?;
        ensure!(answer.status() == self.status, "it answered {}, not {}", answer.status(), self.status);
        let header = answer.headers().get("ratelimit").map_or(Ok(""), |value| value.to_str())?;
        server.counters.iter().map(|counter| remaining(header, counter.budget)).collect()
    }

    /// wrk only tells errors from successes; the probes check the exact status.
    fn check_statuses(&self, requests: u64, errors: u64, seconds: u32) -> Result<()> {
        let (wrong, allowed) = match self.status {
            ..400 => (errors, 0),
            // The strictest rate that nginx has lets one request a minute through.
            400.. => (requests.saturating_sub(errors), u64::from(seconds.div_ceil(60))),
        };
        ensure!(wrong <= allowed, "{wrong} of {requests} answers were not {}", self.status);
        Ok(())
    }
}

impl Load for Wrk {
    fn run(&self, rig: &Rig, server: &Server, seconds: u32) -> Result<Outcome> {
        let before = self.probe(server)?;
        let recorded = server.admin.as_ref().map(Admin::records).transpose()?;
        let (mut wrk, _script) = command(rig, "", CONNECTIONS, seconds)?;
        wrk.envs(server.body.iter().map(|body| ("BENCH_POST", body)));
        wrk.args(self.fields.iter().flat_map(|field| ["-H", field]));
        match &server.tokens {
            Some(file) => wrk.env("BENCH_TOKENS", file.path()),
            None => wrk.args(["-H", &format!("Authorization: Bearer {}", server.token)]),
        };
        let (outcome, errors) =
            totals(wrk.arg(format!("http://{}", server.process.address)).arg("--").args(&self.paths))?;
        let requests = outcome.requests;
        self.check_statuses(requests, errors, seconds)?;

        for ((counter, before), after) in server.counters.iter().zip(before).zip(self.probe(server)?) {
            check_moved(counter.budget, before.saturating_sub(after), requests / counter.one_in)?;
        }
        check_recorded(server, recorded, outcome.requests)?;
        Ok(outcome)
    }
}

/// Checks that the audit log has grown from `before` by `requests`, made with a key.
pub(crate) fn check_recorded(server: &Server, before: Option<u64>, requests: u64) -> Result<()> {
    if let Some((admin, before)) = server.admin.as_ref().zip(before) {
        check_moved("the audit log", admin.records()?.saturating_sub(before), requests)?;
        let keyed = |record: &Value| record["key"].is_string();
        ensure!(admin.latest_records(10)?.iter().all(keyed), "requests were recorded without a key");
    }
    Ok(())
}

/// wrk with its script, which `more` continues. The file must outlive the run.
pub(crate) fn command(
    rig: &Rig,
    more: &str,
    connections: u64,
    seconds: u32,
) -> Result<(Command, NamedTempFile)> {
    let mut script = NamedTempFile::new()?;
    script.write_all([include_str!("../configs/load.lua"), more].concat().as_bytes())?;
    let mut wrk = rig.pinned(Core::Other, "wrk");
    wrk.args(["-t1", &format!("-c{connections}"), &format!("-d{seconds}s"), "-s"]).arg(script.path());
    Ok((wrk, script))
}

/// Runs it, and also gives the number of answers that were errors.
pub(crate) fn totals(wrk: &mut Command) -> Result<(Outcome, u64)> {
    let output = wrk.output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    let totals = text.lines().find_map(|line| line.strip_prefix("totals ")).unwrap_or_default();
    let totals = totals.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let [requests @ (1..), errors, 0, elapsed, p99] = totals[..] else {
        bail!("wrk failed or lost requests:\n{text}");
    };
    Ok((
        Outcome { requests, elapsed: Duration::from_micros(elapsed), p99: Duration::from_micros(p99) },
        errors,
    ))
}

fn check_moved(what: &str, moved: u64, expected: u64) -> Result<()> {
    // Requests in flight when wrk stops are counted but not reported, and so are the probes.
    let allowed = expected..=expected + 2 * CONNECTIONS;
    ensure!(allowed.contains(&moved), "{what} moved by {moved}, not {expected}");
    Ok(())
}

fn remaining(header: &str, budget: &str) -> Result<u64> {
    let list: sfv::List = sfv::Parser::new(header).parse()?;
    let left = list.iter().find_map(|entry| match entry {
        sfv::ListEntry::Item(item) if item.bare_item.as_string()?.as_str() == budget => {
            item.params.get(sfv::key_ref("r"))?.as_integer()
        }
        _ => None,
    });
    Ok(i64::from(left.with_context(|| format!("no {budget} in RateLimit: {header:?}"))?).try_into()?)
}
