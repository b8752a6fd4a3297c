//! Recognises the native frames of an interpreter's loop, also in a stripped binary.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::places::Anchor;
use crate::runtime::image::{BinaryFile, Functions};
use crate::runtime::reader::{Code, NativeFrame, ThreadStack};

const MAX_CACHED: usize = 10_000;

pub struct MainLoop {
    file: Arc<dyn BinaryFile>,
    functions: Functions,
    /// The size of the loop's frame, once one has been seen.
    frame_bytes: Option<u64>,
    /// Whether each address is in a part that the compiler has split off some function.
    cold_parts: FxHashMap<u64, bool>,
}

impl MainLoop {
    pub fn new(file: Arc<dyn BinaryFile>, functions: Functions) -> Self {
        Self { file, functions, frame_bytes: None, cold_parts: FxHashMap::default() }
    }

    /// `bytes` is the size of `frame`. The loop's cold part has no symbol if it is stripped, but has the loop's frame.
    fn contains(&mut self, frame: &NativeFrame, bytes: u64) -> bool {
        let Code::Runtime(address) = frame.code else { return false };
        if self.functions.contains(address) {
            if !frame.is_interrupted {
                self.frame_bytes = Some(self.frame_bytes.map_or(bytes, |least| least.min(bytes)));
            }
            // Its prologue and its epilogue interpret nothing.
            return self.frame_bytes.is_none_or(|whole| bytes >= whole);
        }
        if self.functions.count() > 1 {
            return false;
        }
        if self.cold_parts.len() > MAX_CACHED {
            self.cold_parts.clear();
        }
        let is_cold =
            || self.file.function_range(address).is_some_and(|range| !self.file.is_entry(range.start));
        self.frame_bytes == Some(bytes) && *self.cold_parts.entry(address).or_insert_with(is_cold)
    }

    /// The frames of the loop in `stack`, innermost first.
    pub fn anchors<'a>(&mut self, stack: &ThreadStack<'a>) -> Vec<Anchor<'a>> {
        let anchors = Anchor::all(stack);
        anchors
            .filter(|anchor| self.contains(anchor.frame, anchor.end.wrapping_sub(anchor.frame.sp())))
            .collect()
    }
}
