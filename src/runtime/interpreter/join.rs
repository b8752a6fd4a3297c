//! Joins what a sample shows of the interpreter's state with the reads of its stack.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::frame_cache::FrameCache;
use super::history::{History, Node};
use super::places::{Anchor, LoopPlaces, PlacePair};
use super::poller::{Pace, Poller, Subject};
use super::{Bytecode, FrameHome, Interpreter};
use crate::model::{Nanos, Registers, Tid, Tier};
use crate::runtime::memory::Memory;
use crate::runtime::reader::{InterpretedFrames, ManagedFrame, ThreadStack};
use crate::sys::clock;

/// A process is polled for this long after a sample of its CPU time.
const POLL_FOR: Nanos = Nanos::millis(600);
/// A thread that the poller has not read for this long is read when it is sampled. It is blocked, or in native code.
const MAX_READ_AGE: Nanos = Nanos::millis(10);
/// A deeper stack takes longer to read, and so is read less often.
const USUAL_DEPTH: usize = 50;
/// While more than this share of about this many samples has a gap, a process is read faster, up to this many times.
const MAX_GAPS: f64 = 0.03;
const RECENT_SAMPLES: f64 = 100.0;
const EAGER_READS: u32 = 8000;
/// Only this many reads near a sample are searched.
const MAX_SEARCHED: usize = 48;
const MAX_CACHED: usize = 30_000;
/// The first samples of a process are resolved after only a read or two. This many are checked for unseen functions.
const EARLY_SAMPLES: u32 = 200;

/// What a sample says of the innermost function that one native frame interprets.
#[derive(Default)]
struct Evidence {
    frame: Option<u64>,
    /// The bytecode, and an address in the instruction that was running.
    code: Option<(Arc<Bytecode>, u64)>,
    is_compiled: bool,
    /// The function is one that no read has shown, so it has no name.
    is_unseen: bool,
}

impl Evidence {
    fn allows(&self, node: &Node) -> bool {
        self.allows_frame(node.address, &node.code)
    }

    fn allows_frame(&self, address: u64, code: &Bytecode) -> bool {
        let is_same_frame =
            code.frames != FrameHome::Stack || self.frame.is_none_or(|frame| frame == address);
        !self.is_unseen && is_same_frame && self.code.as_ref().is_none_or(|(known, _)| known.id == code.id)
    }
}

struct State<I> {
    interpreter: I,
    memory: Arc<dyn Memory>,
    history: History,
    places: LoopPlaces,
    threads: FxHashMap<Tid, u64>,
    frames: FrameCache,
    /// While the process is polled: the thread that was sampled last, and when.
    polled: Option<(u64, Nanos)>,
    /// The share of recent samples that have had a gap.
    gaps: f64,
    eager_reads_left: u32,
    early_samples_left: u32,
}

struct Shared<I>(Mutex<State<I>>);

impl<I> Shared<I> {
    fn lock(&self) -> MutexGuard<'_, State<I>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn now() -> Nanos {
    clock::monotonic().into()
}

impl<I: Interpreter> Subject for Shared<I> {
    fn poll(&self) -> Pace {
        let mut state = self.lock();
        state.polled = state.polled.filter(|&(_, sampled)| now() - sampled < POLL_FOR);
        let Some((sampled, _)) = state.polled else { return Pace::Idle };
        let thread = state.interpreter.running_thread(sampled).unwrap_or(sampled);
        state.read(thread);
        if state.gaps < MAX_GAPS || state.eager_reads_left == 0 {
            return Pace::Usual;
        }
        state.eager_reads_left -= 1;
        Pace::Eager
    }
}

pub struct Joiner<I> {
    shared: Arc<Shared<I>>,
    poller: Poller,
}

impl<I: Interpreter> Joiner<I> {
    pub fn new(interpreter: I, memory: Arc<dyn Memory>, poller: Poller) -> Self {
        let state = State {
            interpreter,
            memory,
            history: History::default(),
            places: LoopPlaces::default(),
            threads: FxHashMap::default(),
            frames: FrameCache::default(),
            polled: None,
            gaps: 1.0,
            eager_reads_left: EAGER_READS,
            early_samples_left: EARLY_SAMPLES,
        };
        Self { shared: Arc::new(Shared(Mutex::new(state))), poller }
    }

