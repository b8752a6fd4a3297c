//! Reads Ruby's instruction sequences: the bytecode of a method, a block or a file.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::layout::Layout;
use super::objects::{ISEQ, METHOD_ENTRY, is_internal};
use crate::model::{Function, Origin};
use crate::runtime::expiring::ExpiringCache;
use crate::runtime::interpreter::{Bytecode, FrameHome};
use crate::runtime::map_entry::base_name;
use crate::runtime::memory::{Fields, Memory, Remote};

/// The type of a method's instruction sequence, which is the first field of its body.
const METHOD_TYPE: u32 = 1;
/// An environment has its flags at its pointer, the next environment out before that, and its method before that.
const IS_LOCAL: u64 = 2;
const MAX_ENVIRONMENTS: usize = 32;
/// A method is named without its class once so many of its frames had returned before their class was read.
const MAX_CLASS_MISSES: u8 = 3;
/// Such a method gets its class from a later frame, until this many frames have been tried in all.
const MAX_CLASS_TRIES: u8 = 250;
/// Each of those tries looks this often at the place of the method's entry, within some microseconds.
const LOOKS_PER_TRY: usize = 64;
const MAX_WORDS: u32 = 1 << 20;
const MAX_COUNTED_METHODS: usize = 10_000;

/// The fields of a body that are read.
#[derive(Hash, PartialEq)]
struct Header {
    body: u64,
    code: u64,
    words: u32,
    label: u64,
}

impl Header {
    fn read(layout: &Layout, iseq: Remote) -> Option<Self> {
        let offsets = &layout.offsets;
        let object = iseq.copy(offsets.iseq_body + 8)?;
        let body = object
            .pointer(offsets.iseq_body)
            .filter(|_| object.u64(0).is_some_and(|flags| is_internal(flags, ISEQ)))?;
        let fields = iseq.elsewhere(body).copy(offsets.body_label + 8)?;
        let words = fields.u32(offsets.body_length).filter(|words| (1..MAX_WORDS).contains(words))?;
        Some(Self {
            body,
            code: fields.pointer(offsets.body_code)?,
            words,
            label: fields.pointer(offsets.body_label)?,
        })
    }

    /// The id of the bytecode of the instruction sequence at `address`.
    fn id(&self, address: u64) -> u64 {
        FxBuildHasher.hash_one((address, self))
    }
}

#[derive(Default)]
pub struct Iseqs {
    cache: ExpiringCache<u64, Header, Arc<Bytecode>>,
    /// How many frames of each bytecode have been tried for its class, by its id.
    class_tries: FxHashMap<u64, u8>,
}

fn function(name: String, file: &str) -> Function {
    let (origin, module) = match file.rsplit_once("/gems/") {
        Some((_, path)) => {
            let folder = path.split('/').next().unwrap_or(path);
            let version = folder
                .match_indices('-')
                .find(|(at, _)| folder[at + 1..].starts_with(|c: char| c.is_ascii_digit()));
            (Origin::ManagedPackage, version.map_or(folder, |(at, _)| &folder[..at]))
        }
        None if file.starts_with("<internal:") || file.contains("/lib/ruby/") => {
            (Origin::ManagedRuntime, "Ruby's library")
        }
        None => (Origin::ManagedProgram, "Ruby"),
    };
    Function { name: name.into(), module: module.into(), origin, unnamed: None }
}

/// The indexes of the words at which the entries of a line table begin, from Ruby's succinct bit vector.
///
/// Its first 54 positions have their ranks, nine of seven bits to a word. Each further 512 have two words of ranks,
/// and then a bit each.
fn line_starts(vector: Remote, words: u32) -> Option<Vec<u32>> {
    const RANKED: u32 = 54;
    const RANK_WORDS: u32 = RANKED / 9;
    let blocks = words.saturating_sub(RANKED).div_ceil(512);
    let vector = vector.copy_words((words.min(RANKED).div_ceil(9) + blocks * 10).into())?;
    let rank = |position: u32| vector[position as usize / 9] >> (position % 9 * 7) & 0x7f;
    let is_start = |&position: &u32| match position.checked_sub(RANKED) {
        None => rank(position) > position.checked_sub(1).map_or(0, rank),
        Some(bit) => {
            vector[(RANK_WORDS + bit / 512 * 10 + 2 + bit % 512 / 64) as usize] >> (bit % 64) & 1 == 1
        }
    };
    Some((0..words).filter(is_start).collect())
}

