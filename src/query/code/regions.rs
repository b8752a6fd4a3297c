//! The stretches of machine code, and the interpreted source lines, that have the most samples.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use crate::model::{FrameId, Function, Location, SourceLine};
use crate::query::attribution::author_in;
use crate::query::{Scope, Stalls, share};

/// Hot instructions that are at most this far apart belong to one region.
const GAP_BYTES: u64 = 48;
/// An instruction with less than this share of the total does not extend a region.
const WARM: f64 = 0.001;

#[derive(Clone, Debug)]
pub struct HotRegion {
    /// The region's hottest instruction, or its line.
    pub peak: Location,
    /// An interpreted line has no addresses.
    pub addresses: Option<RangeInclusive<u64>>,
    /// The innermost of the program's own functions at `peak`, or else the one that the rest were inlined into.
    pub function: Function,
    pub line: Option<SourceLine>,
    /// The region's time, in percent of the scope.
    pub share: f64,
    pub stalls: Stalls,
}

impl HotRegion {
    pub fn contains(&self, location: Location) -> bool {
        match (&self.addresses, location.address()) {
            (Some(addresses), Some(address)) => {
                addresses.contains(&address) && self.peak.at(address) == location
            }
            _ => self.peak == location,
        }
    }
}

/// The samples that are attributed to one instruction, or to one interpreted line.
struct InstructionTime {
    weight: f64,
    stalls: Stalls,
    frame: FrameId,
}

/// Up to `most` regions, hottest first.
pub fn regions(scope: &Scope, most: usize) -> Vec<HotRegion> {
    if !scope.recording.has_code() {
        return Vec::new();
    }
    let recording = scope.recording;
    let mut total = 0.0;
    let mut routines = FxHashMap::<Location, BTreeMap<u64, InstructionTime>>::default();
    let mut lines = FxHashMap::default();
    for (entry, weight, stalls) in scope.weighed() {
        total += weight;
        let tip = scope.visible_tip(entry.stack);
        let frame = recording.leaf(tip);
        let empty =
            InstructionTime { weight: 0.0, stalls: Stalls::default(), frame: recording.stacks[tip].frame };
        let time = match (frame.site, frame.location, frame.lines.last()) {
            (Some(site), ..) => {
                let routine = routines.entry(frame.location.at(site.routine)).or_default();
                routine.entry(site.culprit_address()).or_insert(empty)
            }
            (None, Location::Managed(_), Some(Some(line))) => {
                lines.entry((&frame.functions, line)).or_insert(empty)
            }
            _ => continue,
        };
        time.weight += weight;
        time.stalls += stalls;
    }

    let line_run = |time: InstructionTime| {
        let location = recording.frames[time.frame].location;
        (time, None, location)
    };
    let mut runs = Vec::from_iter(lines.into_values().map(line_run));
    for (start, instructions) in routines {
        let warm: Vec<_> = instructions.iter().filter(|(_, time)| time.weight >= total * WARM).collect();
        for run in warm.chunk_by(|(before, _), (after, _)| *after - *before <= GAP_BYTES) {
            let addresses = *run[0].0..=*run[run.len() - 1].0;
            let hottest = run.iter().max_by(|(_, a), (_, b)| a.weight.total_cmp(&b.weight));
            let &(&peak, at_peak) = hottest.unwrap_or(&run[0]);
            let mut sum = InstructionTime { weight: 0.0, stalls: Stalls::default(), frame: at_peak.frame };
            for (_, time) in instructions.range(addresses.clone()) {
                sum.weight += time.weight;
                sum.stalls += time.stalls;
            }
            runs.push((sum, Some(addresses), start.at(peak)));
        }
    }
    runs.sort_by(|(a, ..), (b, ..)| b.weight.total_cmp(&a.weight).then(a.frame.cmp(&b.frame)));
    let region = |(InstructionTime { weight, stalls, frame }, addresses, peak)| {
        let (function, line) = author_in(recording, &recording.frames[frame]);
        let function = recording.functions[function].clone();
        HotRegion { peak, addresses, function, line: line.cloned(), share: share(weight, total), stalls }
    };
    runs.into_iter().take(most).map(region).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn an_interpreted_line_is_one_region_in_all_its_tiers() {
        let recording = Fixture::interpreted();
        let describe = |region: HotRegion| {
            format!("{} {} {:.0}", region.function.name, region.line.unwrap(), region.share)
        };
        let found = Vec::from_iter(regions(&Scope::whole(&recording), 5).into_iter().map(describe));
        assert_eq!(found, ["score shop.rb:3 60", "score shop.rb:2 40"]);
    }
}
