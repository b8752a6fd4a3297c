//! The JSON report. Percentages run from 0 to 100, and an unknown value is `null`.

mod awaited;
mod data;
mod processes;
mod spikes;
pub(super) mod waits;

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::model::{
    Access, Basis, Cause, Figure, Histogram, Id, Machine, Provenance, ReportedMetric, Requests, SeriesId,
    Text,
};
use crate::query::{
    self, CallTree, CodeSource, Cost, Costs, Finding, Group, GroupStats, Grouping, Hot, HotRegion,
    PerRequest, Quality, Rates, ResourcePressure, Scope, StallBasis, Stalls, Summary, busiest_lines,
    findings, latencies, regions, rows, sources,
};

const REGIONS: usize = 20;

pub(super) fn round(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

pub fn number(figure: &Figure) -> Option<f64> {
    figure.value().map(round)
}

pub(super) fn histogram(histogram: &Histogram) -> Value {
    let micros = |percent| histogram.percentile(percent).map(|nanos| nanos.0 as f64 / 1000.0);
    json!({
        "count": histogram.count(),
        "p50_us": micros(50.0), "p90_us": micros(90.0), "p99_us": micros(99.0), "p999_us": micros(99.9), "max_us": micros(100.0),
    })
}

pub fn machine(machine: &Machine) -> Value {
    let [host, kernel, arch, cpu] = [&machine.host, &machine.kernel, &machine.arch, &machine.cpu]
        .map(|text| Some(&**text).filter(|text| !text.is_empty()));
    let caches = machine.caches.unwrap_or_default();
    json!({
        "host": host, "kernel": kernel, "arch": arch, "cpu": cpu, "cpus": (machine.cpus > 0).then_some(machine.cpus),
        "core_cache_bytes": caches.core, "last_cache_bytes": caches.last,
    })
}

/// Each missing ability with its reason and remedy.
pub fn missing(access: &Access) -> Value {
    let gaps = access.gaps.iter();
    gaps.map(|(ability, gap)| {
        (ability.key(), json!({"reason": *gap.reason, "remedy": gap.remedy.as_deref()}))
    })
    .collect()
}

fn causes(stalls: &Stalls) -> Option<Value> {
    stalls.percent().value()?;
    Some(Cause::ALL.into_iter().map(|cause| (cause.name(), number(&stalls.figure_of(cause)))).collect())
}

/// The stall estimate, or `None` if there are too few samples.
fn estimate(stalls: &Stalls) -> Option<Value> {
    let causes = causes(stalls)?;
    Some(json!({
        "pct": number(&stalls.percent()), "source": "estimate", "unit": StallBasis::UserTime.name(),
        "frontend_pct": null, "backend_pct": null, "causes": causes,
    }))
}

fn stall(rates: &Rates, access: &Access) -> Option<Value> {
    let is_counted = rates.counted_stalls().is_some();
    let has_part = rates.frontend.value().or(rates.backend.value()).is_some();
    (has_part || rates.stalled.value().is_some()).then(|| {
        json!({
            "pct": number(&rates.stalled),
            "source": if is_counted { "counters" } else { "estimate" },
        "unit": rates.stall_basis.name(),
            "frontend_pct": number(&rates.frontend), "backend_pct": number(&rates.backend),
            "counter_unit": (has_part || is_counted).then_some(access.stall_unit.name()),
            "estimate_pct": number(&rates.estimate.percent()),
            "causes": causes(&rates.estimate),
        })
    })
}

fn with_cost(mut object: Value, cost: Cost) -> Value {
    object["cycles"] = json!(cost.cycles().value().map(f64::round));
    object["instructions"] = json!(cost.instructions().value().map(f64::round));
    object["ipc"] = json!(number(&cost.ipc()));
    object["stall"] = json!(estimate(&cost.stalls));
    object
}

fn region(region: &HotRegion) -> Value {
    json!({
        "function": *region.function.name, "module": *region.function.module,
        "file": region.line.as_ref().map(|line| &*line.file), "line": region.line.as_ref().map(|line| line.line),
        "from": region.addresses.as_ref().map(|addresses| format!("{:#x}", addresses.start())),
        "to": region.addresses.as_ref().map(|addresses| format!("{:#x}", addresses.end())),
        "self_pct": round(region.share), "stall": estimate(&region.stalls),
    })
}

fn finding(finding: &Finding) -> Value {
    json!({"id": finding.id, "function": finding.function.as_ref().map(|function| &*function.name), "message": finding.message()})
}

fn thread(row: &GroupStats, access: &Access) -> Value {
    let rates = &row.rates;
    json!({
        "pid": row.pid.0,
        "tid": if let Group::Thread(key) = &row.group { Some(key.tid.0) } else { None },
        "name": *row.name,
        "title": row.title.as_deref(),
        "cpu_pct": number(&rates.cpu), "user_pct": number(&rates.user), "system_pct": number(&rates.system),
        "queued_pct": number(&rates.queued), "blocked_pct": number(&rates.blocked),
        "cpu_estimated": matches!(rates.cpu, Figure::Estimated(_)),
        "user_system_estimated": matches!(rates.user, Figure::Estimated(_)),
        "switches_per_s": number(&rates.switches), "migrations_per_s": number(&rates.migrations),
        "faults_per_s": number(&rates.faults), "major_faults_per_s": number(&rates.major_faults),
        "last_cpu": row.last_cpu,
        "cycles_per_s": number(&rates.cycles), "instructions_per_s": number(&rates.instructions),
        "ipc": number(&rates.ipc),
        "ghz": number(&rates.ghz),
        "branch_miss_pct": number(&rates.branch_misses),
        "cache_miss_pct": number(&rates.cache_misses),
        "counted_pct": number(&rates.counted),
        "stall": stall(rates, access),
    })
}

pub fn requests(requests: &Requests) -> Value {
    let counts = |counts: &BTreeMap<Text, u64>| {
        counts.iter().map(|(kind, count)| (&**kind, *count)).collect::<Value>()
    };
    json!({
        "requests": requests.completed(), "errors": requests.error_count(), "rps": number(&requests.throughput()),
        "latency": histogram(&requests.latency), "service_time": histogram(requests.service_time()),
        "duration_s": requests.length.seconds(), "rate": requests.rate, "unsent": requests.unsent(),
        "in_flight": number(&requests.in_flight()), "connections": requests.open, "bytes": requests.bytes,
        "errors_by_kind": counts(&requests.errors), "statuses": counts(&requests.statuses),
        "generator_cpu_pct": number(&requests.generator_cpu()),
        "warnings": Vec::from_iter(requests.warning().map(|warning| warning.message())),
    })
}

/// The load's requests, with what each one cost the target.
fn load(summary: &Summary) -> Option<Value> {
    let mut load = requests(summary.requests.as_ref()?);
    let PerRequest { cpu, switches, instructions } = &summary.per_request;
    load["per_request"] = json!({
        "cpu_us": cpu.value().map(|nanos| round(nanos / 1e3)), "switches": number(switches), "instructions": number(instructions),
    });
    Some(load)
}

fn reading(ReportedMetric { name, better, unit, value }: &ReportedMetric) -> Value {
    json!({"name": **name, "value": value, "unit": **unit, "better": better.name()})
}

fn report(scope: &Scope) -> Value {
    let recording = scope.recording;
    let meta = &scope.recording.meta;
    let costs = Costs::of(scope);
    let quality = Quality::of(scope);
    let summary = Summary::of(scope);
    let tree = CallTree::of(scope);
    let hot = Hot::of(&tree);
    let source = |source: &CodeSource| json!({"name": *source.name, "class": source.class.label().to_lowercase(), "self_pct": round(source.own)});
    let latencies = latencies(scope);
    let awaited = query::awaited(scope);
    let figures = query::processes(scope);
    let rows = |grouping| {
        rows(scope, grouping)
            .iter()
            .filter(|_| recording.has_threads())
            .map(|row| {
                let object = waits::with_states(thread(row, &meta.access), scope, row);
                if grouping == Grouping::Process {
                    processes::with_figures(object, row, &figures)
                } else {
                    object
                }
            })
            .collect::<Value>()
    };
    // The series that is shown comes first, unless it is only derived from another.
    let mut events: Vec<_> = recording.series.iter().enumerate().collect();
    events.retain(|(index, series)| match series.basis {
        Basis::Samples => series.has_stacks || *index > 0,
        _ => *index == scope.series.index(),
    });
    events.sort_by_key(|(index, series)| {
        (
            series.basis == Basis::Samples && series.provenance == Provenance::Estimated,
            *index != scope.series.index(),
        )
    });
    let events = events.into_iter().map(|(index, series)| {
        let entries = scope.entries(SeriesId::from_index(index));
        let (samples, total) =
            entries.fold((0, 0.0), |sum, (entry, weight)| (sum.0 + u64::from(entry.count), sum.1 + weight));
        let total = if series.decimals > 0 {
            json!((total * 1e6).round() / 1e6)
        } else {
            json!(total.round() as u64)
        };
        let estimated = series.provenance == Provenance::Estimated
            || scope.has_lost_samples(SeriesId::from_index(index))
            || series.tracer().is_some_and(|tracer| scope.duty_cycle(tracer).is_estimated());
        json!({"name": *series.name, "samples": samples, "total": total, "estimated": estimated})
    });
    let lines = busiest_lines(scope);
    let functions = hot.functions.iter().map(|hot| {
        let line = lines.get(&hot.function);
        let function = json!({ "name": *hot.function.name, "module": *hot.function.module,
            "file": line.map(|line| &*line.file), "line": line.map(|line| line.line),
            "unnamed": hot.function.unnamed.map(|why| why.reason()),
            "self_pct": round(hot.own), "total_pct": round(hot.total), });
        with_cost(function, costs.function(&hot.function))
    });
    let modules = hot.modules.iter().map(|module| {
        with_cost(json!({"name": *module.name, "self_pct": round(module.own)}), costs.module(&module.name))
    });
    let texts = |texts: &[Text]| texts.iter().map(|text| &**text).collect::<Value>();
    let mut report = json!({
        "schema": 1,
        "name": *meta.name,
        "command": texts(&meta.command),
        "label": *meta.label,
        "note": *meta.note,
        "started": (meta.started > 0).then(|| super::report::started(meta)),
        "duration_s": recording.has_duration().then(|| round(scope.length().seconds())),
        "from_s": recording.has_duration().then(|| round(scope.start().seconds())),
        "to_s": recording.has_duration().then(|| round(scope.end().seconds())),
        "exit_status": meta.exit_status,
        "measure": scope.measure(),
        "machine": machine(&meta.machine),
        "settings": meta.settings.iter().map(|(name, value)| (&**name, &**value)).collect::<Value>(),
        "access": {
            "level": meta.access.level(), "sampler": meta.access.sampler.name(),
            "perf_scope": meta.access.sampler.is_perf().then(|| meta.access.perf_scope.name()),
            "frequency_hz": (meta.access.frequency > 0).then_some(meta.access.frequency), "lowered_from_hz": meta.access.lowered_from,
            "threads_not_sampled": meta.access.uncovered.0,
            "missing": missing(&meta.access),
        },
        "notices": scope.notices(),
        "cost_pct": number(&quality.cost),
        "samples": {
            "total": quality.samples, "lost": quality.lost, "lost_switches": quality.lost_switches,
            "whole_pct": number(&quality.whole), "stitched_pct": number(&quality.stitched), "named_pct": number(&quality.named),
        },
        "events": events.collect::<Value>(),
        "ipc": number(&summary.rates.ipc),
        "stall": stall(&summary.rates, &meta.access),
        "threads": rows(Grouping::Thread),
        "processes": rows(Grouping::Process),
        "functions": functions.collect::<Value>(),
        "modules": modules.collect::<Value>(),
        "regions": regions(scope, REGIONS).iter().map(region).collect::<Value>(),
        "data": data::data(scope),
        "sharing": data::sharing(scope),
        "sources": sources(&tree).iter().map(source).collect::<Value>(),
        "cgroup": ResourcePressure::of(scope).figures.iter().map(|item| (item.resource.key(), number(&item.figure))).collect::<Value>(),
        "latency": waits::latency(scope, &latencies),
        "waits": waits::waits(scope),
        "spinning": waits::spinning(scope),
        "spikes": spikes::spikes(scope),
        "allocations": waits::allocations(scope),
        "load": load(&summary),
        "metrics": summary.readings.iter().map(reading).collect::<Value>(),
        "findings": findings(scope, &tree, &lines).iter().map(finding).collect::<Value>(),
    });
    report["trigger"] = json!(meta.trigger.as_ref().map(|trigger| &*trigger.name));
    report["neighbours"] = processes::neighbours(scope);
    report["locks"] = awaited::locks(&awaited);
    report["deadlocks"] = awaited::deadlocks(scope);
    report["io"] = awaited::io(&awaited);
    report["blockers"] = awaited::blockers(&awaited);
    report["goroutines"] = json!(processes::goroutines(scope));
    report["unfreed"] = json!(processes::unfreed(scope));
    report
}

pub fn print(value: &Value, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{value:#}")
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    print(&report(scope), out)
}
