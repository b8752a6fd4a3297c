//! Combines the sampler, the poller and the search for new threads into one stream of events.

use std::os::fd::RawFd;
use std::time::Duration;

use anyhow::{Result, bail};

use super::Governor;
use super::access::{SamplerChoice, Survey, sysctl};
use super::confines::ConfinesReader;
use super::family::Family;
use super::java::JavaMaps;
use super::now;
use super::peek::Peeker;
use super::perf::{Extras, PerfSampler};
use super::pmu::{Choice, Code, Cpu};
use super::poller::Poller;
use super::ptrace::{self, PtraceSampler};
use super::waits::Watcher;
use crate::model::{
    Ability, Access, Event, EventKind, Gap, Nanos, Pid, Sampler, Text, Tid, Tracer, Tracing, Wishes,
};
use crate::sys::{self, limits, users};
use crate::target::cgroup::Cgroup;
use crate::target::process;

const PERF_FREQUENCY: u32 = 999;
const PTRACE_FREQUENCY: u32 = 99;
/// Each sample pauses the thread for up to 0.1 ms, so more would cost it over a tenth of its time.
const MAX_PTRACE_FREQUENCY: u32 = 1000;
/// Searches for threads that were started while events were being opened.
const ATTACH_PASSES: usize = 4;

/// With more, replacing every event would hold up the rings for too long.
const MAX_THREADS_TO_FIT: usize = 256;
/// What a switch record or a wake-up costs the target.
const SWITCH_COST: Nanos = Nanos(400);

const MISSED_CHILDREN: &str = "child processes ended too soon to be seen, and their CPU time is missing; only perf events can follow those";

/// What to watch, and how.
pub struct Request {
    pub roots: Vec<Pid>,
    /// Whatever is in it is a root too, now and later.
    pub group: Option<Cgroup>,
    /// The one root is our own child, held before its exec.
    pub launched: bool,
    pub sampler: SamplerChoice,
    pub frequency: Option<u32>,
    pub event: Option<Choice>,
    /// In percent of a core.
    pub max_overhead: f64,
    /// This very command under sudo, to suggest where root would help.
    pub sudo: Text,
    pub wishes: Wishes,
}

enum Stacks {
    None,
    Perf(Box<PerfSampler>),
    Ptrace(PtraceSampler),
}

pub struct Watch {
    request: Request,
    access: Access,
    family: Family,
    poller: Poller,
    stacks: Stacks,
    roots_ended: bool,
    peeker: Peeker,
    /// It starts with the first drain, when a launched command is no longer a copy of us.
    watcher: Option<Watcher>,
    /// Of switch records.
    pub governor: Governor,
    confines: ConfinesReader,
    /// Absent until the user has agreed to it.
    java: Option<JavaMaps>,
}

