//! Decides when the outer part of a deep stack can be taken from memory that was read at other times.
//!
//! A sample lies between two peeks. It takes their outer stack only if both give the same one, and
//! if the thread's outer stack has been changing far more slowly than those two are apart.
//! Otherwise it might have changed and changed back, and the sample is cut.

use rustc_hash::FxHashMap;

use crate::code::{Position, Stack};
use crate::model::{FrameId, Nanos, Peek, StackId, TaskId, Weight};

/// The outer stack must have been lasting this many times as long as the peeks are apart.
const MARGIN: f64 = 5.0;
/// Changes that a thread is assumed to have begun with, so that a little luck is not trusted.
const DISTRUST: f64 = 2.0;
/// Seconds of observation after which the old ones count half.
const HALF_LIFE: f64 = 2.0;

/// What a sample needs to be entered into the recording.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub task: TaskId,
    pub time: Nanos,
    pub nanos: Nanos,
    pub weight: Weight,
}

/// A sample whose walk ran off the end of its copy.
pub struct Deep {
    pub ticket: Ticket,
    /// Innermost first.
    pub frames: Vec<FrameId>,
    pub last: Position,
}

/// A peek, with the outer stacks that have been worked out from it.
struct Seen {
    peek: Peek,
    outer: FxHashMap<(u64, u64), Option<StackId>>,
}

impl Seen {
    fn outer(
        &mut self,
        from: &Position,
        walk: &mut impl FnMut(&Position, Stack) -> Option<StackId>,
    ) -> Option<StackId> {
        let stack = Stack { address: self.peek.address, bytes: &self.peek.bytes };
        *self.outer.entry((from.sp(), from.pc())).or_insert_with(|| walk(from, stack))
    }
}

/// For one thread.
#[derive(Default)]
pub struct Stitcher {
    waiting: Vec<Deep>,
    previous: Option<(Nanos, Seen)>,
    /// Seconds between peeks that had samples between them, and how many of those disagreed.
    observed: f64,
    changes: f64,
}

impl Stitcher {
    pub fn hold(&mut self, sample: Deep) {
        self.waiting.push(sample);
    }

    /// Gives each waiting sample with its outer stack, or none. `walk` unwinds a peek from a frame on.
    pub fn peeked(
        &mut self,
        peek: Peek,
        time: Nanos,
        mut walk: impl FnMut(&Position, Stack) -> Option<StackId>,
    ) -> Vec<(Deep, Option<StackId>)> {
        let is_same = |seen: &Seen| {
            seen.peek.address == peek.address && std::sync::Arc::ptr_eq(&seen.peek.bytes, &peek.bytes)
        };
        let mut fresh = self
            .previous
            .as_ref()
            .is_none_or(|(_, seen)| !is_same(seen))
            .then(|| Seen { peek: peek.clone(), outer: FxHashMap::default() });
        let mut settled: Vec<_> = self.waiting.drain(..).map(|sample| (sample, None)).collect();
        if let Some((then, before)) = self.previous.as_mut().filter(|_| !settled.is_empty()) {
            let mut changed = false;
            for (sample, outer) in &mut settled {
                let first = before.outer(&sample.last, &mut walk);
                let second = fresh.as_mut().map_or(first, |after| after.outer(&sample.last, &mut walk));
                changed |= first != second;
                *outer = first.filter(|_| first == second);
            }
            let gap = (time - *then).seconds();
            if changed || gap * MARGIN * (self.changes + DISTRUST) > self.observed {
                settled.iter_mut().for_each(|sample| sample.1 = None);
            }
            // A long gap may hide any number of changes, so it proves no more than a short one.
            self.observed += gap.min(HALF_LIFE / 200.0);
            self.changes += f64::from(u8::from(changed));
            if self.observed > 2.0 * HALF_LIFE {
                (self.observed, self.changes) = (self.observed / 2.0, self.changes / 2.0);
            }
        }
        self.previous = fresh.or(self.previous.take().map(|previous| previous.1)).map(|seen| (time, seen));
        settled
    }

    /// The samples that have not had a peek after them. Also forgets every stack id.
    pub fn give_up(&mut self) -> Vec<Deep> {
        self.previous.iter_mut().for_each(|(_, seen)| seen.outer.clear());
        std::mem::take(&mut self.waiting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A thread changes its caller every `turn` microseconds, is sampled every millisecond and is
    /// peeked at about every two. Gives the shares of samples with the right and the wrong caller.
    fn stitched(turn: u64) -> (f64, f64) {
        let (caller, mut stitcher) = (|micros: u64| (micros / turn % 2) as u8, Stitcher::default());
        let (mut right, mut wrong, mut due, mut random) = (0.0, 0.0, 0, 1_u64);
        for micros in 0..2_000_000 {
            let time = Nanos(micros * 1000);
            if micros % 1001 == 0 {
                let ticket = Ticket { task: TaskId(0), time, nanos: Nanos::ZERO, weight: Weight::Cycles(0) };
                stitcher.hold(Deep {
                    ticket,
                    frames: Vec::new(),
                    last: Position { registers: [].into_iter().collect(), interrupted: false },
                });
            }
            if micros == due {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                due += 1500 + (random >> 33) % 1000;
                let peek = Peek { address: 0, bytes: [caller(micros)].into() };
                for (sample, outer) in
                    stitcher.peeked(peek, time, |_, stack| Some(StackId(stack.bytes[0].into())))
                {
                    let truth = StackId(caller(sample.ticket.time.0 / 1000).into());
                    outer.inspect(|&outer| {
                        *(if outer == truth { &mut right } else { &mut wrong }) += 1.0 / 1999.0
                    });
                }
            }
        }
        (right, wrong)
    }

    #[test]
    fn callers_are_never_swapped_however_fast_they_take_turns() {
        for turn in [7, 90, 500, 900, 1300, 3000, 10_000, 100_000] {
            assert_eq!(stitched(turn).1, 0.0, "every {turn} µs");
        }
        assert!(stitched(100_000).0 > 0.9 && stitched(u64::MAX).0 > 0.98);
    }
}
