//! Starts the best sources that are allowed, and says what is missing.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::access::{Capabilities, SamplerChoice};
use super::cgroup_stats::CgroupStatsReader;
use super::neighbours::NeighbourScanner;
use super::offcpu::OffCpuSampler;
use super::perf::{ExtraEvents, PerfScopeChoice, PerfSettings, PerfSource};
use super::pmu::{CounterChoice, EventChoice, EventCode, TargetCounters};
use super::process_sizes::ProcessSizes;
use super::ptrace::{self, PtraceSource};
use super::set::Sources;
use super::stack_reader::StackReader;
use super::thread_stats::ThreadStats;
use super::{Context, Overhead, Source, TracerBudget, descriptors, now};
use crate::model::{Ability, Access, HintReceivers, Limitation, Nanos, Observation, Pid, Text};
use crate::process::{Arrival, ProcessTable, Selector};
use crate::sys::users;

/// What to watch, and how.
pub struct SourceSettings {
    pub roots: Vec<Pid>,
    /// Whatever matches it is a root too, now and later.
    pub selector: Option<Selector>,
    /// The one root is our own child, held before its exec.
    pub is_held: bool,
    /// stalltop launched the target, and so may pause it without asking.
    pub is_launched: bool,
    pub sampler: SamplerChoice,
    pub perf_scope: PerfScopeChoice,
    pub frequency: Option<u32>,
    pub event: Option<EventChoice>,
    pub counters: CounterChoice,
    /// In percent of a core.
    pub max_overhead: f64,
    pub tracer_budget: Arc<TracerBudget>,
    /// This very command under sudo, to suggest where root would help.
    pub sudo: Text,
}

#[cfg(test)]
impl SourceSettings {
    /// Settings that attach to `pid`, with whichever sampler and counters the machine has.
    pub fn attached_to(pid: Pid) -> Self {
        Self {
            roots: vec![pid],
            selector: None,
            is_held: false,
            is_launched: false,
            sampler: SamplerChoice::Auto,
            perf_scope: PerfScopeChoice::Threads,
            frequency: None,
            event: None,
            counters: CounterChoice::Auto,
            max_overhead: 2.0,
            tracer_budget: TracerBudget::new(2.0),
            sudo: Text::default(),
        }
    }
}

pub struct Started {
    /// Its first events describe everything that exists at the start.
    pub sources: Sources,
    /// The start of the recording, on the monotonic clock.
    pub time: Nanos,
    /// There are no stacks, and [`Message::StartPtrace`](super::Message::StartPtrace) would give some.
    pub offers_ptrace: bool,
}

/// `others` are sources from higher layers. They come last.
pub fn start(
    settings: &SourceSettings,
    hints: HintReceivers,
    others: Vec<Box<dyn Source>>,
) -> Result<Started> {
    let descriptors = descriptors();
    let capabilities = Capabilities::detect(&settings.sudo, settings.counters);
    check_event(settings, &capabilities)?;
    let mut context = Context {
        time: now(),
        ending: None,
        table: ProcessTable::new(&settings.roots, settings.selector.clone()),
        access: initial_access(settings, &capabilities),
        overhead: Overhead {
            tracers: settings.tracer_budget.clone(),
            switches: 0,
            counters_cost: Nanos::ZERO,
        },
        out: Vec::new(),
    };
    let is_all = settings.selector.as_ref().is_some_and(Selector::is_all);
    let perf_settings = PerfSettings {
        scope: settings.perf_scope,
        is_all,
        extras: extra_events(settings, &capabilities),
        cpu: capabilities.cpu,
        frequency: settings.frequency,
        event: settings.event.as_ref().map(|event| event.name.clone()),
        is_held: settings.is_held,
        max_overhead: settings.max_overhead,
        descriptors: descriptors.events,
        sudo: settings.sudo.clone(),
    };
    let counters = capabilities
        .counters
        .map(|set| TargetCounters::new(set, settings.counters, settings.max_overhead, now()));
    let group = settings.selector.as_ref().and_then(Selector::cgroup);
    let thread_stats = ThreadStats::new(&mut context, counters, group, descriptors.totals);
    let cgroup_stats = CgroupStatsReader::new(group, settings.roots.first().copied().filter(|_| !is_all));
    let mut sources: Vec<Box<dyn Source>> = vec![Box::new(thread_stats)];

    let mut threads = context.table.scanner().search();
    let perf = match capabilities.perf {
        Ok(()) if settings.sampler == SamplerChoice::Ptrace => {
            Err(Limitation::new("the ptrace sampler was chosen"))
        }
        Ok(()) => PerfSource::open(perf_settings, hints.capture, &mut threads, &mut context),
        Err(gap) => Err(gap),
    };
    context.time = now();
    context.table.add_listed(&threads, Arrival::Existing);
    let mut offers_ptrace = false;
    match perf {
        Ok(perf) => {
            sources.push(Box::new(perf));
            sources.push(Box::new(StackReader::start(hints.stacks)?));
        }
        Err(gap) => {
            let mut ptrace = PtraceSource::new(settings.roots.clone(), settings.frequency, hints.stacks);
            offers_ptrace = go_without_perf(settings, gap, &mut ptrace, &mut context)?;
            sources.push(Box::new(ptrace));
        }
    }
    sources.push(Box::new(OffCpuSampler::new(hints.waits, is_all)));
    sources.push(Box::new(ProcessSizes::default()));
    sources.push(Box::new(cgroup_stats));
    if !matches!(settings.selector, Some(Selector::All { user: None })) {
        sources.push(Box::new(NeighbourScanner::default()));
    }
    sources.extend(others);

    let access = &context.access;
    log::info!(
        "sampling {} threads with {} at {} Hz",
        threads.len(),
        access.sampler.name(),
        access.frequency
    );
    for explanation in access.explanations() {
        log::info!("{explanation}");
    }
    let time = context.time;
    context.out.insert(0, Observation::Access(access.clone().into()).at(time));
    Ok(Started { sources: Sources::new(sources, context, settings.roots.clone()), time, offers_ptrace })
}

