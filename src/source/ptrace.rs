//! The sampler for machines that refuse perf events: it pauses one running thread at a time.
//!
//! A sample weighs the CPU time that its thread used since its previous sample, so a thread that
//! is caught rarely is still as wide as it should be.

use std::fs::File;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::maps::Maps;
use super::poller::tick_times;
use super::schedstat::Schedstat;
use super::{now, sysctl};
use crate::model::{Event, EventKind, Nanos, Pid, Registers, Sample, Tid, Weight, Wishes};
use crate::sys::ptrace::{self, Stopped};
use crate::sys::{clock, users};
use crate::target::process;

const STACK_BYTES: usize = 128 << 10;
const MAX_STACK_BYTES: u64 = 8 << 20;
const MAX_UNCLAIMED: Nanos = Nanos::millis(200);
const MAX_QUEUED_EVENTS: usize = 1024;
const MAX_OPEN_FILES: usize = 64;
/// A thread that stays idle is looked at ever less often, down to one round in this many.
const MAX_IDLE_STRIDE: u64 = 20;
/// After a round, sleep at least this many times the CPU time that it took.
const REST: u32 = 20;

/// Why `pid` cannot be traced, if it cannot. Finding out does not disturb it.
pub fn refusal(pid: Pid) -> Option<String> {
    if !ptrace::is_callable() {
        return Some("a seccomp filter refuses ptrace".into());
    }
    let tracer = process::status(pid).map_or(0, |status| status.tracerpid);
    secrecy(pid).or_else(|| (tracer != 0).then(|| format!("process {pid} is already traced by {tracer}")))
}

/// Why the memory of `pid` cannot be read, if it cannot. That takes the same permission as tracing it.
pub fn secrecy(pid: Pid) -> Option<String> {
    if File::open(format!("/proc/{pid}/mem"))
        .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    {
        return Some(match sysctl("yama/ptrace_scope") {
            Some(scope @ 1..) if !users::is_root() || scope == 3 => format!("Yama's ptrace_scope is {scope}"),
            _ => format!("process {pid} may not be traced by this user"),
        });
    }
    None
}

#[derive(Default)]
struct Mailbox {
    threads: Option<Vec<(Pid, Tid, u64)>>,
    events: Vec<Event>,
    lost: u64,
}

/// Samples on a thread of its own, since a thread in uninterruptible sleep can keep its tracer
/// waiting. That thread ends after this is dropped.
pub struct PtraceSampler(Arc<Mutex<Mailbox>>);

fn lock(mailbox: &Mutex<Mailbox>) -> MutexGuard<'_, Mailbox> {
    mailbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PtraceSampler {
    pub fn start(
        frequency: u32,
        launched: Option<Pid>,
        has_schedstat: bool,
        wishes: Wishes,
    ) -> io::Result<Self> {
        let mailbox = Arc::default();
        let tracer = Tracer { launched, has_schedstat, wishes, ..Tracer::default() };
        let shared = Arc::downgrade(&mailbox);
        let period = Duration::from_secs(1) / frequency;
        std::thread::Builder::new().name("ptrace".into()).spawn(move || tracer.run(&shared, period))?;
        Ok(Self(mailbox))
    }

    /// Each with the time that it was born.
    pub fn follow(&self, threads: impl Iterator<Item = (Pid, Tid, u64)>) {
        lock(&self.0).threads = Some(threads.collect());
    }

    pub fn drain(&self, time: Nanos, out: &mut Vec<Event>) {
        let mut mailbox = lock(&self.0);
        out.append(&mut mailbox.events);
        out.extend(
            (mailbox.lost > 0).then(|| EventKind::LostSamples(std::mem::take(&mut mailbox.lost)).at(time)),
        );
    }
}

struct Thread {
    pid: Pid,
    /// In clock ticks. It tells the thread from a later one with its id.
    born: u64,
    schedstat: Option<Schedstat>,
    /// Its CPU time at the last look, and at its last sample.
    seen: Nanos,
    sampled: Nanos,
    idle_rounds: u64,
    /// Its system time at the last look, and how much of that no sample in the kernel has taken.
    system: Option<Nanos>,
    unclaimed: Nanos,
}

impl Thread {
    fn cpu_time(&self, tid: Tid) -> Option<Nanos> {
        match &self.schedstat {
            Some(schedstat) => schedstat.read().map(|fields| Nanos(fields[0])),
            None => {
                process::thread_stat(self.pid, tid).ok().map(|stat| Nanos(tick_times(&stat).iter().sum()))
            }
        }
    }

    fn is_running(&mut self, tid: Tid, round: u64) -> bool {
        self.idle_rounds += 1;
        if !round.is_multiple_of((self.idle_rounds / 16).clamp(1, MAX_IDLE_STRIDE)) {
            return false;
        }
        let Some(cpu) = self.cpu_time(tid).filter(|&cpu| cpu > self.sampled) else { return false };
        if std::mem::replace(&mut self.seen, cpu) != cpu {
            self.idle_rounds = 0;
        }
        let Some(stat) = process::thread_stat(self.pid, tid).ok().filter(|stat| stat.starttime == self.born)
        else {
            return false;
        };
        let system = Nanos(tick_times(&stat)[1]);
        self.unclaimed =
            (self.unclaimed + (system - self.system.replace(system).unwrap_or(system))).min(MAX_UNCLAIMED);
        stat.state == 'R' && !process::is_ending(&stat)
    }

