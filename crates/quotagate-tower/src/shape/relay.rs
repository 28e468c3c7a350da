//! An upstream call whose answer is kept. It goes on without its caller, and holds no stream back: each
//! piece is passed on as it comes, and only the last waits until the answer has been stored.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body::Body;
use http_body_util::BodyExt;
use quotagate_core::Problem;
use quotagate_limiter::Receipt;
use tokio::sync::{mpsc, oneshot};

use super::room::Buffer;
use crate::body::GateBody;
use crate::gate::{Gate, cut_short, hold_until_end, settle};

/// The pieces by which the upstream may run ahead of the caller.
const LEAD: usize = 4;

/// Where an answer is kept.
pub(super) trait Keeper: Send + 'static {
    /// Sees how the call began to end, and gives a buffer if it wants the body.
    fn begin(&mut self, answer: Result<&Response<impl Body>, &Problem>) -> Option<Buffer>;

    /// How long the body may still take once the caller has left.
    fn patience(&self) -> Duration;

    /// Takes the body, if it was wanted and came whole.
    fn end(self, body: Option<Buffer>) -> impl Future<Output = ()> + Send;
}

impl Gate {
    pub(super) async fn relay<B: Body<Data = Bytes, Error: Send> + Send + 'static>(
        &self,
        call: impl Future<Output = Result<Response<B>, Problem>> + Send + 'static,
        receipt: Option<Receipt>,
        mut keeper: impl Keeper,
    ) -> Result<Response<GateBody<B>>, Problem> {
        let (caller, answer) = oneshot::channel();
        self.detached.spawn(async move {
            let (result, receipt) = settle(call.await, receipt).await;
            match (keeper.begin(result.as_ref()), result) {
                (Some(buffer), Ok(response)) if !has_ended(response.body()) => {
                    let ((head, body), (pieces, relayed)) = (response.into_parts(), mpsc::channel(LEAD));
                    let _ = caller.send(Ok(Response::from_parts(head, GateBody::relayed(relayed))));
                    pump(body, buffer, keeper, pieces).await;
                    drop(receipt);
                }
                (buffer, result) => {
                    keeper.end(buffer).await;
                    let _ = caller.send(result.map(|response| hold_until_end(response, receipt)));
                }
            }
        });
        answer.await.unwrap_or_else(|_| Err(cut_short()))
    }
}

fn has_ended(body: &impl Body) -> bool {
    body.is_end_stream() || body.size_hint().exact() == Some(0)
}

async fn pump<B: Body<Data = Bytes>>(
    body: B,
    mut buffer: Buffer,
    keeper: impl Keeper,
    caller: mpsc::Sender<Result<http_body::Frame<Bytes>, B::Error>>,
) {
    let (mut body, patience) = (pin!(body), keeper.patience());
    let mut abandoned = pin!(async {
        caller.closed().await;
        tokio::time::sleep(patience).await;
    });
    let (is_whole, mut unsent) = loop {
        let frame = tokio::select! {
            biased;
            () = &mut abandoned => break (false, None),
            frame = body.frame() => frame,
        };
        let Some(frame) = frame else { break (true, None) };
        // Trailers are not kept, and so neither is an answer that has them.
        let piece = frame.as_ref().ok().and_then(|frame| frame.data_ref());
        let is_kept = piece.is_some_and(|piece| buffer.push(piece).is_ok());
        if !is_kept || has_ended(&body) {
            break (is_kept, Some(frame));
        }
        let _ = caller.send(frame).await;
    };
    keeper.end(is_whole.then_some(buffer)).await;

    while let Some(frame) = unsent {
        let has_failed = frame.is_err();
        if caller.send(frame).await.is_err() || has_failed {
            return;
        }
        unsent = tokio::select! {
            frame = body.frame() => frame,
            () = caller.closed() => None,
        };
    }
}
