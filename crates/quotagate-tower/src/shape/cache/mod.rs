//! Answers to GET requests, in bounded memory.

mod directives;
mod entry;
mod fill;
mod freshness;
mod key;
mod writes;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Request, Response};
use http_body::Body;
use parking_lot::Mutex;
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter, sync};
use quotagate_core::{Micros, Shaping};

use self::entry::Entry;
use self::fill::{Flight, Miss};
use self::key::Key;
use self::writes::{Write, Writes};
use crate::decide::Ruling;
use crate::visit::Visit;

const SHARDS: usize = 8;
/// What an entry takes besides its key, fields and body.
const OVERHEAD: usize = 1024;

pub(super) enum Found {
    Hit(Response<Bytes>),
    Miss(Box<Miss>),
    Bypass,
}

pub(super) struct Cache {
    capacity: usize,
    /// Made by the first request that could be cached.
    store: OnceLock<Arc<Store>>,
}

struct Store {
    slots: sync::Cache<Box<[u8]>, Slot, BySize>,
    writes: Writes,
    /// The calls under way that others may wait for.
    flights: Mutex<HashMap<Box<[u8]>, Flight>>,
}

#[derive(Clone)]
enum Slot {
    Answer(Arc<Entry>),
    /// The answers lie under longer keys, which end in the values of these fields.
    Varies(Arc<[HeaderName]>),
}

#[derive(Clone)]
struct BySize;

impl Weighter<Box<[u8]>, Slot> for BySize {
    fn weight(&self, key: &Box<[u8]>, slot: &Slot) -> u64 {
        let size = match slot {
            Slot::Answer(entry) => entry.size(),
            Slot::Varies(names) => names.iter().map(|name| name.as_str().len() + 64).sum(),
        };
        (OVERHEAD + key.len() + size) as u64
    }
}

/// What a request asks of the cache, besides its key.
#[derive(Clone, Copy)]
struct Terms {
    /// The route's bound on an answer's time in the cache.
    max_age: Micros,
    is_head: bool,
    /// Whether it has `Cache-Control`, `Pragma` or a validator.
    is_particular: bool,
}

impl Cache {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, store: OnceLock::new() })
    }

    /// The largest body that is kept: a quarter of a shard.
    fn largest(&self) -> usize {
        self.capacity / SHARDS / 4
    }

    fn store(&self) -> Option<&Arc<Store>> {
        if let Some(store) = self.store.get() {
            return Some(store);
        }
        let mut options = OptionsBuilder::new();
        options
            .shards(SHARDS)
            .estimated_items_capacity(self.capacity / 4096)
            .weight_capacity(self.capacity as u64);
        let lifecycle = sync::DefaultLifecycle::default();
        let slots = sync::Cache::with_options(
            options.build().ok()?,
            BySize,
            DefaultHashBuilder::default(),
            lifecycle,
        );
        Some(
            self.store
                .get_or_init(|| Arc::new(Store { slots, writes: Writes::new(), flights: Mutex::default() })),
        )
    }

    /// Notes a write to `path` that is about to be sent.
    pub(super) fn write(&self, path: &str) -> Option<Write> {
        Some(Write::new(Arc::clone(self.store()?), path))
    }
}

impl Store {
    /// The answer under `key`, or else the key of the variant that is missing.
    fn find(
        &self,
        key: &[u8],
        request: &HeaderMap,
        terms: Terms,
        now: Micros,
    ) -> Result<Response<Bytes>, Box<[u8]>> {
        let (slot, variant) = match self.slots.get(key) {
            Some(Slot::Varies(names)) => {
                let variant = key::variant(key, &names, request);
                (self.slots.get(&variant[..]), Some(variant))
            }
            slot => (slot, None),
        };
        let answer = match slot {
            Some(Slot::Answer(entry)) if self.writes.still_holds(entry.version) => {
                entry.answer(request, terms, now)
            }
            _ => None,
        };
        answer.ok_or_else(|| variant.as_deref().unwrap_or(key).into())
    }
}

impl Visit<'_> {
    pub(super) fn look_in_cache(
        &self,
        shaping: &Shaping,
        ruling: &Ruling,
        request: &Request<impl Body>,
    ) -> Found {
        let look = || {
            let rules = shaping.cache(&self.policy).filter(|_| request.body().is_end_stream())?;
            let max_age =
                if self.caller.is_some() { rules.signed_in } else { rules.anonymous }?.as_micros() as Micros;
            let mut key = Key::new();
            let is_particular = self.write_cache_key(rules, request.uri(), request.headers(), &mut key)?;
            if let Some(names) =
                shaping.has_flags.then(|| self.policy.spent_flags(&ruling.decision.plan)).flatten()
            {
                key::write(&mut key, ":spent", names.as_bytes());
            }
            let terms = Terms { max_age, is_head: request.method() == Method::HEAD, is_particular };
            let store = self.gate.shaper.cache.store()?;
            Some(match store.find(&key, request.headers(), terms, ruling.decision.now.steady) {
                Ok(answer) => Found::Hit(answer),
                Err(_) if terms.is_head => Found::Bypass,
                Err(_) => Found::Miss(Box::new(Miss {
                    store: Arc::clone(store),
                    key,
                    terms,
                    path: request.uri().path().to_owned(),
                    request: request.headers().clone(),
                    is_shared: self.caller.is_none(),
                    harmless_cookies: rules.ignore_cookies.clone(),
                })),
            })
        };
        look().unwrap_or(Found::Bypass)
    }
}
