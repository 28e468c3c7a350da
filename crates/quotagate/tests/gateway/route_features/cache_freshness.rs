//! What the cache makes of a response's age, and of the headers that are meant for gateways.

use std::time::{Duration, SystemTime};

use super::*;

fn seconds_ago(seconds: u64) -> String {
    httpdate::fmt_http_date(SystemTime::now() - Duration::from_secs(seconds))
}

#[tokio::test]
async fn a_response_that_is_stale_or_closed_to_gateways_is_never_a_hit() {
    let (gateway, _upstream) = serve(&everywhere("cache = true")).await;
    let two_hours_ago = seconds_ago(7200);
    let cases = [
        ("x-other", "1", true),
        ("date", &two_hours_ago, false),
        ("age", "7200, 0", false),
        ("cache-control", "max-age=0", false),
        ("cdn-cache-control", "private", false),
        ("cdn-cache-control", "no-cache", false),
        ("cdn-cache-control", "no-store", false),
        ("cdn-cache-control", "max-age=0", false),
        ("surrogate-control", "no-store", false),
    ];
    let mut wrong = Vec::new();
    for (name, value, is_reused) in cases {
        let target = format!("/{name}?{}", value.replace(' ', "+"));
        let call =
            || gateway.get(&target).answered_with("cache-control", "max-age=3600").answered_with(name, value);
        call().await;
        wrong.extend((is_hit(call()).await != is_reused).then_some(target));
    }
    assert_eq!(wrong, [""; 0]);
}

#[tokio::test]
async fn a_hit_states_the_age_that_its_date_shows() {
    let (gateway, _upstream) = serve(&everywhere("cache = true")).await;
    let date = seconds_ago(1000);
    let call =
        || gateway.get("/a").answered_with("cdn-cache-control", "max-age=3600").answered_with("date", &date);
    call().await;
    let hit = call().await;
    assert_eq!((hit.header("x-cache"), hit.header("date")), (Some("HIT"), Some(&*date)));
    assert!((1000..1030).contains(&hit.number("age")), "{hit:?}");
}

#[tokio::test]
async fn if_modified_since_is_compared_as_a_time() {
    let (gateway, upstream) = serve(&everywhere("cache = true")).await;
    let modified = seconds_ago(1000);
    let call = || gateway.get("/a").answered_with("last-modified", &modified);
    call().await;
    for (since, status) in [(seconds_ago(2000), 200), (modified.clone(), 304), (seconds_ago(10), 304)] {
        call().header("if-modified-since", &since).await.assert_status(status);
    }
    assert_eq!(upstream.count(), 1);
}
