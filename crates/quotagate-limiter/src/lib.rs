//! Quotagate's decisions: charge a request's budgets, and settle them when its answer is known.
//!
//! Start with [`Limiter::decide`]. Its [`Decision`] has the verdict, and a [`Receipt`] if there is anything
//! to settle.
//!
//! ```
//! use quotagate_core::{Facts, Party, Policy, Source, Verdict};
//! use quotagate_limiter::{Limiter, Settings};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let text = "[budget.api]\nlimit = 1\nwindow = \"1m\"";
//! let limiter = Limiter::new(Policy::load(&Source::new("policy.toml", text), None)?, Settings::default());
//!
//! let facts = Facts::new("GET", "/items", Some([192, 0, 2, 1].into()));
//! assert_eq!(limiter.decide(facts, Party::Anonymous).await.plan.verdict(), Verdict::Pass);
//! assert_ne!(limiter.decide(facts, Party::Anonymous).await.plan.verdict(), Verdict::Pass);
//! # Ok(())
//! # }
//! ```
//!
//! Counts are in memory. With the features `redis` and `sql`, `Limiter::with_stores` also counts on Redis
//! and in a database, and falls back to memory while they are away.

mod clock;
mod limiter;
mod rarely;
mod receipt;
#[cfg(feature = "stores")]
mod saved;
#[cfg(feature = "stores")]
mod stores;

pub use clock::{Clock, ManualClock};
pub use limiter::{Cleared, Decision, Limiter, Settings, StoreCleared, StoreHealth, UnsupportedPolicy};
pub use rarely::is_due;
pub use receipt::Receipt;
#[cfg(feature = "stores")]
pub use saved::CountsFile;
#[cfg(feature = "stores")]
pub use stores::StoreSettings;
#[cfg(all(fuzzing, feature = "redis"))]
pub use stores::fuzzing;
#[cfg(feature = "redis")]
pub use stores::{BadRedisSettings, RedisSettings};
