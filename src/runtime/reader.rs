//! What the resolver and the reader of one process's runtime say to each other.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use super::map_entry::NamedCode;
use crate::model::{LockKind, Nanos, Registers, Text, Tid, Tier};

/// Reads a runtime's structures from the memory of one process, without pausing it.
///
/// A runtime that compiles its functions implements [`Self::step`], and one that keeps them on a stack of its own
/// implements [`Self::interpreted_frames`].
pub trait Reader: Send {
    /// Names one frame and finds its caller, if the runtime has made that frame.
    fn step(&mut self, _frame: &NativeFrame, _stack: StackWords) -> Option<Step> {
        None
    }

    /// Whether [`Self::interpreted_frames`] needs to be called, with the callee-saved registers of each frame.
    fn has_own_stack(&self) -> bool {
        false
    }

    /// The functions that the native frames of `stack` were interpreting, in the order of those frames.
    fn interpreted_frames(&mut self, _stack: &ThreadStack) -> Vec<InterpretedFrames> {
        Vec::new()
    }

    /// What a thread that is blocked on `futex` waits for, if the runtime knows better than the kernel.
    fn explain_wait(&mut self, _stack: &ThreadStack, _futex: u64) -> Option<WaitCause> {
        None
    }

    /// The thread that holds one of the runtime's locks, by the `value` that its owner's word had a moment ago.
    /// The id is that of the thread's own pid namespace.
    fn lock_owner(&mut self, _lock: u64, _value: u64) -> Option<Tid> {
        None
    }

    /// All goroutines, once each has been read. The error says why they never will be.
    fn goroutines(&mut self) -> Result<Option<Vec<Goroutines>>, &'static str> {
        Ok(None)
    }

    /// Whether a walk that could not get beyond `frame` has still found all that matters.
    fn is_thread_start(&mut self, _frame: &NativeFrame) -> bool {
        false
    }

    /// The name that the program has given the thread that has this id in its own pid namespace.
    fn thread_name(&mut self, _tid: Tid) -> Option<String> {
        None
    }

    /// The lengths of the collector's pauses that have ended since the last call.
    fn pauses(&mut self) -> Vec<Nanos> {
        Vec::new()
    }

    /// The frames that have got a better name since the last call. Each has the id that it was first given with.
    fn renamed_frames(&mut self) -> Vec<ManagedFrame> {
        Vec::new()
    }

    /// From now on, whatever has been read before is checked again before it is used. Code may have been freed.
    fn expire(&mut self);
}

/// Why a process has no reader.
#[derive(Debug, PartialEq)]
pub enum AttachError {
    /// The runtime is still starting.
    NotReady,
    /// stalltop cannot read this runtime. The text names it, as in `Python 3.8`.
    Unsupported(String),
}

/// Reads the word at an address from the copy of a stack.
pub type StackWords<'a> = &'a dyn Fn(u64) -> Option<u64>;

/// Whose machine code a frame is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// The runtime's binary, at this address in its file. In a caller, that is inside the call instruction.
    Runtime(u64),
    Generated,
    Other,
}

#[derive(Clone, Debug)]
pub struct NativeFrame {
    pub code: Code,
    pub registers: Registers,
    /// The program counter is an instruction that was about to run, not a return address.
    pub is_interrupted: bool,
}

impl NativeFrame {
    pub fn pc(&self) -> u64 {
        self.registers.get(Registers::PC).unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.registers.get(Registers::SP).unwrap_or(0)
    }

    pub fn fp(&self) -> u64 {
        self.registers.get(Registers::FP).unwrap_or(0)
    }
}

/// The native stack of one sample, or the outer part of one.
pub struct ThreadStack<'a> {
    /// The thread's id in its own pid namespace.
    pub tid: Tid,
    /// When the sample was taken, on the monotonic clock.
    pub time: Nanos,
    /// The CPU time that the sample stands for. It is zero for a wait, a page fault or an allocation.
    pub cpu_time: Nanos,
    /// The frames, innermost first.
    pub frames: &'a [NativeFrame],
    pub words: StackWords<'a>,
}

/// A place in a function of the program, or in one of the runtime's generated stubs.
#[derive(Debug, PartialEq)]
pub struct ManagedFrame {
    /// This is the same for equal frames, in whichever process they are, unless they may yet be renamed.
    pub id: u64,
    /// The function, and then those that are inlined there.
    pub chain: Box<[NamedCode]>,
    pub tier: Option<Tier>,
}

impl ManagedFrame {
    pub(super) fn new(chain: impl IntoIterator<Item = NamedCode>, tier: Option<Tier>) -> Arc<Self> {
        let chain = Box::from_iter(chain);
        let mut hasher = DefaultHasher::new();
        (&chain, tier).hash(&mut hasher);
        Arc::new(Self { id: hasher.finish(), chain, tier })
    }
}

/// One piece of generated machine code.
#[derive(Clone, Debug, PartialEq)]
pub struct CompiledCode {
    pub range: Range<u64>,
    /// This tells it from other code that has had its addresses.
    pub generation: u32,
}

impl CompiledCode {
    /// `identity` is a hash of whatever differs in other code at these addresses.
    pub(super) fn new(range: Range<u64>, identity: u64) -> Self {
        // The generations of perf maps count up from zero.
        Self { range, generation: identity as u32 | 1 << 31 }
    }
}

#[derive(Debug, Default)]
pub struct Step {
    /// The frame has no name if this is absent.
    pub frame: Option<Arc<ManagedFrame>>,
    pub code: Option<CompiledCode>,
    /// The frame is in a helper, which runs on behalf of `frame` without a frame of its own.
    pub is_in_helper: bool,
    /// The stack is cut if this is absent.
    pub caller: Option<Registers>,
}

/// What one native frame was interpreting.
#[derive(Debug, PartialEq)]
pub struct InterpretedFrames {
    /// The index of that frame in [`ThreadStack::frames`].
    pub native: usize,
    /// The frames, innermost first.
    pub frames: Vec<Arc<ManagedFrame>>,
    /// Some further frames could not be read.
    pub has_gap: bool,
}

/// Where a goroutine is, and what it waits for.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct GoroutineState {
    /// Return addresses, innermost first.
    pub callers: Vec<u64>,
    /// The callers go on to the start of the goroutine.
    pub is_whole: bool,
    /// The runtime's own words, such as `chan receive` or `running`.
    pub reason: Text,
    /// The address of the mutex that it waits for, which is 0 if it could not be found.
    pub mutex: Option<u64>,
}

pub struct Goroutines {
    pub state: Arc<GoroutineState>,
    pub count: u64,
}

#[derive(Debug, PartialEq)]
pub enum WaitCause {
    /// One lock, although each of its waiters may sleep on a futex of its own.
    /// The word at `owner_word` says who holds it.
    Lock { address: u64, name: Text, kind: LockKind, owner_word: Option<u64> },
    /// The runtime has stopped the thread to collect garbage.
    Collection,
    /// The program has asked for a pause, which the runtime makes with a futex.
    Sleep,
}
