//! The ways in which an upstream might read a request's method and path.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use super::Facts;
use crate::policy::Fault;

pub(super) type Segments<'a> = SmallVec<[Cow<'a, str>; 8]>;

/// A set of methods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Methods(u32);

impl Methods {
    #[rustfmt::skip]
    pub(super) const NAMES: [&str; 21] = [
        "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "TRACE", "CONNECT", "PROPFIND",
        "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH", "PURGE", "MERGE",
    ];
    const OTHER: Self = Self(1 << 31);
    pub(super) const ANY: Self = Self(((1 << Self::NAMES.len()) - 1) | Self::OTHER.0);

    #[inline]
    pub(super) fn of(method: &str) -> Self {
        let known = Self::NAMES.iter().position(|name| name.eq_ignore_ascii_case(method));
        known.map_or(Self::OTHER, |position| Self(1 << position))
    }

    /// Reads `GET|POST`, and also returns it tidied. No method at all means every method.
    pub(super) fn parse_list(text: &str) -> Result<(Self, String), Fault> {
        let names: Vec<&str> = text.split(['|', ',', ' ', '\t']).filter(|name| !name.is_empty()).collect();
        let mut bits = if names.is_empty() { u32::MAX } else { 0 };
        for name in &names {
            bits |= match Self::of(name) {
                Self::OTHER => {
                    let fix =
                        "use GET, POST, PUT, PATCH, DELETE and so on; leave it out to match every method";
                    return Err(Fault::new(format!("{name:?} is not an HTTP method"), fix));
                }
                get if get == Self::of("GET") => get.0 | Self::of("HEAD").0,
                method => method.0,
            };
        }
        Ok((Self(bits), names.join("|").to_ascii_uppercase()))
    }

    pub(super) fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    /// Adds the methods of a comma-separated list.
    pub(super) fn add_list(&mut self, list: &str) {
        list.split(',').for_each(|method| self.add(Self::of(method.trim())));
    }

    pub(super) fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(super) fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) fn each(self) -> impl Iterator<Item = Self> {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let lowest = left & left.wrapping_neg();
            left ^= lowest;
            (lowest != 0).then_some(Self(lowest))
        })
    }
}

/// Whether an upstream could take two field names for the same: CGI turns all punctuation into `_`.
/// Both are in lower case, and `dashed` is the usual spelling.
#[inline]
pub fn same_field_name(sent: &str, dashed: &str) -> bool {
    let same = |(sent, usual): (u8, u8)| sent == usual || usual == b'-' && !sent.is_ascii_alphanumeric();
    sent.len() == dashed.len() && sent.bytes().zip(dashed.bytes()).all(same)
}

/// Every reading of one request.
pub(super) struct Readings<'a> {
    pub(super) methods: Methods,
    /// The most literal reading first.
    pub(super) paths: SmallVec<[Segments<'a>; 1]>,
    /// Whether a dot segment, an encoded slash or an override keeps anything from relaxing.
    pub(super) disguised: bool,
}

impl<'a> Readings<'a> {
    #[inline]
    pub(super) fn of(facts: &Facts<'a>) -> Self {
        let mut readings =
            Self { methods: Methods::of(facts.method), paths: SmallVec::new(), disguised: false };
        readings.add_path(facts.path);
        let custom =
            facts.headers.into_iter().flat_map(|headers| headers.keys().map(move |name| (headers, name)));
        for (headers, name) in custom.filter(|(_, name)| name.as_str().starts_with('x')) {
            let is = |names: &[&str]| names.iter().any(|usual| same_field_name(name.as_str(), usual));
            let values = || headers.get_all(name).into_iter().map(|value| str::from_utf8(value.as_bytes()));
            if is(&["x-http-method-override", "x-http-method", "x-method-override"]) {
                values().for_each(|value| readings.add_methods(value.unwrap_or_default()));
            } else if is(&["x-original-url", "x-rewrite-url"]) {
                // Servers take the first or the last of repeated fields.
                for target in [values().next(), values().next_back()].into_iter().flatten().flatten() {
                    let path = target.split('?').next().unwrap_or_default();
                    // Some proxies send the request's own path in these fields.
                    if path != facts.path {
                        readings.disguised = true;
                        readings.add_path(path);
                    }
                }
            }
        }
        // Decoding a query is slow, and `_method` can start in only two ways.
        for pair in facts.query.as_bytes().split(|&byte| byte == b'&') {
            if let [b'_' | b'%', ..] = pair
                && let Some((name, method)) = form_urlencoded::parse(pair).next()
                && name == "_method"
            {
                readings.add_methods(&method);
            }
        }
        readings.methods.add(facts.form_methods.0);
        readings.disguised |= facts.form_methods.0 != Methods::default();
        readings
    }

