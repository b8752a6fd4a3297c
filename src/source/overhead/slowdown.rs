//! Estimates how much sampling slows the target down, from what one interruption has been measured to take.
//!
//! A sample is not the only cost. The kernel starts a thread's sampling timer whenever the thread gets a CPU, and
//! stops it whenever it leaves. If that timer is the next to expire, the hardware has to be set too, which on a VM
//! takes a trip to the hypervisor. For a server that sleeps between requests, this costs more than the samples do.

use crate::model::Nanos;

/// A sample costs a real program this many interruptions of a loop, since it also copies a stack, and evicts the
/// program's data from the caches.
const SAMPLE_COST: f64 = 1.5;
/// The cost of a context switch, in interruptions: at any rate, and in addition where it sets the hardware's timer.
/// These were fitted to Redis under `perf record`, at rates from 15 to 999 Hz.
const SWITCH_COST: f64 = 0.05;
const TIMER_COST: f64 = 0.17;
/// A target that uses fewer cores than this has the budget of that many. It has time to spare, and few samples.
pub const LEAST_CORES: f64 = 0.25;
/// The target's activity is averaged over about this long.
const SMOOTHING: Nanos = Nanos::millis(3000);
/// A lower rate may leave this part of the CPU time without samples, if the rate changes this often.
const MOST_MISSED: f64 = 0.05;
const TIME_BETWEEN_CHANGES: Nanos = Nanos::millis(30_000);

/// What the target has done in some time.
#[derive(Clone, Copy, Default)]
pub struct TargetActivity {
    pub samples: u64,
    pub cpu: Nanos,
    /// The context switches at which its perf events were stopped and started.
    pub switches: u64,
    /// The threads that it has started, if each has sampling timers of its own.
    pub births: u64,
    /// The sampling timers of its running threads. Each counts its period by itself.
    pub timers: usize,
}

pub struct SlowdownModel {
    /// The time between two of the kernel's clock ticks, which are the timers that a sample's competes with.
    tick: Nanos,
    seconds_seen: f64,
    cores: f64,
    switches_per_second: f64,
    births_per_second: f64,
    timers: f64,
}

impl SlowdownModel {
    pub fn new(tick: Nanos) -> Self {
        Self {
            tick,
            seconds_seen: 0.0,
            cores: 0.0,
            switches_per_second: 0.0,
            births_per_second: 0.0,
            timers: 0.0,
        }
    }

    pub fn observe(&mut self, activity: TargetActivity, seconds: f64) {
        self.seconds_seen = (self.seconds_seen + seconds).min(SMOOTHING.seconds());
        let weight = (seconds / self.seconds_seen).min(1.0);
        for (average, value) in [
            (&mut self.cores, activity.cpu.seconds() / seconds),
            (&mut self.switches_per_second, activity.switches as f64 / seconds),
            (&mut self.births_per_second, activity.births as f64 / seconds),
            (&mut self.timers, activity.timers as f64),
        ] {
            *average += (value - *average) * weight;
        }
    }

    /// The cores that the target has used lately.
    pub fn cores(&self) -> f64 {
        self.cores
    }

    /// The part of a core that sampling at `frequency` costs the target.
    pub fn cost(&self, frequency: f64, interruption: Nanos) -> f64 {
        let sets_timer = (frequency * self.tick.seconds() / 2.0).min(1.0);
        let for_switches = self.switches_per_second * (SWITCH_COST + TIMER_COST * sets_timer);
        (self.cores * frequency * SAMPLE_COST + for_switches) * interruption.seconds()
    }

    /// Whether the samples at `frequency` would miss too much of the CPU time. A timer that is dropped takes its
    /// unfinished period with it, as happens to a thread's when it ends, and to all when the rate changes.
    pub fn would_miss_time(&self, frequency: f64) -> bool {
        let unfinished = 0.5 / frequency;
        let dropped_per_second = self.births_per_second + self.timers / TIME_BETWEEN_CHANGES.seconds();
        dropped_per_second * unfinished > self.cores * MOST_MISSED
    }

    /// The cost as a part of the target's own time.
    pub fn slowdown(&self, frequency: f64, interruption: Nanos) -> f64 {
        self.cost(frequency, interruption) / self.cores.max(LEAST_CORES)
    }
}
