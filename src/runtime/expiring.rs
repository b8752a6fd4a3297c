//! A cache of what has been read from objects that the runtime may free.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Everything is forgotten once there are more entries.
const MAX_ENTRIES: usize = 20_000;

struct Entry<Check, Value> {
    check: Check,
    value: Value,
    /// The epoch in which `check` was last seen in the object.
    seen: u32,
}

/// Each entry is kept with a few fields of its object, which are cheap to read, and differ in the next object at that
/// address.
pub struct ExpiringCache<Key, Check, Value> {
    entries: FxHashMap<Key, Entry<Check, Value>>,
    epoch: u32,
}

impl<Key, Check, Value> Default for ExpiringCache<Key, Check, Value> {
    fn default() -> Self {
        Self { entries: FxHashMap::default(), epoch: 0 }
    }
}

impl<Key: Eq + Hash, Check: PartialEq, Value: Clone> ExpiringCache<Key, Check, Value> {
    /// `read_check` is called once in each epoch, and `read_value` when its result has changed.
    pub fn get(
        &mut self,
        key: Key,
        read_check: impl FnOnce() -> Option<Check>,
        read_value: impl FnOnce(&Check) -> Option<Value>,
    ) -> Option<Value> {
        let known = self.entries.get_mut(&key);
        if let Some(entry) = known.as_deref().filter(|entry| entry.seen == self.epoch) {
            return Some(entry.value.clone());
        }
        let check = read_check()?;
        if let Some(entry) = known.filter(|entry| entry.check == check) {
            entry.seen = self.epoch;
            return Some(entry.value.clone());
        }
        let value = read_value(&check)?;
        self.entries.insert(key, Entry { check, value: value.clone(), seen: self.epoch });
        Some(value)
    }

    /// Begins a new epoch.
    pub fn expire(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        if self.entries.len() > MAX_ENTRIES {
            self.entries.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_read_again_once_another_has_its_address() {
        let mut cache = ExpiringCache::default();
        assert_eq!(cache.get(8, || Some(1), |_| Some("first")), Some("first"));
        assert_eq!(cache.get(8, || unreachable!(), |_| unreachable!()), Some("first"));
        cache.expire();
        assert_eq!(cache.get(8, || Some(1), |_| unreachable!()), Some("first"));
        cache.expire();
        assert_eq!(cache.get(8, || None, |_| unreachable!()), None);
        assert_eq!(cache.get(8, || Some(2), |_| Some("second")), Some("second"));
    }
}
