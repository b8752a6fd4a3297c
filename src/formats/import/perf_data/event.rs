//! One event of a perf.data, which says what fields its records have.

use crate::model::{Fields, Nanos, Pid, Text, Tid};

const IP: u64 = 1;
const TID: u64 = 1 << 1;
const TIME: u64 = 1 << 2;
const ADDRESS: u64 = 1 << 3;
const READ: u64 = 1 << 4;
const CALL_CHAIN: u64 = 1 << 5;
const ID: u64 = 1 << 6;
const CPU: u64 = 1 << 7;
const PERIOD: u64 = 1 << 8;
const STREAM_ID: u64 = 1 << 9;
const RAW: u64 = 1 << 10;
const BRANCHES: u64 = 1 << 11;
const USER_REGISTERS: u64 = 1 << 12;
const USER_STACK: u64 = 1 << 13;
const IDENTIFIER: u64 = 1 << 16;

/// Of what a sample reads from counters.
const READ_TIMES: u64 = 0b11;
const READ_ID: u64 = 1 << 2;
const READ_GROUP: u64 = 1 << 3;
const READ_LOST: u64 = 1 << 4;

const IS_FREQUENCY: u64 = 1 << 10;
const ALL_HAVE_IDS: u64 = 1 << 18;
/// The branch records are the calls that have not returned, as `--call-graph lbr` asks for.
const BRANCH_CALL_STACK: u64 = 1 << 11;
const BRANCH_INDEX: u64 = 1 << 17;
const BRANCH_COUNTERS: u64 = 1 << 19;

/// By their type and number, for a file that does not name them.
const NAMES: [&[&str]; 2] = [
    &["cycles", "instructions", "cache-references", "cache-misses", "branches", "branch-misses"],
    &["cpu-clock", "task-clock", "page-faults", "context-switches", "cpu-migrations"],
];

pub struct Event {
    pub name: Text,
    /// Unless it was sampled at a frequency.
    period: Option<u64>,
    fields: u64,
    read_format: u64,
    flags: u64,
    branch_format: u64,
    pub register_mask: u64,
}

#[derive(Default)]
pub struct Sample<'a> {
    pub id: Option<u64>,
    pub ip: Option<u64>,
    pub thread: Option<(Pid, Tid)>,
    pub time: Option<Nanos>,
    pub period: Option<u64>,
    /// The id and the running total of each counter that was read with it.
    pub counters: Vec<(u64, u64)>,
    /// Innermost first, with marks for whose addresses follow.
    pub chain: Fields<'a>,
    /// If they are a call stack: where each call came from, where it went, and flags. The innermost is first.
    pub branches: Fields<'a>,
    /// Those of the mask, if the thread has 64 bits.
    pub registers: Fields<'a>,
    pub stack: &'a [u8],
}

impl Sample<'_> {
    /// The address of each call instruction in the branch records.
    pub fn callers_in_branches(&self) -> impl Iterator<Item = u64> {
        self.branches.words().step_by(3)
    }
}

impl Event {
    pub fn parse(attr: &[u8]) -> Option<Self> {
        // Older kernels have shorter ones.
        let word = |at: usize| Fields(attr.get(at * 8..)?).u64();
        let (kind, number, flags) = (word(0)? as u32, word(1)?, word(5)?);
        let known = NAMES.get(kind as usize).and_then(|names| names.get(number as u32 as usize));
        Some(Self {
            name: known.map_or(format!("event-{kind}-{number:#x}").into(), |&name| name.into()),
            period: word(2).filter(|_| flags & IS_FREQUENCY == 0),
            fields: word(3)?,
            read_format: word(4)?,
            flags,
            branch_format: word(9).unwrap_or(0),
            register_mask: word(10).unwrap_or(0),
        })
    }

    pub fn has_periods(&self) -> bool {
        self.period.is_some() || self.fields & PERIOD != 0
    }

