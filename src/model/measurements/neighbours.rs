//! The other processes that ran on the target's CPUs while it was queued.

use std::cmp::Reverse;

use crate::model::{Nanos, Pid, Text};

const MAX_PROCESSES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Neighbour {
    pub pid: Pid,
    pub name: Text,
    /// This includes its children that have ended.
    pub cpu: Nanos,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Neighbours {
    /// For how long the other processes were measured.
    pub measured: Nanos,
    /// The busiest few, busiest first.
    pub processes: Vec<Neighbour>,
}

impl Neighbours {
    pub fn absorb(&mut self, other: &Self) {
        self.measured += other.measured;
        for theirs in &other.processes {
            match self.processes.iter_mut().find(|mine| mine.pid == theirs.pid && mine.name == theirs.name) {
                Some(mine) => mine.cpu += theirs.cpu,
                None => self.processes.push(theirs.clone()),
            }
        }
        self.keep_busiest();
    }

    pub fn keep_busiest(&mut self) {
        self.processes.sort_by_key(|process| (Reverse(process.cpu), process.pid));
        self.processes.truncate(MAX_PROCESSES);
    }

    /// A neighbour's CPU time, in percent of one core.
    pub fn percent(&self, neighbour: &Neighbour) -> f64 {
        neighbour.cpu.0 as f64 / self.measured.0.max(1) as f64 * 100.0
    }
}
