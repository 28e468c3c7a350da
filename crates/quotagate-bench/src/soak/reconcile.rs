//! The ledger against the upstream's calls, the audit log and the metrics, request by request.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde_json::Value;

use super::checks::Checks;
use super::ledger::{Kind, Ledger, Line, Outcome, Round, Trouble, user_name};
use super::node::{Metrics, Node};

type ByStatus = BTreeMap<u16, u64>;

pub(super) fn reconcile(
    checks: &mut Checks,
    ledger: &Ledger,
    rounds: &[Round],
    metrics: &[Metrics],
    node: &Node,
) -> Result<()> {
    let lines = ledger.lines();
    let (mut answers, mut runs_by_key) = (ByStatus::new(), HashMap::<_, u64>::new());
    for round in rounds {
        for number in round.requests.clone() {
            let line = &lines[number];
            check_request(checks, &lines, number, round.trouble);
            *answers.entry(line.outcome.status()).or_default() += 1;
            if line.kind == Kind::Create {
                *runs_by_key.entry((line.user, line.topic)).or_default() += u64::from(line.upstream_calls);
            }
        }
    }
    for (key, &runs) in &runs_by_key {
        checks.expect("No idempotent create runs twice", runs <= 1, || format!("{key:?} ran {runs} times"));
    }
    let records = check_audit_log(checks, &lines, node)?;
    let sum = |metric, label: &str| metrics.iter().map(|node| node.sum(metric, label)).sum::<Result<u64>>();
    for class in 1..=5 {
        let recorded: u64 = records.range(class * 100..class * 100 + 100).map(|(_, count)| count).sum();
        let counted = sum("requests_total", &format!("{class}xx"))?;
        checks.expect("The metrics agree with the audit log", counted == recorded, || {
            format!("{class}xx: {counted} against {recorded}")
        });
    }
    let (refusals, refused) = (sum("refusals_total", "")?, answers.get(&429).copied().unwrap_or_default());
    checks.expect("The metrics count every refusal", refusals == refused, || {
        format!("{refusals} of {refused}")
    });
    let (reloads, failed) = (sum("policy_reloads_total", "")?, sum("policy_reload_failures_total", "")?);
    checks.expect("Every reload takes effect", reloads >= 4 * rounds.len() as u64 && failed == 0, || {
        format!("{reloads} did, {failed} failed")
    });

    let count = |wanted: fn(&Line) -> bool| lines.iter().filter(|line| wanted(line)).count();
    let restarts = |trouble| rounds.iter().filter(|round| round.trouble == trouble).count();
    println!("Requests sent      {}", lines.len());
    println!("Answers            {} {answers:?} (499: hung up)", answers.values().sum::<u64>());
    println!("Audit records      {} {records:?}", records.values().sum::<u64>());
    println!("Metrics            {}", sum("requests_total", "")?);
    println!("Upstream calls     {}", lines.iter().map(|line| u64::from(line.upstream_calls)).sum::<u64>());
    println!("Decisions          {}", count(|line| matches!(line.kind, Kind::Decide | Kind::ForwardAuth)));
    let repeated = |kind| {
        lines
            .iter()
            .filter(move |line| line.kind == kind && matches!(line.outcome, Outcome::Repeated { .. }))
            .count()
    };
    let (hits, replays) = (repeated(Kind::Cached), repeated(Kind::Create));
    checks.expect(
        "The load meets refusals, cache hits and replays",
        refused > 0 && hits > 0 && replays > 0,
        String::new,
    );
    println!("Cache hits         {hits}");
    println!("Idempotent creates {} run, {replays} replayed", runs_by_key.values().sum::<u64>());
    println!("Reloads            {reloads}");
    println!(
        "Redis restarts     {} ({} requests counted alone)",
        restarts(Trouble::RedisRestart),
        sum("store_fallbacks_total", "")?
    );
    println!("Upstream restarts  {}", restarts(Trouble::UpstreamRestart));
    Ok(())
}

fn check_request(checks: &mut Checks, lines: &[Line], number: usize, trouble: Trouble) {
    let (line, upstream_restarts) = (&lines[number], trouble == Trouble::UpstreamRestart);
    let detail = || format!("{number}, {trouble:?}: {line:?}");
    let is_expected = match line.outcome {
        Outcome::NoAnswer | Outcome::Unexpected(_) => false,
        Outcome::Cut | Outcome::Unreachable | Outcome::UpstreamFailed | Outcome::MayHaveRun => {
            upstream_restarts
        }
        Outcome::Refused => line.user.is_some(),
        Outcome::Repeated { of } => lines.get(of).is_some_and(|first| {
            (first.kind, first.user, first.topic) == (line.kind, line.user, line.topic)
                && first.upstream_calls > 0
        }),
        _ => true,
    };
    checks.expect("Every request gets its own answer, and fails only with the upstream", is_expected, detail);

    // A request with no body is sent once more if a reused connection dies under it.
    let resent = u8::from(upstream_restarts && !matches!(line.kind, Kind::Rows | Kind::Create));
    let calls = match line.outcome {
        Outcome::Relayed(_) | Outcome::HungUp | Outcome::Cut => 1..=1 + resent,
        Outcome::UpstreamFailed => 0..=1 + resent,
        _ => 0..=0,
    };
    checks.expect(
        "The upstream sees what was admitted, and nothing else",
        calls.contains(&line.upstream_calls),
        detail,
    );
}

fn check_audit_log(checks: &mut Checks, lines: &[Line], node: &Node) -> Result<ByStatus> {
    let (mut by_status, mut by_request) = (ByStatus::new(), vec![0_u32; lines.len()]);
    for text in node.admin.lines("/v1/audit/export?format=jsonl&kind=request")? {
        let record: Value = serde_json::from_str(&text?)?;
        let status = record["status"].as_u64().unwrap_or_default() as u16;
        *by_status.entry(status).or_default() += 1;
        let number = record["request_id"].as_str().and_then(|id| id.parse::<usize>().ok());
        let line = number.and_then(|number| lines.get(number));
        let agrees = line.is_some_and(|line| {
            // The answer may have been on its way, and a call with a slot runs on.
            let crossed = line.outcome == Outcome::HungUp && [200, 502].contains(&status);
            (status == line.outcome.status() || crossed)
                && record["user"].as_str() == line.user.map(user_name).as_deref()
        });
        checks.expect("A record has its request's status and user", agrees, || {
            format!("{record} for {line:?}")
        });
        number.and_then(|number| by_request.get_mut(number)).into_iter().for_each(|count| *count += 1);
    }
    for (number, records) in by_request.into_iter().enumerate() {
        checks.expect("Every request has exactly one record", records == 1, || {
            format!("{number} has {records}: {:?}", lines[number])
        });
    }
    Ok(by_status)
}
