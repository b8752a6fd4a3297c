//! The tables in which HotSpot describes its own structures to debuggers.

use rustc_hash::FxHashMap;

use crate::runtime::memory::{Fields, Memory, Remote};
use crate::runtime::{Image, Process};

const MAX_ENTRIES: u64 = 4096;
/// The tables are copied this many entries at a time.
const ENTRIES_PER_READ: u64 = 16;
/// No structure that is read has a field further in.
const MAX_OFFSET: u64 = 1 << 14;

/// An integer field, whose width differs between versions.
#[derive(Clone, Copy, Debug)]
pub struct Integer {
    offset: u64,
    width: Width,
}

#[derive(Clone, Copy, Debug)]
enum Width {
    Byte,
    UnsignedShort,
    Short,
    Int,
}

impl Integer {
    pub fn of(self, structure: &[u8]) -> Option<i64> {
        Some(match self.width {
            Width::Byte => structure.u8(self.offset)?.into(),
            Width::UnsignedShort => structure.u16(self.offset)?.into(),
            Width::Short => structure.u16(self.offset)?.cast_signed().into(),
            Width::Int => structure.i32(self.offset)?.into(),
        })
    }

    /// The address that lies this field's value beyond `base`.
    pub fn after(self, structure: &[u8], base: u64) -> Option<u64> {
        base.checked_add_signed(self.of(structure)?)
    }
}

struct Field {
    /// Where the name of the field's type is.
    type_name: u64,
    /// The field's offset, or its address if it is static.
    place: u64,
}

pub struct VmStructs {
    image: Image,
    /// The key reads `Method::_constMethod`.
    fields: FxHashMap<String, Field>,
    sizes: FxHashMap<String, u64>,
}

/// Copies the entries of the table `gHotSpotVM{kind}s`, whose last one begins with a null pointer.
fn entries(process: &Process, kind: &str) -> Option<Vec<Vec<u8>>> {
    let variable = |name: String| process.memory.at(process.image.variable(&name)?).pointer(0);
    let stride =
        variable(format!("gHotSpotVM{kind}EntryArrayStride")).filter(|stride| (16..=128).contains(stride))?;
    let table = process.memory.at(variable(format!("gHotSpotVM{kind}s"))?);
    let mut entries = Vec::new();
    for first in (0..MAX_ENTRIES).step_by(ENTRIES_PER_READ as usize) {
        for entry in table.inner(first * stride).copy(ENTRIES_PER_READ * stride)?.chunks(stride as usize) {
            if entry.pointer(0).is_none() {
                return Some(entries);
            }
            entries.push(entry.to_vec());
        }
    }
    None
}

impl VmStructs {
    /// Returns `None` until the library's constructors have filled the tables in.
    pub fn read(process: &Process) -> Option<Self> {
        let Process { memory, image, .. } = process;
        let column = |name: &str| memory.at(image.variable(&format!("gHotSpotVM{name}Offset"))?).u64(0);
        let mut names = FxHashMap::default();
        let mut name_at =
            |address: u64| names.entry(address).or_insert_with(|| image.c_string(address)).clone();

        let owner = column("StructEntryTypeName")?;
        let name = column("StructEntryFieldName")?;
        let type_name = column("StructEntryTypeString")?;
        let is_static = column("StructEntryIsStatic")?;
        let offset = column("StructEntryOffset")?;
        let address = column("StructEntryAddress")?;
        let mut fields = FxHashMap::default();
        for entry in entries(process, "Struct")? {
            let key = format!("{}::{}", name_at(entry.u64(owner)?)?, name_at(entry.u64(name)?)?);
            let place = entry.u64(if entry.i32(is_static)? != 0 { address } else { offset })?;
            fields.insert(key, Field { type_name: entry.u64(type_name)?, place });
        }

        let name = column("TypeEntryTypeName")?;
        let size = column("TypeEntrySize")?;
        let mut sizes = FxHashMap::default();
        for entry in entries(process, "Type")? {
            sizes.insert(name_at(entry.u64(name)?)?, entry.u64(size)?);
        }
        Some(Self { image: image.clone(), fields, sizes })
    }

    /// `names` has the names that a field has had in different versions, with spaces between them.
    fn field(&self, names: &str) -> Option<&Field> {
        names.split(' ').find_map(|name| self.fields.get(name))
    }

    pub fn offset(&self, names: &str) -> Option<u64> {
        Some(self.field(names)?.place).filter(|&offset| offset < MAX_OFFSET)
    }

    pub fn address(&self, names: &str) -> Option<u64> {
        Some(self.field(names)?.place)
    }

    pub fn variable<'a>(&self, memory: &'a dyn Memory, names: &str) -> Option<Remote<'a>> {
        Some(memory.at(self.address(names)?))
    }

    pub fn integer(&self, names: &str) -> Option<Integer> {
        let width = match self.image.c_string(self.field(names)?.type_name)?.as_str() {
            "CompLevel" | "u1" => Width::Byte,
            "u2" | "uint16_t" => Width::UnsignedShort,
            "int16_t" => Width::Short,
            "int" | "u4" => Width::Int,
            _ => return None,
        };
        Some(Integer { offset: self.offset(names)?, width })
    }

    pub fn size(&self, names: &str) -> Option<u64> {
        names
            .split(' ')
            .find_map(|name| self.sizes.get(name))
            .copied()
            .filter(|&size| (1..MAX_OFFSET).contains(&size))
    }

    /// The version of Java, as in 8 or 21. It is zero for a moment while the JVM starts.
    pub fn java_version(&self, memory: &dyn Memory) -> Option<u32> {
        let major = self.variable(memory, "Abstract_VM_Version::_vm_major_version")?.u32(0)?;
        // Up to Java 8, HotSpot had numbers of its own.
        Some(if self.field("CodeCache::_heap").is_some() && major == 25 { 8 } else { major })
    }

    /// The value of a boolean `-XX` option.
    pub fn option(&self, memory: &dyn Memory, wanted: &str) -> Option<bool> {
        let size = self.size("JVMFlag Flag")?;
        let count = self.variable(memory, "JVMFlag::numFlags Flag::numFlags")?.u64(0)?;
        let flags =
            self.variable(memory, "JVMFlag::flags Flag::flags")?.follow(0)?.copy(count.checked_mul(size)?)?;
        let name = self.offset("JVMFlag::_name Flag::_name")?;
        let is_wanted = |flag: &&[u8]| {
            flag.pointer(name).and_then(|name| self.image.c_string(name)).is_some_and(|name| name == wanted)
        };
        let flag = flags.chunks(size as usize).find(is_wanted)?;
        Some(memory.at(flag.pointer(self.offset("JVMFlag::_addr Flag::_addr")?)?).u8(0)? != 0)
    }
}
