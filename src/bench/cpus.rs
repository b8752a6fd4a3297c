//! Which CPUs each process and the generator get.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::scenario::Variant;
use crate::model::{Cpu, Pid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cpus {
    Auto,
    List(Vec<u32>),
}

impl FromStr for Cpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && (last as usize) < CpuSet::MAX_CPU).then_some(first..=last)
        };
        match text.split(',').map(range).collect::<Option<Vec<_>>>() {
            Some(ranges) => Ok(Self::List(ranges.into_iter().flatten().collect())),
            None if text == "auto" => Ok(Self::Auto),
            None => Err("give CPUs such as 0-3,8, or auto"),
        }
    }
}

pub fn list(cpus: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

/// Those of `topology` that this thread may run on.
pub fn allowed(topology: &[Cpu]) -> Vec<Cpu> {
    let set = sched_getaffinity(None).ok();
    let is_allowed = |cpu: &&Cpu| {
        (cpu.number as usize) < CpuSet::MAX_CPU && set.is_none_or(|set| set.is_set(cpu.number as usize))
    };
    topology.iter().filter(is_allowed).copied().collect()
}

/// Without `pid`, the calling thread. Whatever it starts from now on inherits them.
pub fn pin(pid: Option<Pid>, cpus: &[u32]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu as usize));
    if let Err(error) = sched_setaffinity(pid.and_then(|pid| rustix::process::Pid::from_raw(pid.0)), &set) {
        bail!("cannot pin to CPUs {}: {}; choose others", list(cpus), crate::sys::describe(&error.into()));
    }
    Ok(())
}

/// A process or the generator.
struct Party<'a> {
    name: &'a str,
    wish: Option<&'a Cpus>,
    /// Without a number, it gets a share of what the others leave.
    cores: Option<usize>,
    is_measured: bool,
}

#[derive(Debug, Default)]
pub struct Layout {
    /// For each process, and then for the generator if there is one. Absent where nothing was asked for.
    pub sets: Vec<Option<Vec<u32>>>,
    pub warnings: Vec<String>,
}

/// One CPU of each physical core that `taken` leaves untouched, on the node that has the most.
fn free_cores(allowed: &[Cpu], taken: &[u32]) -> Vec<u32> {
    let is_taken = |core| allowed.iter().any(|cpu| cpu.core == core && taken.contains(&cpu.number));
    let mut nodes = BTreeMap::<u32, BTreeMap<u32, u32>>::new();
    for cpu in allowed.iter().filter(|cpu| !is_taken(cpu.core)) {
        nodes.entry(cpu.node).or_default().entry(cpu.core).or_insert(cpu.number);
    }
    // Beside what was placed by hand, if there is room there.
    let is_home = |node| allowed.iter().any(|cpu| cpu.node == node && taken.contains(&cpu.number));
    let best = nodes.into_iter().rev().max_by_key(|(node, cores)| (is_home(*node), cores.len()));
    best.map(|(_, cores)| cores.into_values().collect()).unwrap_or_default()
}

/// Deals `cores` out to `parties`, each of which is given with its place in `sets`.
fn deal(parties: &[(usize, &Party)], cores: &[u32], sets: &mut [Option<Vec<u32>>]) {
    let spare = cores.len().saturating_sub(parties.iter().filter_map(|party| party.1.cores).sum());
    let share = spare / parties.iter().filter(|party| party.1.cores.is_none()).count().max(1);
    // Round and round, if there are too few.
    let mut next = cores.iter().copied().cycle();
    for (at, party) in parties {
        let mut set: Vec<_> =
            next.by_ref().take(party.cores.unwrap_or(share).clamp(1, cores.len())).collect();
        set.sort_unstable();
        sets[*at] = Some(set);
    }
}

