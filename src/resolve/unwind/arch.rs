//! What unwinding does differently on each architecture.

use framehop::UnwindRegsNative;

pub(super) use self::native::*;
use super::ReadWord;
use crate::model::Registers;

/// Reads the registers of the code that a signal interrupted from the context that the kernel saved on the stack.
pub(super) fn leave_signal(registers: &Registers, read: &impl ReadWord) -> Option<Registers> {
    let [pc, sp, fp] = SIGNAL_CONTEXT.map(|offset| read(registers.get(Registers::SP)?.checked_add(offset)?));
    Some(Registers::of_frame(pc?, sp?, fp?))
}

#[cfg(target_arch = "x86_64")]
mod native {
    use super::*;

    /// Where the program counter, stack pointer and frame pointer are.
    pub const SIGNAL_CONTEXT: [u64; 3] = [168, 160, 120];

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
        Some(Registers::of_frame(read(sp)?, sp.checked_add(8)?, registers.get(Registers::FP)?))
    }

    pub use crate::resolve::unwind::tableless::ends_in_call;
}

#[cfg(target_arch = "aarch64")]
mod native {
    use super::*;

    /// Where the program counter, stack pointer and frame pointer are.
    pub const SIGNAL_CONTEXT: [u64; 3] = [568, 560, 544];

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
        Some(Registers::of_frame(
            registers.get(Registers::LR)?,
            registers.get(Registers::SP)?,
            registers.get(Registers::FP)?,
        ))
    }

    /// Whether the last instruction is `bl` or `blr`.
    pub fn ends_in_call(before: &[u8]) -> bool {
        let last = before.last_chunk().map_or(0, |&word| u32::from_le_bytes(word));
        last >> 26 == 0b10_0101 || last & 0xfeff_f000 == 0xd63f_0000
    }
}
