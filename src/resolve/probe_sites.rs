//! Where in a binary to put the probes that time a function.
//!
//! A return probe would rewrite the return address, which breaks exceptions, coroutines and our own
//! unwinding. So a call is seen to end at a `ret` or, after a tail call, back in its caller.

use std::collections::BTreeMap;
use std::ops::Range;

use super::disasm::{Arch, Flow, Instruction};
use super::elf::demangle::demangle;
use super::elf::{Binary, SymbolKind};
use super::symbolize::debug::{self, DebugFileFinder, DebugInfo};
use crate::model::{FileOffset, Probe, ProbePurpose};

/// Overloads and instances of a generic function are timed together, up to this many.
const MAX_COPIES: usize = 64;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// One overload, instance or clone of a function.
struct FunctionCopy {
    end: u64,
    /// The compiler split it off the function (`.part.`), which jumps to it.
    is_part: bool,
}

/// The copies of a function, by their start addresses.
type Copies = BTreeMap<u64, FunctionCopy>;

#[derive(Default)]
pub struct ProbePlan {
    pub probes: Vec<Probe>,
    /// A call may end in another function, so the places that it returns to need probes too.
    pub jumps_out: bool,
}

fn each_symbol(
    binary: &Binary,
    finder: &DebugFileFinder,
    mut visit: impl FnMut(&[u8], SymbolKind, Range<u64>),
) {
    binary.elf.each_symbol(&mut visit);
    if let Some(elf) = debug::separate_file(binary, finder) {
        elf.each_symbol(&mut visit);
    }
}

