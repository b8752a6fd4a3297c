//! Finds the counters that really count. In a guest they may open and stay at 0, and a group that
//! needs every counter opens but never runs while the kernel's watchdog holds one.

use std::hint::black_box;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::cpu::{Cpu, Pmu};
use super::event::Code;
use super::families;
use super::group::{Group, ThreadCounters};
use super::recipe::Recipe;
use crate::model::{StallUnit, Stat, Tid, Usage};
use crate::sys::clock;

const TRIAL: Duration = Duration::from_millis(2);

/// What can be counted on this machine.
#[derive(Clone)]
pub struct CounterSet {
    /// For each kind of core, the recipe for IPC; then the same for each other figure.
    pub(super) topics: Vec<Vec<Recipe>>,
    kernel: bool,
    pub cycles_per_second: u64,
    /// The family whose events count stalls and their unit, or why none do.
    pub stalls: Result<(&'static str, StallUnit), &'static str>,
}

/// Keeps this thread busy in user mode for `cpu_time`, with work that gives every counter something to count.
pub fn spin(cpu_time: Duration) {
    let (start, mut state, mut memory) = (clock::thread_cpu(), 1_u64, vec![0_u64; 1 << 15]);
    while clock::thread_cpu() - start < cpu_time {
        for _ in 0..5000 {
            let cell = &mut memory[(state >> 49) as usize];
            state = (state ^ *cell).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
            if state >> 40 & 1 == 1 {
                *cell = black_box(state);
            }
        }
    }
}

/// What a group counts in a moment's work on its kind of core, beside the counter that sampling takes.
fn try_out(pmu: &Pmu, recipe: &Recipe, kernel: bool) -> Option<(Usage, Duration)> {
    let allowed = sched_getaffinity(None).ok()?;
    if let Some(cpus) = &pmu.cpus {
        let mut set = CpuSet::new();
        cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
        // A cpuset may forbid it, and the target is then most likely in the same one.
        let _ = sched_setaffinity(None, &set);
    }
    let count = || {
        let _sampler = pmu.generic(Code::CYCLES).builder().pinned(true).enabled(true).build();
        let mut group = Group::open(recipe, Tid(0), kernel).ok()?;
        // A guest's first use of its counters can take the host many milliseconds.
        let before = group.read()?;
        spin(TRIAL);
        let after = group.read()?;
        let counts: Vec<_> = after
            .counts
            .iter()
            .zip(before.counts)
            .map(|(after, before)| after.saturating_sub(before))
            .collect();
        Some((recipe.usage(&counts), after.running.saturating_sub(before.running)))
    };
    let counted = count();
    let _ = sched_setaffinity(None, &allowed);
    counted
}

impl CounterSet {
    pub fn find(cpu: &Cpu, kernel: bool) -> Result<Self, &'static str> {
        Self::find_by(cpu, kernel, |pmu, recipe| try_out(pmu, recipe, kernel))
    }

    /// `try_out` gives what a group counted and for how long, or `None` if it does not open.
    pub(super) fn find_by(
        cpu: &Cpu,
        kernel: bool,
        try_out: impl Fn(&Pmu, &Recipe) -> Option<(Usage, Duration)>,
    ) -> Result<Self, &'static str> {
        let pair = |pmu: &Pmu, (part, counted): (Stat, Code), (whole, of): (Stat, Code)| {
            Recipe::default()
                .ratio((part, &[(pmu.generic(counted), 1.0)]), (whole, &[(pmu.generic(of), 1.0)]))
        };
        let ipc = |pmu| pair(pmu, (Stat::Instructions, Code::INSTRUCTIONS), (Stat::Cycles, Code::CYCLES));
        let trials: Vec<_> =
            cpu.pmus.iter().filter_map(|pmu| Some((pmu, try_out(pmu, &ipc(pmu))?))).collect();
        let counts =
            |(usage, _): &(Usage, Duration)| usage[Stat::Cycles] > 0 && usage[Stat::Instructions] > 0;
        let (usage, time) =
            trials.iter().map(|trial| trial.1).find(counts).ok_or(match trials.is_empty() {
                true => "this machine has no hardware counters",
                false => "this machine's hardware counters stay at zero",
            })?;
        let mut topics = vec![trials.iter().map(|trial| ipc(trial.0)).collect::<Vec<_>>()];
        let pmus: Vec<_> = trials.iter().filter(|trial| counts(&trial.1)).map(|trial| trial.0).collect();

        let (mut stalls, mut recipes) =
            (Err("no stall counter of this CPU is known or can be opened"), Vec::new());
        for &pmu in &pmus {
            let whole = families::recipes(cpu, pmu);
            let parts = families::recipes(cpu, pmu)
                .filter(|(_, recipe)| recipe.shrunk().is_some())
                .flat_map(|(family, recipe)| Vec::from_iter(recipe.parts().map(|part| (family, part))));
            for (family, recipe) in whole.chain(parts) {
                if stalls.is_ok_and(|(_, unit)| unit != recipe.unit) {
                    continue;
                }
                let Some((usage, _)) = try_out(pmu, &recipe).filter(|trial| !trial.1.is_zero()) else {
                    continue;
                };
                let Some(recipe) = recipe.that_moved(&usage) else {
                    stalls = stalls.or(Err("this machine's stall counters stay at zero"));
                    continue;
                };
                stalls = stalls.or(Ok((family, recipe.unit)));
                recipes.push(recipe);
                break;
            }
        }
        topics.push(recipes);
        // Either may truly stay at 0 for a moment, so it is enough that they open.
        for (part, whole) in [
            ((Stat::BranchMisses, Code::BRANCH_MISSES), (Stat::Branches, Code::BRANCHES)),
            ((Stat::CacheMisses, Code::CACHE_MISSES), (Stat::CacheReferences, Code::CACHE_REFERENCES)),
        ] {
            let opening =
                |pmu: &&Pmu| Some(pair(pmu, part, whole)).filter(|recipe| try_out(pmu, recipe).is_some());
            topics.push(pmus.iter().filter_map(opening).collect());
        }
        topics.retain(|recipes| !recipes.is_empty());
        let cycles_per_second = (usage[Stat::Cycles] as f64 / time.as_secs_f64()) as u64;
        Ok(Self { topics, kernel, cycles_per_second, stalls })
    }

    /// For each thread.
    pub fn descriptors(&self) -> usize {
        self.topics.iter().flatten().map(|recipe| recipe.events().len()).sum()
    }

    pub fn open(&self, tid: Tid) -> ThreadCounters {
        ThreadCounters::open(&self.topics, tid, self.kernel)
    }
}
