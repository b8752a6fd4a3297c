//! Estimates stalls from where samples land, and from the addresses that they accessed.
//!
//! Every instruction of a basic block runs equally often. So the samples that a slow instruction gets
//! beyond the block's ordinary instructions are stalls, and the kind of instruction gives their cause. A wait
//! for memory is a stall only if its address was found to be outside of the core's caches.

use rustc_hash::FxHashMap;

use super::Stalls;
use crate::model::{
    Branch, BranchTarget, Cause, Entry, Flags, Frame, FrameId, Location, Origin, Recording, Role, Site,
};
use crate::query::share;

/// A basic block with fewer samples has no baseline of its own.
const MIN_BLOCK_SAMPLES: u64 = 16;
/// A branch that always goes one way is not mispredicted, however slow the instruction there. So one target
/// counts for at most this many times what the branch's other targets get.
const MAX_IMBALANCE: f64 = 4.0;
/// Instructions retire unevenly, so a branch target must exceed this many times its block's baseline.
const TARGET_BASELINES: f64 = 2.0;
/// A block retires in one cycle if it has at most this many ordinary instructions and loads, and one address has this
/// share of its weight.
const MAX_SHORT_BLOCK: u16 = 4;
const MIN_PEAK_SHARE: f64 = 0.8;

/// Holds, for each address, the fraction of its samples that are stalls.
pub struct StallEstimator {
    /// The fractions of the addresses in blocks that have a baseline of their own.
    fractions: FxHashMap<FrameId, f64>,
    /// One fraction for all other addresses after a memory access. Judged alone, a single sample there would always
    /// exceed its block's baseline of zero.
    sparse: f64,
    /// The fraction of each address's samples that a misprediction caused, unless they waited for memory.
    mispredicted: FxHashMap<FrameId, f64>,
}

/// The samples at one address.
#[derive(Default)]
struct AddressSamples {
    samples: u64,
    weight: f64,
    /// The parts of the weight that have [`Flags::UNCACHED`] and [`Flags::CACHED`].
    uncached: f64,
    cached: f64,
}

impl AddressSamples {
    /// The weight that did not wait for memory.
    fn not_uncached(&self) -> f64 {
        self.weight - self.uncached
    }
}

/// The samples at one address whose instructions could be read.
struct SampledSite<'a> {
    frame: FrameId,
    site: Site,
    /// The start addresses of its routine and of its basic block.
    routine: Location,
    block: Location,
    samples_at: &'a AddressSamples,
}

#[derive(Default)]
struct Block {
    samples: u64,
    /// The baseline: the mean weight of the block's ordinary instructions.
    baseline: f64,
    loads: u16,
    /// The weight that waited for cached loads.
    cached: f64,
    is_short: bool,
    weight: f64,
    /// The largest weight of one address.
    peak: f64,
}

impl Block {
    fn retires_at_once(&self) -> bool {
        self.is_short && self.peak >= MIN_PEAK_SHARE * self.weight
    }
}

/// The block that ends with the branch which leads to `sampled`.
fn deciding_block(sampled: &SampledSite) -> Option<Location> {
    let branch = sampled.site.target?.branch?;
    Some(sampled.routine.at(sampled.site.routine.wrapping_add(branch.block.into())))
}

/// For each address after a branch's target, its weight beyond what the instructions around it get.
fn excess_at_targets(sites: &[SampledSite], blocks: &FxHashMap<Location, Block>) -> FxHashMap<FrameId, f64> {
    type BranchKey = (Location, Option<Branch>);
    let mut by_branch = FxHashMap::<BranchKey, f64>::default();
    let mut by_target = FxHashMap::<(BranchKey, u32), f64>::default();
    let targets = || sites.iter().filter_map(|sampled| Some((sampled, sampled.site.target?)));
    for (sampled, target) in targets() {
        let branch_key = (sampled.routine, target.branch);
        *by_branch.entry(branch_key).or_default() += sampled.samples_at.weight;
        *by_target.entry((branch_key, target.offset)).or_default() += sampled.samples_at.weight;
    }

    let mut excesses = FxHashMap::default();
    for (sampled, target) in targets() {
        let branch_key = (sampled.routine, target.branch);
        let own = by_target[&(branch_key, target.offset)];
        let most = MAX_IMBALANCE * (by_branch[&branch_key] - own) * sampled.samples_at.weight / own;
        let excess = (sampled.samples_at.not_uncached() - TARGET_BASELINES * blocks[&sampled.block].baseline)
            .min(most);
        if excess > 0.0 {
            excesses.insert(sampled.frame, excess);
        }
    }
    excesses
}

