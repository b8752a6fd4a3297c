//! Opens perf events on the threads that exist at the start, or on a scope that holds them.

use std::io;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::coverage::UncoveredThreads;
use super::sampler::PerfSampler;
use super::scope_chooser::{PerfScopeChoice, ScopeChooser};
use super::streams::ExtraEvents;
use super::thread_event_cost;
use crate::model::{Access, Limitation, Pid, Sampler, Text, Tid};
use crate::process::proc;
use crate::source::Context;
use crate::source::overhead::clamp_frequency;
use crate::source::pmu::CpuInfo;
use crate::source::proc_files::machine::sysctl;
use crate::sys::{self, users};

const DEFAULT_FREQUENCY: u32 = 999;
const DEFAULT_FREQUENCY_OF_ALL: u32 = 99;
/// How often to search for threads that were started while events were being opened.
const ATTACH_PASSES: usize = 4;
const RAISE_DESCRIPTORS: &str = "ulimit -n 1048576";

pub struct PerfSettings {
    pub scope: PerfScopeChoice,
    /// The target is every process that the user may see.
    pub is_all: bool,
    pub cpu: CpuInfo,
    pub extras: ExtraEvents,
    pub frequency: Option<u32>,
    /// The name of the event that the user chose.
    pub event: Option<Text>,
    /// The only root is our own child, held before its exec, and its events start at that exec.
    pub is_held: bool,
    /// The overhead budget, in percent of a core.
    pub max_overhead: f64,
    /// How many descriptors the events may take.
    pub descriptors: usize,
    pub sudo: Text,
}

impl PerfSettings {
    pub fn wanted_frequency(&self) -> u32 {
        self.frequency.unwrap_or(if self.is_all { DEFAULT_FREQUENCY_OF_ALL } else { DEFAULT_FREQUENCY })
    }
}

fn ring_gap(error: &io::Error) -> Limitation {
    if error.raw_os_error() == Some(libc::EMFILE) {
        return Limitation {
            reason: "there are too few descriptors".into(),
            remedy: Some(RAISE_DESCRIPTORS.into()),
        };
    }
    let reason = format!("no ring buffer fits in the locked-memory limit ({})", sys::describe(error));
    Limitation { reason: reason.into(), remedy: Some("ulimit -l 8192".into()) }
}

fn thread_gap(pid: Pid, error: &io::Error, sudo: &Text) -> Limitation {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            Limitation { reason: "too few descriptors".into(), remedy: Some(RAISE_DESCRIPTORS.into()) }
        }
        Some(libc::EACCES | libc::EPERM) => Limitation {
            reason: format!("process {pid} refuses this user").into(),
            remedy: (!users::is_root()).then(|| sudo.clone()),
        },
        _ => Limitation::new(format!("perf events fail on process {pid}: {}", sys::describe(error))),
    }
}

/// Opens events on `threads`, and adds to that list the threads that are started meanwhile.
pub fn open(
    settings: &PerfSettings,
    chooser: &mut ScopeChooser,
    threads: &mut Vec<(Pid, Tid)>,
    context: &mut Context,
) -> Result<(PerfSampler, UncoveredThreads), Limitation> {
    let limit = sysctl("perf_event_max_sample_rate").map_or(u32::MAX, |limit| limit.max(1) as u32);
    let frequency =
        clamp_frequency(settings.wanted_frequency(), limit, "kernel.perf_event_max_sample_rate", context);
    let mut access = Access {
        sampler: Sampler::CpuClock,
        frequency,
        event: settings.event.clone(),
        ..context.access.clone()
    };
    let mut sampler = PerfSampler::new(
        &access,
        settings.cpu.clone(),
        settings.extras,
        settings.is_held,
        settings.descriptors,
    )
    .map_err(|error| ring_gap(&error))?;

    let uncovered = if open_shared(settings, chooser, &mut sampler, threads)? {
        *threads = context.table.scanner().all_threads();
        context.table.sees_other_processes = true;
        UncoveredThreads::default()
    } else {
        open_on_threads(&mut sampler, threads, &settings.sudo, context)?
    };
    access.perf_scope = sampler.scope_kind();
    context.access = access;
    context.table.has_records = true;
    Ok((sampler, uncovered))
}

/// Returns whether shared events have been opened.
fn open_shared(
    settings: &PerfSettings,
    chooser: &mut ScopeChooser,
    sampler: &mut PerfSampler,
    threads: &[(Pid, Tid)],
) -> Result<bool, Limitation> {
    let is_required = settings.scope == PerfScopeChoice::Cgroup;
    if is_required && !chooser.may_share() {
        let remedy = (!users::is_root()).then(|| settings.sudo.clone());
        return Err(Limitation { reason: "events on a cgroup need root or CAP_PERFMON".into(), remedy });
    }
    let processes = Vec::from_iter(threads.iter().map(|&(pid, _)| pid).dedup());
    let is_large = thread_event_cost::are_costly(sampler.events_per_thread())
        || UncoveredThreads::are_too_many(threads.len(), sampler.descriptor_needs());
    let Some(scope) = chooser.first_scope(&processes, settings.is_all, is_large) else { return Ok(false) };
    match sampler.move_to(scope) {
        Ok(()) => Ok(true),
        Err(error) if is_required => {
            Err(Limitation::new(format!("events on a cgroup fail: {}", sys::describe(&error))))
        }
        Err(_) => {
            chooser.give_up();
            Ok(false)
        }
    }
}

fn open_on_threads(
    sampler: &mut PerfSampler,
    threads: &mut Vec<(Pid, Tid)>,
    sudo: &Text,
    context: &mut Context,
) -> Result<UncoveredThreads, Limitation> {
    let mut uncovered = UncoveredThreads::default();
    let mut covered = 0;
    let mut failures = Vec::new();
    let mut new_threads = threads.clone();
    let are_too_many = UncoveredThreads::are_too_many(threads.len(), sampler.descriptor_needs());
    if are_too_many {
        log::info!(
            "{} threads are too many for all to get perf events, so only those that run get any",
            threads.len()
        );
    }
    let is_idle = |pid, tid| proc::thread_stat(pid, tid).is_ok_and(|stat| stat.state != 'R');
    for _ in 0..ATTACH_PASSES {
        for &(pid, tid) in &new_threads {
            // The first thread shows whether any can be sampled at all.
            if are_too_many && covered > 0 && is_idle(pid, tid) {
                uncovered.add(tid);
                continue;
            }
            match sampler.cover(tid) {
                Ok(()) => covered += 1,
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && covered > 0 => uncovered.add(tid),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => failures.push((pid, error)),
            }
        }
        let known = FxHashSet::from_iter(threads.iter());
        new_threads = context.table.scanner().search();
        new_threads.retain(|thread| !known.contains(thread));
        threads.extend(&new_threads);
    }
    if let Some((pid, error)) = failures.first() {
        log::warn!("cannot open perf events on {} threads, first in process {pid}: {error}", failures.len());
        let gap = thread_gap(*pid, error, sudo);
        if covered == 0 {
            return Err(gap);
        }
        let remedy = gap.remedy.map(|command| format!("; run: {command}")).unwrap_or_default();
        let failed = failures.len();
        let all = threads.len();
        context.notice(format!("{failed} of {all} threads are not sampled: {}{remedy}", gap.reason));
    }
    Ok(uncovered)
}
