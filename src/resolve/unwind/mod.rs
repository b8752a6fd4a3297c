//! Walks a copied stack from the running code out to the thread's entry point.

mod arch;
mod blocked;
mod rules;
mod saved_registers;
pub(super) mod tableless;

use std::cell::Cell;
use std::path::PathBuf;

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder as _};

use self::rules::RuleCache;
use super::{AddressSpace, Backing, Region};
use crate::model::{Location, ModuleId, Registers, Unnamed};
use crate::resolve::elf::cfi::{Cfi, Context, FrameLayout, RegisterOffset, UnwindRule};
use crate::runtime::{Code, NativeFrame, Reader, Step};

const MAX_FRAMES: usize = 16_384;
/// A walk has room for this many frames from the start. They are large, and so are slow to move.
const USUAL_FRAMES: usize = 128;
/// An address further above the stack pointer than this is not in the stack, but a wrong guess.
const MAX_FRAME_BYTES: u64 = 8 << 20;
/// How far start-up code that never returns may be from the return address into the entry point.
const START_UP_WORDS: u64 = 16;

/// A copy of stack memory.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
}

impl Stack<'_> {
    pub fn word(self, address: u64) -> Option<u64> {
        let bytes = self.bytes.get(usize::try_from(address.checked_sub(self.address)?).ok()?..)?;
        bytes.first_chunk().copied().map(u64::from_ne_bytes)
    }
}

/// The frames of a chain of return addresses, for as long as those are in code.
fn follow<'a>(space: &'a AddressSpace, chain: &[u64]) -> impl Iterator<Item = (&'a Region, Location)> {
    chain.iter().map_while(|&address| space.locate(arch::code_address(address), false))
}

/// One frame of a walk, from which it can go on.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    pub registers: Registers,
    /// The program counter is an instruction that was about to run, not a return address.
    pub interrupted: bool,
}

impl Position {
    pub fn sp(&self) -> u64 {
        self.registers.get(Registers::SP).unwrap_or(0)
    }

    pub fn pc(&self) -> u64 {
        self.registers.get(Registers::PC).map_or(0, arch::code_address)
    }
}

/// A frame that a walk has found.
pub struct WalkedFrame<'a> {
    pub region: &'a Region,
    pub location: Location,
    pub position: Position,
    /// What the process's runtime says of it, if it has made the frame.
    pub step: Option<Box<Step>>,
}

/// The reader of a process's runtime, and the module that holds that runtime.
pub struct RuntimeGuide<'a> {
    pub reader: &'a mut dyn Reader,
    pub module: ModuleId,
}

impl RuntimeGuide<'_> {
    pub fn native_frame(&self, location: Location, at: &Position) -> NativeFrame {
        let code = match location {
            Location::Native { module, address } if module == self.module => Code::Runtime(address),
            Location::Jit { .. } => Code::Generated,
            _ => Code::Other,
        };
        NativeFrame { code, registers: at.registers.clone(), is_interrupted: at.interrupted }
    }
}

/// What a walk goes through, and the frames that it has found, innermost first.
pub struct Walk<'a, 'guide> {
    pub space: &'a AddressSpace,
    pub guide: Option<RuntimeGuide<'guide>>,
    pub frames: Vec<WalkedFrame<'a>>,
}

impl<'a, 'guide> Walk<'a, 'guide> {
    pub fn new(space: &'a AddressSpace, guide: Option<RuntimeGuide<'guide>>) -> Self {
        Self { space, guide, frames: Vec::with_capacity(USUAL_FRAMES) }
    }
}

/// How far a walk got.
#[derive(Clone, Debug, PartialEq)]
pub enum UnwindEnd {
    /// The walk reached the thread's entry point, which has this stack pointer.
    Whole(u64),
    /// The walk reached this frame, whose caller lies beyond the copy of the stack.
    Short(Box<Position>),
    /// The walk found no caller for its last frame.
    Cut,
}

#[derive(Default)]
pub struct Unwinder {
    rules: RuleCache,
    frame_sizes: blocked::FrameSizes,
    saved_registers: saved_registers::SavedRegisters,
    context: Context,
    cache: CacheNative<MayAllocateDuringUnwind>,
}

/// Reads the stack word at an address.
trait ReadWord: Fn(u64) -> Option<u64> {}
impl<F: Fn(u64) -> Option<u64>> ReadWord for F {}

impl Unwinder {
    /// Makes an unwinder that also looks for debug files in these folders, where a binary's own unwind table is not enough.
    pub fn with_debug_folders(folders: Vec<PathBuf>) -> Self {
        let mut unwinder = Self::default();
        unwinder.rules.finder.folders = folders;
        unwinder
    }

    /// Adds the frames from `at` outwards to `walk`.
    pub fn unwind(&mut self, walk: &mut Walk, at: Position, stack: Stack) -> UnwindEnd {
        self.unwind_sparse(walk, at, |address| stack.word(address))
    }

