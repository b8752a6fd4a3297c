//! The raw events that sources report, and the resolved events that a recording is made from.

pub(super) mod hints;
pub(super) mod imported;
pub(super) mod lock_word;
pub(super) mod mapping;
pub mod perf_record;
pub(super) mod probe;
pub(super) mod raw;
pub(super) mod registers;
pub(super) mod resolved;
pub(super) mod syscall;
pub(super) mod writer;
