//! A log in any of replay's formats, through a policy and into each kind of report.
#![no_main]

use std::sync::LazyLock;

use quotagate_core::Policy;
use quotagate_insight::replay::{Error, Log, Replay, Report};

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let more = r#"
        budget.item = { match = ["/items/{item}"], per = "item", limit = 1, window = "1d", algorithm = "calendar" }
        budget.slots = { limit = 1, window = "1m", algorithm = "concurrent" }
        budget.in = { match = ["POST /in"], per = "address", limit = 1, window = "1m", count = "failures" }
    "#;
    quotagate_fuzz::load(&[quotagate_fuzz::EVERY_ALGORITHM, more].concat()).unwrap()
});

/// Whether people could be shown this in a terminal.
fn is_printable(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() && c != '\n')
}

fn replay(text: &[u8]) -> Option<Report> {
    let mut log = Log::default();
    log.read("log", text).ok()?;
    let requests = log.requests();
    match (Replay { policy: POLICY.clone(), against: None, suggest: true }).run(log, |_| {}) {
        Ok(report) => {
            assert_eq!(report.requests, requests);
            Some(report)
        }
        Err(error) => {
            assert!(
                matches!(error, Error::NoRequests(_)) && requests == 0 && is_printable(&error.to_string())
            );
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(report) = replay(input) else { return };
    assert!(report.refused_callers <= report.refused.min(report.callers));
    assert!(report.refused.max(report.callers) <= report.requests);
    assert!(is_printable(&report.to_string()));
    assert!(!report.html("policy.toml").contains("<fuzz"));
    serde_json::to_string(&report).unwrap();

    if input.is_ascii() && !input.contains(&b'\r') {
        let text = str::from_utf8(input).unwrap();
        assert!(report.requests + report.skipped_lines <= text.lines().count() as u64);
        let as_on_windows = replay(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap();
        assert_eq!(
            (as_on_windows.requests, as_on_windows.skipped_lines),
            (report.requests, report.skipped_lines)
        );
    }
});
