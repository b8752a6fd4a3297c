//! Reads Ruby's strings, and the names of its classes.

use super::layout::Layout;
use crate::runtime::memory::{Fields, MAX_NAME_BYTES, Remote, checked_name};

/// An object's first word has its type in these bits.
const TYPE_MASK: u64 = 0x1f;
pub const CLASS: u64 = 2;
const MODULE: u64 = 3;
pub const STRING: u64 = 5;
const ARRAY: u64 = 7;
/// The virtual machine's own objects have this type, and their kind in four more bits.
const INTERNAL: u64 = 0x1a;
const INTERNAL_MASK: u64 = 0xf << 12 | TYPE_MASK;
pub const METHOD_ENTRY: u64 = 6 << 12 | INTERNAL;
pub const ISEQ: u64 = 7 << 12 | INTERNAL;
/// This flag says that a string has its contents elsewhere, and that an array has them in itself.
const STORAGE_FLAG: u64 = 1 << 13;
/// An object's own fields begin here.
pub const BODY: u64 = 16;

pub fn is_internal(flags: u64, kind: u64) -> bool {
    flags & INTERNAL_MASK == kind
}

fn type_of(object: Remote) -> Option<u64> {
    object.address.is_multiple_of(8).then(|| Some(object.u64(0)? & TYPE_MASK))?
}

fn is_constant_path(name: &str) -> bool {
    name.split("::").all(|part| {
        part.starts_with(char::is_uppercase) && part.chars().all(|c| c.is_alphanumeric() || c == '_')
    })
}

impl Layout {
    pub fn string(&self, string: Remote) -> Option<String> {
        let flags = string.u64(0).filter(|flags| flags & TYPE_MASK == STRING)?;
        let (length, data) = if flags & STORAGE_FLAG != 0 {
            (string.u64(BODY)?, string.follow(BODY + 8)?)
        } else if self.version == [3, 1] {
            (flags >> 14 & 0x1f, string.inner(BODY))
        } else {
            (string.u64(BODY)?, string.inner(BODY + 8))
        };
        checked_name(&data.copy(Some(length).filter(|&length| length <= MAX_NAME_BYTES)?)?)
    }

    /// The path of a file. It is a string, or a pair of the path as it was given and the real one.
    pub fn path(&self, path: Remote) -> Option<String> {
        if type_of(path)? != ARRAY {
            return self.string(path);
        }
        let pair = if path.u64(0)? & STORAGE_FLAG != 0 { path.inner(BODY) } else { path.follow(BODY + 16)? };
        [8, 0].into_iter().find_map(|offset| self.string(pair.follow(offset)?))
    }

    /// Up to 3.2, a class has its path, and a singleton class its object, as its first instance variable.
    fn first_variable<'a>(&self, class: Remote<'a>) -> Option<Remote<'a>> {
        if self.version == [3, 1] {
            // These lead through the class's extension and its hash table to the value of the first entry.
            class.follow(BODY + 8)?.follow(8)?.follow(48)?.follow(16)
        } else {
            class.follow(BODY + 16)?.follow(0)
        }
    }

    fn class_field<'a>(&self, class: Remote<'a>, offset: u64) -> Option<Remote<'a>> {
        matches!(type_of(class)?, CLASS | MODULE).then_some(())?;
        if self.version < [3, 3] { self.first_variable(class) } else { class.follow(offset) }
    }

    /// How the names of the methods of `owner` begin: `Cart#`, or `Cart.` for a singleton class.
    pub fn method_prefix(&self, owner: Remote) -> Option<String> {
        let singleton_flag = if self.version < [3, 4] { 1 << 12 } else { 1 << 13 };
        let is_singleton = type_of(owner)? == CLASS && owner.u64(0)? & singleton_flag != 0;
        let class = if is_singleton { self.class_field(owner, self.offsets.class_attached)? } else { owner };
        let path = self
            .string(self.class_field(class, self.offsets.class_path)?)
            .filter(|path| is_constant_path(path))?;
        Some(format!("{path}{}", if is_singleton { '.' } else { '#' }))
    }
}
