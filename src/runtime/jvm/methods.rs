//! Reads the name, the source file and the line table of a Java method.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::authorship::Authorship;
use super::stream::Stream;
use super::vm_structs::VmStructs;
use crate::model::{Function, SourceLine, Text};
use crate::runtime::expiring::ExpiringCache;
use crate::runtime::map_entry::NamedCode;
use crate::runtime::memory::{Fields, MAX_NAME_BYTES, Memory, Remote, checked_name};

/// The bit among a method's flags that says that it has a line table.
const HAS_LINE_TABLE: u16 = 1;

/// How the names of classes and methods are stored.
#[derive(Clone, Copy)]
pub struct NameLayout {
    symbol_length: u64,
    symbol_body: u64,
    class_name: u64,
}

impl NameLayout {
    pub fn of(structs: &VmStructs) -> Option<Self> {
        Some(Self {
            symbol_length: structs.offset("Symbol::_length")?,
            symbol_body: structs.offset("Symbol::_body")?,
            class_name: structs.offset("Klass::_name")?,
        })
    }

    fn symbol(self, symbol: Remote) -> Option<String> {
        let length = u64::from(symbol.u16(self.symbol_length)?);
        if !(1..=MAX_NAME_BYTES).contains(&length) {
            return None;
        }
        checked_name(&symbol.inner(self.symbol_body).copy(length)?)
    }

    pub fn class(self, class: Remote) -> Option<String> {
        Some(class_name(&self.symbol(class.follow(self.class_name)?)?))
    }
}

/// Turns the JVM's own name for a class, such as `java/util/HashMap`, into the one that a program writes.
pub fn class_name(internal: &str) -> String {
    without_load_number(internal).replace('/', ".")
}

/// The class of a lambda or a method handle has a counter and an address in its name, which differ in each run.
fn without_load_number(class: &str) -> &str {
    if let Some(lambda) = class.find("$$Lambda") {
        return &class[..lambda + "$$Lambda".len()];
    }
    class.split("+0x").next().unwrap_or(class)
}

/// Where the index of the source file's name is.
#[derive(Clone, Copy)]
enum SourceFileIndex {
    InPool(u64),
    InClass(u64),
}

struct Layout {
    names: NameLayout,
    const_method: u64,
    /// These five are of a `ConstMethod`. Its bytecode follows it, and then its line table.
    pool: u64,
    size_in_words: u64,
    flags: u64,
    code_size: u64,
    name_index: u64,
    const_method_bytes: u64,
    /// These are of a `ConstantPool`. Its entries follow it.
    pool_class: u64,
    pool_length: u64,
    pool_bytes: u64,
    source_file_index: SourceFileIndex,
}

pub struct Method {
    /// This tells it from another method that has had its address.
    pub id: u64,
    function: Function,
    file: Option<Text>,
    /// The addresses of the bytecode.
    pub bytecode: Range<u64>,
    /// The index of each line's first bytecode, and the line, sorted.
    lines: Vec<(u32, u32)>,
}

impl Method {
    /// The method at the bytecode with this index.
    pub fn at(&self, index: u32) -> NamedCode {
        let line = self.lines[..self.lines.partition_point(|&(start, _)| start <= index)].last();
        let line = self.file.clone().zip(line).map(|(file, &(_, line))| SourceLine { file, line });
        (self.function.clone(), line)
    }
}

pub struct Methods {
    memory: Arc<dyn Memory>,
    layout: Layout,
    java_version: u32,
    pub authorship: Authorship,
    /// A method is checked by the address and the bytes of its `ConstMethod`.
    cache: ExpiringCache<u64, (u64, Vec<u8>), Arc<Method>>,
}

fn line_table(mut stream: Stream) -> Option<Vec<(u32, u32)>> {
    let mut lines = Vec::new();
    let mut index = 0_u32;
    let mut line = 0_u32;
    loop {
        let (index_step, line_step) = match stream.byte()? {
            0 => break,
            0xff => (stream.signed()?, stream.signed()?),
            both => (i32::from(both >> 3), i32::from(both & 7)),
        };
        index = index.checked_add_signed(index_step)?;
        line = line.checked_add_signed(line_step)?;
        lines.push((index, line));
    }
    lines.sort_unstable();
    Some(lines)
}

