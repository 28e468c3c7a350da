//! A [`reqwest`] middleware for calling an API that has rate limits.
//!
//! [`Retry`] repeats a request after 429, 500 and 503. It waits for `Retry-After` or else backs off,
//! keeps a deadline, and repeats a POST only when that cannot do its work twice.
//!
//! ```no_run
//! use quotagate_client::{Retry, reqwest, retry_after};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Retry::default().around(reqwest::Client::new());
//! let answer = client.get("http://127.0.0.1:8080/items").send().await?;
//! if let Some(wait) = retry_after(&answer) {
//!     println!("still refused: come back in {} s", wait.as_secs());
//! }
//! # Ok(())
//! # }
//! ```

mod retry;
mod wait;

pub use retry::{DeadlineExceeded, Retry, SafeToRepeat};
pub use wait::retry_after;
pub use {reqwest, reqwest_middleware};
