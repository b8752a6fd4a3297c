//! The rows of the machine view: processes or cgroups, filtered and sorted.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use crate::model::{Pid, Text};
use crate::process::machine::{Consumption, ProcessDescription, ProcessRow};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKey {
    Process(Pid),
    /// The path of a cgroup.
    Cgroup(Text),
}

pub struct Row<'a> {
    pub key: RowKey,
    /// For a cgroup, that of its busiest process.
    pub description: &'a ProcessDescription,
    pub consumption: Consumption,
    pub processes: usize,
}

/// The columns, in the order in which they stand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Field {
    Pid,
    Processes,
    User,
    #[default]
    Cpu,
    CpuBar,
    Queued,
    DiskWait,
    Memory,
    Reads,
    Writes,
    Threads,
    Name,
    Cgroup,
    Container,
    Command,
}

impl Row<'_> {
    /// What the user would call it.
    fn name(&self) -> &str {
        match &self.key {
            RowKey::Process(_) => &self.description.name,
            RowKey::Cgroup(path) => self.description.container.as_ref().unwrap_or(path),
        }
    }

    pub fn number(&self, field: Field) -> Option<f64> {
        let used = &self.consumption;
        match field {
            Field::Pid => {
                if let RowKey::Process(pid) = self.key {
                    Some(pid.0.into())
                } else {
                    None
                }
            }
            Field::Processes => Some(self.processes as f64),
            Field::Cpu | Field::CpuBar => used.cpu,
            Field::Queued => used.queued,
            Field::DiskWait => used.disk_wait,
            Field::Memory => Some(used.resident_bytes as f64),
            Field::Reads => used.reads,
            Field::Writes => used.writes,
            Field::Threads => Some(used.threads as f64),
            Field::User | Field::Name | Field::Cgroup | Field::Container | Field::Command => None,
        }
    }

    pub fn text(&self, field: Field) -> Option<&str> {
        let description = self.description;
        match field {
            Field::User => Some(&description.user),
            Field::Name => Some(&description.name),
            Field::Cgroup => Some(&description.cgroup),
            Field::Container => description.container.as_deref(),
            Field::Command => Some(&description.command),
            _ => None,
        }
    }

    /// Numbers fall and texts rise. Among equals the busiest comes first, and then the newest.
    fn compare(&self, other: &Self, field: Field) -> Ordering {
        let by_number =
            |field| other.number(field).unwrap_or(-1.0).total_cmp(&self.number(field).unwrap_or(-1.0));
        let [mine, theirs] = [self, other].map(|row| row.text(field).ok_or(()));
        mine.cmp(&theirs).then(by_number(field)).then(by_number(Field::Cpu)).then(other.key.cmp(&self.key))
    }
}

fn of_process(process: &ProcessRow) -> Row<'_> {
    let ProcessRow { pid, description, consumption } = process;
    Row { key: RowKey::Process(*pid), description, consumption: *consumption, processes: 1 }
}

fn of_cgroups(processes: &[ProcessRow]) -> Vec<Row<'_>> {
    let mut groups = BTreeMap::<&Text, Vec<&ProcessRow>>::new();
    for process in processes {
        groups.entry(&process.description.cgroup).or_default().push(process);
    }
    let mut rows = Vec::new();
    for (path, members) in groups {
        let mut consumption = Consumption::default();
        let mut busiest = members[0];
        for member in &members {
            consumption.add(&member.consumption);
            if (member.consumption.cpu, busiest.pid) > (busiest.consumption.cpu, member.pid) {
                busiest = member;
            }
        }
        let key = RowKey::Cgroup(path.clone());
        rows.push(Row { key, description: &busiest.description, consumption, processes: members.len() });
    }
    rows
}

pub fn all_rows(processes: &[ProcessRow], by_cgroup: bool) -> Vec<Row<'_>> {
    if by_cgroup { of_cgroups(processes) } else { processes.iter().map(of_process).collect() }
}

/// Sorts `rows`, and keeps those that match every word of `filter`. Those that match by name or id come first.
pub fn arrange(rows: &mut Vec<Row>, sort: Field, filter: &str) {
    rows.sort_by(|a, b| a.compare(b, sort));
    let filter = filter.to_lowercase();
    if filter.trim().is_empty() {
        return;
    }
    let has_all = |text: &str| {
        let text = text.to_lowercase();
        filter.split_whitespace().all(|word| text.contains(word))
    };
    let id = |row: &Row| match &row.key {
        RowKey::Process(pid) => pid.to_string(),
        RowKey::Cgroup(path) => path.to_string(),
    };
    rows.retain(|row| {
        let texts = [Field::User, Field::Name, Field::Container, Field::Command]
            .map(|field| row.text(field).unwrap_or(""));
        has_all(&format!("{} {}", id(row), texts.join(" ")))
    });
    rows.sort_by_cached_key(|row| (id(row) != filter, !has_all(row.name())));
}
