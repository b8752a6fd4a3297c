//! Gives each key one row of a table that has a limited size, and reuses the rows that are no longer needed.

use std::hash::Hash;

use rustc_hash::FxHashMap;

pub struct Slots<Key, RowId, const MAX: usize> {
    taken: FxHashMap<Key, RowId>,
    free: Vec<RowId>,
}

impl<Key, RowId, const MAX: usize> Default for Slots<Key, RowId, MAX> {
    fn default() -> Self {
        Self { taken: FxHashMap::default(), free: Vec::new() }
    }
}

impl<Key: Hash + Eq, RowId: Copy, const MAX: usize> Slots<Key, RowId, MAX> {
    pub fn get(&self, key: &Key) -> Option<RowId> {
        self.taken.get(key).copied()
    }

    /// Gives a row to a new `key`, unless all are taken. `store` fills the free row that it is given, or else adds one.
    pub fn add(&mut self, key: Key, store: impl FnOnce(Option<RowId>) -> RowId) -> Option<RowId> {
        if self.taken.len() >= MAX {
            return None;
        }
        let id = store(self.free.pop());
        self.taken.insert(key, id);
        Some(id)
    }

    pub fn is_half_full(&self) -> bool {
        self.taken.len() >= MAX / 2
    }

    pub fn release(&mut self, is_unused: impl Fn(RowId) -> bool) {
        self.free.extend(self.taken.extract_if(|_, id| is_unused(*id)).map(|(_, id)| id));
    }
}
