//! Reads the control frames of a running Ruby. A thread is known by its execution context, which each fiber has.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::iseq::Iseqs;
use super::layout::Layout;
use crate::runtime::image::Functions;
use crate::runtime::interpreter::{
    Anchor, Bytecode, Interpreter, MAX_DEPTH, MainLoop, ReadFrame, Snapshot, StackRead, Windows,
};
use crate::runtime::memory::{Fields, Memory};
use crate::runtime::{Code, Image, NativeFrame, Process, ThreadStack};

/// The fields that an execution context and a control frame begin with, in every version.
const STACK_START: u64 = 0;
const STACK_WORDS: u64 = 8;
const CURRENT_FRAME: u64 = 16;
const PC: u64 = 0;
const ISEQ: u64 = 16;
const ENVIRONMENT: u64 = 32;
/// The flags of an environment: the interpreter returns to native code from its frame, or the frame is a C function's.
const FINISH: u64 = 0x20;
const C_FRAME: u64 = 0x80;
/// Those flags also have the kind of the frame. Anything else means that the frame has returned.
const KIND_MASK: u64 = 0x7fff_0001;
#[rustfmt::skip]
const FRAME_KINDS: [u64; 9] = [
    0x1111_0001, 0x2222_0001, 0x3333_0001, 0x4444_0001, 0x5555_0001, 0x6666_0001, 0x7777_0001, 0x7888_0001, 0x7999_0001,
];
/// YJIT keeps the control frame in r13.
const YJIT_FRAME: u16 = 13;
/// How many words may be tried as an execution context in one epoch.
const PROBES_PER_EPOCH: u32 = 2000;
/// The first native frame of a thread or a fiber is at most this far below the stack of its context.
const MAX_START_BYTES: u64 = 512;
/// Those conditions and mutexes lie within this many bytes of the starts of their structures.
const THREAD_BYTES: u64 = 192;
const RACTOR_BYTES: u64 = 512;
const MAX_CONTEXTS: usize = 10_000;

/// What a thread is doing, as far as its lock is concerned.
pub struct ThreadState {
    /// It would run Ruby code now if it had the lock.
    pub is_runnable: bool,
    pub is_in_blocking_region: bool,
    /// Each Ractor has a lock of its own.
    pub ractor: u64,
    /// The structure that has the condition on which the thread waits for that lock.
    native: u64,
}

impl ThreadState {
    /// Whether `futex` is in the thread's own condition or in its lock's mutex, and not in one of an extension's.
    pub fn owns(&self, futex: u64) -> bool {
        futex.wrapping_sub(self.native) < THREAD_BYTES || futex.wrapping_sub(self.ractor) < RACTOR_BYTES
    }
}

pub struct CRuby {
    memory: Arc<dyn Memory>,
    image: Image,
    layout: Layout,
    /// In a stripped binary, the loop is found from the first bytecode that is read.
    main_loop: Option<MainLoop>,
    iseqs: Iseqs,
    /// Each context, and the start of its stack.
    contexts: FxHashMap<u64, u64>,
    /// The words that have proved not to be contexts in this epoch.
    other_words: FxHashSet<u64>,
    probes_left: u32,
    windows: FxHashMap<u64, Windows>,
}

impl CRuby {
    pub fn new(process: &Process, layout: Layout) -> Self {
        let functions = process.image.functions(&["vm_exec_core"]);
        Self {
            memory: process.memory.clone(),
            image: process.image.clone(),
            layout,
            main_loop: (!functions.is_empty()).then(|| MainLoop::new(process.image.file.clone(), functions)),
            iseqs: Iseqs::default(),
            contexts: FxHashMap::default(),
            other_words: FxHashSet::default(),
            probes_left: PROBES_PER_EPOCH,
            windows: FxHashMap::default(),
        }
    }

