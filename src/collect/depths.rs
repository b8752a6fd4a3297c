//! Learns how much of a stack the unwinder needs, so that the sources copy no more.

use rustc_hash::FxHashMap;

use crate::code::{Reach, Stack};
use crate::model::{Root, Tid, WishList};

const MAX_ROOTS: usize = 4096;

#[derive(Default)]
pub struct Depths {
    /// Of each thread's last whole stack. It tells how much a copy that falls short would have needed.
    roots: FxHashMap<Tid, Root>,
    /// The most stack that a sample needed, and the number of samples, since the last tick.
    needed: usize,
    samples: u64,
}

impl Depths {
    pub fn learn(&mut self, tid: Tid, stack: Stack, reach: &Reach) {
        let depth = |root: u64| root.saturating_sub(stack.address) as usize;
        let needed = match *reach {
            Reach::Whole(address) => {
                self.roots.insert(tid, Root { address, last_word: stack.word(address.wrapping_sub(8)) });
                depth(address)
            }
            Reach::Short(_) => {
                let known = self.roots.get(&tid).map(|root| depth(root.address));
                known.filter(|&depth| depth > stack.bytes.len()).unwrap_or(usize::MAX)
            }
            Reach::Cut => 0,
        };
        (self.needed, self.samples) = (self.needed.max(needed), self.samples + 1);
    }

    pub fn tick(&mut self, wishes: &mut WishList) {
        if self.roots.len() > MAX_ROOTS {
            self.roots.clear();
        }
        wishes.roots.clone_from(&self.roots);
        wishes.stack_bytes = wishes.stack_bytes.max(std::mem::take(&mut self.needed));
        wishes.samples += std::mem::take(&mut self.samples);
    }
}