    /// The part of a sample that is the same for every event of a file, so that any can read it.
    fn head<'a>(&self, body: &mut Fields<'a>) -> Option<Sample<'a>> {
        let mut word = |field: u64| if self.fields & field != 0 { body.u64().map(Some) } else { Some(None) };
        let (identifier, ip, thread, time) =
            (word(IDENTIFIER)?, word(IP)?, word(TID)?, word(TIME)?.map(Nanos));
        let (_, id, _, _, period) = (word(ADDRESS)?, word(ID)?, word(STREAM_ID)?, word(CPU)?, word(PERIOD)?);
        let thread = thread.map(|both| (Pid(both as i32), Tid((both >> 32) as i32)));
        Some(Sample {
            id: identifier.or(id),
            ip,
            thread,
            time,
            period: period.or(self.period),
            ..Sample::default()
        })
    }

    /// That of the event which wrote a record.
    pub fn id(&self, is_sample: bool, mut body: Fields) -> Option<u64> {
        match (is_sample, self.fields & IDENTIFIER != 0) {
            (true, true) => body.u64(),
            (true, false) => self.head(&mut body)?.id,
            (false, true) => self.trailing(body, IDENTIFIER, 0),
            (false, false) => self.trailing(body, ID, STREAM_ID | CPU),
        }
    }

    /// A field at the end of a record that is no sample, where those in `after` may follow it.
    fn trailing(&self, body: Fields, field: u64, after: u64) -> Option<u64> {
        let back = 8 * (1 + (self.fields & after).count_ones() as usize);
        let start = body
            .0
            .len()
            .checked_sub(back)
            .filter(|_| self.flags & ALL_HAVE_IDS != 0 && self.fields & field != 0)?;
        Fields(&body.0[start..]).u64()
    }

    pub fn time(&self, is_sample: bool, mut body: Fields) -> Option<Nanos> {
        match is_sample {
            true => self.head(&mut body)?.time,
            false => self.trailing(body, TIME, ID | STREAM_ID | CPU | IDENTIFIER).map(Nanos),
        }
    }

    fn counters(&self, body: &mut Fields) -> Option<Vec<(u64, u64)>> {
        let bytes = |parts: u64| u64::from((self.read_format & parts).count_ones()) * 8;
        let is_group = self.read_format & READ_GROUP != 0;
        let count =
            if is_group { body.u64().filter(|_| body.bytes(bytes(READ_TIMES)).is_some())? } else { 1 };
        let mut counters = Vec::new();
        for _ in 0..count {
            let value = body.u64()?;
            body.bytes(if is_group { 0 } else { bytes(READ_TIMES) })?;
            counters.extend(Fields(body.bytes(bytes(READ_ID))?).u64().map(|id| (id, value)));
            body.bytes(bytes(READ_LOST))?;
        }
        Some(counters)
    }

    pub fn sample<'a>(&self, mut body: Fields<'a>) -> Option<Sample<'a>> {
        const ABI_64: u64 = 2;
        let (mut sample, has) = (self.head(&mut body)?, |field: u64| self.fields & field != 0);
        if has(READ) {
            sample.counters = self.counters(&mut body)?;
        }
        if has(CALL_CHAIN) {
            sample.chain = body.chain()?;
        }
        if has(RAW) {
            body.u32().and_then(|size| body.bytes(size.into()))?;
        }
        if has(BRANCHES) {
            let (count, extra) =
                (body.u64()?, |part: u64| if self.branch_format & part != 0 { 8 } else { 0 });
            body.bytes(extra(BRANCH_INDEX))?;
            let branches = body.bytes(count.checked_mul(24)?)?;
            body.bytes(count * extra(BRANCH_COUNTERS))?;
            if self.branch_format & BRANCH_CALL_STACK != 0 {
                sample.branches = Fields(branches);
            }
        }
        if has(USER_REGISTERS)
            && let abi @ 1.. = body.u64()?
        {
            let registers = body.bytes(u64::from(self.register_mask.count_ones()) * 8)?;
            sample.registers = Fields(if abi == ABI_64 { registers } else { &[] });
        }
        if has(USER_STACK)
            && let reserved @ 1.. = body.u64()?
        {
            sample.stack = body.bytes(reserved)?.get(..usize::try_from(body.u64()?).ok()?)?;
        }
        Some(sample)
    }
}
