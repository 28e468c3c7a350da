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

/// Each stands for 203.0.113.1.
const EMBEDDED: [&str; 9] = [
    "64:ff9b::cb00:7101",
    "64:ff9b:1::cb00:7101",
    "64:ff9b:1:fffe::cb00:7101",
    "::cb00:7101",
    "::ffff:0:cb00:7101",
    "2002:cb00:7101::1",
    "2002:cb00:7101:ff00::2",
    "2001:0:c000:201:8000:63bf:34ff:8efe",
    "2001:0:c633:6401:0:1234:34ff:8efe",
];

#[tokio::test]
async fn an_ipv6_address_that_stands_for_an_ipv4_client_counts_as_that_client() {
    let first = [&["203.0.113.1"][..], &EMBEDDED].concat();
    let second = ["64:ff9b::c633:6402", "198.51.100.2", "2001:0:c000:201:8000:63bf:39cc:9bfd"];
    // Two clients each under a local prefix of 64 and of 48 bits, and private ones that are not ours.
    let apart = [
        "64:ff9b:1:0:cb:71:100:0",
        "64:ff9b:1:0:cb:71:200:0",
        "64:ff9b:1:cb00:71:100::",
        "64:ff9b:1:cb00:71:200::",
        "10.0.0.1",
        "64:ff9b::10.0.0.1",
        "64:ff9b::10.0.0.2",
        "2002:a00:1::1",
        "::1",
    ];
    let mut groups = vec![&first[..], &second];
    groups.extend(apart.chunks(1));
    for top_keys in ["", "ipv6_prefix = 128"] {
        assert_counters(top_keys, "1", &groups).await;
    }
}

#[tokio::test]
async fn an_embedded_client_is_matched_reset_and_searched_in_any_form() {
    let policy = budget("listed", 100, "addresses = [\"203.0.113.0/24\"]")
        + &budget("outside", 100, "except_addresses = [\"private\", \"loopback\", \"203.0.113.1\"]")
        + &budget("tunnels", 100, "addresses = [\"2002::/16\"]");
    let (gateway, _upstream) = serve_behind_proxy(&policy).await;
    for address in EMBEDDED {
        let expected = if address.starts_with("2002") { &["listed", "tunnels"][..] } else { &["listed"] };
        assert_eq!(gateway.get("/").caller(address).await.budgets(), expected, "{address}");
    }
    for address in ["64:ff9b::10.0.0.1", "::127.0.0.1", "2001:0:c000:201::f5ff:fffe"] {
        assert_eq!(gateway.get("/").caller(address).await.budgets(), ["outside"], "{address}");
    }
    for address in ["203.0.113.1", EMBEDDED[0]] {
        assert_eq!(gateway.records(&["--address", address]).await.len(), EMBEDDED.len(), "{address}");
    }
    gateway.cli(&["reset", "--address", EMBEDDED[7]]).await;
    assert_eq!(gateway.get("/").caller(EMBEDDED[0]).await.remaining("listed"), 99);
}

#[tokio::test]
async fn an_embedded_address_is_no_trusted_proxy() {
    let forged = EMBEDDED.map(|address| format!("198.51.100.2, {address}"));
    let client: Vec<&str> = forged.iter().map(String::as_str).chain(["203.0.113.1"]).collect();
    assert_counters("", "loopback,203.0.113.1", &[&client, &["198.51.100.2, 203.0.113.1"]]).await;
}

#[tokio::test]
async fn an_ipv6_network_has_one_share_of_the_memory_for_bodies() {
    let policy = "[[route]]\nmatch = \"POST /\"\nidempotency = true";
    let flags = ["--trust-proxy", "1", "--max-body", "1MiB", "--body-memory", "4MiB"];
    let (gateway, _upstream) = Setup::new(policy).flags(&flags).serve().await;
    let post = |address: &str| {
        let body = full(vec![b'x'; 1 << 20]);
        gateway.post("/").caller(address).header("idempotency-key", address).body(body)
    };
    // The first body stays in memory, since its end never comes. It may lose the race for the share.
    let head = "host: api\r\nx-forwarded-for: 2001:db8::1\r\nidempotency-key: k\r\ncontent-length: 1048576";
    let _stalled = poll("the network's share to be taken", async || {
        let stalled = gateway.raw(&format!("POST / HTTP/1.1\r\n{head}\r\n\r\nstart")).await;
        (post("2001:db8::2").await.status == 503).then_some(stalled)
    })
    .await;
    post("2001:db8:1::1").await.assert_status(200);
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
