//! The parts of the report on time off the CPU, and on what was traced.

use std::io::{self, Write};

use super::{ROWS, columns, more, table};
use crate::model::{Format, Origin};
use crate::query::{
    Attribution, Contention, Durations, Latency, Scope, SlowCalls, Summary, WaitKind, allocations, awaited,
    latencies, spinners,
};

const SHORT_TABLE: usize = 5;

fn about(nanos: f64) -> String {
    format!("~{}", Format::Time.show(nanos))
}

fn latency(kind: &Latency, found: &Durations) -> String {
    let time = |percent| found.show(percent);
    let count = match found
        .count
        .value()
        .filter(|_| !found.duty_cycle.as_ref().is_some_and(|duty_cycle| duty_cycle.is_estimated()))
    {
        Some(count) => count.to_string(),
        None => found.count.show(Format::Count),
    };
    format!(
        "  {:<24}{count:>9}{}  {}",
        kind.label(),
        columns([50.0, 90.0, 99.0, 99.9, 100.0].map(time), 9),
        found.remarks().join(", ")
    )
}

/// The function that a lock's holders were mostly in, with the thread if only one was.
pub fn main_holder(contention: &Contention) -> Option<String> {
    let function = contention
        .holding_functions()
        .into_iter()
        .map(|doing| doing.function)
        .find(|function| function.origin != Origin::Marker)?;
    let mut threads =
        contention.holders.iter().filter(|holder| holder.doing.function == function).map(|it| it.thread.tid);
    let first = threads.next()?;
    Some(if threads.all(|tid| tid == first) {
        format!("{} ({first})", function.name)
    } else {
        function.name.to_string()
    })
}

fn write_awaited(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let (idle, awaited): (Vec<_>, Vec<_>) =
        awaited(scope).into_iter().partition(|it| it.wait_kind == WaitKind::Idle);
    let row = |it: &Contention| {
        let waiter = it.main_waiter().map_or("", |waiter| &waiter.name);
        let holder = main_holder(it).map(|holder| format!(", held up by {holder}")).unwrap_or_default();
        let threads = if it.threads > 0 { it.threads.to_string() } else { "-".into() };
        format!("{:>9}{threads:>9}  {} {}, in {waiter}{holder}", about(it.waited), it.full_kind(), it.awaited)
    };
    let (io, locks): (Vec<_>, Vec<_>) = awaited.iter().partition(|it| it.endpoint().is_some());
    table(out, "   WAITED  THREADS  LOCK", SHORT_TABLE, locks.into_iter().map(row))?;
    table(out, "   WAITED  THREADS  FILE OR PEER", SHORT_TABLE, io.into_iter().map(row))?;
    if !awaited.is_empty() && !idle.is_empty() {
        writeln!(out, "  and {} more that idle threads wait for, which --json has", idle.len())?;
    }
    Ok(())
}

pub fn write(scope: &Scope, summary: &Summary, out: &mut dyn Write) -> io::Result<()> {
    let recording = scope.recording;
    let all = latencies(scope);
    let waits =
        scope.waiting().map(|waiting| Attribution::of(&waiting).ranked(recording)).unwrap_or_default();
    let rows = waits
        .iter()
        .filter(|wait| wait.weight * 200.0 >= scope.length().0 as f64)
        .map(|wait| format!("{:>9}  {:<19}{}", about(wait.weight), wait.state(), wait.function.name));
    table(out, "  OFF CPU  WAITING FOR        FUNCTION", 2 * SHORT_TABLE, rows)?;

    write_awaited(scope, out)?;
    let rows = spinners(scope).into_iter().filter(|(_, it)| it.weight * 100.0 >= scope.usage().cpu() as f64);
    table(
        out,
        "     SPUN  ON       FUNCTION",
        SHORT_TABLE,
        rows.map(|(cause, it)| format!("{:>9}  {:<9}{}", about(it.weight), cause.name(), it.function.name)),
    )?;

    let rows = allocations(scope).into_iter().flat_map(|all| all.functions).map(|(function, amounts)| {
        let bytes = amounts.bytes.show(Format::Bytes);
        let count = amounts.count.show(Format::Count);
        format!("{bytes:>9}{count:>9}  {}", function.name)
    });
    table(out, "    BYTES    COUNT  NATIVE ALLOCATIONS IN", 2 * SHORT_TABLE, rows)?;

    let known: Vec<_> =
        all.iter().filter_map(|(kind, found)| Some(latency(kind, found.as_ref().ok()?))).collect();
    let heading =
        format!("  {:<24}{}", "LATENCY", columns(["COUNT", "P50", "P90", "P99", "P99.9", "MAX"], 9));
    table(out, &heading, ROWS, known.iter().cloned())?;
    more(out, known.len())?;
    writeln!(
        out,
        "{}  mean wait for a CPU: {}",
        if known.is_empty() { "\n" } else { "" },
        summary.rates.mean_wait.show(Format::Time)
    )?;

    for function in all.iter().filter_map(|(kind, _)| kind.function()) {
        let Some(calls) = SlowCalls::of(scope, function, None) else { continue };
        let heading = format!(
            "     SLOW  ORDINARY  IN EACH CALL OF {function}: {} from {}",
            calls.slow,
            Format::Time.show(calls.least().0 as f64)
        );
        let rows = calls.contributors.iter().map(|it| {
            format!("{:>9}{:>10}  {} ({})", it.times()[0], it.times()[1], it.function.name, it.state())
        });
        table(out, &heading, SHORT_TABLE, rows)?;
    }

    Ok(())
}
