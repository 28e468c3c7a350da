//! `replay` on the log of a server that stands behind a load balancer.

use serde_json::{Value, json};

use crate::support::*;

const REQUEST: &str = "[04/Mar/2026:10:05:00 +0000] \"GET /items HTTP/1.1\" 200 52";

/// A line in each format, for a request from the peer 10.0.0.7 with this `X-Forwarded-For`.
fn lines(list: &str) -> [String; 8] {
    let headers = json!({ "X-Forwarded-For": list.split(", ").collect::<Vec<_>>() });
    let caddy = json!({ "remote_ip": "10.0.0.7", "client_ip": "10.0.0.7", "method": "GET", "uri": "/", "headers": headers });
    [
        format!("{list}, 10.0.0.7 - - {REQUEST}"),
        format!("\"{},10.0.0.7\" - - {REQUEST}", list.replace(' ', "")),
        format!("api.example:443 {list}, 10.0.0.7 - - {REQUEST}"),
        format!("{list} 10.0.0.7 - - {REQUEST}"),
        format!("10.0.0.7 - - {REQUEST} \"-\" \"curl \\\" \\\"192.0.2.9\" \"{list}\""),
        format!("10.0.0.7 - - {REQUEST} \"-\" \"curl\" \"{list}\" rt=0.002"),
        json!({ "ts": 1772618400.5, "status": 200, "request": caddy }).to_string(),
        json!({
            "ClientAddr": "10.0.0.7:50001", "ClientHost": list, "DownstreamStatus": 200,
            "RequestMethod": "GET", "RequestPath": "/", "StartUTC": "2026-03-04T10:00:00Z",
        })
        .to_string(),
    ]
}

async fn replay(log: &[String], flags: &[&str]) -> String {
    let scratch = Scratch::new();
    scratch.write("policy.toml", budget("api", 1, ""));
    scratch.write("access.log", log.join("\n"));
    scratch.run(&[&["replay", "policy.toml", "access.log"], flags].concat(), 0).await.stdout()
}

async fn report(log: &[String], flags: &[&str]) -> Value {
    serde_json::from_str(&replay(log, &[flags, &["--json"]].concat()).await).unwrap()
}

#[tokio::test]
async fn every_format_gives_the_client_that_serve_would_find() {
    let cases = [
        ("1", "203.0.113.1", "203.0.113.1"),
        ("1", "junk, 198.51.100.9, 203.0.113.1:4711", "203.0.113.1"),
        ("2", "198.51.100.9, 203.0.113.1, 192.0.2.5", "203.0.113.1"),
        ("private", "198.51.100.9, 64:ff9b::cb00:7101, 10.1.1.1", "203.0.113.1"),
        ("private", "2001:db8::1", "2001:db8::/56"),
    ];
    for (trust, list, client) in cases {
        let report = report(&lines(list), &["--trust-proxy", trust]).await;
        assert_eq!(
            [&report["requests"], &report["callers"], &report["forwarded"]["followed"]],
            [8, 1, 8],
            "{list}"
        );
        assert_eq!(report["refusals"][0]["caller"], client);
    }
}

#[tokio::test]
async fn the_report_says_when_forwarded_addresses_are_ignored() {
    let [first, second] = ["203.0.113.1, 10.1.1.1", "203.0.113.2, 10.1.1.1"].map(lines);
    for log in first.into_iter().zip(second).map(<[String; 2]>::from) {
        for flags in [&[][..], &["--trust-proxy", "loopback"]] {
            let text = replay(&log, flags).await;
            assert_mentions(&text, &["from 1 caller", "forwarded addresses", "2 requests", "--trust-proxy"]);
        }
        let text = replay(&log, &["--trust-proxy", "private"]).await;
        assert!(text.contains("from 2 callers") && !text.contains("forwarded"), "{text}");
    }
}

#[tokio::test]
async fn a_log_that_names_its_clients_keeps_them() {
    let plain = [1, 2].map(|client| format!("203.0.113.{client} - - {REQUEST} \"-\" \"192.0.2.9\""));
    assert_mentions(
        &replay(&plain, &["--trust-proxy", "1"]).await,
        &["from 2 callers", "no forwarded address"],
    );
    let resolved = [format!("203.0.113.1 - - {REQUEST} \"-\" \"curl\" \"203.0.113.1, 10.0.0.7\"")];
    assert!(!replay(&resolved, &[]).await.contains("forwarded"));
}

#[tokio::test]
async fn a_trusted_proxys_requests_with_no_readable_client_share_a_counter() {
    let log =
        ["-", "203.0.113.1, unknown"].map(|list| format!("10.0.0.7 - - {REQUEST} \"-\" \"curl\" \"{list}\""));
    assert_eq!(report(&log, &["--trust-proxy", "private"]).await["refusals"][0]["caller"], "unknown");
}
