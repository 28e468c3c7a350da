//! The body of an answer that has been through the gate.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use quotagate_limiter::Receipt;

pin_project_lite::pin_project! {
    /// The upstream's body, which holds the request's `concurrent` slots until it is dropped, or the
    /// gateway's own.
    pub struct GateBody<B> {
        #[pin]
        upstream: Option<B>,
        own: Bytes,
        receipt: Option<Receipt>,
    }
}

/// An extension of a 101 answer, whose call goes on after its body: it holds the request's slots.
#[derive(Clone)]
pub struct Held {
    _receipt: Arc<Receipt>,
}

impl Held {
    pub(crate) fn new(receipt: Receipt) -> Self {
        Self { _receipt: Arc::new(receipt) }
    }
}

impl<B> GateBody<B> {
    pub(crate) fn own(own: Bytes) -> Self {
        Self { upstream: None, own, receipt: None }
    }

    pub(crate) fn upstream(body: B, receipt: Option<Receipt>) -> Self {
        Self { upstream: Some(body), own: Bytes::new(), receipt }
    }
}

impl<B: Body<Data = Bytes>> Body for GateBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        match this.upstream.as_pin_mut() {
            Some(upstream) => upstream.poll_frame(context),
            None if this.own.is_empty() => Poll::Ready(None),
            None => Poll::Ready(Some(Ok(Frame::data(std::mem::take(this.own))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.upstream.as_ref().map_or(self.own.is_empty(), B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.upstream.as_ref().map_or(SizeHint::with_exact(self.own.len() as u64), B::size_hint)
    }
}
