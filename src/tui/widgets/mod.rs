//! Pieces that several views draw. They know nothing of the state.

pub mod chart;
pub mod flame;
pub mod footer;
pub mod help;
pub mod histogram;
pub mod names;
pub mod strip;
pub mod table;
