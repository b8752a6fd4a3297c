//! Walks a copied stack from the running code out to the thread's entry point.

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder as _};
use rustc_hash::FxHashMap;

use super::cfi::{Cfi, Context, Rule};
use super::{AddressSpace, Binary, Region};
use crate::model::{Location, Registers};

const MAX_FRAMES: usize = 2048;
const MAX_CACHED_RULES: usize = 100_000;
/// Start-up code has no unwind table in the dynamic loader or in musl. It is this short.
const ENTRY_CODE_BYTES: u64 = 128;

/// Whether a walk got to where the thread began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Whole,
    Cut,
}

#[derive(Default)]
pub struct Unwinder {
    rules: FxHashMap<Location, Rule>,
    context: Context,
    cache: CacheNative<MayAllocateDuringUnwind>,
}

impl Unwinder {
    /// Calls `visit` with each frame's region and address, innermost first. `stack` starts at the
    /// stack pointer.
    pub fn unwind<'a>(
        &mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        stack: &[u8],
        mut visit: impl FnMut(&'a Region, Location),
    ) -> Reach {
        let base = registers.get(Registers::SP).unwrap_or(0);
        let read = |address: u64| {
            let bytes = stack.get(usize::try_from(address.checked_sub(base)?).ok()?..)?;
            bytes.first_chunk().copied().map(u64::from_ne_bytes)
        };
        let mut registers = registers.clone();
        // Whether the program counter is an instruction that was about to run, not a return address.
        let mut interrupted = true;
        for _ in 0..MAX_FRAMES {
            let Some(pc) = registers.get(Registers::PC).map(arch::code_address) else { break };
            let inside = pc.wrapping_sub(u64::from(!interrupted));
            let Some(region) = space.find(inside) else { break };
            let location = region.locate(inside);
            visit(region, location);

            let (rule, table) = match (region.binary(), location) {
                (Some(binary), Location::Native { address, .. }) => {
                    (self.rule(binary, location, address), binary.cfi().map(|cfi| (cfi, address)))
                }
                _ => (Rule::Missing, None),
            };
            let caller = match (rule, table) {
                (Rule::Root, _) => return Reach::Whole,
                (Rule::Missing, _) | (_, None) => {
                    let is_code = |address| space.find(arch::code_address(address)).is_some();
                    let stub = (interrupted && region.binary().is_some())
                        .then(|| arch::leave_stub(&registers, &read));
                    let stub = stub.flatten().filter(|caller| caller.get(Registers::PC).is_some_and(is_code));
                    stub.or_else(|| follow_frame_pointer(&registers, &read))
                }
                (rule, Some((cfi, address))) => {
                    let quick = (rule == Rule::Ordinary)
                        .then(|| self.hop(cfi, address, interrupted, &registers, &read));
                    quick.flatten().or_else(|| cfi.evaluate(address, &registers, &read, &mut self.context))
                }
            };
            let Some(caller) = caller else { break };
            // Stacks grow down, and only a leaf can have no frame. A signal may switch stacks.
            let (inner, outer) = (registers.get(Registers::SP), caller.get(Registers::SP));
            if rule != Rule::Signal && (outer < inner || (outer == inner && !interrupted)) {
                break;
            }
            (registers, interrupted) = (caller, rule == Rule::Signal);
        }
        Reach::Cut
    }

    fn rule(&mut self, binary: &Binary, location: Location, address: u64) -> Rule {
        if self.rules.len() > MAX_CACHED_RULES {
            self.rules.clear();
        }
        *self.rules.entry(location).or_insert_with(|| {
            match binary.cfi().map_or(Rule::Missing, |cfi| cfi.rule(address, &mut self.context)) {
                Rule::Missing
                    if binary.entry != 0 && address.wrapping_sub(binary.entry) < ENTRY_CODE_BYTES =>
                {
                    Rule::Root
                }
                rule => rule,
            }
        })
    }

