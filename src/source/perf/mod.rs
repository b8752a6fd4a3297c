//! Samples stacks, and records context switches and wake-ups, with perf events.
//!
//! An inherited event cannot have a ring buffer of its own, so each thread gets an event on each CPU, and all of a
//! CPU's events write to one ring. Where it is allowed and better, one shared event on each CPU replaces those of the
//! threads.
//!
//! Context switch records have separate events and rings: a flood of them then
//! costs no samples, and a loss says which kind was lost.
//!
//! May import `pmu`, `tracefs`, `overhead` and `proc_files`.

mod capture_size;
mod coverage;
mod losses;
mod open;
pub mod record;
mod ring;
mod sample_cost;
mod sampler;
mod scope_chooser;
mod shared_scope;
mod source;
mod streams;
mod thread_event_cost;
mod wakeups;

pub use self::open::PerfSettings;
pub use self::ring::{map_ring, read_ring};
pub use self::scope_chooser::PerfScopeChoice;
pub use self::shared_scope::may_share_events;
pub use self::source::PerfSource;
pub use self::streams::{ExtraEvents, WakeupTracepoint, switch_event, timestamped_event, with_user_stack};

struct Ring {
    buffer: perf_event::Sampler,
    cpu: usize,
    /// This ring is for context switch records and wake-ups, and not for samples.
    switches: bool,
}
