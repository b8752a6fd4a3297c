//! The messages between the sampler and a tracer.
//! Both are the same executable, so numbers are sent in native byte order.

use std::io::{self, Read, Write};
use std::time::Duration;

use crate::model::{Nanos, Pid, Registers, Tid};

const REGISTERS: usize = Registers::PC as usize + 1;
/// A request that has no phase sends this instead.
const NO_PHASE: u64 = u64::MAX;

fn write_words(mut out: impl Write, words: impl IntoIterator<Item = u64>) -> io::Result<()> {
    out.write_all(&words.into_iter().flat_map(u64::to_ne_bytes).collect::<Vec<_>>())
}

fn read_words<const COUNT: usize>(mut input: impl Read) -> io::Result<[u64; COUNT]> {
    let mut bytes = [[0; 8]; COUNT];
    input.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.map(u64::from_ne_bytes))
}

/// A thread that has to be guarded while another one of its process is paused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bystander {
    pub tid: Tid,
    /// The timeslices that the thread has had, and a time since which it has not run.
    pub timeslices: u64,
    pub idle_since: Nanos,
}

/// Asks for a sample of one thread.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub pid: Pid,
    pub tid: Tid,
    /// The stack pointer that the process's main thread began with.
    pub main_stack: u64,
    /// The address up to which the unwinder has asked for the stack, or zero.
    pub wanted_end: u64,
    /// The size of the process's address space when the sampler checked it.
    pub reserved: u64,
    /// How far into the period of the clock ticks to pause the thread. That moment has no regard to the thread's
    /// state, so the tracer has to find out whether it is running.
    pub phase: Option<Duration>,
    /// The CPU that the thread last ran on, which a tracer keeps off if there is a phase.
    pub last_cpu: usize,
    /// The timeslices that the thread had had when it was last found asleep. If it has had no more, it has only
    /// been woken, and is still in the run queue.
    pub asleep_after: u64,
    pub bystanders: Vec<Bystander>,
}

impl Request {
    pub fn send(&self, out: impl Write) -> io::Result<()> {
        let head = [
            self.pid.0 as u64,
            self.tid.0 as u64,
            self.main_stack,
            self.wanted_end,
            self.reserved,
            self.phase.map_or(NO_PHASE, |phase| Nanos::from(phase).0),
            self.last_cpu as u64,
            self.asleep_after,
            self.bystanders.len() as u64,
        ];
        let bystanders =
            self.bystanders.iter().flat_map(|one| [one.tid.0 as u64, one.timeslices, one.idle_since.0]);
        write_words(out, head.into_iter().chain(bystanders))
    }

    pub fn receive(mut input: impl Read) -> io::Result<Self> {
        let [pid, tid, main_stack, wanted_end, reserved, phase, last_cpu, asleep_after, count] =
            read_words(&mut input)?;
        let pid = Pid(pid as i32);
        let tid = Tid(tid as i32);
        let phase = (phase != NO_PHASE).then(|| Duration::from_nanos(phase));
        let last_cpu = last_cpu as usize;
        let mut bystanders = Vec::new();
        for _ in 0..count {
            let [tid, timeslices, idle_since] = read_words(&mut input)?;
            bystanders.push(Bystander { tid: Tid(tid as i32), timeslices, idle_since: Nanos(idle_since) });
        }
        Ok(Self { pid, tid, main_stack, wanted_end, reserved, phase, last_cpu, asleep_after, bystanders })
    }
}

/// The registers and the stack of a thread at a ptrace stop.
#[derive(Clone, Debug, PartialEq)]
pub struct StackCapture {
    /// The values in the order of their DWARF numbers.
    pub registers: Vec<u64>,
    pub stack: Vec<u8>,
    pub in_system_call: bool,
    /// The stop interrupted a system call, which starts over.
    pub is_restarted: bool,
    /// The thread was on a CPU, at a moment that was chosen without regard to what it did.
    pub is_unbiased: bool,
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub capture: Option<StackCapture>,
    /// The thread is completing the system call that the capture shows. Another reply follows when it has.
    pub is_completing_call: bool,
    /// The tracer looked at the thread in the phase that it was asked to.
    pub was_on_time: bool,
    /// The tracer's CPU time since its last reply.
    pub cost: Nanos,
    /// The CPU time of the guards that have ended since any tracer's last reply.
    pub guard_cost: Nanos,
}

impl Reply {
    pub fn send(&self, mut out: impl Write) -> io::Result<()> {
        let head = [
            u64::from(self.capture.is_some()),
            u64::from(self.is_completing_call),
            u64::from(self.was_on_time),
            self.cost.0,
            self.guard_cost.0,
        ];
        let Some(capture) = &self.capture else { return write_words(out, head) };
        let about = [
            u64::from(capture.in_system_call),
            u64::from(capture.is_restarted),
            u64::from(capture.is_unbiased),
            capture.stack.len() as u64,
        ];
        write_words(&mut out, head.into_iter().chain(about).chain(capture.registers.iter().copied()))?;
        out.write_all(&capture.stack)
    }

    pub fn receive(mut input: impl Read) -> io::Result<Self> {
        let [has_capture, is_completing_call, was_on_time, cost, guard_cost] = read_words(&mut input)?;
        let mut reply = Self {
            capture: None,
            is_completing_call: is_completing_call != 0,
            was_on_time: was_on_time != 0,
            cost: Nanos(cost),
            guard_cost: Nanos(guard_cost),
        };
        if has_capture != 0 {
            let [in_system_call, is_restarted, is_unbiased, length] = read_words(&mut input)?;
            let registers = read_words::<REGISTERS>(&mut input)?.into();
            let mut stack = vec![0; length as usize];
            input.read_exact(&mut stack)?;
            reply.capture = Some(StackCapture {
                registers,
                stack,
                in_system_call: in_system_call != 0,
                is_restarted: is_restarted != 0,
                is_unbiased: is_unbiased != 0,
            });
        }
        Ok(reply)
    }
}
