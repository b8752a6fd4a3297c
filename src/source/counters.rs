//! Hardware counters, one group for each thread.

use std::hint::black_box;
use std::io;
use std::time::Duration;

use perf_event::events::{Event, Hardware};
use perf_event::{Builder, Counter, ReadFormat};

use crate::model::{Stat, Tid, Usage};
use crate::sys::clock;

/// The leader first. A group that does not fit loses members from the end.
const WANTED: [(Stat, Hardware); 4] = [
    (Stat::Cycles, Hardware::CPU_CYCLES),
    (Stat::Instructions, Hardware::INSTRUCTIONS),
    (Stat::BackendStalls, Hardware::STALLED_CYCLES_BACKEND),
    (Stat::FrontendStalls, Hardware::STALLED_CYCLES_FRONTEND),
];

/// Events that can be counted together on this machine.
#[derive(Clone)]
pub struct CounterSet<E = Hardware> {
    events: Vec<(Stat, E)>,
    kernel: bool,
}

pub struct CounterGroup {
    members: Vec<(Stat, Counter)>,
    counts: Usage,
    enabled: Duration,
    running: Duration,
}

/// Keeps this thread busy in user mode for `cpu_time`.
pub fn spin(cpu_time: Duration) {
    let start = clock::thread_cpu();
    while clock::thread_cpu() - start < cpu_time {
        black_box((0..20_000_u64).fold(1_u64, |sum, step| black_box(sum.wrapping_mul(31) ^ step)));
    }
}

/// Finds the counters that really count, and the clock rate. In a guest they may open and stay 0.
pub fn trial(kernel: bool) -> Result<(CounterSet, u64), &'static str> {
    let opens = |&(_, event): &(Stat, Hardware)| Builder::new(event).exclude_kernel(!kernel).build().is_ok();
    if !WANTED[..2].iter().all(opens) {
        return Err("this machine has no hardware counters");
    }
    let mut set = CounterSet { events: WANTED.into_iter().filter(opens).collect(), kernel };
    while set.events.len() >= 2 {
        if let Ok(mut group) = set.open(Tid(0)) {
            // A guest's first use of its counters can take the host many milliseconds.
            group.read();
            let start = clock::thread_cpu();
            spin(Duration::from_millis(4));
            let (usage, seconds) = (group.read(), (clock::thread_cpu() - start).as_secs_f64());
            if usage[Stat::Cycles] > 0 && usage[Stat::Instructions] > 0 {
                return Ok((set, (usage[Stat::Cycles] as f64 / seconds) as u64));
            }
        }
        set.events.pop();
    }
    Err("this machine's hardware counters stay at zero")
}

impl<E: Event + Copy> CounterSet<E> {
    pub fn counts_stalls(&self) -> bool {
        self.events.len() > 2
    }

    pub fn descriptors(&self) -> usize {
        self.events.len()
    }

    /// Starts counting `tid`, or the calling thread if that is 0.
    pub fn open(&self, tid: Tid) -> io::Result<CounterGroup> {
        let mut members: Vec<(Stat, Counter)> = Vec::new();
        for &(stat, event) in &self.events {
            let mut builder = Builder::new(event);
            let format = ReadFormat::GROUP | ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
            builder.observe_pid(tid.0).exclude_kernel(!self.kernel).read_format(format);
            let counter = match members.first_mut() {
                Some((_, leader)) => builder.enabled(true).build_with_group(leader)?,
                None => builder.build()?,
            };
            members.push((stat, counter));
        }
        members.first_mut().map_or(Ok(()), |(_, leader)| leader.enable())?;
        Ok(CounterGroup {
            members,
            counts: Usage::default(),
            enabled: Duration::ZERO,
            running: Duration::ZERO,
        })
    }
}

impl CounterGroup {
    /// The counts since the last read, scaled up if the group had to take turns with others.
    pub fn read(&mut self) -> Usage {
        let Some(Ok(data)) = self.members.first_mut().map(|(_, leader)| leader.read_group()) else {
            return Usage::default();
        };
        let mut counts = Usage::default();
        for (stat, counter) in &self.members {
            counts[*stat] = data.get(counter).map_or(0, |entry| entry.value());
        }
        let (enabled, running) =
            (data.time_enabled().unwrap_or_default(), data.time_running().unwrap_or_default());
        let ran = running.saturating_sub(self.running);
        if ran.is_zero() {
            return Usage::default();
        }
        let scale = enabled.saturating_sub(self.enabled).div_duration_f64(ran);
        let delta = counts.since(&self.counts);
        (self.counts, self.enabled, self.running) = (counts, enabled, running);
        Usage(delta.0.map(|count| (count as f64 * scale) as u64))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use perf_event::events::Software;

    use super::*;

    /// Software events stand in for hardware ones, so that this runs on any machine.
    #[test]
    fn a_group_gives_each_members_count_since_the_last_read() {
        let events =
            vec![(Stat::Cycles, Software::TASK_CLOCK), (Stat::Instructions, Software::PAGE_FAULTS_MAJ)];
        let Ok(mut group) = CounterSet { events, kernel: false }.open(Tid(0)) else {
            return drop(writeln!(io::stderr(), "skipped: perf events are refused here"));
        };
        spin(Duration::from_millis(20));
        let first = group.read();
        assert!(first[Stat::Cycles] >= 19_000_000 && first[Stat::Instructions] < 1000, "{first:?}");
        let total = group.counts[Stat::Cycles];
        assert_eq!(group.read()[Stat::Cycles], group.counts[Stat::Cycles] - total);
    }
}
