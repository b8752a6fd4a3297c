//! Counts the samples that a full ring had no room for.
//!
//! The kernel reports those with the ring's next record, which never comes if the target has left that
//! CPU. From Linux 6.0 on, each event keeps a count that can be asked for.

use perf_event::{Counter, ReadFormat};
use rustc_hash::FxHashMap;

use crate::source::pmu::Code;

/// By the id of each event, those that have been reported.
pub struct Losses(FxHashMap<u64, u64>);

impl Losses {
    pub const FORMAT: ReadFormat = ReadFormat::LOST;

    /// `None` if this kernel keeps no count.
    pub fn new() -> Option<Self> {
        Code::NOTHING.builder().read_format(Self::FORMAT).build().ok().map(|_| Self(FxHashMap::default()))
    }

    /// Since the last call.
    pub fn count<'a>(&mut self, events: impl Iterator<Item = &'a mut Counter>) -> u64 {
        let now = FxHashMap::from_iter(
            events.filter_map(|event| Some((event.id(), event.read_full().ok()?.lost()?))),
        );
        let before = std::mem::replace(&mut self.0, now);
        self.0.iter().map(|(id, lost)| lost.saturating_sub(before.get(id).copied().unwrap_or(0))).sum()
    }
}
