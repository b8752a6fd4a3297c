//! The off-CPU sampler: it reads the state of the target's threads in rounds, to find where those that
//! are blocked wait.
//!
//! It needs no perf event and stops no thread, so it works at every level of access.

mod backoff;
mod endpoints;
mod lock_words;
mod reason;
mod sampled_thread;
mod syscall;

use std::sync::mpsc::{Receiver, Sender, SyncSender, TryRecvError, channel, sync_channel};
use std::time::Duration;
use std::{io, thread};

use rustc_hash::{FxHashMap, FxHashSet};

use self::backoff::Backoff;
use self::lock_words::{LockWords, read_word};
use self::sampled_thread::{SampleCache, SampledThread, ThreadState};
use super::proc_files::maps::Maps;
use super::{Context, Source, descriptors, now};
use crate::model::{AwaitedIo, Event, EventKind, Nanos, Observation, Pid, Tid, WaitHints};
use crate::process::{Change, ProcessTable};
use crate::sys::clock;
use crate::sys::random::jitter;

/// The average time between rounds, by the number of whole seconds since a thread was last found in a new wait.
const PERIODS: [Duration; 4] = [
    Duration::from_millis(10),
    Duration::from_millis(30),
    Duration::from_millis(30),
    Duration::from_millis(120),
];
/// Among more than [`FEW_THREADS`], a thread that has been in one wait for this long is not sampled
/// again until a poll sees it run.
const LONG_WAIT: Nanos = Nanos::SECOND;
const FEW_THREADS: usize = 16;
const MAX_OPEN_THREADS: usize = 32;
const QUEUED_EVENTS: usize = 512;
/// After a drain of more events than this, the next one comes early, so that the channel does not fill.
const MANY_EVENTS: usize = 32;

/// What the sampling thread is told of the target's threads.
enum ThreadUpdate {
    /// The thread is new, or has run.
    Active(Pid, Tid),
    Ended(Tid),
}

struct SamplingThread {
    updates: Sender<ThreadUpdate>,
    events: Receiver<Event>,
}

/// The sampling thread starts with the first drain, when a launched command has done its exec, and ends
/// after this is dropped.
pub struct OffCpuSampler {
    /// The sampling thread takes these when it starts.
    hints: Option<WaitHints>,
    thread: Option<SamplingThread>,
    had_many_events: bool,
    /// If this is present, only the threads of these processes are sampled.
    sampled_processes: Option<FxHashSet<Pid>>,
}

impl OffCpuSampler {
    /// With `awaits_samples`, a process's waits are sampled only from its first sample in user mode on. Unwinding
    /// them would otherwise read the binaries of every process on the machine.
    pub fn new(hints: WaitHints, awaits_samples: bool) -> Self {
        let sampled_processes = awaits_samples.then(FxHashSet::default);
        Self { hints: Some(hints), thread: None, had_many_events: false, sampled_processes }
    }

    fn start(&mut self, hints: WaitHints, table: &ProcessTable) -> io::Result<()> {
        let (updates, received) = channel();
        let (out, events) = sync_channel(QUEUED_EVENTS);
        let sampling_loop = SamplingLoop {
            threads: FxHashMap::default(),
            known: FxHashSet::default(),
            cache: SampleCache::default(),
            // Without perf's records, nothing else may report mappings.
            maps: (!table.has_records).then(Maps::default),
            lock_words: LockWords::default(),
            hints,
            out,
            last_new_wait: now(),
        };
        thread::Builder::new().name("off-cpu".into()).spawn(move || sampling_loop.run(&received))?;
        self.thread = Some(SamplingThread { updates, events });
        for (tid, thread) in table.living() {
            self.send_update(ThreadUpdate::Active(thread.pid, tid));
        }
        Ok(())
    }

    fn send_update(&self, update: ThreadUpdate) {
        if let (ThreadUpdate::Active(pid, _), Some(sampled)) = (&update, &self.sampled_processes)
            && !sampled.contains(pid)
        {
            return;
        }
        if let Some(thread) = &self.thread {
            let _ = thread.updates.send(update);
        }
    }
}

impl Source for OffCpuSampler {
    fn is_idle(&self) -> bool {
        !self.had_many_events
    }

    fn drain(&mut self, context: &mut Context) {
        if let Some(hints) = self.hints.take()
            && let Err(error) = self.start(hints, &context.table)
        {
            log::warn!("cannot start the off-CPU sampler: {error}");
        }
        let Some(thread) = &self.thread else { return };
        let reported = context.out.len();
        context.out.extend(thread.events.try_iter().take(QUEUED_EVENTS * 2));
        self.had_many_events = context.out.len() - reported > MANY_EVENTS;
    }

    fn poll(&mut self, context: &mut Context) {
        for (tid, thread) in context.table.running() {
            self.send_update(ThreadUpdate::Active(thread.pid, tid));
        }
    }

    fn observe(&mut self, events: &[Event], table: &ProcessTable) {
        let Some(sampled) = &mut self.sampled_processes else { return };
        let mut new = Vec::new();
        for event in events {
            if let EventKind::Sample(sample) = &event.kind
                && sample.registers.is_some()
                && table.thread(sample.tid).is_some()
                && sampled.insert(sample.pid)
            {
                new.push(sample.pid);
            }
        }
        for pid in new {
            for tid in table.threads_of(pid) {
                self.send_update(ThreadUpdate::Active(pid, tid));
            }
        }
    }

