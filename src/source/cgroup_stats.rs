//! Reads the target's CPU quota, throttling, pressure (PSI) and memory from its cgroups, and the
//! machine's steal and idle time.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::{CpuTime, FromReadSI, KernelStats};
use rustc_hash::FxHashMap;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::proc_files::machine::online_cpus;
use super::{Context, Source};
use crate::model::{CgroupStats, Delay, Delays, Nanos, Observation, Pid, Tid};
use crate::process::ProcessTable;
use crate::process::cgroup::{Cgroup, Hierarchy, Memberships};
use crate::process::machine::stall_time;
use crate::process::proc;

/// Version 1 writes "no limit" as a huge number.
const NO_LIMIT: u64 = 1 << 60;
/// Limits seldom change, and looking for them reads two files in every group. So that is done at one read in this many.
const READS_PER_SEARCH: u32 = 8;

/// At most this many of the groups below the target's are searched for a quota.
const MAX_SUBGROUPS: usize = 256;

struct Limit {
    value: u64,
    /// The folder of the group that has the limit.
    folder: PathBuf,
}

#[derive(Default)]
pub struct CgroupStatsReader {
    /// For each hierarchy, the target's group and then its ancestors, whose limits apply too.
    groups: Vec<Vec<PathBuf>>,
    /// The target, if that is a whole cgroup. The groups below it then belong to it too.
    whole_group: Option<Cgroup>,
    /// The process whose groups are read, and its memberships when they were found.
    member: Option<(Pid, Memberships)>,
    proc: PathBuf,
    contained: bool,
    /// The tightest limits among the target's groups and their ancestors.
    quota: Option<Limit>,
    memory_limit: Option<Limit>,
    /// Each group that has a quota, with the total time for which it has been throttled.
    throttled: FxHashMap<PathBuf, Option<Nanos>>,
    reads: u32,
    totals: Delays,
    /// Each CPU's times at the last read.
    cpu_times: CpuTimes,
}

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

fn number(folder: &Path, file: &str) -> Option<u64> {
    read(folder, file).trim().parse().ok()
}

/// The first number after `key`.
fn number_after(text: &str, key: &str) -> Option<u64> {
    text.split_once(key)?.1.split_whitespace().next()?.parse().ok()
}

/// A group's CPU quota, in thousandths of a core.
fn quota(folder: &Path) -> Option<u64> {
    let unified = read(folder, "cpu.max");
    let (quota, period) = match unified.trim().split_once(' ') {
        Some((quota, period)) => (quota.parse().ok()?, period.parse().ok()?),
        None => (number(folder, "cpu.cfs_quota_us")?, number(folder, "cpu.cfs_period_us")?),
    };
    quota.saturating_mul(1000).checked_div(period)
}

fn throttled(folder: &Path) -> Option<Nanos> {
    let stat = read(folder, "cpu.stat");
    number_after(&stat, "throttled_usec")
        .map(|micros| micros * 1000)
        .or(number_after(&stat, "throttled_time"))
        .map(Nanos)
}

fn memory_limit(folder: &Path) -> Option<u64> {
    number(folder, "memory.max")
        .or_else(|| number(folder, "memory.limit_in_bytes"))
        .filter(|&limit| limit < NO_LIMIT)
}

/// The times in /proc/stat, by the number of their CPU.
#[derive(Default)]
struct CpuTimes(Vec<(u32, CpuTime)>);

impl CpuTimes {
    /// /proc/stat has a line for each of the `online` CPUs, whose numbers may have gaps, and procfs drops those numbers.
    fn parse(stat: &str, online: Vec<usize>) -> Self {
        let Ok(stats) = KernelStats::from_read(stat.as_bytes(), procfs::current_system_info()) else {
            return Self::default();
        };
        let count = stats.cpu_time.len();
        let numbers = if online.len() == count { online } else { (0..count).collect() };
        Self(numbers.into_iter().map(|cpu| cpu as u32).zip(stats.cpu_time).collect())
    }

    fn mean(ticks: Vec<u64>) -> Option<Nanos> {
        proc::ticks(ticks.iter().sum()).0.checked_div(ticks.len() as u64).map(Nanos)
    }

