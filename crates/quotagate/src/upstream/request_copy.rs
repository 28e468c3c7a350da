//! A copy of a request, for when a pooled connection turns out to have been closed.

use http::{HeaderName, HeaderValue, Method, Request};

use super::upload::Upload;

/// Nearly every copy is thrown away, so it takes only one allocation. It holds the target, then each header's
/// name and value, a line each. None of them can hold a line break.
pub(super) struct RequestCopy {
    method: Method,
    lines: Vec<u8>,
}

impl RequestCopy {
    /// Only a request that is idempotent and has no body may be sent twice.
    pub(super) fn of(request: &Request<Upload>) -> Option<Self> {
        if !request.method().is_idempotent() || !matches!(request.body(), Upload::None) {
            return None;
        }
        let mut lines = Vec::with_capacity(512);
        match (request.uri().authority(), request.uri().path_and_query()) {
            (None, Some(target)) => lines.extend_from_slice(target.as_str().as_bytes()),
            _ => lines.extend(request.uri().to_string().into_bytes()),
        }
        for (name, value) in request.headers() {
            for line in [name.as_ref(), value.as_bytes()] {
                lines.push(b'\n');
                lines.extend_from_slice(line);
            }
        }
        Some(Self { method: request.method().clone(), lines })
    }

    pub(super) fn into_request(self) -> Option<Request<Upload>> {
        let mut lines = self.lines.split(|&byte| byte == b'\n');
        let mut request = Request::builder().method(self.method).uri(lines.next()?);
        while let Some((name, value)) = lines.next().zip(lines.next()) {
            request =
                request.header(HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(value).ok()?);
        }
        request.body(Upload::default()).ok()
    }
}
