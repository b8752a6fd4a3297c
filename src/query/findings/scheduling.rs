//! Findings about the CPUs that the target gets: too few, throttled, contended or badly placed.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Category, Facts};
use super::{RuleMatch, percent};
use crate::model::{Cpu, Delay, Format, Pid};
use crate::query::{Rates, share};

/// The time lost to `delay`, in percent of the scope's length.
fn delay(facts: &Facts, delay: Delay) -> Option<f64> {
    Some(share(facts.scope.cgroup().delays[delay as usize]?.0 as f64, facts.scope.length().0 as f64))
}

/// The percentage of their runnable time that the threads spent in the run queue.
fn waiting(facts: &Facts) -> f64 {
    let queued = facts.rates.queued.value().unwrap_or(0.0);
    share(queued, queued + facts.cpu())
}

pub fn saturation(facts: &Facts) -> Option<RuleMatch> {
    let cores = facts.scope.recording.meta.allowed_cpus.len();
    let idle = delay(facts, Delay::Idle)?;
    // One thread cannot use a second core, so a single core is a limit only if the target wants well over 100%.
    let least = if cores == 1 { 130.0 } else { 90.0 * cores as f64 };
    let capacity = 100.0 * cores as f64;
    let wanted = facts.demand();
    if cores == 0 || idle > 10.0 || !facts.wants_cpu() {
        return None;
    }
    // The threads that a filter leaves out are still the target's own.
    let own = Rates::of(&facts.scope.clone().only(None)).cpu.value()?;
    let stolen = delay(facts, Delay::Steal).unwrap_or(0.0) * cores as f64;
    let others = (capacity - idle * cores as f64 - stolen - own).max(0.0);
    let cpus = match cores {
        1 => "The target's only CPU is".into(),
        2 => "Both of the target's CPUs are".into(),
        _ => format!("All {cores} of the target's CPUs are"),
    };
    let busy = format!("{cpus} busy {} of the time", percent(100.0 - idle));
    if others + stolen >= capacity / 4.0 {
        let (who, taken, advice) = if stolen > others {
            ("the hypervisor takes", stolen, "Try a machine whose cores are not shared.")
        } else if facts.scope.recording.meta.is_of_all() {
            (
                "interrupts, stalltop and hidden processes take",
                others,
                "Try looking at stalltop's cost, and at /proc/interrupts and /proc/softirqs.",
            )
        } else {
            (
                "other processes take",
                others,
                "Try moving those processes, or giving the target cores of its own.",
            )
        };
        return (waiting(facts) >= 25.0 || wanted >= least).then(|| RuleMatch {
            impact: waiting(facts).max(10.0),
            function: None,
            evidence: format!(
                "{busy}: {who} {} of a core, and the target gets {}",
                percent(taken),
                percent(own)
            ),
            advice: advice.into(),
            ..RuleMatch::default()
        });
    }
    (wanted >= least).then(|| RuleMatch {
        impact: waiting(facts).max(10.0),
        function: facts.responsible(Category::Anything),
        evidence: format!("{busy}, and the target itself uses {} of a core", percent(own)),
        advice: "More threads will not help: try doing less work, or adding cores.".into(),
        ..RuleMatch::default()
    })
}

pub fn neighbours(facts: &Facts) -> Option<RuleMatch> {
    const MAX_NAMED: usize = 3;
    let neighbours = facts.scope.neighbours();
    let cores = facts.scope.recording.meta.allowed_cpus.len();
    let taken: f64 = neighbours.processes.iter().map(|neighbour| neighbours.percent(neighbour)).sum();
    // On CPUs with time to spare, the target's threads queue behind each other or for a quota.
    let are_cpus_full = delay(facts, Delay::Idle)? <= 10.0;
    if !are_cpus_full || taken < 25.0 * cores as f64 || waiting(facts) < 25.0 || !facts.wants_cpu() {
        return None;
    }
    let busiest = neighbours.processes.first()?;
    let notable = neighbours.processes.iter().filter(|neighbour| neighbour.cpu.0 >= busiest.cpu.0 / 4);
    let named = notable.take(MAX_NAMED).map(|neighbour| {
        format!("{} (pid {}, {})", neighbour.name, neighbour.pid, percent(neighbours.percent(neighbour)))
    });
    Some(RuleMatch {
        impact: waiting(facts),
        evidence: format!(
            "The threads are queued for {} of the time that they could run, while other processes take {} of a core on their CPUs: {}",
            percent(waiting(facts)),
            percent(taken),
            Vec::from_iter(named).join(", ")
        ),
        advice: "Try limiting or moving those processes, or giving the target cores of its own.".into(),
        ..RuleMatch::default()
    })
}

pub fn throttling(facts: &Facts) -> Option<RuleMatch> {
    let throttled = delay(facts, Delay::Throttled)?;
    // The cgroup that is throttled may not be the one with the tightest quota.
    let quota = facts
        .scope
        .cgroup()
        .quota
        .map(|quota| format!("; the cgroup's own limit is {} of a core", percent(quota as f64 / 10.0)));
    (throttled >= 5.0).then(|| RuleMatch {
        impact: throttled.min(100.0),
        function: None,
        evidence: format!(
            "A CPU quota throttles the target's cgroup for {} of a core's time{}",
            percent(throttled),
            quota.unwrap_or_default()
        ),
        advice: "Try raising the CPU limit, or running no more busy threads than it allows.".into(),
        ..RuleMatch::default()
    })
}

