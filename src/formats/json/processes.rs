//! The parts of the report on the memory, the disk use, the goroutines and the neighbours of processes.

use serde_json::{Value, json};

use super::{number, round};
use crate::model::Basis;
use crate::query::{Attribution, GroupStats, ProcessFigures, Scope, goroutine_count};

/// The limit on each list of functions.
const FUNCTIONS: usize = 100;

/// Adds the figures of its process to the `object` of a row.
pub fn with_figures(mut object: Value, row: &GroupStats, processes: &[ProcessFigures]) -> Value {
    let process = processes.iter().find(|process| process.pid == row.pid);
    object["rss_bytes"] = json!(process.map(|it| it.resident.last() as u64));
    object["rss_growth_bytes_per_s"] = json!(process.and_then(|it| number(&it.resident.per_second())));
    object["read_bytes_per_s"] = json!(process.and_then(|it| number(&it.disk_reads)));
    object["write_bytes_per_s"] = json!(process.and_then(|it| number(&it.disk_writes)));
    object
}

/// The functions that have the most of a level at the end of `scope`. `key` is what each one's amount is called.
fn functions(scope: &Scope, basis: Basis, key: &str) -> Option<Value> {
    let ranked =
        Attribution::of(&scope.clone().showing(scope.recording.series_of(basis)?)).ranked(scope.recording);
    Some(
        ranked
            .iter()
            .take(FUNCTIONS)
            .map(|it| json!({"name": *it.function.name, key: it.weight.round() as u64}))
            .collect(),
    )
}

pub fn neighbours(scope: &Scope) -> Value {
    let neighbours = scope.neighbours();
    let rows = neighbours.processes.iter();
    rows.map(|it| json!({"pid": it.pid.0, "name": *it.name, "cpu_pct": round(neighbours.percent(it))}))
        .collect()
}

pub fn goroutines(scope: &Scope) -> Option<Value> {
    let count = goroutine_count(scope)?;
    Some(json!({
        "count": count.last().round() as u64,
        "growth_per_s": number(&count.per_second()),
        "history": count.values().iter().map(|(time, count)| json!([round(time.seconds()), count.round() as u64])).collect::<Value>(),
        "functions": functions(scope, Basis::Goroutines, "count"),
    }))
}

pub fn unfreed(scope: &Scope) -> Option<Value> {
    let unfreed = scope.clone().showing(scope.recording.series_of(Basis::Unfreed)?);
    let object = json!({"bytes": unfreed.total().round() as u64, "functions": functions(scope, Basis::Unfreed, "bytes")});
    scope.unfreed_gap().is_none().then_some(object)
}