/// The last identifier of a name, such as `lookup` of `Index::lookup<u8>`. Mangling leaves it unchanged.
fn last_word(name: &str) -> &str {
    let mut depth = 0;
    let outside = name.char_indices().rev().find(|&(_, letter)| {
        depth += i32::from(">)}".contains(letter)) - i32::from("<({".contains(letter));
        depth == 0 && (letter.is_alphanumeric() || letter == '_')
    });
    let head = &name[..outside.map_or(0, |(at, letter)| at + letter.len_utf8())];
    head.rsplit(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap_or_default()
}

/// Disassembles a function, unless some of it is not instructions. A probe in data would change that data.
pub(super) fn decode(binary: &Binary, range: Range<u64>) -> Option<Vec<Instruction>> {
    let length = Some(range.end.checked_sub(range.start)?).filter(|&length| length <= MAX_FUNCTION_BYTES)?;
    let instructions = Arch::NATIVE.disassemble(range.start, &binary.elf.code(range.start, length)?);
    (!instructions.is_empty() && instructions.iter().all(|it| it.text != "(bad)")).then_some(instructions)
}

pub(super) fn is_return(instruction: &str) -> bool {
    instruction.split(' ').any(|word| word.starts_with("ret"))
}

impl ProbePlan {
    fn add(&mut self, binary: &Binary, range: Range<u64>, is_part: bool) -> Option<()> {
        let instructions = decode(binary, range.clone())?;
        let mut is_jumped_to = is_part;
        for Instruction { address, text, flow } in instructions {
            match flow {
                Flow::Branch(to) | Flow::Jump(Some(to)) => {
                    is_jumped_to |= to == range.start;
                    self.jumps_out |= !range.contains(&to);
                }
                Flow::Jump(None) if is_return(&text) => {
                    self.probes.push(Probe {
                        offset: binary.elf.offset_of(address)?,
                        purpose: ProbePurpose::Return,
                    });
                }
                Flow::Jump(None) => self.jumps_out |= text.contains("jmp") || text.starts_with("br"),
                Flow::Next | Flow::Call => {}
            }
        }
        self.probes.push(Probe {
            offset: binary.elf.offset_of(range.start)?,
            purpose: ProbePurpose::Entry { is_jumped_to },
        });
        Some(())
    }
}

/// Finds the copies of the function called `wanted`, or says why it cannot be timed.
fn copies(binary: &Binary, finder: &DebugFileFinder, wanted: &str) -> Result<Copies, String> {
    let word = last_word(wanted).as_bytes();
    let mut names = BTreeMap::<String, Copies>::new();
    let mut is_ifunc = false;
    each_symbol(binary, finder, |raw, kind, range| {
        if kind == SymbolKind::Variable
            || word.is_empty()
            || !raw.windows(word.len()).any(|part| part == word)
        {
            return;
        }
        let raw = String::from_utf8_lossy(raw);
        let name = demangle(&raw);
        let plain = name.replace(['<', '>'], "");
        let fits =
            name == wanted || raw == wanted || plain == wanted || plain.ends_with(&format!("::{wanted}"));
        is_ifunc |= fits && kind == SymbolKind::Ifunc;
        // A cold part is jumped to with its function's frame on the stack.
        if fits && kind == SymbolKind::Function && !raw.contains(".cold") {
            names
                .entry(name)
                .or_default()
                .insert(range.start, FunctionCopy { end: range.end, is_part: raw.contains(".part.") });
        }
    });
    match names.remove(wanted) {
        _ if is_ifunc => {
            Err("it only picks a version for this CPU; time the one that the flame shows".into())
        }
        Some(exact) => Ok(exact),
        None if names.len() > 1 => {
            let some: Vec<_> = names.into_keys().take(4).collect();
            Err(format!("several functions end in that name; give one, such as {}", some.join(" or ")))
        }
        None => Ok(names.into_values().next().unwrap_or_default()),
    }
}

/// Plans the probes that time `wanted`. There are none if `binary`, whose file is called `module`, lacks it.
pub fn function(
    binary: &Binary,
    module: &str,
    finder: &DebugFileFinder,
    wanted: &str,
) -> Result<ProbePlan, String> {
    let unnamed = wanted
        .strip_prefix(&format!("[{module}+0x"))
        .and_then(|rest| u64::from_str_radix(rest.strip_suffix(']')?, 16).ok());
    let copies = match unnamed {
        // For a function without a name, only the unwind table says that calls enter it at its start.
        Some(start) if binary.is_entry(start) => {
            Copies::from([(start, FunctionCopy { end: start, is_part: false })])
        }
        Some(_) => Copies::new(),
        None => copies(binary, finder, wanted)?,
    };
    let is_go = |start: &u64| binary.go().is_some_and(|go| go.function(*start).is_some());
    if copies.keys().any(is_go) || binary.go().is_some() && copies.is_empty() && wanted.contains('.') {
        return Err("Go moves its stacks and changes threads within a call".into());
    }
    if copies.len() > MAX_COPIES {
        return Err(format!("it has {} copies, and at most {MAX_COPIES} are probed", copies.len()));
    }
    let mut plan = ProbePlan::default();
    for (start, FunctionCopy { end, is_part }) in copies {
        let end =
            if end > start { end } else { binary.function_range(start).map_or(start, |range| range.end) };
        plan.add(binary, start..end, is_part).ok_or("its instructions cannot be told from data")?;
    }
    Ok(plan)
}

pub fn was_inlined(binary: &Binary, finder: &DebugFileFinder, wanted: &str) -> bool {
    DebugInfo::load(binary, finder).has_inlined(last_word(wanted))
}

/// A probe for the byte at `offset`, if an instruction starts there that follows a call.
pub fn return_site(binary: &Binary, offset: FileOffset) -> Option<Probe> {
    let address = binary.elf.address_of_mapping(offset, 1)?;
    let instructions = decode(binary, binary.function_range(address).filter(|_| binary.go().is_none())?)?;
    let follows_call =
        instructions.windows(2).any(|pair| pair[0].flow == Flow::Call && pair[1].address == address);
    follows_call.then_some(Probe { offset, purpose: ProbePurpose::Returned })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_word_is_one_that_mangling_keeps() {
        let names =
            ["main", "Index::lookup<a::B>", "<a::T as Drop>::drop", "run::{{closure}}", "operator()", "<>"];
        assert_eq!(names.map(super::last_word), ["main", "lookup", "drop", "run", "operator", ""]);
    }
}
