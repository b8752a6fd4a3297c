//! The figures of the whole machine: its CPUs, pressure, memory and disks.

use std::fs;

use procfs::{CpuTime, Current, CurrentSI, DiskStats, KernelStats, LoadAverage, Meminfo};

use crate::model::Nanos;
use crate::process::proc;

const SECTOR_BYTES: u64 = 512;
/// These devices are in memory, or pass their traffic on to others.
const VIRTUAL_DISKS: [&str; 5] = ["loop", "ram", "zram", "dm-", "md"];

/// The total time in which some task was stalled, from a PSI file. Only its first line is parsed, because
/// `cpu.pressure` has no `full` line before Linux 5.13, and `procfs::CpuPressure` requires one.
pub fn stall_time(pressure: &str) -> Option<Nanos> {
    let some = procfs::parse_pressure_record(pressure.lines().next()?).ok()?;
    Some(Nanos(some.total * 1000))
}

/// The clock ticks in user mode, in the kernel, idle while waiting for a disk, taken by the hypervisor, and idle.
fn cpu_ticks(time: &CpuTime) -> [u64; 5] {
    let interrupts = time.irq.unwrap_or(0) + time.softirq.unwrap_or(0);
    [
        time.user + time.nice,
        time.system + interrupts,
        time.iowait.unwrap_or(0),
        time.steal.unwrap_or(0),
        time.idle,
    ]
}

/// The time for which all CPUs together have been busy since the machine started.
pub fn busy_time() -> Option<Nanos> {
    let [user, system, ..] = cpu_ticks(&KernelStats::current().ok()?.total);
    Some(proc::ticks(user + system))
}

/// How many threads wait for I/O right now.
pub fn blocked_threads() -> u32 {
    KernelStats::current().ok().and_then(|kernel| kernel.procs_blocked).unwrap_or(0)
}

/// Whether `name` is a partition of `disk`, as `sda1` and `nvme0n1p2` are.
fn is_partition(name: &str, disk: &str) -> bool {
    let separator = if disk.ends_with(|last: char| last.is_ascii_digit()) { "p" } else { "" };
    let number = name.strip_prefix(disk).and_then(|rest| rest.strip_prefix(separator));
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

struct DiskTotals {
    name: String,
    read_bytes: u64,
    written_bytes: u64,
    busy: Nanos,
}

fn disks() -> Vec<DiskTotals> {
    let mut disks = Vec::<DiskTotals>::new();
    for device in DiskStats::current().map(|all| all.0).unwrap_or_default() {
        let is_virtual = VIRTUAL_DISKS.iter().any(|prefix| device.name.starts_with(prefix));
        if !is_virtual && !disks.iter().any(|disk| is_partition(&device.name, &disk.name)) {
            disks.push(DiskTotals {
                read_bytes: device.sectors_read * SECTOR_BYTES,
                written_bytes: device.sectors_written * SECTOR_BYTES,
                busy: Nanos::millis(device.time_in_progress),
                name: device.name,
            });
        }
    }
    disks
}

/// What the kernel has counted since the machine started.
#[derive(Default)]
pub struct MachineTotals {
    cpu_ticks: [u64; 5],
    cpus: usize,
    pressure: [Option<Nanos>; 3],
    disks: Vec<DiskTotals>,
}

/// In percent of all CPUs together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuShares {
    pub user: f64,
    pub system: f64,
    pub iowait: f64,
    pub steal: f64,
}

impl CpuShares {
    pub fn busy(&self) -> f64 {
        self.user + self.system
    }
}

/// In bytes. What is used does not include the caches that the kernel can drop.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryUse {
    pub used: u64,
    pub total: u64,
    pub swapped: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskUse {
    /// In bytes a second, of all disks together.
    pub reads: f64,
    pub writes: f64,
    /// The percentage of the time for which the busiest disk had a request.
    pub busy: f64,
}

/// A figure is absent if the kernel does not report it, or if it takes two scans.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineFigures {
    pub cpus: usize,
    pub cpu: Option<CpuShares>,
    pub load_average: Option<f64>,
    /// The percentage of the time in which some thread waited for a CPU, for memory and for I/O.
    pub pressure: [Option<f64>; 3],
    pub memory: Option<MemoryUse>,
    pub disk: Option<DiskUse>,
}

