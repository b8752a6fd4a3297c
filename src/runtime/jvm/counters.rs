//! HotSpot's performance counters, which `jstat` also reads. They say what the JVM runs, and when it has paused.

use rustc_hash::FxHashMap;

use super::vm_structs::VmStructs;
use crate::model::Nanos;
use crate::runtime::memory::{Fields, Memory, checked_name};

/// The offsets in an entry are those of the `hsperfdata` format, version 2.
const ENTRY_LENGTH: u64 = 0;
const ENTRY_NAME: u64 = 4;
const ENTRY_DATA: u64 = 16;
const MAX_COLLECTORS: usize = 4;
/// No more pauses than this are made up from one difference of totals.
const MAX_PAUSES_AT_ONCE: u64 = 1000;

/// The address of each counter's value, by the counter's name.
pub struct Counters(FxHashMap<String, u64>);

impl Counters {
    /// Whether the JVM is still starting, and has yet to make some of them.
    pub fn are_pending(memory: &dyn Memory, structs: &VmStructs) -> bool {
        let is_accessible = || {
            structs
                .variable(memory, "PerfMemory::_start")?
                .follow(0)?
                .u8(structs.offset("PerfDataPrologue::accessible")?)
        };
        is_accessible() == Some(0)
    }

    /// There are none under `-XX:-UsePerfData`.
    pub fn read(memory: &dyn Memory, structs: &VmStructs) -> Self {
        let mut counters = FxHashMap::default();
        Self::read_into(&mut counters, memory, structs);
        Self(counters)
    }

    fn read_into(
        counters: &mut FxHashMap<String, u64>,
        memory: &dyn Memory,
        structs: &VmStructs,
    ) -> Option<()> {
        let start = structs.variable(memory, "PerfMemory::_start")?.follow(0)?;
        let bytes =
            start.copy(structs.variable(memory, "PerfMemory::_top")?.u64(0)?.checked_sub(start.address)?)?;
        let mut offset = u64::from(bytes.u32(structs.offset("PerfDataPrologue::entry_offset")?)?);
        loop {
            let entry = bytes.get(offset as usize..)?;
            let entry = entry.get(..entry.u32(ENTRY_LENGTH)? as usize)?;
            let name = entry.get(entry.u32(ENTRY_NAME)? as usize..)?;
            let value = start.inner(offset + u64::from(entry.u32(ENTRY_DATA)?)).address;
            counters.insert(checked_name(&name[..memchr::memchr(0, name)?])?, value);
            offset += entry.len() as u64;
        }
    }

    /// The main class or the jar file. Its arguments may follow.
    pub fn command(&self, memory: &dyn Memory) -> Option<String> {
        let text = memory.at(*self.0.get("sun.rt.javaCommand")?).copy(256)?;
        checked_name(text.split(|&byte| byte == 0 || byte == b' ').next()?)
    }
}

/// What the counters say of one collector's pauses, in nanoseconds.
#[derive(Clone, Copy, Default, PartialEq)]
struct Totals {
    count: u64,
    time: u64,
    last_start: u64,
    last_end: u64,
}

impl Totals {
    /// The pauses since `earlier`. Only the last one's length is kept, so any others get their mean.
    fn pauses_since(self, earlier: Self) -> Option<Vec<Nanos>> {
        let others = self
            .count
            .checked_sub(earlier.count)?
            .checked_sub(1)
            .filter(|&others| others < MAX_PAUSES_AT_ONCE)?;
        let time = self.time.checked_sub(earlier.time)?;
        let last = if others == 0 { time } else { self.last_end.checked_sub(self.last_start)?.min(time) };
        let mut pauses = vec![Nanos((time - last) / others.max(1)); others as usize];
        pauses.push(Nanos(last));
        Some(pauses)
    }
}

struct Collector {
    /// The addresses of the counters, in the order of the fields of [`Totals`].
    addresses: [u64; 4],
    totals: Option<Totals>,
}

#[derive(Default)]
pub struct Collectors(Vec<Collector>);

impl Collectors {
    pub fn of(memory: &dyn Memory, counters: &Counters) -> Self {
        let collector = |index: usize| {
            let address = |name: &str| counters.0.get(&format!("sun.gc.collector.{index}.{name}")).copied();
            let addresses = [
                address("invocations")?,
                address("time")?,
                address("lastEntryTime")?,
                address("lastExitTime")?,
            ];
            Some(Collector { addresses, totals: None })
        };
        // Java 8 counts in nanoseconds too, on Linux.
        let is_in_nanoseconds = counters
            .0
            .get("sun.os.hrt.frequency")
            .is_some_and(|&address| memory.at(address).u64(0) == Some(Nanos::SECOND.0));
        let mut collectors =
            Self((0..MAX_COLLECTORS).filter(|_| is_in_nanoseconds).filter_map(collector).collect());
        collectors.pauses(memory);
        collectors
    }

    /// The pauses that have ended since the last call.
    pub fn pauses(&mut self, memory: &dyn Memory) -> Vec<Nanos> {
        let mut pauses = Vec::new();
        for collector in &mut self.0 {
            let mut values = [[0; 8]; 4];
            let mut parts = Vec::from_iter(
                collector.addresses.into_iter().zip(values.iter_mut().map(|value| &mut value[..])),
            );
            if memory.read_parts(&mut parts).is_none() {
                continue;
            }
            let [count, time, last_start, last_end] = values.map(u64::from_le_bytes);
            let totals = Totals { count, time, last_start, last_end };
            // A pause is counted at its start, and its time at its end.
            let is_pausing =
                last_end < last_start || collector.totals.is_some_and(|earlier| earlier.time == time);
            if !is_pausing && let Some(earlier) = collector.totals.replace(totals) {
                pauses.extend(totals.pauses_since(earlier).unwrap_or_default());
            }
        }
        pauses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_pause_is_exact_and_the_others_add_up() {
        let earlier = Totals { count: 5, time: 100, ..Totals::default() };
        let pauses =
            |count, time| Totals { count, time, last_start: 1000, last_end: 1030 }.pauses_since(earlier);
        assert_eq!(pauses(6, 131), Some(vec![Nanos(31)]));
        assert_eq!(pauses(8, 150), Some(vec![Nanos(10), Nanos(10), Nanos(30)]));
        assert_eq!(pauses(5, 100), None);
    }
}
