//! Picks out the leaks among the blocks that outlive a short burst of tracing.
//!
//! Any block in use outlives a burst that is short enough. If it is freed later, though, another burst soon sees that
//! free, or sees the address allocated again. Neither ever happens to a stack that leaks.

use rustc_hash::{FxHashMap, FxHashSet};

use super::block::{Block, Blocks, MAX_BLOCKS};
use crate::model::{Pid, StackId};

/// A stack counts once its blocks have outlived this many bursts, which takes about a second.
const MIN_BURSTS: u32 = 4;

#[derive(Default)]
pub struct Bursts {
    count: u32,
    /// The stack of each block that has outlived its burst.
    survivors: FxHashMap<(Pid, u64), StackId>,
    outlived: FxHashMap<StackId, u32>,
    /// The stacks that are known to free such blocks.
    freeing: FxHashSet<StackId>,
    /// The blocks that were held at the end of the last burst.
    last: Blocks,
}

impl Bursts {
    pub fn end(&mut self, held: Blocks) {
        let mut stacks = FxHashSet::default();
        for (&pid, blocks) in &held {
            for (&address, block) in blocks {
                stacks.insert(block.stack);
                if self.survivors.len() < MAX_BLOCKS && !self.freeing.contains(&block.stack) {
                    self.survivors.insert((pid, address), block.stack);
                }
            }
        }
        for stack in stacks {
            *self.outlived.entry(stack).or_default() += 1;
        }
        self.last = held;
        self.count += 1;
    }

    /// Whether there have been enough bursts for a leak to show.
    pub fn are_enough(&self) -> bool {
        self.count >= MIN_BURSTS
    }

    /// Whatever block was at this address before is gone.
    pub fn vacated(&mut self, pid: Pid, address: u64) {
        self.freeing.extend(self.survivors.remove(&(pid, address)));
    }

    pub fn retain(&mut self, is_running: impl Fn(Pid) -> bool) {
        if !self.last.keys().all(|&pid| is_running(pid)) {
            self.last.retain(|&pid, _| is_running(pid));
            self.survivors.retain(|&(pid, _), _| is_running(pid));
        }
    }

    /// The blocks that were held at the end of the last burst, of the stacks that have never been seen to free one.
    pub fn leaked(&self) -> impl Iterator<Item = &Block> {
        self.last
            .values()
            .flat_map(FxHashMap::values)
            .filter(|block| self.outlived[&block.stack] >= MIN_BURSTS && !self.freeing.contains(&block.stack))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Flags, Id, TaskId};

    const PID: Pid = Pid(1);

    #[test]
    fn only_a_stack_that_keeps_leaving_blocks_and_never_frees_one_has_leaked() {
        let [leaking, freeing, once] = [1, 2, 3].map(StackId::from_index);
        let block = |stack, bytes| Block { task: TaskId::from_index(0), stack, flags: Flags::NONE, bytes };
        let mut bursts = Bursts::default();
        let mut leaked = Vec::new();
        for burst in 0..5 {
            let mut held = vec![(100 + burst, block(leaking, burst)), (200 + burst, block(freeing, 50))];
            if burst == 4 {
                held.push((300, block(once, 70)));
            }
            if burst == 2 {
                bursts.vacated(PID, 200);
                bursts.vacated(Pid(2), 100);
            }
            bursts.end([(PID, held.into_iter().collect())].into());
            leaked.push(Vec::from_iter(bursts.leaked().map(|block| block.bytes)));
        }
        assert_eq!(leaked, [vec![], vec![], vec![], vec![3], vec![4]]);
        bursts.retain(|_| false);
        assert_eq!(bursts.leaked().count(), 0);
    }
}
