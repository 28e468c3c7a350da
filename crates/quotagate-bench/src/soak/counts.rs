//! The counts that the nodes report, against the charges that the ledger implies.

use anyhow::Result;

use super::checks::Checks;
use super::ledger::{Kind, Ledger, Line, Outcome, Round, user_name};
use super::load::{ROWS, USERS};
use super::node::Node;
use super::soon;
use super::upstream::TOKENS;

/// The budgets that some users spend, and the requests that meet them.
const TIGHT: [(&str, &[Kind]); 5] = [
    ("rolling", &[Kind::Rolling, Kind::Decide]),
    ("fixed", &[Kind::Fixed, Kind::ForwardAuth]),
    ("calendar", &[Kind::Calendar]),
    ("bucket", &[Kind::Bucket]),
    ("durable", &[Kind::Durable]),
];
const TIGHT_LIMIT: u64 = 150;
const WIDE: [&str; 4] = ["failures", "tokens", "rows", "all"];
const SLOTS: u64 = 3;

/// What a request leaves on a budget once it is settled.
fn charge(budget: &str, line: &Line) -> u64 {
    match (budget, line.kind, line.outcome) {
        (.., Outcome::Refused) => 0,
        ("failures", Kind::Failures, Outcome::Relayed(200)) | ("rows", Kind::Rows, Outcome::Unreachable) => 0,
        ("rows", Kind::Rows, _) => ROWS,
        ("tokens", Kind::Tokens, Outcome::Relayed(_) | Outcome::Cut) => TOKENS,
        ("failures", Kind::Failures, _) | ("tokens", Kind::Tokens, _) | ("all", ..) => 1,
        _ => TIGHT.iter().any(|(name, kinds)| *name == budget && kinds.contains(&line.kind)).into(),
    }
}

/// Each user of a round, with their requests.
fn by_user(ledger: &Ledger, round: &Round) -> impl Iterator<Item = (String, Vec<Line>)> {
    (round.number * USERS..(round.number + 1) * USERS).map(|user| {
        let lines = &ledger.lines()[round.requests.clone()];
        (user_name(user), lines.iter().filter(|line| line.user == Some(user)).copied().collect())
    })
}

fn charged(budget: &str, lines: &[Line]) -> u64 {
    lines.iter().map(|line| charge(budget, line)).sum()
}

pub(super) fn check_round(
    checks: &mut Checks,
    ledger: &Ledger,
    round: &Round,
    nodes: &[Node; 2],
) -> Result<()> {
    for (user, lines) in by_user(ledger, round) {
        let whose = format!("{user}, {:?}", round.trouble);
        check_limits(checks, round, &whose, &lines);
        for node in nodes {
            let is_free = soon(|| Ok(node.usage(&user)?.used("slots")? == 0))?;
            checks.expect("Every slot is freed", is_free, || whose.clone());
        }
        let usages = [nodes[0].usage(&user)?, nodes[1].usage(&user)?];
        for budget in TIGHT.map(|(name, _)| name).into_iter().chain(WIDE) {
            let (charged, used) =
                (charged(budget, &lines), [usages[0].used(budget)?, usages[1].used(budget)?]);
            let detail = || format!("{whose}, {budget}: charged {charged}, the nodes say {used:?}");
            if round.budgets() == 1 || budget == "durable" {
                checks.expect("Both nodes' counts equal the admitted charges", used == [charged; 2], detail);
            } else {
                // Each node still knows its own admissions.
                let is_bounded = used[0].max(used[1]) <= charged && charged <= used[0] + used[1];
                checks.expect(
                    "Across a Redis restart no charge is doubled, or lost by its node",
                    is_bounded,
                    detail,
                );
            }
        }
    }
    Ok(())
}

fn check_limits(checks: &mut Checks, round: &Round, whose: &str, lines: &[Line]) {
    for (budget, kinds) in TIGHT {
        let admitted = charged(budget, lines);
        let asked = lines.iter().filter(|line| kinds.contains(&line.kind)).count() as u64;
        let most = TIGHT_LIMIT * if budget == "durable" { 1 } else { round.budgets() };
        let detail = || format!("{whose}, {budget}: {admitted} of {asked}");
        checks.expect(
            "No more than the limit passes (twice that across a Redis restart)",
            admitted <= most,
            detail,
        );
        checks.expect("No one is refused below the limit", admitted >= asked.min(TIGHT_LIMIT), detail);
    }
    let busiest = lines.iter().map(|line| u64::from(line.slots_in_use)).max().unwrap_or_default();
    checks.expect(
        "The upstream has no more calls at once than there are slots",
        busiest <= SLOTS * round.budgets(),
        || format!("{whose}: {busiest}"),
    );
}

pub(super) fn check_durable(
    checks: &mut Checks,
    ledger: &Ledger,
    rounds: &[Round],
    node: &Node,
) -> Result<()> {
    for (user, lines) in rounds.iter().flat_map(|round| by_user(ledger, round)) {
        let (charged, used) = (charged("durable", &lines), node.usage(&user)?.used("durable")?);
        checks.expect("Durable counts outlast the nodes", used == charged, || {
            format!("{user}: charged {charged}, stored {used}")
        });
    }
    Ok(())
}
