//! Estimates stalls from where samples land.
//!
//! Every instruction of a basic block runs equally often. So what an instruction that can wait gets
//! beyond the block's ordinary ones is waiting, and that instruction says for what.

use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use super::{Scope, share};
use crate::model::{Cause, Entry, Figure, FrameId, Location, Origin, Recording, Role, Site};

/// With fewer, the standard error may be above 8 points.
const MIN_SAMPLES: u64 = 40;
/// A block with fewer has no level of its own.
const MIN_BLOCK_SAMPLES: u64 = 16;

/// Sampled time in user mode, and what it waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stalls {
    user: f64,
    /// The part whose instructions could be read.
    examined: f64,
    samples: u64,
    causes: [f64; Cause::ALL.len()],
}

impl AddAssign for Stalls {
    fn add_assign(&mut self, other: Self) {
        self.user += other.user;
        self.examined += other.examined;
        self.samples = self.samples.saturating_add(other.samples);
        self.causes.iter_mut().zip(other.causes).for_each(|(mine, theirs)| *mine += theirs);
    }
}

impl Stalls {
    /// In percent of user time.
    pub fn percent(&self) -> Figure {
        match self.samples {
            _ if self.examined < self.user / 2.0 => Figure::absent("its instructions could not be read"),
            ..MIN_SAMPLES => Figure::absent("it has too few samples in user mode"),
            _ => Figure::Estimated(share(self.time(), self.examined)),
        }
    }

    /// The same for one cause, however few samples there are.
    pub fn percent_of(&self, cause: Cause) -> f64 {
        share(self.time_of(cause), self.examined)
    }

    pub fn time(&self) -> f64 {
        self.causes.iter().sum()
    }

    pub fn time_of(&self, cause: Cause) -> f64 {
        self.causes[cause as usize]
    }

    /// There are samples enough to name a cause, if not to give a figure.
    pub fn is_telling(&self) -> bool {
        self.samples >= MIN_SAMPLES / 8
    }

    /// The largest, if it is a tenth of the time or more.
    pub fn main_cause(&self) -> Option<Cause> {
        let largest = Cause::ALL.into_iter().max_by(|&a, &b| self.time_of(a).total_cmp(&self.time_of(b)));
        largest.filter(|&cause| self.percent_of(cause) >= 10.0)
    }
}

/// How much of the samples at each address is waiting.
pub struct Estimate {
    /// Of the addresses in blocks that have a level of their own.
    fractions: FxHashMap<FrameId, f64>,
    /// For the other addresses after a memory access. Taken one by one, a lone sample there would
    /// always be above its block's level of nothing.
    sparse: f64,
}

#[derive(Default)]
struct Block {
    samples: u64,
    /// The mean weight of its ordinary addresses.
    level: f64,
    loads: u16,
}

impl Estimate {
    /// Of every thread, so that a thread's figure is the same in any view.
    pub(super) fn of(scope: &Scope) -> Self {
        let recording = scope.recording;
        let mut frames = FxHashMap::<FrameId, (u64, f64)>::default();
        let all = scope.clone().only(None);
        for (entry, weight) in all.cpu_time() {
            let sums = frames.entry(recording.stacks[entry.stack].frame).or_default();
            *sums = (sums.0 + u64::from(entry.count), sums.1 + weight);
        }
        let sites = || {
            frames.iter().filter_map(|(&id, &sums)| {
                let (location, site): (Location, Site) =
                    (recording.frames[id].location, recording.frames[id].site?);
                Some((id, location.at(site.routine.wrapping_add(site.block.into())), site, sums))
            })
        };
        let mut blocks = FxHashMap::<Location, Block>::default();
        for (_, start, site, (samples, weight)) in sites() {
            let block = blocks.entry(start).or_default();
            (block.samples, block.loads) = (block.samples + samples, site.loads);
            if site.role == Role::Ordinary {
                block.level += weight / f64::from(site.ordinary.max(1));
            }
        }

        let (mut fractions, mut after_loads) = (FxHashMap::default(), 0.0);
        for (id, start, site, (_, weight)) in sites() {
            match (site.role, &blocks[&start]) {
                (Role::After(_), block) if block.samples >= MIN_BLOCK_SAMPLES && weight > 0.0 => {
                    fractions.insert(id, (1.0 - block.level / weight).max(0.0));
                }
                (Role::After(Cause::Memory), _) => after_loads += weight,
                _ => {}
            }
        }
        let sparse = blocks.values().filter(|block| block.samples < MIN_BLOCK_SAMPLES);
        let ordinary: f64 = sparse.map(|block| block.level * f64::from(block.loads)).sum();
        Self { fractions, sparse: share(after_loads - ordinary, after_loads).max(0.0) / 100.0 }
    }

