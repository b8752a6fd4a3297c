//! The text report.

mod data;
mod header;
mod listing;
mod processes;
mod spikes;
mod tables;
mod waits;

use std::io::{self, Write};

pub use self::data::{offset_use, sharers, stall_share, waiters};
pub use self::header::{
    command, facts, machine, pace, sampled, sampling, started, throughput, title, trigger,
};
pub use self::listing::{listing, write_listing};
pub use self::processes::{byte_rate, growth_rate, level_by_function, process_cells};
pub use self::waits::main_holder;
use crate::model::{Figure, Format};
use crate::query::{CallTree, Scope, Stalls, Summary, busiest_lines, findings};

const ROWS: usize = 15;

fn more(out: &mut dyn Write, count: usize) -> io::Result<()> {
    if count > ROWS { writeln!(out, "  and {} more", count - ROWS) } else { Ok(()) }
}

/// Writes `rows` under `heading`, if there are any.
fn table(
    out: &mut dyn Write,
    heading: &str,
    most: usize,
    rows: impl Iterator<Item = String>,
) -> io::Result<()> {
    for (at, row) in rows.take(most).enumerate() {
        if at == 0 {
            writeln!(out, "\n{heading}")?;
        }
        writeln!(out, "{}", row.trim_end())?;
    }
    Ok(())
}

/// Formats a stall figure with its main cause, as in `~74.0% (memory)`.
pub fn stalled(figure: &Figure, stalls: &Stalls, format: Format) -> String {
    let cause = stalls.main_cause().filter(|_| stalls.percent().value().is_some());
    figure.show(format) + &cause.map(|cause| format!(" ({})", cause.name())).unwrap_or_default()
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let meta = &scope.recording.meta;
    let tree = CallTree::of(scope);
    let lines = busiest_lines(scope);
    writeln!(out, "{}", title(meta))?;
    for (name, value) in facts(scope) {
        writeln!(out, "  {name:10}{value}")?;
    }
    for (rank, finding) in (1..).zip(findings(scope, &tree, &lines)) {
        writeln!(
            out,
            "{}{rank:>3}. {}: {}\n     {}",
            if rank == 1 { "\n" } else { "" },
            finding.id,
            finding.evidence,
            finding.advice
        )?;
    }
    if scope.recording.has_threads() {
        tables::write_threads(scope, out)?;
        processes::write(scope, out)?;
    }
    tables::write_hot(scope, &tree, &lines, out)?;
    tables::write_regions(scope, out)?;
    data::write(scope, out)?;
    if scope.recording.has_latencies() {
        waits::write(scope, &Summary::of(scope), out)?;
        spikes::write(scope, out)?;
    }
    Ok(())
}

fn columns<const N: usize>(cells: [impl AsRef<str>; N], width: usize) -> String {
    cells.map(|cell| format!("{:>width$}", cell.as_ref())).concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn the_report_of_a_loaded_server() {
        let mut text = Vec::new();
        write(&Scope::whole(&Fixture::server()), &mut text).unwrap();
        insta::assert_snapshot!(String::from_utf8(text).unwrap());
    }

    #[test]
    fn the_report_of_stalls_on_data() {
        let mut text = Vec::new();
        write(&Scope::whole(&Fixture::stalled_on_data()), &mut text).unwrap();
        insta::assert_snapshot!(String::from_utf8(text).unwrap());
    }

    #[test]
    fn the_report_of_waits_for_a_lock_a_file_and_a_peer() {
        let mut text = Vec::new();
        write(&Scope::whole(&Fixture::held_up()), &mut text).unwrap();
        insta::assert_snapshot!(String::from_utf8(text).unwrap());
    }

    #[test]
    fn no_samples_is_said_plainly() {
        assert_eq!(sampling(&Scope::whole(&Fixture::of(&[]))), "no samples in 500 ms: the target hardly ran");
    }
}
