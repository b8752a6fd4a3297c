//! Chooses what the perf events are opened on, at the start and as the target changes.

use super::shared_scope::{SharedScope, may_share_events};
use super::thread_event_cost::{Assessment, ThreadActivity};
use crate::model::{Nanos, Pid};
use crate::process::ProcessTable;
use crate::process::cgroup::Cgroup;

/// Events on threads are assessed over at most about this long.
const WINDOW: Nanos = Nanos::SECOND;
/// A poll checks for this many of the running processes that they are still in the scope.
const CHECKS_PER_POLL: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PerfScopeChoice {
    /// On the target's threads, and as root on its cgroup if that is cheaper or sees more
    #[default]
    Auto,
    /// Only ever on the target's threads
    Threads,
    /// On the smallest cgroup that holds the target, or fail
    Cgroup,
}

/// The CPU time of a scope at some time.
struct ScopeReading {
    cgroup: Option<Cgroup>,
    time: Nanos,
    cpu: Nanos,
}

impl ScopeReading {
    fn of(scope: &SharedScope, time: Nanos) -> Option<Self> {
        Some(Self { cgroup: scope.cgroup().cloned(), time, cpu: scope.cpu_time()? })
    }
}

pub struct ScopeChooser {
    choice: PerfScopeChoice,
    may_share: bool,
    activity: ThreadActivity,
    window_start: Nanos,
    reading: Option<ScopeReading>,
    /// Shared events have been found no better in this window.
    has_declined: bool,
    /// The processes that have joined the target since the last poll.
    newcomers: Vec<Pid>,
    checks: usize,
}

impl ScopeChooser {
    pub fn new(choice: PerfScopeChoice, time: Nanos) -> Self {
        Self {
            choice,
            may_share: choice != PerfScopeChoice::Threads && may_share_events(),
            activity: ThreadActivity::default(),
            window_start: time,
            reading: None,
            has_declined: false,
            newcomers: Vec::new(),
            checks: 0,
        }
    }

    pub fn may_share(&self) -> bool {
        self.may_share
    }

    /// Opening shared events has failed, and would fail again.
    pub fn give_up(&mut self) {
        self.may_share = false;
    }

    /// The scope to start with, if that is not the threads. `is_large` says that the threads would have many events.
    pub fn first_scope(&mut self, processes: &[Pid], is_all: bool, is_large: bool) -> Option<SharedScope> {
        if !self.may_share {
            return None;
        } else if is_all {
            return Some(SharedScope::Cpus);
        }
        let scope = SharedScope::enclosing(processes)?;
        self.reading = ScopeReading::of(&scope, self.window_start);
        (self.choice == PerfScopeChoice::Cgroup || (is_large && scope.has_only(processes))).then_some(scope)
    }

    /// Adds `activity` to the window, and returns a scope to leave the threads for if that would be better.
    /// `assess` is given the activity and the length of the window.
    pub fn better_than_threads(
        &mut self,
        activity: &ThreadActivity,
        assess: impl FnOnce(ThreadActivity, Nanos) -> Assessment,
        table: &ProcessTable,
        time: Nanos,
    ) -> Option<SharedScope> {
        self.newcomers.clear();
        if !self.may_share || time <= self.window_start {
            return None;
        }
        self.activity.add(activity);
        let assessment = assess(self.activity, time - self.window_start);
        let has_declined = self.has_declined;
        if assessment.length >= WINDOW {
            self.activity = ThreadActivity::default();
            self.window_start = time;
            self.has_declined = false;
        }
        // A cgroup that was asked for was not there at the start if the target had no process then.
        let is_asked_for = self.choice == PerfScopeChoice::Cgroup;
        if !is_asked_for && (has_declined || !assessment.is_poor()) {
            return None;
        }
        let better = SharedScope::enclosing(&table.processes()).filter(|scope| {
            is_asked_for || self.cores_in(scope, time).is_some_and(|cores| assessment.favours_sharing(cores))
        });
        self.has_declined = better.is_none();
        better
    }

    /// How many cores have been in use in `scope` since it was last read, if it has been.
    fn cores_in(&mut self, scope: &SharedScope, time: Nanos) -> Option<f64> {
        let earlier = std::mem::replace(&mut self.reading, ScopeReading::of(scope, time))?;
        let now = self.reading.as_ref().filter(|now| now.cgroup == earlier.cgroup)?;
        Some((now.cpu - earlier.cpu).seconds() / (now.time - earlier.time).seconds())
    }

    pub fn note_newcomer(&mut self, pid: Pid) {
        self.newcomers.push(pid);
    }

    /// The scope to move to, if a process of the target has turned up outside of the `current` one.
    pub fn replacement(&mut self, current: &SharedScope, table: &ProcessTable) -> Option<SharedScope> {
        let mut suspects = std::mem::take(&mut self.newcomers);
        current.cgroup().filter(|_| self.may_share)?;
        let mut running = Vec::from_iter(table.running().map(|(_, thread)| thread.pid));
        running.sort_unstable();
        running.dedup();
        let in_turn = running.iter().cycle().skip(self.checks % running.len().max(1));
        suspects.extend(in_turn.take(CHECKS_PER_POLL.min(running.len())));
        self.checks = self.checks.wrapping_add(CHECKS_PER_POLL);
        suspects.into_iter().find(|&pid| current.lacks(pid))?;
        SharedScope::enclosing(&table.processes())
    }
}
