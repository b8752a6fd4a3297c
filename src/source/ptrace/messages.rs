//! What the sampler and a tracer say to each other. Both are this very program, so numbers go as they are.

use std::io::{self, Read, Write};

use crate::model::{Nanos, Pid, Registers, Tid};

const REGISTERS: usize = Registers::PC as usize + 1;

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
    /// The turns that it has had on a CPU, and a time since which it has not run.
    pub turns: u64,
    pub idle_since: Nanos,
}

/// Asks for a sample of one thread.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub pid: Pid,
    pub tid: Tid,
    /// The stack pointer that the process's first thread began with.
    pub main_stack: u64,
    /// The address up to which the unwinder has asked for the stack, or zero.
    pub wanted_end: u64,
    /// The size of the process's address space when the sampler looked.
    pub reserved: u64,
    /// The moment was chosen without a look at the thread's state, so the tracer has to find out whether it runs.
    pub is_random: bool,
    /// The turns that the thread had had on a CPU when it was last found asleep. With no more, it has only been woken.
    pub asleep_after: u64,
    pub bystanders: Vec<Bystander>,
}

impl Request {
    pub fn send(&self, out: impl Write) -> io::Result<()> {
        let count = self.bystanders.len() as u64;
        let (pid, tid) = (self.pid.0 as u64, self.tid.0 as u64);
        let is_random = u64::from(self.is_random);
        let head =
            [pid, tid, self.main_stack, self.wanted_end, self.reserved, is_random, self.asleep_after, count];
        let bystanders =
            self.bystanders.iter().flat_map(|one| [one.tid.0 as u64, one.turns, one.idle_since.0]);
        write_words(out, head.into_iter().chain(bystanders))
    }

    pub fn receive(mut input: impl Read) -> io::Result<Self> {
        let [pid, tid, main_stack, wanted_end, reserved, is_random, asleep_after, count] =
            read_words(&mut input)?;
        let (pid, tid, is_random) = (Pid(pid as i32), Tid(tid as i32), is_random != 0);
        let mut bystanders = Vec::new();
        for _ in 0..count {
            let [tid, turns, idle_since] = read_words(&mut input)?;
            bystanders.push(Bystander { tid: Tid(tid as i32), turns, idle_since: Nanos(idle_since) });
        }
        Ok(Self { pid, tid, main_stack, wanted_end, reserved, is_random, asleep_after, bystanders })
    }
}

/// A thread as a stop found it.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    /// In the order of their DWARF numbers.
    pub registers: Vec<u64>,
    pub stack: Vec<u8>,
    pub in_system_call: bool,
    /// The stop interrupted a call, which starts over.
    pub is_restarted: bool,
    /// The thread was on a CPU, at a moment that was chosen without regard to what it did.
    pub is_unbiased: bool,
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub snapshot: Option<Snapshot>,
    /// The thread is completing the call that the snapshot shows. Another reply follows when it has.
    pub is_held: bool,
    /// The tracer's CPU time since its last reply.
    pub cost: Nanos,
    /// That of the guards which have ended since any tracer's last reply.
    pub guard_cost: Nanos,
}

impl Reply {
    pub fn send(&self, mut out: impl Write) -> io::Result<()> {
        let head =
            [u64::from(self.snapshot.is_some()), u64::from(self.is_held), self.cost.0, self.guard_cost.0];
        let Some(snapshot) = &self.snapshot else { return write_words(out, head) };
        let about = [
            u64::from(snapshot.in_system_call),
            u64::from(snapshot.is_restarted),
            u64::from(snapshot.is_unbiased),
            snapshot.stack.len() as u64,
        ];
        write_words(&mut out, head.into_iter().chain(about).chain(snapshot.registers.iter().copied()))?;
        out.write_all(&snapshot.stack)
    }

    pub fn receive(mut input: impl Read) -> io::Result<Self> {
        let [has_snapshot, is_held, cost, guard_cost] = read_words(&mut input)?;
        let mut reply =
            Self { snapshot: None, is_held: is_held != 0, cost: Nanos(cost), guard_cost: Nanos(guard_cost) };
        if has_snapshot != 0 {
            let [in_system_call, is_restarted, is_unbiased, length] = read_words(&mut input)?;
            let registers = read_words::<REGISTERS>(&mut input)?.into();
            let mut stack = vec![0; length as usize];
            input.read_exact(&mut stack)?;
            reply.snapshot = Some(Snapshot {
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
