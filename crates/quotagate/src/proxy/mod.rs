//! The reverse proxy: the gate, with a forwarder behind it.

mod delivery;
mod forward;
mod hygiene;
mod pool;
mod spare;
mod tunnel;
mod upload;
mod upstream;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use quotagate_tower::{Admission, Gate, GateBody};

use self::hygiene::Sender;
use self::pool::{AnswerBody, Pool};
use self::upload::Upload;
pub(crate) use self::upstream::{Upstream, UpstreamUrl};
use crate::server::Handler;

/// The proxy on one worker.
pub(crate) struct Proxy {
    gate: Arc<Gate>,
    pool: Arc<Pool>,
    scheme: HeaderValue,
    stall_timeout: Duration,
}

impl Proxy {
    pub(crate) fn new(
        gate: Arc<Gate>,
        upstream: Arc<Upstream>,
        scheme: &'static str,
        stall_timeout: Duration,
    ) -> Self {
        Self { gate, pool: Pool::start(upstream), scheme: HeaderValue::from_static(scheme), stall_timeout }
    }
}

/// One client's connection to the proxy.
pub(crate) struct Client {
    proxy: Arc<Proxy>,
    sender: Sender,
}

impl Handler for Proxy {
    type Body = GateBody<AnswerBody>;
    type Client = Client;

    fn connected(self: &Arc<Self>, peer: IpAddr) -> Client {
        Client {
            proxy: Arc::clone(self),
            sender: Sender::new(peer, self.gate.trusts(peer), self.scheme.clone()),
        }
    }

    fn unreadable(client: &Client, status: http::StatusCode) {
        client.proxy.gate.record_unreadable(client.sender.address, status);
    }

    fn call(
        client: Arc<Client>,
        mut request: Request<Incoming>,
    ) -> impl Future<Output = Response<Self::Body>> {
        // The gate must see what the upstream will see. A bad request gets its record, like any other.
        let checked = hygiene::clean_request(&mut request, &client.sender).map_err(Box::new);
        let upgrade =
            checked.as_ref().is_ok_and(|wishes| wishes.websocket).then(|| hyper::upgrade::on(&mut request));
        async move {
            let forward = |request, admission: Admission| {
                forward::forward(&client, request, checked.map_err(|problem| *problem), admission)
            };
            let mut response =
                client.proxy.gate.handle(request.map(Upload::new), client.sender.address, forward).await;
            if let Some(upgrade) = upgrade {
                tunnel::open_if_switched(upgrade, &mut response);
            }
            response
        }
    }
}
