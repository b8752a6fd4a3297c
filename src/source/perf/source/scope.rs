//! Moves the perf events from the target's threads to a shared scope, or closes them at times where that is not to
//! be had and they cost too much.

use super::PerfSource;
use crate::model::Nanos;
use crate::source::overhead::TokenBucket;
use crate::source::perf::coverage::UncoveredThreads;
use crate::source::perf::shared_scope::SharedScope;
use crate::source::perf::thread_event_cost::Assessment;
use crate::source::{Context, now};

/// The bucket of the threads' events counts their cost in these.
const COST_UNIT: Nanos = Nanos(1000);
/// They may spend the budget of this long at once, so that starting a pool of threads pauses nothing.
const BURST: Nanos = Nanos::millis(10_000);

const CLOSED_AT_TIMES: &str = "sampling pauses at times, and that CPU time is under [unsampled]: on this many CPUs, perf events make the target's context switches and new threads too slow for --max-overhead";

pub fn thread_event_bucket(max_overhead: f64) -> TokenBucket {
    TokenBucket::new(max_overhead, COST_UNIT, BURST, now())
}

impl PerfSource {
    /// Leaves the events on the threads, moves them to a shared scope, or closes them for now.
    pub(super) fn assess_thread_events(&mut self, context: &mut Context) {
        if self.sampler.scope().is_some() {
            return;
        }
        let activity = self.meter.take();
        let events_per_thread = self.sampler.events_per_thread();
        let assess = |activity, length| Assessment {
            activity,
            length,
            events_per_thread,
            frequency: context.access.frequency,
            budget: self.max_overhead / 100.0,
            lacks_descriptors: self.uncovered.is_starved(),
        };
        if let Some(scope) = self.chooser.better_than_threads(&activity, assess, &context.table, context.time)
        {
            let has_missed_records = !self.uncovered.is_empty();
            if self.move_to(scope, context) {
                if has_missed_records {
                    self.report_all_mappings(context);
                }
                return;
            }
        }
        let cost = activity.cost(events_per_thread);
        self.thread_event_cost += cost;
        self.thread_event_bucket.charge(cost.0 / COST_UNIT.0, 1, context.time);
        if self.thread_event_bucket.is_paused && !self.are_closed {
            self.close_thread_events(context);
        }
    }

    fn close_thread_events(&mut self, context: &mut Context) {
        self.sampler.close_thread_events();
        self.are_closed = true;
        for (tid, _) in context.table.living() {
            self.uncovered.add(tid);
        }
        context.notice(CLOSED_AT_TIMES);
    }

    /// Lets the threads that run get events again, once their cost has been paid.
    pub(super) fn resume_thread_events(&mut self) {
        if self.are_closed && !self.thread_event_bucket.is_paused {
            self.are_closed = false;
            self.sampler.forget_closed_events();
        }
    }

    /// Moves shared events to another cgroup, if the target has left theirs.
    pub(super) fn follow_out_of_scope(&mut self, context: &mut Context) {
        let Some(current) = self.sampler.scope().filter(|_| !self.has_just_moved) else { return };
        let Some(scope) = self.chooser.replacement(current, &context.table) else { return };
        if self.move_to(scope, context) {
            self.report_all_mappings(context);
        } else {
            context
                .notice("some processes are not sampled: they have left the cgroup that has the perf events");
        }
    }

    fn move_to(&mut self, scope: SharedScope, context: &mut Context) -> bool {
        if self.sampler.move_to(scope).is_err() {
            self.chooser.give_up();
            return false;
        }
        self.has_just_moved = true;
        self.are_closed = false;
        self.uncovered = UncoveredThreads::default();
        context.table.sees_other_processes = true;
        context.access.perf_scope = self.sampler.scope_kind();
        context.report_access();
        true
    }
}
