//! Describes a uprobe, which is a breakpoint that the kernel keeps in a file's code, and what hitting one costs.

use std::collections::BTreeMap;

use crate::model::{FileOffset, Nanos, NanosRange};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub offset: FileOffset,
    pub purpose: ProbePurpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbePurpose {
    /// The first instruction of a function, which its own code may jump to.
    Entry { is_jumped_to: bool },
    /// One of the function's `ret` instructions.
    Return,
    /// The instruction after a call of the function.
    Returned,
    /// The first instruction of an allocator's function. The size that is asked for is the product of the two
    /// factors. A function that `wraps` may pass the request on to another. One that `frees` replaces the block in
    /// its first argument.
    Allocation { size: [SizeFactor; 2], wraps: bool, frees: bool },
    /// A `ret` at which such a function may end, with the address of the block as its result.
    AllocationReturn,
    /// A jump to `memset` with which it may end, with the address of the block as the first argument.
    AllocationClear,
    /// The first instruction of a function that frees the block in its first argument.
    Free,
}

impl ProbePurpose {
    pub fn needs_stack(self) -> bool {
        matches!(self, Self::Allocation { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SizeFactor {
    One,
    /// The argument with this index, counted from 0.
    Argument(usize),
}

/// The kinds of traced event that differ in what they cost the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub enum Hit {
    /// A probe on an instruction that the kernel emulates, such as a push or a jump.
    Emulated,
    Return,
    /// A probe on `endbr64` or `bti`.
    LandingPad,
    /// A probe on an instruction that the kernel single-steps, which takes a second trap.
    Stepped,
    /// A probe on a no-op, which kernels treat in different ways.
    NoOp,
    /// What a copy of the stack adds to a probe.
    StackCopy,
    /// A probe of the allocator, with its copy of the stack.
    Allocation,
    SyscallEnter,
    SyscallExit,
}

impl Hit {
    /// The kinds of instruction that a probe can be on.
    pub const PROBES: [Self; 5] = [Self::Emulated, Self::Return, Self::LandingPad, Self::Stepped, Self::NoOp];

    /// Classifies a uprobe on the instruction that begins with these bytes.
    pub fn of_instruction(bytes: [u8; 4]) -> Self {
        if cfg!(target_arch = "x86_64") {
            Self::of_x86(bytes)
        } else {
            Self::of_arm(u32::from_le_bytes(bytes))
        }
    }

    fn of_x86(bytes: [u8; 4]) -> Self {
        match bytes {
            [0xc2 | 0xc3, ..] | [0xf2 | 0xf3, 0xc3, ..] => Self::Return,
            [0xf3, 0x0f, 0x1e, 0xfa] => Self::LandingPad,
            // Pushes of a register, then relative calls, jumps and branches.
            [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..] => Self::Emulated,
            [0xe8 | 0xe9 | 0xeb | 0x70..=0x7f, ..] | [0x0f, 0x80..=0x8f, ..] => Self::Emulated,
            [0x90, ..] | [0x0f, 0x1f, ..] | [0x66, 0x90 | 0x66 | 0x2e, ..] | [0x66, 0x0f, 0x1f, _] => {
                Self::NoOp
            }
            _ => Self::Stepped,
        }
    }

    fn of_arm(word: u32) -> Self {
        // Masks and values of adr, a literal's load, b, cbz and tbz, b.cond, and br.
        const EMULATED: [(u32, u32); 6] = [
            (0x1f00_0000, 0x1000_0000),
            (0x3b00_0000, 0x1800_0000),
            (0x7c00_0000, 0x1400_0000),
            (0x7c00_0000, 0x3400_0000),
            (0xff00_0010, 0x5400_0000),
            (0xffdf_fc1f, 0xd61f_0000),
        ];
        match word {
            0xd503_201f => Self::NoOp,
            _ if word & 0xffff_fc1f == 0xd65f_0000 => Self::Return,
            _ if word & 0xffff_ff3f == 0xd503_241f => Self::LandingPad,
            _ if EMULATED.iter().any(|&(mask, value)| word & mask == value) => Self::Emulated,
            _ => Self::Stepped,
        }
    }
}

/// What one [`Hit`] costs its thread, as measured on this machine.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct HitCost {
    /// The parts of the cost before and after the timestamp in the hit's record.
    pub before: NanosRange,
    pub after: NanosRange,
    /// How much more each part can take when the kernel's code for it has left the caches.
    pub cold_before: Nanos,
    pub cold_after: Nanos,
}

impl HitCost {
    pub fn total(self) -> NanosRange {
        self.before + self.after
    }
}

pub type HitCosts = BTreeMap<Hit, HitCost>;

#[cfg(test)]
mod tests {
    use super::Hit::{self, *};

    #[test]
    fn first_instructions_are_told_apart_by_how_the_kernel_runs_them() {
        let x86 = [
            (*b"\x55\x48\x89\xe5", Emulated),
            (*b"\x41\x57\x41\x56", Emulated),
            (*b"\xe9\x00\x01\x00", Emulated),
            (*b"\xf3\x0f\x1e\xfa", LandingPad),
            (*b"\xf3\xc3\x00\x00", Return),
            (*b"\x48\x83\xec\x08", Stepped),
            (*b"\x41\x89\xf8\x00", Stepped),
            (*b"\x0f\x1f\x44\x00", NoOp),
        ];
        for (bytes, hit) in x86 {
            assert_eq!(Hit::of_x86(bytes), hit, "{bytes:x?}");
        }
        // stp, adrp, cbz, bti c, paciasp, ret and nop.
        let arm = [0xa9bf_7bfd, 0x9000_0080, 0xb400_0060, 0xd503_245f, 0xd503_233f, 0xd65f_03c0, 0xd503_201f];
        assert_eq!(arm.map(Hit::of_arm), [Stepped, Emulated, Emulated, LandingPad, Stepped, Return, NoOp]);
    }
}
