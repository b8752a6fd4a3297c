//! Opens a tracer's events on the target. That and closing them take the kernel milliseconds, so
//! it is done apart from reading them.

use std::io;
use std::os::fd::OwnedFd;

use perf_event::{Counter, SampleFlag};
use rustc_hash::FxHashSet;

use crate::model::Pid;
use crate::source::family::Family;
use crate::source::perf::{on_our_clock, with_user_stack};
use crate::source::pmu::Code;
use crate::sys;

/// Searches for threads that were started while events were being opened.
const PASSES: usize = 3;
const STACK_BYTES: u32 = 32 << 10;

pub struct Plug {
    /// Each CPU with its ring.
    rings: Vec<(usize, OwnedFd)>,
    copies_stacks: bool,
    family: Family,
    events: Vec<Counter>,
    most_events: usize,
}

impl Plug {
    pub(super) fn new(rings: Vec<(usize, OwnedFd)>, copies_stacks: bool) -> Self {
        let most_events = sys::limits::raise_descriptors() / 8;
        Self { rings, copies_stacks, family: Family::new(&[], None), events: Vec::new(), most_events }
    }

    /// Traces `pids` and all that they start: from now or, with `on_exec`, from their next exec.
    pub fn open(&mut self, tracepoints: &[u64], pids: &[Pid], on_exec: bool) -> io::Result<()> {
        pids.iter().for_each(|&pid| self.family.adopt(pid));
        let mut covered = FxHashSet::default();
        for pass in 0..PASSES {
            let threads = if pass == 0 { self.family.everyone() } else { self.family.search() };
            for (_, tid) in threads.into_iter().filter(|thread| covered.insert(thread.1)) {
                for (&id, (cpu, ring)) in
                    tracepoints.iter().flat_map(|id| std::iter::repeat(id).zip(&self.rings))
                {
                    if self.events.len() >= self.most_events {
                        return Err(io::Error::from_raw_os_error(libc::EMFILE));
                    }
                    let mut builder = on_our_clock(Code::tracepoint(id));
                    builder.exclude_kernel(false).sample(SampleFlag::RAW).sample_period(1).inherit(true);
                    if self.copies_stacks {
                        with_user_stack(&mut builder, false).sample_stack_user(STACK_BYTES);
                    }
                    match builder
                        .enable_on_exec(on_exec)
                        .enabled(!on_exec)
                        .observe_pid(tid.0)
                        .one_cpu(*cpu)
                        .build()
                    {
                        Ok(event) => {
                            sys::perf::redirect(&event, ring)?;
                            self.events.push(event);
                        }
                        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => break,
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }

    /// Only closing takes the breakpoints out: a disabled event leaves them in.
    pub fn close(&mut self) {
        self.events.clear();
    }
}
