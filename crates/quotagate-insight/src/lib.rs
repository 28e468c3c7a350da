//! Seeing what a Quotagate policy does before it is in force.
//!
//! [`replay`] runs logs through a policy, [`explain`] says what it does with one request, and [`docs`]
//! writes an API's public page. All three ask the code that the gateway itself decides by.

pub mod docs;
pub mod explain;
mod person;
pub mod replay;
mod table;

// Public only so that the `quotagate` binary's pages and tables look the same.
#[doc(hidden)]
pub mod chart;
#[doc(hidden)]
pub mod columns;
#[doc(hidden)]
pub mod words;
