//! Decodes the code around each address at which a thread is found.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::instructions::{Arch, Routine};
use crate::code::{Backing, Region};
use crate::model::{Location, Pid, Site};
use crate::sys::ptrace::read_memory;

/// A longer function is decoded a page at a time, as is code whose bounds are not known.
const MAX_FUNCTION_BYTES: u64 = 128 << 10;
const PAGE: u64 = 4096;
const LONGEST_INSTRUCTION: u64 = 15;
/// About 4 MB. Routines are dropped then, and decoded again if they are needed.
const MAX_INSTRUCTIONS: usize = 150_000;

struct Decoded {
    routine: Routine,
    code: Arc<[u8]>,
    /// It is generated code from an earlier interval, which may have been added to.
    is_stale: bool,
}

#[derive(Default)]
pub struct Sites {
    /// By where each starts.
    decoded: FxHashMap<Location, Decoded>,
}

/// Where code is, and how to read it.
pub struct Place<'a> {
    pub pid: Pid,
    pub region: &'a Region,
    pub location: Location,
    /// Of generated code, if its runtime has named it.
    pub bounds: Option<Range<u64>>,
}

impl Place<'_> {
    fn extent(&self, address: u64) -> Range<u64> {
        let known = self.region.binary().map_or(self.bounds.clone(), |binary| binary.function_range(address));
        let page = address & !(PAGE - 1);
        let usable =
            known.filter(|range| range.contains(&address) && range.end - range.start <= MAX_FUNCTION_BYTES);
        usable.unwrap_or(page..page.saturating_add(PAGE + LONGEST_INSTRUCTION))
    }

    /// As much of it as exists.
    fn read(&self, extent: Range<u64>) -> Option<Vec<u8>> {
        if let Backing::File { .. } = self.region.backing {
            return self.region.binary()?.code(extent);
        }
        let mut code = vec![0; (extent.end - extent.start) as usize];
        let length = read_memory(self.pid.0, extent.start, &mut code).ok()?;
        code.truncate(length);
        Some(code)
    }
}

impl Sites {
    /// The site, and the length of the instruction there.
    pub fn find(&mut self, place: &Place) -> Option<(Site, u64)> {
        let address = place.location.address()?;
        let mut extent = place.extent(address);
        extent.start =
            extent.start.max(place.region.binary().map_or(Some(0), |binary| binary.segment_start(address))?);
        let key = place.location.at(extent.start);
        if self.decoded.get(&key).is_none_or(|decoded| decoded.is_stale) {
            let code = place.read(extent.clone())?;
            let routine = Routine::decode(Arch::NATIVE, extent.start, &code);
            self.decoded.insert(key, Decoded { routine, code: code.into(), is_stale: false });
        }
        let routine = &self.decoded.get(&key)?.routine;
        Some((routine.site(address)?, routine.length_at(address)))
    }

    pub fn code(&self, start: Location) -> Option<&Arc<[u8]>> {
        self.decoded.get(&start).map(|decoded| &decoded.code)
    }

    pub fn tick(&mut self) {
        if self.decoded.values().map(|decoded| decoded.routine.instructions()).sum::<usize>()
            > MAX_INSTRUCTIONS
        {
            self.decoded.clear();
        }
        for (start, decoded) in &mut self.decoded {
            decoded.is_stale = matches!(start, Location::Jit { .. });
        }
    }
}
