//! What a recording says about itself: the target, the machine and what could be measured.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crate::model::{Caches, Nanos, Pid, Text, Tracer};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    /// The target's short name.
    pub name: Text,
    /// What the user calls this recording, and what they wrote about it.
    pub label: Text,
    pub note: Text,
    /// Of a launched command that ended by itself, and so ended the recording.
    pub exit_status: Option<i32>,
    /// The processes that were asked for; their children are not listed.
    pub pids: Vec<Pid>,
    /// The target's command line, with secrets redacted.
    pub command: Vec<Text>,
    /// Seconds since the Unix epoch.
    pub started: u64,
    /// The version of stalltop that recorded it.
    pub version: Text,
    pub machine: Machine,
    /// Options by their long name, with secrets redacted.
    pub settings: BTreeMap<Text, Text>,
    pub access: Access,
    /// The CPUs that the threads which last ran may run on.
    pub allowed_cpus: Vec<u32>,
    pub notices: Vec<Text>,
    /// Why each tracer that was asked for does not run.
    pub refusals: BTreeMap<Tracer, Text>,
    /// Present in a snapshot that `stalltop watch` has saved.
    pub trigger: Option<Trigger>,
}

/// Why `stalltop watch` has saved a snapshot. Times count from the start of that snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct Trigger {
    /// As `--on` takes it, or `signal`.
    pub name: Text,
    pub time: Nanos,
    /// The time that the snapshot opens on, if that is not all of it.
    pub moment: Option<(Nanos, Nanos)>,
    /// A sentence on what was seen, and the evidence of the first finding. Either may be empty.
    pub summary: Text,
    pub finding: Text,
}

impl Trigger {
    pub fn describe(&self) -> String {
        let finding = if self.finding.is_empty() { "No finding." } else { &self.finding };
        format!("{} {finding}", self.summary).trim_start().into()
    }
}

/// The last second of the year 9999, after which a date cannot be written.
const LAST_DATE: u64 = 253_402_300_799;

impl Meta {
    /// A time of the recording, in RFC 3339 and UTC.
    pub fn clock_time(&self, time: Nanos) -> String {
        let seconds = self.started.saturating_add(time.seconds().round() as u64).min(LAST_DATE);
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
    }

    /// The setting that marks a recording of every process.
    pub const ALL: &str = "all";

    /// Whether the target is every process that the user may see.
    pub fn is_of_all(&self) -> bool {
        self.settings.contains_key(&Self::ALL.into())
    }

    /// Another tool recorded it.
    pub fn is_imported(&self) -> bool {
        self.access.sampler == Sampler::Imported
    }

    pub fn is_same_run(&self, other: &Self) -> bool {
        !self.pids.is_empty()
            && (self.started, &self.pids, &self.machine.host)
                == (other.started, &other.pids, &other.machine.host)
    }

    /// Says that the rate has given way to the budget, if it has.
    pub fn rate_notice(&self) -> Option<String> {
        let Access { frequency, lowered_from, .. } = self.access;
        Some(format!(
            "sampling at {frequency} Hz instead of {}, to stay within --max-overhead",
            lowered_from?
        ))
    }

    /// The notices, and a sentence for each refusal and for what is held back.
    pub fn warnings(&self) -> Vec<String> {
        let refusals = self.refusals.iter().map(|(tracer, why)| format!("cannot {}: {why}", tracer.task()));
        let uncovered = match self.access.uncovered {
            (0, _) => None,
            (count, false) => Some(format!("{count} idle threads are not sampled until they run")),
            (count, true) => {
                Some(format!("{count} threads are not sampled: too few descriptors; run: ulimit -n 1048576"))
            }
        };
        self.notices
            .iter()
            .map(Text::to_string)
            .chain(uncovered)
            .chain(self.rate_notice())
            .chain(refusals)
            .collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Machine {
    pub host: Text,
    pub kernel: Text,
    pub arch: Text,
    pub cpu: Text,
    pub cpus: u32,
    /// The CPUs that are online. Empty if that is not known.
    pub topology: Vec<Cpu>,
    /// Absent in a recording whose samples were not judged by their addresses.
    pub caches: Option<Caches>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Cpu {
    pub number: u32,
    /// The lowest number among the CPUs that share its physical core.
    pub core: u32,
    /// Of NUMA.
    pub node: u32,
}

/// What stall counters count. Figures in different units cannot be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum StallUnit {
    /// In which a stage did nothing at all. Those of the front and the back end may overlap.
    #[default]
    Cycles,
    /// Chances to issue an operation, several in a cycle. Each is lost for one reason only.
    Slots,
}

impl StallUnit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cycles => "cycles",
            Self::Slots => "slots",
        }
    }
}

/// Where stacks come from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Sampler {
    #[default]
    None,
    CpuClock,
    /// Only in snapshots of version 0.1, which sampled cycles where it could and turned them into time.
    Cycles {
        per_second: u64,
    },
    Ptrace,
    /// Those of another tool, whose file was read.
    Imported,
}

