//! Which request headers keep cached responses apart.

use super::*;

#[tokio::test]
async fn every_header_that_is_not_known_to_be_harmless_is_part_of_the_key() {
    let (gateway, _upstream) = serve(&everywhere("cache = { anonymous = \"1h\", signed_in = \"1h\" }")).await;
    let key = gateway.key("ada").await;
    for name in ["x-tenant-id", "x_tenant_id", "stripe-account", "origin", "cf-ipcountry", "prefer", "role"] {
        for is_signed_in in [false, true] {
            let call = |values: &[&str]| {
                let call = gateway.get(&format!("/{name}"));
                let call = if is_signed_in { call.bearer(&key.secret) } else { call };
                values.iter().fold(call, |call, value| call.header(name, value))
            };
            for expected in [false, true] {
                for values in [&["a"][..], &["b"], &[""], &[], &["a", "b"], &["b", "a"]] {
                    assert_eq!(is_hit(call(values)).await, expected, "{name}: {values:?}");
                }
            }
        }
    }
}

#[tokio::test]
async fn harmless_headers_and_the_order_of_headers_make_no_difference() {
    let (gateway, _upstream) = serve_behind_proxy(&everywhere("cache = true")).await;
    let first = gateway.get("/a").caller("192.0.2.1").header("x-one", "1").header("x-two", "2");
    let second = gateway.get("/a").caller("192.0.2.2").header("x-two", "2").header("x-one", "1");
    assert!(!is_hit(with_harmless_headers(first, 1)).await);
    assert!(is_hit(with_harmless_headers(second, 2)).await);
    for host in ["a.test", "b.test"] {
        assert!(!is_hit(gateway.get("/b").header("forwarded", &format!("for=192.0.2.1;host={host}"))).await);
    }
}

#[tokio::test]
async fn ignore_headers_adds_to_the_harmless_ones_until_it_is_removed() {
    let policy =
        everywhere("cache = { anonymous = \"1h\", ignore_headers = [\"X-Nonce\", \"X-Csrf-Token\"] }");
    let (gateway, _upstream) = serve(&policy).await;
    let call = |target, value| gateway.get(target).header("x-nonce", value).header("x-csrf-token", value);
    assert!(!is_hit(call("/a", "1")).await);
    assert!(is_hit(call("/a", "2")).await);
    for value in ["1", "2"] {
        assert!(!is_hit(call("/b", value).answered_with("vary", "x-nonce")).await);
    }
    gateway.reload(&everywhere("cache = true")).await;
    assert!(!is_hit(gateway.get("/a")).await);
}

#[tokio::test]
async fn a_header_that_names_the_caller_cannot_be_ignored() {
    let ignoring =
        |name| everywhere(&format!("cache = {{ anonymous = \"1h\", ignore_headers = [\"{name}\"] }}"));
    assert_mentions(
        &Setup::new(&ignoring("Authorization")).error().await,
        &["`authorization` cannot be ignored"],
    );
    assert_mentions(&Setup::new(&ignoring("X-Trace-*")).error().await, &["no wildcards"]);

    let (gateway, _upstream) =
        serve_behind_proxy(&format!("[identity.header]\nuser = \"X-Who\"\n{}", ignoring("X-Who"))).await;
    gateway.get("/a").await;
    assert!(!is_hit(gateway.get("/a").header("x_who", "ada")).await);
}

#[tokio::test]
async fn a_negotiated_response_without_vary_goes_only_to_those_who_ask_alike() {
    let (gateway, _upstream) = serve(&everywhere("cache = true")).await;
    for (asked, chosen, value) in
        [("accept-encoding", "content-encoding", "gzip"), ("accept-language", "content-language", "de")]
    {
        let call = || gateway.get("/a").answered_with(chosen, value);
        assert!(!is_hit(call().header(asked, value)).await);
        assert!(is_hit(call().header(asked, value)).await);
        assert!(!is_hit(call()).await, "{asked}");
    }
}
