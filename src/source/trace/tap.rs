//! Reads one tracer's rings, and turns its records into events.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use rustc_hash::{FxHashMap, FxHashSet};

use super::plug::Plug;
use super::tracefs::{ALLOCATION, ENTRY, ENTRY_OR_JUMP, RETURN, RETURNED, WRAPPER};
use crate::model::{Counted, Edge, Event, EventKind, Nanos, Pid, Tid, Trace, Tracer, Weight};
use crate::source::machine;
use crate::source::perf::record::{self, Origin, Traced};
use crate::source::perf::{map_ring, read_ring};
use crate::sys;

const MAX_CALLERS: usize = 256;
/// An allocator's functions are no further apart than this.
const ALLOCATOR_BYTES: u64 = 64 << 10;

/// How to read the records of one tracepoint. Each number is where its fields begin.
#[derive(Clone, Copy)]
pub enum Shape {
    SyscallEnter(usize),
    SyscallExit(usize),
    Probe(usize),
}

/// The fields of a probe's record.
#[derive(Clone, Copy)]
struct Hit {
    tid: Tid,
    address: u64,
    frame: u64,
    returns: u64,
    bytes: u64,
}

impl Hit {
    /// Whether `inner` is this very allocation, handed on by a call or a jump.
    fn wraps(self, inner: Self) -> bool {
        let is_jump =
            (self.frame, self.returns) == (inner.frame, inner.returns) && self.address != inner.address;
        let is_call = inner.frame < self.frame && inner.returns.abs_diff(self.address) < ALLOCATOR_BYTES;
        (self.tid, self.bytes) == (inner.tid, inner.bytes) && (is_jump || is_call)
    }
}

struct Parser {
    tracer: Tracer,
    /// By tracepoint.
    shapes: FxHashMap<u64, Shape>,
    /// The last allocation, if its function may hand it on.
    wrapper: Option<Hit>,
    /// Where calls of the timed function return to, and those that nobody has been told of.
    callers: FxHashSet<(Pid, u64)>,
    new_callers: Vec<(Pid, u64)>,
}

impl Parser {
    fn parse(&mut self, record: Traced, shape: Shape) -> Option<EventKind> {
        let (Shape::SyscallEnter(start) | Shape::SyscallExit(start) | Shape::Probe(start)) = shape;
        let word = |at: usize| record.raw.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes);
        let (tid, first, second) = (record.tid, word(start)?, word(start + 8)?);
        let trace = match (shape, &self.tracer) {
            (Shape::SyscallEnter(_), _) => {
                Trace::SyscallEnter { number: first as u32, descriptor: second as i32 }
            }
            (Shape::SyscallExit(_), _) => {
                Trace::SyscallExit { number: first as u32, result: second.cast_signed() }
            }
            (Shape::Probe(_), Tracer::Calls(function)) => {
                let caller = (record.pid, word(start + 16)?);
                if first <= ENTRY_OR_JUMP && self.callers.len() < MAX_CALLERS && self.callers.insert(caller) {
                    self.new_callers.push(caller);
                }
                let (edge, frame) = match first {
                    ENTRY => (Edge::Enter, second),
                    ENTRY_OR_JUMP => (Edge::EnterOrContinue, second),
                    RETURNED if cfg!(target_arch = "x86_64") => (Edge::Leave, second.wrapping_sub(8)),
                    RETURN | RETURNED => (Edge::Leave, second),
                    _ => return None,
                };
                Trace::Call { function: function.clone(), edge, frame }
            }
            (Shape::Probe(_), _) => {
                // No allocator grants more, and one absurd request must not dwarf all the real ones.
                let bytes = word(start + 24)?
                    .checked_mul(word(start + 32)?)
                    .filter(|&bytes| bytes < 1 << 47)
                    .unwrap_or(0);
                let hit = Hit {
                    tid,
                    address: word(start.checked_sub(8)?)?,
                    frame: second,
                    returns: word(start + 16)?,
                    bytes,
                };
                let outer = std::mem::replace(&mut self.wrapper, (first == WRAPPER).then_some(hit));
                let is_new =
                    [ALLOCATION, WRAPPER].contains(&first) && !outer.is_some_and(|outer| outer.wraps(hit));
                let sample =
                    is_new.then(|| record.sample(Weight::Count(Counted::Allocated, bytes))).flatten()?;
                return Some(EventKind::Sample(sample.into()));
            }
        };
        Some(EventKind::Traced { tid, trace })
    }
}

