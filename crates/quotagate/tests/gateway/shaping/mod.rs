//! What is done around the count: page sizes, the cache, row budgets and idempotency.

mod cache;
mod cache_isolation;
mod content_api;
mod exactly_once;
mod idempotency;
mod monitoring_api;
mod page_size;
mod rows;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use serde_json::{Value, json};

use crate::support::*;

type Fields = &'static [(&'static str, &'static str)];

/// A route for every request.
fn everywhere(settings: &str) -> String {
    format!("[[route]]\n{settings}\n")
}

/// An upstream whose every answer is this body with these fields.
async fn fixed(status: u16, fields: Fields, body: impl Into<Bytes>) -> Upstream {
    let body = body.into();
    Upstream::answering(move |_| {
        let head = fields
            .iter()
            .fold(Response::builder().status(status), |head, field| head.header(field.0, field.1));
        std::future::ready(head.body(full(body.clone())).unwrap())
    })
    .await
}

/// The same numbers for the same seed.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}

/// Whether `text` is in any file under `folder`.
fn is_on_disk(folder: &std::path::Path, text: &str) -> bool {
    folder.read_dir().unwrap().flatten().any(|entry| match entry.path() {
        path if path.is_dir() => is_on_disk(&path, text),
        path => std::fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text)),
    })
}