    /// Calls `use_it` with the interpreter, and the state of each thread that has been sampled.
    pub fn with<T>(&self, use_it: impl FnOnce(&mut I, &FxHashMap<Tid, u64>) -> T) -> T {
        let state = &mut *self.shared.lock();
        use_it(&mut state.interpreter, &state.threads)
    }

    pub fn interpreted_frames(&self, stack: &ThreadStack) -> Vec<InterpretedFrames> {
        let mut state = self.shared.lock();
        let anchors = state.interpreter.anchors(stack);
        let thread = state.find_thread(stack.tid, &anchors);
        if let Some(thread) = thread.filter(|_| stack.cpu_time > Nanos::ZERO)
            && state.polled.replace((thread, now())).is_none()
        {
            self.poller.add(Arc::downgrade(&self.shared) as _);
        }
        let groups = state.join(thread, stack, &anchors);
        if stack.cpu_time > Nanos::ZERO {
            let has_gap = groups.iter().any(|group| group.has_gap);
            state.gaps += (f64::from(u8::from(has_gap)) - state.gaps) / RECENT_SAMPLES;
        }
        groups
    }

    pub fn renamed_frames(&self) -> Vec<ManagedFrame> {
        self.shared.lock().frames.take_renamed()
    }

    #[cfg(test)]
    pub(super) fn read_now(&self, thread: u64) {
        self.shared.lock().read(thread);
    }

    pub fn expire(&self) {
        let mut state = self.shared.lock();
        state.interpreter.expire();
        if state.frames.len() + state.threads.len() > MAX_CACHED {
            state.frames = FrameCache::default();
            state.threads.clear();
        }
    }
}

impl<I: Interpreter> State<I> {
    fn read(&mut self, thread: u64) {
        if let Some(read) = self.interpreter.read_stack(thread) {
            self.history.add(thread, now(), read);
        }
    }

    /// The thread that `tid` ran. One native thread may run several in turn, such as fibers.
    fn find_thread(&mut self, tid: Tid, anchors: &[Anchor]) -> Option<u64> {
        let known = self.threads.get(&tid).copied();
        let thread = self.interpreter.thread_of(anchors, known)?;
        if known != Some(thread) {
            self.threads.insert(tid, thread);
        }
        let max_age = |frames: usize| Nanos(MAX_READ_AGE.0 * (1 + frames / USUAL_DEPTH) as u64);
        if self.history.last_read(thread).is_none_or(|(time, frames)| now() - *time > max_age(frames.len())) {
            self.read(thread);
        }
        Some(thread)
    }

    /// The innermost frame of a thread that is still inside the call which `anchor` had made at the sample.
    fn read_if_still(&mut self, thread: u64, stack: &ThreadStack, anchor: &Anchor) -> Option<Arc<Node>> {
        anchor.is_unchanged(stack, &*self.memory).then_some(())?;
        let read = self.interpreter.read_stack(thread)?;
        self.history.add(thread, now(), read);
        let innermost = self.history.last_read(thread)?.1.last()?.clone();
        anchor.is_unchanged(stack, &*self.memory).then_some(innermost)
    }