    /// The stack of a context, if `context` is one. Its array of frames grows down from the end.
    fn stack_of(&self, context: u64) -> Option<Range<u64>> {
        let fields = self.memory.at(context).copy(self.layout.offsets.context_thread + 8)?;
        let start = fields.pointer(STACK_START)?;
        let end = start
            .checked_add(fields.u64(STACK_WORDS).filter(|words| (1 << 8..1 << 28).contains(words))? * 8)?;
        let current = fields.pointer(CURRENT_FRAME).filter(|frame| (start..end).contains(frame))?;
        fields.pointer(self.layout.offsets.context_thread)?;
        (end - current).is_multiple_of(self.layout.offsets.frame_bytes).then_some(start..end)
    }

    /// No symbol leads to the contexts in a stripped binary, but nearly every function of the loop is passed one.
    fn is_context(&mut self, word: u64) -> bool {
        if self.contexts.contains_key(&word) {
            return true;
        }
        if word < 1 << 16
            || !word.is_multiple_of(8)
            || self.probes_left == 0
            || !self.other_words.insert(word)
        {
            return false;
        }
        self.probes_left -= 1;
        let Some(stack) = self.stack_of(word) else { return false };
        self.contexts.insert(word, stack.start);
        true
    }

    /// Each instruction in memory is the address of its code, which is in the loop.
    fn find_loop(&mut self, stack: &ThreadStack) -> Option<MainLoop> {
        let in_runtime = Anchor::all(stack).filter(|anchor| matches!(anchor.frame.code, Code::Runtime(_)));
        let context = in_runtime
            .flat_map(|anchor| Vec::from_iter(anchor.words()))
            .map(|(_, word)| word)
            .find(|&word| self.is_context(word))?;
        let code = self.read_stack(context)?.pop()?.code;
        let instructions = self.memory.at(code.range.start).u64(0)?.wrapping_sub(self.image.bias);
        let function = self
            .image
            .file
            .function_range(instructions)
            .filter(|range| self.image.file.is_entry(range.start))?;
        Some(MainLoop::new(self.image.file.clone(), Functions::one(function)))
    }

    /// Whether the stack of some context begins just above `sp`.
    pub fn is_below_own_stack(&self, sp: u64) -> bool {
        self.contexts.values().any(|start| start.wrapping_sub(sp) < MAX_START_BYTES)
    }

    pub fn thread_state(&self, context: u64) -> Option<ThreadState> {
        let offsets = &self.layout.offsets;
        let address = self.memory.at(context).pointer(offsets.context_thread)?;
        let thread = self.memory.at(address).copy(offsets.thread_blocking_region + 8)?;
        Some(ThreadState {
            is_runnable: thread.u8(offsets.thread_status)? & 3 == 0,
            is_in_blocking_region: thread.pointer(offsets.thread_blocking_region).is_some(),
            ractor: thread.pointer(offsets.thread_ractor)?,
            native: if self.layout.version == [3, 1] {
                address
            } else {
                thread.pointer(offsets.thread_native)?
            },
        })
    }
}

impl Interpreter for CRuby {
    const HAS_FRAME_ARRAY: bool = true;

