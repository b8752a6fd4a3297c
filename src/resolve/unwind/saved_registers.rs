//! Recovers the callee-saved registers of each frame of a finished walk. An interpreter keeps its state in them.
//!
//! The walk itself restores only what it needs, which is quicker.

use rustc_hash::FxHashMap;

use super::{Unwinder, WalkedFrame};
use crate::model::{Location, Registers};

const MAX_CACHED: usize = 20_000;

/// The registers that the code at each location has saved, with their offsets from its caller's stack pointer.
pub type SavedRegisters = FxHashMap<Location, Vec<(u16, i64)>>;

impl Unwinder {
    pub fn restore_saved_registers(&mut self, frames: &mut [WalkedFrame], word: &dyn Fn(u64) -> Option<u64>) {
        if self.saved_registers.len() > MAX_CACHED {
            self.saved_registers.clear();
        }
        for index in 1..frames.len() {
            let Ok([callee, caller]) = frames.get_disjoint_mut([index - 1, index]) else { return };
            let mut read_table = || {
                let address = callee.location.address()?;
                Some(callee.region.binary()?.cfi(address)?.saved_registers(address, &mut self.context))
            };
            // Code without a table is taken to have saved nothing, unless a runtime's reader has restored more.
            let saved = self
                .saved_registers
                .entry(callee.location)
                .or_insert_with(|| read_table().unwrap_or_default());
            for &register in Registers::CALLEE_SAVED.iter().filter(|&&register| register != Registers::FP) {
                let offset = saved.iter().find(|(saved, _)| *saved == register).map(|&(_, offset)| offset);
                let slot = offset.map(|offset| caller.position.sp().wrapping_add_signed(offset));
                // In an epilogue, the table still names the slot of a register that has been popped.
                let value = match slot.filter(|&slot| slot >= callee.position.sp()) {
                    Some(slot) => word(slot),
                    None => callee.position.registers.get(register),
                };
                if caller.position.registers.get(register).is_none() {
                    caller.position.registers.set(register, value);
                }
            }
        }
    }
}