    fn mean_steal(&self) -> Option<Nanos> {
        Self::mean(self.0.iter().filter_map(|(_, time)| time.steal).collect())
    }

    fn mean_idle(&self, cpus: &[u32]) -> Option<Nanos> {
        let times = self.0.iter().filter(|(cpu, _)| cpus.contains(cpu));
        Self::mean(times.filter_map(|(_, time)| Some(time.idle + time.iowait?)).collect())
    }
}

impl CgroupStatsReader {
    /// Reads `group` if that is the target, and otherwise the groups that `pid` is in.
    pub fn new(group: Option<&Cgroup>, pid: Option<Pid>) -> Self {
        let hierarchies = Hierarchy::all();
        let memberships = pid.map(Memberships::of).unwrap_or_default();
        let path = group
            .and_then(|group| hierarchies.iter().find_map(|it| group.folder.strip_prefix(&it.mount).ok()));
        let lineage = |hierarchy: &Hierarchy| {
            let same_path = path.map(|path| hierarchy.mount.join(path)).filter(|folder| folder.is_dir());
            let folder = same_path.or_else(|| hierarchy.folder_of(&memberships))?;
            Some(
                folder
                    .ancestors()
                    .take_while(|folder| folder.starts_with(&hierarchy.mount))
                    .map(PathBuf::from)
                    .collect(),
            )
        };
        let contained = group.is_some() || memberships.container().is_some();
        let mut reader = Self {
            groups: hierarchies.iter().filter_map(lineage).collect(),
            whole_group: group.cloned(),
            member: pid.filter(|_| group.is_none()).map(|pid| (pid, memberships.clone())),
            proc: "/proc".into(),
            contained,
            ..Self::default()
        };
        // Most of version 1's hierarchies have none of the files.
        reader
            .groups
            .retain(|lineage| ["cpu.stat", "memory.stat"].iter().any(|file| lineage[0].join(file).exists()));
        reader.read(&[]);
        reader.log_findings();
        reader
    }

    fn log_findings(&self) {
        if self.groups.is_empty() {
            log::info!("found no cgroup of the target with CPU or memory statistics");
        }
        for lineage in &self.groups {
            log::info!("reading the statistics of cgroup {}", lineage[0].display());
        }
        if let Some(Limit { value, folder }) = &self.quota {
            log::info!("cgroup {} has a quota of {value} thousandths of a core", folder.display());
        }
        if let Some(Limit { value, folder }) = &self.memory_limit {
            log::info!("cgroup {} has a memory limit of {value} bytes", folder.display());
        }
    }

    fn tightest(&self, limit: fn(&Path) -> Option<u64>) -> Option<Limit> {
        let limit_of = |folder: &PathBuf| Some(Limit { value: limit(folder)?, folder: folder.clone() });
        self.groups.iter().flatten().filter_map(limit_of).min_by_key(|limit| limit.value)
    }

