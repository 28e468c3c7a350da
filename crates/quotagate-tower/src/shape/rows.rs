//! Counting the rows of a JSON body, and cutting off those that do not fit. Whatever an upstream might
//! read otherwise than the gateway is refused.

use std::ops::Range;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use quotagate_core::{Facts, Pointer, Problem, same_field_name};

use super::json::{self, Place};

const MAX_DEPTH: usize = 128;

/// An array in a body.
#[derive(Clone, Debug)]
pub(super) struct Array {
    span: Range<usize>,
    pub(super) rows: u64,
}

fn uncountable(why: impl std::fmt::Display) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "uncountable_body", format!("The rows cannot be counted: {why}."))
}

/// Checks that the head announces plain JSON, and that the rows can come from nowhere but the body.
pub(super) fn check_head(facts: &Facts, headers: &HeaderMap, arrays: &[Pointer]) -> Result<(), Problem> {
    for (name, value) in headers {
        let value = || String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
        if same_field_name(name.as_str(), CONTENT_ENCODING.as_str()) && value().trim() != "identity" {
            return Err(uncountable("send the body without Content-Encoding"));
        }
        if same_field_name(name.as_str(), CONTENT_TYPE.as_str()) && !is_json(&value()) {
            return Err(uncountable("send the body as application/json, in UTF-8"));
        }
    }
    // Some frameworks merge the query into the body's members.
    let mut outermost = arrays.iter().filter_map(|array| array.steps().first());
    match outermost.find(|name| facts.parameter_values(name).next().is_some()) {
        Some(name) => Err(uncountable(format_args!("`{name}` belongs in the body, not in the query"))),
        None => Ok(()),
    }
}

fn is_json(content_type: &str) -> bool {
    let mut parts = content_type.split(';').map(str::trim);
    let kind = parts.next().and_then(|media| media.strip_prefix("application/")).unwrap_or_default();
    let mut charsets = parts.filter(|parameter| parameter.contains("charset"));
    (kind == "json" || kind.ends_with("+json"))
        && !content_type.contains(',')
        && charsets.all(|charset| matches!(&*charset.replace(['"', '-'], ""), "charset=utf8"))
}

/// Finds the array that `pointer` names, and checks the whole body on the way.
pub(super) fn count(body: &[u8], pointer: &Pointer) -> Result<Array, Problem> {
    let mut value = json::text(body).ok_or_else(|| uncountable("the body is not UTF-8"))?;
    if json::is_deeper_than(MAX_DEPTH, value) {
        return Err(uncountable(format_args!("the body is nested more than {MAX_DEPTH} deep")));
    }
    let no_array = || match pointer.steps() {
        [] => uncountable("the body is not an array"),
        _ => uncountable(format_args!("there is no array at {pointer}")),
    };
    // The parser's own message may quote the body.
    let malformed = |error: serde_json::Error| match error.is_data() {
        true => no_array(),
        false => uncountable(format_args!(
            "the body is not JSON at line {}, column {}",
            error.line(),
            error.column()
        )),
    };
    for step in pointer.steps() {
        let (mut found, mut alike) = (None, 0);
        json::each(value, |place, inner| {
            let name = place.step();
            let is_member = matches!(place, Place::Member(_));
            alike += usize::from(is_member && name.as_ref().is_none_or(|name| folded(name).eq(folded(step))));
            found = found.or(name.filter(|name| name == step).and(Some(inner)));
        })
        .map_err(malformed)?;
        if alike > 1 {
            return Err(uncountable(format_args!("more than one member could be taken for `{step}`")));
        }
        value = found.ok_or_else(no_array)?;
    }
    let mut rows = 0;
    json::each(value, |_, _| rows += 1).map_err(malformed)?;
    value.starts_with('[').then(|| Array { span: span_in(body, value), rows }).ok_or_else(no_array)
}

/// A name as lenient decoders compare it: in any case, up to a NUL, and `playerRows` as `player_rows`.
fn folded(name: &str) -> impl Iterator<Item = char> {
    let letters = name.trim().chars().take_while(|&c| c != '\0').enumerate();
    let letters = letters.filter(|&(at, c)| at == 0 || !matches!(c, '_' | '-'));
    letters.flat_map(|(_, c)| c.to_lowercase().take(1)).flat_map(char::to_uppercase)
}

fn span_in(body: &[u8], part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - body.as_ptr().addr();
    start..start + part.len()
}

/// Leaves each array with only its first so many rows.
pub(super) fn trim(body: &mut Vec<u8>, kept: &[(Array, u64)]) {
    let surplus = |(array, kept): &(Array, u64)| {
        let mut cut = array.span.start + 1..array.span.start + 1;
        let rows = json::each(str::from_utf8(&body[array.span.clone()]).ok()?, |place, row| {
            cut.end = span_in(body, row).end;
            if matches!(place, Place::Item(position) if (position as u64) < *kept) {
                cut.start = cut.end;
            }
        });
        rows.ok().and(Some(cut))
    };
    let mut cuts: Vec<_> = kept.iter().filter_map(surplus).collect();
    cuts.sort_by_key(|cut| cut.start);
    // One array may lie in a row that another loses.
    cuts.dedup_by(|inner, outer| inner.start < outer.end);
    for cut in cuts.into_iter().rev() {
        body.drain(cut);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(body: &str, pointer: &str) -> Result<Array, Problem> {
        count(body.as_bytes(), &Pointer::parse(pointer).unwrap())
    }

    fn trimmed(body: &str, kept: &[(&str, u64)]) -> String {
        let kept: Vec<_> =
            kept.iter().map(|&(pointer, rows)| (array(body, pointer).unwrap(), rows)).collect();
        let mut body = body.as_bytes().to_vec();
        trim(&mut body, &kept);
        String::from_utf8(body).unwrap()
    }

    #[test]
    fn only_the_dropped_rows_change() {
        let body = "\u{feff} {\"n\": 1e999, \"a/b\" : [ \"],\\\"\" ,\r\n[1,2] , {} ] ,\"z\":[0]}\n";
        assert_eq!(array(body, "/a~1b").unwrap().rows, 3);
        assert_eq!(trimmed(body, &[("/a~1b", 2)]), body.replace(" , {}", ""));
        assert_eq!(trimmed("[1, 2]", &[("", 0)]), "[]");
        assert_eq!(trimmed(r#"{"a":[1,2],"b":[3,4]}"#, &[("/a", 1), ("/b", 0)]), r#"{"a":[1],"b":[]}"#);
        assert_eq!(trimmed("[[1,2],[3,4]]", &[("/1", 1), ("", 1), ("/0", 1)]), "[[1]]");
    }

    #[test]
    fn a_second_spelling_of_the_name_is_refused() {
        assert_eq!(array(r#"{"key\u005frows":[1],"_key_rows":[]}"#, "/key_rows").unwrap().rows, 1);
        for other in
            ["key_rows", "key\\u005frows", "KEY_ROWS", "keyRows", "\u{212a}ey_row\u{17f}", "key_rows\\u0000x"]
        {
            let body = format!(r#"{{"key_rows":[],"{other}":[1]}}"#);
            assert!(array(&body, "/key_rows").unwrap_err().detail.contains("more than one"), "{other}");
        }
    }

    #[test]
    fn nesting_is_bounded() {
        let nested = |depth| format!("{}\"[[[\"{}", "[".repeat(depth), "]".repeat(depth));
        assert!(array(&nested(MAX_DEPTH), "").is_ok());
        assert!(array(&nested(MAX_DEPTH + 1), "").unwrap_err().detail.contains("nested"));
    }
}