fn lay_out(parties: &[Party], allowed: &[Cpu]) -> Result<Layout> {
    let numbers = Vec::from_iter(allowed.iter().map(|cpu| cpu.number));
    let mut layout = Layout::default();
    for party in parties {
        let by_hand = if let Some(Cpus::List(cpus)) = party.wish { Some(cpus.clone()) } else { None };
        if let Some(missing) = by_hand.iter().flatten().find(|cpu| !numbers.contains(cpu)) {
            bail!(
                "cannot put {} on CPU {missing}: only {} may be used here; choose from those, or auto",
                party.name,
                list(&numbers)
            );
        }
        layout.sets.push(by_hand);
    }
    let automatic =
        Vec::from_iter(parties.iter().enumerate().filter(|party| party.1.wish == Some(&Cpus::Auto)));
    let free = free_cores(allowed, &layout.sets.iter().flatten().flatten().copied().collect::<Vec<_>>());
    let needed =
        |parties: &[(usize, &Party)]| parties.iter().map(|party| party.1.cores.unwrap_or(1)).sum::<usize>();
    let (measured, others): (Vec<_>, Vec<_>) = automatic.iter().partition(|party| party.1.is_measured);
    // What is measured comes last, away from the first CPU and its interrupts. It is the last to share.
    let cores = if free.is_empty() { free_cores(allowed, &[]) } else { free.clone() };
    let kept = cores.len().saturating_sub(needed(&others)).max(needed(&measured));
    let split =
        cores.len().saturating_sub(if measured.is_empty() { 0 } else { kept }).max(others.len().min(1));
    deal(&others, &cores[..split], &mut layout.sets);
    deal(&measured, &cores[split.min(cores.len().saturating_sub(1))..], &mut layout.sets);
    if needed(&automatic) > free.len() {
        layout.warnings.push(format!(
            "This machine is too small to keep everything apart: that takes {} physical cores on one NUMA node, and it has {} free.",
            needed(&automatic),
            free.len()
        ));
    }
    let cores_of = |set: &[u32]| {
        Vec::from_iter(allowed.iter().filter(|cpu| set.contains(&cpu.number)).map(|cpu| cpu.core))
    };
    let placed = Vec::from_iter(
        parties
            .iter()
            .zip(&layout.sets)
            .filter_map(|(party, set)| Some((party.name, cores_of(set.as_ref()?)))),
    );
    for (at, (name, mine)) in placed.iter().enumerate() {
        for (other, _) in
            placed[..at].iter().filter(|(_, theirs)| theirs.iter().any(|core| mine.contains(core)))
        {
            layout
                .warnings
                .push(format!("{other} and {name} share a physical core, so each slows the other."));
        }
    }
    Ok(layout)
}

impl Layout {
    pub fn of(variant: &Variant, allowed: &[Cpu]) -> Result<Self> {
        let processes = variant.processes.iter().map(|process| Party {
            name: &process.name,
            wish: process.cpus.as_ref(),
            cores: process
                .cores
                .map(|cores| cores.get() as usize)
                .or((!process.role.is_measured()).then_some(1)),
            is_measured: process.role.is_measured(),
        });
        let threads = variant.load.options.threads.map_or(1, |threads| threads.get() as usize);
        let load = Party {
            name: "the load",
            wish: variant.load.cpus.as_ref(),
            cores: Some(threads),
            is_measured: false,
        };
        lay_out(&Vec::from_iter(processes.chain((!variant.load.urls.is_empty()).then_some(load))), allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sets of a server, a backend and the load, and how many warnings there are.
    fn place(wishes: [&str; 3], nodes: u32, cores: u32) -> (String, usize) {
        let cpu = |number| Cpu { number, core: number % cores, node: number % cores * nodes / cores };
        let wishes = wishes.map(|wish| wish.parse::<Cpus>().ok());
        let party = |at: usize| Party {
            name: "x",
            wish: wishes[at].as_ref(),
            cores: (at > 0).then_some(1),
            is_measured: at == 0,
        };
        let layout = lay_out(&[0, 1, 2].map(party), &Vec::from_iter((0..2 * cores).map(cpu))).unwrap();
        let sets = layout.sets.iter().map(|set| set.as_deref().map_or("any".into(), list));
        (sets.collect::<Vec<_>>().join(" "), layout.warnings.len())
    }

    #[test]
    fn auto_takes_physical_cores_of_one_node_and_no_core_twice() {
        assert_eq!(place(["auto"; 3], 2, 16), ("2-7 0 1".into(), 0));
        assert_eq!(place(["24-25", "auto", "auto"], 2, 16), ("24-25 10 11".into(), 0));
        assert_eq!(place(["auto", "", ""], 1, 4), ("0-3 any any".into(), 0));
    }

    #[test]
    fn on_a_small_machine_the_server_is_the_last_to_share_and_there_is_a_warning() {
        assert_eq!(place(["auto"; 3], 1, 2), ("1 0 0".into(), 2));
        assert_eq!(place(["auto"; 3], 1, 1), ("0 0 0".into(), 4));
        assert_eq!(place(["0-1", "auto", ""], 1, 2), ("0-1 0 any".into(), 2));
    }

    #[test]
    fn two_threads_of_one_core_are_not_apart() {
        assert_eq!(place(["1", "2", "5"], 1, 4), ("1 2 5".into(), 1));
    }
}
