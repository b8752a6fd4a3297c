//! The sampling thread. In each round it picks the threads that are worth a pause, asks a tracer for each one's stack,
//! and weighs the result.
//!
//! A sample's weight is the CPU time that its thread used since its previous sample, so a thread that is rarely
//! caught still gets its full width.

mod bystanders;
mod thread;
mod ticks;

use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::thread::{PauseCandidate, Thread};
use self::ticks::Ticks;
use super::leak_check::LeakSanitizerDetector;
use super::messages::{Bystander, Request, StackCapture};
use super::pool::{Pool, TracerConnection};
use crate::model::{
    Event, EventKind, Nanos, Observation, Pid, Sample, StackRanges, StackRequest, Text, Tid, Weight,
};
use crate::process::proc;
use crate::process::schedstat::Schedstat;
use crate::source::proc_files::maps::Maps;
use crate::source::{descriptors, now};
use crate::sys::random::jitter;
use crate::sys::{self, clock};

const MAX_QUEUED_EVENTS: usize = 1024;
const MAX_OPEN_FILES: usize = 64;
/// No more threads than this are waited for at once.
const MAX_PAUSES: usize = 128;
/// A thread stops only once it gets a CPU and leaves the kernel. After this long, the round goes on without it.
const REPLY_TIMEOUT: Duration = Duration::from_millis(10);
/// After a round, sleep about this many times the CPU time that it took.
const SLEEP_FACTOR: u32 = 20;
/// No more threads than this are guarded during one pause.
const MAX_BYSTANDERS: usize = 128;
const TOO_MANY_BYSTANDERS: &str = "a process's main thread, or a thread with child processes, was not always paused, because too many other threads had system calls to protect; that CPU time is under [cut]";
const NO_UNBIASED_SAMPLES: &str = "a thread works in step with the kernel's clock ticks and could not be paused while it was on a CPU, so the share of system calls in its flame is rough; allow perf events to measure it";
const HAS_LEAK_SANITIZER: &str = "a process with LeakSanitizer was not paused, because its leak check fails under ptrace; its CPU time is under [cut]; for stacks, start it with LSAN_OPTIONS=detect_leaks=0 or allow perf events";

#[derive(Clone, Copy)]
pub struct TargetThread {
    pub pid: Pid,
    pub tid: Tid,
    /// The start time in clock ticks.
    pub start_time: u64,
}

/// What the sampling thread shares with the event loop.
#[derive(Default)]
struct Mailbox {
    /// A new list of the threads to sample.
    threads: Option<Vec<TargetThread>>,
    events: Vec<Event>,
    lost: u64,
}

/// Samples on a thread of its own, which ends after this is dropped.
pub struct PtraceSampler(Arc<Mutex<Mailbox>>);

fn lock(mailbox: &Mutex<Mailbox>) -> MutexGuard<'_, Mailbox> {
    mailbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PtraceSampler {
    pub fn start(
        frequency: u32,
        roots: &[Pid],
        has_schedstat: bool,
        requests: Receiver<StackRequest>,
    ) -> io::Result<Self> {
        let mailbox = Arc::default();
        let sampling_loop = SamplingLoop {
            has_schedstat,
            threads: FxHashMap::default(),
            pauses: FxHashMap::default(),
            pool: Pool::start(roots.iter().any(|&root| proc::is_our_descendant(root)))?,
            notice: None,
            no_guards_until: Nanos::ZERO,
            maps: Maps::default(),
            leak_sanitizer: LeakSanitizerDetector::default(),
            ticks: Ticks::default(),
            requests,
            deep_stacks: FxHashMap::default(),
        };
        let shared = Arc::downgrade(&mailbox);
        let period = Duration::from_secs(1) / frequency;
        std::thread::Builder::new()
            .name("ptrace".into())
            .spawn(move || sampling_loop.run(&shared, period))?;
        Ok(Self(mailbox))
    }

    /// Replaces the list of threads to sample.
    pub fn follow(&self, threads: impl Iterator<Item = TargetThread>) {
        lock(&self.0).threads = Some(threads.collect());
    }

    pub fn drain(&self, time: Nanos, out: &mut Vec<Event>) {
        let mut mailbox = lock(&self.0);
        out.append(&mut mailbox.events);
        if mailbox.lost > 0 {
            out.push(Observation::LostSamples(std::mem::take(&mut mailbox.lost)).at(time));
        }
    }
}

/// A thread that a tracer has not detached from yet.
struct Pause {
    tracer: TracerConnection,
    /// This is present while the thread completes a system call. Its stack stays the same meanwhile.
    capture: Option<StackCapture>,
}

