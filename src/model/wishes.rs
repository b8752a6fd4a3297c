//! What the collector, having seen the samples, would like the sources to do.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Nanos, Pid, Tid};

#[derive(Default)]
pub struct WishList {
    /// The most stack that any sample has needed, and how many samples that is based on.
    pub stack_bytes: usize,
    pub samples: u64,
    /// For threads that are deeper than a sample can hold: the rest of the stack, and when it was last needed.
    pub stacks: FxHashMap<Tid, (Range<u64>, Nanos)>,
    /// Threads that were blocked with more stack than was copied.
    pub deep_waits: FxHashSet<Tid>,
    /// JVMs that ran code which their map does not name.
    pub java_maps: FxHashSet<Pid>,
}

/// The only thing that goes from the collector back to the sources. Clones share one list.
#[derive(Clone, Default)]
pub struct Wishes(Arc<Mutex<WishList>>);

impl Wishes {
    pub fn lock(&self) -> MutexGuard<'_, WishList> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
