//! The sampler for machines that refuse perf events: it pauses one running thread at a time with ptrace.
//!
//! The `sampler` decides which threads to pause. The pauses are made by the `tracer` threads of a
//! `pool`, which also `repair` any system call that a pause has interrupted. Tracers log nothing, since
//! a slow log would keep a target stopped.
//!
//! May import `overhead` and `proc_files`.

mod descriptor;
mod leak_check;
mod messages;
mod phases;
mod pool;
mod refusal;
mod repair;
mod sampler;
mod signals;
mod source;
mod tracer;

pub use self::pool::{helper_cpu, serve_as_helper};
pub use self::refusal::{first_if_all, memory_refusal, refusal};
pub use self::source::PtraceSource;