    /// The groups below the target's, if the target is a whole group.
    fn subgroups(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        let mut unlisted = Vec::from_iter(
            self.groups.iter().filter(|_| self.whole_group.is_some()).map(|lineage| lineage[0].clone()),
        );
        while let Some(folder) = unlisted.pop().filter(|_| found.len() < MAX_SUBGROUPS) {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    found.push(entry.path());
                    unlisted.push(entry.path());
                }
            }
        }
        found
    }

    fn search_limits(&mut self) {
        self.quota = self.tightest(quota);
        self.memory_limit = self.tightest(memory_limit);
        let groups = self.groups.iter().flatten().cloned().chain(self.subgroups());
        let with_total = |folder: PathBuf| {
            let total = self.throttled.get(&folder).copied().flatten();
            (folder, total)
        };
        self.throttled = groups.filter(|folder| quota(folder).is_some()).map(with_total).collect();
    }

    /// The longest time since the last read for which any quota throttled the target. Each group counts only the
    /// throttling by its own quota, and which of two equal quotas runs out first is chance.
    fn read_throttled(&mut self) -> Option<Nanos> {
        let since_last = |(folder, total): (&PathBuf, &mut Option<Nanos>)| {
            let before = std::mem::replace(total, throttled(folder));
            Some((*total)? - before?)
        };
        self.throttled.iter_mut().filter_map(since_last).max()
    }

    /// Starts over if the process has moved to other groups, as `systemd-run` and `cgexec` make it do.
    fn follow_member(&mut self) {
        let Some((pid, before)) = &self.member else { return };
        let now = Memberships::of(*pid);
        if !now.is_empty() && now != *before && proc::stat(*pid).is_ok_and(|stat| proc::is_alive(&stat)) {
            *self = Self::new(None, Some(*pid));
        }
    }

    /// The delays in the result are those since the last read. `allowed` are the CPUs that the target may use.
    pub fn read(&mut self, allowed: &[u32]) -> CgroupStats {
        // A launched command moves to another cgroup at once or not at all, so the first reads all check for that.
        if self.reads > 0 && (self.reads < READS_PER_SEARCH || self.reads.is_multiple_of(READS_PER_SEARCH)) {
            self.follow_member();
        }
        if self.reads.is_multiple_of(READS_PER_SEARCH) {
            self.search_limits();
        }
        let throttled = self.read_throttled();
        self.reads = self.reads.wrapping_add(1);
        let own = || self.groups.iter().map(|lineage| lineage[0].as_path());
        let limited_group = self.memory_limit.as_ref().map(|limit| limit.folder.as_path());
        let usage =
            |folder| number(folder, "memory.current").or_else(|| number(folder, "memory.usage_in_bytes"));
        let pressure = |resource: &str| {
            let files = own().map(|folder| read(folder, &format!("{resource}.pressure")));
            let mut files =
                files.chain(std::iter::once_with(|| read(&self.proc, &format!("pressure/{resource}"))));
            files.find_map(|text| stall_time(&text))
        };
        let cpu_times = CpuTimes::parse(&read(&self.proc, "stat"), online_cpus());
        let mut totals = Delays::default();
        for (delay, total) in [
            (Delay::Steal, cpu_times.mean_steal()),
            (Delay::Idle, cpu_times.mean_idle(allowed)),
            (Delay::CpuPressure, pressure("cpu")),
            (Delay::MemoryPressure, pressure("memory")),
            (Delay::IoPressure, pressure("io")),
        ] {
            totals[delay as usize] = total;
        }
        // Other CPUs may have been allowed at the last read, so the idle time then is worked out again
        // for the current ones.
        let mut before = self.totals;
        before[Delay::Idle as usize] = self.cpu_times.mean_idle(allowed);
        let mut cgroup = CgroupStats {
            contained: self.contained,
            quota: self.quota.as_ref().map(|limit| limit.value),
            memory: limited_group.into_iter().chain(own()).find_map(usage),
            memory_limit: self.memory_limit.as_ref().map(|limit| limit.value),
            delays: std::array::from_fn(|at| Some(totals[at]? - before[at]?)),
        };
        cgroup.delays[Delay::Throttled as usize] = throttled;
        self.totals = totals;
        self.cpu_times = cpu_times;
        cgroup
    }
}

/// The CPUs that any of the threads which ran before this poll may use.
fn allowed_cpus(table: &ProcessTable) -> Vec<u32> {
    let affinity = |tid: Tid| sched_getaffinity(rustix::process::Pid::from_raw(tid.0)).ok();
    let mut sets: Vec<CpuSet> = table.running().filter_map(|(tid, _)| affinity(tid)).collect();
    sets.dedup();
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| sets.iter().any(|set| set.is_set(cpu)));
    allowed.map(|cpu| cpu as u32).collect()
}