fn lines(layout: &Layout, body: Remote, words: u32) -> Option<Vec<(u32, u32)>> {
    let offsets = &layout.offsets;
    let count = u64::from(body.u32(offsets.body_line_count)?);
    let entries = body.follow(offsets.body_lines)?.copy(count * offsets.line_bytes)?;
    let starts =
        if count == 1 { vec![0] } else { line_starts(body.follow(offsets.body_line_starts)?, words)? };
    let lines = entries
        .chunks(offsets.line_bytes as usize)
        .map(|entry| entry.i32(0).unwrap_or(0).max(0).cast_unsigned());
    (starts.len() as u64 == count).then(|| starts.into_iter().map(|word| word * 8).zip(lines).collect())
}

/// Where the method's entry is, by the environment of a frame of that method or of a block in it.
fn entry_slot(mut environment: Remote) -> Option<Remote> {
    for _ in 0..MAX_ENVIRONMENTS {
        let slot = environment.inner(16_u64.wrapping_neg());
        let [_, outer, flags] = slot.copy_words(3)?.try_into().ok()?;
        if flags & IS_LOCAL != 0 {
            return Some(slot);
        }
        environment = environment.elsewhere(outer & !3);
    }
    None
}

/// The class or module that defines `method`, if `entry` is that method's. Another frame may have taken its slot.
fn owner<'a>(layout: &Layout, method: u64, mut entry: Remote<'a>) -> Option<Remote<'a>> {
    let offsets = &layout.offsets;
    // A method that has matched a pattern has an object for `$~` in the slot, which points to its entry.
    if !is_internal(entry.u64(0)?, METHOD_ENTRY) {
        entry = entry.follow(8)?;
    }
    let is_its_entry = is_internal(entry.u64(0)?, METHOD_ENTRY)
        && entry.follow(offsets.method_definition)?.u64(offsets.definition_iseq)? == method;
    entry.follow(offsets.method_owner).filter(|_| is_its_entry)
}

/// The different words that `slot` holds during one system call.
fn watch(memory: &dyn Memory, slot: u64) -> Option<BTreeSet<u64>> {
    let mut words = [[0; 8]; LOOKS_PER_TRY];
    memory.read_parts(&mut words.each_mut().map(|word| (slot, &mut word[..])))?;
    Some(words.into_iter().map(u64::from_le_bytes).collect())
}

/// The name of the method or block that has this `body` and `label`, with the class of `owner` if there is one.
fn method_name(layout: &Layout, body: Remote, label: &str, owner: Option<Remote>) -> Option<String> {
    let base = layout.string(body.follow(layout.offsets.body_base_label)?)?;
    let prefix = owner.and_then(|owner| layout.method_prefix(owner)).unwrap_or_default();
    Some(format!("{}{prefix}{base}", label.strip_suffix(&base)?))
}

impl Iseqs {
    /// An instruction sequence does not know its class, so one that is new needs the `environment` of a frame.
    pub fn get(
        &mut self,
        memory: &dyn Memory,
        layout: &Layout,
        address: u64,
        environment: Option<u64>,
    ) -> Option<Arc<Bytecode>> {
        let offsets = &layout.offsets;
        let read_bytecode = |header: &Header| {
            let id = header.id(address);
            let body = memory.at(header.body);
            let label = layout.string(memory.at(header.label))?;
            let file = layout.path(body.follow(offsets.body_path)?)?;
            let method = body.follow(offsets.body_method)?;
            let mut with_class = None;
            let name = if method.follow(offsets.iseq_body)?.u32(0)? == METHOD_TYPE {
                let entry = entry_slot(memory.at(environment?)).and_then(|slot| slot.follow(0));
                let owner = entry.and_then(|entry| owner(layout, method.address, entry));
                if owner.is_none() {
                    let tries = self.class_tries.entry(id).or_default();
                    *tries = tries.saturating_add(1);
                    (*tries >= MAX_CLASS_MISSES).then_some(())?;
                    with_class = Some(OnceLock::new());
                }
                method_name(layout, body, &label, owner)?
            } else {
                format!("{label} ({})", base_name(&file))
            };
            Some(Arc::new(Bytecode {
                id,
                object: address,
                range: header.code..header.code.checked_add(u64::from(header.words) * 8)?,
                is_shared: false,
                function: function(name, &file),
                with_class,
                file: file.into(),
                lines: lines(layout, body, header.words).unwrap_or_default(),
                frames: FrameHome::Stack,
                frame_bytes: offsets.frame_bytes,
            }))
        };
        self.cache.get(address, || Header::read(layout, memory.at(address)), read_bytecode)
    }

