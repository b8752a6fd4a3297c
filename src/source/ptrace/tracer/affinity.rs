//! Keeps a tracer off one CPU.
//!
//! The scheduler tends to wake a tracer where the thread that it last paused runs, above all when no CPU is idle.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub struct Affinity {
    /// The CPUs that the tracer was started with, if they could be read.
    allowed: Option<CpuSet>,
    avoided: Option<usize>,
}

impl Affinity {
    pub fn of_this_thread() -> Self {
        Self { allowed: sched_getaffinity(None).ok(), avoided: None }
    }

    /// Moves the calling thread off `cpu`, if it may use another. `None` gives it all its CPUs back.
    pub fn avoid(&mut self, cpu: Option<usize>) {
        let Some(mut cpus) = self.allowed.filter(|_| cpu != self.avoided) else { return };
        self.avoided = cpu;
        if let Some(cpu) = cpu.filter(|&cpu| cpu < CpuSet::MAX_CPU) {
            cpus.unset(cpu);
        }
        // This fails if no CPU is left. The samples are then biased, and a notice says so.
        let _ = sched_setaffinity(None, &cpus);
    }
}
