//! Sending an admitted request to the upstream, and saying whose fault it is when that fails.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, MAX_FORWARDS, TRANSFER_ENCODING};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use hyper::body::Body;
use quotagate_core::Problem;
use quotagate_limiter::warn_rarely;
use quotagate_tower::Admission;
use tokio::time::{Instant, sleep};
use tokio_util::either::Either;

use super::delivery::Delivery;
use super::hygiene::{Wishes, add_own_fields, clean_response};
use super::pool::{AnswerBody, Failure, Sent};
use super::upload::{Progress, Stage, Upload};
use super::upstream::Upstream;
use super::{Client, Proxy};

type Answer = Result<Response<AnswerBody>, Problem>;

/// Does all that it can before it returns, so that the future holds little: it is moved several times,
/// and every connection keeps one.
pub(super) fn forward(
    client: &Client,
    mut request: Request<Upload>,
    checked: Result<Wishes, Problem>,
    admission: Admission,
) -> impl Future<Output = Answer> + use<> {
    let (proxy, timeout) = (Arc::clone(&client.proxy), admission.timeout);
    let wishes = checked.as_ref().copied().unwrap_or_default();
    let route = checked.map_err(closing).and_then(|_| {
        if is_last_hop(&mut request) {
            return Ok(Route::Here);
        }
        add_own_fields(&mut request, &client.sender, wishes);
        address(&mut request, &proxy.pool.upstream, wishes)
    });
    let mut request = Some(request);
    let sent =
        matches!(route, Ok(Route::Http1)).then(|| proxy.pool.send_at_once(&mut request, timeout)).flatten();
    let way = match sent {
        Some(sent) => Either::Left(sent),
        None => {
            let delivery = match route {
                Ok(route) if route != Route::Here && !proxy.pool.is_connected(route == Route::Http2) => {
                    Delivery::Shared(admission.wait_for_connection())
                }
                _ => Delivery::new(false),
            };
            let request = request.unwrap_or_default();
            let route = route.map_err(Problem::unsent);
            Either::Right(Box::pin(send(Arc::clone(&proxy), request, route, timeout, delivery)))
        }
    };
    async move {
        let mut response = match way {
            Either::Right(sending) => sending.await?,
            Either::Left(Sent { answer, mut link, spare, deadline }) => {
                let result = tokio::select! {
                    biased;
                    result = answer => result,
                    () = &mut link.timer => return Err(upstream_timeout(timeout)),
                };
                match result {
                    Ok(response) => proxy.pool.lend(link, response),
                    // The upstream may have been closing the connection at that very moment.
                    Err(mut error) => {
                        let unsent = error.take_message();
                        let error = error.into_error();
                        let delivery = Delivery::new(unsent.is_none());
                        let request = unsent.or_else(|| spare.into_request()).filter(|_| !error.is_parse());
                        let route = request
                            .as_ref()
                            .map(|_| Route::FreshHttp1)
                            .ok_or_else(|| blame(Failure::Failed(error), None, &delivery));
                        let left = deadline.saturating_duration_since(Instant::now());
                        Box::pin(send(proxy, request.unwrap_or_default(), route, left, delivery)).await?
                    }
                }
            }
        };
        clean_response(&mut response, wishes).map_err(|why| upstream_failed(&why))?;
        Ok(response)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// The gateway is the last hop.
    Here,
    Http1,
    FreshHttp1,
    Http2,
}

/// Sends a request that has a body, needs a new connection or goes by HTTP/2.
async fn send(
    proxy: Arc<Proxy>,
    request: Request<Upload>,
    route: Result<Route, Problem>,
    timeout: Duration,
    delivery: Delivery,
) -> Answer {
    let (route, progress) = (route?, request.body().begin());
    let sending = async {
        match route {
            Route::Here => Ok(Response::default()),
            Route::Http1 | Route::FreshHttp1 => {
                proxy.pool.send_http1(request, route == Route::FreshHttp1, &delivery).await
            }
            Route::Http2 => proxy.pool.send_http2(request, &delivery).await,
        }
    };
    tokio::select! {
        biased;
        result = sending => result.map_err(|failure| blame(failure, progress.as_ref(), &delivery)),
        problem = overdue(progress.as_ref(), timeout, proxy.stall_timeout, &delivery) => Err(problem),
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

/// Gives a request the target and framing of the upstream's protocol.
fn address(request: &mut Request<Upload>, upstream: &Upstream, wishes: Wishes) -> Result<Route, Problem> {
    let is_grpc = request.version() == Version::HTTP_2
        && request.headers().get(CONTENT_TYPE).is_some_and(|media| {
            media.as_bytes().starts_with(b"application/grpc")
                && !media.as_bytes().starts_with(b"application/grpc-web")
        });
    let http2 = is_grpc || (upstream.always_http2 && !wishes.websocket);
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
        return Ok(Route::Http2);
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
    Ok(Route::Http1)
}

/// Completes when the client or the upstream has kept the other waiting too long. The upstream's time
/// runs from the last piece of the body that it took, so a long upload does not use it up.
async fn overdue(
    progress: Option<&Progress>,
    timeout: Duration,
    stall_timeout: Duration,
    delivery: &Delivery,
) -> Problem {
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
    if !delivery.is_sent() {
        return unreachable(&format_args!("no connection within the route's timeout of {timeout:?}"));
    }
    if stage == Stage::Client {
        return closing(Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            "request_timeout",
            "The request's body stopped arriving.",
        ));
    }
    upstream_timeout(timeout)
}

fn upstream_timeout(timeout: Duration) -> Problem {
    warn_rarely!("the upstream did not answer within {timeout:?}");
    Problem::new(StatusCode::GATEWAY_TIMEOUT, "upstream_timeout", "The upstream did not answer in time.")
}

fn blame(failure: Failure, progress: Option<&Progress>, delivery: &Delivery) -> Problem {
    if progress.is_some_and(|progress| progress.lock().0 == Stage::Broken) {
        return closing(Problem::bad_request("The request's body is malformed or was cut off."));
    }
    let why = match failure {
        Failure::Unreachable(error) => error.to_string(),
        Failure::Failed(error) => format!("{:#}", anyhow::Error::new(error)),
    };
    if delivery.is_sent() { upstream_failed(&why) } else { unreachable(&why) }
}

fn unreachable(why: &dyn std::fmt::Display) -> Problem {
    warn_rarely!("cannot reach the upstream: {why}");
    Problem::new(StatusCode::BAD_GATEWAY, Problem::UNREACHABLE, "The upstream cannot be reached.")
}

fn upstream_failed(why: &dyn std::fmt::Display) -> Problem {
    warn_rarely!("the upstream failed: {why}");
    Problem::new(StatusCode::BAD_GATEWAY, "upstream_failed", "The upstream gave no valid answer.")
}

/// After a faulty request, what follows on its connection cannot be trusted to be a request.
fn closing(problem: Problem) -> Problem {
    problem.with_header(CONNECTION, HeaderValue::from_static("close"))
}
