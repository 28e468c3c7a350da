//! Which records share blocks.

use xxhash_rust::xxh3::xxh3_64;

use super::{Entry, Event, row};

/// Users are spread over this many parts, so that a search for one passes only that share of the blocks.
const USER_PARTS: u64 = 16;
/// Admin changes that concern no user, and gaps.
const SYSTEM_PART: i64 = USER_PARTS as i64;
pub(super) const ANONYMOUS_PART: i64 = SYSTEM_PART + 1;
pub(super) const LANES: usize = (ANONYMOUS_PART as usize + 1) * 2;

/// A request is recorded when it ends, under the time when it began. Slow ones are kept apart, or they
/// would stretch the time span of every block, and a search by time would have to open them all.
const SLOW_US: u64 = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Lane {
    pub(super) part: i64,
    pub(super) slow: bool,
}

/// The two classes have room of their own, in the queue and in the database.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Users,
    Anonymous,
}

impl Lane {
    pub(super) const SYSTEM: Self = Self { part: SYSTEM_PART, slow: false };

    pub(super) fn of(entry: &Entry<'_>) -> Self {
        let part = match (entry.user, entry.event) {
            (Some(user), _) if !user.is_empty() => part_of_user(user),
            (_, Event::Admin { .. }) => SYSTEM_PART,
            (_, Event::Request | Event::Question { .. }) => ANONYMOUS_PART,
        };
        Self { part, slow: entry.duration_us > SLOW_US }
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..=ANONYMOUS_PART).flat_map(|part| [false, true].map(|slow| Self { part, slow }))
    }

    pub(super) fn index(self) -> usize {
        self.part as usize * 2 + usize::from(self.slow)
    }
}

impl Class {
    pub(super) const BOTH: [Self; 2] = [Self::Users, Self::Anonymous];

    pub(super) fn of(part: i64) -> Self {
        if part == ANONYMOUS_PART { Self::Anonymous } else { Self::Users }
    }
}

pub(super) fn part_of_user(user: &str) -> i64 {
    (xxh3_64(row::fit(user).as_bytes()) % USER_PARTS) as i64
}
