//! The parts of the report on the memory, the disk use, the goroutines and the neighbours of processes.

use std::io::{self, Write};

use super::{ROWS, columns, table};
use crate::model::{Basis, Figure, Format};
use crate::query::{Attribution, Growth, ProcessFigures, Scope, goroutine_count, processes};

const FUNCTIONS: usize = 5;
const NEIGHBOURS: usize = 5;

/// A rate with its sign, as in `+4.0 MiB/s`.
pub fn growth_rate(growth: &Growth, format: Format) -> String {
    match growth.per_second().value() {
        Some(rate) => {
            format!("{}{}/s", if rate <= -0.5 { '-' } else { '+' }, format.show(rate.abs().round()))
        }
        None => "n/a".into(),
    }
}

pub fn byte_rate(rate: &Figure) -> String {
    rate.value().map_or("n/a".into(), |rate| format!("{}/s", Format::Bytes.show(rate)))
}

/// The resident size, its growth, and the rates of reads and writes.
pub fn process_cells(process: &ProcessFigures) -> [String; 4] {
    [
        Format::Bytes.show(process.resident.last()),
        growth_rate(&process.resident, Format::Bytes),
        byte_rate(&process.disk_reads),
        byte_rate(&process.disk_writes),
    ]
}

/// The functions that have the most of a level at the end of `scope`, each after its amount.
pub fn level_by_function(scope: &Scope, basis: Basis) -> Vec<[String; 2]> {
    let Some(series) = scope.recording.series_of(basis) else { return Vec::new() };
    let scope = scope.clone().showing(series);
    let ranked = Attribution::of(&scope).ranked(scope.recording);
    ranked.iter().map(|it| [scope.show(it.weight), it.function.name.to_string()]).collect()
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let heading =
        format!("{:>9}{}  PROCESS", "PID", columns(["RESIDENT", "GROWTH", "DISK READ", "DISK WRITE"], 12));
    let rows = processes(scope).into_iter();
    let rows = rows.map(|process| {
        format!("{:>9}{}  {}", process.pid, columns(process_cells(&process), 12), process.name)
    });
    table(out, &heading, ROWS, rows)?;

    let neighbours = scope.neighbours();
    let rows = neighbours.processes.iter().map(|neighbour| {
        let cpu = Format::Share.show(neighbours.percent(neighbour));
        format!("{:>9}{cpu:>12}  {}", neighbour.pid, neighbour.name)
    });
    table(
        out,
        "      PID        CPU%  NEIGHBOUR ON THE TARGET'S CPUS, WHILE IT WAS QUEUED",
        NEIGHBOURS,
        rows,
    )?;
    let rows = |basis| {
        level_by_function(scope, basis).into_iter().map(|[amount, name]| format!("{amount:>9}  {name}"))
    };
    if let Some(count) = goroutine_count(scope) {
        let total = Format::Count.show(count.last().round());
        let heading =
            format!("    COUNT  GOROUTINES IN: ~{total} in all, {}", growth_rate(&count, Format::Count));
        table(out, &heading, FUNCTIONS, rows(Basis::Goroutines))?;
    }
    table(out, "    BYTES  NOT FREED, ALLOCATED IN", FUNCTIONS, rows(Basis::Unfreed))
}
