//! The stated limits on the files that the gateway reads.

use crate::support::*;

async fn check(policy: &str, code: i32) -> String {
    let scratch = Scratch::new();
    scratch.write("policy.toml", policy);
    scratch.run(&["check", "policy.toml"], code).await.log()
}

fn patterns(count: usize, segments: usize) -> String {
    let pattern = |number| format!("\"/p{number}{}\",", "/a".repeat(segments - 1));
    budget("api", 5, &format!("match = [{}]", (0..count).map(pattern).collect::<String>()))
}

#[tokio::test]
async fn a_policy_is_read_up_to_each_limit_and_refused_past_it() {
    let comment = |length| "#".repeat(length);
    let budgets = |count| (0..count).map(|number| budget(&format!("b{number}"), 5, "")).collect();
    let routes = |count| "[[route]]\ntimeout = \"5s\"\n".repeat(count);
    for (within, past, named) in [
        (comment(2 << 20), comment((2 << 20) + 1), "2 MiB"),
        (budgets(10_000), budgets(10_001), "10,000 budgets"),
        (routes(10_000), routes(10_001), "10,000 routes"),
        (patterns(1, 64), patterns(1, 65), "64 segments"),
        (patterns(4000, 50), patterns(4001, 50), "200,000 segments"),
    ] {
        check(&within, 0).await;
        assert_mentions(&check(&past, 2).await, &[named]);
    }
}

#[tokio::test]
async fn errors_stay_short_whatever_the_file() {
    let many: String = (0..5000).map(|number| format!("key{number} = 1\n")).collect();
    for (policy, named) in [(many, "and 4900 more"), (patterns(1, 100_000), "64 segments")] {
        let errors = check(&policy, 2).await;
        assert_mentions(&errors, &[named]);
        assert!(errors.len() < 30_000, "{} bytes", errors.len());
    }
}

#[tokio::test]
async fn a_long_file_that_is_not_toml_gets_one_error() {
    assert_eq!(check(&"=\n".repeat(200_000), 2).await.matches("error:").count(), 1);
}

#[tokio::test]
async fn a_key_or_certificate_file_without_end_is_refused() {
    assert_mentions(&check("identity.jwt.secret_file = \"/dev/zero\"", 2).await, &["64 KiB"]);
    let setup = Setup::new("").flags(&["--tls-cert", "/dev/zero", "--tls-key", "/dev/zero"]);
    assert_mentions(&setup.error().await, &["--tls-cert", "2 MiB"]);
}