    /// Works as [`Self::unwind`] does, on a stack that is not in one piece. `word` reads it.
    pub fn unwind_sparse(
        &mut self,
        walk: &mut Walk,
        mut at: Position,
        word: impl Fn(u64) -> Option<u64>,
    ) -> UnwindEnd {
        let missed = Cell::new(None);
        let read = |address: u64| word(address).ok_or_else(|| missed.set(Some(address))).ok();
        for _ in 0..MAX_FRAMES {
            let Some((region, location)) = walk.space.locate(at.pc(), at.interrupted) else { break };
            missed.set(None);
            let mut step = walk.guide.as_mut().and_then(|guide| {
                let frame = guide.native_frame(location, &at);
                guide.reader.step(&frame, &read).map(Box::new)
            });
            let rule = match step {
                Some(_) => UnwindRule::Missing,
                None => self.rules.of(region, location, at.interrupted),
            };
            let caller = match &mut step {
                Some(step) => step.caller.take(),
                None => self.step_by_rule(walk.space, region, location, rule, &at, &read),
            };
            walk.frames.push(WalkedFrame { region, location, position: at.clone(), step });
            if rule == UnwindRule::Root {
                return UnwindEnd::Whole(at.sp());
            }
            let Some(registers) = caller else {
                let is_stack =
                    missed.get().is_some_and(|address| address.wrapping_sub(at.sp()) < MAX_FRAME_BYTES);
                return if is_stack { UnwindEnd::Short(at.into()) } else { UnwindEnd::Cut };
            };
            let caller = Position {
                registers,
                interrupted: matches!(rule, UnwindRule::Signal | UnwindRule::Sigreturn),
            };
            // Stacks grow down, and only a leaf can have no frame. A signal may switch stacks.
            if !caller.interrupted && (caller.sp() < at.sp() || (caller.sp() == at.sp() && !at.interrupted)) {
                break;
            }
            at = caller;
        }
        UnwindEnd::Cut
    }

    /// The registers of the caller of a frame that no runtime knows.
    fn step_by_rule(
        &mut self,
        space: &AddressSpace,
        region: &Region,
        location: Location,
        rule: UnwindRule,
        at: &Position,
        read: &impl ReadWord,
    ) -> Option<Registers> {
        let cfi = region.binary().and_then(|binary| binary.cfi_of_known(location.address()?));
        match (rule, cfi, location) {
            (UnwindRule::Root, ..) => None,
            (UnwindRule::Known(layout), ..) => apply(layout, &at.registers, read),
            (UnwindRule::Sigreturn, ..) => arch::leave_signal(&at.registers, read),
            (
                UnwindRule::Ordinary | UnwindRule::Computed | UnwindRule::Signal,
                Some(cfi),
                Location::Native { address, .. },
            ) => {
                let quick =
                    (rule == UnwindRule::Ordinary).then(|| self.step_with_framehop(cfi, address, at, read));
                quick.flatten().or_else(|| cfi.evaluate(address, &at.registers, read, &mut self.context))
            }
            _ => self.guess_caller(space, region, rule, at, read),
        }
    }

