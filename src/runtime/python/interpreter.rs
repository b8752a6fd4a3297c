//! Reads the threads of a running CPython.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::code::CodeObjects;
use super::frames;
use super::layout::Layout;
use super::objects::untagged;
use crate::runtime::interpreter::{Anchor, Bytecode, Interpreter, MainLoop, StackRead, Windows};
use crate::runtime::memory::{Fields, Memory, Remote};
use crate::runtime::{Process, ThreadStack};

/// A build that interprets by tail calls has a function for each instruction, which the loop calls.
pub const LOOP_FUNCTIONS: [&str; 2] = ["_TAIL_CALL_", "_PyEval_EvalFrameDefault"];
const MAX_THREADS: usize = 10_000;
const MAX_INTERPRETERS: usize = 64;
/// The interval at which the GIL changes hands is its first field, in microseconds.
const GIL_INTERVALS: Range<u64> = 1..1 << 40;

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

    /// Where the GIL at `gil` points to the state of the thread that took it last.
    pub fn holder_word(&self, gil: u64) -> u64 {
        gil.wrapping_add(self.layout.offsets.gil_holder)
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
        frames::read(
            &*self.memory,
            &self.layout,
            &mut self.code,
            self.windows.entry(thread).or_default(),
            thread,
        )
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
