//! Gives each sampled access of one process its verdict: whether the cache had the data, and what that data is.

use rustc_hash::FxHashMap;

use super::concurrency::Concurrency;
use super::history::{AccessHistory, Locality, Touch};
use super::memory_map::{FoundObject, MemoryMap};
use super::working_set::WorkingSet;
use crate::model::{AccessVerdict, AccessedData, CACHE_LINE, DataObject, Flags, Nanos, SharedWord, Tid};
use crate::resolve::disasm::Address;
use crate::resolve::live::process_image::ProcessImage;

/// The ranges of a process's objects are all forgotten once there are more.
const MAX_WORKING_SETS: usize = 256;

/// A sample that waited for an access to memory.
pub struct SampledAccess {
    pub tid: Tid,
    pub time: Nanos,
    pub weight: Nanos,
    pub instruction: u64,
    pub stack_pointer: u64,
    pub address: Address,
    pub bytes: u8,
    pub is_write: bool,
    /// The access is atomic or in a spin loop, and so is a stall wherever its data is.
    pub always_stalls: bool,
}

fn cached() -> AccessVerdict {
    AccessVerdict { flags: Flags::CACHED, data: None, touched: None }
}

fn stalled(object: DataObject, word: Option<SharedWord>, touched: Option<u64>) -> AccessVerdict {
    AccessVerdict { flags: Flags::UNCACHED, data: Some(AccessedData { object, word }), touched }
}

#[derive(Default)]
pub struct AccessClassifier {
    pub memory_map: MemoryMap,
    history: AccessHistory,
    working_sets: FxHashMap<DataObject, WorkingSet>,
}

impl AccessClassifier {
    /// The address of an access, or the best that can stand in for it.
    fn address(&self, process: &ProcessImage, access: &SampledAccess, cache: u64) -> Option<u64> {
        let (next, base) = match access.address {
            Address::Exact(address) => return Some(address),
            Address::Lost { next, base, .. } => (next, base),
        };
        let is_mapped = |address: &u64| self.memory_map.may_hold(process, *address);
        // The index makes no difference in an array that fits in the cache.
        let is_small = |&base: &u64| {
            self.memory_map.find(process, base, access.stack_pointer).size.is_some_and(|size| size <= cache)
        };
        base.filter(is_mapped).filter(is_small).or_else(|| next.into_iter().flatten().find(is_mapped))
    }

    /// One verdict for each of `accesses`, which are in the order of time. `cache` is the core's own, in bytes.
    pub fn classify(
        &mut self,
        process: &ProcessImage,
        accesses: &[SampledAccess],
        cache: u64,
        concurrency: &Concurrency,
    ) -> Vec<AccessVerdict> {
        let mut indices = Vec::new();
        let mut touches = Vec::new();
        for (index, access) in accesses.iter().enumerate() {
            let Some(address) = self.address(process, access, cache) else { continue };
            let SampledAccess { instruction, tid, time, weight, is_write, .. } = *access;
            let is_exact = matches!(access.address, Address::Exact(_));
            indices.push(index);
            touches.push(Touch { address, instruction, tid, time, weight, is_write, is_exact });
        }
        let localities = self.history.classify(&touches, cache, concurrency);
        if self.working_sets.len() > MAX_WORKING_SETS {
            self.working_sets.clear();
        }

        let mut verdicts = Vec::from_iter(accesses.iter().map(|_| AccessVerdict::default()));
        let mut scattered = Vec::new();
        for ((index, touch), locality) in indices.into_iter().zip(touches).zip(localities) {
            let access = &accesses[index];
            let find = |address| self.memory_map.find(process, address, access.stack_pointer);
            verdicts[index] = match locality {
                Locality::Near if access.always_stalls && touch.is_exact => {
                    stalled(find(touch.address).object, None, Some(CACHE_LINE))
                }
                Locality::Near => match access.address {
                    // A large array may well hold the same few values everywhere.
                    Address::Lost { base: Some(base), is_chain: false, .. } if base != touch.address => {
                        AccessVerdict::default()
                    }
                    _ => cached(),
                },
                Locality::Shared => {
                    let FoundObject { object, start, is_variable, .. } = find(touch.address);
                    let Touch { address, is_write, .. } = touch;
                    let offset = is_variable.then(|| address - start);
                    let word =
                        SharedWord { pid: process.pid, address, bytes: access.bytes, is_write, offset };
                    stalled(object, Some(word), Some(CACHE_LINE))
                }
                // Nonsense is scattered too, and nothing tells it from an address here.
                Locality::Scattered if !touch.is_exact && !self.memory_map.is_known() => {
                    AccessVerdict::default()
                }
                Locality::Scattered => {
                    let found = find(touch.address);
                    match access.address {
                        // An array of pointers was read, and only where those lead is known.
                        Address::Lost { base: Some(base), .. }
                            if self.memory_map.may_hold(process, base)
                                && find(base).object != found.object =>
                        {
                            stalled(find(base).object, None, None)
                        }
                        _ => {
                            self.working_sets
                                .entry(found.object.clone())
                                .or_default()
                                .add(found.start, touch.address);
                            scattered.push((index, found.object));
                            continue;
                        }
                    }
                }
            };
        }

        // An address may also lack neighbours because it is seldom used, in an object that the cache holds.
        let mut ranges = FxHashMap::<DataObject, u64>::default();
        for (index, object) in scattered {
            let touched =
                *ranges.entry(object.clone()).or_insert_with_key(|object| self.working_sets[object].bytes());
            verdicts[index] = if touched > cache || accesses[index].always_stalls {
                stalled(object, None, Some(touched.max(CACHE_LINE)))
            } else {
                cached()
            };
        }
        verdicts
    }
}
