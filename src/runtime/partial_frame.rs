//! How much of its frame a generated x86-64 function has at an instruction of its prologue or its epilogue.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

use super::reader::{NativeFrame, StackWords};
use crate::model::Registers;

/// An epilogue ends within this many bytes.
pub const EPILOGUE_BYTES: u64 = 32;

/// Where a frame has its return address, and its caller's frame pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameShape {
    /// The number of bytes between the stack pointer and the return address.
    pub bytes: u64,
    /// The frame pointer is just below the return address. Otherwise the register still has it.
    pub has_saved_fp: bool,
}

impl FrameShape {
    pub const EMPTY: Self = Self { bytes: 0, has_saved_fp: false };

    pub fn caller(self, frame: &NativeFrame, stack: StackWords) -> Option<Registers> {
        let slot = frame.sp().checked_add(self.bytes)?;
        let fp = if self.has_saved_fp { stack(slot.checked_sub(8)?)? } else { frame.fp() };
        Some(Registers::of_frame(stack(slot)?, slot.checked_add(8)?, fp))
    }
}

/// The caller of the frame that has this frame pointer.
pub fn caller_by_fp(fp: u64, stack: StackWords) -> Option<Registers> {
    Some(Registers::of_frame(stack(fp.checked_add(8)?)?, fp.checked_add(16)?, stack(fp)?))
}

fn instructions(code: &[u8]) -> impl Iterator<Item = Instruction> {
    Decoder::new(64, code, DecoderOptions::NONE).into_iter()
}

/// The frame after `code`, which is the start of a prologue.
pub fn after_prologue(code: &[u8]) -> FrameShape {
    let mut shape = FrameShape::EMPTY;
    for instruction in instructions(code) {
        match (instruction.mnemonic(), instruction.op0_register()) {
            (Mnemonic::Push, register) => {
                shape.bytes += 8;
                shape.has_saved_fp |= register == Register::RBP;
            }
            (Mnemonic::Sub, Register::RSP) => {
                shape.bytes += instruction.try_immediate(1).unwrap_or(0) & 0xf_ffff
            }
            _ => {}
        }
    }
    shape
}

/// The frame at the start of `code`, if that is an epilogue which has already freed the frame's variables.
pub fn in_epilogue(code: &[u8]) -> Option<FrameShape> {
    let mut shape = FrameShape::EMPTY;
    for instruction in instructions(code) {
        match (instruction.mnemonic(), instruction.op0_register()) {
            (Mnemonic::Ret, _) => return Some(shape),
            (Mnemonic::Pop, Register::RBP) if shape == FrameShape::EMPTY => {
                shape = FrameShape { bytes: 8, has_saved_fp: true }
            }
            // A poll for a safepoint comes between the end of the frame and the return.
            (Mnemonic::Cmp | Mnemonic::Test, _) => {}
            (Mnemonic::Mov, Register::R10) => {}
            _ if instruction.flow_control() == FlowControl::ConditionalBranch => {}
            _ => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prologue_grows_the_frame_step_by_step() {
        // mov [rsp-0x14000], eax; push rbp; sub rsp, 0x20
        let code = [0x89, 0x84, 0x24, 0x00, 0xc0, 0xfe, 0xff, 0x55, 0x48, 0x83, 0xec, 0x20];
        let shapes = [7, 8, 12].map(|length| after_prologue(&code[..length]));
        assert_eq!(
            shapes.map(|shape| (shape.bytes, shape.has_saved_fp)),
            [(0, false), (8, true), (0x28, true)]
        );
    }

    #[test]
    fn an_epilogue_counts_only_once_the_variables_are_freed() {
        // add rsp, 0x20; pop rbp; cmp rsp, [r15+0x28]; ja; ret
        let code = [0x48, 0x83, 0xc4, 0x20, 0x5d, 0x49, 0x3b, 0x67, 0x28, 0x77, 0x01, 0xc3];
        let bytes = [0, 4, 5, 11].map(|start| in_epilogue(&code[start..]).map(|shape| shape.bytes));
        assert_eq!(bytes, [None, Some(8), Some(0), Some(0)]);
    }
}