impl Watch {
    /// Everything that exists at the start goes into `out`, timed at the start of the recording,
    /// which is returned too.
    pub fn start(request: Request, out: &mut Vec<Event>) -> Result<(Self, Nanos)> {
        let descriptors = limits::raise_descriptors();
        let survey = Survey::take(&request.sudo);
        if let Some(event) = &request.event {
            let ptrace = (request.sampler == SamplerChoice::Ptrace)
                .then(|| Gap::new("the ptrace sampler has only CPU time"));
            if let Some(gap) = ptrace.or_else(|| survey.refusal(event)) {
                bail!("cannot sample {}: {}", event.name, gap.advice());
            }
        }
        let Survey { mut perf, cpu, counters, wakeups, mut gaps } = survey;
        // A held child is not yet what it will be: under sudo, it has only just changed its user.
        let secrecy = request
            .roots
            .iter()
            .map(|&pid| ptrace::secrecy(pid).filter(|_| !request.launched))
            .collect::<Option<Vec<_>>>();
        if let Some(reason) = secrecy.and_then(|reasons| reasons.into_iter().next()) {
            gaps.insert(
                Ability::WaitStacks,
                Gap { reason: reason.into(), remedy: (!users::is_root()).then(|| request.sudo.clone()) },
            );
        }
        let stall_unit =
            counters.as_ref().and_then(|set| set.stalls.ok()).map(|stalls| stalls.1).unwrap_or_default();
        let access = Access { gaps, stall_unit, ..Access::default() };
        let mut chosen = request.event.as_ref().map(|event| event.code);
        if chosen.take_if(|code| *code == Code::CPU_CLOCK).is_some() {
            perf = perf.map(|_| Sampler::CpuClock);
        }
        let extras =
            Extras { chosen, wakeups, cycles_per_second: counters.as_ref().map(|set| set.cycles_per_second) };
        let poller = Poller::new(counters, access.gap(Ability::QueueTime).is_none(), descriptors / 5);
        let family = Family::new(
            &request.roots,
            request.roots.first().copied().filter(|_| request.launched),
            request.group.clone(),
        );
        let confines = ConfinesReader::new(request.group.as_ref(), request.roots.first().copied());
        let mut watch = Self {
            governor: Governor::new(request.max_overhead, SWITCH_COST, Nanos::ZERO, now()),
            watcher: None,
            request,
            access,
            family,
            poller,
            stacks: Stacks::None,
            roots_ended: false,
            peeker: Peeker::default(),
            confines,
            java: None,
        };

        let mut threads = watch.family.search();
        let opened = match watch.request.sampler {
            SamplerChoice::Ptrace => {
                Err(perf.err().unwrap_or_else(|| Gap::new("the ptrace sampler was chosen")))
            }
            _ => perf.and_then(|sampler| {
                watch.open_perf((sampler, cpu, extras), &mut threads, descriptors / 5 * 3, out)
            }),
        };
        let start = now();
        watch.follow(&threads, start, false, out);
        if let Err(gap) = opened {
            watch.go_without_perf(gap, out)?;
        }
        out.insert(0, EventKind::Access(watch.access.clone().into()).at(start));
        if watch.access.gap(Ability::Switches).is_none() {
            out.push(EventKind::Tracing { tracer: Tracer::Switches, state: Tracing::On }.at(start));
        }
        Ok((watch, start))
    }

    fn open_perf(
        &mut self,
        (sampler, cpu, extras): (Sampler, Cpu, Extras),
        threads: &mut Vec<(Pid, Tid)>,
        descriptors: usize,
        out: &mut Vec<Event>,
    ) -> Result<(), Gap> {
        let limit = sysctl("perf_event_max_sample_rate").map_or(u32::MAX, |limit| limit.max(1) as u32);
        let frequency = self.clamp_frequency(PERF_FREQUENCY, limit, "kernel.perf_event_max_sample_rate", out);
        let access = Access {
            sampler,
            frequency,
            event: self.request.event.as_ref().map(|event| event.name.clone()),

            ..self.access.clone()
        };
        let mut perf =
            PerfSampler::new(&access, cpu, extras, self.request.launched, descriptors).map_err(|error| {
                let reason =
                    format!("no ring buffer fits in the locked-memory limit ({})", sys::describe(&error));
                Gap { reason: reason.into(), remedy: Some("ulimit -l 8192".into()) }
            })?;
        let (mut covered, mut failures) = (0, Vec::new());
        let mut fresh = threads.clone();
        for _ in 0..ATTACH_PASSES {
            for &(pid, tid) in &fresh {
                match perf.cover(tid) {
                    Ok(()) => covered += 1,
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => failures.push((pid, error)),
                }
            }
            let known: rustc_hash::FxHashSet<_> = threads.iter().collect();
            fresh = self.family.search().into_iter().filter(|thread| !known.contains(thread)).collect();
            threads.extend(&fresh);
        }
        if let Some((pid, error)) = failures.first() {
            let (cause, remedy) = match error.raw_os_error() {
                Some(libc::EMFILE) => ("too few descriptors".into(), Some("ulimit -n 1048576".into())),
                Some(libc::EACCES | libc::EPERM) => (format!("process {pid} refuses this user"), self.sudo()),
                _ => (format!("perf events fail on process {pid}: {}", sys::describe(error)), None),
            };
            if covered == 0 {
                return Err(Gap { reason: cause.into(), remedy });
            }
            let remedy = remedy.map(|command| format!("; run: {command}")).unwrap_or_default();
            let notice =
                format!("{} of {} threads are not sampled: {cause}{remedy}", failures.len(), threads.len());
            out.push(EventKind::Notice(notice.into()).at(now()));
        }
        (self.access, self.stacks) = (access, Stacks::Perf(perf.into()));
        Ok(())
    }