/// For each address, the fraction of its weight that mispredictions caused. Waits for uncached data are left out.
fn mispredictions(sites: &[SampledSite], blocks: &FxHashMap<Location, Block>) -> FxHashMap<FrameId, f64> {
    let excesses = excess_at_targets(sites, blocks);
    // For each block: the excess at the targets of its branch, and its own weight that has no other explanation.
    let mut after_block = FxHashMap::<Location, f64>::default();
    let mut in_block = FxHashMap::<Location, f64>::default();
    for sampled in sites {
        let excess = excesses.get(&sampled.frame).copied().unwrap_or(0.0);
        *in_block.entry(sampled.block).or_default() += sampled.samples_at.not_uncached() - excess;
        if let Some(block) = deciding_block(sampled) {
            *after_block.entry(block).or_default() += excess;
        }
    }

    // A wide core retires a short block at once, so that it has no baseline, and one address gets all of its samples.
    // A predicted branch's targets then get about as many as its own block, which runs as often as they do together.
    // They count from that many on, and in full from twice as many.
    let counted_share = |block: Location| match blocks.get(&block) {
        Some(sampled) if sampled.retires_at_once() => {
            (after_block[&block] / in_block[&block].max(f64::MIN_POSITIVE) - 1.0).clamp(0.0, 1.0)
        }
        _ => 1.0,
    };
    let mut fractions = FxHashMap::default();
    let mut by_block = FxHashMap::<Location, f64>::default();
    for sampled in sites {
        let Some(excess) = excesses.get(&sampled.frame) else { continue };
        let block = deciding_block(sampled);
        let cost = excess * block.map_or(1.0, counted_share);
        fractions.insert(sampled.frame, cost / sampled.samples_at.not_uncached());
        if let Some(block) = block {
            *by_block.entry(block).or_default() += cost;
        }
    }

    // The CPU cannot run ahead of a branch that it gets wrong, so the loads that decide the branch are waited
    // for in full. That holds only where the mispredictions are the larger part.
    for sampled in sites.iter().filter(|sampled| sampled.samples_at.cached > 0.0) {
        let block = &blocks[&sampled.block];
        if by_block.get(&sampled.block).is_some_and(|&cost| cost >= block.cached) {
            let excess = 1.0 - block.baseline / sampled.samples_at.weight;
            let fraction = fractions.entry(sampled.frame).or_default();
            *fraction = excess.max(*fraction);
        }
    }
    fractions
}

