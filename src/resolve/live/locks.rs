//! Names a futex after the global variable that it is in.

use rustc_hash::FxHashMap;

use super::process_image::ProcessImage;
use crate::model::{Lock, LockKind, Pid, Text};

/// All names are forgotten once there are more.
const MAX_NAMES: usize = 4096;

#[derive(Default)]
pub struct LockNames(FxHashMap<(Pid, u64), Option<Text>>);

fn variable_at(process: &ProcessImage, address: u64) -> Option<Text> {
    let (binary, linked) = process.space.data_at(address)?;
    let (name, range) = binary.variable(linked)?;
    Some(if range.start == linked { name } else { format!("{name}+{:#x}", linked - range.start).into() })
}

impl LockNames {
    pub fn name(&mut self, pid: Pid, process: Option<&ProcessImage>, address: u64) -> Lock {
        if self.0.len() > MAX_NAMES {
            self.0.clear();
        }
        let name = self.0.entry((pid, address)).or_insert_with(|| variable_at(process?, address));
        Lock { pid, address, name: name.clone(), kind: LockKind::Futex }
    }
}
