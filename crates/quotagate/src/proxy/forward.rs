//! Sending an admitted request to the upstream, and saying whose fault it is when that fails.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, MAX_FORWARDS, TRANSFER_ENCODING};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use hyper::body::{Body, Incoming};
use quotagate_core::Problem;
use quotagate_limiter::warn_rarely;
use quotagate_tower::Admission;
use tokio::time::{Instant, sleep};

use super::Client;
use super::hygiene::{Wishes, add_own_fields, clean_response};
use super::pool::{AnswerBody, Failure};
use super::upload::{Progress, Stage, Upload};
use super::upstream::Upstream;

pub(super) fn forward(
    client: Arc<Client>,
    request: Request<Incoming>,
    checked: Result<Wishes, Problem>,
    admission: Admission,
) -> impl Future<Output = Result<Response<AnswerBody>, Problem>> {
    let mut request = request.map(Upload::new);
    async move {
        let wishes = checked.map_err(closing)?;
        if is_last_hop(&mut request) {
            return Ok(Response::default());
        }
        add_own_fields(&mut request, &client.sender, &wishes);
        let (pool, stall_timeout) = (&client.proxy.pool, client.proxy.stall_timeout);
        let progress = request.body().progress();
        let http2 = address(&mut request, &pool.upstream, &wishes)?;
        let sending = async {
            if http2 { Box::pin(pool.send_http2(request)).await } else { pool.send_http1(request).await }
        };
        let result = tokio::select! {
            biased;
            result = sending => result,
            problem = overdue(progress.as_ref(), admission.timeout, stall_timeout) => return Err(problem),
        };
        let mut response = result.map_err(|failure| blame(failure, progress.as_ref()))?;
        clean_response(&mut response, &wishes).map_err(|why| upstream_failed(&why))?;
        Ok(response)
    }
}

/// Counts `Max-Forwards` down, and says whether the request ends here.
fn is_last_hop<B>(request: &mut Request<B>) -> bool {
    let counts_hops = matches!(*request.method(), Method::OPTIONS | Method::TRACE);
    let Some(field) = counts_hops.then(|| request.headers_mut().get_mut(MAX_FORWARDS)).flatten() else {
        return false;
    };
    match field.to_str().ok().and_then(|hops| hops.parse::<u64>().ok()) {
        Some(0) => return true,
        Some(hops) => *field = (hops - 1).into(),
        None => {}
    }
    false
}

/// Gives a request the target and framing of the upstream's protocol, and says whether that is HTTP/2.
fn address(request: &mut Request<Upload>, upstream: &Upstream, wishes: &Wishes) -> Result<bool, Problem> {
    let is_grpc = request.version() == Version::HTTP_2
        && request.headers().get(CONTENT_TYPE).is_some_and(|media| {
            media.as_bytes().starts_with(b"application/grpc")
                && !media.as_bytes().starts_with(b"application/grpc-web")
        });
    let http2 = is_grpc || (upstream.always_http2 && wishes.upgrade.is_none());
    let target = |request: &Request<Upload>| {
        let target =
            request.uri().path_and_query().filter(|target| !target.as_str().starts_with('?')).cloned();
        // An absolute target may have an empty path.
        let rooted = || format!("/?{}", request.uri().query()?).parse().ok();
        target.or_else(rooted).unwrap_or(PathAndQuery::from_static("/"))
    };
    if http2 {
        let host = request.headers_mut().remove(HOST).unwrap_or_else(|| upstream.url.authority.clone());
        let scheme = if upstream.url.secure { Scheme::HTTPS } else { Scheme::HTTP };
        let uri =
            Uri::builder().scheme(scheme).authority(host.as_bytes()).path_and_query(target(request)).build();
        *request.uri_mut() =
            uri.map_err(|_| Problem::bad_request("The request's host and target make no URL."))?;
        *request.version_mut() = Version::HTTP_2;
        return Ok(true);
    }
    if request.uri().authority().is_some() {
        *request.uri_mut() = target(request).into();
    }
    let has_body = !request.body().is_end_stream();
    let may_lack_host = std::mem::replace(request.version_mut(), Version::HTTP_11) != Version::HTTP_11;
    let headers = request.headers_mut();
    if may_lack_host {
        headers.entry(HOST).or_insert_with(|| upstream.url.authority.clone());
    }
    // Left to itself, hyper would drop a GET's body of unknown length.
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if wishes.trailers {
        headers.append(CONNECTION, HeaderValue::from_static("te"));
    }
    Ok(false)
}

/// Completes when the client or the upstream has kept the other waiting too long. The upstream's time
/// runs from the last piece of the body that it took, so a long upload does not use it up.
async fn overdue(progress: Option<&Progress>, timeout: Duration, stall_timeout: Duration) -> Problem {
    let step = if progress.is_some() { timeout.min(stall_timeout) } else { timeout };
    let mut timer = pin!(sleep(step));
    let stage = loop {
        timer.as_mut().await;
        let Some((stage, since)) = progress.map(|progress| *progress.lock()) else { break Stage::Upstream };
        let (due, now) =
            (since + if stage == Stage::Client { stall_timeout } else { timeout }, Instant::now());
        if due <= now {
            break stage;
        }
        timer.as_mut().reset(due.min(now + step));
    };
    if stage == Stage::Client {
        return closing(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            "request_timeout",
            "The request's body stopped arriving.",
        ));
    }
    warn_rarely!("the upstream did not answer within {timeout:?}");
    Problem::new(StatusCode::GATEWAY_TIMEOUT, "upstream_timeout", "The upstream did not answer in time.")
}

fn blame(failure: Failure, progress: Option<&Progress>) -> Problem {
    match failure {
        _ if progress.is_some_and(|progress| progress.lock().0 == Stage::Broken) => {
            closing(Problem::bad_request("The request's body is malformed or was cut off."))
        }
        Failure::Unreachable(error) => {
            warn_rarely!("cannot reach the upstream: {error}");
            Problem::new(StatusCode::BAD_GATEWAY, "upstream_unreachable", "The upstream cannot be reached.")
        }
        Failure::Failed(error) => upstream_failed(&format_args!("{:#}", anyhow::Error::new(error))),
    }
}

fn upstream_failed(why: &dyn std::fmt::Display) -> Problem {
    warn_rarely!("the upstream failed: {why}");
    Problem::new(StatusCode::BAD_GATEWAY, "upstream_failed", "The upstream gave no valid answer.")
}

/// After a faulty request, what follows on its connection cannot be trusted to be a request.
fn closing(problem: Problem) -> Problem {
    problem.with_header(CONNECTION, HeaderValue::from_static("close"))
}
