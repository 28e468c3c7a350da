//! Quotagate's HTTP pipeline: address, decision, upstream, settlement and headers.
//!
//! A [`Gate`] knows neither where a request came from nor where it goes.

mod body;
mod gate;
mod request_id;

pub use body::{GateBody, Held};
pub use gate::{Admission, Gate, is_gateway_field};