    /// `entry` is one of CPU time.
    pub fn weigh(&self, recording: &Recording, entry: Entry, weight: f64) -> Stalls {
        let frame = recording.leaf(entry.stack);
        let Some(site) = frame.site else {
            let origin = recording.functions[frame.functions[0]].origin;
            let user = if matches!(origin, Origin::Kernel | Origin::Marker) { 0.0 } else { weight };
            return Stalls { user, ..Stalls::default() };
        };
        let mut stalls =
            Stalls { user: weight, examined: weight, samples: entry.count.into(), ..Stalls::default() };
        match site.role {
            Role::Within(cause) => stalls.causes[cause as usize] = weight,
            Role::After(cause) => {
                // The other causes take tens of cycles even at their best, beside which a level is nothing.
                let otherwise = if cause == Cause::Memory { self.sparse } else { 1.0 };
                let fraction = self.fractions.get(&recording.stacks[entry.stack].frame).unwrap_or(&otherwise);
                stalls.causes[cause as usize] = weight * fraction;
            }
            Role::Ordinary | Role::Unclear => {}
        }
        stalls
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Summary;
    use crate::model::fixture::Fixture;

    const LOAD: Role = Role::After(Cause::Memory);

    /// Each block has the samples of its instructions.
    fn stalls(blocks: impl IntoIterator<Item = Vec<(Role, u32)>>) -> Stalls {
        let mut run = Fixture::new();
        let main = run.thread(100, 100, "shop");
        blocks.into_iter().for_each(|block| _ = run.spend_in_block(main, "work", &block));
        Summary::of(&Scope::whole(&run.tick().finish())).rates.estimate
    }

    #[test]
    fn only_what_exceeds_the_blocks_level_is_a_stall() {
        let block = |load| vec![(Role::Unclear, 30), (LOAD, load), (Role::Ordinary, 5), (Role::Ordinary, 15)];
        assert_eq!(stalls([block(50)]).percent(), Figure::Estimated(40.0));
        assert_eq!(stalls([block(10)]).percent(), Figure::Estimated(0.0));
        assert_eq!(stalls([block(0), block(100)]).percent(), Figure::Estimated(45.0));
    }

    #[test]
    fn samples_strewn_evenly_over_many_blocks_are_no_stall() {
        let lone = |at: usize| {
            Vec::from_iter(
                [LOAD, Role::Ordinary, Role::Ordinary].into_iter().zip((0..).map(|own| u32::from(own == at))),
            )
        };
        assert_eq!(stalls((0..90).map(|block| lone(block % 3))).percent(), Figure::Estimated(0.0));
        let skewed = stalls((0..100).map(|block| lone(block % 5 % 3 * usize::from(block % 5 < 3))));
        assert_eq!(skewed.percent().value().map(f64::round), Some(40.0));
    }

    #[test]
    fn causes_are_kept_apart_and_few_samples_give_no_figure() {
        let block = |scale| vec![(Role::After(Cause::Atomic), 3 * scale), (Role::Within(Cause::Spin), scale)];
        let found = stalls([block(10)]);
        assert_eq!([Cause::Atomic, Cause::Spin].map(|cause| found.percent_of(cause)), [75.0, 25.0]);
        assert_eq!(stalls([block(9)]).percent(), Figure::absent("it has too few samples in user mode"));
        let unread = Summary::of(&Scope::whole(&Fixture::server())).rates.stalled;
        assert_eq!(unread, Figure::absent("its instructions could not be read"));
    }
}
