//! Names the file, peer or pipe behind the descriptors that a blocked thread waits for.
//!
//! A file's name is free, but a socket or a pipe takes a search of the kernel's tables. Those searches have a small
//! budget of their own. Taking a copy of the descriptor would be cheaper, but would keep it open after the target has
//! closed it, and so leave it in the target's epoll sets.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::model::{AwaitedIo, Endpoint, EndpointKind, IoOperation, Nanos, Pid, Text, Tid, WaitReason};
use crate::process::{Protocol, SocketRole, other_end_of_pipe, proc, socket_roles};
use crate::source::now;
use crate::sys::clock;

/// Searches take at most one part in this many of the time, beyond a reserve for the first ones.
const SEARCH_SHARE: u32 = 500;
const RESERVE: Duration = Duration::from_millis(20);
/// All that is known of sockets or pipes is forgotten once there are more.
const MAX_KNOWN: usize = 100_000;

/// One descriptor that a thread waits for.
pub struct Descriptor {
    pid: Pid,
    /// Its link in /proc, and where that leads.
    link: String,
    pub file: PathBuf,
    operation: IoOperation,
}

impl Descriptor {
    pub fn read(pid: Pid, tid: Tid, (number, operation): (u64, IoOperation)) -> Option<Self> {
        let link = proc::thread_file(pid, tid, &format!("fd/{number}"));
        Some(Self { pid, file: fs::read_link(&link).ok()?, link, operation })
    }

    /// The 7 of `socket:[7]`, if `kind` is `socket`.
    fn inode(&self, kind: &str) -> Option<u64> {
        self.file.to_str()?.strip_prefix(kind)?.strip_prefix(":[")?.strip_suffix(']')?.parse().ok()
    }

    fn endpoint(&self, kind: EndpointKind, name: Text, pid: Option<Pid>) -> AwaitedIo {
        AwaitedIo::Known(Endpoint { kind, name, operation: self.operation, pid })
    }
}

#[derive(Default)]
pub struct EndpointFinder {
    sockets: FxHashMap<u64, SocketRole>,
    /// The other end of each pipe, by its inode and what is done at this end.
    pipes: FxHashMap<(u64, IoOperation), Option<(Pid, Text)>>,
    /// The searches so far will have been paid for at this time.
    paid_at: Nanos,
    /// The CPU time of the searches since [`Self::take_cost`].
    cost: Duration,
}

impl EndpointFinder {
    pub fn may_search(&self) -> bool {
        self.paid_at <= now() + (RESERVE * SEARCH_SHARE).into()
    }

    pub fn take_cost(&mut self) -> Duration {
        std::mem::take(&mut self.cost)
    }

    /// Runs `search` if the budget allows.
    fn search<T>(&mut self, search: impl FnOnce() -> T) -> Option<T> {
        if !self.may_search() {
            return None;
        }
        if self.sockets.len() + self.pipes.len() > MAX_KNOWN {
            self.sockets.clear();
            self.pipes.clear();
        }
        let before = clock::thread_cpu();
        let found = search();
        let cost = clock::thread_cpu() - before;
        self.cost += cost;
        self.paid_at = self.paid_at.max(now()) + (cost * SEARCH_SHARE).into();
        Some(found)
    }

    fn socket(&mut self, descriptor: &Descriptor, inode: u64) -> AwaitedIo {
        if !self.sockets.contains_key(&inode) {
            let roles =
                || Protocol::of(&descriptor.link).map(|protocol| socket_roles(descriptor.pid, protocol));
            let Some(roles) = self.search(roles) else { return AwaitedIo::Postponed };
            self.sockets.extend(roles.into_iter().flatten());
        }
        match self.sockets.get(&inode).cloned() {
            Some(SocketRole::Serving(name)) => descriptor.endpoint(EndpointKind::Clients, name, None),
            Some(SocketRole::Calling(name)) => descriptor.endpoint(EndpointKind::Peer, name, None),
            Some(SocketRole::Unnamed) => AwaitedIo::Unknown,
            // The socket has been closed meanwhile, or is of another protocol. The next sample will show which.
            None => {
                self.sockets.insert(inode, SocketRole::Unnamed);
                AwaitedIo::Postponed
            }
        }
    }

    fn pipe(&mut self, descriptor: &Descriptor, inode: u64) -> AwaitedIo {
        let key = (inode, descriptor.operation);
        if !self.pipes.contains_key(&key) {
            let is_writing = descriptor.operation == IoOperation::Write;
            let Some(end) = self.search(|| other_end_of_pipe(descriptor.pid, inode, is_writing)) else {
                return AwaitedIo::Postponed;
            };
            self.pipes.insert(key, end);
        }
        match self.pipes[&key].clone() {
            Some((pid, name)) => descriptor.endpoint(EndpointKind::Pipe, name, Some(pid)),
            None => AwaitedIo::Unknown,
        }
    }

    /// The endpoint of a call on one descriptor.
    pub fn of_transfer(&mut self, descriptor: &Descriptor, reason: WaitReason) -> AwaitedIo {
        if let Some(inode) = descriptor.inode("socket") {
            return self.socket(descriptor, inode);
        }
        if let Some(inode) = descriptor.inode("pipe") {
            return self.pipe(descriptor, inode);
        }
        let kind = match reason {
            WaitReason::Disk => EndpointKind::File,
            WaitReason::Pipe => EndpointKind::Pipe,
            _ => return AwaitedIo::Unknown,
        };
        descriptor.endpoint(kind, Text::from_bytes(descriptor.file.as_os_str().as_bytes()), None)
    }

    /// A poll waits for clients if it has any of their sockets, and otherwise for a peer if that is its only socket.
    pub fn of_poll(&mut self, descriptors: &[Descriptor]) -> AwaitedIo {
        let mut sockets = Vec::new();
        for descriptor in descriptors {
            let Some(inode) = descriptor.inode("socket") else { continue };
            match self.socket(descriptor, inode) {
                AwaitedIo::Known(endpoint) if endpoint.kind == EndpointKind::Peer => sockets.push(endpoint),
                AwaitedIo::Unknown => {}
                decisive => return decisive,
            }
        }
        sockets.pop().filter(|_| sockets.is_empty()).map_or(AwaitedIo::Unknown, AwaitedIo::Known)
    }
}
