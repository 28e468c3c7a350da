//! Walking JSON as slices of its text: no tree is built, and what is not changed stays as it was.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// Where a value stands in its object or array.
#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    /// The member's name as it was written, with its quotes.
    Member(&'a str),
    Item(usize),
}

impl<'a> Place<'a> {
    /// As a pointer would name it. A name with half a surrogate pair has no one reading.
    pub(super) fn step(self) -> Option<Cow<'a, str>> {
        match self {
            Self::Member(name) if name.contains('\\') => serde_json::from_str(name).ok().map(Cow::Owned),
            Self::Member(name) => name.get(1..name.len() - 1).map(Cow::Borrowed),
            Self::Item(position) => Some(position.to_string().into()),
        }
    }
}

/// A body as text, without a byte-order mark or the space around it.
pub(super) fn text(body: &[u8]) -> Option<&str> {
    let text = str::from_utf8(body).ok()?;
    Some(text.strip_prefix('\u{feff}').unwrap_or(text).trim_matches([' ', '\t', '\r', '\n']))
}

/// Visits each member or item of `value`. It fails unless that is one valid object or array.
pub(super) fn each<'a>(value: &'a str, visit: impl FnMut(Place<'a>, &'a str)) -> serde_json::Result<()> {
    let mut reader = serde_json::Deserializer::from_str(value);
    reader.deserialize_any(Each(visit))?;
    reader.end()
}

struct Each<F>(F);

impl<'a, F: FnMut(Place<'a>, &'a str)> Visitor<'a> for Each<F> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object or array")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut members: M) -> Result<(), M::Error> {
        while let Some((name, value)) = members.next_entry::<&RawValue, &RawValue>()? {
            self.0(Place::Member(name.get()), value.get());
        }
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'a>>(mut self, mut items: S) -> Result<(), S::Error> {
        for position in 0.. {
            let Some(item) = items.next_element::<&RawValue>()? else { break };
            self.0(Place::Item(position), item.get());
        }
        Ok(())
    }
}

/// Whether objects and arrays are nested more than `limit` deep.
pub(super) fn is_deeper_than(limit: usize, text: &str) -> bool {
    let (mut depth, mut in_string, mut bytes) = (0_usize, false, text.bytes());
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) if depth == limit => return true,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}
