//! The body of an answer that has been through the gate.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use quotagate_limiter::Receipt;
use tokio::sync::mpsc::Receiver;

pin_project_lite::pin_project! {
    /// The upstream's body, which holds the request's `concurrent` slots until it is dropped, or the
    /// gateway's own.
    pub struct GateBody<B: Body> {
        #[pin]
        upstream: Option<B>,
        own: Bytes,
        // The pieces of an answer that a task of its own reads, so as to keep it.
        relayed: Option<Receiver<Result<Frame<Bytes>, B::Error>>>,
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

impl<B: Body> GateBody<B> {
    pub(crate) fn own(own: Bytes) -> Self {
        Self { upstream: None, own, relayed: None, receipt: None }
    }

    pub(crate) fn upstream(body: B, receipt: Option<Receipt>) -> Self {
        Self { upstream: Some(body), own: Bytes::new(), relayed: None, receipt }
    }

    pub(crate) fn relayed(pieces: Receiver<Result<Frame<Bytes>, B::Error>>) -> Self {
        Self { upstream: None, own: Bytes::new(), relayed: Some(pieces), receipt: None }
    }
}

impl<B: Body> From<Bytes> for GateBody<B> {
    fn from(bytes: Bytes) -> Self {
        Self::own(bytes)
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
        match (this.upstream.as_pin_mut(), this.relayed) {
            (Some(upstream), _) => upstream.poll_frame(context),
            (_, Some(pieces)) => pieces.poll_recv(context),
            _ if this.own.is_empty() => Poll::Ready(None),
            _ => Poll::Ready(Some(Ok(Frame::data(std::mem::take(this.own))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.upstream.as_ref().map_or(self.own.is_empty() && self.relayed.is_none(), B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.upstream, &self.relayed) {
            (Some(upstream), _) => upstream.size_hint(),
            (_, Some(_)) => SizeHint::default(),
            _ => SizeHint::with_exact(self.own.len() as u64),
        }
    }
}
