//! Seeing what a Quotagate policy does before it is in force.
//!
//! [`replay`] runs logs through a policy, [`explain`] says what it does with one request, and [`docs`]
//! writes an API's public page. All three ask the code that the gateway itself decides by.

pub mod chart;
pub mod docs;
pub mod explain;
mod person;
pub mod replay;
mod table;
pub mod words;

pub use words::printable;
