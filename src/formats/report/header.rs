//! The lines at the head of a report, which the screen and other commands reuse.

use super::stalled;
use crate::model::{Ability, Basis, Format, Machine, Meta, Nanos, Recording, ReportedMetric, Requests, Text};
use crate::query::{PerRequest, Quality, Rates, ResourcePressure, Scope, Summary};

/// When the recording began, in RFC 3339 and UTC.
pub fn started(meta: &Meta) -> String {
    meta.clock_time(Nanos::ZERO)
}

/// One line on why `stalltop watch` has saved a snapshot, if it has.
pub fn trigger(meta: &Meta) -> Option<String> {
    let trigger = meta.trigger.as_ref()?;
    let description = trigger.describe();
    // The finding of a deadlock begins with that word too.
    let description = description
        .strip_prefix("Deadlock: ")
        .filter(|_| &*trigger.name == "deadlock")
        .unwrap_or(&description);
    Some(format!("{} {}: {description}", meta.clock_time(trigger.time), trigger.name))
}

pub fn command(meta: &Meta) -> String {
    meta.command.iter().map(|word| &**word).collect::<Vec<_>>().join(" ")
}

/// Describes the machine in one line, which is empty if nothing is known about it.
pub fn machine(machine: &Machine) -> String {
    let known = |text: &Text, part: String| (!text.is_empty()).then_some(part);
    let parts = [
        known(&machine.host, machine.host.to_string()),
        known(&machine.cpu, format!("{} x {}", machine.cpus, machine.cpu)),
        known(&machine.kernel, format!("Linux {}", machine.kernel)),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// The recording's name, followed by its label and start time if it has them.
pub fn title(meta: &Meta) -> String {
    let label = (!meta.label.is_empty()).then(|| format!(" ({})", meta.label));
    let date = (meta.started > 0).then(|| format!(", recorded {}", started(meta)));
    format!("{}{}{}", meta.name, label.unwrap_or_default(), date.unwrap_or_default())
}

/// One line on how much was sampled and how well, or why nothing was.
pub fn sampling(scope: &Scope) -> String {
    sampled(scope, &Quality::of(scope))
}

/// The line of [`sampling`], for a caller that already has the scope's `quality`.
pub fn sampled(scope: &Scope, quality: &Quality) -> String {
    let recording = scope.recording;
    let access = &recording.meta.access;
    let length = Format::Time.show(scope.length().0 as f64);
    let is_sampled = matches!(scope.basis(), Basis::Samples | Basis::Allocations);
    match quality.samples {
        samples if recording.meta.is_imported() => format!(
            "{samples} sample{}{} (imported), {} named, {} lost",
            if samples == 1 { "" } else { "s" },
            if recording.has_duration() { format!(" in {length}") } else { String::new() },
            quality.named.show(Format::Percent),
            quality.lost
        ),
        _ if !is_sampled && scope.total() == 0.0 => format!("no {} in {length}", scope.measure()),
        0 if access.gap(Ability::Stacks).is_some() => {
            format!("no samples in {length}: stacks were not available")
        }
        0 if quality.lost > 0 => format!("no samples in {length}: {} were lost", quality.lost),
        0 if !scope.is_time() => format!("no samples in {length}: there were hardly any {}", scope.measure()),
        0 if scope.usage().cpu() > scope.length().0 / 20 => {
            format!(
                "no samples in {length}, though the target ran for {}",
                Format::Time.show(scope.usage().cpu() as f64)
            )
        }
        0 => format!("no samples in {length}: the target hardly ran"),
        samples => format!(
            "{samples} sample{} in {length} ({}, {} Hz), {} whole{}, {} named, {} lost",
            if samples == 1 { "" } else { "s" },
            if scope.is_time() { access.sampler.name().into() } else { scope.measure() },
            access.frequency,
            quality.whole.show(Format::Percent),
            if quality.stitched.value() > Some(0.0) {
                format!(" ({} stitched)", quality.stitched.show(Format::Percent))
            } else {
                String::new()
            },
            quality.named.show(Format::Percent),
            quality.lost,
        ),
    }
}

/// Describes how the load was sent, as in `closed loop, 16 of 16 connections open`.
pub fn pace(requests: &Requests) -> String {
    let rate = requests
        .rate
        .map_or("closed loop".into(), |rate| format!("{} requests/s asked for", Format::Count.show(rate)));
    format!("{rate}, {} of {} connections open", requests.open, requests.connections)
}

/// Describes how many requests were completed, as in `4000, 2.00k/s, 8 in flight`.
pub fn throughput(requests: &Requests) -> String {
    let [rate, in_flight] =
        [requests.throughput(), requests.in_flight()].map(|figure| figure.show(Format::Count));
    format!("{}, {rate}/s, {in_flight} in flight{}", requests.completed(), requests.unfinished_remark())
}

type NamedLines = Vec<(&'static str, String)>;

fn load(summary: &Summary) -> NamedLines {
    let mut facts = NamedLines::new();
    if let Some(requests) = &summary.requests {
        let PerRequest { cpu, switches, instructions } = &summary.per_request;
        let [switches, instructions] = [switches, instructions].map(|count| count.show(Format::Count));
        let each = format!(
            "CPU {}, switches {switches}, instructions {instructions} per request",
            cpu.show(Format::Time)
        );
        facts.extend([("load", pace(requests)), ("requests", throughput(requests))]);
        facts.extend([
            ("answers", requests.status_list()),
            ("errors", requests.error_list()),
            ("each", each),
        ]);
        // A generator that is short of CPU time is reported as a finding instead.
        if let Some(warning) = requests.warning().filter(|warning| !warning.is_generator) {
            facts.push(("warning", warning.message()));
        }
    }
    let metric = |it: &ReportedMetric| {
        ("metric", format!("{} {} ({} is better)", it.name, it.shown(), it.better.name()))
    };
    facts.into_iter().chain(summary.readings.iter().map(metric)).collect()
}

fn usage(rates: &Rates, recording: &Recording) -> NamedLines {
    let cpu = rates.cpu.show(Format::Percent);
    let ipc = rates.ipc.show(Format::Ratio);
    let stalled = stalled(&rates.stalled, &rates.estimate, Format::Percent);
    let mut facts = vec![("usage", format!("CPU {cpu} of a core, IPC {ipc}, stalled {stalled}"))];
    if rates.ipc.value().is_some() && recording.has_thread_stats() {
        let Rates { frontend, backend, branch_misses, cache_misses, counted, ghz, .. } = rates;
        let [frontend, backend, branches, cache, counted] =
            [frontend, backend, branch_misses, cache_misses, counted]
                .map(|figure| figure.show(Format::Percent));
        let ghz = ghz.show(Format::Ratio);
        let unit = recording.meta.access.stall_unit.name();
        facts.push(("stalls", format!("front end {frontend}, back end {backend} of {unit}")));
        facts.push((
            "counters",
            format!(
                "{ghz} GHz, branch misses {branches}, cache misses {cache}, counted {counted} of the time"
            ),
        ));
    }
    facts
}

/// The lines at the head of a report, each with its name.
pub fn facts(scope: &Scope) -> NamedLines {
    let meta = &scope.recording.meta;
    let summary = Summary::of(scope);
    let pressure = ResourcePressure::of(scope);
    let mut facts = vec![
        ("about", meta.note.to_string()),
        ("trigger", trigger(meta).unwrap_or_default()),
        ("command", command(meta)),
        ("machine", machine(&meta.machine)),
        ("samples", sampling(scope)),
    ];
    if !scope.is_cpu_time() || scope.has_lost_samples(scope.series) {
        facts.push(("shown", format!("{}, {} in all", scope.measure(), scope.show(scope.total()))));
    }
    if !scope.recording.has_cpu_time() && scope.recording.series.len() > 1 {
        facts.push((
            "events",
            Vec::from_iter(scope.recording.series.iter().map(|series| &*series.name)).join(", "),
        ));
    }
    facts.extend(usage(&summary.rates, scope.recording));
    if scope.recording.has_own_cost() {
        facts.push((
            "cost",
            format!("{} of a core for stalltop", Quality::of(scope).cost.show(Format::Percent)),
        ));
    }
    let known = pressure.figures.iter().filter(|item| pressure.is_confined && item.figure.value().is_some());
    let known = known.map(|item| format!("{} {}", item.resource.label(), item.show()));
    facts.push(("cgroup", Vec::from_iter(known).join("  ")));
    facts.extend(load(&summary));
    facts.extend(scope.notices().into_iter().chain(meta.access.explanations()).map(|note| ("note", note)));
    facts.retain(|fact| !fact.1.is_empty());
    facts
}
