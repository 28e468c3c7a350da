//! The logic of Quotagate, with no sockets, clocks or async: every call takes the time as an argument.
//!
//! A request goes through [`Policy::classify`], [`Policy::plan`] and [`Counters::charge`], and the
//! charged [`Plan`] gives the verdict and the headers.
//!
//! ```
//! use quotagate_core::{Counters, Facts, Now, Party, Policy, Source, Verdict};
//!
//! let text = "[budget.api]\nlimit = 1\nwindow = \"1m\"";
//! let mut policy = Policy::load(&Source::new("policy.toml", text), None)?;
//! let counters = Counters::new(64 << 20);
//! counters.adopt(&mut policy);
//!
//! let facts = Facts::new("GET", "/items", Some([192, 0, 2, 1].into()));
//! let verdict_at = |second: i64| {
//!     let mut plan = policy.plan(&policy.classify(&facts), Party::Anonymous);
//!     counters.charge(&policy, &mut plan, Now::at(second * 1_000_000));
//!     plan.verdict()
//! };
//! assert_eq!(verdict_at(0), Verdict::Pass);
//! assert!(matches!(verdict_at(15), Verdict::Refuse { retry_after: 45, .. }));
//! # Ok::<(), quotagate_core::PolicyErrors>(())
//! ```

mod address;
mod answer;
mod client;
mod counting;
mod matching;
mod plan;
mod policy;
mod question;
mod settlement;
mod subject;
mod time;
mod usage;

pub use address::{FORWARDED_FOR, Origin, TrustedProxies, forwarded_address};
pub use answer::{Backend, Problem, Verdict};
pub use client::{client_address, client_network};
pub use counting::{Algorithm, Calendar, Counters, CountersUsage, Ledger, LedgerRow, Saving, Share, Shares};
pub use matching::{Facts, FormMethods, Matched, outline, same_field_name};
pub use plan::{Caller, Claim, Mode, Party, Plan};
pub use policy::{
    Auth, Budget, Caching, Cost, Count, FactNames, Idempotency, IdentitySources, JwtKey, JwtSource, PageSize,
    Per, Pointer, Policy, PolicyErrors, Rate, SPENT, Shaping, Source, VerifySource, WhenSpent, Who,
    json_schema, parse_duration, suggest,
};
pub use question::{Action, Amount, Question};
pub use subject::Subject;
pub use time::{Micros, Now, SECOND};
pub use usage::{Standing, Whose};
