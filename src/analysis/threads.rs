//! What each thread, process or pool did, as rates.

use std::collections::BTreeMap;

use super::scope::pool_name;
use super::{Group, Scope};
use crate::model::{Ability, Access, Figure, Id, Nanos, Pid, Stat, TaskId, Text, Usage};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    #[default]
    Thread,
    Pool,
    Process,
}

/// Times are percentages of one core over the whole scope; counts are per second.
#[derive(Clone, Debug, PartialEq)]
pub struct Rates {
    pub cpu: Figure,
    pub user: Figure,
    pub system: Figure,
    pub queued: Figure,
    pub blocked: Figure,
    pub switches: Figure,
    pub migrations: Figure,
    pub faults: Figure,
    pub major_faults: Figure,
    /// Nanoseconds queued for each turn on a CPU.
    pub mean_wait: Figure,
    pub cycles: Figure,
    pub instructions: Figure,
    pub ipc: Figure,
    /// The larger of the two below, in percent of cycles. They overlap, so they are never added.
    pub stalled: Figure,
    pub frontend: Figure,
    pub backend: Figure,
}

impl Rates {
    /// `lived` is the time that the threads existed within `length`, summed.
    pub fn new(usage: &Usage, length: Nanos, lived: Nanos, access: &Access) -> Self {
        let stat = |stat: Stat| usage[stat] as f64;
        let per_second = |count: f64| Figure::ratio(count, length.seconds(), 1.0, "nothing is recorded yet");
        let percent = |nanos: f64| per_second(nanos / 1e7);
        let needing = |ability, figure: Figure| {
            access.gap(ability).map_or(figure, |gap| Figure::Absent(gap.reason.clone()))
        };

        let cpu = usage.cpu() as f64;
        // Ticks give only the proportion. The total is known far better.
        let ticks = stat(Stat::User) + stat(Stat::System);
        let part = |mode: Stat| match ticks {
            0.0 if cpu > 0.0 => Figure::absent("it ran for less than a clock tick that was read"),
            _ => percent(cpu * stat(mode) / ticks.max(1.0)),
        };
        let inferred = stat(Stat::CpuInferred) > cpu / 100.0;
        let counted = |count: Stat, figure: Figure| match usage[count] {
            0 if cpu > 0.0 => needing(Ability::Counters, Figure::absent("the counter did not count")),
            _ => needing(Ability::Counters, figure),
        };
        let of_cycles = |count: Stat, scale| {
            counted(count, Figure::ratio(stat(count), stat(Stat::Cycles), scale, "it did not run"))
        };
        let [frontend, backend] = [Stat::FrontendStalls, Stat::BackendStalls]
            .map(|s| needing(Ability::StallCounters, of_cycles(s, 100.0)));
        Self {
            cpu: percent(cpu).estimated_if(inferred),
            user: part(Stat::User).estimated_if(inferred),
            system: part(Stat::System).estimated_if(inferred),
            queued: needing(Ability::QueueTime, percent(stat(Stat::Queued))),
            blocked: needing(
                Ability::QueueTime,
                percent((lived.0 as f64 - cpu - stat(Stat::Queued)).max(0.0)),
            ),
            switches: per_second(stat(Stat::Switches)),
            migrations: needing(Ability::Migrations, per_second(stat(Stat::Migrations))),
            faults: per_second(stat(Stat::MinorFaults) + stat(Stat::MajorFaults)),
            major_faults: per_second(stat(Stat::MajorFaults)),
            mean_wait: needing(
                Ability::QueueTime,
                Figure::ratio(stat(Stat::Queued), stat(Stat::Switches), 1.0, "no thread woke"),
            ),
            cycles: counted(Stat::Cycles, per_second(stat(Stat::Cycles))),
            instructions: counted(Stat::Instructions, per_second(stat(Stat::Instructions))),
            ipc: of_cycles(Stat::Instructions, 1.0),
            // The front end alone would make a thread that waits for memory look healthy.
            stalled: if frontend.value() > backend.value() && backend.value().is_some() {
                frontend.clone()
            } else {
                backend.clone()
            },
            frontend,
            backend,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub group: Group,
    pub name: Text,
    /// Of the first member.
    pub pid: Pid,
    pub members: Vec<TaskId>,
    pub ended: bool,
    /// Of a single thread.
    pub last_cpu: Option<u32>,
    pub rates: Rates,
}

/// A row for each group with a thread that lived during `scope`, busiest first.
pub fn rows(scope: &Scope, grouping: Grouping) -> Vec<Row> {
    let tasks = &scope.recording.tasks;
    let mut usage = vec![Usage::default(); tasks.len()];
    for (task, activity) in scope.activity() {
        usage[task.index()] += &activity.usage;
    }
    let mut groups = BTreeMap::<Group, Vec<TaskId>>::new();
    for (id, task) in tasks
        .iter()
        .filter(|&(id, task)| scope.includes(id) && task.end.is_none_or(|end| end >= scope.start()))
    {
        let group = match grouping {
            Grouping::Thread => Group::Thread(task.key),
            Grouping::Pool => Group::Pool(pool_name(&task.name)),
            Grouping::Process => Group::Process(task.pid),
        };
        groups.entry(group).or_default().push(id);
    }
    let row = |(group, members): (Group, Vec<TaskId>)| {
        let (mut total, mut lived) = (Usage::default(), Nanos::ZERO);
        for &id in &members {
            total += &usage[id.index()];
            lived += tasks[id].end.unwrap_or(scope.end()) - tasks[id].key.start.max(scope.start());
        }
        let threads = || members.iter().map(|&id| &tasks[id]);
        let first =
            threads().find(|task| task.key.tid == task.pid.main_thread()).unwrap_or(&tasks[members[0]]);
        Row {
            name: if let Group::Pool(name) = &group { name.clone() } else { first.name.clone() },
            pid: first.pid,
            ended: threads().all(|task| task.end.is_some()),
            last_cpu: first.last_cpu.filter(|_| members.len() == 1),
            rates: Rates::new(&total, scope.length(), lived, &scope.recording.meta.access),
            group,
            members,
        }
    };
    let mut rows: Vec<Row> = groups.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.rates.cpu.value().unwrap_or(0.0).total_cmp(&a.rates.cpu.value().unwrap_or(0.0)));
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Window;
    use crate::model::Format;
    use crate::model::fixture::Fixture;

    #[test]
    fn groups_add_up_their_threads() {
        let recording = Fixture::server();
        let table = |grouping| {
            let describe = |row: &Row| {
                format!("{} x{} {}", row.name, row.members.len(), row.rates.cpu.show(Format::Share))
            };
            rows(&Scope::new(&recording, Window::Whole), grouping).iter().map(describe).collect::<Vec<_>>()
        };
        assert_eq!(
            table(Grouping::Thread),
            ["worker-1 x1 72.0", "worker-2 x1 36.0", "flusher x1 7.9", "shop x1 0.0"]
        );
        assert_eq!(table(Grouping::Pool), ["worker-* x2 108", "flusher x1 7.9", "shop x1 0.0"]);
        assert_eq!(table(Grouping::Process), ["shop x3 108", "flusher x1 7.9"]);
    }

    #[test]
    fn a_counter_that_stays_at_zero_is_absent() {
        let mut usage = Usage::default();
        for (stat, value) in [
            (Stat::Cpu, 500_000_000),
            (Stat::Cycles, 1000),
            (Stat::Instructions, 400),
            (Stat::FrontendStalls, 50),
        ] {
            usage[stat] = value;
        }
        let rates = |usage: &Usage| Rates::new(usage, Nanos::SECOND, Nanos::SECOND, &Access::default());
        let partial = rates(&usage);
        assert_eq!(
            [&partial.ipc, &partial.frontend, &partial.blocked].map(Figure::value),
            [0.4, 5.0, 50.0].map(Some)
        );
        assert_eq!(partial.stalled, Figure::absent("the counter did not count"));
        usage[Stat::BackendStalls] = 700;
        assert_eq!(rates(&usage).stalled, Figure::Measured(70.0));
    }
}
