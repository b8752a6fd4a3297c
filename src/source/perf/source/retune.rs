//! Replaces the perf events when they should sample at another rate, or copy more or less of the stack.

use super::PerfSource;
use crate::model::{Ability, Capture, Nanos, PerfScope, Stat, Tid};
use crate::process::ProcessTable;
use crate::source::Context;
use crate::source::overhead::TargetActivity;
use crate::source::perf::coverage::UncoveredThreads;
use crate::source::perf::sample_cost;

/// With more threads, replacing every event would keep the rings undrained for too long to be worth a shorter copy.
const MAX_THREADS_TO_SHRINK: usize = 256;
/// Where new events would slow the target down, the rate is lowered only by a larger factor than this.
const NEEDLESS_RATE_DIVISOR: u32 = 2;
/// New events can add more to each context switch than a lower rate saves, if the target has this many in a second
/// of its CPU time.
const COSTLY_SWITCH_RATE: f64 = 50_000.0;

impl PerfSource {
    /// Events that a thread did not inherit make each of its context switches slower. Where those are very frequent,
    /// that can double a command's run time, which is far more than a shorter copy or a slightly lower rate saves.
    fn has_had_switch_storm(&self) -> bool {
        let is_short = self.switch_bucket.has_paused || self.switch_bucket.is_short();
        self.is_held && is_short && self.sampler.scope().is_none()
    }

    /// What samples should capture from now on, if that is worth new events.
    fn better_capture(&mut self, table: &ProcessTable) -> Option<Capture> {
        if let Some(mut needs) = self.hints.try_iter().last() {
            self.sampler.roots = std::mem::take(&mut needs.roots);
            self.needs = needs;
        }
        let capture = self.sampler.capture_sizer.better(self.needs.capture, self.needs.samples)?;
        let covered = table.living().filter(|(tid, _)| !self.uncovered.contains(*tid)).count();
        let are_too_many = UncoveredThreads::are_too_many(covered, self.sampler.descriptor_needs());
        let to_replace = if are_too_many { table.running().count() } else { covered };
        let is_quick = to_replace <= MAX_THREADS_TO_SHRINK || self.sampler.scope().is_some();
        let may_shrink = is_quick && !self.has_had_switch_storm();
        (may_shrink || self.sampler.capture_sizer.is_more(capture)).then_some(capture)
    }

    fn take_activity(&mut self, table: &ProcessTable) -> TargetActivity {
        let usage = std::mem::take(&mut self.usage);
        let births = std::mem::take(&mut self.births);
        let scope = self.sampler.scope_kind();
        let has_thread_events = scope == PerfScope::Threads;
        TargetActivity {
            samples: std::mem::take(&mut self.sampler.samples),
            cpu: Nanos(usage.cpu()),
            // Events on the CPUs run on through a context switch.
            switches: if scope == PerfScope::Cpus { 0 } else { usage[Stat::Switches] },
            births: if has_thread_events { births } else { 0 },
            timers: self.sampler.cpu_count() * if has_thread_events { table.running().count() } else { 1 },
        }
    }

    /// Charges the samples since the last call to the budget, and returns what the rate should be divided by, or
    /// `None` where new events would slow the target down more than that saves.
    fn affordable_rate_divisor(&mut self, context: &Context) -> Option<u32> {
        self.rate_limiter.measure_if_due(context.time, || {
            let measured = sample_cost::measure(context.access.gap(Ability::KernelStacks).is_none());
            match &measured {
                Ok(cost) => log::info!("a sample interrupts a thread for {} ns", cost.0),
                Err(error) => log::warn!("cannot measure what a sample costs: {error}"),
            }
            measured.ok()
        });
        let activity = self.take_activity(&context.table);
        let has_inherited_events = self.has_had_switch_storm() && self.rate_limiter.rate_divisor == 1;
        let would_lose =
            has_inherited_events && activity.switches as f64 >= COSTLY_SWITCH_RATE * activity.cpu.seconds();
        let divisor = self.rate_limiter.advise(activity, !would_lose, context.time);

        let elapsed = context.time - std::mem::replace(&mut self.tuned_at, context.time);
        let sampling_cost = Nanos((self.rate_limiter.cost_to_target() * elapsed.0 as f64) as u64);
        let other_cost = context.overhead.counters_cost + std::mem::take(&mut self.thread_event_cost);
        self.switch_bucket.set_other_cost(sampling_cost + other_cost);
        if let Some(cores) = self.rate_limiter.settled_cores() {
            self.switch_bucket.set_busy_cores(cores);
        }
        (!would_lose || divisor > NEEDLESS_RATE_DIVISOR).then_some(divisor)
    }

    /// Replaces the events if they should capture more or less, or sample at another rate.
    pub(super) fn retune(&mut self, context: &mut Context) {
        let capture = self.better_capture(&context.table);
        let current = self.rate_limiter.rate_divisor;
        let rate_divisor = self.affordable_rate_divisor(context).unwrap_or(current);
        let changes_rate = rate_divisor != current;
        if capture.is_none() && !changes_rate {
            return;
        }
        if !self.replace_events(capture, rate_divisor, &mut context.table) {
            log::warn!(
                "cannot replace the perf events, so they keep their rate and their size of stack copy"
            );
            if changes_rate {
                self.rate_limiter.give_up();
            }
            return;
        }
        if changes_rate {
            self.rate_limiter.rate_divisor = rate_divisor;
            let full = context.access.lowered_from.unwrap_or(context.access.frequency);
            context.access.frequency = full / rate_divisor;
            context.access.lowered_from = (rate_divisor > 1).then_some(full);
            context.report_access();
        }
        log::info!(
            "sampling at {} Hz, with {:?}",
            context.access.frequency,
            self.sampler.capture_sizer.current
        );
    }

    /// Among too many threads, only those that run get new events.
    fn replace_events(
        &mut self,
        capture: Option<Capture>,
        rate_divisor: u32,
        table: &mut ProcessTable,
    ) -> bool {
        let needs = self.sampler.descriptor_needs();
        let mut left_out = Vec::new();
        let is_replaced = self.sampler.replace(capture, rate_divisor, || {
            let mut threads = Vec::from_iter(table.scanner().all_threads().into_iter().map(|(_, tid)| tid));
            threads.retain(|&tid| !self.uncovered.contains(tid));
            let has_run = |tid: Tid| table.thread(tid).is_none_or(|thread| thread.has_run);
            if UncoveredThreads::are_too_many(threads.len(), needs) && threads.iter().copied().any(has_run) {
                left_out.extend(threads.extract_if(.., |&mut tid| !has_run(tid)));
            }
            threads
        });
        if is_replaced {
            for tid in left_out {
                self.uncovered.add(tid);
            }
        }
        is_replaced
    }
}
