//! Finds a row of a [`Table`] by a key that is part of the row, and so is not stored twice.

use std::hash::{BuildHasher, Hash};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::{Id, Table};

pub trait Keyed: Clone {
    type Key: Hash + Eq;
    fn key(&self) -> &Self::Key;
}

/// Every row of its table has to be added through it.
pub struct Lookup<I>(HashTable<I>);

impl<I> Default for Lookup<I> {
    fn default() -> Self {
        Self(HashTable::new())
    }
}

impl<I: Id> Lookup<I> {
    pub fn find<T: Keyed>(&self, table: &Table<I, T>, key: &T::Key) -> Option<I> {
        self.0.find(FxBuildHasher.hash_one(key), |&id| table[id].key() == key).copied()
    }

    /// No row has its key yet.
    pub fn add<T: Keyed>(&mut self, table: &mut Table<I, T>, row: T) -> I {
        let id = table.push(row);
        let hash = |id: &I| FxBuildHasher.hash_one(table[*id].key());
        let mut first = id.index();
        // Growing by itself, it would hold both sizes at once and read the rows in no order.
        if self.0.len() == self.0.capacity() {
            (self.0, first) = (HashTable::new(), 0);
            self.0.reserve(table.len(), hash);
        }
        for id in (first..table.len()).map(I::from_index) {
            self.0.insert_unique(hash(&id), id, hash);
        }
        id
    }

    pub fn intern<T: Keyed>(&mut self, table: &mut Table<I, T>, row: T) -> I {
        self.find(table, row.key()).unwrap_or_else(|| self.add(table, row))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{FrameId, StackId, StackNode};

    #[test]
    fn a_row_keeps_its_id_as_the_table_grows() {
        let (mut lookup, mut table) = (Lookup::<StackId>::default(), Table::default());
        for row in (0..5000).chain(0..5000) {
            assert_eq!(
                lookup.intern(&mut table, StackNode { caller: None, frame: FrameId(row) }),
                StackId(row)
            );
        }
    }
}
