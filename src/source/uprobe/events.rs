//! Opens and closes a tracer's perf events, one for each tracepoint, thread and CPU.
//!
//! Opening thousands of events takes long, and the first one on a process would insert the uprobes' breakpoints for
//! all its threads. So events are first prepared, which costs the target nothing, and then armed all at once.

use std::cmp::Reverse;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use perf_event::{Builder, Counter, ReadFormat, SampleFlag};
use rustc_hash::{FxHashMap, FxHashSet};

use super::rates::{EventCounts, ThreadCounts};
use super::tracepoint::Tracepoint;
use crate::model::{Nanos, Pid, Tid};
use crate::process::MemberScanner;
use crate::process::proc;
use crate::process::schedstat::Schedstat;
use crate::source::now;
use crate::source::perf::{timestamped_event, with_user_stack};
use crate::source::pmu::EventCode;
use crate::source::tracefs::teardown;
use crate::sys;

/// How often to search for threads that were started while events were being opened.
const SEARCH_PASSES: usize = 3;
const STACK_BYTES: u32 = 32 << 10;
/// Breakpoints stay in until the last event is closed, and reading and closing one takes about 4 µs.
const MAX_PROBE_EVENTS: usize = 8192;
/// Events of system calls only have to be read and disabled, so there may be more of them.
const MAX_SYSCALL_EVENTS: usize = 16_384;

/// An event that records every hit of a tracepoint. It starts disabled, on the calling thread.
pub(super) fn tracepoint_event(id: u64, copies_stacks: bool) -> Builder<'static> {
    let mut builder = timestamped_event(EventCode::tracepoint(id));
    builder.exclude_kernel(false).sample(SampleFlag::RAW).sample_period(1).enabled(false);
    if copies_stacks {
        with_user_stack(&mut builder, false).sample_stack_user(STACK_BYTES);
    }
    builder
}

struct ThreadEvent {
    counter: Counter,
    /// The index of the event's thread in a [`EventCounts`].
    thread: usize,
    /// One event for each CPU gives the thread's time there.
    is_clock: bool,
}

/// A second descriptor of the ring buffer that the reader has mapped for one CPU.
pub(super) struct CpuRing {
    pub cpu: usize,
    pub descriptor: OwnedFd,
}

pub struct TracepointEvents {
    rings: Vec<CpuRing>,
    copies_stacks: bool,
    members: MemberScanner,
    events: Vec<ThreadEvent>,
    threads: FxHashMap<Tid, usize>,
    /// For each tracepoint of uprobes, an event on an idle process. While that is open, the kernel closes the
    /// target's events in microseconds instead of tearing the tracepoint down.
    keep_alive_events: FxHashMap<u64, Counter>,
    /// There were too many threads to give each its events.
    pub(super) is_partial: bool,
}

impl TracepointEvents {
    pub(super) fn new(rings: Vec<CpuRing>, copies_stacks: bool) -> Self {
        Self {
            rings,
            copies_stacks,
            members: MemberScanner::new(&[], None),
            events: Vec::new(),
            threads: FxHashMap::default(),
            keep_alive_events: FxHashMap::default(),
            is_partial: false,
        }
    }

