use serde_json::json;

use crate::{budget, column, line, record, replay, report};

#[test]
fn lines_are_judged_in_the_order_of_their_times() {
    let log = [130, 0, 65, 59, 200].map(|second| line(1, second, "GET /", 200)).concat();
    let report = replay(&budget("api", 1, ""), log + &line(2, 0, "GET /", 200));
    assert_eq!([&report["refused"], &report["refused_callers"], &report["callers"]], [1, 1, 2]);
    assert_eq!(
        report["refusals"],
        json!([{"kind": "address", "caller": "192.0.2.1", "requests": 5, "refused": 1, "budgets": ["api"]}])
    );
    assert_eq!(
        (&report["timeline"]["step_seconds"], &report["timeline"]["refused"][29]),
        (&json!(2), &json!(1))
    );
}

#[test]
fn an_ipv6_network_is_one_caller() {
    let log = ["2001:db8::1", "2001:db8:0:ff::2"]
        .map(|address| line(1, 0, "GET /", 200).replace("192.0.2.1", address));
    assert_eq!(
        column(&replay(&budget("api", 1, ""), log.concat())["refusals"], "caller"),
        json!(["2001:db8::/56"])
    );
}

#[test]
fn the_logged_status_decides_refunds() {
    let refused = |more: &str, statuses: &[u16]| {
        let log: String = statuses.iter().map(|&status| line(1, 0, "POST /a/7", status)).collect();
        replay(&budget("api", 2, &format!("match = [\"/a/{{item}}\"]\n{more}")), log)["refused"].clone()
    };
    assert_eq!(refused("count = \"failures\"", &[200, 200, 200, 401, 401, 200]), 1);
    assert_eq!(refused("per = \"item\"", &[404, 403, 401, 200, 200, 404]), 1);
}

#[test]
fn a_refusal_in_the_audit_log_has_no_status_to_earn_a_refund_with() {
    let policy = budget("api", 2, "count = \"failures\"\nsuccess = [\"2xx\", \"4xx\"]");
    let report = replay(&policy, record(json!({"status": 429, "budget": "old"})).repeat(3));
    assert_eq!(
        report["against_log"],
        json!({"refused_before": 3, "newly_refused": 0, "no_longer_refused": 2})
    );
    assert_eq!(column(&report["gaps"], "lacks"), json!(["status"]));
    // The upstream's own 429 is a status like any other.
    assert_eq!(replay(&policy, record(json!({"status": 429})).repeat(3))["refused"], 0);
}

#[test]
fn a_slot_is_held_for_the_logged_duration() {
    let at = |second| record(json!({"time": format!("2026-03-04T10:00:0{second}Z"), "duration_ms": 2000}));
    let report = replay(&budget("api", 1, "algorithm = \"concurrent\""), [0, 1, 2, 3, 5].map(at).concat());
    assert_eq!(report["timeline"]["refused"], json!([0, 1, 0, 1, 0, 0]));
}

#[test]
fn a_shadow_budget_is_reported_and_refuses_no_one() {
    let report = replay(&budget("trial", 1, "when_spent = \"shadow\""), line(1, 0, "GET /", 200).repeat(3));
    assert_eq!([&report["refused"], &report["refused_callers"]], [0, 0]);
    assert_eq!(column(&report["budgets"], "refused"), json!([2, 0]));
}

#[test]
fn it_names_the_budgets_that_a_log_cannot_judge() {
    let policy = [
        budget("by-host", 1, "per = \"address\"\nhosts = [\"a.example\"]"),
        budget("slots", 1, "per = \"address\"\nalgorithm = \"concurrent\""),
        budget("tokens", 9, "per = \"address\"\ncost = { response_header = \"x-cost\" }"),
        budget("long", 9, "per = \"address\"\nquery_span = { from = \"a\", to = \"b\", over = \"1d\" }"),
        budget("keys", 9, "per = \"key\""),
    ];
    let access = replay(&policy.concat(), line(1, 0, "GET /", 200).repeat(3));
    assert_eq!(access["refused"], 0);
    assert_eq!(column(&access["gaps"], "budget"), json!(["by-host", "slots", "tokens", "keys"]));
    assert_eq!(column(&access["gaps"], "lacks"), json!(["host", "duration", "cost", "user"]));
    assert_eq!(
        column(&replay(&policy.concat(), record(json!({})))["gaps"], "lacks"),
        json!(["host", "cost", "query"])
    );
}

#[test]
fn a_suggestion_is_the_least_limit_that_spares_its_share_of_callers() {
    // Client n sends n requests in one minute, and one more long after.
    let log: String =
        (1..=200).map(|n| line(n, 0, "GET /", 200).repeat(n.into()) + &line(n, 600, "GET /", 200)).collect();
    let found = &replay(&budget("api", 5, ""), &log)["suggestions"][0];
    assert_eq!(
        ["callers", "current", "p50", "p99", "p99_9", "max"].map(|name| &found[name]),
        [200, 5, 100, 198, 200, 200]
    );
    assert_eq!(replay(&budget("api", 198, ""), &log)["refused_callers"], 2);

    let keyed = &replay(&budget("api", 9, "per = \"key\"\nkey_default = 4"), &log)["suggestions"][0];
    assert_eq!((keyed["setting"].as_str(), keyed["current"].as_u64()), (Some("key_default"), Some(4)));
}

#[test]
fn a_comparison_shows_who_gains_and_who_loses() {
    let log = line(1, 0, "GET /a", 200).repeat(4) + &line(2, 0, "GET /b", 200).repeat(3);
    let [new, old] = ["a", "b"].map(|path| budget("api", 1, &format!("match = [\"/{path}\"]")));
    let against = &serde_json::to_value(report(&new, Some(&old), log)).unwrap()["against"];
    assert_eq!([&against["newly_refused"], &against["no_longer_refused"]], [3, 2]);
    assert_eq!(column(&against["losers"], "caller"), json!(["192.0.2.1"]));
    assert_eq!(column(&against["gainers"], "caller"), json!(["192.0.2.2"]));
}

#[test]
fn a_suggested_burst_is_enough_for_a_key_with_a_lower_limit() {
    let policy = |burst| {
        budget(
            "api",
            100,
            &format!("algorithm = \"bucket\"\nper = \"key\"\nkey_default = 10\nburst = {burst}"),
        )
    };
    let log = line(1, 0, "GET /", 200).repeat(5);
    assert_eq!(replay(&policy(20), &log)["suggestions"][0]["max"], 50);
    assert_eq!([49, 50].map(|burst| replay(&policy(burst), &log)["refused"].clone()), [1, 0]);
}
