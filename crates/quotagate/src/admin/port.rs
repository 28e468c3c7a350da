//! What every admin request goes through: the token, a bounded body, and an id on the answer.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{CACHE_CONTROL, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use quotagate_core::Problem;
use quotagate_limiter::warn_rarely;
use tower_service::Service;

use super::call::Call;
use super::{Admin, OPEN_PATHS, Result, access, routes};
use crate::pages::{self, Site};
use crate::server::{Handler, Server, bind, read_body};

const MAX_BODY: usize = 8 << 20;
const MAX_FORM: usize = 256 << 10;

/// The admin API, listening.
pub(crate) struct AdminPort {
    pub(crate) url: String,
    pub(crate) admin: Arc<Admin>,
    _published: File,
}

impl Admin {
    pub(crate) fn listen(
        self: Arc<Self>,
        server: &Server,
        address: SocketAddr,
        body_timeout: Duration,
    ) -> anyhow::Result<AdminPort> {
        let listener = bind(address)?;
        let bound = listener.local_addr()?;
        let _published = access::publish_url(&self.storage.folder, &format!("http://{}", reachable(bound)))?;
        let front = Front { routes: routes(Arc::clone(&self)), admin: Arc::clone(&self), body_timeout };
        server.listen_here(listener, front, self.work.clone());
        Ok(AdminPort { url: format!("http://{bound}"), admin: self, _published })
    }
}

/// Where a program on this machine reaches a port that is bound to this address.
pub(crate) fn reachable(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

impl AdminPort {
    /// Waits for the calls under way, once the server drains.
    pub(crate) async fn drain(&self) {
        self.admin.work.close();
        self.admin.work.wait().await;
    }
}

struct Front {
    routes: Router,
    admin: Arc<Admin>,
    body_timeout: Duration,
}

impl Handler for Front {
    type Body = Body;
    type Client = (Arc<Self>, IpAddr);

    fn connected(self: &Arc<Self>, peer: IpAddr) -> Self::Client {
        (Arc::clone(self), peer)
    }

    async fn call(client: Arc<Self::Client>, request: Request<Incoming>) -> Response {
        let (front, peer) = &*client;
        let call = Call::new(&request, *peer);
        let mut response = front.answer(call.clone(), request).await.into_response();
        if let Some(problem) = response.extensions_mut().remove::<Problem>() {
            let (head, body) = problem.into_response(&call.id).into_parts();
            response.headers_mut().remove(http::header::CONTENT_LENGTH);
            response.headers_mut().extend(head.headers);
            *response.body_mut() = body.into();
        }
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if let Ok(id) = call.id.try_into() {
            headers.insert("x-request-id", id);
        }
        response
    }
}

impl Front {
    async fn answer(&self, call: Call, request: Request<Incoming>) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        if Site::Console.has(head.uri.path()) {
            let request = Request::from_parts(head, read_body(body, MAX_FORM, self.body_timeout).await?);
            let answering = pages::answer(Arc::clone(&self.admin), Site::Console, call, request);
            return Ok(self.admin.work.spawn(answering).await?);
        }
        let body = if OPEN_PATHS.contains(&head.uri.path()) {
            Bytes::new()
        } else if self.admin.token.is_in(&head.headers) {
            read_body(body, MAX_BODY, self.body_timeout).await?
        } else {
            warn_rarely!(
                address = call.address.map(tracing::field::display),
                "an admin request lacked the right token"
            );
            let detail = "Send the admin token as `Authorization: Bearer TOKEN`.";
            let problem = Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail);
            return Err(problem.with_header(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")).into());
        };
        head.extensions.insert(call);
        head.extensions.insert(body);
        let is_change = !head.method.is_safe();
        let answering = self.routes.clone().call(Request::from_parts(head, Body::empty()));
        // A change runs to its end, and so to its audit record, even if the caller hangs up.
        let Ok(response) = if is_change { self.admin.work.spawn(answering).await? } else { answering.await };
        Ok(response)
    }
}
