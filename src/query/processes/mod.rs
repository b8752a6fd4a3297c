//! What belongs to whole processes: their titles, their memory, their use of the disk and their goroutines.

mod growth;
mod names;

use std::collections::BTreeMap;

pub use self::growth::{Growth, goroutine_count, goroutine_growth};
pub use self::names::{ThreadNames, program_names};
use crate::model::{Figure, Id, Nanos, Pid, ProcessState, Stat, Text, Usage};
use crate::query::Scope;

/// The states of one process, each with the time from which it holds, in order.
pub type StateHistory<'a> = Vec<(Nanos, &'a ProcessState)>;

/// The states of each process up to the end of `scope`. Of those before its start, only the last is kept.
pub fn state_histories<'a>(scope: &Scope<'a>) -> BTreeMap<Pid, StateHistory<'a>> {
    let recording = scope.recording;
    let mut histories = BTreeMap::<Pid, StateHistory>::new();
    for interval in recording.intervals.iter().take_while(|interval| interval.end <= scope.end()) {
        for (task, activity) in &interval.activity {
            let Some(state) = &activity.process else { continue };
            let history = histories.entry(recording.tasks[*task].pid).or_default();
            if interval.end <= scope.start() {
                history.clear();
            }
            history.push((interval.end.max(scope.start()), state));
        }
    }
    // The threads that were folded into `[other]` belong to no one process.
    histories.remove(&Pid(0));
    histories
}

pub struct ProcessFigures {
    pub pid: Pid,
    /// The title if there is one, or else the name of the main thread.
    pub name: Text,
    /// The resident size over the scope, and its part that is neither files nor shared.
    pub resident: Growth,
    pub anonymous: Growth,
    /// The bytes a second that the scope's threads of it read from storage, and write to it.
    pub disk_reads: Figure,
    pub disk_writes: Figure,
    pub has_ended: bool,
}

/// The processes that have a thread in `scope`, largest first. Those that ended before their size was read are left out.
pub fn processes(scope: &Scope) -> Vec<ProcessFigures> {
    #[derive(Default)]
    struct Threads {
        name: Option<Text>,
        usage: Usage,
        is_alive: bool,
    }
    let mut by_process = BTreeMap::<Pid, Threads>::new();
    for (id, task) in scope.recording.tasks.iter() {
        if !scope.includes(id) || task.end.is_some_and(|end| end < scope.start()) {
            continue;
        }
        let threads = by_process.entry(task.pid).or_default();
        threads.usage += &scope.usages()[id.index()];
        threads.is_alive |= task.end.is_none_or(|end| end > scope.end());
        if threads.name.is_none() || task.key.tid == task.pid.main_thread() {
            threads.name = Some(task.name.clone());
        }
    }
    let mut all = Vec::new();
    for (pid, history) in state_histories(scope) {
        let Some(threads) = by_process.remove(&pid) else { continue };
        let title = history.last().and_then(|(_, state)| state.title.clone());
        let growth = |read: fn(&ProcessState) -> u64| {
            Growth::new(
                history.iter().map(|&(time, state)| (time, read(state) as f64)).collect(),
                scope.end(),
            )
        };
        let rate = |stat| {
            Figure::ratio(threads.usage[stat] as f64, scope.length().seconds(), 1.0, "no time has passed")
        };
        all.push(ProcessFigures {
            pid,
            name: title.or(threads.name.clone()).unwrap_or_default(),
            resident: growth(|state| state.resident.bytes),
            anonymous: growth(|state| state.resident.anonymous_bytes),
            disk_reads: rate(Stat::DiskReadBytes),
            disk_writes: rate(Stat::DiskWrittenBytes),
            has_ended: !threads.is_alive,
        });
    }
    all.sort_by(|a, b| b.resident.last().total_cmp(&a.resident.last()));
    all
}
