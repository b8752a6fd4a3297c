//! Reads the threads and the frames of a running CPython.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::code::CodeObjects;
use super::layout::Layout;
use super::objects::untagged;
use crate::runtime::interpreter::{
    Anchor, Bytecode, FrameHome, Interpreter, MAX_DEPTH, MainLoop, ReadFrame, Snapshot, StackRead, Windows,
};
use crate::runtime::memory::{Fields, Memory, Remote};
use crate::runtime::{Process, ThreadStack};

/// A build that interprets by tail calls has a function for each instruction, which the loop calls.
pub const LOOP_FUNCTIONS: [&str; 2] = ["_TAIL_CALL_", "_PyEval_EvalFrameDefault"];
const MAX_THREADS: usize = 10_000;
const MAX_INTERPRETERS: usize = 64;
/// The interval at which the GIL changes hands is its first field, in microseconds.
const GIL_INTERVALS: Range<u64> = 1..1 << 40;
/// From 3.13 on, a frame of the interpreter's own lies between a constructor and its caller. It has this file name.
const CONSTRUCTOR_SHIM: &str = "__init__";
/// The stack of frames is made of chunks of whole pages. The first frame of one is at most this far into it.
const CHUNK_HEADER_BYTES: u64 = 32;
const PAGE: u64 = 4096;

pub struct CPython {
    memory: Arc<dyn Memory>,
    layout: Layout,
    main_loop: MainLoop,
    code: CodeObjects,
    threads: FxHashSet<u64>,
    /// How often the list of threads may still be read in this epoch.
    thread_searches_left: u32,
    windows: FxHashMap<u64, Windows>,
}

fn list(first: Option<Remote>, next: u64, limit: usize) -> impl Iterator<Item = Remote> {
    std::iter::successors(first, move |item| item.follow(next)).take(limit)
}

/// Whether a frame at `callee` is the next on the stack after one of `code` at `caller`.
fn are_adjacent(caller: u64, code: &Bytecode, callee: u64) -> bool {
    callee == caller.wrapping_add(code.frame_bytes) || callee % PAGE <= CHUNK_HEADER_BYTES
}

impl CPython {
    pub fn new(process: &Process, layout: Layout) -> Self {
        let [handlers, loop_itself] = LOOP_FUNCTIONS.map(|name| process.image.functions(&[name]));
        Self {
            memory: process.memory.clone(),
            layout,
            main_loop: MainLoop::new(
                process.image.file.clone(),
                if handlers.is_empty() { loop_itself } else { handlers },
            ),
            code: CodeObjects::default(),
            threads: FxHashSet::default(),
            thread_searches_left: 1,
            windows: FxHashMap::default(),
        }
    }

    fn find_threads(&mut self) {
        let offsets = &self.layout.offsets;
        let first = self.memory.at(self.layout.runtime).follow(offsets.first_interpreter);
        let threads_of = |interpreter: Remote<'_>| {
            Vec::from_iter(
                list(interpreter.follow(offsets.first_thread), offsets.next_thread, MAX_THREADS)
                    .map(|thread| thread.address),
            )
        };
        self.threads = list(first, offsets.next_interpreter, MAX_INTERPRETERS).flat_map(threads_of).collect();
        self.windows.retain(|thread, _| self.threads.contains(thread));
    }

    /// The addresses of the GIL that `thread` needs.
    pub fn gil(&self, thread: u64) -> Option<Range<u64>> {
        let offsets = &self.layout.offsets;
        let gil = match self.layout.minor {
            ..=11 => self.memory.at(self.layout.runtime).inner(offsets.gil),
            _ => self.memory.at(thread).follow(offsets.thread_interpreter)?.follow(offsets.gil)?,
        };
        GIL_INTERVALS
            .contains(&gil.u64(0)?)
            .then_some(gil.address..gil.address.checked_add(offsets.gil_bytes)?)
    }

    /// The name of a thread that the `threading` module has started. Its `Thread` is `self` in its outermost frame.
    pub fn thread_name(&mut self, thread: u64) -> Option<String> {
        let read = self.read_stack(thread)?;
        let outermost =
            read.last().filter(|frame| frame.code.function.name.ends_with("_bootstrap (threading.py)"))?;
        let instance = untagged(self.memory.at(outermost.address).pointer(self.layout.offsets.frame_locals)?);
        self.layout.string(self.layout.attribute(self.memory.at(instance), "_name")?)
    }
}

impl Interpreter for CPython {
    const HAS_FRAME_ARRAY: bool = false;