impl Source for CgroupStatsReader {
    fn poll(&mut self, context: &mut Context) {
        let scanner = context.table.scanner();
        if let Some(successor) = scanner.cgroup().filter(|&group| self.whole_group.as_ref() != Some(group)) {
            *self = Self::new(Some(successor), successor.members().first().copied());
        }
        let allowed = allowed_cpus(&context.table);
        context.report(Observation::CgroupStats(self.read(&allowed).into()));
        if !allowed.is_empty() {
            context.report(Observation::Allowed(allowed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads twice, with `N` in each file 0 and then 1. The target's group is `pod/app`.
    fn cgroup(files: &[(&str, &str)]) -> CgroupStats {
        let root = tempfile::tempdir().unwrap();
        let groups = vec![["pod/app", "pod"].map(|group| root.path().join(group)).into()];
        let mut reader = CgroupStatsReader {
            groups,
            whole_group: Some(Cgroup { folder: root.path().join("pod/app") }),
            proc: root.path().into(),
            contained: true,
            ..Default::default()
        };
        ["0", "1"].map(|round| {
            for (name, text) in files {
                fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
                fs::write(root.path().join(name), text.replace('N', round)).unwrap();
            }
            reader.read(&[0])
        })[1]
    }

    #[test]
    fn version_2_is_read_up_to_the_tightest_limit() {
        let found = cgroup(&[
            ("pod/app/cpu.max", "max 100000\n"),
            ("pod/cpu.max", "50000 100000\n"),
            ("pod/cpu.stat", "nr_throttled 9\nthrottled_usec 5N000\n"),
            ("pod/app/memory.max", "4096\n"),
            ("pod/app/memory.current", "1024\n"),
            ("pod/memory.max", "8192\n"),
            (
                "pod/app/cpu.pressure",
                "some avg10=0.00 avg60=0.00 avg300=0.00 total=7N00\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=0\n",
            ),
        ]);
        assert_eq!((found.quota, found.memory, found.memory_limit), (Some(500), Some(1024), Some(4096)));
        assert_eq!(found.delays, [Some(Nanos::millis(1)), None, Some(Nanos(100_000)), None, None, None]);
    }

    #[test]
    fn of_two_equal_quotas_the_one_that_throttles_counts() {
        for (throttled_file, other_file) in
            [("pod/cpu.stat", "pod/app/cpu.stat"), ("pod/app/cpu.stat", "pod/cpu.stat")]
        {
            let found = cgroup(&[
                ("pod/app/cpu.max", "10000 100000\n"),
                ("pod/cpu.max", "10000 100000\n"),
                (throttled_file, "throttled_usec N00000\n"),
                (other_file, "throttled_usec N000\n"),
            ]);
            assert_eq!(found.delays[Delay::Throttled as usize], Some(Nanos::millis(100)));
        }
    }

    #[test]
    fn a_quota_below_a_target_group_counts_too() {
        let found = cgroup(&[
            ("pod/app/db/cpu.max", "10000 100000\n"),
            ("pod/app/db/cpu.stat", "throttled_usec N000\n"),
        ]);
        assert_eq!((found.quota, found.delays[Delay::Throttled as usize]), (None, Some(Nanos::millis(1))));
    }

    #[test]
    fn idle_time_is_found_by_cpu_number_when_a_cpu_is_offline() {
        let stat = "cpu  0 0 0 9 0\ncpu0 0 0 0 2 0\ncpu2 0 0 0 7 0\nctxt 5\nbtime 1\nprocesses 1\n";
        let times = CpuTimes::parse(stat, vec![0, 2]);
        assert_eq!([1, 2].map(|cpu| times.mean_idle(&[cpu])), [None, Some(proc::ticks(7))]);
    }

    #[test]
    fn version_1_takes_pressure_from_the_machine() {
        let found = cgroup(&[
            ("pod/app/cpu.cfs_quota_us", "200000\n"),
            ("pod/app/cpu.cfs_period_us", "100000\n"),
            ("pod/cpu.cfs_quota_us", "-1\n"),
            ("pod/app/cpu.stat", "throttled_time 3N\n"),
            ("pod/app/memory.limit_in_bytes", "9223372036854771712\n"),
            ("pod/app/memory.usage_in_bytes", "77\n"),
            ("pressure/io", "some avg10=0.00 avg60=0.00 avg300=0.00 total=N\n"),
            (
                "stat",
                "cpu  9 9 9 9 9 9 9 9\ncpu0 1 2 3 N N 6 7 N0\ncpu1 1 2 3 N0 5 6 7 0\nctxt 5\nbtime 1\nprocesses 1\n",
            ),
        ]);
        assert_eq!((found.quota, found.memory, found.memory_limit), (Some(2000), Some(77), None));
        assert_eq!(
            found.delays,
            [Some(Nanos(1)), Some(Nanos::millis(50)), None, None, Some(Nanos(1000)), Some(Nanos::millis(20))]
        );
    }
}
