//! Parses the records that the kernel writes for perf events, as `perf_event_open(2)` describes them.
//!
//! The records of a ring buffer and those of a perf.data both go through here. Nothing is copied: each result
//! borrows the record's bytes. A record that is cut short gives `None`.

mod sample;
mod sideband;

use self::field::{ADDR, CPU, ID, IDENTIFIER, IP, STREAM_ID, TID, TIME};
pub use self::sample::{KERNEL_CONTEXT, Sample, USER_CONTEXT, is_context};
pub use self::sideband::{MappedFile, Mmap, Sideband};
use crate::model::{Fields, Nanos, Pid, Tid};

/// The types of record, `PERF_RECORD_*`.
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
}

/// The bits of `sample_type`, `PERF_SAMPLE_*`.
pub mod field {
    pub const IP: u64 = 1;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const IDENTIFIER: u64 = 1 << 16;
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    /// The bytes after the header.
    pub body: Fields<'a>,
}

impl Record<'_> {
    pub fn is_in_kernel(&self) -> bool {
        const CPU_MODE_MASK: u16 = 7;
        const CPU_MODE_KERNEL: u16 = 1;
        self.misc & CPU_MODE_MASK == CPU_MODE_KERNEL
    }
}

/// The members of an event's `perf_event_attr` that decide which fields its records have.
#[derive(Clone, Copy)]
pub struct RecordFormat {
    pub sample_type: u64,
    pub read_format: u64,
    pub branch_sample_type: u64,
    pub sample_regs_user: u64,
    /// Records other than samples end with the thread, the time and the event's id.
    pub sample_id_all: bool,
}

impl RecordFormat {
    pub fn has(&self, field: u64) -> bool {
        self.sample_type & field != 0
    }

    /// The process and the thread that were running when the record was written.
    pub fn thread(&self, record: Record) -> Option<(Pid, Tid)> {
        let word = self.word(record, TID, IDENTIFIER | IP, TIME | ID | STREAM_ID | CPU | IDENTIFIER)?;
        Some((Pid(word as i32), Tid((word >> 32) as i32)))
    }

    pub fn time(&self, record: Record) -> Option<Nanos> {
        self.word(record, TIME, IDENTIFIER | IP | TID, ID | STREAM_ID | CPU | IDENTIFIER).map(Nanos)
    }

    /// The id of the event that wrote the record. perf puts it in the same place for every event of a file, so the
    /// format of any of them finds it.
    pub fn event_id(&self, record: Record) -> Option<u64> {
        if self.has(IDENTIFIER) {
            return self.word(record, IDENTIFIER, 0, 0);
        }
        self.word(record, ID, IP | TID | TIME | ADDR, STREAM_ID | CPU)
    }

    /// Reads one field without parsing the record. In a sample, the fields in `before` may precede it. Any other
    /// record has it near its end, where the fields in `after` may follow it.
    fn word(&self, record: Record, field: u64, before: u64, after: u64) -> Option<u64> {
        let is_sample = record.kind == kind::SAMPLE;
        if !self.has(field) || !is_sample && !self.sample_id_all {
            return None;
        }
        let bytes = record.body.0;
        let start = if is_sample {
            word_bytes(self.sample_type & before)
        } else {
            bytes.len().checked_sub(word_bytes(self.sample_type & (field | after)))?
        };
        Fields(bytes.get(start..)?).u64()
    }
}

/// The size of one 64-bit word for each bit that is set.
fn word_bytes(bits: u64) -> usize {
    bits.count_ones() as usize * 8
}

#[cfg(test)]
mod tests;
