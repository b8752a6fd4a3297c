//! Reads Python's strings, and the attributes of its instances.

use super::layout::Layout;
use crate::runtime::memory::{Fields, MAX_NAME_BYTES, Remote, checked_wide_name};

/// Every object has its type here, and one of varying size has its length after that.
pub const TYPE: u64 = 8;
pub const LENGTH: u64 = 16;
/// The bits of a string's state.
const WIDTH_SHIFT: u8 = 2;
const COMPACT: u8 = 1 << 5;
const ASCII: u8 = 1 << 6;
/// From 3.11 on, an instance has pointers to its dictionary and to its values this far before it.
const MANAGED_DICT: u64 = 24;
const MANAGED_VALUES: u64 = 32;
/// From 3.13 on, the values follow the instance's header instead.
const INLINE_VALUES: u64 = 16;
const MAX_ATTRIBUTES: u64 = 100;

/// From 3.14 on, a frame's references have flags in their low bits.
pub fn untagged(reference: u64) -> u64 {
    reference & !3
}

/// An attribute's name, and its value unless that is kept apart.
struct Entry {
    key: u64,
    value: u64,
}

impl Layout {
    pub fn string(&self, string: Remote) -> Option<String> {
        let header = string.copy(self.offsets.ascii_data)?;
        let state = header.u8(self.offsets.string_state)?;
        let width = u64::from(state >> WIDTH_SHIFT & 7);
        let length = header.u64(LENGTH).filter(|&length| length <= MAX_NAME_BYTES)?;
        if header.u64(TYPE)? != self.string_type || state & COMPACT == 0 {
            return None;
        }
        let data = if state & ASCII != 0 { self.offsets.ascii_data } else { self.offsets.wide_data };
        checked_wide_name(&string.inner(data).copy(length * width)?, width as usize)
    }

    /// The contents of a `bytes`.
    pub fn bytes<'a>(&self, bytes: Remote<'a>) -> Option<(Remote<'a>, u64)> {
        let header = bytes.copy(LENGTH + 8)?;
        (header.u64(TYPE)? == self.bytes_type)
            .then_some((bytes.inner(self.offsets.bytes_data), header.u64(LENGTH)?))
    }

    /// The entries of a `PyDictKeysObject` that has few.
    fn entries(&self, keys: Remote) -> Option<Vec<Entry>> {
        // A table of up to 128 slots has a byte for each before its entries. An entry of any key begins with its hash.
        let (header_bytes, slots, has_hashes) = match self.minor {
            ..=10 => (40, keys.u64(8)?, true),
            _ => (32, 1_u64.checked_shl(keys.u8(9)?.into())?, keys.u8(10)? == 0),
        };
        let count = keys.u64(header_bytes - 8).filter(|&count| count <= MAX_ATTRIBUTES && slots <= 128)?;
        let stride = if has_hashes { 3 } else { 2 };
        let words = keys.inner(header_bytes + slots).copy_words(count * stride)?;
        let entries = words.chunks(stride as usize).filter_map(|entry| entry.last_chunk());
        Some(entries.map(|&[key, value]| Entry { key, value }).collect())
    }

    /// The attribute `name` of an instance of a class that is written in Python.
    pub fn attribute<'a>(&self, instance: Remote<'a>, name: &str) -> Option<Remote<'a>> {
        let offsets = &self.offsets;
        let class = instance.follow(TYPE)?;
        let before = |bytes: u64| instance.inner(bytes.wrapping_neg()).follow(0);
        let dictionary = match self.minor {
            ..=10 => instance.follow(class.u64(offsets.type_dict_offset)?),
            _ => before(MANAGED_DICT),
        };
        // In 3.12, that pointer is odd if it is one short of the values instead.
        let (keys, values) = match dictionary {
            Some(values) if values.address & 1 == 1 => {
                (class.follow(offsets.type_shared_keys)?, Some(values.inner(1)))
            }
            Some(dictionary) => {
                (dictionary.follow(offsets.dict_keys)?, dictionary.follow(offsets.dict_values))
            }
            None if self.minor == 11 => {
                (class.follow(offsets.type_shared_keys)?, Some(before(MANAGED_VALUES)?))
            }
            None => (class.follow(offsets.type_shared_keys)?, Some(instance.inner(INLINE_VALUES))),
        };
        let entries = self.entries(keys)?;
        let index = entries
            .iter()
            .position(|entry| self.string(instance.elsewhere(entry.key)).is_some_and(|key| key == name))?;
        match values {
            Some(values) => values.follow(offsets.values_data + index as u64 * 8),
            None => Some(instance.elsewhere(entries[index].value)),
        }
    }
}