pub fn queueing(facts: &Facts) -> Option<RuleMatch> {
    let wait = facts.rates.mean_wait.value().filter(|&nanos| nanos >= 500_000.0)?;
    (waiting(facts) >= 25.0 && facts.wants_cpu()).then(|| RuleMatch {
        impact: waiting(facts),
        function: None,
        evidence: format!(
            "The threads wait in the run queue for {} of the time that they could run, {} at a time",
            percent(waiting(facts)),
            Format::Time.show(wait)
        ),
        advice: "Other threads have the CPUs: try moving them, or giving the target cores of its own.".into(),
        ..RuleMatch::default()
    })
}

/// Formats a CPU list, as in `0-3,8`.
fn cpu_list(cpus: impl IntoIterator<Item = u32>) -> String {
    let cpus = Vec::from_iter(cpus.into_iter().collect::<BTreeSet<_>>());
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

fn allowed<'a>(facts: &Facts<'a>) -> impl Iterator<Item = &'a Cpu> {
    let meta = &facts.scope.recording.meta;
    meta.machine.topology.iter().filter(|cpu| meta.allowed_cpus.contains(&cpu.number))
}

/// The machine's CPUs by number.
fn topology<'a>(facts: &Facts<'a>) -> BTreeMap<u32, &'a Cpu> {
    facts.scope.recording.meta.machine.topology.iter().map(|cpu| (cpu.number, cpu)).collect()
}

pub fn numa_nodes(facts: &Facts) -> Option<RuleMatch> {
    let cpus = topology(facts);
    let mut processes = BTreeMap::<Pid, BTreeMap<u32, f64>>::new();
    for (task, activity) in facts.scope.activity() {
        let nodes = processes.entry(facts.scope.recording.tasks[*task].pid).or_default();
        for (cpu, time) in activity.placement.iter().filter_map(|(cpu, time)| Some((cpus.get(cpu)?, time))) {
            *nodes.entry(cpu.node).or_default() += time.0 as f64;
        }
    }
    let total = |nodes: &BTreeMap<u32, f64>| nodes.values().sum::<f64>();
    let (pid, nodes) = processes.iter().max_by(|a, b| total(a.1).total_cmp(&total(b.1)))?;
    let (&home, &there) = nodes.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
    let away = 100.0 - share(there, total(nodes));
    let home_cpus = Vec::from_iter(allowed(facts).filter(|cpu| cpu.node == home));
    let fits = total(nodes) <= 0.9 * home_cpus.len() as f64 * facts.scope.length().0 as f64;
    (away >= 20.0 && fits).then(|| RuleMatch {
        impact: away / 2.0,
        function: None,
        evidence: format!(
            "Process {pid} would fit on NUMA node {home}, but runs {} of the time on other nodes, where its memory may be remote",
            percent(away)
        ),
        advice: format!("Try: taskset -acp {} {pid}", cpu_list(home_cpus.iter().map(|cpu| cpu.number))),
        ..RuleMatch::default()
    })
}

pub fn smt_siblings(facts: &Facts) -> Option<RuleMatch> {
    let cpus = topology(facts);
    let mut shared = 0.0;
    let mut cores = BTreeMap::new();
    for cpu in allowed(facts) {
        cores.entry(cpu.core).or_insert(cpu.number);
    }
    let mut processes = BTreeMap::<Pid, u64>::new();
    for interval in facts.scope.intervals {
        let mut loads = BTreeMap::<u32, BTreeMap<u32, f64>>::new();
        for (task, activity) in facts.scope.activity_in(interval) {
            *processes.entry(facts.scope.recording.tasks[*task].pid).or_default() += activity.usage.cpu();
            for (cpu, time) in
                activity.placement.iter().filter_map(|(cpu, time)| Some((cpus.get(cpu)?, time)))
            {
                *loads.entry(cpu.core).or_default().entry(cpu.number).or_default() += time.0 as f64;
            }
        }
        // If the two SMT siblings of a core together ran for longer than the interval, the excess ran at the same
        // time.
        let length = interval.length().0 as f64;
        let overlap = |core: &BTreeMap<u32, f64>| {
            (core.values().map(|load| load.min(length)).sum::<f64>() - length).max(0.0)
        };
        shared += loads.values().map(|core| 2.0 * overlap(core)).sum::<f64>();
    }
    let part = share(shared, facts.usage.cpu() as f64);
    let pid = processes.iter().max_by_key(|process| process.1)?.0;
    let machine = Vec::from_iter(cpus.values().filter(|cpu| cpu.core == cpu.number).map(|cpu| cpu.number));
    // The affinity mask may itself be the cause, if it allows only the two siblings of one core.
    let choice = [cores.into_values().collect(), machine]
        .into_iter()
        .find(|cpus: &Vec<u32>| facts.cpu() <= 100.0 * cpus.len() as f64)?;
    (part >= 25.0).then(|| RuleMatch {
        impact: part / 3.0,
        function: None,
        evidence: format!(
            "For {} of the CPU time two busy threads share one physical core, though there are enough cores",
            percent(part)
        ),
        advice: format!("Try: taskset -acp {} {pid}", cpu_list(choice)),
        ..RuleMatch::default()
    })
}
