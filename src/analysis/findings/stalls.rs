//! Findings about threads that look busy while the CPU waits.

use super::case::{Case, Topic};
use super::habits::Habit;
use super::{Verdict, percent};
use crate::analysis::{Row, share};
use crate::model::{Cause, Figure, Format, Stat};

/// Of all CPU time, for a pool's stalls to matter.
const STAKE: f64 = 10.0;
/// Percent of a core that a pool runs or is ready to.
const LOOKS_BUSY: f64 = 50.0;
/// The estimate covers user mode only. A pool that runs there for less of its CPU time has its work in the kernel.
const IN_USER_MODE: f64 = 50.0;
/// From this percentage of a pool's CPU time on, its time in user mode stands for all of it.
const NEARLY_ALL: f64 = 90.0;
/// Counters that show less than this overrule the estimate.
const COUNTED: f64 = 25.0;

/// In percent of the pool's CPU time.
fn user_share(pool: &Row) -> f64 {
    100.0 - share(pool.rates.system.value().unwrap_or(0.0), pool.rates.cpu.value().unwrap_or(0.0))
}

/// The pool that loses the most time to `cause`, if that is at least `least` percent of its own; and the stake.
fn worst<'a>(case: &'a Case, cause: Cause, least: f64) -> Option<(&'a Row, f64)> {
    let suffers = |row: &&Row| {
        let is_overruled = matches!(row.rates.stalled, Figure::Measured(counted) if counted < COUNTED && cause != Cause::Spin);
        row.rates.estimate.percent().value().is_some()
            && row.rates.estimate.percent_of(cause) >= least
            && (cause != Cause::Memory || user_share(row) >= IN_USER_MODE)
            && !is_overruled
    };
    let lost = |row: &Row| row.rates.estimate.time_of(cause);
    let row = case.pools.iter().filter(suffers).max_by(|a, b| lost(a).total_cmp(&lost(b)))?;
    let (stake, unexplained) = (share(lost(row), case.tree.total()), case.share(Topic::Stall(cause)));
    (unexplained >= STAKE.max(stake / 2.0) && stake >= STAKE).then_some((row, stake))
}

fn name(case: &Case, pool: &Row) -> String {
    let busy: Vec<_> =
        case.threads.iter().filter(|thread| pool.members.contains(&thread.members[0])).collect();
    if let [only] = busy[..] { &only.name } else { &pool.name }.to_string()
}

fn stalled(case: &Case, cause: Cause, least: f64, on: &str, advice: &str) -> Option<Verdict> {
    let (row, stake) = worst(case, cause, least)?;
    let (name, estimate) = (name(case, row), percent(row.rates.estimate.percent_of(cause)));
    let demand = row.rates.cpu.value().unwrap_or(0.0) + row.rates.queued.value().unwrap_or(0.0);
    let evidence = match row.rates.stalled {
        _ if demand < LOOKS_BUSY || user_share(row) < NEARLY_ALL => {
            format!("{name} waits {on} for ~{estimate} of its time in user mode")
        }
        Figure::Measured(counted) if cause != Cause::Spin => {
            format!(
                "{name} looks busy but {} of its {} are stalled: it waits {on}",
                percent(counted),
                row.rates.stall_unit
            )
        }
        _ => format!("{name} looks busy but waits {on} ~{estimate} of the time"),
    };
    Some(Verdict { stake, function: case.responsible(Topic::Stall(cause)), evidence, advice: advice.into() })
}

pub fn memory(case: &Case) -> Option<Verdict> {
    stalled(
        case,
        Cause::Memory,
        40.0,
        "for memory",
        "Try smaller or contiguous data, and fewer pointers to follow.",
    )
}

pub fn atomics(case: &Case) -> Option<Verdict> {
    let is_shared =
        case.threads.iter().filter(|row| row.rates.estimate.percent_of(Cause::Atomic) >= 10.0).count() > 1;
    stalled(
        case,
        Cause::Atomic,
        25.0,
        "on atomics",
        match is_shared {
            true => "Try a value for each thread, on its own cache line, and add them up when read.",
            false => {
                "They are slow even in one thread: try fewer, by batching updates or borrowing instead of cloning an Arc."
            }
        },
    )
}

pub fn spinning(case: &Case) -> Option<Verdict> {
    stalled(
        case,
        Cause::Spin,
        20.0,
        "in a spin loop",
        "Try a lock or channel that sleeps, or hold the lock for less time.",
    )
}

pub fn clock_reads(case: &Case) -> Option<Verdict> {
    let topics = [Topic::Habit(Habit::Clock), Topic::Stall(Cause::Clock)];
    let (topic, stake) =
        topics.map(|topic| (topic, case.share(topic))).into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let mark = if topic == topics[1] { "~" } else { "" };
    (stake >= 15.0).then(|| Verdict {
        stake,
        function: case.responsible(topic),
        evidence: format!("{mark}{} of the CPU time goes to reading the clock", percent(stake)),
        advice: "That stalls the CPU, but not for memory: try reading it once for many rounds.".into(),
    })
}

pub fn branch_misses(case: &Case) -> Option<Verdict> {
    /// About what a wrong prediction costs.
    const CYCLES: f64 = 15.0;
    let rate = case.rates.branch_misses.value().filter(|&rate| rate > 5.0)?;
    let function = case.source_of("branch-misses");
    let hint = if function.is_none() { "; -e branch-misses shows where" } else { "" };
    Some(Verdict {
        stake: share(case.usage[Stat::BranchMisses] as f64 * CYCLES, case.usage[Stat::Cycles] as f64)
            .min(100.0),
        function,
        evidence: format!("{} of branches are mispredicted", Format::Percent.show(rate)),
        advice: format!("Try sorting the data, or code without a branch{hint}."),
    })
}