impl Methods {
    pub fn new(memory: Arc<dyn Memory>, structs: &VmStructs, java_version: u32) -> Option<Self> {
        let source_file_index = match structs.offset("ConstantPool::_source_file_name_index") {
            Some(offset) => SourceFileIndex::InPool(offset),
            None => SourceFileIndex::InClass(structs.offset("InstanceKlass::_source_file_name_index")?),
        };
        let layout = Layout {
            names: NameLayout::of(structs)?,
            const_method: structs.offset("Method::_constMethod")?,
            pool: structs.offset("ConstMethod::_constants")?,
            size_in_words: structs.offset("ConstMethod::_constMethod_size")?,
            flags: structs.offset("ConstMethod::_flags ConstMethod::_flags._flags")?,
            code_size: structs.offset("ConstMethod::_code_size")?,
            name_index: structs.offset("ConstMethod::_name_index")?,
            const_method_bytes: structs.size("ConstMethod")?,
            pool_class: structs.offset("ConstantPool::_pool_holder")?,
            pool_length: structs.offset("ConstantPool::_length")?,
            pool_bytes: structs.size("ConstantPool")?,
            source_file_index,
        };
        Some(Self {
            memory,
            layout,
            java_version,
            authorship: Authorship::default(),
            cache: ExpiringCache::default(),
        })
    }

    /// The method at `address`, if there is one.
    pub fn get(&mut self, address: u64) -> Option<Arc<Method>> {
        let Self { memory, layout, java_version, authorship, cache } = self;
        let read_header = || {
            let constant = memory.at(address).follow(layout.const_method)?;
            Some((constant.address, constant.copy(layout.const_method_bytes)?))
        };
        cache.get(address, read_header, |(constant, header)| {
            let pool = memory.at(header.pointer(layout.pool)?);
            let pool_length = pool.u32(layout.pool_length)?;
            let entry = |index: u16| {
                let entries = pool.inner(layout.pool_bytes);
                (1..pool_length)
                    .contains(&index.into())
                    .then(|| layout.names.symbol(entries.follow(u64::from(index) * 8)?))?
            };
            let class = pool.follow(layout.pool_class)?;
            let class_name = layout.names.class(class)?;
            let method_name = entry(header.u16(layout.name_index)?)?;
            let file_name = entry(match layout.source_file_index {
                SourceFileIndex::InPool(offset) => pool.u16(offset)?,
                SourceFileIndex::InClass(offset) => class.u16(offset)?,
            });
            let folder =
                class_name.rfind('.').map_or(String::new(), |dot| class_name[..=dot].replace('.', "/"));

            let start = constant.checked_add(layout.const_method_bytes)?;
            let bytecode = start..start.checked_add(header.u16(layout.code_size)?.into())?;
            let end = constant.checked_add(u64::from(header.u32(layout.size_in_words)?) * 8)?;
            let mut lines = Vec::new();
            if header.u16(layout.flags)? & HAS_LINE_TABLE != 0 {
                let tables = memory.at(bytecode.end).copy(end.checked_sub(bytecode.end)?)?;
                lines = line_table(Stream::new(&tables, *java_version))?;
            }
            Some(Arc::new(Method {
                id: FxBuildHasher.hash_one((&class_name, &method_name)),
                function: authorship.function(&class_name, &method_name),
                file: file_name.map(|name| format!("{folder}{name}").into()),
                bytecode,
                lines,
            }))
        })
    }

    pub fn expire(&mut self) {
        self.cache.expire();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_table_has_short_steps_in_one_byte_and_others_in_two_numbers() {
        let table = [0xff, 0, 80, 3 << 3 | 1, 0xff, 80, 3, 0];
        assert_eq!(line_table(Stream::new(&table, 17)), Some(vec![(0, 40), (3, 41), (43, 39)]));
        assert_eq!(line_table(Stream::new(&table[..7], 17)), None);
    }

    #[test]
    fn a_generated_class_has_the_same_name_in_each_run() {
        let names = ["Shop$$Lambda$14+0x0000000800c03000", "Shop$$Lambda$1/834600351", "Shop$$Lambda+0x7f10"];
        assert_eq!(names.map(without_load_number), ["Shop$$Lambda"; 3]);
        assert_eq!(
            without_load_number("java/lang/invoke/LambdaForm$MH+0x7f10"),
            "java/lang/invoke/LambdaForm$MH"
        );
    }
}