struct SamplingLoop {
    has_schedstat: bool,
    threads: FxHashMap<Tid, Thread>,
    /// These are dropped before the pool, which waits for its tracers to end.
    pauses: FxHashMap<Tid, Pause>,
    pool: Pool,
    /// Why samples of this round are missing, rough or without a stack.
    notice: Option<Text>,
    /// Guards cost far more than a pause. The threads that need them are not sampled until this time, so that the
    /// others keep their rate.
    no_guards_until: Nanos,
    maps: Maps,
    leak_sanitizer: LeakSanitizerDetector,
    ticks: Ticks,
    requests: Receiver<StackRequest>,
    /// How much to copy of the stacks that have been too deep for the usual copy.
    deep_stacks: FxHashMap<Tid, StackRanges>,
}

impl SamplingLoop {
    fn run(mut self, shared: &Weak<Mutex<Mailbox>>, period: Duration) {
        for round in 0.. {
            let started = now();
            let cpu = self.cpu_time();
            let Some(threads) = shared.upgrade().map(|mailbox| lock(&mailbox).threads.take()) else { return };
            for request in self.requests.try_iter() {
                self.deep_stacks.entry(request.tid).or_default().take_request(request);
            }
            if let Some(threads) = threads {
                self.follow(&threads);
            }
            let mut tids: Vec<_> = self.threads.keys().copied().collect();
            // Only the first thread to need guards may get them, so they take turns to be first.
            let first = round as usize % tids.len().max(1);
            tids.rotate_left(first);
            for tid in tids {
                let Some(sample) = self.sample(tid, round) else { continue };
                let maps = match &sample.registers {
                    Some(registers) => self.maps.refresh(sample.pid, Some(registers)),
                    None => self.maps.refresh_if_old(sample.pid),
                };
                let Some(mailbox) = shared.upgrade() else { return };
                let mut mailbox = lock(&mailbox);
                if let Some(maps) = maps {
                    mailbox.events.push(maps.at(now()));
                }
                if mailbox.events.len() < MAX_QUEUED_EVENTS {
                    mailbox.events.push(EventKind::Sample(sample.into()).at(now()));
                } else {
                    mailbox.lost += 1;
                }
            }
            if let Some(mailbox) = shared.upgrade() {
                let mut mailbox = lock(&mailbox);
                if mailbox.events.len() < MAX_QUEUED_EVENTS {
                    let reports = self.threads.values_mut().filter_map(Thread::report_in_step);
                    let notice = self.notice.take().map(|notice| Observation::Notice(notice).into());
                    mailbox.events.extend(reports.chain(notice).map(|kind| kind.at(now())));
                }
            }
            let until_next = jitter(period).saturating_sub((now() - started).into());
            std::thread::sleep(until_next.max(jitter((self.cpu_time() - cpu) * SLEEP_FACTOR)));
        }
    }

    fn cpu_time(&self) -> Duration {
        clock::thread_cpu() + Duration::from(self.pool.cost)
    }

    fn follow(&mut self, threads: &[TargetThread]) {
        let mut before = std::mem::take(&mut self.threads);
        let keeps_files = threads.len() <= MAX_OPEN_FILES.min(descriptors().events);
        for &TargetThread { pid, tid, start_time } in threads {
            let thread =
                before.remove(&tid).filter(|thread| thread.start_time == start_time).unwrap_or_else(|| {
                    self.pauses.remove(&tid);
                    Thread::new(
                        pid,
                        tid,
                        start_time,
                        self.has_schedstat.then(|| Schedstat::new(pid, tid, keeps_files)),
                    )
                });
            self.threads.insert(tid, thread);
        }
        self.pauses.retain(|tid, _| self.threads.contains_key(tid));
        self.deep_stacks.retain(|tid, _| self.threads.contains_key(tid));
        let lives = |pid| threads.iter().any(|thread| thread.pid == pid);
        self.maps.retain(lives);
        self.leak_sanitizer.retain(lives);
        self.ticks.retain(lives);
    }

