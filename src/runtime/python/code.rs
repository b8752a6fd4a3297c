//! Reads Python's code objects.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::layout::Layout;
use super::lines;
use super::objects::{LENGTH, TYPE};
use crate::model::{Function, Origin};
use crate::runtime::expiring::ExpiringCache;
use crate::runtime::interpreter::{Bytecode, FrameHome};
use crate::runtime::map_entry::base_name;
use crate::runtime::memory::{Fields, Memory};

/// The flags of a generator, a coroutine and an asynchronous generator.
const RESUMABLE: u32 = 0x20 | 0x80 | 0x200;
const MAX_BYTECODE_BYTES: u64 = 16 << 20;
/// The start of a code object is looked for up to this far before an instruction.
const SEARCHED_PAGES: u64 = 3;
const PAGE: u64 = 4096;
/// From 3.14 on, an object has flags above these bits of its first word.
const POINTER_BITS: u64 = (1 << 48) - 1;

/// The fields of a code object that are read. They never change, and another object would have others.
#[derive(Hash, PartialEq)]
struct Header {
    name: u64,
    file: u64,
    lines: u64,
    first_line: u32,
    flags: u32,
    /// The room that a frame needs for its variables and its operands.
    frame_words: u64,
    /// Up to 3.10 this is the address of a `bytes`. From then on it is the length of the bytecode that follows.
    bytecode: u64,
}

#[derive(Default)]
pub struct CodeObjects(ExpiringCache<u64, Header, Arc<Bytecode>>);

/// The function is named with its file, as CPython's own perf map is read.
fn function(name: &str, file: &str) -> Function {
    let package = ["/site-packages/", "/dist-packages/"]
        .into_iter()
        .find_map(|folder| Some(file.rsplit_once(folder)?.1));
    let (origin, module) = match package {
        Some(path) => (Origin::ManagedPackage, path.split(['/', '.']).next().unwrap_or(path)),
        None if file.starts_with("<frozen ")
            || file.contains("/lib/python3")
            || file.contains("/lib64/python3") =>
        {
            (Origin::ManagedRuntime, "Python's library")
        }
        None => (Origin::ManagedProgram, "Python"),
    };
    Function {
        name: format!("{name} ({})", base_name(file)).into(),
        module: module.into(),
        origin,
        unnamed: None,
    }
}

impl CodeObjects {
    pub fn get(&mut self, memory: &dyn Memory, layout: &Layout, address: u64) -> Option<Arc<Bytecode>> {
        let offsets = &layout.offsets;
        let is_inline = layout.minor >= 11;
        let read_header = || {
            let object = memory
                .at(address)
                .copy(offsets.code_lines.max(offsets.code_name).max(offsets.code_file) + 8)?;
            // A freed object has a pointer to the next free block where its count of references was.
            let references = object.u64(0)? & POINTER_BITS;
            let is_live =
                object.u64(TYPE)? == layout.code_type && (1..=u32::MAX.into()).contains(&references);
            is_live.then_some(Header {
                name: object.pointer(offsets.code_name)?,
                file: object.pointer(offsets.code_file)?,
                lines: object.pointer(offsets.code_lines)?,
                first_line: object.u32(offsets.code_first_line)?,
                flags: object.u32(offsets.code_flags)?,
                frame_words: u64::from(object.u32(offsets.code_local_words)?)
                    + u64::from(object.u32(offsets.code_stack_words)?),
                bytecode: object.u64(if is_inline { LENGTH } else { offsets.code_bytecode })?,
            })
        };
        self.0.get(address, read_header, |header| {
            let name = layout.string(memory.at(header.name))?;
            let file = layout.string(memory.at(header.file))?;
            let (start, length) = if is_inline {
                (memory.at(address).inner(offsets.code_bytecode), header.bytecode.checked_mul(2)?)
            } else {
                layout.bytes(memory.at(header.bytecode))?
            };
            let (table, table_length) = layout.bytes(memory.at(header.lines))?;
            let frames = match header.flags & RESUMABLE {
                _ if !is_inline => FrameHome::HeapWithOwnLoop,
                0 => FrameHome::Stack,
                _ => FrameHome::Heap,
            };
            (1..MAX_BYTECODE_BYTES).contains(&length).then_some(())?;
            Some(Arc::new(Bytecode {
                id: FxBuildHasher.hash_one((address, header)),
                object: address,
                range: start.address..start.address.checked_add(length)?,
                // The compiler gives equal `bytes` of one module the same object, which then has several references.
                is_shared: !is_inline && memory.at(header.bytecode).u64(0)? > 1,
                function: function(&name, &file),
                with_class: None,
                file: file.into(),
                lines: lines::decode(
                    layout.minor,
                    &table.copy(table_length).unwrap_or_default(),
                    header.first_line,
                ),
                frames,
                frame_bytes: offsets.frame_locals + header.frame_words * 8,
            }))
        })
    }

    /// The code object that has `instruction` in it. From 3.11 on, that is the nearest one before it.
    pub fn around(
        &mut self,
        memory: &dyn Memory,
        layout: &Layout,
        instruction: u64,
    ) -> Option<Arc<Bytecode>> {
        let mut end = instruction & !7;
        for _ in 0..SEARCHED_PAGES {
            let start = end.checked_sub(1)? / PAGE * PAGE;
            let words = memory.at(start).copy_words((end - start) / 8)?;
            if let Some(index) = words.iter().rposition(|&word| word == layout.code_type) {
                return self.get(memory, layout, (start + index as u64 * 8).checked_sub(TYPE)?);
            }
            end = start;
        }
        None
    }

    pub fn expire(&mut self) {
        self.0.expire();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_functions_path_tells_whose_it_is() {
        let files = [
            "/srv/app.py",
            "/venv/lib/python3.12/site-packages/flask/app.py",
            "/usr/lib/python3/dist-packages/six.py",
            "/usr/lib/python3.11/json/decoder.py",
            "<frozen os>",
        ];
        let modules = files.map(|file| function("run", file).module.to_string());
        assert_eq!(modules, ["Python", "flask", "six", "Python's library", "Python's library"]);
    }
}
