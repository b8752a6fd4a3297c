//! Reads the little that is needed of Java objects: the name of a class, and that of a thread.

use super::methods::NameLayout;
use super::vm_structs::VmStructs;
use crate::runtime::memory::{Fields, MAX_NAME_BYTES, Memory, Remote, checked_wide_name};

/// With compact headers, the class is in the bits of the mark word from this one up.
const COMPACT_CLASS_SHIFT: u32 = 42;
/// A thread's name is among its fields up to this offset, and a string's characters likewise.
const THREAD_BYTES: u64 = 160;
const STRING_BYTES: u64 = 32;

/// How a 32-bit reference becomes an address.
#[derive(Clone, Copy)]
struct Compression {
    base: u64,
    shift: u32,
}

impl Compression {
    /// `names` are those that the variables have had, without their ends.
    fn read(memory: &dyn Memory, structs: &VmStructs, names: [&str; 3]) -> Option<Self> {
        let variable =
            |end: &str| structs.variable(memory, &names.map(|name| format!("{name}{end}")).join(" "));
        Some(Self {
            base: variable("_base")?.u64(0)?,
            shift: variable("_shift")?.u32(0).filter(|&shift| shift < 32)?,
        })
    }

    fn address(self, reference: u32) -> Option<u64> {
        (reference != 0).then(|| self.base.wrapping_add(u64::from(reference) << self.shift))
    }
}

#[derive(Clone, Copy)]
enum Header {
    Full,
    CompressedClass(Compression),
    Compact(Compression),
}

pub struct Heap {
    names: NameLayout,
    header: Header,
    references: Option<Compression>,
}

impl Heap {
    pub fn new(memory: &dyn Memory, structs: &VmStructs) -> Option<Self> {
        let is_on = |option| structs.option(memory, option) == Some(true);
        let classes = Compression::read(
            memory,
            structs,
            [
                "Universe::_narrow_klass.",
                "CompressedKlassPointers::_narrow_klass.",
                "CompressedKlassPointers::",
            ],
        );
        let references = Compression::read(
            memory,
            structs,
            ["Universe::_narrow_oop.", "CompressedOops::_narrow_oop.", "CompressedOops::"],
        );
        let header = if is_on("UseCompactObjectHeaders") {
            Header::Compact(classes?)
        } else if is_on("UseCompressedClassPointers") {
            Header::CompressedClass(classes?)
        } else {
            Header::Full
        };
        Some(Self {
            names: NameLayout::of(structs)?,
            header,
            references: references.filter(|_| is_on("UseCompressedOops")),
        })
    }

    fn header_bytes(&self) -> u64 {
        match self.header {
            Header::Compact(_) => 8,
            Header::CompressedClass(_) => 12,
            Header::Full => 16,
        }
    }

    pub fn class_name(&self, memory: &dyn Memory, object: u64) -> Option<String> {
        let object = memory.at(object);
        self.names.class(memory.at(match self.header {
            Header::Full => object.pointer(8)?,
            Header::CompressedClass(classes) => classes.address(object.u32(8)?)?,
            Header::Compact(classes) => classes.address((object.u64(0)? >> COMPACT_CLASS_SHIFT) as u32)?,
        }))
    }

    /// The first field of `object` that refers to an instance of one of `classes`, and the name of that class.
    fn field_of_class<'a>(
        &self,
        memory: &'a dyn Memory,
        object: u64,
        bytes: u64,
        classes: &[&str],
    ) -> Option<(Remote<'a>, String)> {
        let fields = memory.at(object).copy(bytes)?;
        let width = if self.references.is_some() { 4 } else { 8 };
        (self.header_bytes().next_multiple_of(width)..bytes).step_by(width as usize).find_map(|offset| {
            let address = match self.references {
                Some(references) => references.address(fields.u32(offset)?)?,
                None => fields.pointer(offset)?,
            };
            let class = self.class_name(memory, address).filter(|class| classes.contains(&class.as_str()))?;
            Some((memory.at(address), class))
        })
    }

    /// The name of a `java.lang.Thread`. The JVM does not publish where that field is, but it is the first string.
    pub fn thread_name(&self, memory: &dyn Memory, thread: u64) -> Option<String> {
        let (string, _) = self.field_of_class(memory, thread, THREAD_BYTES, &["java.lang.String"])?;
        let (array, class) = self.field_of_class(memory, string.address, STRING_BYTES, &["[B", "[C"])?;
        let length = u64::from(array.u32(self.header_bytes())?);
        // From Java 9 on, a string of bytes may be UTF-16. Its zero bytes then fail the check, and so it is left alone.
        let width = if class == "[C" { 2 } else { 1 };
        if length * width > MAX_NAME_BYTES {
            return None;
        }
        let after_length = self.header_bytes() + 4;
        let padded = after_length.next_multiple_of(8);
        // Up to Java 22, the elements of an array begin at a multiple of 8.
        [after_length, padded]
            .into_iter()
            .find_map(|start| checked_wide_name(&array.inner(start).copy(length * width)?, width as usize))
    }
}
