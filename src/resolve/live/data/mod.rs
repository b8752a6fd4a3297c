//! Works out the address that each sample waited for, whether the cache held it, and which data it is part of.
//!
//! An address can be classified only beside the others, so the verdicts come at the end of each interval.

mod classifier;
mod concurrency;
mod history;
mod memory_map;
mod working_set;

use rustc_hash::FxHashMap;

use self::classifier::{AccessClassifier, SampledAccess};
use self::concurrency::Concurrency;
use super::frames::{FrameResolver, SampledCode};
use super::process_image::ProcessImage;
use super::processes::Processes;
use crate::model::{Cause, EventWriter, FrameKey, Nanos, Pid, Registers, Resolved, Role, Sample};
use crate::resolve::disasm::{Address, MemoryAccess};
use crate::resolve::unwind::Walk;

/// All instructions are forgotten once there are more, and decoded again as they are sampled.
const MAX_INSTRUCTIONS: usize = 8192;
/// A branch's line is looked up once one of its targets has had this many samples.
const SAMPLES_TO_NAME_A_BRANCH: u32 = 8;
/// A process is forgotten after this long without a sample.
const MAX_IDLE: Nanos = Nanos::millis(10_000);

/// What is known of one sampled address.
struct SampledInstruction {
    access: Option<MemoryAccess>,
    samples: u32,
}

#[derive(Default)]
struct ProcessAccesses {
    /// The accesses that have no verdict yet.
    open: Vec<SampledAccess>,
    last_time: Nanos,
    classifier: AccessClassifier,
}

impl ProcessAccesses {
    fn report(
        &mut self,
        out: &mut EventWriter,
        process: &ProcessImage,
        cache_bytes: u64,
        concurrency: &Concurrency,
    ) {
        let open = std::mem::take(&mut self.open);
        let verdicts = self.classifier.classify(process, &open, cache_bytes, concurrency);
        for (access, verdict) in open.iter().zip(verdicts) {
            out.push(access.time, Resolved::DataAccess { tid: access.tid, verdict: verdict.into() });
        }
    }
}

pub struct DataAccesses {
    /// The size of the largest cache that a core has to itself.
    cache_bytes: u64,
    instructions: FxHashMap<FrameKey, SampledInstruction>,
    processes: FxHashMap<Pid, ProcessAccesses>,
    pub concurrency: Concurrency,
}

impl DataAccesses {
    pub fn new(cache_bytes: u64) -> Self {
        Self {
            cache_bytes,
            instructions: FxHashMap::default(),
            processes: FxHashMap::default(),
            concurrency: Concurrency::default(),
        }
    }

    /// Takes note of a sample of CPU time that interrupted user code in `frame`. `time` counts from the start of
    /// the recording, and `clock_time` is the same moment on the monotonic clock.
    pub fn observe(
        &mut self,
        out: &mut EventWriter,
        frames: &mut FrameResolver,
        process: &mut ProcessImage,
        sample: &Sample,
        (frame, sampled): (FrameKey, &SampledCode),
        (time, clock_time): (Nanos, Nanos),
    ) -> Option<()> {
        let weight = Nanos(sample.weight.period());
        let accesses = self.processes.entry(sample.pid).or_default();
        accesses.last_time = time;
        self.concurrency.sampled(sample.tid, time, weight);
        let site = frames.site(frame)?;
        let cause = match site.role {
            Role::After(cause) | Role::Within(cause) => Some(cause),
            Role::Ordinary | Role::Unclear => None,
        };
        if cause.is_none() && site.target.is_none() {
            return None;
        }
        let (mut user, Walk { space, .. }) = frames.of_process(out, process, clock_time);
        let registers = sample.registers.as_ref()?;
        let pc = registers.get(Registers::PC)?;
        let (region, location) = space.locate(pc, true)?;
        if self.instructions.len() > MAX_INSTRUCTIONS {
            self.instructions.clear();
        }
        let instruction = self.instructions.entry(frame).or_insert_with(|| {
            let access = match cause {
                Some(Cause::Memory | Cause::Atomic | Cause::Spin) => {
                    user.memory_access(region, sampled, site.culprit_address())
                }
                _ => None,
            };
            SampledInstruction { access, samples: 0 }
        });
        instruction.samples = instruction.samples.saturating_add(1);
        if instruction.samples == SAMPLES_TO_NAME_A_BRANCH
            && sampled.compiled.is_none()
            && let Some(branch) = site.branch_address()
        {
            user.caller(region, location.at(branch));
        }

        let access = instruction.access.as_ref()?;
        let bias = pc.wrapping_sub(location.address()?);
        accesses.open.push(SampledAccess {
            tid: sample.tid,
            time,
            weight,
            instruction: site.culprit_address().wrapping_add(bias),
            stack_pointer: registers.get(Registers::SP)?,
            address: access.address(registers, bias),
            bytes: access.bytes,
            is_write: access.is_write,
            always_stalls: cause != Some(Cause::Memory),
        });
        Some(())
    }

    /// Classifies the last accesses of a process that ends or execs, while its variables are still known.
    pub fn end(&mut self, out: &mut EventWriter, process: &ProcessImage) {
        if let Some(mut accesses) = self.processes.remove(&process.pid) {
            accesses.report(out, process, self.cache_bytes, &self.concurrency);
        }
    }

    /// Classifies the accesses of the interval that ends at `end`.
    pub fn tick(&mut self, out: &mut EventWriter, processes: &Processes, end: Nanos) {
        self.processes.retain(|_, accesses| end - accesses.last_time <= MAX_IDLE);
        self.concurrency.forget_old(end);
        for (&pid, accesses) in &mut self.processes {
            let Some(process) = processes.get(pid).filter(|_| !accesses.open.is_empty()) else { continue };
            let exact = accesses.open.iter().filter_map(|access| match access.address {
                Address::Exact(address) => Some(address),
                Address::Lost { .. } => None,
            });
            accesses.classifier.memory_map.refresh(pid, end, exact);
            accesses.report(out, process, self.cache_bytes, &self.concurrency);
        }
    }

    pub fn forget_keys(&mut self) {
        self.instructions.clear();
    }
}

#[cfg(test)]
mod tests;
