//! One run as files for other tools.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::run::Outcome;
use crate::analysis::{Group, Grouping, Rates, Scope, rows};
use crate::formats::json::{number, requests};
use crate::model::{Figure, Histogram};

/// HdrHistogram's percentile table, in milliseconds.
pub fn percentiles(histogram: &Histogram, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{:>12} {:>14} {:>10} {:>14}\n", "Value", "Percentile", "TotalCount", "1/(1-Percentile)")?;
    let (total, mut seen) = (histogram.count() as f64, 0);
    let buckets = || histogram.buckets().map(|(value, count)| (value.seconds() * 1000.0, count));
    for (value, count) in buckets() {
        seen += count;
        let share = seen as f64 / total;
        let inverse = if share < 1.0 { format!(" {:14.2}", 1.0 / (1.0 - share)) } else { String::new() };
        writeln!(out, "{value:12.6} {share:2.12} {seen:10}{inverse}")?;
    }
    let Some((max, _)) = buckets().last() else { return Ok(()) };
    let mean = buckets().map(|(value, count)| value * count as f64).sum::<f64>() / total;
    let variance = buckets().map(|(value, count)| (value - mean).powi(2) * count as f64).sum::<f64>() / total;
    writeln!(out, "#[Mean    = {mean:12.6}, StdDeviation   = {:12.6}]", variance.sqrt())?;
    writeln!(out, "#[Max     = {max:12.6}, Total count    = {seen:12}]")
}

type Column = (&'static str, fn(&Rates) -> &Figure);

/// Named as in the JSON report.
const COLUMNS: [Column; 15] = [
    ("cpu_pct", |rates| &rates.cpu),
    ("user_pct", |rates| &rates.user),
    ("system_pct", |rates| &rates.system),
    ("queued_pct", |rates| &rates.queued),
    ("switches_per_s", |rates| &rates.switches),
    ("migrations_per_s", |rates| &rates.migrations),
    ("faults_per_s", |rates| &rates.faults),
    ("major_faults_per_s", |rates| &rates.major_faults),
    ("cycles_per_s", |rates| &rates.cycles),
    ("instructions_per_s", |rates| &rates.instructions),
    ("ipc", |rates| &rates.ipc),
    ("ghz", |rates| &rates.ghz),
    ("branch_miss_pct", |rates| &rates.branch_misses),
    ("cache_miss_pct", |rates| &rates.cache_misses),
    ("stall_pct", |rates| &rates.stalled),
];

/// A spreadsheet would run a cell that starts like a formula.
fn cell(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text.into() }
}

/// CSV. A figure that is not known is empty.
pub fn threads(outcome: &Outcome, scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let mut table = csv::Writer::from_writer(out);
    table.write_record(
        ["process", "pid", "tid", "name"]
            .into_iter()
            .chain(COLUMNS.map(|column| column.0))
            .chain(["stall_unit"]),
    )?;
    for row in rows(scope, Grouping::Thread) {
        let Group::Thread(key) = &row.group else { continue };
        let owner = outcome.owner(row.pid).map(|owner| cell(owner.0)).unwrap_or_default();
        let figures = COLUMNS
            .map(|column| number(column.1(&row.rates)).map(|value| value.to_string()).unwrap_or_default());
        let names = [owner, row.pid.to_string(), key.tid.to_string(), cell(&row.name)];
        table.write_record(names.into_iter().chain(figures).chain([row.rates.stall_unit.into()]))?;
    }
    table.flush()
}

/// Each process's rates, with the reason for those that are missing.
pub fn counters(outcome: &Outcome, scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    for row in rows(scope, Grouping::Process) {
        let owner = outcome.owner(row.pid).map(|owner| format!("{}: ", owner.0)).unwrap_or_default();
        writeln!(out, "{owner}{} ({}), over {:.3} s", row.name, row.pid, scope.length().seconds())?;
        for (name, read) in COLUMNS {
            match read(&row.rates) {
                Figure::Measured(value) => writeln!(out, "  {name:20}{value:>16.2}"),
                Figure::Estimated(value) => writeln!(out, "  {name:20}{:>16}", format!("~{value:.2}")),
                Figure::Absent(reason) => writeln!(out, "  {name:20}{:>16}  {reason}", "n/a"),
            }?;
        }
    }
    Ok(())
}

/// A line of JSON for each interval, with the threads that ran in it and the load.
pub fn timeline(outcome: &Outcome, scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    for interval in scope.intervals {
        let thread = |row: crate::analysis::Row| {
            let Group::Thread(key) = &row.group else { return None };
            let owner = outcome.owner(row.pid).map(|owner| &**owner.0);
            let mut thread = json!({"process": owner, "pid": row.pid.0, "tid": key.tid.0, "name": *row.name});
            COLUMNS.iter().for_each(|(name, read)| thread[name] = json!(number(read(&row.rates))));
            (row.rates.cpu.value()? > 0.0).then_some(thread)
        };
        let threads: Value =
            rows(&scope.during(interval), Grouping::Thread).into_iter().filter_map(thread).collect();
        let line = json!({
            "start_s": interval.start.seconds(), "end_s": interval.end.seconds(),
            "threads": threads, "load": interval.requests.as_ref().map(requests),
        });
        writeln!(out, "{line}")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Nanos;
    use crate::model::fixture::Fixture;

    #[test]
    fn a_threads_name_is_no_formula_and_breaks_no_row() {
        let mut run = Fixture::new();
        let thread = run.thread(7, 8, "=1+1,\"x\"\n");
        let (recording, mut text) = (run.spend(thread, "main", 250).tick().finish(), Vec::new());
        threads(&Outcome::default(), &Scope::whole(&recording), &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert!(text.lines().nth(1).unwrap().starts_with(r#",7,8,"'=1+1,""x""\x0a",50,50,0,"#), "{text}");
    }

    #[test]
    fn percentiles_add_up_to_the_count() {
        let (mut histogram, mut text) = (Histogram::default(), Vec::new());
        histogram.record_many(Nanos(100), 3);
        histogram.record(Nanos::millis(8));
        percentiles(&histogram, &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        let rows = Vec::from_iter(
            text.lines().skip(2).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")),
        );
        assert_eq!(rows[..2], ["0.000100 0.750000000000 3 4.00", "8.000000 1.000000000000 4"]);
        assert_eq!(rows[3], "#[Max = 8.000000, Total count = 4]");
    }
}
