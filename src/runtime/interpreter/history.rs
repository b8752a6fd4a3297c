//! What the reads of an interpreter's stacks have found, indexed by what a sample can tell.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Bytecode, FrameHome, StackRead};
use crate::model::Nanos;

/// Samples are resolved sooner than this, so older sightings are kept only where there are few newer ones.
const RECENT: Nanos = Nanos::millis(600);
const MIN_KEPT: usize = 4;
const MAX_KEPT: usize = 256;
/// All is forgotten once so many frames are known.
const MAX_KEYS: usize = 30_000;
const MAX_CALLERS: usize = 8;
/// The search for the callers of a frame that no read has shown tries this many frames.
const MAX_TRIED: usize = 200;

/// A frame of one read, with its callers.
pub struct Node {
    pub address: u64,
    pub code: Arc<Bytecode>,
    pub instruction: u64,
    pub is_entry: bool,
    pub caller: Option<Arc<Node>>,
}

impl Node {
    /// This frame and its callers.
    pub fn outwards(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |node| node.caller.as_ref())
    }

    /// This frame, and those of its callers that have called native code.
    pub fn tops(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::once(self)
            .chain(self.outwards().filter(|node| node.is_entry).filter_map(|node| node.caller.as_ref()))
    }
}

/// A long chain would otherwise be dropped by a recursion as deep.
impl Drop for Node {
    fn drop(&mut self) {
        let mut next = self.caller.take();
        while let Some(mut node) = next.and_then(Arc::into_inner) {
            next = node.caller.take();
        }
    }
}

#[derive(Default)]
struct Sightings(VecDeque<(Nanos, Arc<Node>)>);

impl Sightings {
    fn add(&mut self, time: Nanos, node: &Arc<Node>) {
        while self.0.len() >= MAX_KEPT || (self.0.len() >= MIN_KEPT && time - self.0[0].0 > RECENT) {
            self.0.pop_front();
        }
        self.0.push_back((time, node.clone()));
    }

    /// The sightings in the order of their distance from `time`.
    fn around(&self, time: Nanos) -> impl Iterator<Item = &Arc<Node>> {
        let split = self.0.partition_point(|(seen, _)| *seen < time);
        let is_nearer = move |a: &&(Nanos, _), b: &&(Nanos, _)| time - a.0 <= b.0 - time;
        itertools::merge_join_by(self.0.range(..split).rev(), self.0.range(split..), is_nearer)
            .map(|either| &either.into_inner().1)
    }
}

/// A frame's address or, for one on the heap, its thread. The second number is the id of its bytecode.
type Key = (u64, u64);

fn key(thread: u64, address: u64, code: &Bytecode) -> Key {
    (if code.frames == FrameHome::Stack { address } else { thread }, code.id)
}

/// A call that has been seen: how far before its callee's frame the caller's was, and where in its code.
#[derive(Clone)]
struct Call {
    caller: Arc<Bytecode>,
    distance: u64,
    instruction: u64,
    /// The call went through native code.
    is_entry: bool,
}

#[derive(Default)]
pub struct History {
    /// The frames that were running or calling native code, and the latest of those that were calling another.
    tops: FxHashMap<Key, Sightings>,
    callers: FxHashMap<Key, Arc<Node>>,
    tops_by_address: FxHashMap<u64, Sightings>,
    /// The innermost frame of each read, by its thread.
    reads: FxHashMap<u64, Sightings>,
    /// The calls of each bytecode, by its id, the latest first.
    calls: FxHashMap<u64, Vec<Call>>,
    /// The key is where the bytecode begins.
    code: BTreeMap<u64, Arc<Bytecode>>,
    /// The last read of each thread, outermost first, and its time.
    last_reads: FxHashMap<u64, (Nanos, Vec<Arc<Node>>)>,
}

impl History {
    pub fn add_code(&mut self, code: &Arc<Bytecode>) {
        if self.code.get(&code.range.start).is_none_or(|known| known.id != code.id) {
            self.code.extract_if(code.range.clone(), |_, _| true).for_each(drop);
            self.code.insert(code.range.start, code.clone());
        }
    }

    pub fn forget_code(&mut self, code: &Bytecode) {
        self.code.remove(&code.range.start);
    }

    /// The bytecode that was around `instruction` when it was last seen.
    pub fn code_at(&self, instruction: u64) -> Option<&Arc<Bytecode>> {
        Some(self.code.range(..=instruction).next_back()?.1).filter(|code| code.range.contains(&instruction))
    }

