//! Keeps the state of each goroutine up to date, without a pause and with a bounded number of reads.
//!
//! A leak leaves hundreds of thousands of goroutines that never move again. So one that has stayed put is read only
//! in turns, and the others at every look.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::layout::{Layout, MAX_GOROUTINES, SAVED_PC, SAVED_SP, STACK_END};
use super::traceback::{StackWalker, Traceback};
use crate::model::Text;
use crate::runtime::memory::{Fields, Memory};
use crate::runtime::{GoroutineState, Goroutines, Image, Process};

const RUNNABLE: u32 = 1;
const RUNNING: u32 = 2;
const IN_SYSCALL: u32 = 3;
const WAITING: u32 = 4;
const PREEMPTED: u32 = 9;

/// The most goroutines that one look reads: of the new ones, of those that have moved, and of the rest.
const NEW_PER_LOOK: u64 = 32_768;
const MOVING_PER_LOOK: usize = 1024;
const RESTING_PER_LOOK: usize = 256;
/// If over a tenth of the resting ones had moved, the next look reads this many.
const RESTING_PER_LOOK_AFTER_CHANGE: usize = 8192;
/// One system call reads this many parts of memory.
const BATCH: usize = 256;
const MAX_STACK_BYTES: u64 = 16 << 10;
/// The runtime has long started by the last of this many searches for the list.
const SEARCHES: u32 = 6;

/// The fields that change when a goroutine runs.
#[derive(Clone, Copy, Default, PartialEq)]
struct Header {
    id: u64,
    status: u32,
    wait_reason: u8,
    sp: u64,
    pc: u64,
    stack_end: u64,
    start_function: u64,
}

impl Header {
    fn parse(layout: &Layout, bytes: &[u8]) -> Option<Self> {
        Some(Self {
            id: bytes.u64(layout.id)?,
            status: layout.status(bytes)?,
            wait_reason: layout.wait_reason(bytes)?,
            sp: bytes.u64(SAVED_SP)?,
            pc: bytes.u64(SAVED_PC)?,
            stack_end: bytes.u64(STACK_END)?,
            start_function: bytes.u64(layout.start_function)?,
        })
    }

    /// The saved registers of a goroutine that runs are out of date.
    fn stack_bytes(&self) -> usize {
        match self.status {
            RUNNABLE | IN_SYSCALL | WAITING | PREEMPTED => {
                self.stack_end.saturating_sub(self.sp).min(MAX_STACK_BYTES) as usize
            }
            _ => 0,
        }
    }

    /// Returns `None` for a goroutine that has ended.
    fn reason(&self, layout: &Layout) -> Option<Text> {
        let known = layout.reasons.get(usize::from(self.wait_reason)).filter(|reason| !reason.is_empty());
        match self.status {
            RUNNABLE | PREEMPTED => Some("runnable".into()),
            RUNNING => Some("running".into()),
            IN_SYSCALL => Some("syscall".into()),
            WAITING => Some(known.cloned().unwrap_or_else(|| "waiting".into())),
            _ => None,
        }
    }
}

/// One `g`. The runtime never frees it, but uses it again for a later goroutine.
struct Slot {
    address: u64,
    header: Header,
    has_moved: bool,
    state: Option<Arc<GoroutineState>>,
}

pub struct GoroutineList {
    memory: Arc<dyn Memory>,
    image: Image,
    walker: StackWalker,
    layout: Option<Layout>,
    searches: u32,
    slots: Vec<Slot>,
    /// Equal states share one of these, which so counts them.
    states: FxHashSet<Arc<GoroutineState>>,
    /// Where the turns of the moving and of the resting goroutines go on.
    next_moving: usize,
    next_resting: usize,
    resting_per_look: usize,
}

/// Reads `length` bytes at each address. A part that cannot be read is empty.
fn read_all(memory: &dyn Memory, wanted: &[(u64, usize)]) -> Vec<Vec<u8>> {
    let mut buffers = Vec::from_iter(wanted.iter().map(|&(_, length)| vec![0; length]));
    let parts = wanted.iter().zip(&mut buffers).filter(|(part, _)| part.1 > 0);
    let mut parts = Vec::from_iter(parts.map(|(part, buffer)| (part.0, &mut buffer[..])));
    if memory.read_parts(&mut parts).is_none() {
        for (part, buffer) in wanted.iter().zip(&mut buffers) {
            if memory.read(part.0, buffer).is_none() {
                buffer.clear();
            }
        }
    }
    buffers
}

impl GoroutineList {
    pub fn new(process: &Process) -> Self {
        Self {
            memory: process.memory.clone(),
            image: process.image.clone(),
            walker: StackWalker::new(process.image.clone()),
            layout: None,
            searches: 0,
            slots: Vec::new(),
            states: FxHashSet::default(),
            next_moving: 0,
            next_resting: 0,
            resting_per_look: RESTING_PER_LOOK,
        }
    }

