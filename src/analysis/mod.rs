//! Questions about a [`Recording`](crate::model::Recording). Everything here is a pure function.
//!
//! May import `model`.

mod compare;
mod history;
mod hot;
mod lines;
mod room;
mod scope;
mod search;
mod sources;
mod summary;
mod threads;
mod tree;

pub use compare::Comparison;
pub use history::history;
pub use hot::{Hot, HotFunction, Neighbours};
pub use lines::busiest_lines;
pub use room::Room;
pub use scope::{Group, Scope, Window};
pub use search::Matches;
pub use sources::{Chore, Class, Source, sources};
pub use summary::{Latency, Quality, Summary};
pub use threads::{Grouping, Rates, Row, rows};
pub use tree::{CallTree, NodeId};

/// `part` as a percentage of `whole`; of nothing, there is no part.
pub fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole * 100.0 } else { 0.0 }
}
