//! Whose address a request counts against.

use crate::support::*;

/// Sends each `X-Forwarded-For` value in turn, and checks that the values of one group share a
/// counter and that no two groups do.
async fn assert_counters(top_keys: &str, trust: &str, groups: &[&[&str]]) {
    let policy = format!("{top_keys}\n{}", budget("api", 100, r#"per = "address""#));
    let (gateway, _upstream) = Setup::new(&policy).flags(&["--trust-proxy", trust]).serve().await;
    for group in groups {
        for (forwarded, sent) in group.iter().zip(1..) {
            assert_eq!(gateway.get("/").caller(forwarded).await.remaining("api"), 100 - sent, "{forwarded}");
        }
    }
}

#[tokio::test]
async fn every_spelling_of_an_address_is_one_counter() {
    let v4 =
        ["203.0.113.7", "203.0.113.7:50001", "203.0.113.7:50002", "::ffff:203.0.113.7", "::ffff:cb00:7107"];
    let v6 = ["2001:db8::1", "2001:DB8:0:0:0:0:0:1", "[2001:db8::1]", "[2001:db8::1]:443"];
    assert_counters("", "loopback", &[&v4, &v6, &["203.0.113.8"]]).await;
}

#[tokio::test]
async fn a_forged_left_entry_changes_nothing() {
    let forged = ["203.0.113.7", "198.51.100.1, 203.0.113.7", "junk,203.0.113.7", "127.0.0.1 ,\t203.0.113.7"];
    for trust in ["loopback", "1"] {
        assert_counters("", trust, &[&forged, &["203.0.113.7, 203.0.113.8"]]).await;
    }
}

#[tokio::test]
async fn trusted_networks_are_skipped_from_the_right() {
    let outsider = ["203.0.113.7", "198.51.100.1, 203.0.113.7, 10.1.2.3, 192.0.2.4"];
    let all_trusted = ["10.0.0.1", "10.0.0.1, 192.168.0.1"];
    assert_counters("", "loopback,private,192.0.2.0/24", &[&outsider, &all_trusted]).await;
}

#[tokio::test]
async fn a_hop_count_skips_that_many_proxies() {
    let client = ["203.0.113.7, 192.0.2.1", "198.51.100.1, 203.0.113.7, 192.0.2.2", "203.0.113.7"];
    assert_counters("", "2", &[&client, &["203.0.113.8, 192.0.2.1"]]).await;
}

#[tokio::test]
async fn ipv6_addresses_share_a_counter_by_prefix() {
    assert_counters("", "1", &[&["2001:db8:0:100::1", "2001:db8:0:1ff::2"], &["2001:db8:0:200::1"]]).await;
    let by_64: [&[&str]; 2] = [&["2001:db8:0:100::1", "2001:db8:0:100::2"], &["2001:db8:0:101::1"]];
    assert_counters("ipv6_prefix = 64", "1", &by_64).await;
}

#[tokio::test]
async fn several_forwarded_lines_are_one_list() {
    let (gateway, _upstream) = serve_behind_proxy(&budget("api", 1, "")).await;
    gateway.get("/").caller("198.51.100.1").caller("203.0.113.7").await.assert_status(200);
    gateway.get("/").caller("198.51.100.2").caller("203.0.113.7").await.assert_status(429);
}

#[tokio::test]
async fn an_untrusted_peers_header_is_ignored_and_logged_once() {
    for flags in [&[][..], &["--trust-proxy", "192.0.2.0/24"]] {
        let (mut gateway, _upstream) = Setup::new(&budget("api", 1, "")).flags(flags).serve().await;
        gateway.get("/").caller("203.0.113.1").await.assert_status(200);
        gateway.get("/").caller("203.0.113.2").await.assert_status(429);
        gateway.get("/").caller("203.0.113.3").await.assert_status(429);
        gateway.stop().await;
        assert_eq!(gateway.log_lines("X-Forwarded-For ignored").len(), 1, "{flags:?}");
    }
}

#[tokio::test]
async fn requests_without_a_readable_address_share_a_counter_and_are_told() {
    let (mut gateway, _upstream) = serve_behind_proxy(&budget("api", 1, "")).await;
    gateway.get("/").caller("unknown").await.assert_status(200);
    for forwarded in ["_hidden", "203.0.113.7, junk"] {
        let problem = gateway.get("/").caller(forwarded).await.assert_refused_by("api").json();
        assert_mentions(problem["detail"].as_str().unwrap(), &["address"]);
    }
    gateway.get("/").caller("203.0.113.7").await.assert_status(200);
    gateway.stop().await;
    assert_eq!(gateway.log_lines("no readable client address").len(), 1);
}

#[tokio::test]
async fn trusting_everyone_stops_the_start() {
    for trust in ["0.0.0.0/0", "loopback,::/0", "true"] {
        assert_mentions(
            &Setup::without_policy().flags(&["--trust-proxy", trust]).error().await,
            &["trust-proxy"],
        );
    }
}