    pub fn add(&mut self, thread: u64, time: Nanos, read: StackRead) {
        if self.tops.len() + self.callers.len() + self.tops_by_address.len() + self.last_reads.len()
            > MAX_KEYS
        {
            *self = Self::default();
        }
        let (_, mut nodes) = self.last_reads.remove(&thread).unwrap_or_default();
        let depth = read.len();
        for (index, frame) in read.into_iter().rev().enumerate() {
            // The outer frames are mostly those of the last read, and are then shared with it.
            let is_same = nodes.get(index).is_some_and(|old| {
                (old.address, old.code.id, old.instruction)
                    == (frame.address, frame.code.id, frame.instruction)
            });
            if !is_same {
                nodes.truncate(index);
                let caller = nodes.last().cloned();
                let node = Node {
                    address: frame.address,
                    code: frame.code,
                    instruction: frame.instruction,
                    is_entry: frame.is_entry,
                    caller,
                };
                nodes.push(Arc::new(node));
                self.add_new(thread, &nodes[index]);
            }
            let node = &nodes[index];
            if frame.is_top {
                self.tops.entry(key(thread, node.address, &node.code)).or_default().add(time, node);
                if node.code.frames == FrameHome::Stack {
                    self.tops_by_address.entry(node.address).or_default().add(time, node);
                }
            }
        }
        nodes.truncate(depth);
        if let Some(innermost) = nodes.last() {
            self.reads.entry(thread).or_default().add(time, innermost);
        }
        self.last_reads.insert(thread, (time, nodes));
    }

    fn add_new(&mut self, thread: u64, node: &Arc<Node>) {
        self.add_code(&node.code);
        self.callers.insert(key(thread, node.address, &node.code), node.clone());
        let Some(caller) = &node.caller else { return };
        let call = Call {
            caller: caller.code.clone(),
            distance: node.address.wrapping_sub(caller.address),
            instruction: caller.instruction,
            is_entry: node.is_entry,
        };
        let calls = self.calls.entry(node.code.id).or_default();
        calls.retain(|known| (known.caller.id, known.is_entry) != (call.caller.id, call.is_entry));
        calls.truncate(MAX_CALLERS - 1);
        calls.insert(0, call);
    }

    /// When `thread` was last read, and its frames then, outermost first.
    pub fn last_read(&self, thread: u64) -> Option<&(Nanos, Vec<Arc<Node>>)> {
        self.last_reads.get(&thread)
    }

    pub fn has_seen(&self, thread: u64, address: u64, code: &Bytecode) -> bool {
        let seen = self.callers.get(&key(thread, address, code));
        seen.is_some_and(|node| node.address == address)
    }

    /// The frames that had this code at this address, those first that are most like a sample at `time`.
    pub fn with_code(
        &self,
        thread: u64,
        address: u64,
        code: &Bytecode,
        time: Nanos,
    ) -> impl Iterator<Item = &Arc<Node>> {
        let key = key(thread, address, code);
        self.tops.get(&key).into_iter().flat_map(move |tops| tops.around(time)).chain(self.callers.get(&key))
    }

    /// The frames that were running at this address, nearest to `time` first.
    pub fn at_address(&self, address: u64, time: Nanos) -> impl Iterator<Item = &Arc<Node>> {
        self.tops_by_address.get(&address).into_iter().flat_map(move |tops| tops.around(time))
    }

    /// The innermost frames of the reads of `thread`, nearest to `time` first.
    pub fn of_thread(&self, thread: u64, time: Nanos) -> impl Iterator<Item = &Arc<Node>> {
        self.reads.get(&thread).into_iter().flat_map(move |tops| tops.around(time))
    }

    /// Finds the callers of a frame that no read has shown at its address, among the calls that have been seen
    /// elsewhere. The sizes of their frames must lead exactly to a frame that has been seen, or to one that
    /// `is_outer` accepts as the caller of the native code below them.
    pub fn rebuild(
        &self,
        thread: u64,
        address: u64,
        code: &Arc<Bytecode>,
        is_outer: impl Fn(u64, &Bytecode) -> bool,
    ) -> Option<Arc<Node>> {
        /// A frame that may have been there, and the index of the one that it would have called.
        struct Tried<'a> {
            address: u64,
            code: &'a Arc<Bytecode>,
            reached_by: Option<(usize, &'a Call)>,
        }
        let mut tried = vec![Tried { address, code, reached_by: None }];
        for next in 0..MAX_TRIED {
            let &Tried { address, code, reached_by } = tried.get(next)?;
            let is_beyond_native_code = reached_by.is_some_and(|(_, call)| call.is_entry);
            let seen = self.callers.get(&key(thread, address, code));
            let is_outer = is_outer(address, code) && reached_by.is_some();
            if is_outer || (seen.is_some() && !is_beyond_native_code) {
                let mut caller = seen.and_then(|seen| seen.caller.clone());
                let mut is_entry = seen.is_some_and(|seen| seen.is_entry);
                for frame in std::iter::successors(tried.get(next), |frame| tried.get(frame.reached_by?.0)) {
                    let instruction = frame.reached_by.map_or(0, |(_, call)| call.instruction);
                    caller = Some(Arc::new(Node {
                        address: frame.address,
                        code: frame.code.clone(),
                        instruction,
                        is_entry,
                        caller,
                    }));
                    is_entry = frame.reached_by.is_some_and(|(_, call)| call.is_entry);
                }
                return caller;
            }
            for call in self.calls.get(&code.id).filter(|_| !is_beyond_native_code).into_iter().flatten() {
                let caller = Tried {
                    address: address.wrapping_sub(call.distance),
                    code: &call.caller,
                    reached_by: Some((next, call)),
                };
                if !tried
                    .iter()
                    .any(|known| known.address == caller.address && known.code.id == caller.code.id)
                {
                    tried.push(caller);
                }
            }
        }
        None
    }
}