    fn join(
        &mut self,
        thread: Option<u64>,
        stack: &ThreadStack,
        anchors: &[Anchor],
    ) -> Vec<InterpretedFrames> {
        let evidence_of = |&anchor: &Anchor| match I::compiled_frame(anchor.frame) {
            Some(frame) => Evidence { frame: Some(frame), is_compiled: true, ..Evidence::default() },
            None => thread.map(|thread| self.evidence(thread, anchor)).unwrap_or_default(),
        };
        let mut all_evidence = Vec::from_iter(anchors.iter().map(evidence_of));
        if let Some((anchor, evidence)) = anchors.first().zip(all_evidence.first_mut())
            && let Some(code) = self.unseen_code(anchor, evidence)
        {
            *evidence = Evidence { code: Some(code), ..Evidence::default() };
        }
        let mut groups = Vec::new();
        // The caller of the last group, in the read that this came from.
        let mut carried: Option<Arc<Node>> = None;
        // A blocked thread shows only the registers that its callees have saved, but it can be read as it is.
        if stack.cpu_time == Nanos::ZERO && all_evidence.first().is_some_and(|first| first.code.is_none()) {
            carried = thread.and_then(|thread| self.read_if_still(thread, stack, &anchors[0]));
        }
        let is_exact = carried.is_some();
        for (position, (anchor, evidence)) in anchors.iter().zip(&all_evidence).enumerate() {
            let outer = all_evidence.get(position + 1);
            let has_evidence = evidence.frame.is_some() || evidence.code.is_some();
            let top = carried
                .take()
                .filter(|node| {
                    if is_exact {
                        true
                    } else if has_evidence {
                        evidence.allows(node)
                    } else {
                        anchor.has_word(node.address)
                    }
                })
                .or_else(|| self.find_top(thread?, stack.time, anchor, &all_evidence[position..]));
            let tier = I::HAS_FRAME_ARRAY.then_some(if evidence.is_compiled {
                Tier::Baseline
            } else {
                Tier::Interpreted
            });
            let mut group = InterpretedFrames { native: anchor.index, frames: Vec::new(), has_gap: true };
            if let Some((code, instruction)) = &evidence.code {
                group.frames.push(self.frames.frame(code, *instruction, tier));
                group.has_gap = code.frames != FrameHome::HeapWithOwnLoop;
            }
            if let Some(top) = top {
                let outer_frame = outer.and_then(|outer| outer.frame).filter(|_| I::HAS_FRAME_ARRAY);
                for (depth, node) in top.outwards().enumerate() {
                    if outer_frame.is_some_and(|outer| node.address >= outer) {
                        group.frames.truncate(depth);
                        carried = Some(node.clone());
                        break;
                    }
                    if depth >= group.frames.len() {
                        group.frames.push(self.frames.frame(&node.code, node.instruction, tier));
                    }
                    if outer_frame.is_none() && node.is_entry {
                        carried = node.caller.clone();
                        break;
                    }
                }
                group.has_gap = false;
            }
            groups.push(group);
        }
        groups
    }

    /// The bytecode around `instruction`, if it has been seen and has not been freed since.
    fn known_code(&mut self, instruction: u64) -> Option<Arc<Bytecode>> {
        let code = self.history.code_at(instruction)?.clone();
        if self.interpreter.bytecode(code.object).is_some_and(|current| current.id == code.id) {
            return Some(code);
        }
        self.history.forget_code(&code);
        None
    }

    /// The bytecode that a register of `anchor` points into, if no read has shown it and `evidence` has missed it.
    ///
    /// The loop keeps pointers to the first function that it was called for. If the few reads so far have found only
    /// that one, every sample would seem to be in it.
    fn unseen_code(&mut self, anchor: &Anchor, evidence: &Evidence) -> Option<(Arc<Bytecode>, u64)> {
        self.early_samples_left = self.early_samples_left.checked_sub(1)?;
        let words =
            Registers::CALLEE_SAVED.iter().filter_map(|&register| anchor.frame.registers.get(register));
        let instructions = Vec::from_iter(words.map(|next| next.wrapping_sub(1)));
        if let Some((code, _)) = &evidence.code
            && instructions.iter().any(|instruction| code.range.contains(instruction))
        {
            return None;
        }
        let mut unseen =
            instructions.into_iter().filter(|&instruction| self.history.code_at(instruction).is_none());
        unseen.find_map(|instruction| Some((self.interpreter.discover(0, instruction)?, instruction)))
    }