pub struct Tap {
    rings: Vec<perf_event::Sampler>,
    parser: Parser,
    /// A thread that starts while events are opened may both inherit them and get its own. For each
    /// thread, ring and tracepoint, only the event that was heard first is listened to.
    voices: FxHashMap<(Tid, usize, u64), u64>,
    scratch: Vec<u8>,
}

impl Tap {
    pub fn new(tracer: Tracer) -> io::Result<(Self, Plug)> {
        let (cpus, copies_stacks) = (machine::online_cpus(), tracer == Tracer::Allocations);
        let bytes =
            ((if copies_stacks { 64 << 20 } else { 8 << 20 }) / cpus.len().next_power_of_two()).max(1 << 20);
        // Waking early lets the governor end a period before it has cost much.
        let watermark = if copies_stacks { bytes / 8 } else { 64 << 10 };
        let rings: Vec<_> =
            cpus.iter().map(|&cpu| map_ring(cpu, bytes, watermark)).collect::<io::Result<_>>()?;
        let copies = cpus.iter().zip(&rings).map(|(&cpu, ring)| Ok((cpu, sys::perf::duplicate(ring)?)));
        let plug = Plug::new(copies.collect::<io::Result<_>>()?, copies_stacks);
        let (shapes, wrapper, callers, new_callers, voices, scratch) = Default::default();
        Ok((
            Self { rings, parser: Parser { tracer, shapes, wrapper, callers, new_callers }, voices, scratch },
            plug,
        ))
    }

    pub fn expect(&mut self, tracepoint: u64, shape: Shape) {
        self.parser.shapes.insert(tracepoint, shape);
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.rings.iter().map(AsRawFd::as_raw_fd)
    }

    /// Places that the timed function has been called from for the first time.
    pub fn new_callers(&mut self) -> Vec<(Pid, u64)> {
        std::mem::take(&mut self.parser.new_callers)
    }

    /// For a thread that has ended, or all of them.
    pub fn forget(&mut self, thread: Option<Tid>) {
        self.voices.retain(|voice, _| thread.is_some_and(|tid| tid != voice.0));
    }

    /// Returns how many records the kernel wrote or lost. Those from before `since` give no events.
    pub fn drain(&mut self, since: Option<Nanos>, cut_off: Nanos, out: &mut Vec<Event>) -> u64 {
        let mut records = 0;
        for (index, ring) in self.rings.iter_mut().enumerate() {
            read_ring(ring, &mut self.scratch, cut_off, |Origin { tid, time, event }, kind, _, bytes| {
                let lost = record::lost(kind, bytes);
                records += lost.unwrap_or(1);
                let mut parse = || {
                    since.filter(|&since| time >= since)?;
                    if let Some(count) = lost {
                        return Some(EventKind::LostTraces { tracer: self.parser.tracer.clone(), count });
                    }
                    let record = Traced::parse(kind, bytes, self.parser.tracer == Tracer::Allocations)?;
                    let tracepoint = u16::from_ne_bytes(*record.raw.first_chunk()?).into();
                    let shape = *self.parser.shapes.get(&tracepoint)?;
                    let is_heard = *self.voices.entry((tid, index, tracepoint)).or_insert(event) == event;
                    is_heard.then(|| self.parser.parse(record, shape))?
                };
                out.extend(parse().map(|kind| kind.at(time)));
            });
        }
        records
    }
}
