//! Has the binary store some of everything, and keeps the files.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use super::*;

pub(super) async fn single_node(folder: &Path) {
    run(setup, folder, || {}).await;
}

pub(super) async fn shared_stores(folder: &Path, postgres: &Postgres, redis: &Redis) {
    let url = postgres.fresh_database().unwrap();
    let setup = |policy: &str| setup(policy).database(&url).flags(&["--redis", &redis.url()]);
    run(setup, folder, || write_packed(&folder.join("redis.rdb"), &redis.snapshot().unwrap())).await;
    write_packed(&folder.join("postgres.sql"), postgres.dump(&url).unwrap().as_bytes());
}

/// `while_slot_is_held` is called after the last charge.
async fn run(setup: impl Fn(&str) -> Setup, folder: &Path, while_slot_is_held: impl FnOnce()) {
    // A sliding window keeps one entry for each sixtieth. A short one gives a counter several in seconds.
    let short_windows = POLICY.replace("\"3660d\" # Short", "\"1m\" # Short");
    let (mut gateway, upstream) = setup(&short_windows).serve().await;
    let secrets = make_keys_and_users(&gateway).await;
    for _ in 0..2 {
        spend(&gateway, &secrets).await;
        sleep(Duration::from_millis(1100)).await;
    }
    gateway.reload(POLICY).await;
    spend(&gateway, &secrets).await;

    gateway.get("/once").bearer(&secrets.ada).await.assert_status(200);
    gateway.get("/once").bearer(&secrets.ada).await.assert_refused_by("once");
    gateway.get("/things/7").bearer(&secrets.revoked).caller("198.51.100.2").await.assert_status(401);
    for (order, _) in orders(&gateway, &secrets) {
        order.await.assert_status(201);
    }
    order_with_unknown_outcome(&gateway, &secrets).await.assert_status(502);

    let seen = upstream.count();
    let held = gateway.get("/slot").bearer(&secrets.slot_holder).held().spawn();
    upstream.reached(seen + 1).await;
    while_slot_is_held();
    // The records of slow requests are stored in blocks of their own.
    sleep(Duration::from_millis(1100)).await;
    upstream.release();
    held.await.unwrap().assert_status(200);

    let last_record = async || gateway.records(&[]).await.iter().any(|record| record["path"] == "/slot");
    until("the last record", last_record).await;
    let report = Report {
        secrets,
        keys: gateway.cli_json(&["keys", "list"]).await,
        users: gateway.cli_json(&["users", "list"]).await,
        counters: counters(&gateway).await,
        records: gateway.records(&[]).await,
    };
    gateway.stop().await;

    for file in gateway.scratch.path("data").read_dir().unwrap().map(Result::unwrap) {
        write_packed(&folder.join("data").join(file.file_name()), &fs::read(file.path()).unwrap());
    }
    write_packed(&folder.join("report.json"), &serde_json::to_vec_pretty(&report).unwrap());
}

async fn make_keys_and_users(gateway: &Gateway) -> Secrets {
    gateway.set_user("ada", json!({ "roles": ["pro", "staff"], "org": "acme" })).await;
    gateway.set_user("bo", json!({ "limits": { "rolling": 70 } })).await;
    gateway.set_user("zoë", json!({ "org": "Ærø" })).await;
    let ada = json!({
        "user": "ada",
        "name": "Ada's laptop",
        "scopes": ["read", "write"],
        "limit": 60,
        "expires_at": "2999-01-01T00:00:00.5Z",
    });
    let ada = gateway.key_with(ada).await;
    let bo = gateway.key_with(json!({ "user": "bo", "item": "7" })).await;
    let grace = json!({ "grace_seconds": 3650 * 86_400 });
    let rotated = gateway.admin(&format!("POST /v1/keys/{}/rotate", bo.id)).json(&grace).await;
    let revoked = gateway.key("ada").await;
    gateway.cli(&["keys", "revoke", &revoked.id]).await;
    let soon = Timestamp::now() + Duration::from_secs(2);
    let expired = gateway.key_with(json!({ "user": "ada", "expires_at": soon })).await;
    gateway.cli(&["reset", "--address", "198.51.100.9"]).await;
    Secrets {
        ada: ada.secret,
        bo: Key::of(&rotated.assert_status(200).json()).secret,
        bo_before_rotation: bo.secret,
        slot_holder: gateway.key("cy").await.secret,
        revoked: revoked.secret,
        expired: expired.secret,
    }
}

async fn spend(gateway: &Gateway, secrets: &Secrets) {
    for secret in [&secrets.ada, &secrets.ada, &secrets.bo] {
        gateway.get("/things/7").bearer(secret).await.assert_status(200);
    }
    for address in ANONYMOUS {
        gateway.get("/things/7").caller(address).await.assert_status(200);
    }
}
