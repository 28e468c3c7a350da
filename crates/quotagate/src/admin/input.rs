//! Reading a request's path, query and body, with errors that name the field.

use axum::extract::{FromRequestParts, Path};
use bytes::Bytes;
use http::request::Parts;
use quotagate_core::Problem;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::{Failure, Result};

/// The one parameter of a path, decoded.
pub(super) struct Segment(pub(super) String);

/// The query, as one or two sets of parameters. Any other parameter is an error.
pub(super) struct Query<A, B = NoMore>(pub(super) A, pub(super) B);

#[derive(Deserialize, IntoParams)]
pub(super) struct NoMore {}

/// The JSON body, whatever its `Content-Type`. An empty one is `{}`.
pub(super) struct Body<T>(pub(super) T);

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self> {
        refuse_query(head)?;
        let segment = Path::from_request_parts(head, state).await;
        segment.map(|Path(text)| Self(text)).map_err(|error| Problem::bad_request(error.body_text()).into())
    }
}

impl<S: Sync, A, B> FromRequestParts<S> for Query<A, B>
where
    A: DeserializeOwned + IntoParams,
    B: DeserializeOwned + IntoParams,
{
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self> {
        let pairs = parameters(head);
        let known = [A::into_params(|| None), B::into_params(|| None)].into_iter().flatten();
        let known: Vec<String> = known.map(|parameter| parameter.name).collect();
        if let Some((name, _)) = pairs.clone().find(|(name, _)| !known.iter().any(|known| known == name)) {
            return Err(Failure::invalid(&name, format!("is not a parameter; use {}", known.join(", "))));
        }
        let query = || serde_urlencoded::Deserializer::new(pairs);
        Ok(Self(read(query())?, read(query())?))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self> {
        refuse_query(head)?;
        let body = head.extensions.remove::<Bytes>().filter(|body| !body.is_empty());
        Ok(Self(parse_json(body.as_deref().unwrap_or(b"{}"))?))
    }
}

/// Reads a JSON object.
pub(crate) fn parse_json<T: DeserializeOwned>(body: &[u8]) -> std::result::Result<T, Box<Problem>> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let is_object = body.trim_ascii_start().starts_with(b"{");
    // Finding out what is wrong, and where, costs several times as much as reading.
    if is_object && let Ok(value) = serde_json::from_slice(body) {
        return Ok(value);
    }
    if let Err(error) = serde_json::from_slice::<serde::de::IgnoredAny>(body) {
        return Err(Problem::bad_request(format!("The body is not JSON: {error}")).into());
    }
    if !is_object {
        return Err(Problem::bad_request("The body must be a JSON object.").into());
    }
    read(&mut serde_json::Deserializer::from_slice(body)).map_err(|failure| failure.0)
}

/// An option in the wrong place must not be silently ignored.
fn refuse_query(head: &Parts) -> Result<()> {
    match parameters(head).next() {
        Some((name, _)) => Err(Failure::invalid(&name, "is in the query, but this call takes none")),
        None => Ok(()),
    }
}

fn parameters(head: &Parts) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
}

fn read<'de, T: Deserialize<'de>>(input: impl serde::Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(input).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        // For these two, the path ends at the object around the field.
        let member = [("missing field `", "is required"), ("duplicate field `", "is given twice")]
            .into_iter()
            .find_map(|(start, fault)| Some((cause.strip_prefix(start)?.split_once('`')?.0, fault)));
        match member {
            Some((name, fault)) if path == "." => Failure::invalid(name, fault),
            Some((name, fault)) => Failure::invalid(&format!("{path}.{name}"), fault),
            None => Failure::invalid(&path, format!("cannot be read: {cause}")),
        }
    })
}
