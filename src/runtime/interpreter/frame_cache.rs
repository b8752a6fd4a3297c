//! Makes one frame for each line of bytecode, and renames those whose function's class is read later.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Bytecode;
use crate::model::{SourceLine, Tier};
use crate::runtime::reader::ManagedFrame;

/// The id of the bytecode, the line and the tier.
type Key = (u64, Option<u32>, Option<Tier>);

#[derive(Default)]
pub struct FrameCache {
    frames: FxHashMap<Key, Arc<ManagedFrame>>,
    /// The frames that were made while their function had no class.
    provisional: Vec<(Key, Arc<Bytecode>)>,
}

fn new_frame(code: &Bytecode, (_, line, tier): Key) -> Arc<ManagedFrame> {
    let line = line.map(|line| SourceLine { file: code.file.clone(), line });
    ManagedFrame::new([(code.best_function().clone(), line)], tier)
}

/// A provisional frame must not share its id with that of an equally named method of another class.
fn with_provisional_id(frame: &ManagedFrame, key: Key) -> ManagedFrame {
    ManagedFrame { id: FxBuildHasher.hash_one(key), chain: frame.chain.clone(), tier: frame.tier }
}

impl FrameCache {
    pub fn frame(&mut self, code: &Arc<Bytecode>, instruction: u64, tier: Option<Tier>) -> Arc<ManagedFrame> {
        let mut line = code.line_at(instruction);
        // Compiled code writes its program counter only before a call.
        if tier == Some(Tier::Baseline) {
            line = line.or_else(|| code.line_at(code.range.start));
        }
        let key = (code.id, line, tier);
        let new = || {
            let frame = new_frame(code, key);
            if !code.lacks_class() {
                return frame;
            }
            self.provisional.push((key, code.clone()));
            Arc::new(with_provisional_id(&frame, key))
        };
        self.frames.entry(key).or_insert_with(new).clone()
    }

    /// The provisional frames whose class has been read since the last call, with their old ids and their new names.
    pub fn take_renamed(&mut self) -> Vec<ManagedFrame> {
        let mut renamed = Vec::new();
        for (key, code) in self.provisional.extract_if(.., |(_, code)| !code.lacks_class()) {
            self.frames.remove(&key);
            renamed.push(with_provisional_id(&new_frame(&code, key), key));
        }
        renamed
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }
}
