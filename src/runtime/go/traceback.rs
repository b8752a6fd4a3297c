//! Walks a copy of a goroutine's stack by the frame sizes in Go's own table.

use rustc_hash::FxHashMap;

use crate::runtime::Image;
use crate::runtime::memory::Fields;

const MAX_FRAMES: usize = 256;
const MAX_CACHED: usize = 50_000;

#[derive(Clone, Copy)]
struct FrameRule {
    size: Option<u64>,
    is_root: bool,
    /// If the function waits for a mutex, this is how far into that the semaphore is.
    semaphore_offset: Option<u64>,
    is_semaphore: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Traceback {
    /// Return addresses, innermost first.
    pub callers: Vec<u64>,
    pub is_whole: bool,
    /// The address of the mutex that the goroutine waits for, which is 0 if it could not be found.
    pub mutex: Option<u64>,
}

pub struct StackWalker {
    image: Image,
    rules: FxHashMap<u64, Option<FrameRule>>,
}

impl StackWalker {
    pub fn new(image: Image) -> Self {
        Self { image, rules: FxHashMap::default() }
    }

    fn rule(&mut self, pc: u64) -> Option<FrameRule> {
        if self.rules.len() > MAX_CACHED {
            self.rules.clear();
        }
        *self.rules.entry(pc).or_insert_with(|| {
            let frame = self.image.file.go_frame(pc.wrapping_sub(self.image.bias))?;
            let name = frame.function.trim_start_matches("internal/");
            Some(FrameRule {
                size: frame.size.map(u64::from),
                is_root: frame.is_root,
                semaphore_offset: match name {
                    "sync.(*Mutex).lockSlow" | "sync.runtime_SemacquireMutex" => Some(4),
                    "sync.runtime_SemacquireRWMutex" => Some(8),
                    "sync.runtime_SemacquireRWMutexR" => Some(12),
                    _ => None,
                },
                is_semaphore: name == "runtime.semacquire1",
            })
        })
    }

    /// `stack` is a copy from the goroutine's saved stack pointer up.
    pub fn walk(&mut self, mut pc: u64, stack: &[u8]) -> Traceback {
        let mut traceback = Traceback::default();
        let mut offset = 0;
        let mut semaphore = None;
        while traceback.callers.len() < MAX_FRAMES
            && let Some(rule) = self.rule(pc)
        {
            // A goroutine that has not run yet is at the first byte of its function, which no call is before.
            let has_not_run = traceback.callers.is_empty() && rule.size == Some(0);
            traceback.callers.push(pc + u64::from(has_not_run));
            traceback.is_whole = rule.is_root;
            let Some(size) = rule.size.filter(|_| !rule.is_root) else { break };
            let (return_slot, caller, first_argument) = if cfg!(target_arch = "x86_64") {
                (offset + size, offset + size + 8, offset + size + 8)
            } else {
                (offset, offset + size, offset + size + 8)
            };
            // A function keeps an argument that it needs after a call in its caller's frame.
            if rule.is_semaphore {
                semaphore = stack.u64(first_argument);
            }
            if let Some(offset) = rule.semaphore_offset {
                traceback.mutex = Some(semaphore.unwrap_or(0).saturating_sub(offset));
            }
            let Some(next) = stack.u64(return_slot) else { break };
            pc = next;
            offset = caller;
        }
        traceback
    }
}
