//! Times in JSON and CSV. They always have three decimals, so that they sort as text.

use jiff::Timestamp;
use serde::Serializer;

/// Writes a time as RFC 3339 in UTC, such as `2027-01-31T09:00:58.200Z`. For serde's `serialize_with`.
pub fn serialize_time<S: Serializer>(time: &Timestamp, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{time:.3}"))
}

pub(crate) fn serialize_optional_time<S: Serializer>(
    time: &Option<Timestamp>,
    out: S,
) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => serialize_time(time, out),
        None => out.serialize_none(),
    }
}