impl Sampler {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::CpuClock => "cpu-clock",
            Self::Cycles { .. } => "cycles",
            Self::Ptrace => "ptrace",
            Self::Imported => "imported",
        }
    }

    pub fn is_perf(self) -> bool {
        matches!(self, Self::CpuClock | Self::Cycles { .. })
    }
}

/// What the perf events are opened on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum PerfScope {
    /// Each thread of the target, on each CPU.
    #[default]
    Threads,
    /// A cgroup that holds the target, on each CPU.
    Cgroup,
    /// Each CPU, whatever runs on it.
    Cpus,
}

impl PerfScope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Threads => "threads",
            Self::Cgroup => "cgroup",
            Self::Cpus => "cpus",
        }
    }
}

/// Something that a machine may or may not let stalltop measure, most important first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Ability {
    Stacks,
    KernelStacks,
    Switches,
    Counters,
    StallCounters,
    QueueTime,
    Migrations,
    WaitStacks,
    Wakeups,
}

impl Ability {
    /// Each with its key in files and JSON, and what to call it in a sentence.
    pub const ALL: [(Self, &'static str, &'static str); 9] = [
        (Self::Stacks, "stacks", "stacks"),
        (Self::KernelStacks, "kernel_stacks", "kernel stacks"),
        (Self::Switches, "switches", "wait histograms"),
        (Self::Counters, "counters", "IPC"),
        (Self::StallCounters, "stall_counters", "counted stalls"),
        (Self::QueueTime, "queue_time", "queued time"),
        (Self::Migrations, "migrations", "migrations"),
        (Self::WaitStacks, "wait_stacks", "stacks of waits"),
        (Self::Wakeups, "wakeups", "wake-up latency"),
    ];

    pub fn key(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn label(self) -> &'static str {
        Self::ALL[self as usize].2
    }
}

/// Why an ability is missing.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Limitation {
    pub reason: Text,
    /// A command that would bring it, if there is one.
    pub remedy: Option<Text>,
}

impl Limitation {
    pub fn new(reason: impl Into<Text>) -> Self {
        Self { reason: reason.into(), remedy: None }
    }

    /// For an error: the reason, and what to do.
    pub fn advice(&self) -> String {
        let remedy =
            self.remedy.as_ref().map_or("see: stalltop doctor".into(), |command| format!("run: {command}"));
        format!("{}; {remedy}", self.reason)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Access {
    pub sampler: Sampler,
    /// The scope of the newest events, if the sampler is perf.
    #[cfg_attr(test, serde(default))]
    pub perf_scope: PerfScope,
    /// Samples a second of CPU time.
    pub frequency: u32,
    /// The frequency that was asked for, while the budget holds it down.
    pub lowered_from: Option<u32>,
    /// Threads that have no events of perf's, and whether one that ran has had to go without.
    pub uncovered: (u32, bool),
    /// Sampled beside CPU time, because the user asked for it.
    pub event: Option<Text>,
    pub stall_unit: StallUnit,

    pub gaps: BTreeMap<Ability, Limitation>,
}

impl Access {
    pub fn gap(&self, ability: Ability) -> Option<&Limitation> {
        self.gaps.get(&ability)
    }

    /// `full`, `user` or `locked`; or `imported`, if that is not known.
    pub fn level(&self) -> &'static str {
        match self.gap(Ability::KernelStacks) {
            _ if self.sampler == Sampler::Imported => "imported",
            _ if !self.sampler.is_perf() => "locked",
            Some(_) => "user",
            None => "full",
        }
    }

    /// One sentence for each cause, most important first: what is missing, why, and what to run.
    pub fn explanations(&self) -> Vec<String> {
        if self.sampler == Sampler::Imported {
            return vec!["an imported file has stacks, but no waits, stalls or code".into()];
        }
        let mut causes: Vec<(&Limitation, Vec<&str>)> = Vec::new();
        for (ability, gap) in &self.gaps {
            match causes.iter_mut().find(|cause| cause.0 == gap) {
                Some(cause) => cause.1.push(ability.label()),
                None => causes.push((gap, vec![ability.label()])),
            }
        }
        let sentence = |(gap, labels): (&Limitation, Vec<&str>)| {
            let missing = match labels.split_last() {
                Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
                _ => labels.concat(),
            };
            let remedy = gap.remedy.as_ref().map(|command| format!("; run: {command}"));
            format!("no {missing}: {}{}", gap.reason, remedy.unwrap_or_default())
        };
        causes.into_iter().map(sentence).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ability_table_is_in_declaration_order() {
        assert!(Ability::ALL.iter().enumerate().all(|(at, row)| row.0 as usize == at));
    }

    #[test]
    fn gaps_with_one_cause_share_a_sentence() {
        let root = Limitation { reason: "needs root".into(), remedy: Some("sudo x".into()) };
        let gaps = [
            (Ability::Counters, Limitation::new("no PMU")),
            (Ability::StallCounters, Limitation::new("no PMU")),
            (Ability::KernelStacks, root),
        ];
        assert_eq!(
            Access { gaps: gaps.into(), ..Access::default() }.explanations(),
            ["no kernel stacks: needs root; run: sudo x", "no IPC or counted stalls: no PMU"]
        );
    }
}
