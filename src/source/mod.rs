//! Turns what the kernel knows about a target into [`Event`](crate::model::Event)s, from perf,
//! ptrace and /proc, and finds out which of those this machine allows.
//!
//! May import `target`, `model` and `sys`.

mod access;
mod confines;
mod counters;
mod family;
mod java;
mod machine;
mod peek;
mod perf;
mod poller;
mod ptrace;
mod watch;

pub use access::{SamplerChoice, Survey, sysctl};
pub use machine::machine;
pub use ptrace::refusal as ptrace_refusal;
pub use watch::{Request, Watch};

use crate::model::Nanos;

pub fn now() -> Nanos {
    crate::sys::clock::monotonic().into()
}
