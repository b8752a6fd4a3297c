//! The running totals of what a thread used: CPU time, switches, faults and hardware counters.

use std::ops::{AddAssign, Index, IndexMut};

/// One running total of a thread. Snapshots store these by number: add to the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Stat {
    /// Nanoseconds on a CPU, exact.
    Cpu,
    /// Nanoseconds on a CPU that are known only from samples or switch records, because the
    /// thread ended before its totals could be read.
    CpuInferred,
    /// Nanoseconds in user mode, and in the kernel. They come from samples or from the kernel's clock ticks,
    /// so only their proportion is of use.
    User,
    System,
    /// Nanoseconds ready to run but waiting for a CPU.
    Queued,
    Switches,
    Migrations,
    MinorFaults,
    MajorFaults,
    Cycles,
    Instructions,
    /// Each stall count is followed by the cycles or slots that it is a part of. Groups of counters are
    /// multiplexed, so only two counts from the same group give an exact ratio.
    FrontendStalls,
    FrontendBase,
    BackendStalls,
    BackendBase,
    /// Cycles in which nothing executed, for any reason.
    TotalStalls,
    TotalBase,
    BranchMisses,
    Branches,
    CacheMisses,
    CacheReferences,
    /// Nanoseconds in which cycles and instructions were counted, and in which they should have been.
    Counted,
    Countable,
    /// System calls that write, and the bytes that they wrote.
    Writes,
    WrittenBytes,
    /// Voluntary context switches: the thread blocked, and was not preempted.
    Sleeps,
    /// System calls that read. `recv` and its variants are not counted.
    Reads,
    /// The bytes that were fetched from storage, and those that were dirtied and so will be written to it.
    DiskReadBytes,
    DiskWrittenBytes,
}

const STATS: usize = Stat::DiskWrittenBytes as usize + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Usage(pub [u64; STATS]);

impl Usage {
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_sub(earlier.0[at])))
    }

    /// The factor that scales cycles and instructions up for the CPU time in which the counters were paused or not
    /// yet open. Counters and CPU time are read a moment apart, so a small difference is ignored.
    pub fn counter_scale(&self) -> f64 {
        let scale = self.cpu() as f64 / self[Stat::Countable] as f64;
        if scale.is_finite() && scale > 1.03 { scale } else { 1.0 }
    }

    /// All time on a CPU, in nanoseconds.
    pub fn cpu(&self) -> u64 {
        self[Stat::Cpu].saturating_add(self[Stat::CpuInferred])
    }
}

impl AddAssign<&Usage> for Usage {
    fn add_assign(&mut self, other: &Self) {
        for (mine, theirs) in self.0.iter_mut().zip(other.0) {
            *mine = mine.saturating_add(theirs);
        }
    }
}

impl Index<Stat> for Usage {
    type Output = u64;
    fn index(&self, stat: Stat) -> &u64 {
        &self.0[stat as usize]
    }
}

impl IndexMut<Stat> for Usage {
    fn index_mut(&mut self, stat: Stat) -> &mut u64 {
        &mut self.0[stat as usize]
    }
}