    fn anchors<'a>(&mut self, stack: &ThreadStack<'a>) -> Vec<Anchor<'a>> {
        self.main_loop.anchors(stack)
    }

    fn thread_of(&mut self, anchors: &[Anchor], known: Option<u64>) -> Option<u64> {
        let words = || anchors.iter().take(4).flat_map(Anchor::words).map(|(_, word)| word);
        if let Some(thread) =
            words().find(|word| Some(*word) == known || (known.is_none() && self.threads.contains(word)))
        {
            return Some(thread);
        }
        if self.thread_searches_left > 0 && !anchors.is_empty() {
            self.thread_searches_left -= 1;
            self.find_threads();
        }
        words()
            .find(|word| self.threads.contains(word))
            .or(known.filter(|thread| !anchors.is_empty() && self.threads.contains(thread)))
    }

    fn running_thread(&mut self, sampled: u64) -> Option<u64> {
        if self.threads.len() == 1 {
            return Some(sampled);
        }
        self.memory.at(self.gil(sampled)?.start).pointer(self.layout.offsets.gil_holder)
    }

    fn read_stack(&mut self, thread: u64) -> Option<StackRead> {
        let Self { memory, layout, code: code_objects, .. } = self;
        let offsets = &layout.offsets;
        let field = thread.checked_add(offsets.current_frame)?;
        // 3.11 and 3.12 keep the pointer on the native stack, in the innermost call of the loop.
        let c_frame = matches!(layout.minor, 11 | 12).then(|| memory.at(field).pointer(0)).flatten();
        let pointer = c_frame.map_or(field, |c_frame| c_frame.wrapping_add(offsets.c_frame_current));
        let windows = self.windows.entry(thread).or_default();
        let (mut snapshot, pointers) = Snapshot::take(&**memory, windows, [field, pointer])?;
        if c_frame.is_some_and(|c_frame| [pointers.before[0], pointers.after[0]] != [c_frame; 2]) {
            return None;
        }
        // If the thread has called or returned meanwhile, only the outer of its two frames has been there throughout.
        let mut is_top = pointers.before == pointers.after;
        let mut address = pointers.before[1].min(pointers.after[1]);

        let frame_bytes = offsets.frame_instruction.max(offsets.frame_owner).max(offsets.frame_previous) + 8;
        let mut frames = StackRead::new();
        // The last frame that was on the stack, unless native code has called it.
        let mut callee_on_stack = None;
        for _ in 0..MAX_DEPTH {
            if address == 0 {
                self.windows.insert(thread, snapshot.next_windows());
                // A frame that has just yielded or returned has no caller, although native code has not called it.
                return frames.last().is_none_or(|outermost| outermost.is_entry).then_some(frames);
            }
            let frame = snapshot.bytes(address, frame_bytes)?;
            let this = std::mem::replace(&mut address, frame.u64(offsets.frame_previous)?);
            let owner = u64::from(frame.u8(offsets.frame_owner)?);
            if layout.minor >= 12 && owner >= offsets.first_shim_owner {
                if let Some(callee) = frames.last_mut() {
                    callee.is_entry = true;
                    is_top = true;
                }
                callee_on_stack = None;
                continue;
            }
            let code = code_objects.get(&**memory, layout, untagged(frame.u64(offsets.frame_code)?))?;
            if &*code.file == CONSTRUCTOR_SHIM {
                callee_on_stack = None;
                continue;
            }
            // Another function may have taken this frame's place during the snapshot. The frames so far are then stale.
            if code.frames == FrameHome::Stack
                && callee_on_stack.replace(this).is_some_and(|callee| !are_adjacent(this, &code, callee))
            {
                frames.clear();
                is_top = false;
            }
            let offset = match layout.minor {
                9 => frame.i32(offsets.frame_instruction)?.into(),
                10 => i64::from(frame.i32(offsets.frame_instruction)?) * 2,
                _ => frame.u64(offsets.frame_instruction)?.wrapping_sub(code.range.start).cast_signed(),
            };
            // A frame that has not begun points just before its code.
            let instruction = code
                .range
                .start
                .checked_add_signed(offset.max(0))
                .filter(|at| offset >= -2 && code.range.contains(at))?;
            let is_entry = layout.minor <= 10 || (layout.minor == 11 && owner != 0);
            frames.push(ReadFrame { address: this, code, instruction, is_entry, is_top });
            is_top = is_entry;
            callee_on_stack = callee_on_stack.filter(|_| !is_entry);
        }
        None
    }

    fn bytecode(&mut self, address: u64) -> Option<Arc<Bytecode>> {
        self.code.get(&*self.memory, &self.layout, address)
    }

    fn discover(&mut self, frame: u64, instruction: u64) -> Option<Arc<Bytecode>> {
        let code = match self.layout.minor {
            // A function keeps its last frame for its next call.
            ..=10 => self.bytecode(self.memory.at(frame).pointer(self.layout.offsets.frame_code)?),
            _ => self.code.around(&*self.memory, &self.layout, instruction),
        };
        code.filter(|code| code.range.contains(&instruction))
    }

    fn expire(&mut self) {
        self.code.expire();
        self.thread_searches_left = 4;
    }
}
