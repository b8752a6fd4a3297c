//! The executable memory of one process between two execs.

use std::ops::Range;
use std::sync::Arc;

use super::Binary;
use crate::model::{Location, ModuleId};

#[derive(Clone)]
pub enum Backing {
    /// Subtracting `bias` from an address gives the one in the file. `binary` is absent when the
    /// file could not be read.
    File {
        bias: u64,
        binary: Option<Arc<Binary>>,
    },
    Generated {
        generation: u32,
    },
}

#[derive(Clone)]
pub struct Region {
    pub range: Range<u64>,
    pub module: ModuleId,
    pub backing: Backing,
}

impl Region {
    pub fn locate(&self, address: u64) -> Location {
        let module = self.module;
        match self.backing {
            Backing::File { bias, .. } => Location::Native { module, address: address.wrapping_sub(bias) },
            Backing::Generated { generation } => Location::Jit { module, address, generation },
        }
    }

    pub fn binary(&self) -> Option<&Arc<Binary>> {
        match &self.backing {
            Backing::File { binary, .. } => binary.as_ref(),
            Backing::Generated { .. } => None,
        }
    }
}

/// A fork shares its parent's regions until one of them maps something.
#[derive(Clone, Default)]
pub struct AddressSpace {
    /// Sorted and disjoint.
    regions: Arc<Vec<Region>>,
}

impl AddressSpace {
    /// Adds `new` over whatever was there. Unmapping is never reported, so this is how it shows.
    pub fn map(&mut self, new: Region) {
        let regions = Arc::make_mut(&mut self.regions);
        let first = regions.partition_point(|old| old.range.end <= new.range.start);
        let last = regions.partition_point(|old| old.range.start < new.range.end).max(first);
        let covered = &regions[first..last];
        let rest =
            |old: &Region, range: Range<u64>| (!range.is_empty()).then(|| Region { range, ..old.clone() });
        let before = covered.first().and_then(|old| rest(old, old.range.start..new.range.start));
        let after = covered.last().and_then(|old| rest(old, new.range.end..old.range.end));
        regions.splice(first..last, before.into_iter().chain([new]).chain(after));
    }

    pub fn find(&self, address: u64) -> Option<&Region> {
        let at = self.regions.partition_point(|region| region.range.end <= address);
        self.regions.get(at).filter(|region| region.range.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_splits_what_it_covers_and_leaves_a_fork_alone() {
        let region =
            |range, id| Region { range, module: ModuleId(id), backing: Backing::Generated { generation: 0 } };
        let mut space = AddressSpace::default();
        space.map(region(10..40, 1));
        let fork = space.clone();
        space.map(region(20..30, 2));
        let modules =
            |space: &AddressSpace| [9, 10, 20, 30, 40].map(|at| space.find(at).map(|found| found.module.0));
        assert_eq!(modules(&space), [None, Some(1), Some(2), Some(1), None]);
        assert_eq!(modules(&fork), [None, Some(1), Some(1), Some(1), None]);
    }
}