    fn go_without_perf(&mut self, gap: Gap, out: &mut Vec<Event>) -> Result<()> {
        if self.request.sampler == SamplerChoice::Perf || self.request.event.is_some() {
            bail!("cannot sample with perf: {}", gap.advice());
        }
        let refusal = self.ptrace_refusal();
        for ability in [Ability::Stacks, Ability::KernelStacks, Ability::Switches, Ability::Wakeups] {
            self.access.gaps.insert(ability, gap.clone());
        }
        match (refusal, self.request.sampler) {
            (Some(refusal), SamplerChoice::Ptrace) => {
                bail!(
                    "cannot sample with ptrace: {}",
                    Gap { reason: refusal.into(), remedy: self.sudo() }.advice()
                )
            }
            (Some(refusal), _) => {
                let reason = format!("{}, and {refusal}", gap.reason).into();
                self.access.gaps.insert(Ability::Stacks, Gap { reason, ..gap });
            }
            (None, choice) if choice == SamplerChoice::Ptrace || self.request.launched => {
                self.start_ptrace(out)?
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn sudo(&self) -> Option<Text> {
        (!users::is_root()).then(|| self.request.sudo.clone())
    }

    fn ptrace_refusal(&self) -> Option<String> {
        let refusals: Option<Vec<String>> =
            self.request.roots.iter().map(|&pid| ptrace::refusal(pid)).collect();
        refusals?.into_iter().next()
    }

    /// There are no stacks, and the ptrace sampler would give some.
    pub fn could_use_ptrace(&self) -> bool {
        matches!(self.stacks, Stacks::None) && self.ptrace_refusal().is_none()
    }

    pub fn start_ptrace(&mut self, out: &mut Vec<Event>) -> Result<()> {
        let frequency =
            self.clamp_frequency(PTRACE_FREQUENCY, MAX_PTRACE_FREQUENCY, "the ptrace sampler's limit", out);
        let launched = self.request.roots.first().copied().filter(|_| self.request.launched);
        let sampler = PtraceSampler::start(
            frequency,
            launched,
            self.access.gap(Ability::QueueTime).is_none(),
            self.request.wishes.clone(),
        )?;
        sampler.follow(self.poller.living());
        self.stacks = Stacks::Ptrace(sampler);
        self.access.gaps.remove(&Ability::Stacks);
        (self.access.sampler, self.access.frequency) = (Sampler::Ptrace, frequency);
        out.push(EventKind::Access(self.access.clone().into()).at(now()));
        Ok(())
    }

    fn clamp_frequency(&self, default: u32, limit: u32, source: &str, out: &mut Vec<Event>) -> u32 {
        let wanted = self.request.frequency.unwrap_or(default);
        if wanted > limit {
            let notice = format!("sampling at {limit} Hz instead of {wanted}: that is {source}");
            out.push(EventKind::Notice(notice.into()).at(now()));
        }
        wanted.min(limit)
    }

    /// Follows those of `threads` that are new.
    fn follow(&mut self, threads: &[(Pid, Tid)], time: Nanos, newborn: bool, out: &mut Vec<Event>) {
        let mut previous = None;
        for &(pid, tid) in threads {
            if self.poller.knows(tid) {
                continue;
            }
            let Some(stat) = process::thread_stat(pid, tid).ok().filter(|stat| !process::is_ending(stat))
            else {
                continue;
            };
            let name = Text::from(stat.comm);
            self.poller.follow(pid, tid, name.clone(), newborn);
            self.watcher.iter().for_each(|watcher| watcher.stir([(pid, tid)]));
            out.push(EventKind::Named { pid, tid, name }.at(time));
            // perf reports only what is mapped from now on. A held child is still a copy of us.
            if !newborn && previous.replace(pid) != Some(pid) && !self.request.launched {
                self.read_maps(pid, time, out);
            }
        }
        if let Stacks::Ptrace(sampler) = &self.stacks {
            sampler.follow(self.poller.living());
        }
    }

    fn read_maps(&self, pid: Pid, time: Nanos, out: &mut Vec<Event>) {
        if let (Stacks::Perf(_), Ok(mappings)) = (&self.stacks, process::mappings(pid)) {
            out.extend((!mappings.is_empty()).then(|| EventKind::Maps { pid, mappings }.at(time)));
        }
    }

    /// Returns when a ring is filling up or `also` is readable, and after `timeout` at the latest.
    pub fn wait(&self, timeout: Duration, also: impl IntoIterator<Item = RawFd>) {
        let rings = if let Stacks::Perf(perf) = &self.stacks { Some(perf.descriptors()) } else { None };
        sys::perf::wait_readable(rings.into_iter().flatten().chain(also), timeout);
    }

    pub fn processes(&self) -> Vec<Pid> {
        let mut pids: Vec<_> = self.poller.living().map(|thread| thread.0).collect();
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    /// Pauses or resumes switch records, as their share of the budget allows.
    pub fn govern(&mut self, sharers: usize, time: Nanos) -> Option<Event> {
        let Stacks::Perf(perf) = &mut self.stacks else { return None };
        self.governor.charge(std::mem::take(&mut perf.switch_records), sharers, time).then(|| {
            perf.trace_switches(!self.governor.is_paused);
            let state = if self.governor.is_paused { Tracing::Paused } else { Tracing::On };
            EventKind::Tracing { tracer: Tracer::Switches, state }.at(now())
        })
    }

    /// Collects what has been gathered up to `time`, with `others` merged in. It is cheap, and must be frequent.
    pub fn drain(&mut self, time: Nanos, mut others: Vec<Event>, out: &mut Vec<Event>) {
        if self.watcher.is_none() {
            self.watcher = Watcher::start(self.request.wishes.clone(), !self.access.sampler.is_perf()).ok();
            self.watcher.iter().for_each(|watcher| watcher.stir(self.poller.living()));
        }
        others.extend(self.watcher.iter().flat_map(Watcher::drain));
        others.sort_by_key(|event| event.time);
        let events = match &mut self.stacks {
            Stacks::None => return out.append(&mut others),
            Stacks::Perf(perf) => {
                others.extend(self.peeker.drain(&self.request.wishes));
                perf.drain(time, others)
            }
            Stacks::Ptrace(sampler) => {
                out.append(&mut others);
                sampler.drain(time, out);
                let threads = self.family.search();
                return if !threads.is_empty() {
                    self.follow(&threads, time, true, out)
                };
            }
        };
        for event in events {
            match event.kind {
                EventKind::Fork { pid, tid, .. } | EventKind::Named { pid, tid, .. }
                    if !self.poller.knows(tid) =>
                {
                    self.family.adopt(pid);
                    self.watcher.iter().for_each(|watcher| watcher.stir([(pid, tid)]));
                    self.poller.follow(
                        pid,
                        tid,
                        Text::default(),
                        matches!(event.kind, EventKind::Fork { .. }),
                    );
                }
                EventKind::Exit { tid } => self.poller.retire(tid, event.time, out),
                _ => {}
            }
            out.push(event);
        }
    }

    /// Reads every thread's totals, and makes up for anything that a full ring dropped.
    pub fn poll(&mut self, time: Nanos, out: &mut Vec<Event>) {
        self.welcome(time, out);
        let threads = self.family.search();
        self.follow(&threads, time, true, out);
        self.fit_stacks();
        self.java.iter_mut().for_each(|java| java.poll(out));

        if let Stacks::Perf(perf) = &mut self.stacks
            && std::mem::take(&mut perf.overflowed)
        {
            self.processes().into_iter().for_each(|pid| self.read_maps(pid, time, out));
        }
        self.poller.poll(time, out);
        self.watcher.iter().for_each(|watcher| watcher.stir(self.poller.stirring()));
        let allowed = self.poller.allowed_cpus();
        out.push(EventKind::Confines(self.confines.read(&allowed).into()).at(time));
        out.extend((!allowed.is_empty()).then(|| EventKind::Allowed(allowed).at(time)));
        if self.all_ended() {
            // There will be no later poll to report the exits.
            self.poller.poll(time, out);
        }
        if !matches!(self.stacks, Stacks::Perf(_)) && self.poller.has_missed_children() {
            out.push(EventKind::Notice(MISSED_CHILDREN.into()).at(time));
        }
    }

    /// Whether the processes attached to have just ended, so that the next poll should not wait.
    pub fn roots_just_ended(&mut self) -> bool {
        let is_alive = |&pid: &Pid| process::stat(pid).is_ok_and(|stat| process::is_alive(&stat));
        let ended = match self.stacks {
            Stacks::Perf(_) => self.all_ended(),
            _ => !self.request.roots.iter().any(is_alive),
        };
        ended && !std::mem::replace(&mut self.roots_ended, true)
    }

    /// Starts on the processes that have entered the target's cgroup from outside.
    fn welcome(&mut self, time: Nanos, out: &mut Vec<Event>) {
        let newcomers = self.family.newcomers().into_iter();
        let threads: Vec<_> =
            newcomers.flat_map(|pid| process::threads(pid).map(move |tid| (pid, tid))).collect();
        if let (Stacks::Perf(perf), false) = (&mut self.stacks, threads.is_empty()) {
            perf.release_ended();
            let mut errors =
                threads.iter().filter_map(|&(_, tid)| perf.cover(tid).err()).collect::<Vec<_>>().into_iter();
            if let Some(error) = errors.find(|error| error.raw_os_error() != Some(libc::ESRCH)) {
                let notice = format!("some new processes are not sampled: {}", sys::describe(&error));
                out.push(EventKind::Notice(notice.into()).at(time));
            }
        }
        self.follow(&threads, time, false, out);
    }

    fn fit_stacks(&mut self) {
        let Stacks::Perf(perf) = &mut self.stacks else { return };
        let size = {
            let wishes = self.request.wishes.lock();
            perf.better_size(wishes.stack_bytes, wishes.samples)
        };
        // Events that a thread did not inherit make each of its switches dearer, which in a storm of them
        // costs more than a shorter copy saves.
        let may_shrink = self.poller.living().count() <= MAX_THREADS_TO_FIT && !self.governor.is_short();
        if let Some(size) = size.filter(|&size| may_shrink || perf.would_grow(size)) {
            perf.resize(size, || self.family.everyone().into_iter().map(|thread| thread.1).collect());
        }
    }

    /// From now on, asks JVMs for the names of their code.
    pub fn fetch_java_maps(&mut self) {
        self.java.get_or_insert_with(|| JavaMaps::new(self.request.wishes.clone()));
    }

    /// Stops sampling, and gets the names that are still missing, which may take seconds.
    pub fn finish(&mut self, out: &mut Vec<Event>) {
        (self.stacks, self.watcher) = (Stacks::None, None);
        self.java.take().into_iter().for_each(|java| java.finish(out));
    }

    pub fn follows_group(&self) -> bool {
        self.request.group.is_some()
    }

    /// A cgroup never ends: its processes may be restarted.
    pub fn all_ended(&self) -> bool {
        self.request.group.is_none() && self.poller.living().next().is_none()
    }
}