    fn hop(
        &mut self,
        cfi: &Cfi,
        address: u64,
        interrupted: bool,
        registers: &Registers,
        read: &impl Fn(u64) -> Option<u64>,
    ) -> Option<Registers> {
        let frame = match interrupted {
            true => FrameAddress::from_instruction_pointer(address),
            false => FrameAddress::from_return_address(address.checked_add(1)?)?,
        };
        let mut state = arch::to_framehop(registers)?;
        let mut read = |address| read(address).ok_or(());
        let pc = cfi.framehop.unwind_frame(frame, &mut state, &mut self.cache, &mut read).ok()??;
        Some(frame_of(pc, state.sp(), arch::frame_pointer(&state)))
    }
}

fn frame_of(pc: u64, sp: u64, fp: u64) -> Registers {
    [(Registers::PC, pc), (Registers::SP, sp), (Registers::FP, fp)].into_iter().collect()
}

/// The convention of generated code, which has no table.
fn follow_frame_pointer(registers: &Registers, read: &impl Fn(u64) -> Option<u64>) -> Option<Registers> {
    let fp = registers.get(Registers::FP)?;
    Some(frame_of(read(fp.checked_add(8)?)?, fp.checked_add(16)?, read(fp)?))
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use super::*;

    pub fn code_address(address: u64) -> u64 {
        address
    }

    pub fn to_framehop(registers: &Registers) -> Option<UnwindRegsNative> {
        let fp = registers.get(Registers::FP).unwrap_or(0);
        Some(UnwindRegsNative::new(registers.get(Registers::PC)?, registers.get(Registers::SP)?, fp))
    }

    pub fn frame_pointer(state: &UnwindRegsNative) -> u64 {
        state.bp()
    }

    /// The caller of code that has not touched the stack, such as lld's PLT stubs.
    pub fn leave_stub(registers: &Registers, read: &impl Fn(u64) -> Option<u64>) -> Option<Registers> {
        let sp = registers.get(Registers::SP)?;
        Some(frame_of(read(sp)?, sp.checked_add(8)?, registers.get(Registers::FP)?))
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use super::*;

    /// Drops the pointer authentication code above a 48-bit address.
    pub fn code_address(address: u64) -> u64 {
        address & ((1 << 48) - 1)
    }

    pub fn to_framehop(registers: &Registers) -> Option<UnwindRegsNative> {
        let or_zero = |number| registers.get(number).unwrap_or(0);
        Some(UnwindRegsNative::new(
            or_zero(Registers::LR),
            registers.get(Registers::SP)?,
            or_zero(Registers::FP),
        ))
    }

    pub fn frame_pointer(state: &UnwindRegsNative) -> u64 {
        state.fp()
    }

    /// The caller of code that has not touched the stack, such as PLT stubs.
    pub fn leave_stub(registers: &Registers, _read: &impl Fn(u64) -> Option<u64>) -> Option<Registers> {
        Some(frame_of(
            registers.get(Registers::LR)?,
            registers.get(Registers::SP)?,
            registers.get(Registers::FP)?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::Backing;
    use crate::model::ModuleId;

    fn walk(words: &[u64]) -> (Vec<u64>, Reach) {
        let mut space = AddressSpace::default();
        space.map(Region {
            range: 0x1000..0x2000,
            module: ModuleId(0),
            backing: Backing::Generated { generation: 0 },
        });
        let stack: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let mut addresses = Vec::new();
        let reach =
            Unwinder::default().unwind(&space, &frame_of(0x1100, 0x8000, 0x8000), &stack, |_, location| {
                let Location::Jit { address, .. } = location else { panic!("{location:?}") };
                addresses.push(address);
            });
        (addresses, reach)
    }

    #[test]
    fn the_end_of_a_frame_pointer_chain_is_not_taken_for_the_root() {
        assert_eq!(walk(&[0x8010, 0x1201, 0, 0x1301]), (vec![0x1100, 0x1200, 0x1300], Reach::Cut));
    }

    #[test]
    fn a_chain_stops_at_a_loop_or_at_an_address_that_is_not_code() {
        assert_eq!(walk(&[0x8000, 0x1201]), (vec![0x1100, 0x1200], Reach::Cut));
        assert_eq!(walk(&[0x8010, 0x7777, 0, 0x1301]), (vec![0x1100], Reach::Cut));
    }
}
