//! `stalltop doctor`: what profiling this machine allows, and how to enable the rest.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};

use super::arguments::under_sudo;
use super::output::print_result;
use crate::formats::json;
use crate::model::{Ability, Access, Limitation, Sampler, StallUnit, Text};
use crate::process::Launch;
use crate::resolve::kernel_addresses_are_visible;
use crate::source::uprobe::UprobeDefinitions;
use crate::source::{self, Capabilities, sysctl, tracing_gap};
use crate::sys::users;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One ability, and why it is missing if it is.
struct Check {
    /// The ability's name in JSON.
    key: &'static str,
    label: &'static str,
    gap: Option<Limitation>,
}

/// A command that raises the level of access.
struct Remedy {
    command: Text,
    effect: &'static str,
}

struct Diagnosis {
    access: Access,
    checks: Vec<Check>,
    /// The CPU family whose hardware events count stalls, and the unit of those events.
    stalls: Option<(&'static str, StallUnit)>,
    remedies: Vec<Remedy>,
}

/// Why a launched command may not be traced, if it may not. This tries it on a child that is held and never runs.
fn ptrace_gap() -> Option<Limitation> {
    let child = Launch { program: "true".into(), as_root: true, ..Launch::default() }.prepare();
    match child {
        Ok(child) => source::ptrace_refusal(child.pid()).map(Limitation::new),
        Err(error) => Some(Limitation::new(error.to_string())),
    }
}

fn diagnose() -> Diagnosis {
    let sudo = under_sudo(&["-p".into(), "PID".into()]);
    let Capabilities { perf, mut gaps, counters, .. } =
        Capabilities::detect(&sudo, source::CounterChoice::Auto);
    let launched = ptrace_gap();
    let scope = sysctl("yama/ptrace_scope").filter(|&scope| scope > 0 && !users::is_root());
    let attached =
        launched.clone().or(scope.map(|scope| Limitation::new(format!("Yama's ptrace_scope is {scope}"))));
    let sampler = match (&perf, &launched) {
        (Ok(()), _) => Sampler::CpuClock,
        (Err(_), None) => Sampler::Ptrace,
        (Err(gap), Some(refusal)) => {
            gaps.insert(
                Ability::Stacks,
                Limitation {
                    reason: format!("{}, and {}", gap.reason, refusal.reason).into(),
                    ..gap.clone()
                },
            );
            Sampler::None
        }
    };
    let access = Access { sampler, gaps, ..Access::default() };

    let mut checks = vec![Check { key: "perf", label: "perf events", gap: perf.as_ref().err().cloned() }];
    checks.extend(Ability::ALL.map(|(ability, key, label)| Check {
        key,
        label,
        gap: access.gap(ability).cloned(),
    }));
    let hidden =
        (!kernel_addresses_are_visible()).then(|| Limitation::new("/proc/kallsyms hides its addresses"));
    checks.push(Check { key: "kernel_names", label: "kernel names", gap: hidden });
    let untraceable = UprobeDefinitions::new().err().map(|error| tracing_gap(&error, &sudo));
    checks.push(Check { key: "tracing", label: "probes, syscalls", gap: untraceable });
    let unshared = (!source::may_share_events())
        .then(|| Limitation::new("events on CPUs and cgroups need root or CAP_PERFMON"));
    checks.push(Check { key: "whole_machine", label: "whole machine", gap: perf.clone().err().or(unshared) });
    checks.push(Check { key: "ptrace_launched", label: "ptrace, launched", gap: launched });
    checks.push(Check { key: "ptrace_attached", label: "ptrace, attached", gap: attached });

    let mut remedies = Vec::new();
    if let Some(command) = access.gap(Ability::KernelStacks).and_then(|gap| gap.remedy.clone()) {
        let by_sudo = command == sudo;
        let effect = if by_sudo { "for one run" } else { "when starting the container" };
        remedies.push(Remedy { command, effect });
        if by_sudo && sysctl("perf_event_paranoid") >= Some(2) {
            let (level, effect) = match perf {
                Ok(_) => (1, "kernel stacks for every user, until reboot"),
                Err(_) => (2, "the user level for every user, until reboot"),
            };
            let command = format!("sudo sysctl kernel.perf_event_paranoid={level}").into();
            remedies.push(Remedy { command, effect });
        }
    }
    Diagnosis { access, checks, stalls: counters.and_then(|set| set.stalls.ok()), remedies }
}

fn write_text(diagnosis: &Diagnosis, out: &mut dyn Write) -> io::Result<()> {
    let machine = source::machine();
    let access = &diagnosis.access;
    let meaning = match (access.level(), access.sampler) {
        ("full", _) => "user and kernel stacks, and histograms of waits",
        ("user", _) => "user stacks and histograms of waits; kernel time is one [kernel] frame",
        (_, Sampler::Ptrace) => "perf events are refused; stacks come from the ptrace sampler, at 99 Hz",
        _ => "perf events and ptrace are refused; threads are shown from /proc, without stacks",
    };
    writeln!(out, "Linux {} on {} x {}\n", machine.kernel, machine.cpus, machine.cpu)?;
    writeln!(out, "level: {} ({meaning})\nsampler: {}", access.level(), access.sampler.name())?;
    match diagnosis.stalls {
        Some((family, unit)) => writeln!(out, "stalls: counted, in {} ({family})\n", unit.name())?,
        None if access.sampler == Sampler::None => writeln!(out, "stalls: not known without samples\n")?,
        None => writeln!(out, "stalls: estimated from where samples land\n")?,
    }
    for check in &diagnosis.checks {
        match &check.gap {
            Some(gap) => writeln!(out, "  {:<18}no: {}", check.label, gap.reason)?,
            None => writeln!(out, "  {:<18}yes", check.label)?,
        }
    }
    if !diagnosis.remedies.is_empty() {
        writeln!(out, "\nTo raise the level:")?;
    }
    for Remedy { command, effect } in &diagnosis.remedies {
        writeln!(out, "  {command}    # {effect}")?;
    }
    Ok(())
}

fn to_json(diagnosis: &Diagnosis) -> Value {
    let check = |check: &Check| {
        let reason = check.gap.as_ref().map(|gap| &*gap.reason);
        (check.key, json!({"available": reason.is_none(), "reason": reason}))
    };
    json!({
        "schema": 1,
        "level": diagnosis.access.level(),
        "sampler": diagnosis.access.sampler.name(),
        "stall_counters": diagnosis.stalls.map(|(family, unit)| json!({"family": family, "unit": unit.name()})),
        "machine": json::machine(&source::machine()),
        "perf_event_paranoid": sysctl("perf_event_paranoid"),
        "abilities": diagnosis.checks.iter().map(check).collect::<Value>(),
        "remedies": diagnosis.remedies.iter().map(|remedy| &*remedy.command).collect::<Value>(),
    })
}

pub fn run(args: &Args) -> Result<()> {
    let diagnosis = diagnose();
    print_result(
        |out| if args.json { json::print(&to_json(&diagnosis), out) } else { write_text(&diagnosis, out) },
    )
}
