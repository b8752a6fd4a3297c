//! The off-CPU sampler: it reads the state of the target's threads in rounds, to find where those that
//! are blocked wait.
//!
//! It needs no perf event and stops no thread, so it works at every level of access.

mod backoff;
mod reason;
mod sampled_thread;

use std::sync::mpsc::{Receiver, Sender, SyncSender, TryRecvError, channel, sync_channel};
use std::time::Duration;
use std::{io, thread};

use rustc_hash::{FxHashMap, FxHashSet};

use self::backoff::Backoff;
use self::sampled_thread::{SampleCache, SampledThread, ThreadState};
use super::proc_files::maps::Maps;
use super::{Context, Source, descriptors, now};
use crate::model::{Event, EventKind, Nanos, Observation, Pid, Tid};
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
    /// The threads whose stacks need a deeper copy. The sampling thread takes this when it starts.
    deep_waits: Option<Receiver<Tid>>,
    thread: Option<SamplingThread>,
    had_many_events: bool,
}

impl OffCpuSampler {
    pub fn new(deep_waits: Receiver<Tid>) -> Self {
        Self { deep_waits: Some(deep_waits), thread: None, had_many_events: false }
    }

    fn start(&mut self, deep_waits: Receiver<Tid>, table: &ProcessTable) -> io::Result<()> {
        let (updates, received) = channel();
        let (out, events) = sync_channel(QUEUED_EVENTS);
        let sampling_loop = SamplingLoop {
            threads: FxHashMap::default(),
            known: FxHashSet::default(),
            cache: SampleCache::default(),
            // Without perf's records, nothing else may report mappings.
            maps: (!table.has_records).then(Maps::default),
            deep_waits,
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
        if let Some(deep_waits) = self.deep_waits.take()
            && let Err(error) = self.start(deep_waits, &context.table)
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

    fn on_change(&mut self, change: &Change, _: &mut Context) {
        match *change {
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
}

struct SamplingLoop {
    threads: FxHashMap<Tid, TrackedThread>,
    known: FxHashSet<Tid>,
    cache: SampleCache,
    maps: Option<Maps>,
    deep_waits: Receiver<Tid>,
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
                        continue;
                    }
                };
                let keep_open = self.threads.len() < MAX_OPEN_THREADS.min(descriptors().off_cpu / 3);
                // The thread's last wait may be over, and the aggregator has to be told so.
                let tracked = || TrackedThread {
                    thread: SampledThread::new(pid, tid, keep_open),
                    since: Some(now()),
                    is_new: true,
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
        let deep = FxHashSet::from_iter(self.deep_waits.try_iter());
        let cpu = clock::thread_cpu();
        let samples = self.threads.len();
        let mut first_samples = 0;
        let Self { threads, known, cache, maps, out, last_new_wait, .. } = self;
        threads.retain(|&tid, tracked| {
            if deep.contains(&tid) && !std::mem::replace(&mut tracked.thread.is_deep, true) {
                tracked.thread.forget();
            }
            first_samples += usize::from(std::mem::take(&mut tracked.is_new));
            let time = now();
            let state = tracked.thread.sample(cache, period, |id| known.contains(&id));
            let is_gone = matches!(state, ThreadState::Gone);
            match state {
                ThreadState::Unchanged => {
                    return samples <= FEW_THREADS
                        || tracked.since.is_none_or(|since| time - since < LONG_WAIT);
                }
                ThreadState::Running | ThreadState::Gone => {
                    if tracked.since.take().is_some() {
                        let _ = out.send(Observation::Moved { tid }.at(time));
                    }
                }
                ThreadState::Blocked(wait) => {
                    if let Some(maps) = maps
                        && let Some(fresh) = maps.refresh(wait.pid, wait.registers.as_ref())
                    {
                        let _ = out.send(fresh.at(time));
                    }
                    let _ = out.send(EventKind::Waiting(wait).at(time));
                    tracked.since = Some(time);
                    *last_new_wait = time;
                }
            }
            !(is_gone && known.remove(&tid))
        });
        if let Some(maps) = maps.as_mut().filter(|_| threads.len() < samples) {
            maps.retain(|pid| threads.values().any(|tracked| tracked.thread.pid == pid));
        }
        let repeated_samples = samples - first_samples;
        let share = repeated_samples as f64 / samples.max(1) as f64;
        (repeated_samples, (clock::thread_cpu() - cpu).mul_f64(share))
    }
}
