//! Reads one tracer's ring buffers, and turns the records of its uprobes or tracepoints into events.

use std::io;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::events::{CpuRing, TracepointEvents};
use super::tracepoint::{
    ALLOCATED, ALLOCATION, ENTRY, ENTRY_OR_JUMP, RETURN, RETURNED, RecordLayout, WRAPPER,
};
use crate::model::{
    CallEdge, Event, EventKind, Hit, MissedEvents, Nanos, Observation, Pid, SampledEvent, Tid, Trace, Tracer,
    Weight,
};
use crate::source::perf::record::{self, Origin, Traced};
use crate::source::perf::{map_ring, read_ring};
use crate::source::proc_files::machine;
use crate::sys;

const MAX_CALLERS: usize = 256;
/// An allocator's functions are no further apart than this.
const ALLOCATOR_BYTES: u64 = 64 << 10;

/// The fields of an allocator probe's record.
#[derive(Clone, Copy)]
struct AllocatorCall {
    tid: Tid,
    address: u64,
    frame: u64,
    returns: u64,
    bytes: u64,
}

impl AllocatorCall {
    /// Whether `inner` is the same allocation, passed on by a call or a jump.
    fn wraps(self, inner: Self) -> bool {
        let is_jump =
            (self.frame, self.returns) == (inner.frame, inner.returns) && self.address != inner.address;
        let is_call = inner.frame < self.frame && inner.returns.abs_diff(self.address) < ALLOCATOR_BYTES;
        (self.tid, self.bytes) == (inner.tid, inner.bytes) && (is_jump || is_call)
    }
}

struct Parser {
    tracer: Tracer,
    /// The layout of each tracepoint's records, by its id.
    layouts: FxHashMap<u64, RecordLayout>,
    /// The last allocation, if its function may hand it on.
    wrapper: Option<AllocatorCall>,
    /// The addresses that calls of the timed function return to, and those of them that have not been reported yet.
    callers: FxHashSet<(Pid, u64)>,
    new_callers: Vec<(Pid, u64)>,
}