    /// Each descriptor is readable once its ring has taken in enough records that they must be charged for.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.rings.iter().map(|ring| ring.descriptor.as_raw_fd())
    }

    pub(super) fn adopt(&mut self, pids: &[Pid]) {
        for &pid in pids {
            self.members.adopt(pid);
        }
    }

    fn open_keep_alive_event(&mut self, tracepoint: &Tracepoint) -> io::Result<()> {
        if let Some(idle_process) = tracepoint.idle_process {
            let event = tracepoint_event(tracepoint.id, false).observe_pid(idle_process.0).build()?;
            self.keep_alive_events.insert(tracepoint.id, event);
        }
        Ok(())
    }

    /// Opens events on every thread, for it and all that it starts. They begin with [`Self::arm`] or, with
    /// `on_exec`, at the next exec.
    pub(super) fn prepare(&mut self, tracepoints: &[Tracepoint], on_exec: bool) -> io::Result<()> {
        for tracepoint in tracepoints {
            if !self.keep_alive_events.contains_key(&tracepoint.id) {
                self.open_keep_alive_event(tracepoint)?;
            }
        }
        let most_events =
            if self.keep_alive_events.is_empty() { MAX_SYSCALL_EVENTS } else { MAX_PROBE_EVENTS };
        let most_events = most_events.min(sys::limits::raise_descriptors() / 8);
        let mut room = most_events.saturating_sub(self.events.len()) / (tracepoints.len() * self.rings.len());
        let is_first = self.events.is_empty();
        if is_first && room == 0 {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let mut covered = FxHashSet::default();
        for pass in 0..SEARCH_PASSES {
            let mut threads = if pass == 0 { self.members.all_threads() } else { self.members.search() };
            threads.retain(|thread| covered.insert(thread.1));
            if threads.len() > room {
                let cpu_time =
                    |&(pid, tid): &(Pid, Tid)| Schedstat::new(pid, tid, false).read().map(|read| read[0]);
                threads.sort_by_cached_key(|thread| Reverse(cpu_time(thread)));
                threads.truncate(room);
                self.is_partial = true;
            }
            room -= threads.len();
            for (_, tid) in threads {
                match self.cover(tid, tracepoints, is_first, on_exec) {
                    Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn cover(
        &mut self,
        tid: Tid,
        tracepoints: &[Tracepoint],
        is_first: bool,
        on_exec: bool,
    ) -> io::Result<()> {
        // A thread that was started in this period has inherited events, so its time is in that of an older thread.
        let next = self.threads.len();
        let thread = if is_first {
            *self.threads.entry(tid).or_insert(next)
        } else {
            self.threads.get(&tid).copied().unwrap_or(0)
        };
        for (index, tracepoint) in tracepoints.iter().enumerate() {
            // The kernel puts no breakpoints in for an event that is to be enabled on exec, even if it
            // is enabled already.
            let is_probe = tracepoint.idle_process.is_some();
            let mut builder = tracepoint_event(tracepoint.id, self.copies_stacks);
            if self.copies_stacks && !tracepoint.copies_stacks {
                // The records keep the format of the others in their ring.
                builder.sample_stack_user(0);
            }
            builder.enable_on_exec(on_exec || is_probe).enabled(is_probe && !on_exec);
            builder.inherit(true).read_format(ReadFormat::TOTAL_TIME_RUNNING).observe_pid(tid.0);
            for ring in &self.rings {
                let counter = builder.one_cpu(ring.cpu).build()?;
                sys::perf::redirect(&counter, &ring.descriptor)?;
                self.events.push(ThreadEvent { counter, thread, is_clock: is_first && index == 0 });
            }
        }
        Ok(())
    }

    /// Starts the events that were prepared for these tracepoints.
    pub(super) fn arm(&mut self, tracepoints: &[Tracepoint]) -> io::Result<()> {
        if self.keep_alive_events.is_empty() {
            return self.events.iter_mut().try_for_each(|event| event.counter.enable());
        }
        // Once the target has ended, the keep-alive event is its tracepoint's last, and closing it would be a teardown.
        if self.events.is_empty() {
            return Ok(());
        }
        // A process's first event makes the kernel put the breakpoints into every process that has one.
        for tracepoint in tracepoints {
            self.keep_alive_events.remove(&tracepoint.id);
            self.open_keep_alive_event(tracepoint)?;
        }
        Ok(())
    }

    pub(super) fn read(&mut self) -> EventCounts {
        let mut threads = vec![ThreadCounts::default(); self.threads.len().max(1)];
        let time = now();
        for event in &mut self.events {
            let Ok(data) = event.counter.read_full() else { continue };
            threads[event.thread].records += data.count();
            if event.is_clock {
                threads[event.thread].running += data.time_running().unwrap_or_default().into();
            }
        }
        EventCounts { time, threads }
    }

    /// Ends the cost to the target as fast as possible.
    pub(super) fn disarm(&mut self) {
        if self.keep_alive_events.is_empty() {
            for event in &mut self.events {
                let _ = event.counter.disable();
            }
        } else {
            // Only closing removes the breakpoints: a disabled event leaves them in.
            self.events.clear();
        }
    }

    /// Closes what [`Self::disarm`] has left.
    pub(super) fn close(&mut self) {
        self.events.clear();
        self.threads.clear();
        self.is_partial = false;
    }

    /// The CPU time that the target's processes have used so far, with the children that they have waited for.
    pub(super) fn cpu_time(&mut self) -> Nanos {
        let pids = FxHashSet::from_iter(self.members.all_threads().into_iter().map(|thread| thread.0));
        let mut total = Nanos::ZERO;
        for pid in pids {
            total += sys::clock::cpu_of_process(pid.0).unwrap_or_default().into();
            if let Ok(stat) = proc::thread_stat(pid, pid.main_thread()) {
                total += proc::ticks((stat.cutime + stat.cstime).unsigned_abs());
            }
        }
        total
    }
}

impl Drop for TracepointEvents {
    fn drop(&mut self) {
        self.events.clear();
        teardown::close(std::mem::take(&mut self.keep_alive_events));
    }
}
