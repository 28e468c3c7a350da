//! The file that carries memory's counts over a restart or a crash.
//!
//! It starts with a snapshot of all counters. Each later record replaces what the earlier ones say of its
//! counters, so a file that ends anywhere is still right for the time at which it ends.
//!
//! ```text
//! file:     "quotagate counts 2\n" | records
//! record:   length u64 | kind u8 | content | checksum u64
//! node:     who this node is to the stores, as JSON
//! counters: Unix time i64 | time since boot i64 | boot u64 | the counters
//! ```
//!
//! Version 1 was its heading, the content of one record of counters, and a checksum of both.

mod moment;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::restore;
pub use write::CountsFile;

const HEADING: &[u8] = b"quotagate counts 2\n";
const NODE: u8 = b'n';
const COUNTERS: u8 = b'c';