/// Fails if the user has chosen an event that cannot be sampled.
fn check_event(settings: &SourceSettings, capabilities: &Capabilities) -> Result<()> {
    let Some(event) = &settings.event else { return Ok(()) };
    let gap = match settings.sampler {
        SamplerChoice::Ptrace => Some(Limitation::new("the ptrace sampler has only CPU time")),
        _ => capabilities.why_not_sampled(event),
    };
    match gap {
        Some(gap) => bail!("cannot sample {}: {}", event.name, gap.advice()),
        None => Ok(()),
    }
}

fn sudo_unless_root(settings: &SourceSettings) -> Option<Text> {
    (!users::is_root()).then(|| settings.sudo.clone())
}

fn initial_access(settings: &SourceSettings, capabilities: &Capabilities) -> Access {
    let mut access = Access { gaps: capabilities.gaps.clone(), ..Access::default() };
    if let Some((_, unit)) = capabilities.counters.as_ref().and_then(|set| set.stalls.ok()) {
        access.stall_unit = unit;
    }
    // A held child is not yet what it will be: under sudo, it has only just changed its user.
    if !settings.is_held
        && let Some(reason) = ptrace::first_if_all(&settings.roots, ptrace::memory_refusal)
    {
        access.gaps.insert(
            Ability::WaitStacks,
            Limitation { reason: reason.into(), remedy: sudo_unless_root(settings) },
        );
    }
    access
}

fn extra_events(settings: &SourceSettings, capabilities: &Capabilities) -> ExtraEvents {
    let chosen = settings.event.as_ref().map(|event| event.code).filter(|&code| code != EventCode::CPU_CLOCK);
    // A counter's interrupts can be slow, above all in a guest, and the kernel then lowers the sampling rate
    // of the whole machine. So counters are sampled only if the user asks for that.
    let samples_counters =
        settings.counters == CounterChoice::On || chosen.is_some_and(|code| !code.is_software());
    let counters = capabilities.counters.as_ref().filter(|_| samples_counters);
    ExtraEvents {
        chosen,
        wakeups: capabilities.wakeups,
        cycles_per_second: counters.map(|set| set.cycles_per_second),
    }
}

/// Starts the ptrace sampler if the user has agreed to that. Returns whether it can be offered instead.
fn go_without_perf(
    settings: &SourceSettings,
    gap: Limitation,
    ptrace: &mut PtraceSource,
    context: &mut Context,
) -> Result<bool> {
    if settings.sampler == SamplerChoice::Perf
        || settings.perf_scope == PerfScopeChoice::Cgroup
        || settings.event.is_some()
    {
        bail!("cannot sample with perf: {}", gap.advice());
    }
    for ability in [Ability::Stacks, Ability::KernelStacks, Ability::Switches, Ability::Wakeups] {
        context.access.gaps.insert(ability, gap.clone());
    }
    let is_chosen = settings.sampler == SamplerChoice::Ptrace;
    match ptrace.refusal() {
        Some(refusal) if is_chosen => {
            let gap = Limitation { reason: refusal.into(), remedy: sudo_unless_root(settings) };
            bail!("cannot sample with ptrace: {}", gap.advice())
        }
        Some(refusal) => {
            let reason = format!("{}, and {refusal}", gap.reason).into();
            context.access.gaps.insert(Ability::Stacks, Limitation { reason, ..gap });
        }
        None if is_chosen || settings.is_launched => ptrace.start(context)?,
        None => return Ok(true),
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;
    use crate::model::{EventKind, hint_channels};
    use crate::source::Ending;

    #[test]
    fn a_poll_does_not_report_an_exit_ahead_of_the_records_before_it() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid(child.id().cast_signed());
        let settings = SourceSettings::attached_to(pid);
        let Started { mut sources, time, .. } = start(&settings, hint_channels().1, Vec::new()).unwrap();
        // This closes its input.
        child.wait().unwrap();
        let exit = EventKind::Exit { tid: pid.main_thread() }.at(time);
        assert_eq!(sources.poll(None, false), None);
        assert!(!sources.take().contains(&exit));
        assert_eq!(sources.poll(None, true), Some(Ending::TargetEnded));
        assert!(sources.take().contains(&exit));
    }
}