fn memory_use() -> Option<MemoryUse> {
    let memory = Meminfo::current().ok()?;
    Some(MemoryUse {
        used: memory.mem_total.saturating_sub(memory.mem_available?),
        total: memory.mem_total,
        swapped: memory.swap_total.saturating_sub(memory.swap_free),
    })
}

impl MachineTotals {
    pub fn read() -> Self {
        let kernel = KernelStats::current().ok();
        let pressure = |resource| stall_time(&fs::read_to_string(format!("/proc/pressure/{resource}")).ok()?);
        Self {
            cpu_ticks: kernel.as_ref().map(|kernel| cpu_ticks(&kernel.total)).unwrap_or_default(),
            cpus: kernel.as_ref().map_or(1, |kernel| kernel.cpu_time.len()),
            pressure: ["cpu", "memory", "io"].map(pressure),
            disks: disks(),
        }
    }

    /// The figures of the time since the `earlier` totals, which were read `elapsed` ago.
    pub fn figures(&self, earlier: Option<&Self>, elapsed: Nanos) -> MachineFigures {
        let pressure = |resource: usize| {
            Some(
                (self.pressure[resource]? - earlier?.pressure[resource]?).seconds() / elapsed.seconds()
                    * 100.0,
            )
        };
        MachineFigures {
            cpus: self.cpus,
            cpu: earlier.and_then(|earlier| self.cpu_shares(earlier)),
            load_average: LoadAverage::current().ok().map(|load| load.one.into()),
            pressure: std::array::from_fn(pressure),
            memory: memory_use(),
            disk: earlier.filter(|_| !self.disks.is_empty()).map(|earlier| self.disk_use(earlier, elapsed)),
        }
    }

    fn cpu_shares(&self, earlier: &Self) -> Option<CpuShares> {
        let ticks: [u64; 5] =
            std::array::from_fn(|mode| self.cpu_ticks[mode].saturating_sub(earlier.cpu_ticks[mode]));
        let all: u64 = ticks.iter().sum();
        let [user, system, iowait, steal, _] = ticks.map(|ticks| ticks as f64 / all as f64 * 100.0);
        (all > 0).then_some(CpuShares { user, system, iowait, steal })
    }

    fn disk_use(&self, earlier: &Self, elapsed: Nanos) -> DiskUse {
        let mut total = DiskUse::default();
        for now in &self.disks {
            let Some(before) = earlier.disks.iter().find(|disk| disk.name == now.name) else { continue };
            total.reads += now.read_bytes.saturating_sub(before.read_bytes) as f64 / elapsed.seconds();
            total.writes += now.written_bytes.saturating_sub(before.written_bytes) as f64 / elapsed.seconds();
            let busy = (now.busy - before.busy).seconds() / elapsed.seconds() * 100.0;
            total.busy = total.busy.max(busy.min(100.0));
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_are_told_from_disks_with_similar_names() {
        assert!(is_partition("sda1", "sda") && is_partition("nvme0n1p12", "nvme0n1"));
        assert!(!is_partition("sdaa", "sda") && !is_partition("nvme0n10", "nvme0n1"));
    }

    #[test]
    fn figures_are_those_of_the_time_between_two_reads() {
        let totals = |cpu_ticks, stalled, written_bytes, busy| MachineTotals {
            cpu_ticks,
            cpus: 2,
            pressure: [Some(Nanos::millis(stalled)), None, None],
            disks: vec![DiskTotals {
                name: "vda".into(),
                read_bytes: 9,
                written_bytes,
                busy: Nanos::millis(busy),
            }],
        };
        let earlier = totals([50, 50, 50, 50, 50], 100, 1000, 10);
        let figures =
            totals([250, 150, 70, 90, 90], 600, 9000, 1010).figures(Some(&earlier), Nanos::millis(2000));
        assert_eq!(figures.cpu, Some(CpuShares { user: 50.0, system: 25.0, iowait: 5.0, steal: 10.0 }));
        assert_eq!(figures.pressure, [Some(25.0), None, None]);
        assert_eq!(figures.disk, Some(DiskUse { reads: 0.0, writes: 4000.0, busy: 50.0 }));
    }
}
