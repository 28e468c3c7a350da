//! Points in time as people type them: a duration from now, a date, or a date and a time.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use quotagate_core::parse_duration;

/// Reads a duration as that long ago.
pub(crate) fn ago(text: &str) -> Result<Timestamp, String> {
    parse(text.trim().trim_end_matches(" ago"), Timestamp::checked_sub)
}

/// Reads a duration as that long from now.
pub(super) fn ahead(text: &str) -> Result<Timestamp, String> {
    parse(text.trim(), Timestamp::checked_add)
}

fn parse(
    text: &str,
    shift: fn(Timestamp, std::time::Duration) -> Result<Timestamp, jiff::Error>,
) -> Result<Timestamp, String> {
    // Every time that is printed is in UTC, so one without an offset is read as UTC too.
    let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
    text.parse().or_else(in_utc).or_else(|_| {
        let length = parse_duration(text)
            .map_err(|fault| format!("{fault}; a time such as 2027-01-31 or 2027-01-31T09:00Z works too"))?;
        shift(Timestamp::now(), length).map_err(|error| error.to_string())
    })
}
