//! The one retry loop.
//!
//! The upstream may close a pooled connection just as a request is put on it. Such a request is tried once
//! more, if none of it was sent or if it is safe to repeat.

use std::sync::Arc;

use http::{Request, Response};
use hyper::client::conn::TrySendError;

use super::delivery::Delivery;
use super::pool::{HttpVersion, Pool, ResponseBody};
use super::request_copy::RequestCopy;
use super::upload::Upload;

/// Where a request stands before the next round of the loop.
pub(super) enum Attempt {
    New(Request<Upload>),
    Failed(FailedAttempt),
}

pub(super) struct FailedAttempt {
    pub(super) error: TrySendError<Request<Upload>>,
    /// There if the request is safe to repeat.
    pub(super) copy: Option<RequestCopy>,
    /// Whether the connection may have been open before, so that a new one could do better.
    pub(super) was_pooled: bool,
}

pub(super) async fn send_with_retry(
    pool: &Arc<Pool>,
    version: HttpVersion,
    mut attempt: Attempt,
    delivery: &Delivery,
) -> anyhow::Result<Response<ResponseBody>> {
    let mut is_retry = false;
    let mut was_sent = false;
    loop {
        let request = match attempt {
            Attempt::New(request) => request,
            Attempt::Failed(FailedAttempt { mut error, copy, was_pooled }) => {
                let unsent = error.take_message();
                let error = error.into_error();
                was_sent |= unsent.is_none();
                delivery.set_sent(was_sent);
                // A response that cannot be parsed shows that the connection was alive.
                let may_retry = was_pooled && !is_retry && !error.is_parse();
                is_retry = true;
                unsent.or_else(|| copy?.into_request()).filter(|_| may_retry).ok_or(error)?
            }
        };
        attempt = match try_once(pool, version, request, is_retry, delivery).await? {
            Ok(response) => return Ok(response),
            Err(failed) => Attempt::Failed(failed),
        };
    }
}

/// The outer error means that no connection could be made.
async fn try_once(
    pool: &Arc<Pool>,
    version: HttpVersion,
    request: Request<Upload>,
    is_retry: bool,
    delivery: &Delivery,
) -> anyhow::Result<Result<Response<ResponseBody>, FailedAttempt>> {
    let idle = if version == HttpVersion::Http1 && !is_retry { pool.take_idle() } else { None };
    let was_pooled = idle.is_some() || version == HttpVersion::Http2;
    let copy = if was_pooled && !is_retry { RequestCopy::of(&request) } else { None };
    let result = match version {
        HttpVersion::Http1 => {
            let mut connection = match idle {
                Some(connection) => connection,
                None => pool.connect_http1().await?,
            };
            delivery.set_sent(true);
            let result = connection.sender.try_send_request(request).await;
            result.map(|response| pool.reuse_after(response, connection))
        }
        HttpVersion::Http2 => {
            let mut sender = pool.connect_http2().await?;
            delivery.set_sent(true);
            sender.try_send_request(request).await.map(|response| response.map(ResponseBody::http2))
        }
    };
    Ok(result.map_err(|error| FailedAttempt { error, copy, was_pooled }))
}
