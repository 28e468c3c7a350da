//! Time as the core sees it.

/// A moment or a length of time, in microseconds.
pub type Micros = i64;

/// One second.
pub const SECOND: Micros = 1_000_000;
pub(crate) const HOUR: Micros = 3600 * SECOND;
pub(crate) const DAY: Micros = 24 * HOUR;

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// Never jumps. Counters expire by it.
    pub steady: Micros,
    /// Unix time. It only places calendar periods and dates in headers.
    pub wall: Micros,
}

impl Now {
    /// A Unix time at which both clocks agree.
    pub const fn at(wall: Micros) -> Self {
        Self { steady: wall, wall }
    }
}

/// Whole seconds, rounded up, so that a caller who waits for them has waited long enough.
pub(crate) fn whole_seconds(length: Micros) -> u64 {
    length.max(0).unsigned_abs().div_ceil(SECOND.unsigned_abs())
}
