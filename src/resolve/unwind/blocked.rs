//! Unwinds a blocked thread, of which /proc gives only the stack pointer and the program counter.
//!
//! That is enough until a frame needs the frame pointer and no callee has saved it. On x86-64 the
//! function's prologue then says how far above the stack pointer it is.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::{Position, Stack, UnwindEnd, Unwinder, Walk};
use crate::model::{Location, Registers};
use crate::resolve::{AddressSpace, Binary};

const MAX_FRAME_SIZES: usize = 10_000;
const MAX_FUNCTION_BYTES: u64 = 128 << 10;

/// The size of the frame of a function that keeps a frame pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameSize {
    /// The address of the function.
    start: u64,
    /// The number of bytes that the prologue puts below the frame pointer.
    size: u64,
    /// The frame may be larger, because of arguments, `alloca` or alignment.
    varies: bool,
}

pub type FrameSizes = FxHashMap<Location, Option<FrameSize>>;

fn frame_size(start: u64, code: &[u8], address: u64) -> Option<FrameSize> {
    let operands = |it: &Instruction| (it.mnemonic(), it.op0_register(), it.op1_register());
    let mut rest = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    rest.find(|it| operands(it) == (Mnemonic::Mov, Register::RBP, Register::RSP))?;
    let mut frame_size = FrameSize { start, size: 0, varies: false };
    let mut in_prologue = true;
    let mut has_pushed = false;
    for it in rest {
        let growth = match operands(&it) {
            (Mnemonic::Push, ..) => Some(8),
            (Mnemonic::Sub, Register::RSP, Register::None) => it.try_immediate(1).ok(),
            (Mnemonic::Add, Register::RSP, Register::None) => it.try_immediate(1).ok().map(u64::wrapping_neg),
            (Mnemonic::Sub | Mnemonic::And, Register::RSP, _) => {
                frame_size.varies = true;
                None
            }
            _ => None,
        };
        let growth = growth.filter(|&bytes| bytes < 1 << 31);
        // A loop in the prologue touches each page of a large frame.
        frame_size.varies |= in_prologue
            && it.flow_control() == FlowControl::ConditionalBranch
            && it.near_branch_target() < it.ip();
        in_prologue &= it.flow_control() == FlowControl::Next;
        frame_size.size += growth.filter(|_| in_prologue).unwrap_or(0);
        has_pushed |= !in_prologue && growth.is_some();
        frame_size.varies |= has_pushed && it.ip() <= address && address < it.next_ip();
        has_pushed &= it.mnemonic() != Mnemonic::Call;
    }
    Some(frame_size)
}

/// Whether the instruction that ends with the byte at `address` is a direct call of `target`.
fn calls(binary: &Binary, address: u64, target: u64) -> bool {
    let start = address.wrapping_sub(4);
    let call =
        Decoder::with_ip(64, &binary.elf.code(start, 5).unwrap_or_default(), start, DecoderOptions::NONE)
            .decode();
    call.mnemonic() == Mnemonic::Call
        && call.op0_kind() == OpKind::NearBranch64
        && call.near_branch_target() == target
}

impl Unwinder {
    /// Works as [`Self::unwind`] does, and also returns the number of frames after which the rest had to be rebuilt.
    pub fn unwind_blocked(
        &mut self,
        walk: &mut Walk,
        registers: Registers,
        stack: Stack,
    ) -> (UnwindEnd, Option<usize>) {
        let end = self.unwind(walk, Position { registers, interrupted: true }, stack);
        let Some(mut at) = walk.frames.last().map(|last| last.position.clone()) else { return (end, None) };
        let lacks_fp = at.registers.get(Registers::FP).is_none_or(|fp| fp == 0);
        let is_stuck = cfg!(target_arch = "x86_64") && end == UnwindEnd::Cut && lacks_fp;
        let Some(fp) = is_stuck.then(|| self.frame_pointer(walk.space, &at, stack)).flatten() else {
            return (end, None);
        };
        at.registers.set(Registers::FP, Some(fp));
        let exact = walk.frames.len();
        walk.frames.pop();
        match self.unwind(walk, at, stack) {
            whole @ UnwindEnd::Whole(_) => (whole, Some(exact)),
            // Reaching a root is the last of the checks.
            other => {
                walk.frames.truncate(exact);
                (other, None)
            }
        }
    }

    /// Works out the frame pointer of the frame `at` from its function's prologue.
    fn frame_pointer(&mut self, space: &AddressSpace, at: &Position, stack: Stack) -> Option<u64> {
        let (region, location) = space.locate(at.pc(), at.interrupted)?;
        let binary = region.binary()?;
        let address = location.address()?;
        if self.frame_sizes.len() > MAX_FRAME_SIZES {
            self.frame_sizes.clear();
        }
        let FrameSize { start, size, varies } = (*self.frame_sizes.entry(location).or_insert_with(|| {
            let range = binary.function_range(address)?;
            frame_size(
                range.start,
                &binary.elf.code(range.start, (range.end - range.start).min(MAX_FUNCTION_BYTES))?,
                address,
            )
        }))?;
        let least = at.sp().checked_add(size)?;
        let returns = |fp: u64| stack.word(fp.checked_add(8)?);
        if !varies {
            return Some(least)
                .filter(|&fp| returns(fp).is_some_and(|pc| self.rules.is_return_address(space, pc)));
        }
        // Stale return addresses lie all over a stack, so only a call of this very function will do.
        let mut candidates = (least..u64::MAX).step_by(8).map_while(|fp| Some((fp, returns(fp)?)));
        let is_caller = |pc: u64| {
            let caller = space.locate(pc, false).filter(|(caller, _)| caller.module == region.module);
            caller
                .and_then(|(_, location)| location.address())
                .is_some_and(|address| calls(binary, address, start))
        };
        candidates.find(|&(_, pc)| is_caller(pc)).map(|found| found.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_as_large_as_its_prologue_unless_it_grows_later() {
        // push rbp; mov rbp, rsp; push rbx; sub rsp, 0x18; call
        let fixed = [0x55, 0x48, 0x89, 0xe5, 0x53, 0x48, 0x83, 0xec, 0x18, 0xe8, 0, 0, 0, 0];
        // Then: push rax; call
        let pushing = [&fixed[..], &[0x50, 0xe8, 0, 0, 0, 0]].concat();
        assert_eq!(frame_size(0, &pushing, 13), Some(FrameSize { start: 0, size: 0x20, varies: false }));
        assert_eq!(frame_size(0, &pushing, 19), Some(FrameSize { start: 0, size: 0x20, varies: true }));
        assert_eq!(frame_size(0, &fixed[4..], 9), None);
    }
}