    /// A thread that waits for a CPU was mostly preempted in a system call, and so is found there far
    /// too often. Such a sample takes no more than the system time; the rest goes to the next one.
    fn weigh(&mut self, cpu: Nanos, in_kernel: bool) -> Nanos {
        let weight = if in_kernel { (cpu - self.sampled).min(self.unclaimed) } else { cpu - self.sampled };
        self.unclaimed = self.unclaimed - if in_kernel { weight } else { Nanos::ZERO };
        self.sampled += weight;
        weight
    }
}

#[derive(Default)]
struct Tracer {
    launched: Option<Pid>,
    has_schedstat: bool,
    threads: FxHashMap<Tid, Thread>,
    maps: Maps,
    buffer: Vec<u8>,
    wishes: Wishes,
}

impl Tracer {
    fn run(mut self, shared: &Weak<Mutex<Mailbox>>, period: Duration) {
        for round in 0.. {
            let (started, cpu) = (now(), clock::thread_cpu());
            let Some(threads) = shared.upgrade().map(|mailbox| lock(&mailbox).threads.take()) else { return };
            if let Some(threads) = threads {
                self.follow(&threads);
            }
            for tid in self.threads.keys().copied().collect::<Vec<_>>() {
                let Some(sample) = self.sample(tid, round) else { continue };
                let maps = self.maps.refresh(sample.pid, sample.registers.as_ref());
                let Some(mailbox) = shared.upgrade() else { return };
                let mut mailbox = lock(&mailbox);
                mailbox.events.extend(maps.map(|maps| maps.at(now())));
                match mailbox.events.len() < MAX_QUEUED_EVENTS {
                    true => mailbox.events.push(EventKind::Sample(sample.into()).at(now())),
                    false => mailbox.lost += 1,
                }
            }
            std::thread::sleep(
                super::beat(period)
                    .saturating_sub((now() - started).into())
                    .max((clock::thread_cpu() - cpu) * REST),
            );
        }
    }

    fn follow(&mut self, threads: &[(Pid, Tid, u64)]) {
        let mut before = std::mem::take(&mut self.threads);
        for &(pid, tid, born) in threads {
            let thread = before.remove(&tid).filter(|thread| thread.born == born).unwrap_or_else(|| {
                let schedstat = self.has_schedstat.then(|| {
                    Schedstat::new(pid, tid, threads.len() <= MAX_OPEN_FILES.min(super::descriptors().events))
                });
                let thread = Thread {
                    pid,
                    born,
                    schedstat,
                    seen: Nanos::ZERO,
                    sampled: Nanos::ZERO,
                    idle_rounds: 0,
                    system: None,
                    unclaimed: Nanos::ZERO,
                };
                Thread { sampled: thread.cpu_time(tid).unwrap_or_default(), ..thread }
            });
            self.threads.insert(tid, thread);
        }
        self.wishes.lock().stacks.retain(|tid, _| self.threads.contains_key(tid));
        self.maps.retain(|pid| threads.iter().any(|thread| thread.0 == pid));
    }

    fn sample(&mut self, tid: Tid, round: u64) -> Option<Sample> {
        let thread = self.threads.get_mut(&tid)?;
        if !thread.is_running(tid, round) {
            return None;
        }
        let wish = self.wishes.lock().stacks.get(&tid).map(|(range, _)| range.end);
        let stopped = Stopped::seize(tid.0, self.launched.map(Pid::main_thread) == Some(tid)).ok()??;
        let snapshot = stopped.snapshot().ok()?;
        let registers: Registers = (0..).zip(snapshot.registers).collect();
        let sp = registers.get(Registers::SP)?;
        // A thread that has been found deeper than usual is copied further.
        let wanted = wish
            .and_then(|end| end.checked_sub(sp))
            .filter(|&bytes| bytes <= MAX_STACK_BYTES)
            .map_or(0, |bytes| bytes as usize);
        self.buffer.resize(wanted.max(STACK_BYTES), 0);
        let length = stopped.read(sp, &mut self.buffer).unwrap_or(0);
        drop(stopped);
        // The stop brought its CPU time up to date, which is otherwise a clock tick behind.
        let cpu = thread.cpu_time(tid)?;
        let weight = Weight::Time(
            Some(thread.weigh(cpu, snapshot.in_system_call)).filter(|&weight| weight > Nanos::ZERO)?,
        );
        let (stack, in_kernel) = (self.buffer[..length].to_vec(), snapshot.in_system_call);
        Some(Sample {
            pid: thread.pid,
            tid,
            weight,
            registers: Some(registers),
            stack,
            callers: Vec::new(),
            kernel: Vec::new(),
            in_kernel,
        })
    }
}
