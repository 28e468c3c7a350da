//! A request's body on its way to the upstream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Who an upload is waiting for, which tells whose fault a delay or a failure is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Client,
    Upstream,
    /// The client's body was malformed or cut off.
    Broken,
}

/// An upload's stage, and since when.
pub(super) type Progress = Arc<Mutex<(Stage, Instant)>>;

/// The default is no body.
#[derive(Default)]
pub(super) struct Upload(Option<(Incoming, Progress)>);

impl Upload {
    pub(super) fn new(body: Incoming) -> Self {
        Self((!body.is_end_stream()).then(|| (body, Arc::new(Mutex::new((Stage::Upstream, Instant::now()))))))
    }

    pub(super) fn progress(&self) -> Option<Progress> {
        self.0.as_ref().map(|(_, progress)| Arc::clone(progress))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, progress)) = &mut self.0 else { return Poll::Ready(None) };
        let mut frame = Pin::new(body).poll_frame(context);
        let stage = match &mut frame {
            Poll::Pending => Stage::Client,
            Poll::Ready(Some(Err(_))) => Stage::Broken,
            Poll::Ready(Some(Ok(frame))) => {
                frame.trailers_mut().map(drop_forged_trailers);
                Stage::Upstream
            }
            Poll::Ready(None) => Stage::Upstream,
        };
        let mut progress = progress.lock();
        if frame.is_ready() || progress.0 != stage {
            *progress = (stage, Instant::now());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

/// Some servers merge trailers into the headers.
fn drop_forged_trailers(trailers: &mut HeaderMap) {
    let is_forged =
        |name: &str| super::hygiene::is_forwarding_field(name) || quotagate_tower::is_gateway_field(name);
    for name in trailers.keys().filter(|name| is_forged(name.as_str())).cloned().collect::<Vec<_>>() {
        trailers.remove(name);
    }
}