    fn anchors<'a>(&mut self, stack: &ThreadStack<'a>) -> Vec<Anchor<'a>> {
        if self.main_loop.is_none() {
            self.main_loop = self.find_loop(stack);
        }
        let mut anchors =
            self.main_loop.as_mut().map(|main_loop| main_loop.anchors(stack)).unwrap_or_default();
        anchors.extend(Anchor::all(stack).filter(|anchor| anchor.frame.code == Code::Generated));
        anchors.sort_by_key(|anchor| anchor.index);
        anchors
    }

    fn compiled_frame(frame: &NativeFrame) -> Option<u64> {
        frame.registers.get(YJIT_FRAME).filter(|_| frame.code == Code::Generated)
    }

    fn thread_of(&mut self, anchors: &[Anchor], known: Option<u64>) -> Option<u64> {
        let words = || anchors.iter().take(2).flat_map(Anchor::words).map(|(_, word)| word);
        let same = words().find(|&word| Some(word) == known);
        same.or_else(|| words().find(|word| self.contexts.contains_key(word)))
            .or_else(|| words().find(|&word| self.is_context(word)))
            .or(known.filter(|_| !anchors.is_empty()))
    }

    fn running_thread(&mut self, sampled: u64) -> Option<u64> {
        if self.contexts.len() == 1 {
            return Some(sampled);
        }
        let offsets = &self.layout.offsets;
        let ractor = self.memory.at(sampled).follow(offsets.context_thread)?.follow(offsets.thread_ractor)?;
        ractor.pointer(offsets.running_context)
    }

    fn read_stack(&mut self, context: u64) -> Option<StackRead> {
        let Some(Range { end, .. }) = self.stack_of(context) else {
            self.contexts.remove(&context);
            return None;
        };
        let Self { memory, layout, iseqs, .. } = self;
        let frame_bytes = layout.offsets.frame_bytes;
        let windows = self.windows.entry(context).or_default();
        let (mut snapshot, pointers) = Snapshot::take(&**memory, windows, [context + CURRENT_FRAME])?;
        // If the thread has called or returned meanwhile, only the outer of its two frames has been there throughout.
        let mut is_top = pointers.before == pointers.after;
        let current = pointers.before[0].max(pointers.after[0]);
        let count =
            Some(end.checked_sub(current)? / frame_bytes).filter(|&count| count <= MAX_DEPTH as u64)?;
        let array = snapshot.bytes(current, count * frame_bytes)?.into_owned();

        let mut frames = StackRead::with_capacity(count as usize);
        for (frame, address) in
            array.chunks(frame_bytes as usize).zip((current..end).step_by(frame_bytes as usize))
        {
            let environment = frame.pointer(ENVIRONMENT)?;
            let flags = snapshot.bytes(environment, 8)?.u64(0)?;
            let has_returned = !FRAME_KINDS.contains(&(flags & KIND_MASK));
            // The first frame of all has an instruction sequence without any code.
            let iseq = frame.pointer(ISEQ).filter(|_| flags & C_FRAME == 0 && address + frame_bytes < end);
            if iseq.is_none() && !has_returned {
                is_top |= !frames.is_empty();
                continue;
            }
            // Its class is in its environment, which a short method has lost by now.
            let code = iseq
                .filter(|_| !has_returned)
                .and_then(|iseq| iseqs.get(&snapshot, layout, iseq, Some(environment)));
            // The callers of a frame that cannot be read are still good.
            let Some(code) = code else {
                frames.clear();
                is_top = false;
                continue;
            };
            iseqs.add_class(&**memory, layout, &code, environment);
            // Compiled code does not always write its program counter.
            let instruction = frame.u64(PC)?.wrapping_sub(1);
            let is_entry = flags & FINISH != 0;
            frames.push(ReadFrame { address, code, instruction, is_entry, is_top });
            is_top = is_entry;
        }
        self.windows.insert(context, snapshot.next_windows());
        Some(frames)
    }

    fn bytecode(&mut self, address: u64) -> Option<Arc<Bytecode>> {
        self.iseqs.get(&*self.memory, &self.layout, address, None)
    }

    /// Bytecode does not point back to its owner, but a frame that has returned stays until another takes its place.
    fn discover(&mut self, frame: u64, instruction: u64) -> Option<Arc<Bytecode>> {
        let frame = self.memory.at(frame).copy(self.layout.offsets.frame_bytes)?;
        let code =
            self.iseqs.get(&*self.memory, &self.layout, frame.pointer(ISEQ)?, frame.pointer(ENVIRONMENT))?;
        code.range.contains(&instruction).then_some(code)
    }

    fn expire(&mut self) {
        self.iseqs.expire();
        self.other_words.clear();
        self.probes_left = PROBES_PER_EPOCH;
        if self.contexts.len() + self.windows.len() > MAX_CONTEXTS {
            self.contexts.clear();
            self.windows.clear();
        }
    }
}