    /// Reads the frame and the instruction of `anchor` from the places that have been learnt.
    fn evidence(&mut self, thread: u64, anchor: Anchor) -> Evidence {
        let candidates =
            self.places.candidates(anchor.frame, || plausible_pairs(&self.history, thread, anchor));
        let mut best_frame = None;
        for (rank, pair) in candidates.into_iter().flatten().enumerate() {
            let Some((frame, next)) = anchor.word(pair.frame).zip(anchor.word(pair.instruction)) else {
                continue;
            };
            // The pointer has moved past the instruction that is running.
            let instruction = next.wrapping_sub(1);
            // Only the best places are trusted with a frame that no read has shown.
            let is_best = rank == 0;
            if is_best {
                best_frame =
                    Some(frame).filter(|&frame| self.history.at_address(frame, Nanos::ZERO).next().is_some());
            }
            let code = match self.known_code(instruction) {
                Some(code) if code.is_shared => {
                    let is_running =
                        anchor.has_word(code.object) || self.history.has_seen(thread, frame, &code);
                    if is_running { Some(code) } else { self.interpreter.discover(frame, instruction) }
                }
                Some(code) => (is_best || self.history.has_seen(thread, frame, &code)).then_some(code),
                None if is_best => self.interpreter.discover(frame, instruction),
                None => None,
            };
            if let Some(code) = code {
                self.history.add_code(&code);
                return Evidence {
                    frame: Some(frame),
                    code: Some((code, instruction)),
                    ..Evidence::default()
                };
            }
        }
        // Ruby has its instruction in a register that nothing else uses.
        Evidence {
            frame: best_frame,
            is_unseen: I::HAS_FRAME_ARRAY && best_frame.is_some(),
            ..Evidence::default()
        }
    }

    /// The frame of some read that stands for the innermost one of `anchor`. `outwards` has the evidence of that anchor,
    /// and then that of each one further out.
    fn find_top(
        &self,
        thread: u64,
        time: Nanos,
        anchor: &Anchor,
        outwards: &[Evidence],
    ) -> Option<Arc<Node>> {
        let evidence = outwards.first()?;
        let outer = outwards.get(1);
        let fits_outer = |node: &&Arc<Node>| {
            let Some(outer) = outer.filter(|outer| outer.code.is_some()) else { return true };
            node.outwards().skip(1).any(|caller| outer.allows(caller))
        };
        let best = |candidates: &mut dyn Iterator<Item = &Arc<Node>>| {
            let mut candidates = candidates.take(MAX_SEARCHED).peekable();
            let nearest = (*candidates.peek()?).clone();
            Some(candidates.find(fits_outer).map_or(nearest, Arc::clone))
        };
        match (evidence.frame, &evidence.code) {
            (Some(frame), Some((code, _))) => {
                let is_outer = |address, code: &Bytecode| {
                    outer.is_some_and(|outer| outer.frame.is_some() && outer.allows_frame(address, code))
                };
                best(&mut self.history.with_code(thread, frame, code, time))
                    .or_else(|| self.history.rebuild(thread, frame, code, is_outer))
            }
            (None, Some(_)) => None,
            _ if evidence.is_unseen => None,
            (Some(frame), None) => best(&mut self.history.at_address(frame, time)),
            _ => {
                // The places are not known, so a read counts if the anchor has pointers to its frame and its code.
                let words = Vec::from_iter(anchor.words().map(|(_, word)| word));
                // An anchor also points to the frame that has called it, which has one call of the loop too few below it.
                let is_deep_enough =
                    |node: &Arc<Node>| I::HAS_FRAME_ARRAY || node.tops().nth(outwards.len() - 1).is_some();
                let in_read = |read: &Arc<Node>| {
                    read.tops().find(|node| words.contains(&node.address) && is_deep_enough(node)).cloned()
                };
                let with_frame =
                    || self.history.of_thread(thread, time).take(MAX_SEARCHED).filter_map(in_read);
                let has_code = |node: &Arc<Node>| {
                    words.contains(&node.code.object)
                        || words.iter().any(|word| node.code.range.contains(&word.wrapping_sub(1)))
                };
                // A frame on the heap is used again by any function, in any part of the program.
                let is_on_stack = |node: &Arc<Node>| node.code.frames == FrameHome::Stack;
                with_frame().find(has_code).or_else(|| with_frame().find(is_on_stack))
            }
        }
    }
}

/// The pairs of places whose words are a frame, and an instruction of a function that has been seen in that frame.
fn plausible_pairs(history: &History, thread: u64, anchor: Anchor) -> Vec<(PlacePair, [u64; 2])> {
    let words = Vec::from_iter(anchor.words());
    let mut pairs = Vec::new();
    for &(instruction_place, next) in &words {
        let Some(code) = history.code_at(next.wrapping_sub(1)) else { continue };
        for &(frame_place, frame) in words.iter().filter(|&&(_, frame)| history.has_seen(thread, frame, code))
        {
            pairs.push((PlacePair { frame: frame_place, instruction: instruction_place }, [frame, next]));
        }
    }
    pairs
}
