//! The records other than samples, which perf calls sideband: mappings, names, forks, context switches and losses.

use super::{Record, kind};
use crate::model::{Fields, FileId, FileOffset, Pid, Switch, Tid};

/// The bits of `misc`, whose meaning depends on the type of record.
const MMAP_DATA: u16 = 1 << 13;
const MMAP_BUILD_ID: u16 = 1 << 14;
const COMM_EXEC: u16 = 1 << 13;
const SWITCH_OUT: u16 = 1 << 13;
const SWITCH_OUT_PREEMPT: u16 = 1 << 14;

const MAX_BUILD_ID_BYTES: u8 = 20;

pub enum Sideband<'a> {
    Mmap(Mmap<'a>),
    /// A thread took a name, by itself or through an exec.
    Comm {
        pid: Pid,
        tid: Tid,
        name: &'a [u8],
        is_exec: bool,
    },
    Fork {
        pid: Pid,
        parent_pid: Pid,
        tid: Tid,
        parent_tid: Tid,
    },
    Exit {
        tid: Tid,
    },
    Switch(Switch),
    Throttle,
    /// The ring buffer had no room for this many records.
    Lost(u64),
    /// One event lost this many samples.
    LostSamples(u64),
    Other,
}

pub struct Mmap<'a> {
    pub pid: Pid,
    pub start: u64,
    pub length: u64,
    pub offset: FileOffset,
    pub file: MappedFile<'a>,
    pub path: &'a [u8],
    /// The memory is not executable.
    pub is_data: bool,
}

/// How a record identifies the mapped file, besides its path.
#[derive(Clone, Copy)]
pub enum MappedFile<'a> {
    Unidentified,
    Inode(FileId),
    BuildId(&'a [u8]),
}

impl<'a> Mmap<'a> {
    fn parse(Record { kind, misc, mut body }: Record<'a>) -> Option<Self> {
        let pid = Pid(body.id()?);
        let _tid = body.id()?;
        let start = body.u64()?;
        let length = body.u64()?;
        let offset = FileOffset(body.u64()?);
        let mut file = MappedFile::Unidentified;
        if kind == kind::MMAP2 {
            // The file's identity takes 24 of these bytes, and the protection and the flags take the rest.
            let mut identity = Fields(body.bytes(32)?);
            file = if misc & MMAP_BUILD_ID != 0 {
                let size = identity.bytes(4)?[0].min(MAX_BUILD_ID_BYTES);
                MappedFile::BuildId(identity.bytes(size.into())?)
            } else {
                MappedFile::Inode(FileId {
                    major: identity.u32()?,
                    minor: identity.u32()?,
                    inode: identity.u64()?,
                })
            };
        }
        Some(Self { pid, start, length, offset, file, path: body.string(), is_data: misc & MMAP_DATA != 0 })
    }
}

impl<'a> Sideband<'a> {
    pub fn parse(record: Record<'a>) -> Option<Self> {
        let Record { misc, mut body, .. } = record;
        Some(match record.kind {
            kind::MMAP | kind::MMAP2 => Self::Mmap(Mmap::parse(record)?),
            kind::COMM => Self::Comm {
                pid: Pid(body.id()?),
                tid: Tid(body.id()?),
                name: body.string(),
                is_exec: misc & COMM_EXEC != 0,
            },
            kind::FORK => Self::Fork {
                pid: Pid(body.id()?),
                parent_pid: Pid(body.id()?),
                tid: Tid(body.id()?),
                parent_tid: Tid(body.id()?),
            },
            kind::EXIT => {
                let _pids = body.u64()?;
                Self::Exit { tid: Tid(body.id()?) }
            }
            kind::SWITCH | kind::SWITCH_CPU_WIDE if misc & SWITCH_OUT == 0 => Self::Switch(Switch::In),
            kind::SWITCH | kind::SWITCH_CPU_WIDE if misc & SWITCH_OUT_PREEMPT != 0 => {
                Self::Switch(Switch::Preempted)
            }
            kind::SWITCH | kind::SWITCH_CPU_WIDE => Self::Switch(Switch::Blocked),
            kind::THROTTLE => Self::Throttle,
            kind::LOST => {
                let _event_id = body.u64()?;
                Self::Lost(body.u64()?)
            }
            kind::LOST_SAMPLES => Self::LostSamples(body.u64()?),
            _ => Self::Other,
        })
    }
}
