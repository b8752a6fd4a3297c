//! Finds the functions that an interpreter was running at a sample, when it keeps them on a stack of its own.
//!
//! That stack has changed long before a sample is resolved, and reading it without a pause favours some functions.
//! So the sample itself has to say which function runs. The interpreter's loop keeps pointers to its frame and into
//! its bytecode in registers or stack slots, and `places` learns which. `poller` reads the stack at other moments,
//! and `history` supplies the callers from a read that found the same function in the same frame.

mod frame_cache;
mod history;
mod join;
mod main_loop;
mod places;
mod poller;
mod snapshot;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub use self::join::Joiner;
pub use self::main_loop::MainLoop;
pub use self::places::Anchor;
pub use self::poller::Poller;
pub use self::snapshot::{Snapshot, Windows};
use super::reader::{NativeFrame, ThreadStack};
use crate::model::{Function, Text};

/// No stack is read deeper than this.
pub const MAX_DEPTH: usize = 4096;

/// What differs between CPython and Ruby. A thread is known by the address of the interpreter's state for it.
pub trait Interpreter: Send + 'static {
    /// The frames lie in one array that grows downwards, and a native frame need not begin at an entry frame.
    const HAS_FRAME_ARRAY: bool;

    /// The native frames of `stack` that run the program's functions, innermost first.
    fn anchors<'a>(&mut self, stack: &ThreadStack<'a>) -> Vec<Anchor<'a>>;

    /// The address of the interpreter's frame, if `frame` is compiled code, which has that in a fixed register.
    fn compiled_frame(_frame: &NativeFrame) -> Option<u64> {
        None
    }

    /// The thread whose state `anchors` point to. `known` is the one that their native thread ran last time.
    fn thread_of(&mut self, anchors: &[Anchor], known: Option<u64>) -> Option<u64>;

    /// The thread that runs bytecode now, or did so last. `sampled` is one that has been sampled lately.
    fn running_thread(&mut self, sampled: u64) -> Option<u64>;

    /// The frames of `thread` as they are now.
    fn read_stack(&mut self, thread: u64) -> Option<StackRead>;

    /// The bytecode of the object at `address`, if that still has any.
    fn bytecode(&mut self, address: u64) -> Option<Arc<Bytecode>>;

    /// The bytecode around `instruction`, which no read has shown. `frame` is where its frame was, or 0.
    fn discover(&mut self, frame: u64, instruction: u64) -> Option<Arc<Bytecode>>;

    fn expire(&mut self);
}

/// The bytecode of one function.
#[derive(Debug)]
pub struct Bytecode {
    /// This is the same only for the same bytecode at the same address.
    pub id: u64,
    /// The address of the object that owns it.
    pub object: u64,
    pub range: Range<u64>,
    /// Other functions may run the same range, so only a frame or a pointer to the object tells which of them it is.
    pub is_shared: bool,
    pub function: Function,
    /// This is present if `function` was named without its class, and is set once the class has been read.
    pub with_class: Option<OnceLock<Function>>,
    pub file: Text,
    /// The offset in bytes at which each line begins, and the line, sorted. Code that has no line has 0.
    pub lines: Vec<(u32, u32)>,
    pub frames: FrameHome,
    /// The size of each of its frames.
    pub frame_bytes: u64,
}

/// Where the frames of a function lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrameHome {
    /// On the interpreter's stack, so that a frame's address depends on its callers.
    Stack,
    /// Anywhere, as those of a generator do.
    Heap,
    /// Anywhere, and each has a native frame to itself.
    HeapWithOwnLoop,
}

impl Bytecode {
    pub fn best_function(&self) -> &Function {
        self.with_class.as_ref().and_then(OnceLock::get).unwrap_or(&self.function)
    }

    /// Whether the function's class has yet to be read.
    pub fn lacks_class(&self) -> bool {
        self.with_class.as_ref().is_some_and(|function| function.get().is_none())
    }

    pub fn line_at(&self, address: u64) -> Option<u32> {
        let offset = address.checked_sub(self.range.start).filter(|_| address < self.range.end)?;
        let line =
            self.lines[..self.lines.partition_point(|&(start, _)| u64::from(start) <= offset)].last()?.1;
        (line != 0).then_some(line)
    }
}

pub struct ReadFrame {
    pub address: u64,
    pub code: Arc<Bytecode>,
    /// An address inside the current instruction.
    pub instruction: u64,
    /// Native code has called this frame.
    pub is_entry: bool,
    /// This frame has called native code, or was running.
    pub is_top: bool,
}

/// The frames of a thread, innermost first.
pub type StackRead = Vec<ReadFrame>;

#[cfg(test)]
mod tests;