    /// The frames beyond `inner` in a chain of frame pointers, if it has the last of `inner` and
    /// goes on to a root. The kernel follows such a chain to any depth, and onto other stacks.
    pub fn rest_of_chain<'a>(
        &mut self,
        space: &'a AddressSpace,
        inner: &[Location],
        chain: &[u64],
    ) -> Option<Vec<(&'a Region, Location)>> {
        let mut frames = follow(space, chain);
        let last = inner.last()?;
        // In a recursion, it is the same occurrence in both.
        let earlier = inner.iter().filter(|&location| location == last).count() - 1;
        frames.by_ref().filter(|frame| frame.1 == *last).nth(earlier)?;
        let mut rest: Vec<_> = frames.collect();
        let root = rest
            .iter()
            .position(|&(region, location)| self.rules.of(region, location, false) == UnwindRule::Root)?;
        rest.truncate(root + 1);
        Some(rest)
    }

    /// Whether a chain of frame pointers goes on to a root.
    pub fn has_root(&mut self, space: &AddressSpace, chain: &[u64]) -> bool {
        follow(space, chain)
            .any(|(region, location)| self.rules.of(region, location, false) == UnwindRule::Root)
    }

    /// The caller of code that has no table, by the first convention that leads to a return address.
    fn guess_caller(
        &mut self,
        space: &AddressSpace,
        region: &Region,
        rule: UnwindRule,
        at: &Position,
        read: &impl ReadWord,
    ) -> Option<Registers> {
        let on_stack =
            |offset| FrameLayout { returns: RegisterOffset { register: Registers::SP, offset }, fp: None };
        let checked = |rules: &mut RuleCache, caller: Option<Registers>| {
            caller.filter(|caller| {
                caller
                    .get(Registers::PC)
                    .is_some_and(|pc| rules.is_return_address(space, arch::code_address(pc)))
            })
        };
        let is_native = region.binary().is_some();
        let mut caller = match rule {
            UnwindRule::Derived(layout) => checked(&mut self.rules, apply(layout, &at.registers, read)),
            _ => None,
        };
        // Probes are where a function has no frame: on its first instruction, and on its last.
        let is_probed = matches!(region.backing, Backing::File { binary: Err(Unnamed::Probed), .. });
        if caller.is_none() && at.interrupted && (is_native || is_probed || space.has_trampolines) {
            caller = checked(&mut self.rules, arch::leave_stub(&at.registers, read));
        }
        if caller.is_none() && !is_native && space.has_trampolines && cfg!(target_arch = "x86_64") {
            // One word lies below a trampoline's return address: padding, or in newer versions a frame pointer.
            let has_fp = at.registers.get(Registers::FP) == Some(at.sp());
            let layout = FrameLayout { fp: has_fp.then_some(on_stack(0).returns), ..on_stack(8) };
            caller = checked(&mut self.rules, apply(layout, &at.registers, read));
        }
        if caller.is_none() && is_native && rule != UnwindRule::FramePointer && cfg!(target_arch = "x86_64") {
            let mut above =
                (0..START_UP_WORDS as i32).map_while(|word| apply(on_stack(word * 8), &at.registers, read));
            caller = above
                .find(|caller| caller.get(Registers::PC).is_some_and(|pc| self.rules.is_entry(space, pc)));
        }
        caller.or_else(|| {
            let fp = RegisterOffset { register: Registers::FP, offset: 0 };
            apply(
                FrameLayout { returns: RegisterOffset { offset: 8, ..fp }, fp: Some(fp) },
                &at.registers,
                read,
            )
        })
    }

    fn step_with_framehop(
        &mut self,
        cfi: &Cfi,
        address: u64,
        at: &Position,
        read: &impl ReadWord,
    ) -> Option<Registers> {
        let frame = if at.interrupted {
            FrameAddress::from_instruction_pointer(address)
        } else {
            FrameAddress::from_return_address(address.checked_add(1)?)?
        };
        let mut state = arch::to_framehop(&at.registers)?;
        let mut read = |address| read(address).ok_or(());
        let pc = cfi.framehop.unwind_frame(frame, &mut state, &mut self.cache, &mut read).ok()??;
        Some(Registers::of_frame(pc, state.sp(), arch::frame_pointer(&state)))
    }
}

/// Reads the caller's registers from a frame that has this layout.
fn apply(layout: FrameLayout, registers: &Registers, read: &impl ReadWord) -> Option<Registers> {
    let address =
        |place: RegisterOffset| registers.get(place.register)?.checked_add_signed(place.offset.into());
    let returns = address(layout.returns)?;
    let pc = read(returns)?;
    let fp = layout.fp.map_or(registers.get(Registers::FP), |place| read(address(place)?));
    Some(Registers::of_frame(pc, returns.checked_add(8)?, fp.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ModuleId;
    use crate::resolve::Backing;

    fn walk(words: &[u64]) -> (Vec<u64>, UnwindEnd) {
        let mut space = AddressSpace::default();
        space.map(Region { range: 0x1000..0x2000, module: ModuleId(0), backing: Backing::Generated });
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let start = Position { registers: Registers::of_frame(0x1100, 0x8000, 0x8000), interrupted: true };
        let mut walk = Walk::new(&space, None);
        let end = Unwinder::default().unwind(&mut walk, start, Stack { address: 0x8000, bytes: &bytes });
        let addresses = walk.frames.iter().map(|frame| frame.location.address().unwrap()).collect();
        (addresses, end)
    }

    #[test]
    fn the_end_of_a_frame_pointer_chain_is_not_taken_for_the_root() {
        assert_eq!(walk(&[0x8010, 0x1201, 0, 0x1301]), (vec![0x1100, 0x1200, 0x1300], UnwindEnd::Cut));
    }

    #[test]
    fn a_chain_stops_at_a_loop_or_at_an_address_that_is_not_code() {
        assert_eq!(walk(&[0x8000, 0x1201]), (vec![0x1100, 0x1200], UnwindEnd::Cut));
        assert_eq!(walk(&[0x8010, 0x7777, 0, 0x1301]), (vec![0x1100], UnwindEnd::Cut));
    }

    #[test]
    fn a_walk_that_outruns_its_copy_says_where_to_go_on() {
        let last = Position { registers: Registers::of_frame(0x1201, 0x8010, 0x9000), interrupted: false };
        assert_eq!(walk(&[0x9000, 0x1201]), (vec![0x1100, 0x1200], UnwindEnd::Short(last.into())));
    }
}