    /// Up to `most` slots that have moved, or that have not, from `start` on and round the list.
    fn in_turn(&self, has_moved: bool, start: usize, most: usize) -> Vec<usize> {
        let all = (start..self.slots.len()).chain(0..start);
        all.filter(|&index| self.slots[index].has_moved == has_moved).take(most).collect()
    }

    /// Adds slots for the `g`s that are new in the list. Returns whether that has any more.
    fn add_new_slots(&mut self, list: u64) -> Option<bool> {
        let &[items, length] = &self.memory.at(list).copy_words(2)?[..] else { return None };
        let known = self.slots.len() as u64;
        let missing = length.min(MAX_GOROUTINES).saturating_sub(known);
        // The runtime stores the length of a longer array a moment before its address.
        let addresses = self.memory.at(items).inner(known * 8).copy_words(missing.min(NEW_PER_LOOK))?;
        if self.memory.at(list).u64(0)? == items {
            let addresses = addresses.into_iter().take_while(|&address| address != 0);
            let slot = |address| Slot { address, header: Header::default(), has_moved: true, state: None };
            self.slots.extend(addresses.map(slot));
        }
        Some(missing > NEW_PER_LOOK)
    }

    fn read_headers(&self, layout: &Layout, indices: &[usize]) -> Vec<Header> {
        let wanted =
            Vec::from_iter(indices.iter().map(|&index| (self.slots[index].address, layout.header_bytes())));
        let headers = read_all(&*self.memory, &wanted).into_iter();
        headers.map(|bytes| Header::parse(layout, &bytes).unwrap_or_default()).collect()
    }

    fn update(&mut self, indices: &[usize]) {
        let Some(layout) = &self.layout else { return };
        let mut headers = self.read_headers(layout, indices);
        let wanted = Vec::from_iter(headers.iter().map(|header| (header.sp, header.stack_bytes())));
        let stacks = read_all(&*self.memory, &wanted);
        // A goroutine whose header has changed meanwhile has run, so the copy of its stack may mix two moments.
        for (header, later) in headers.iter_mut().zip(self.read_headers(layout, indices)) {
            if *header != later && header.stack_bytes() > 0 {
                header.status = RUNNING;
            }
        }
        for ((&index, header), stack) in indices.iter().zip(headers).zip(stacks) {
            let state = header.reason(layout).map(|reason| {
                let Traceback { callers, is_whole, mutex } = match header.status {
                    RUNNING => Traceback {
                        callers: vec![header.start_function.wrapping_add(1)],
                        ..Traceback::default()
                    },
                    _ => self.walker.walk(header.pc, &stack),
                };
                let state = GoroutineState { callers, is_whole, reason, mutex };
                let shared = self.states.get(&state).cloned().unwrap_or_else(|| state.into());
                self.states.insert(shared.clone());
                shared
            });
            let slot = &mut self.slots[index];
            slot.has_moved = slot.header != header || slot.state != state;
            slot.header = header;
            slot.state = state;
        }
    }

    /// Takes one look. There is no result until each goroutine has been read once.
    pub fn read(&mut self) -> Result<Option<Vec<Goroutines>>, &'static str> {
        if self.layout.is_none() && self.searches < SEARCHES {
            self.searches += 1;
            self.layout = Layout::find(&*self.memory, &self.image);
            if self.layout.is_none() && self.searches == SEARCHES {
                return Err(
                    "their list was not found, which takes Go 1.18 or later and a binary with section headers",
                );
            }
        }
        let Some(list) = self.layout.as_ref().map(|layout| layout.list) else { return Ok(None) };
        let moving = self.in_turn(true, self.next_moving, MOVING_PER_LOOK);
        let resting = self.in_turn(false, self.next_resting, self.resting_per_look);
        self.next_moving = moving.last().map_or(0, |last| last + 1);
        self.next_resting = resting.last().map_or(0, |last| last + 1);
        let known = self.slots.len();
        let Some(has_more) = self.add_new_slots(list) else { return Ok(None) };
        let due = [moving, resting.clone(), (known..self.slots.len()).collect()].concat();
        for batch in due.chunks(BATCH) {
            self.update(batch);
        }
        let woken = resting.iter().filter(|&&index| self.slots[index].has_moved).count();
        self.resting_per_look =
            if woken * 10 > resting.len() { RESTING_PER_LOOK_AFTER_CHANGE } else { RESTING_PER_LOOK };

        self.states.retain(|state| Arc::strong_count(state) > 1);
        let group = |state: &Arc<GoroutineState>| {
            let count = Arc::strong_count(state) as u64 - 1;
            Goroutines { state: state.clone(), count }
        };
        Ok((!has_more).then(|| self.states.iter().map(group).collect()))
    }
}