    fn sample(&mut self, tid: Tid, round: u64) -> Option<Sample> {
        if let Some(pause) = self.pauses.remove(&tid) {
            self.threads.get_mut(&tid)?.check(round);
            let sample = self.take_reply(tid, pause, Duration::ZERO);
            if sample.is_some() || self.pauses.contains_key(&tid) {
                return sample;
            }
        }
        let thread = self.threads.get_mut(&tid)?;
        let pid = thread.pid;
        let PauseCandidate { stat, phase, asleep_after } =
            thread.pause_candidate(round, &mut self.ticks).filter(|_| self.pauses.len() < MAX_PAUSES)?;
        // io_uring's workers and 32-bit threads have no stack that could be unwound, and what a pause did to them
        // could not be repaired.
        let in_kernel = proc::is_io_worker(&stat);
        if in_kernel || proc::is_32_bit(&stat) {
            return Some(Sample { in_kernel, ..new_sample(pid, tid, thread.weigh(false)?, None) });
        }
        let has_bystanders = stat.num_threads > 1 && thread.gets_process_signals(&stat);
        if self.leak_sanitizer.is_in(pid, &stat) {
            return self.sample_without_stack(tid, HAS_LEAK_SANITIZER);
        }
        if has_bystanders && now() < self.no_guards_until {
            return None;
        }
        let bystanders = if has_bystanders { self.bystanders(pid, tid) } else { Vec::new() };
        if bystanders.len() > MAX_BYSTANDERS {
            return self.sample_without_stack(tid, TOO_MANY_BYSTANDERS);
        }
        let wanted_end = self.deep_stacks.get(&tid).map_or(0, StackRanges::end);
        match self.pool.send_request(&Request {
            pid,
            tid,
            main_stack: stat.startstack,
            wanted_end,
            reserved: stat.vsize,
            phase,
            last_cpu: stat.processor.unwrap_or(0) as usize,
            asleep_after,
            bystanders,
        }) {
            Ok(tracer) => self.take_reply(tid, Pause { tracer, capture: None }, REPLY_TIMEOUT),
            Err(error) => {
                let cause = sys::describe(&error);
                self.notice =
                    Some(format!("some samples are missing: no tracer could be started ({cause})").into());
                None
            }
        }
    }

    /// The threads to guard while the thread `paused` is stopped, up to one more than the limit.
    fn bystanders(&mut self, pid: Pid, paused: Tid) -> Vec<Bystander> {
        let as_bystander = |tid| match self.threads.get_mut(&tid) {
            Some(thread) => thread.as_bystander(),
            None => Some(Bystander { tid, timeslices: 0, idle_since: now() }),
        };
        proc::threads(pid)
            .filter(|&tid| tid != paused)
            .filter_map(as_bystander)
            .take(MAX_BYSTANDERS + 1)
            .collect()
    }

    /// Makes a sample without a stack, and without pausing the thread.
    fn sample_without_stack(&mut self, tid: Tid, reason: &str) -> Option<Sample> {
        self.notice = Some(reason.into());
        let thread = self.threads.get_mut(&tid)?;
        Some(new_sample(thread.pid, tid, thread.weigh(false)?, None))
    }

    /// Takes the tracer's next reply, if it comes within `timeout`, and makes a sample of where the thread is known to be.
    fn take_reply(&mut self, tid: Tid, mut pause: Pause, timeout: Duration) -> Option<Sample> {
        let thread = self.threads.get_mut(&tid)?;
        let reply = self.pool.reply(&pause.tracer, timeout).ok()?;
        if let Some(reply) = &reply {
            if reply.was_on_time {
                thread.phases.mark_used();
            }
            let delay = Nanos::from(Duration::from(reply.guard_cost) * SLEEP_FACTOR);
            self.no_guards_until = self.no_guards_until.max(now()) + delay;
        }
        let is_over = reply.as_ref().is_some_and(|reply| !reply.is_completing_call);
        // A system call that is still being completed stays an unbiased sample if it was one.
        let mut is_unbiased = !is_over && pause.capture.as_ref().is_some_and(|capture| capture.is_unbiased);
        if let Some(capture) = reply.and_then(|reply| reply.capture) {
            thread.was_paused(capture.is_restarted);
            is_unbiased = capture.is_unbiased;
            pause.capture = Some(capture);
        }
        let weight = match &pause.capture {
            Some(capture) if is_unbiased => thread.weigh_unbiased(capture.in_system_call),
            Some(capture) => thread.weigh(capture.in_system_call),
            None => None,
        };
        if thread.lacks_unbiased_samples() {
            self.notice = Some(NO_UNBIASED_SAMPLES.into());
        }
        let capture = if is_over {
            self.pool.give_back(pause.tracer);
            pause.capture
        } else {
            let copy = weight.and_then(|_| pause.capture.clone());
            self.pauses.insert(tid, pause);
            copy
        };
        Some(new_sample(thread.pid, tid, weight?, capture))
    }
}

fn new_sample(pid: Pid, tid: Tid, weight: Nanos, capture: Option<StackCapture>) -> Sample {
    let mut sample = Sample {
        pid,
        tid,
        weight: Weight::Time(weight),
        registers: None,
        stack: Vec::new(),
        callers: Vec::new(),
        kernel: Vec::new(),
        in_kernel: false,
    };
    if let Some(capture) = capture {
        sample.registers = Some((0..).zip(capture.registers).collect());
        sample.stack = capture.stack;
        sample.in_kernel = capture.in_system_call;
    }
    sample
}
