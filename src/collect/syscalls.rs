//! Times system calls, and a server's replies on the sockets that it has accepted.

use rustc_hash::FxHashMap;
use syscalls::Sysno;

use crate::model::{Activity, Nanos, Pid, Span, Text, Tid};
use crate::target::Sockets;

const MAX_DESCRIPTORS: usize = 200_000;
/// The number at the end of a call that replaces the registers, as `rt_sigreturn` does.
const NO_NUMBER: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    Writes,
    Accepts,
    Closes,
    Nothing,
}

fn describe(number: u32) -> (Text, Effect) {
    let Some(name) = Sysno::new(number as usize).map(|call| call.name()) else {
        return (format!("syscall {number}").into(), Effect::Nothing);
    };
    let effect = match name {
        "read" | "readv" | "pread64" | "preadv" | "preadv2" | "recvfrom" | "recvmsg" => Effect::Reads,
        "write" | "writev" | "pwrite64" | "pwritev" | "pwritev2" | "sendto" | "sendmsg" | "sendfile" => {
            Effect::Writes
        }
        "accept" | "accept4" => Effect::Accepts,
        "close" => Effect::Closes,
        _ => Effect::Nothing,
    };
    (name.into(), effect)
}

#[derive(Clone, Copy)]
enum Descriptor {
    /// With the time of a read that has had no reply.
    Accepted(Option<Nanos>),
    Other,
}

#[derive(Default)]
pub struct Syscalls {
    known: FxHashMap<u32, (Text, Effect)>,
    /// The number, the first argument and the time of each call in progress.
    entered: FxHashMap<Tid, (u32, i32, Nanos)>,
    descriptors: FxHashMap<(Pid, i32), Descriptor>,
    sockets: Sockets,
}

impl Syscalls {
    pub fn enter(&mut self, tid: Tid, number: u32, descriptor: i32, time: Nanos) {
        self.entered.insert(tid, (number, descriptor, time));
    }

    pub fn exit(
        &mut self,
        activity: &mut Activity,
        (pid, tid): (Pid, Tid),
        number: u32,
        result: i64,
        time: Nanos,
    ) {
        let entered = self.entered.remove(&tid).filter(|entered| [entered.0, NO_NUMBER].contains(&number));
        let Some((number, descriptor, began)) = entered else { return };
        let (name, effect) = self.known.entry(number).or_insert_with(|| describe(number));
        let timing = activity.timing(Span::Syscall(name.clone()));
        timing.histogram.record(time - began);
        if matches!(effect, Effect::Reads | Effect::Writes) {
            timing.bytes += u64::try_from(result).unwrap_or(0);
        }
        match (*effect, result) {
            (Effect::Accepts, 0..) => {
                _ = self.descriptors.insert((pid, result as i32), Descriptor::Accepted(None))
            }
            (Effect::Closes, _) => _ = self.descriptors.remove(&(pid, descriptor)),
            (Effect::Reads, 1..) => {
                let look = || {
                    if self.sockets.is_accepted(pid, descriptor) {
                        Descriptor::Accepted(None)
                    } else {
                        Descriptor::Other
                    }
                };
                if let Descriptor::Accepted(read) =
                    self.descriptors.entry((pid, descriptor)).or_insert_with(look)
                {
                    *read = Some(time);
                }
            }
            (Effect::Writes, 1..) => {
                if let Some(Descriptor::Accepted(read)) = self.descriptors.get_mut(&(pid, descriptor))
                    && let Some(read) = read.take()
                {
                    activity.timing(Span::Service).histogram.record(began - read);
                }
            }
            _ => {}
        }
    }

    /// The call that a thread ended in, if any.
    pub fn abandon(&mut self, tid: Tid) -> Option<Span> {
        self.entered.remove(&tid).map(|(number, ..)| Span::Syscall(describe(number).0))
    }

    /// After a gap, a descriptor may be another, and the next exit may be that of a later call.
    pub fn interrupt(&mut self) {
        self.entered.clear();
        self.descriptors.clear();
    }

    pub fn tick(&mut self) {
        self.sockets.expire();
        if self.descriptors.len() > MAX_DESCRIPTORS {
            self.descriptors.clear();
        }
    }
}