fn word_of(record: &Traced, offset: usize) -> Option<u64> {
    record.raw.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

/// The block that an allocator's record frees, or the one that it returns. `realloc` frees one as it begins.
fn block_event(record: &Traced, layout: RecordLayout) -> Option<EventKind> {
    let RecordLayout::Probe(start) = layout else { return None };
    let word = |offset: usize| word_of(record, start + offset);
    let hit = *Hit::PROBES.get(word(40)? as usize)?;
    let trace = match word(0)? {
        ALLOCATED => Trace::Allocated { address: word(24)?, frame: word(8)?, hit },
        _ => Trace::Freed { address: word(48).filter(|&address| address != 0)?, hit },
    };
    Some(Observation::Traced { pid: record.pid, tid: record.tid, trace }.into())
}

impl Parser {
    fn parse(&mut self, record: Traced, layout: RecordLayout) -> Option<EventKind> {
        let (RecordLayout::SyscallEnter(start)
        | RecordLayout::SyscallExit(start)
        | RecordLayout::Probe(start)) = layout;
        let word = |at: usize| word_of(&record, at);
        let tid = record.tid;
        let first = word(start)?;
        let second = word(start + 8)?;
        let trace = match (layout, &self.tracer) {
            (RecordLayout::SyscallEnter(_), _) => {
                Trace::SyscallEnter { number: first as u32, descriptor: second as i32 }
            }
            (RecordLayout::SyscallExit(_), _) => {
                Trace::SyscallExit { number: first as u32, result: second.cast_signed() }
            }
            (RecordLayout::Probe(_), Tracer::Calls(function)) => {
                let caller = (record.pid, word(start + 16)?);
                if first <= ENTRY_OR_JUMP && self.callers.len() < MAX_CALLERS && self.callers.insert(caller) {
                    self.new_callers.push(caller);
                }
                let (edge, frame) = match first {
                    ENTRY => (CallEdge::Enter, second),
                    ENTRY_OR_JUMP => (CallEdge::EnterOrContinue, second),
                    RETURNED if cfg!(target_arch = "x86_64") => (CallEdge::Leave, second.wrapping_sub(8)),
                    RETURN | RETURNED => (CallEdge::Leave, second),
                    _ => return None,
                };
                let hit = *Hit::PROBES.get(word(start + 40)? as usize)?;
                Trace::Call { function: function.clone(), edge, frame, hit }
            }
            (RecordLayout::Probe(_), _) if ![ALLOCATION, WRAPPER].contains(&first) => return None,
            (RecordLayout::Probe(_), _) => {
                // No allocator grants more, and one absurd request must not dwarf all the real ones.
                let bytes = word(start + 24)?
                    .checked_mul(word(start + 32)?)
                    .filter(|&bytes| bytes < 1 << 47)
                    .unwrap_or(0);
                let hit = AllocatorCall {
                    tid,
                    address: word(start.checked_sub(8)?)?,
                    frame: second,
                    returns: word(start + 16)?,
                    bytes,
                };
                let outer = std::mem::replace(&mut self.wrapper, (first == WRAPPER).then_some(hit));
                let is_new = !outer.is_some_and(|outer| outer.wraps(hit));
                let sample =
                    is_new.then(|| record.sample(Weight::Count(SampledEvent::Allocated, bytes))).flatten()?;
                return Some(EventKind::Sample(sample.into()));
            }
        };
        Some(EventKind::Observed(Observation::Traced { pid: record.pid, tid, trace }))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct RecordKey {
    tid: Tid,
    ring: usize,
    tracepoint: u64,
    period_start: Nanos,
}

pub struct TracepointReader {
    rings: Vec<perf_event::Sampler>,
    parser: Parser,
    /// The traced periods whose records may still be in the rings. An open one ends at the end of time.
    periods: Vec<Range<Nanos>>,
    /// A thread that starts while events are opened may both inherit them and get its own, and then has each record
    /// twice. So for each key, only the first event that gave a record counts.
    chosen_events: FxHashMap<RecordKey, u64>,
    /// The records that were read in traced periods, and how many of them gave an event.
    records_read: u64,
    records_passed: u64,
    scratch: Vec<u8>,
}

impl TracepointReader {
    pub fn new(tracer: Tracer) -> io::Result<(Self, TracepointEvents)> {
        let cpus = machine::online_cpus();
        let copies_stacks = tracer == Tracer::Allocations;
        let bytes =
            ((if copies_stacks { 64 << 20 } else { 8 << 20 }) / cpus.len().next_power_of_two()).max(1 << 20);
        // The controller wakes after this many bytes of records, which cost the target a millisecond or two.
        let watermark = match tracer {
            Tracer::Allocations => bytes / 8,
            Tracer::Syscalls => 128 << 10,
            _ => 24 << 10,
        };
        let rings: Vec<_> =
            cpus.iter().map(|&cpu| map_ring(cpu, bytes, watermark)).collect::<io::Result<_>>()?;
        log::info!("mapped a ring of {} KiB for {tracer:?} on each of {} CPUs", bytes >> 10, cpus.len());
        let copies = cpus
            .iter()
            .zip(&rings)
            .map(|(&cpu, ring)| Ok(CpuRing { cpu, descriptor: sys::perf::duplicate(ring)? }));
        let events = TracepointEvents::new(copies.collect::<io::Result<_>>()?, copies_stacks);
        let parser = Parser {
            tracer,
            layouts: FxHashMap::default(),
            wrapper: None,
            callers: FxHashSet::default(),
            new_callers: Vec::new(),
        };
        let reader = Self {
            rings,
            parser,
            periods: Vec::new(),
            chosen_events: FxHashMap::default(),
            records_read: 0,
            records_passed: 0,
            scratch: Vec::new(),
        };
        Ok((reader, events))
    }

    pub fn add_tracepoint(&mut self, tracepoint: u64, layout: RecordLayout) {
        self.parser.layouts.insert(tracepoint, layout);
    }

    pub fn begin_period(&mut self, time: Nanos) {
        self.periods.push(time..Nanos(u64::MAX));
    }

    pub fn end_period(&mut self, time: Nanos) {
        if let Some(period) = self.periods.last_mut() {
            period.end = time;
        }
    }

    /// Converts a number of records into one of events. An allocation gives several records.
    pub fn records_to_events(&self, unseen: MissedEvents) -> MissedEvents {
        let share =
            if self.records_read > 0 { self.records_passed as f64 / self.records_read as f64 } else { 1.0 };
        let events =
            |records: u64| if records == u64::MAX { records } else { (records as f64 * share) as u64 };
        MissedEvents { least: events(unseen.least), most: events(unseen.most), ..unseen }
    }

    /// The addresses that the timed function has been called from for the first time.
    pub fn new_callers(&mut self) -> Vec<(Pid, u64)> {
        std::mem::take(&mut self.parser.new_callers)
    }

    pub fn forget(&mut self, ended: Tid) {
        self.chosen_events.retain(|key, _| key.tid != ended);
    }

    /// Records from outside the traced periods give no events, because only some uprobes were armed then.
    pub fn drain(&mut self, cut_off: Nanos, out: &mut Vec<Event>) {
        for (index, ring) in self.rings.iter_mut().enumerate() {
            read_ring(ring, &mut self.scratch, cut_off, |Origin { tid, time, event }, kind, _, bytes| {
                let mut parse = || {
                    if let Some(count) = record::lost(kind, bytes) {
                        return Some(EventKind::Observed(Observation::LostTraces {
                            tracer: self.parser.tracer.clone(),
                            count,
                        }));
                    }
                    let period = self.periods.iter().find(|period| period.contains(&time))?;
                    let record = Traced::parse(kind, bytes, self.parser.tracer == Tracer::Allocations)?;
                    let tracepoint = u16::from_ne_bytes(*record.raw.first_chunk()?).into();
                    let layout = *self.parser.layouts.get(&tracepoint)?;
                    self.records_read += 1;
                    let key = RecordKey { tid, ring: index, tracepoint, period_start: period.start };
                    if *self.chosen_events.entry(key).or_insert(event) != event {
                        return None;
                    }
                    out.extend(block_event(&record, layout).map(|kind| kind.at(time)));
                    let parsed = self.parser.parse(record, layout)?;
                    self.records_passed += 1;
                    Some(parsed)
                };
                if let Some(kind) = parse() {
                    out.push(kind.at(time));
                }
            });
        }
        for period in self.periods.extract_if(.., |period| period.end <= cut_off) {
            self.chosen_events.retain(|key, _| key.period_start != period.start);
        }
    }
}
