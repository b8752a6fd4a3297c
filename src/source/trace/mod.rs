//! Tracepoints and probes, which take root.

mod janitor;
mod plug;
mod tap;
mod tracefs;

pub use self::janitor::serve_as_janitor;
pub use self::plug::Plug;
pub use self::tap::{Shape, Tap};
pub use self::tracefs::{Definitions, Tracefs};
