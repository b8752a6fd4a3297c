//! The blocks that the target has allocated.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::model::{Flags, Pid, StackId, TaskId};

/// No more blocks than this are followed in one process.
pub const MAX_BLOCKS: usize = 250_000;

#[derive(Clone, Copy)]
pub struct Block {
    pub task: TaskId,
    pub stack: StackId,
    pub flags: Flags,
    pub bytes: u64,
}

/// The blocks of each process, by their addresses.
pub type Blocks = BTreeMap<Pid, FxHashMap<u64, Block>>;
