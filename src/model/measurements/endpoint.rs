//! The file, peer or pipe that a thread has waited for.

use std::fmt;

use crate::model::{Pid, Text};

/// Snapshots store these by number: add to the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum EndpointKind {
    File,
    /// A server that the target has connected to.
    Peer,
    /// A port or a path on which the target listens, with all the connections that it has accepted there.
    Clients,
    /// The process at the other end of a pipe.
    Pipe,
}

impl EndpointKind {
    pub const ALL: [Self; 4] = [Self::File, Self::Peer, Self::Clients, Self::Pipe];

    pub fn name(self) -> &'static str {
        match self {
            Self::File => "disk",
            Self::Peer | Self::Clients => "network",
            Self::Pipe => "pipe",
        }
    }
}

/// Snapshots store these by number: add to the end only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum IoOperation {
    Read,
    Write,
    /// `fsync` or one of its variants.
    Sync,
    Connect,
    Accept,
}

impl IoOperation {
    pub const ALL: [Self; 5] = [Self::Read, Self::Write, Self::Sync, Self::Connect, Self::Accept];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Sync => "fsync",
            Self::Connect => "connect",
            Self::Accept => "accept",
        }
    }
}

/// What a thread waited for, and what it wanted to do with it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct Endpoint {
    pub kind: EndpointKind,
    /// A path, an address, a port such as `:8080`, or the name of a process.
    pub name: Text,
    pub operation: IoOperation,
    /// The process at the other end of a pipe.
    pub pid: Option<Pid>,
}

impl Endpoint {
    /// Whether a thread that waits for this waits for a client or its request.
    pub fn brings_work(&self) -> bool {
        self.kind == EndpointKind::Clients && self.operation != IoOperation::Write
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, self.pid) {
            (EndpointKind::Clients, _) => write!(f, "clients of {}", self.name),
            (_, Some(pid)) => write!(f, "{} ({pid})", self.name),
            _ => self.name.fmt(f),
        }
    }
}
