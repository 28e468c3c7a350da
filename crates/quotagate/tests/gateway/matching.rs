//! Which budgets a request meets, however it is spelled.

use crate::support::*;

/// Checks which of these request lines count against the budget `api`, made of `keys`.
async fn check(keys: &str, counted: &[&str], passed_by: &[&str]) {
    let (gateway, _upstream) = serve(&budget("api", 1000, keys)).await;
    for (lines, expected) in [(counted, "api"), (passed_by, "default")] {
        for line in lines {
            assert_eq!(gateway.call(line).await.budgets(), [expected], "{line}");
        }
    }
}

#[tokio::test]
async fn patterns_match_methods_segments_and_tails() {
    check(
        r#"match = ["post|PUT /users/{id}", "GET /report", "/api/{*rest}"]"#,
        &["POST /users/1", "PUT /users/a?b=c", "GET /report", "HEAD /report", "DELETE /api", "GET /api/a/b"],
        &["GET /users/1", "POST /users", "POST /users/1/x", "POST /report", "GET /apiary", "GET /?p=/api"],
    )
    .await;
}

#[tokio::test]
async fn every_spelling_of_a_path_shares_its_budget() {
    let (gateway, upstream) = serve(&budget("login", 1, r#"match = ["/login"]"#)).await;
    gateway.post("/login").await.assert_status(200);
    let spellings = "/LOGIN /login/ //login /%6Cogin /%6cogin /./login /x/../login /x/%2e%2e/login \
                     /../login /login.json /login;a=b /login?a=b /x/..%2Flogin /LOGIN.json/";
    for path in spellings.split(' ') {
        assert_eq!(gateway.post(path).await.status, 429, "{path}");
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_method_override_meets_the_budgets_of_both_methods() {
    let policy =
        budget("deletes", 9, r#"match = ["DELETE /a"]"#) + &budget("posts", 9, r#"match = ["POST /a"]"#);
    let (gateway, _upstream) = serve(&policy).await;
    for name in ["x-http-method-override", "x-http-method", "x-method-override"] {
        assert_eq!(gateway.post("/a").header(name, "delete").await.budgets(), ["deletes", "posts"], "{name}");
    }
}

#[tokio::test]
async fn except_relaxes_only_as_sent() {
    check(
        "match = [\"/api/{*rest}\"]\nexcept = [\"GET /api/free/{*rest}\"]",
        &[
            "POST /api/free/a",
            "GET /api/FREE/a",
            "GET /api/free/../paid",
            "GET /api/free/a%2Fb",
            "GET /api/%66ree",
        ],
        &["GET /api/free", "GET /api/free/a", "HEAD /api/free/a?b=c"],
    )
    .await;
}

#[tokio::test]
async fn exempt_relaxes_only_as_sent() {
    let policy = "exempt = [\"GET /health\", \"/static/{*rest}\"]\n".to_owned() + &budget("api", 1, "");
    let (gateway, _upstream) = serve(&policy).await;
    gateway.get("/").await.assert_status(200);
    for path in ["/health", "/health?full=1", "/static/app.js"] {
        assert_eq!(gateway.get(path).await.assert_status(200).header("ratelimit"), None, "{path}");
    }
    for path in
        ["/HEALTH", "/health/", "/health.json", "/static/../api", "/static/%2e%2e/api", "/static/..%2fapi"]
    {
        assert_eq!(gateway.get(path).await.status, 429, "{path}");
    }
    gateway.post("/health").await.assert_status(429);
    gateway.get("/health").header("x-http-method-override", "POST").await.assert_status(429);
}

#[tokio::test]
async fn a_request_that_matches_twice_is_charged_once() {
    let (gateway, _upstream) = serve(&budget("api", 9, r#"match = ["/a/{*rest}", "/a/b", "/{x}/b"]"#)).await;
    assert_eq!(gateway.get("/A/b/").await.remaining("api"), 8);
}

#[tokio::test]
async fn an_empty_match_list_matches_nothing() {
    check("match = []", &[], &["GET /", "POST /api"]).await;
}

#[tokio::test]
async fn who_tells_anonymous_requests_apart() {
    check(r#"who = "anonymous""#, &["GET /"], &[]).await;
    check(r#"who = "signed-in""#, &[], &["GET /"]).await;
}

#[tokio::test]
async fn hosts_narrow_a_budget_in_any_spelling_and_protocol() {
    let (gateway, _upstream) = serve(&budget("api", 99, r#"hosts = ["api.test"]"#)).await;
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let mut connection = gateway.connect(protocol).await;
        for host in ["api.test", "API.Test", "api.test:8443", "api.test."] {
            assert_eq!(
                connection.send(gateway.get("/").header("host", host)).await.budgets(),
                ["api"],
                "{host}"
            );
        }
        assert_eq!(connection.send(gateway.get("/").header("host", "www.test")).await.budgets(), ["default"]);
    }
}

#[tokio::test]
async fn networks_narrow_a_budget() {
    let keys = "addresses = [\"2001:db8::/32\", \"203.0.113.0/31\", \"203.0.113.7/24\", \"192.0.2.1\"]\nexcept_addresses = [\"203.0.113.9\"]";
    let (gateway, _upstream) = serve_behind_proxy(&budget("api", 99, keys)).await;
    for address in ["203.0.113.1", "::ffff:203.0.113.2", "2001:db8::1", "192.0.2.1"] {
        assert_eq!(gateway.get("/").caller(address).await.budgets(), ["api"], "{address}");
    }
    for address in ["203.0.113.9", "198.51.100.1", "192.0.2.0", "2001:db9::"] {
        assert_eq!(gateway.get("/").caller(address).await.budgets(), ["default"], "{address}");
    }
}

#[tokio::test]
async fn query_span_picks_out_long_ranges() {
    check(
        r#"query_span = { from = "from", to = "to", over = "7d" }"#,
        &[
            "GET /?from=2020-01-01&to=2020-01-09",
            "GET /?from=2020-01-01T00:00:00Z&to=2020-01-08T00%3A00%3A01Z",
            "GET /?from=1577836800&to=1578441601",
            "GET /?%66rom=2020-01-01&to=2020-02-01",
            "GET /?from=2020-01-01",
            "GET /?from=yesterday&to=2020-01-02",
            "GET /?from=2020-01-01&from=2020-01-01&to=2020-01-02",
        ],
        &[
            "GET /",
            "GET /?to=2020-01-01",
            "GET /?from=2020-01-01&to=2020-01-08",
            "GET /?from=1577836800&to=2020-01-02",
        ],
    )
    .await;
}
