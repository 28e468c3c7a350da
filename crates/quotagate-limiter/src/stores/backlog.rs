//! The counters for which a store may lack this node's charges. Memory has the amounts.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::pause::Subjects;

/// Past this many subjects, all counters are written back, which needs no list.
const MOST_SUBJECTS: usize = 250_000;

/// The subjects that start with any of some prefixes. Only the empty one is a prefix of another.
#[derive(Default)]
pub(super) struct Prefixes(BTreeSet<Vec<u8>>);

impl Prefixes {
    pub(super) fn insert(&mut self, prefix: Vec<u8>) {
        self.0.insert(prefix);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn cover(&self, subject: &[u8]) -> bool {
        let mut earlier = self.0.range::<[u8], _>((Unbounded, Included(subject)));
        self.0.contains(&[][..]) || earlier.next_back().is_some_and(|prefix| subject.starts_with(prefix))
    }
}

#[derive(Default)]
pub(super) struct Backlog(Mutex<Behind>);

#[derive(Default)]
struct Behind {
    subjects: Subjects,
    prefixes: Prefixes,
    may_have_lost_data: bool,
    unanswered_until: Option<Instant>,
}

impl Backlog {
    /// Call it after memory has been changed, or with a permit.
    pub(super) fn add(&self, subject: &[u8]) {
        let mut behind = self.0.lock();
        if behind.subjects.len() >= MOST_SUBJECTS {
            behind.prefixes.insert(Vec::new());
        } else if !behind.subjects.contains(subject) {
            behind.subjects.insert(subject.into());
        }
    }

    pub(super) fn add_prefix(&self, prefix: Vec<u8>) {
        self.0.lock().prefixes.insert(prefix);
    }

    pub(super) fn take_subjects(&self) -> Subjects {
        std::mem::take(&mut self.0.lock().subjects)
    }

    pub(super) fn take_prefixes(&self) -> Prefixes {
        std::mem::take(&mut self.0.lock().prefixes)
    }

    pub(super) fn has_prefixes(&self) -> bool {
        !self.0.lock().prefixes.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        let behind = self.0.lock();
        behind.subjects.is_empty() && behind.prefixes.is_empty() && !behind.may_have_lost_data
    }

    /// A new connection may lead to a server that has restarted, or to a replica that was behind.
    pub(super) fn note_reconnect(&self) {
        self.0.lock().may_have_lost_data = true;
    }

    pub(super) fn take_reconnect(&self) -> bool {
        std::mem::take(&mut self.0.lock().may_have_lost_data)
    }

    /// A call got no response, and the store may still run it until `deadline`.
    pub(super) fn note_unanswered(&self, deadline: Instant) {
        let mut behind = self.0.lock();
        behind.unanswered_until = behind.unanswered_until.max(Some(deadline));
    }

    /// Whether a share that is written now could be changed by such a call afterwards.
    pub(super) fn has_unanswered(&self) -> bool {
        self.0.lock().unanswered_until.is_some_and(|deadline| Instant::now() < deadline)
    }
}
