//! The output folder. Nothing in it is ever replaced, and only its owner can read it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::cast::Cast;
use super::run::Outcome;
use super::scenario::{Port, Process, Variant};
use super::{Bench, cpus};
use crate::analysis::Scope;
use crate::formats::export::{hgrm, tables};
use crate::formats::{Export, json, shown, snapshot};
use crate::http::Span;
use crate::model::{Machine, Reading};
use crate::sys::{self, users::Identity};
use crate::target::redact;

fn failure(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}; choose another folder with -o", shown(path), sys::describe(error))
}

/// Under sudo, to the user who ran it. Some file systems have no owners.
pub fn hand_over(path: &Path) {
    Identity::behind_sudo()
        .into_iter()
        .for_each(|user| _ = lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())));
}

fn make(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error)
            if error.kind() == ErrorKind::NotFound
                && path.parent().is_some_and(|parent| parent != Path::new("")) =>
        {
            path.parent().map_or(Ok(()), make).and_then(|()| DirBuilder::new().mode(0o700).create(path))
        }
        other => other,
    }
    .map(|()| hand_over(path))
}

/// With the folders above it.
pub fn create_folder(path: PathBuf) -> Result<PathBuf> {
    make(&path).map_err(|error| failure(&path, &error)).map(|()| path)
}

pub fn create_file(path: &Path) -> Result<File> {
    let file = File::options().append(true).create_new(true).mode(0o600).open(path);
    file.inspect(|_| hand_over(path)).map_err(|error| failure(path, &error))
}

pub fn write(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(create_file(path)?);
    content(&mut out).and_then(|()| out.flush()).map_err(|error| {
        let _ = fs::remove_file(path);
        failure(path, &error)
    })
}

/// The one that was `given`, or `NAME-TIME.bench`.
pub fn open(given: Option<&Path>, name: &str) -> Result<PathBuf> {
    if let Some(path) = given {
        return match fs::read_dir(path).map(|mut entries| entries.next()) {
            Ok(None) => Ok(path.into()),
            Ok(Some(_)) => {
                bail!("cannot use {}: it is not empty; choose another folder with -o", shown(path))
            }
            Err(_) => create_folder(path.into()),
        };
    }
    let name: String =
        name.chars().take(64).map(|c| if c.is_alphanumeric() || c == '-' { c } else { '_' }).collect();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let mut path = PathBuf::from(format!("{name}-{time}.bench"));
    for number in 2.. {
        match make(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                path = format!("{name}-{time}-{number}.bench").into()
            }
            Err(error) => return Err(failure(&path, &error)),
            Ok(()) => break,
        }
    }
    Ok(path)
}

pub fn write_run(folder: &Path, outcome: &Outcome, figures: &[Reading]) -> Result<()> {
    let metrics: Value = figures.iter().map(|figure| (&*figure.name, figure.value)).collect();
    let summary = json!({"duration_s": outcome.length.as_secs_f64(), "metrics": metrics, "load": outcome.requests.as_ref().map(json::requests)});
    write(&folder.join("run.json"), |out| json::print(&summary, out))?;
    if let Some(requests) = &outcome.requests {
        write(&folder.join("latency.hgrm"), |out| hgrm::write(&requests.latency, out))?;
        if requests.rate.is_some() {
            write(&folder.join("service-time.hgrm"), |out| hgrm::write(&requests.service, out))?;
        }
    }
    let Some(recording) = &outcome.recording else { return Ok(()) };
    let scope = Scope::whole(recording);
    let owner = |pid| outcome.owner(pid).map(|owner| owner.0.clone());
    write(&folder.join("snapshot.stall"), |out| snapshot::write(recording, out))?;
    write(&folder.join("threads.csv"), |out| tables::threads(&scope, &owner, out))?;
    write(&folder.join("counters.txt"), |out| tables::counters(&scope, &owner, out))?;
    write(&folder.join("timeline.jsonl"), |out| tables::timeline(&scope, &owner, out))?;
    if let Ok(flame) = Export::Svg.of(&scope, None) {
        write(&folder.join("flame.svg"), flame)?;
    }
    Ok(())
}

/// What decides how fast it is, as far as that can be read.
pub fn machine(machine: &Machine) -> Value {
    let read = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let line = |path: &str, key: &str| {
        Some(read(path)?.lines().find_map(|line| line.strip_prefix(key))?.trim_matches([' ', '"']).to_owned())
    };
    let mut described = json::machine(machine);
    described["topology"] = machine
        .topology
        .iter()
        .map(|cpu| json!({"cpu": cpu.number, "core": cpu.core, "node": cpu.node}))
        .collect();
    for (key, value) in [
        ("system", line("/etc/os-release", "PRETTY_NAME=")),
        ("memory", line("/proc/meminfo", "MemTotal:")),
        ("governor", read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")),
        ("transparent_hugepages", read("/sys/kernel/mm/transparent_hugepage/enabled")),
        ("load_average", read("/proc/loadavg")),
    ] {
        described[key] = json!(value);
    }
    described
}

/// The scenario with its flags and defaults applied, and its secrets redacted.
pub fn configuration(bench: &Bench, runs: u32, profile_runs: u32) -> Result<Value> {
    let (scenario, time) = (bench.scenario, |span: Option<Span>| span.map(|span| span.to_string()));
    let process = |variant: &Variant, process: &Process| {
        json!({
            "name": process.name, "role": process.role.name(), "command": process.command.shown(),
            "env": process.variables.iter().map(|(name, value)| (name, redact::variable(name, value))).collect::<Value>(),
            "dir": std::path::absolute(&process.folder).ok().map(|folder| folder.display().to_string()),
            "port": process.port.map(|port| if let Port::Fixed(port) = port { json!(port) } else { json!("auto") }),
            "ready": process.ready.as_ref().map(ToString::to_string),
            "ready_url": process.ready_url.as_deref().map(redact::text), "ready_timeout": time(process.ready_timeout),
            "cpus": cpus::list(&bench.cpus_of(variant, Some(process))),
        })
    };
    let variant = |variant: &Variant| {
        let load = Cast::new(scenario, variant, bench.scratch.path())?.plan()?.map(|plan| {
            let mut load: Value = plan.settings().into_iter().collect();
            load["load"] = json!(redact::text(&variant.load.urls.join(" ")));
            load["cpus"] = json!(cpus::list(&bench.cpus_of(variant, None)));
            load
        });
        let processes: Value = variant.processes.iter().map(|own| process(variant, own)).collect();
        Ok(json!({"name": variant.name, "processes": processes, "load": load}))
    };
    let metrics = scenario.metrics.iter().map(|metric| json!({"name": *metric.name, "regex": metric.regex.as_str(), "better": metric.better.name()}));
    let is_job_alone = scenario.is_job_alone();
    Ok(json!({
        "name": scenario.name, "stalltop": env!("CARGO_PKG_VERSION"), "arguments": bench.arguments,
        "started": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        "setup": scenario.setup.as_ref().map(|setup| setup.command.shown()),
        "runs": runs,
        "warmup": time(scenario.warmup.or((!is_job_alone).then(|| Span(scenario.warmup())))),
        "duration": time(scenario.duration.or((!is_job_alone).then(|| Span(scenario.duration())))),
        "profile": {
            "runs": profile_runs, "delay": time(scenario.profile.delay), "duration": time(scenario.profile.duration),
            "frequency": scenario.profile.frequency,
        },
        "metrics": metrics.collect::<Value>(),
        "variants": scenario.variants.iter().map(variant).collect::<Result<Value>>()?,
    }))
}
