//! The audit record and the metrics of each request.

use serde_json::Value;

use super::*;

async fn each_request_has_one_record_and_no_secret_is_kept(setup: impl Fn(&str) -> Setup) {
    let policy = format!("exempt = \"/health\"\n{VERIFY}")
        + &budget("pdf", 1, "match = \"/invoices/{item}\"")
        + &budget("trial", 1, "match = \"/reset/{secret}\"\nwhen_spent = \"shadow\"");
    let upstream = application().await;
    let mut gateway = setup(&policy).flags(&["--log-level", "debug"]).start(&upstream.url()).await;
    let key = gateway.key("ada").await;

    let first = gateway.get("/invoices/7?token=hush-query").bearer(&key.secret).await;
    gateway.get("/invoices/8").bearer(&key.secret).await;
    for _ in 0..2 {
        gateway.get("/reset/hush-path").header("cookie", "sign_in=user-bob; other=hush-cookie").await;
    }
    gateway.get("/wrong").bearer("hush-token").await;
    gateway.get("/health").await;
    gateway.get(&format!("/keys/{}", key.secret)).await;
    gateway.raw("GET /no-host HTTP/1.1\r\n\r\n").await.answer().await.assert_status(400);
    let before = upstream.count();
    let hanging = gateway.raw("GET /slow HTTP/1.1\r\nhost: a\r\nx-test-hold: 1\r\n\r\n").await;
    upstream.reached(before + 1).await;
    drop(hanging);
    until("the hang-up", async || upstream.cancelled() == 1).await;

    let lines = [
        "quotagate_requests_total{outcome=\"admitted\",status=\"2xx\"} 4\n",
        "quotagate_requests_total{outcome=\"refused\",status=\"4xx\"} 1\n",
        "quotagate_requests_total{outcome=\"denied\",status=\"4xx\"} 1\n",
        "quotagate_requests_total{outcome=\"exempt\",status=\"2xx\"} 1\n",
        "quotagate_refusals_total{budget=\"pdf\"} 1\n",
        "quotagate_shadow_refusals_total{budget=\"trial\"} 1\n",
        "quotagate_request_duration_seconds_bucket{le=\"+Inf\"} 9\n",
    ];
    assert_mentions(&String::from_utf8_lossy(&gateway.admin("GET /metrics").await.body), &lines);

    gateway.stop().await;
    let mut kept = gateway.log().into_bytes();
    for file in std::fs::read_dir(gateway.scratch.path("data")).unwrap() {
        kept.extend(std::fs::read(file.unwrap().path()).unwrap_or_default());
    }
    let gateway = gateway.restart().await;
    let records = gateway.records(&["--kind", "request"]).await;
    // Records are stored compressed, so the files alone would not show what is in them.
    let kept = format!("{}{records:?}", String::from_utf8_lossy(&kept));
    assert!(["hush", "user-bob", &key.secret].iter().all(|secret| !kept.contains(secret)));

    let facts =
        |record: &Value| json!(["path", "status", "user", "key", "item", "budget"].map(|name| &record[name]));
    let expected = [
        json!(["/invoices/7", 200, "ada", key.id, "7", null]),
        json!(["/invoices/8", 429, "ada", key.id, "8", "pdf"]),
        json!(["/reset/***", 200, "bob", null, null, null]),
        json!(["/reset/***", 200, "bob", null, null, "trial"]),
        json!(["/wrong", 401, null, null, null, null]),
        json!(["/health", 200, null, null, null, null]),
        json!(["/keys/***", 200, null, null, null, null]),
        json!(["/no-host", 400, null, null, null, null]),
        json!(["/slow", 499, null, null, null, null]),
    ];
    assert_eq!(records.len(), expected.len(), "{records:#?}");
    for wanted in &expected {
        assert!(records.iter().any(|record| facts(record) == *wanted), "no {wanted} in {records:#?}");
    }
    let record =
        records.iter().find(|record| record["request_id"].as_str() == first.header("x-request-id")).unwrap();
    assert_eq!([&record["method"], &record["address"]], ["GET", "127.0.0.1"]);
}

on_both_databases!(each_request_has_one_record_and_no_secret_is_kept);
