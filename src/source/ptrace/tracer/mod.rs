//! A tracer: a thread that pauses the threads which the sampler names, one at a time, and copies their stacks.

mod affinity;
mod guards;

use std::io;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use self::affinity::Affinity;
use self::guards::Guards;
use super::messages::{Reply, Request, StackCapture};
use super::repair::Paused;
use super::{leak_check, phases};
use crate::model::Nanos;
use crate::process::proc;
use crate::process::schedstat::Schedstat;
use crate::sys::random::jitter;
use crate::sys::{clock, ptrace};

/// This much is copied of a stack whose end is not known, such as a coroutine's.
const STACK_BYTES: u64 = 128 << 10;
const MAX_STACK_BYTES: u64 = 8 << 20;
/// Start-up code may keep its frame a little above the stack pointer that it began with.
const STACK_MARGIN: u64 = 256;
/// After starting guards, a tracer checks up to this many times, this far apart, whether the thread is running.
const MAX_CHECKS: usize = 4;
const CHECK_PERIOD: Duration = Duration::from_millis(1);

/// Answers requests until the sampler is gone. A system call that is being completed at that time is still finished.
pub fn serve(socket: &UnixStream) -> io::Result<()> {
    let mut spent = clock::thread_cpu();
    // The costs are those since the reply before.
    let mut empty_reply = || {
        let before = std::mem::replace(&mut spent, clock::thread_cpu());
        Reply {
            capture: None,
            is_completing_call: false,
            was_on_time: false,
            cost: Nanos::from(spent - before),
            guard_cost: guards::take_cost(),
        }
    };
    let mut affinity = Affinity::of_this_thread();
    // A process that died in a ptrace stop is handed back to its parent only when this thread exits.
    while !ptrace::has_tracee() {
        let request = Request::receive(socket)?;
        // On the thread's own CPU, a tracer would never find it running.
        affinity.avoid(request.phase.map(|_| request.last_cpu));
        let Attempt { paused, was_on_time, is_unbiased } = pause(&request);
        let Some(paused) = paused else {
            Reply { was_on_time, ..empty_reply() }.send(socket)?;
            continue;
        };
        let capture = Some(capture(&paused, &request, is_unbiased));
        if paused.has_work_left() {
            let first = Reply { capture, is_completing_call: true, was_on_time, ..empty_reply() };
            thread::scope(|scope| {
                // The target must not wait for a sampler that is slow to read, or stopped.
                let _ = thread::Builder::new().spawn_scoped(scope, || first.send(socket));
                // This fails only if the target is killed.
                let _ = paused.finish();
            });
            empty_reply().send(socket)?;
        } else {
            drop(paused);
            Reply { capture, was_on_time, ..empty_reply() }.send(socket)?;
        }
    }
    Ok(())
}

/// What came of an attempt to pause a thread.
#[derive(Default)]
struct Attempt {
    paused: Option<Paused>,
    /// The thread was looked at in the phase that the request has asked for.
    was_on_time: bool,
    /// See [`StackCapture::is_unbiased`].
    is_unbiased: bool,
}

fn pause(request: &Request) -> Attempt {
    let Request { pid, tid, .. } = *request;
    let mut attempt = Attempt::default();
    let Ok(guards) = Guards::start(pid, &request.bystanders) else { return attempt };
    let schedstat = request.phase.map(|_| Schedstat::new(pid, tid, true));
    let timeslices = || Some(schedstat.as_ref()?.read()?[2]);
    let has_guards = !request.bystanders.is_empty();
    for check in 0..if has_guards { MAX_CHECKS } else { 1 } {
        // Where CPUs are scarce, new guards get one just when the thread blocks, which would bias the sample.
        if has_guards {
            thread::sleep(jitter(CHECK_PERIOD));
        }
        if let Some(phase) = request.phase.filter(|_| check == 0) {
            attempt.was_on_time = phases::sleep_until(phase);
        }
        let Ok(stat) = proc::thread_stat(pid, tid) else { break };
        // A tracer may have waited for a CPU for as long as a brief program runs.
        if leak_check::may_have_started(request.reserved, &stat) {
            break;
        }
        let timeslices_before = timeslices();
        let may_pause = if request.phase.is_some() {
            // The time from this check to the pause must be short: no pause can land that early in a burst of work.
            proc::is_running(pid, tid) && timeslices_before != Some(request.asleep_after)
        } else {
            stat.state == 'R' || !has_guards
        };
        if may_pause {
            attempt.paused = Paused::begin(pid.0, tid.0, guards).ok();
            // A thread that was not on a CPU has needed another timeslice to reach its stop.
            let was_on_cpu = timeslices_before.is_some() && timeslices() == timeslices_before;
            attempt.is_unbiased = check == 0 && attempt.was_on_time && was_on_cpu;
            break;
        }
    }
    attempt
}

fn capture(paused: &Paused, request: &Request, is_unbiased: bool) -> StackCapture {
    let Paused { tracee, registers, in_system_call, is_restarted, .. } = paused;
    // The C library puts its thread control block at the top of that thread's stack.
    let top = if request.tid == request.pid.main_thread() {
        Some(request.main_stack)
    } else {
        tracee.thread_pointer(registers)
    };
    let depth = |end: u64| end.checked_sub(registers.sp()).filter(|&bytes| bytes <= MAX_STACK_BYTES);
    let bytes = match top.and_then(depth) {
        Some(bytes) => bytes + STACK_MARGIN,
        None => depth(request.wanted_end).unwrap_or(0).max(STACK_BYTES),
    };
    let mut stack = vec![0; bytes as usize];
    let length = tracee.read(registers.sp(), &mut stack).unwrap_or(0);
    stack.truncate(length);
    StackCapture {
        registers: registers.numbered(),
        stack,
        in_system_call: *in_system_call,
        is_restarted: *is_restarted,
        is_unbiased,
    }
}
