//! Judges by the addresses of a process's recent samples whether the data at one of them is in the core's cache.
//!
//! Data that fits in the cache gets so many samples to the byte that each has close neighbours. An address without
//! any is a part of something larger. Nothing here reads the target.

use std::collections::VecDeque;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::concurrency::{Concurrency, recent_past};
use crate::model::{CACHE_LINE, Nanos, Tid};

/// How many samples are remembered, unless one interval has more, and for how long.
const LENGTH: usize = 2048;
const MAX_AGE: Nanos = Nanos::millis(10_000);
/// An address is near if it has this many neighbours, in a span where data of the cache's size would give it
/// [`EXPECTED_NEIGHBOURS`]. Such data then reads 94% near, and data of four times that size 19%.
const NEIGHBOURS: usize = 3;
const EXPECTED_NEIGHBOURS: u64 = 6;
/// So many samples in a row show that an instruction is moving through its data. Random addresses come in order
/// once in 60 such runs.
const RUN: usize = 5;
/// The prefetcher stays ahead of a loop that moves on by no more bytes than this in a nanosecond.
const PREFETCHED_SPEED: u64 = 4;
/// A shared line must have passed between cores this often, and at one in [`INTERLEAVING`] of its samples.
/// Otherwise each thread has it to itself nearly all the time.
const MIN_HANDOVERS: usize = 4;
const INTERLEAVING: usize = 8;

/// One sampled access to memory.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    pub address: u64,
    /// The address of the instruction.
    pub instruction: u64,
    pub tid: Tid,
    pub time: Nanos,
    /// The CPU time that the sample stands for.
    pub weight: Nanos,
    pub is_write: bool,
    /// If this is false, the address only stands in for the true one.
    pub is_exact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locality {
    /// The data around the address fits in the core's cache, or is being prefetched.
    Near,
    Scattered,
    /// Another core writes its cache line, or reads what this one writes there.
    Shared,
}

#[derive(Default)]
pub struct AccessHistory {
    /// The accesses in the order of their addresses, each with its number in the order of arrival.
    touches: Vec<(Touch, usize)>,
    arrivals: usize,
    /// The last addresses of each thread at each instruction.
    runs: FxHashMap<(Tid, u64), VecDeque<u64>>,
}

/// Whether the addresses of `run` stay close together, or move one way more slowly than the prefetcher.
fn is_sliding(run: &VecDeque<u64>, weight: Nanos, cache: u64) -> bool {
    let Some((low, high)) = run.iter().minmax().into_option().filter(|_| run.len() == RUN) else {
        return false;
    };
    let is_in_order = run.iter().is_sorted() || run.iter().rev().is_sorted();
    high - low <= cache / 2 || is_in_order && high - low <= PREFETCHED_SPEED * weight.0 * (RUN as u64 - 1)
}

/// Whether `line`, the samples of one cache line, shows it passing between cores. Threads that take turns, as under an
/// interpreter's lock, move it only once a turn.
fn is_shared(line: &[(Touch, usize)], since: Nanos, concurrency: &Concurrency) -> bool {
    if line.len() <= MIN_HANDOVERS || line.iter().map(|(touch, _)| touch.tid).all_equal() {
        return false;
    }
    let recent = line.iter().map(|(touch, _)| touch).filter(|touch| touch.is_exact && touch.time >= since);
    let recent: Vec<_> = recent.sorted_unstable_by_key(|touch| touch.time).collect();
    let writers: FxHashSet<Tid> =
        recent.iter().filter(|touch| touch.is_write).map(|touch| touch.tid).collect();
    let are_parallel = concurrency.are_parallel(recent.iter().map(|touch| touch.tid).unique());
    let is_handover = |(first, second): &(&&Touch, &&Touch)| {
        first.tid != second.tid
            && (writers.contains(&first.tid) || writers.contains(&second.tid))
            && (are_parallel || concurrency.was_running(second.tid, first.time))
    };
    let handovers = recent.iter().tuple_windows().filter(is_handover).count();
    handovers >= MIN_HANDOVERS.max(recent.len() / INTERLEAVING)
}

impl AccessHistory {
    /// Whether the touch at `at` has close neighbours among the `size` touches of its `group`.
    fn has_neighbours(&self, at: usize, size: usize, cache: u64, group: impl Fn(&Touch) -> bool) -> bool {
        if size <= NEIGHBOURS {
            return false;
        }
        let address = self.touches[at].0.address;
        let reach = EXPECTED_NEIGHBOURS * cache / size as u64 / 2;
        let is_close = |(touch, _): &&(Touch, usize)| touch.address.abs_diff(address) <= reach;
        let below = self.touches[..at].iter().rev().take_while(is_close);
        let above = self.touches[at + 1..].iter().take_while(is_close);
        below.chain(above).filter(|(touch, _)| group(touch)).nth(NEIGHBOURS - 1).is_some()
    }

    fn remember(&mut self, fresh: &[Touch], now: Nanos) {
        let oldest = (self.arrivals + fresh.len()).saturating_sub(LENGTH.max(fresh.len()));
        self.touches.retain(|(touch, number)| *number >= oldest && now - touch.time <= MAX_AGE);
        self.touches.extend(fresh.iter().copied().zip(self.arrivals..));
        self.arrivals += fresh.len();
        self.touches.sort_by_key(|(touch, _)| touch.address);
        if self.runs.len() > LENGTH {
            self.runs.clear();
        }
    }

    /// Takes in the touches of an interval, in the order of time, and judges each. `cache` is the core's own, in bytes.
    pub fn classify(&mut self, fresh: &[Touch], cache: u64, concurrency: &Concurrency) -> Vec<Locality> {
        let Some(last) = fresh.last() else { return Vec::new() };
        let since = last.time - recent_past(last.weight);
        let first = self.arrivals;
        self.remember(fresh, last.time);
        let mut by_thread = FxHashMap::<Tid, usize>::default();
        let mut by_instruction = FxHashMap::<u64, usize>::default();
        for (touch, _) in &self.touches {
            *by_thread.entry(touch.tid).or_default() += 1;
            *by_instruction.entry(touch.instruction).or_default() += 1;
        }

        let mut localities = vec![Locality::Scattered; fresh.len()];
        let mut at = 0;
        for line in self.touches.chunk_by(|a, b| a.0.address / CACHE_LINE == b.0.address / CACHE_LINE) {
            let is_shared = by_thread.len() > 1 && is_shared(line, since, concurrency);
            for (touch, number) in line {
                // Each thread has a cache of its own, and a loop may have a small part of a large program's data.
                let is_near = || {
                    let Touch { tid, instruction, .. } = *touch;
                    self.has_neighbours(at, self.touches.len(), cache, |_| true)
                        || self.has_neighbours(at, by_thread[&tid], cache, |other| other.tid == tid)
                        || self.has_neighbours(at, by_instruction[&instruction], cache, |other| {
                            other.instruction == instruction
                        })
                };
                match number.checked_sub(first) {
                    Some(index) if is_shared && touch.is_exact => localities[index] = Locality::Shared,
                    Some(index) if is_near() => localities[index] = Locality::Near,
                    _ => {}
                }
                at += 1;
            }
        }

        for (touch, locality) in fresh.iter().zip(&mut localities) {
            if *locality != Locality::Scattered {
                continue;
            }
            let run = self.runs.entry((touch.tid, touch.instruction)).or_default();
            if run.len() == RUN {
                run.pop_front();
            }
            run.push_back(touch.address);
            if is_sliding(run, touch.weight, cache) {
                *locality = Locality::Near;
            }
        }
        localities
    }
}