    /// Searches for the class of `code`, if it has been named without one. `memory` must be the running process's.
    ///
    /// The method is too brief for a snapshot to have both its frame and its `environment`. But it has been seen, so it
    /// is probably called often, and its entry keeps returning to the same place.
    pub fn add_class(
        &mut self,
        memory: &dyn Memory,
        layout: &Layout,
        code: &Bytecode,
        environment: u64,
    ) -> Option<()> {
        let with_class = code.with_class.as_ref().filter(|_| code.lacks_class())?;
        let tries = self.class_tries.entry(code.id).or_default();
        (*tries < MAX_CLASS_TRIES).then(|| *tries += 1)?;
        let entries = watch(memory, entry_slot(memory.at(environment))?.address)?;
        // Another instruction sequence may have taken the address since it was cached.
        let header = Header::read(layout, memory.at(code.object))
            .filter(|header| header.id(code.object) == code.id)?;
        let body = memory.at(header.body);
        let method = body.pointer(layout.offsets.body_method)?;
        let owner = entries.into_iter().find_map(|entry| owner(layout, method, memory.at(entry)))?;
        let name = method_name(layout, body, &code.function.name, Some(owner))?;
        with_class.set(function(name, &code.file)).ok()
    }

    pub fn expire(&mut self) {
        self.cache.expire();
        if self.class_tries.len() > MAX_COUNTED_METHODS {
            self.class_tries.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::objects::{BODY, CLASS, STRING};
    use super::super::offsets::VERSIONS;
    use super::*;
    use crate::runtime::memory::TestMemory;

    const METHOD: u64 = 0x100;
    const ENVIRONMENT: u64 = 0x200;
    const ENTRY: u64 = 0x300;

    /// The memory of a Ruby 3.4 that has the method `Cart#total`, and an environment without the method's entry.
    fn heap() -> (TestMemory, Layout) {
        let (_, offsets) = *VERSIONS.iter().find(|(since, _)| *since == [3, 4, 0]).unwrap();
        let [body, definition, class, label, path, class_name] = [0x400, 0x600, 0x700, 0x800, 0x900, 0xa00];
        let mut memory = TestMemory(vec![0; 0x1000]);
        for (string, text) in [(label, "total"), (path, "cart.rb"), (class_name, "Cart")] {
            memory.write_word(string, STRING);
            memory.write_word(string + BODY, text.len() as u64);
            memory.write(string + BODY + 8, text.as_bytes());
        }
        let words = [
            (METHOD, ISEQ),
            (METHOD + offsets.iseq_body, body),
            (body, METHOD_TYPE.into()),
            (body + offsets.body_code, 0xb00),
            (body + offsets.body_path, path),
            (body + offsets.body_label, label),
            (body + offsets.body_base_label, label),
            (body + offsets.body_method, METHOD),
            (ENVIRONMENT, IS_LOCAL),
            (ENTRY, METHOD_ENTRY),
            (ENTRY + offsets.method_definition, definition),
            (ENTRY + offsets.method_owner, class),
            (definition + offsets.definition_iseq, METHOD),
            (class, CLASS),
            (class + offsets.class_path, class_name),
        ];
        for (address, word) in words {
            memory.write_word(address, word);
        }
        memory.write(body + offsets.body_length, &[4]);
        (memory, Layout { version: [3, 4], offsets })
    }

    #[test]
    fn a_method_that_was_named_without_its_class_gets_it_from_a_later_frame() {
        let (mut memory, layout) = heap();
        let mut iseqs = Iseqs::default();
        let mut name = |memory: &TestMemory| {
            let code = iseqs.get(memory, &layout, METHOD, Some(ENVIRONMENT))?;
            iseqs.add_class(memory, &layout, &code, ENVIRONMENT);
            Some(code.best_function().name.to_string())
        };
        let early = [(); 4].map(|()| name(&memory));
        assert_eq!(early, [None, None, Some("total".into()), Some("total".into())]);

        memory.write_word(ENVIRONMENT - 16, ENTRY);
        assert_eq!(name(&memory).unwrap(), "Cart#total");
        memory.write_word(ENVIRONMENT - 16, 0);
        assert_eq!(name(&memory).unwrap(), "Cart#total");
    }

    #[test]
    fn a_methods_path_tells_whose_it_is() {
        let files = [
            "/srv/app.rb",
            "/usr/lib/ruby/gems/3.3.0/gems/rack-test-2.1.0/lib/a.rb",
            "/usr/lib/ruby/3.1.0/set.rb",
            "<internal:kernel>",
        ];
        let modules = files.map(|file| function("run".into(), file).module.to_string());
        assert_eq!(modules, ["Ruby", "rack-test", "Ruby's library", "Ruby's library"]);
    }
}
