//! What each thread, process or pool did, as rates.

mod rates;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub use self::rates::{Rates, StallBasis};
use crate::model::{Id, Nanos, Pid, Task, TaskId, Text, Usage};
use crate::query::processes::ThreadNames;
use crate::query::scope::pool_name;
use crate::query::{Group, Scope, Stalls};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    #[default]
    Thread,
    Pool,
    Process,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GroupStats {
    pub group: Group,
    pub name: Text,
    /// The title of a process, or of the one whose main thread this is.
    pub title: Option<Text>,
    /// The process of the first member.
    pub pid: Pid,
    pub members: Vec<TaskId>,
    pub ended: bool,
    /// The CPU that the thread last ran on, if the group has a single thread.
    pub last_cpu: Option<u32>,
    pub rates: Rates,
}

impl GroupStats {
    /// The title if there is one, or else the name.
    pub fn label(&self) -> &Text {
        self.title.as_ref().unwrap_or(&self.name)
    }
}

/// A row for each group with a thread that lived during `scope`, busiest first.
pub fn rows(scope: &Scope, grouping: Grouping) -> Vec<GroupStats> {
    busy_rows(scope, grouping, 0.0)
}

/// The rows of the groups that used at least `percent` of a core, busiest first.
pub fn busy_rows(scope: &Scope, grouping: Grouping, percent: f64) -> Vec<GroupStats> {
    let tasks = &scope.recording.tasks;
    let usage = scope.usages();
    let stalls = scope.stalls_by_task();
    let least = scope.length().0 as f64 * percent / 100.0;
    let may_count = |id: TaskId| grouping != Grouping::Thread || usage[id.index()].cpu() as f64 >= least;
    let mut groups = BTreeMap::<Group, Vec<TaskId>>::new();
    // A thread's totals may be read a moment before it counts as started, or after it has ended.
    let was_there = |id: TaskId, task: &Task| {
        let is_born = task.key.start < scope.end() || task.key.start == Nanos::ZERO;
        is_born && task.end.is_none_or(|end| end >= scope.start()) || usage[id.index()].cpu() > 0
    };
    for (id, task) in
        tasks.iter().filter(|&(id, task)| scope.includes(id) && was_there(id, task) && may_count(id))
    {
        let group = match grouping {
            Grouping::Thread => Group::Thread(task.key),
            Grouping::Pool => Group::Pool(pool_name(&task.name)),
            Grouping::Process => Group::Process(task.pid),
        };
        groups.entry(group).or_default().push(id);
    }
    let names = ThreadNames::of(scope);
    let row = |(group, members): (Group, Vec<TaskId>)| {
        let mut total = Usage::default();
        let mut estimate = Stalls::default();
        let mut lived = Nanos::ZERO;
        for &id in &members {
            total += &usage[id.index()];
            estimate += stalls.get(&id).copied().unwrap_or_default();
            let end = tasks[id].end.map_or(scope.end(), |end| end.min(scope.end()));
            lived += end - tasks[id].key.start.max(scope.start());
        }
        let threads = || members.iter().map(|&id| &tasks[id]);
        let first =
            threads().find(|task| task.key.tid == task.pid.main_thread()).unwrap_or(&tasks[members[0]]);
        GroupStats {
            name: if let Group::Pool(name) = &group { name.clone() } else { first.name.clone() },
            title: names.title(first).filter(|_| grouping != Grouping::Pool),
            pid: first.pid,
            ended: threads().all(|task| task.end.is_some_and(|end| end <= scope.end())),
            last_cpu: first.last_cpu.filter(|_| members.len() == 1),
            rates: Rates::new(&total, estimate, scope.length(), lived, scope.recording),
            group,
            members,
        }
    };
    // Rows are large, so filter and sort the groups before building them.
    let cpu =
        |members: &[TaskId]| members.iter().map(|id| usage[id.index()].cpu()).fold(0, u64::saturating_add);
    let mut groups = Vec::from_iter(groups.into_iter().filter(|group| cpu(&group.1) as f64 >= least));
    groups.sort_by_cached_key(|group| Reverse(cpu(&group.1)));
    groups.into_iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Format;
    use crate::model::fixture::Fixture;
    use crate::query::Window;

    #[test]
    fn a_past_range_has_the_threads_and_shares_of_that_time() {
        let mut run = Fixture::new();
        let busy = run.thread(100, 100, "busy");
        for _ in 0..6 {
            run.spend(busy, "work", 400).tick();
        }
        run.thread(100, 101, "late");
        run.recorder.task_mut(busy).end = Some(Nanos::millis(3000));
        let recording = run.tick().finish();
        let rows = rows(&Scope::new(&recording, Window::Range(Nanos::ZERO, Nanos::SECOND)), Grouping::Thread);
        let seen: Vec<_> =
            rows.iter().map(|row| (&*row.name, row.rates.blocked.value(), row.ended)).collect();
        assert_eq!(seen, [("busy", Some(20.0), false)]);
    }

    #[test]
    fn groups_add_up_their_threads() {
        let recording = Fixture::server();
        let table = |grouping| {
            let describe = |row: &GroupStats| {
                format!("{} x{} {}", row.name, row.members.len(), row.rates.cpu.show(Format::Share))
            };
            rows(&Scope::whole(&recording), grouping).iter().map(describe).collect::<Vec<_>>()
        };
        assert_eq!(
            table(Grouping::Thread),
            ["worker-1 x1 72.0", "worker-2 x1 36.0", "flusher x1 7.9", "shop x1 0.0"]
        );
        assert_eq!(table(Grouping::Pool), ["worker-* x2 108", "flusher x1 7.9", "shop x1 0.0"]);
        assert_eq!(table(Grouping::Process), ["shop x3 108", "flusher x1 7.9"]);
    }
}
