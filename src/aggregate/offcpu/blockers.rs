//! Charges a wait to what the thread that it was for was doing meanwhile.
//!
//! That thread is the owner of the lock, the one that is joined, or else the one that ended the wait. The wait is
//! judged at a few instants, which share its weight.

use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;

use super::history::{CpuSample, HISTORY, History, OwnerReading, SeenWait};
use crate::model::{Flags, LockId, Nanos, StackId, TaskId};

const MAX_INSTANTS: usize = 16;
/// Instants are no nearer to each other than the rounds of off-CPU samples are.
const INSTANT_STEP: Nanos = Nanos::millis(10);
const MAX_CHAIN: usize = 16;
/// A thread is taken to have held a lock this long before and after one reading of it.
const READING_MARGIN: Nanos = Nanos(150_000);
const MAX_REMEMBERED: usize = 4096;

/// What a thread was doing at one instant.
#[derive(Clone, Copy)]
pub struct Doing {
    pub task: TaskId,
    /// This is absent if the thread was running, and has no sample that says where.
    pub stack: Option<(StackId, Flags)>,
}

pub struct Charge {
    pub weight: f64,
    /// The thread that was waited for, and the last of the chain of threads that it waited for in turn.
    pub holder: Doing,
    pub last: Doing,
}

/// The thread that a wait was for at one instant.
struct Blocker {
    task: TaskId,
    /// The time around that instant in which this is known to be so.
    window: RangeInclusive<Nanos>,
    is_owner: bool,
}

/// The time around the last of `readings` in which its owner held the lock.
fn holding_window(wait: &SeenWait, readings: &[OwnerReading]) -> Option<RangeInclusive<Nanos>> {
    let (last, earlier) = readings.split_last()?;
    let around = last.time - READING_MARGIN..=last.time + READING_MARGIN;
    Some(match earlier.last() {
        Some(before) if before.owner == last.owner => before.time..=*around.end(),
        Some(_) => around,
        None => wait.exact_span().unwrap_or(around),
    })
}

fn blocker_at(history: &History, wait: &SeenWait, time: Nanos) -> Option<Blocker> {
    let readings = history.owners_during(wait, time);
    if let Some(reading) = readings.last() {
        return Some(Blocker {
            task: reading.owner?,
            window: holding_window(wait, readings)?,
            is_owner: true,
        });
    }
    let task = wait.joined.or_else(|| wait.end?.waker)?;
    Some(Blocker {
        task,
        window: wait.start()..=wait.end.map_or(Nanos(u64::MAX), |end| end.time),
        is_owner: false,
    })
}

fn evenly(span: Range<Nanos>) -> Vec<Nanos> {
    let length = (span.end - span.start).0;
    let count = (length / INSTANT_STEP.0).clamp(1, MAX_INSTANTS as u64);
    (0..count).map(|index| span.start + Nanos(length / count * index + length / count / 2)).collect()
}

#[derive(Default)]
pub struct Blockers {
    /// The last sample of each thread that is known to be from a time when it held up the waiters of a lock.
    /// It stands in where a lock is held too briefly for a sample.
    remembered: FxHashMap<(Option<LockId>, TaskId), CpuSample>,
}

impl Blockers {
    /// Charges the part of a wait of `task` that lies in `span`. The charges may add up to less than `weight`, if the
    /// blocker is not always known, or to more, if they make up for earlier parts.
    pub fn charge(
        &mut self,
        history: &mut History,
        task: TaskId,
        seen: Nanos,
        span: Range<Nanos>,
        mut weight: f64,
    ) -> Vec<Charge> {
        let Some(wait) = history.wait_mut(task, seen).map(|wait| *wait) else { return Vec::new() };
        let readings = history.owners_during(&wait, span.end);
        let instants = if !readings.is_empty() {
            // A part that is too short for a reading of its own takes the one before.
            let first = readings.partition_point(|reading| reading.time < span.start).min(readings.len() - 1);
            let inside = &readings[first..];
            inside.iter().step_by(inside.len().div_ceil(MAX_INSTANTS)).map(|reading| reading.time).collect()
        } else if wait.joined.is_some() {
            evenly(span)
        } else {
            weight = (weight + wait.uncharged).min(HISTORY.0 as f64);
            if let Some(stored) = history.wait_mut(task, seen) {
                stored.uncharged = if wait.end.is_none() { weight } else { 0.0 };
            }
            match wait.end.filter(|end| end.waker.is_some()) {
                // What other threads were doing is best known in the round that found the wait.
                Some(end) if end.time - wait.start() < INSTANT_STEP => vec![seen],
                Some(end) => evenly(wait.start().max(end.time - HISTORY)..end.time),
                None => Vec::new(),
            }
        };
        let weight = weight / instants.len() as f64;
        let charge = |time| {
            let chain = self.chain(history, task, wait, time);
            Some(Charge { weight, holder: *chain.first()?, last: *chain.last()? })
        };
        instants.into_iter().filter_map(charge).collect()
    }

    /// The threads that `waiter` waited for at `time`, each of which waited for the next.
    fn chain(&mut self, history: &History, waiter: TaskId, mut wait: SeenWait, time: Nanos) -> Vec<Doing> {
        let mut chain = Vec::<Doing>::new();
        for _ in 0..MAX_CHAIN {
            let Some(blocker) = blocker_at(history, &wait, time) else { break };
            let task = blocker.task;
            if chain.iter().any(|doing| doing.task == task) {
                break;
            }
            let next = history.wait_at(task, time).copied();
            let wants_same_lock = wait.lock.is_some() && next.is_some_and(|next| next.lock == wait.lock);
            if task == waiter {
                // It has taken the lock before that was read, unless it is still waiting for itself.
                if chain.is_empty() && wait.end.is_none() && history.owners_during(&wait, time).len() > 1 {
                    chain.push(Doing { task, stack: Some((wait.stack.whole, wait.stack.flags)) });
                }
                break;
            }
            match next {
                // The waker was itself in the queue then, so the holder was the one that woke it.
                Some(next) if wants_same_lock && !blocker.is_owner => wait = next,
                Some(next) if !wants_same_lock => {
                    chain.push(Doing { task, stack: Some((next.stack.whole, next.stack.flags)) });
                    wait = next;
                }
                _ => {
                    chain.push(self.running(history, wait.lock, &blocker, time));
                    break;
                }
            }
        }
        chain
    }

    fn running(&mut self, history: &History, lock: Option<LockId>, blocker: &Blocker, time: Nanos) -> Doing {
        let key = (lock, blocker.task);
        if let Some(sample) = history.sample_near(blocker.task, time, &blocker.window) {
            if self.remembered.len() >= MAX_REMEMBERED {
                self.remembered.clear();
            }
            self.remembered.insert(key, sample);
        }
        Doing {
            task: blocker.task,
            stack: self.remembered.get(&key).map(|sample| (sample.stack, sample.flags)),
        }
    }
}
