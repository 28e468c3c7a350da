//! Times in JSON and CSV always have three decimals, so that they sort as text.

use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_three_decimals(time: &str) {
    let shape = time.replace(|digit: char| digit.is_ascii_digit(), "0");
    assert_eq!(shape, "0000-00-00T00:00:00.000Z", "{time}");
}

#[tokio::test]
async fn keys_and_links_have_three_decimals() {
    let (gateway, _upstream) = serve("").await;
    for (sent, printed) in [("58", "58.000"), ("58.2", "58.200"), ("58.249999", "58.249")] {
        let expires_at = format!("2999-01-01T00:00:{sent}Z");
        let key = gateway.key_with(json!({ "user": "ada", "expires_at": expires_at })).await;
        gateway.cli(&["keys", "rotate", &key.id]).await;
        let revoked = &gateway.cli_json(&["keys", "revoke", &key.id]).await[0];
        assert_eq!(revoked["expires_at"], format!("2999-01-01T00:00:{printed}Z"));
        for field in ["created_at", "revoked_at", "old_secret_expires_at"] {
            assert_three_decimals(revoked[field].as_str().unwrap());
        }
    }
    for line in ["POST /v1/users/ada/link", "POST /v1/console/link"] {
        let link = gateway.admin(line).json(&json!({})).await.assert_status(201).json();
        assert_three_decimals(link["expires_at"].as_str().unwrap());
    }
}

#[tokio::test]
async fn audit_records_have_three_decimals() {
    let (gateway, _upstream) = serve("").await;
    // Only a time that ends in a zero could be cut short.
    until("a record whose time ends in a zero", async || {
        for _ in 0..20 {
            gateway.get("/").await;
        }
        let records = gateway.records(&[]).await;
        let times: Vec<_> = records.iter().map(|record| record["time"].as_str().unwrap()).collect();
        times.iter().for_each(|time| assert_three_decimals(time));
        times.iter().any(|time| time.ends_with("0Z"))
    })
    .await;
    for row in gateway.cli(&["audit", "--csv"]).await.lines().skip(1) {
        assert_three_decimals(row.split(',').next().unwrap());
    }
}

#[tokio::test]
async fn a_replay_report_has_three_decimals() {
    let scratch = Scratch::new();
    scratch.write("policy.toml", "");
    scratch.write("access.log", "192.0.2.1 - - [04/Mar/2026:10:05:00 +0000] \"GET / HTTP/1.1\" 200 52\n");
    let output = scratch.run(&["replay", "policy.toml", "access.log", "--json"], 0).await.stdout();
    let report: Value = serde_json::from_str(&output).unwrap();
    for time in [&report["from"], &report["to"], &report["timeline"]["start"]] {
        assert_three_decimals(time.as_str().unwrap());
    }
}