    fn on_change(&mut self, change: &Change, _: &mut Context) {
        match *change {
            Change::ProcessEnded { pid, .. } => {
                if let Some(sampled) = &mut self.sampled_processes {
                    sampled.remove(&pid);
                }
            }
            Change::ThreadAdded { pid, tid, .. } => self.send_update(ThreadUpdate::Active(pid, tid)),
            Change::ThreadEnded { tid, .. } => self.send_update(ThreadUpdate::Ended(tid)),
            _ => {}
        }
    }
}

struct TrackedThread {
    thread: SampledThread,
    /// When the thread was found in its current wait.
    since: Option<Nanos>,
    is_new: bool,
    /// The endpoint of that wait has yet to be looked up.
    is_postponed: bool,
}

struct SamplingLoop {
    threads: FxHashMap<Tid, TrackedThread>,
    known: FxHashSet<Tid>,
    cache: SampleCache,
    maps: Option<Maps>,
    lock_words: LockWords,
    hints: WaitHints,
    out: SyncSender<Event>,
    /// When a thread was last found in a new wait.
    last_new_wait: Nanos,
}

impl SamplingLoop {
    fn run(mut self, updates: &Receiver<ThreadUpdate>) {
        let mut period = PERIODS[0];
        let mut next = updates.recv().map_err(|_| TryRecvError::Disconnected);
        let mut backoff = Backoff::default();
        loop {
            while let Ok(update) = next {
                next = updates.try_recv();
                let (pid, tid) = match update {
                    ThreadUpdate::Active(pid, tid) => (pid, tid),
                    ThreadUpdate::Ended(tid) => {
                        self.threads.remove(&tid);
                        self.known.remove(&tid);
                        self.lock_words.wait_ended(tid);
                        continue;
                    }
                };
                let keep_open = self.threads.len() < MAX_OPEN_THREADS.min(descriptors().off_cpu / 3);
                // The thread's last wait may be over, and the aggregator has to be told so.
                let tracked = || TrackedThread {
                    thread: SampledThread::new(pid, tid, keep_open),
                    since: Some(now()),
                    is_new: true,
                    is_postponed: false,
                };
                self.threads.entry(tid).or_insert_with(tracked);
                self.known.insert(tid);
            }
            if let Err(TryRecvError::Disconnected) = next {
                return;
            }
            let (samples, cost) = self.round(period.into());
            period = PERIODS[((now() - self.last_new_wait).seconds() as usize).min(PERIODS.len() - 1)]
                .max(backoff.after(samples, cost))
                .min(LONG_WAIT.into());
            thread::sleep(jitter(period));
            next = updates.try_recv();
        }
    }

    /// Samples each thread once. Returns the number of samples and their CPU time, without each thread's first
    /// sample: those are what shows a hang, so they must not delay the next round.
    fn round(&mut self, period: Nanos) -> (usize, Duration) {
        let deep = FxHashSet::from_iter(self.hints.deep_waits.try_iter());
        for request in self.hints.lock_words.try_iter() {
            self.lock_words.take_request(request, now());
        }
        let cpu = clock::thread_cpu();
        let samples = self.threads.len();
        let mut first_samples = 0;
        let Self { threads, known, cache, maps, lock_words, out, last_new_wait, .. } = self;
        threads.retain(|&tid, tracked| {
            if deep.contains(&tid) && !std::mem::replace(&mut tracked.thread.is_deep, true) {
                tracked.thread.forget();
            }
            if tracked.is_postponed && cache.endpoints.may_search() {
                tracked.thread.forget();
            }
            first_samples += usize::from(std::mem::take(&mut tracked.is_new));
            let time = now();
            let state = tracked.thread.sample(cache, period, |id| known.contains(&id));
            let is_gone = matches!(state, ThreadState::Gone);
            match state {
                ThreadState::Unchanged => {
                    return samples <= FEW_THREADS
                        || tracked.is_postponed
                        || tracked.since.is_none_or(|since| time - since < LONG_WAIT);
                }
                ThreadState::Running | ThreadState::Gone => {
                    tracked.is_postponed = false;
                    lock_words.wait_ended(tid);
                    if tracked.since.take().is_some() {
                        let _ = out.send(Observation::Moved { tid }.at(time));
                    }
                }
                ThreadState::Blocked { seen, wait, owner } => {
                    tracked.is_postponed = wait.io == AwaitedIo::Postponed;
                    lock_words.wait_began(tid, seen, owner);
                    if let Some(maps) = maps
                        && let Some(fresh) = maps.refresh(wait.pid, wait.registers.as_ref())
                    {
                        let _ = out.send(fresh.at(time));
                    }
                    let _ = out.send(EventKind::Waiting(wait).at(seen));
                    tracked.since = Some(time);
                    *last_new_wait = time;
                }
            }
            !(is_gone && known.remove(&tid))
        });
        let words = lock_words.end_round(now(), read_word);
        if !words.is_empty() {
            let _ = out.send(EventKind::LockWords(words).at(now()));
        }
        if let Some(maps) = maps.as_mut().filter(|_| threads.len() < samples) {
            maps.retain(|pid| threads.values().any(|tracked| tracked.thread.pid == pid));
        }
        let repeated_samples = samples - first_samples;
        let share = repeated_samples as f64 / samples.max(1) as f64;
        let cost = (clock::thread_cpu() - cpu).saturating_sub(cache.endpoints.take_cost());
        (repeated_samples, cost.mul_f64(share))
    }
}