    fn add_methods(&mut self, list: &str) {
        self.disguised = true;
        self.methods.add_list(list);
    }

    #[inline]
    fn add_path(&mut self, path: &'a str) {
        self.paths.push(Segments::new());
        if self.paths.last_mut().and_then(|segments| split_plain(path, segments)).is_none() {
            self.paths.pop();
            self.add_odd_path(path);
        }
    }

    #[cold]
    fn add_odd_path(&mut self, path: &str) {
        let once = decode(path);
        let twice = decode(&once);
        let slashes = |text: &str| text.matches(['/', '\\']).count();
        self.disguised |= path.contains(['\\', '#']) || slashes(&twice) > slashes(path);

        let split = |text: &str, separators: &[char]| text.split(separators).map(String::from).collect();
        let splits: [Vec<String>; 5] = [
            path.split('/').map(decode).collect(),
            split(&once, &['/']),
            path.split('#').next().unwrap_or(path).split(['/', '\\']).map(decode).collect(),
            split(&twice, &['/', '\\']),
            // A servlet container drops parameters before it decodes, so `%3B` starts none.
            path.split('/').map(|segment| decode(segment.split(';').next().unwrap_or(segment))).collect(),
        ];
        for segments in &splits {
            let without_parameters =
                segments.iter().map(|segment| segment.split(';').next().unwrap_or(segment));
            for segments in
                [segments.iter().map(String::as_str).collect::<Vec<_>>(), without_parameters.collect()]
            {
                self.disguised |= segments.iter().any(|segment| is_dot(segment));
                let merged: Vec<&str> =
                    segments.iter().copied().filter(|segment| !segment.is_empty()).collect();
                for reading in [&merged, &resolve_dots(&segments), &resolve_dots(&merged)] {
                    let reading = reading.iter().copied().filter(|segment| !segment.is_empty());
                    if !self.paths.iter().any(|known| known.iter().map(|s| &**s).eq(reading.clone())) {
                        self.paths.push(reading.map(|segment| segment.to_owned().into()).collect());
                    }
                }
            }
        }
    }
}

/// Splits a path that has only one reading.
#[inline]
fn split_plain<'a>(path: &'a str, segments: &mut Segments<'a>) -> Option<()> {
    let mut start = 0;
    for (at, byte) in path.bytes().chain([b'/']).enumerate() {
        match byte {
            b'%' | b';' | b'\\' | b'#' => return None,
            b'/' => match path.get(std::mem::replace(&mut start, at + 1)..at)? {
                "" => {}
                segment if is_dot(segment) => return None,
                segment => segments.push(segment.into()),
            },
            _ => {}
        }
    }
    Some(())
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn is_dot(segment: &str) -> bool {
    matches!(segment, "." | "..")
}

fn resolve_dots<'a>(segments: &[&'a str]) -> Vec<&'a str> {
    let mut resolved = Vec::new();
    for &segment in segments {
        match segment {
            "." => {}
            ".." => drop(resolved.pop()),
            _ => resolved.push(segment),
        }
    }
    resolved
}
