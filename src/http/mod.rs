//! HTTP: the load generator, and the server that `demo` profiles.
//!
//! May import `target`, `model` and `sys`.

pub mod demo;
mod endpoint;
mod load;

pub use endpoint::Endpoint;
pub use load::{Load, LoadPlan};
