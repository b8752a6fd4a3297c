//! What /proc/TID/syscall says of a blocked thread, and the descriptors that its call waits for.

use syscalls::Sysno;

use crate::model::{Fields, FutexPattern, IoOperation, Tid};
use crate::sys::ptrace::read_memory;

/// A poll of more descriptors than this is an event loop's, and waits for none of them in particular.
const MAX_POLLED: usize = 4;
const FD_SET_BITS: u64 = 1024;
const FUTEX_PRIVATE: u64 = 128;

/// The calls whose first argument is a descriptor, by how their names begin.
#[rustfmt::skip]
const OPERATIONS: [(IoOperation, &[&str]); 5] = [
    (IoOperation::Read, &["read", "pread", "recv", "getdents"]),
    (IoOperation::Write, &["write", "pwrite", "send", "fallocate", "ftruncate"]),
    (IoOperation::Sync, &["fsync", "fdatasync", "sync_file_range", "syncfs"]),
    (IoOperation::Connect, &["connect"]),
    (IoOperation::Accept, &["accept"]),
];

pub struct BlockedSyscall {
    /// This is `None` outside of a system call, as in a page fault.
    pub name: Option<&'static str>,
    pub arguments: Vec<u64>,
    pub sp: u64,
    pub pc: u64,
}

impl BlockedSyscall {
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let name = words.next()?.parse().ok().and_then(Sysno::new).map(|call| call.name());
        let mut arguments: Vec<u64> = words
            .map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok())
            .collect::<Option<_>>()?;
        let pc = arguments.pop()?;
        let sp = arguments.pop()?;
        // A 32-bit program numbers its calls differently.
        let name = name.filter(|_| pc.max(sp) > u32::MAX.into());
        Some(Self { name, arguments, sp, pc })
    }

    pub fn futex(&self) -> Option<u64> {
        self.arguments.first().copied().filter(|_| matches!(self.name, Some("futex" | "futex_wait")))
    }

    pub fn futex_pattern(&self) -> Option<FutexPattern> {
        let (Some("futex"), &[_, operation, value, ..]) = (self.name, &self.arguments[..]) else {
            return None;
        };
        FutexPattern::of(operation, value)
    }

    /// A join is a futex wait for the kernel to clear the other thread's id. This gives what would be that id.
    pub fn possible_join(&self) -> Option<Tid> {
        let (Some("futex"), &[_, operation, value, ..]) = (self.name, &self.arguments[..]) else {
            return None;
        };
        (operation & FUTEX_PRIVATE == 0 && value > 2).then_some(Tid(value as i32))
    }

    /// The one descriptor of a call that reads, writes, syncs, connects or accepts.
    pub fn descriptor(&self) -> Option<(u64, IoOperation)> {
        let name = self.name.filter(|name| !name.starts_with("readlink"))?;
        let (operation, _) =
            OPERATIONS.iter().find(|row| row.1.iter().any(|start| name.starts_with(start)))?;
        Some((*self.arguments.first()?, *operation))
    }

    /// The descriptors of a `poll` or a `select` by the thread `tid`, if they are few.
    pub fn polled(&self, tid: Tid) -> Vec<(u64, IoOperation)> {
        let copy = |address: u64, length: u64| {
            let mut bytes = vec![0; length as usize];
            if address != 0 && length > 0 && read_memory(tid.0, address, &mut bytes).is_err() {
                bytes.clear();
            }
            bytes
        };
        let polled = match (self.name, &self.arguments[..]) {
            (Some("poll" | "ppoll"), &[list, count, ..]) if count <= MAX_POLLED as u64 => {
                poll_list(&copy(list, count * 8))
            }
            (Some("select" | "pselect6"), &[count, read, write, ..]) if count <= FD_SET_BITS => {
                let set = |address, operation| fd_set(&copy(address, count.div_ceil(8)), operation);
                [set(read, IoOperation::Read), set(write, IoOperation::Write)].concat()
            }
            _ => Vec::new(),
        };
        if polled.len() <= MAX_POLLED { polled } else { Vec::new() }
    }
}

/// Reads an array of `struct pollfd`.
fn poll_list(bytes: &[u8]) -> Vec<(u64, IoOperation)> {
    let parse = |item: &[u8]| {
        let mut fields = Fields(item);
        let descriptor = u64::try_from(fields.id()?).ok()?;
        let is_writing = fields.u16()?.cast_signed() & libc::POLLOUT != 0;
        Some((descriptor, if is_writing { IoOperation::Write } else { IoOperation::Read }))
    };
    bytes.chunks(8).filter_map(parse).collect()
}

fn fd_set(bytes: &[u8], operation: IoOperation) -> Vec<(u64, IoOperation)> {
    let members = (0..bytes.len() * 8).filter(|bit| bytes[bit / 8] & 1 << (bit % 8) != 0);
    members.map(|descriptor| (descriptor as u64, operation)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_is_told_from_a_read() {
        let descriptor =
            |name| BlockedSyscall { name: Some(name), arguments: vec![7], sp: 0, pc: 0 }.descriptor();
        let operations = ["fdatasync", "pread64", "sendmsg", "readlinkat"].map(descriptor);
        let expected = [IoOperation::Sync, IoOperation::Read, IoOperation::Write].map(|it| Some((7, it)));
        assert_eq!((&operations[..3], operations[3]), (&expected[..], None));
    }

    #[test]
    fn a_poll_skips_negative_descriptors_and_a_select_has_a_bit_for_each() {
        let list = [[5, 0, 0, 0, libc::POLLOUT as u8, 0, 0, 0], [0xff; 8]].concat();
        assert_eq!(poll_list(&list), [(5, IoOperation::Write)]);
        assert_eq!(fd_set(&[8, 1], IoOperation::Read), [(3, IoOperation::Read), (8, IoOperation::Read)]);
    }
}
