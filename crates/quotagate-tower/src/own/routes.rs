//! A caller's own usage, revoking one's own key, and handing over to the pages.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_REQUEST_HEADERS, ALLOW,
    CACHE_CONTROL, CONTENT_TYPE,
};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use quotagate_core::{Caller as _, Party, Problem};
use serde_json::json;

use crate::decide::Steps;
use crate::gate::{facts, known_caller};
use crate::request_id::REQUEST_ID;
use crate::visit::Visit;

const USAGE: &str = "/_quotagate/usage";
const KEY: &str = "/_quotagate/key";
const MAX_PAGE_BODY: usize = 64 << 10;
const PAGE_BODY_TIMEOUT: Duration = Duration::from_secs(10);

type Reply = Result<Response<Bytes>, Problem>;

impl Visit<'_> {
    pub(crate) async fn answer_own<B>(mut self, request: Request<B>) -> Response<Bytes>
    where
        B: Body<Error: Into<Box<dyn std::error::Error + Send + Sync>>>,
    {
        let budgets = &self.gate.own.budgets;
        self.policy = budgets.policy(&self.policy);
        let allowed = match request.uri().path() {
            USAGE => Some("GET, HEAD"),
            KEY => Some("DELETE"),
            _ => None,
        };
        let (facts, known) = (facts(&self, &request), known_caller(&request));
        let steps = if allowed.is_some() { Steps::Decide } else { Steps::Count };
        let ruling = self.decide_by(&budgets.limiter, &facts, known, steps).await;

        let mut response = match self.refusal(&ruling) {
            Some(refusal) => refusal,
            None => {
                let method = request.method().clone();
                let reply = match allowed {
                    None => self.page(request).await,
                    Some(allowed) if method == Method::OPTIONS => {
                        Ok(self.options(allowed, request.headers()))
                    }
                    Some(allowed) if !allowed.split(", ").any(|one| one == method) => {
                        Err(not_allowed(allowed))
                    }
                    Some(_) if method == Method::DELETE => self.revoke_key().await,
                    Some(_) => self.usage().await,
                };
                reply.unwrap_or_else(|problem| problem.into_response(self.request_id()))
            }
        };
        if allowed.is_none() && self.gate.own.pages.is_some() {
            // The pages are for people, and another origin's scripts have no business with them.
            self.cors_origin = None;
        }
        self.write_headers(&ruling, true, response.headers_mut());
        self.finish(response.status());
        response
    }

    fn options(&self, allowed: &'static str, request: &HeaderMap) -> Response<Bytes> {
        let mut response = no_content();
        let headers = response.headers_mut();
        headers.insert(ALLOW, HeaderValue::from_static(allowed));
        if self.cors_origin.is_some() {
            headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(allowed));
            if let Some(asked) = request.get(ACCESS_CONTROL_REQUEST_HEADERS) {
                headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
            }
        }
        response
    }

    async fn usage(&self) -> Reply {
        let caller = self.caller().ok_or_else(not_found)?;
        let party = Party::SignedIn(caller);
        let mut budgets = self.gate.limiter.standings(party, self.origin.address, caller.item()).await;
        budgets.retain(|standing| !standing.shadow);
        let body = json!({ "user": caller.user(), "key": caller.key(), "budgets": budgets });
        let mut response = Response::new(Bytes::from(body.to_string()));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }

    async fn revoke_key(&self) -> Reply {
        #[cfg(feature = "sql")]
        if let (Some(directory), Some(key), crate::identify::Proof::Key) =
            (&self.gate.identifier.directory, self.caller().and_then(|caller| caller.key()), self.proof)
        {
            let now = jiff::Timestamp::from_microsecond(self.now.wall).unwrap_or_default();
            // The caller has just used the key, so this node knows it and stops it whatever the database says.
            let revoked = directory.revoke_key(key, now).await;
            let status =
                if revoked.is_ok() { StatusCode::NO_CONTENT } else { StatusCode::SERVICE_UNAVAILABLE };
            if let Some(audit) = &self.gate.recorder.audit {
                let event = quotagate_db::Event::Admin { action: "key.revoke", target: key };
                audit.record(quotagate_db::Entry { event, ..self.entry(status.as_u16(), 0) });
            }
            return revoked.map(|_| no_content()).map_err(|error| {
                tracing::warn!(%error, key, "a caller's revocation of their key was not stored");
                let detail = "The key is revoked here, but other servers may accept it until the database works again.";
                Problem::new(status, "database_unavailable", detail)
            });
        }
        Err(Problem::bad_request("Only an API key of the gateway can be revoked here."))
    }

    async fn page<B>(&self, request: Request<B>) -> Reply
    where
        B: Body<Error: Into<Box<dyn std::error::Error + Send + Sync>>>,
    {
        let pages = self
            .gate
            .own
            .pages
            .as_ref()
            .filter(|pages| pages.has(request.uri().path()))
            .ok_or_else(not_found)?;
        let (mut head, body) = request.into_parts();
        let body = match tokio::time::timeout(PAGE_BODY_TIMEOUT, Limited::new(body, MAX_PAGE_BODY).collect())
            .await
        {
            Ok(Ok(body)) => body.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                return Err(Problem::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "too_large",
                    "The body is over 64 KiB.",
                ));
            }
            _ => return Err(Problem::bad_request("The body did not arrive whole.")),
        };
        head.extensions.insert(self.origin);
        head.headers.insert(REQUEST_ID, self.id.0.clone());
        Ok(pages.answer(Request::from_parts(head, body)).await)
    }
}

fn no_content() -> Response<Bytes> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

fn not_found() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "not_found", "The gateway has nothing at this path.")
}

fn not_allowed(allowed: &'static str) -> Problem {
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", format!("Use {allowed}."))
        .with_header(ALLOW, HeaderValue::from_static(allowed))
}
