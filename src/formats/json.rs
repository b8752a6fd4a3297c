//! The report for scripts. Percentages are 0 to 100, and what is not known is `null`.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::analysis::{
    CallTree, Group, Grouping, Hot, Latency, Quality, Room, Row, Scope, Source, Summary, Window,
    busiest_lines, rows, sources,
};
use crate::model::{Access, Figure, Histogram, Id, Machine, Recording, SeriesId};

fn round(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

fn number(figure: &Figure) -> Option<f64> {
    figure.value().map(round)
}

fn histogram(histogram: &Histogram) -> Value {
    let micros = |percent| histogram.percentile(percent).map(|nanos| nanos.0 as f64 / 1000.0);
    json!({
        "count": histogram.count(),
        "p50_us": micros(50.0), "p90_us": micros(90.0), "p99_us": micros(99.0), "p999_us": micros(99.9), "max_us": micros(100.0),
    })
}

pub fn machine(machine: &Machine) -> Value {
    json!({"host": *machine.host, "kernel": *machine.kernel, "arch": *machine.arch, "cpu": *machine.cpu, "cpus": machine.cpus})
}

/// Each missing ability with its reason and remedy.
pub fn missing(access: &Access) -> Value {
    let gaps = access.gaps.iter();
    gaps.map(|(ability, gap)| {
        (ability.key(), json!({"reason": *gap.reason, "remedy": gap.remedy.as_deref()}))
    })
    .collect()
}

fn thread(row: &Row) -> Value {
    let rates = &row.rates;
    let counted = rates.frontend.value().or(rates.backend.value()).is_some();
    let on_cpu = rates.cpu.value().filter(|&cpu| cpu > 0.0);
    json!({
        "pid": row.pid.0,
        "tid": if let Group::Thread(key) = &row.group { Some(key.tid.0) } else { None },
        "name": *row.name,
        "cpu_pct": number(&rates.cpu), "user_pct": number(&rates.user), "system_pct": number(&rates.system),
        "queued_pct": number(&rates.queued), "blocked_pct": number(&rates.blocked),
        "cpu_estimated": matches!(rates.cpu, Figure::Estimated(_)),
        "switches_per_s": number(&rates.switches), "migrations_per_s": number(&rates.migrations),
        "faults_per_s": number(&rates.faults), "major_faults_per_s": number(&rates.major_faults),
        "last_cpu": row.last_cpu,
        "cycles_per_s": number(&rates.cycles), "instructions_per_s": number(&rates.instructions),
        "ipc": number(&rates.ipc),
        "ghz": rates.cycles.value().zip(on_cpu).map(|(cycles, cpu)| round(cycles / cpu / 1e7)),
        "branch_miss_pct": null, "cache_miss_pct": null,
        "stall": counted.then(|| json!({
            "pct": number(&rates.stalled), "source": "counters", "unit": "cycles",
            "frontend_pct": number(&rates.frontend), "backend_pct": number(&rates.backend), "causes": null,
        })),
    })
}

fn report(recording: &Recording) -> Value {
    let (meta, scope) = (&recording.meta, Scope::new(recording, Window::Whole));
    let (quality, summary, tree) = (Quality::of(&scope), Summary::of(&scope), CallTree::of(&scope));
    let hot = Hot::of(&tree);
    let source = |source: &Source| json!({"name": *source.name, "class": source.class.label().to_lowercase(), "self_pct": round(source.own)});
    let latency = |kind: Latency| kind.histogram(&scope).ok().as_ref().map(histogram);
    // The event that was sampled comes first; CPU time derived from it follows.
    let events = recording.series.iter().enumerate().rev().map(|(index, series)| {
        let entries = scope.entries(SeriesId::from_index(index));
        let (samples, total) =
            entries.fold((0, 0.0), |sum, (entry, weight)| (sum.0 + u64::from(entry.count), sum.1 + weight));
        json!({"name": *series.name, "samples": samples, "total": total as u64})
    });
    let lines = busiest_lines(&scope);
    let functions = hot.functions.iter().map(|hot| {
        let line = lines.get(&hot.function);
        json!({
            "name": *hot.function.name, "module": *hot.function.module,
            "file": line.map(|line| &*line.file), "line": line.map(|line| line.line),
            "unnamed": hot.function.unnamed.map(|why| why.reason()),
            "self_pct": round(hot.own), "total_pct": round(hot.total), "ipc": null, "stall": null,
        })
    });
    let load = summary.requests.as_ref().map(|requests| {
        json!({
            "requests": requests.latency.count(), "errors": requests.error_count(), "rps": number(&summary.requests_per_second),
            "errors_by_kind": requests.errors.iter().map(|(kind, count)| (&**kind, *count)).collect::<Value>(),
            // In a closed loop a request is sent the moment it is due.
            "latency": histogram(&requests.latency), "service_time": histogram(&requests.latency),
        })
    });
    let texts = |texts: &[crate::model::Text]| texts.iter().map(|text| &**text).collect::<Value>();
    json!({
        "schema": 1,
        "name": *meta.name,
        "command": texts(&meta.command),
        "started": super::report::started(meta),
        "duration_s": round(recording.duration().seconds()),
        "machine": machine(&meta.machine),
        "settings": meta.settings.iter().map(|(name, value)| (&**name, &**value)).collect::<Value>(),
        "access": {
            "level": meta.access.level(), "sampler": meta.access.sampler.name(),
            "frequency_hz": (meta.access.frequency > 0).then_some(meta.access.frequency), "missing": missing(&meta.access),
        },
        "notices": texts(&meta.notices),
        "cost_pct": number(&quality.cost),
        "samples": {
            "total": quality.samples, "lost": quality.lost, "lost_switches": quality.lost_switches,
            "whole_pct": number(&quality.whole), "stitched_pct": number(&quality.stitched), "named_pct": number(&quality.named),
        },
        "events": events.collect::<Value>(),
        "ipc": number(&summary.rates.ipc),
        "threads": rows(&scope, Grouping::Thread).iter().map(thread).collect::<Value>(),
        "functions": functions.collect::<Value>(),
        "modules": hot.modules.iter().map(|module| json!({"name": *module.name, "self_pct": round(module.own)})).collect::<Value>(),
        "sources": sources(&tree).iter().map(source).collect::<Value>(),
        "cgroup": Room::of(&scope).readings.iter().map(|reading| (reading.key, number(&reading.figure))).collect::<Value>(),
        "latency": {
            "runqueue": latency(Latency::Runqueue), "blocked": latency(Latency::Blocked), "request": latency(Latency::Requests),
            "functions": {}, "syscalls": {},
        },
        "load": load,
        "findings": [],
    })
}

pub fn print(value: &Value, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{value:#}")
}

pub fn write(recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
    print(&report(recording), out)
}