impl StallEstimator {
    /// `cpu_time` has the entries of CPU time, with their weights.
    pub fn of(recording: &Recording, cpu_time: impl Iterator<Item = (Entry, f64)>) -> Self {
        let mut by_address = FxHashMap::<FrameId, AddressSamples>::default();
        for (entry, weight) in cpu_time {
            let samples_at = by_address.entry(recording.stacks[entry.stack].frame).or_default();
            samples_at.samples += u64::from(entry.count);
            samples_at.weight += weight;
            if entry.flags.contains(Flags::UNCACHED) {
                samples_at.uncached += weight;
            } else if entry.flags.contains(Flags::CACHED) {
                samples_at.cached += weight;
            }
        }
        // An AMD core retires a branch's target before it takes an interrupt. Samples on the target itself are
        // then the time of the branch, however well that was predicted.
        let retires_target = recording.meta.machine.cpu.contains("AMD");
        let sampled = |(&frame, samples_at)| {
            let Frame { location, site, .. } = &recording.frames[frame];
            let mut site = (*site)?;
            let is_on_target = |target: &mut BranchTarget| {
                location.address() == Some(site.routine.wrapping_add(target.offset.into()))
            };
            site.target.take_if(|target| retires_target && is_on_target(target));
            let block = location.at(site.routine.wrapping_add(site.block.into()));
            Some(SampledSite { frame, site, routine: location.at(site.routine), block, samples_at })
        };
        let sites: Vec<SampledSite> = by_address.iter().filter_map(sampled).collect();
        let mut blocks = FxHashMap::<Location, Block>::default();
        for SampledSite { site, block, samples_at, .. } in &sites {
            let block = blocks.entry(*block).or_default();
            block.samples += samples_at.samples;
            block.weight += samples_at.weight;
            block.peak = block.peak.max(samples_at.weight);
            block.loads = site.loads;
            block.is_short = site.ordinary.saturating_add(site.loads) <= MAX_SHORT_BLOCK;
            block.cached += samples_at.cached;
            if site.role == Role::Ordinary {
                block.baseline += samples_at.weight / f64::from(site.ordinary.max(1));
            }
        }

        let mut fractions = FxHashMap::default();
        let mut after_loads = 0.0;
        for SampledSite { frame, site, block, samples_at, .. } in &sites {
            match (site.role, &blocks[block]) {
                (Role::After(_), block) if block.samples >= MIN_BLOCK_SAMPLES && samples_at.weight > 0.0 => {
                    fractions.insert(*frame, (1.0 - block.baseline / samples_at.weight).max(0.0));
                }
                (Role::After(Cause::Memory), _) => after_loads += samples_at.weight,
                _ => {}
            }
        }
        let sparse = blocks.values().filter(|block| block.samples < MIN_BLOCK_SAMPLES);
        let ordinary: f64 = sparse.map(|block| block.baseline * f64::from(block.loads)).sum();
        let sparse = share(after_loads - ordinary, after_loads).max(0.0) / 100.0;
        Self { fractions, sparse, mispredicted: mispredictions(&sites, &blocks) }
    }

    /// Splits the `weight` of `entry`, which must be an entry of CPU time, into its stalls.
    pub fn weigh(&self, recording: &Recording, entry: Entry, weight: f64) -> Stalls {
        let id = recording.stacks[entry.stack].frame;
        let frame = &recording.frames[id];
        let Some(site) = frame.site else {
            let origin = recording.functions[frame.functions[0]].origin;
            let user = if matches!(origin, Origin::Kernel | Origin::Marker) { 0.0 } else { weight };
            return Stalls { user, ..Stalls::default() };
        };
        let mut stalls = Stalls {
            user: weight,
            examined: weight,
            samples: entry.count.into(),
            lacks_addresses: !recording.has_addresses(),
            ..Stalls::default()
        };
        let wait = match site.role {
            Role::Within(cause) => Some((cause, weight)),
            Role::After(cause) => {
                // The other causes take tens of cycles even at best, so the block's baseline is negligible beside
                // them.
                let otherwise = if cause == Cause::Memory { self.sparse } else { 1.0 };
                Some((cause, weight * self.fractions.get(&id).unwrap_or(&otherwise)))
            }
            Role::Ordinary | Role::Unclear => None,
        };
        match wait {
            Some((cause, time)) if cause != Cause::Memory || entry.flags.contains(Flags::UNCACHED) => {
                stalls.causes[cause as usize] = time;
            }
            _ => {
                let mispredicted = weight * self.mispredicted.get(&id).unwrap_or(&0.0);
                stalls.causes[Cause::Branch as usize] = mispredicted;
                let rest = wait.map_or(0.0, |(_, time)| (time - mispredicted).max(0.0));
                if entry.flags.contains(Flags::CACHED) {
                    stalls.cached = rest
                } else {
                    stalls.causes[Cause::Unknown as usize] = rest
                }
            }
        }
        stalls
    }
}
