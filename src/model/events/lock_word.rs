//! The word in the target's memory that says who holds a lock.
//!
//! It has to be read at the moment of an off-CPU sample, so the off-CPU sampler reads it. Only the resolver can tell
//! whether the word means anything, since that takes the waiter's stack or its runtime.

use crate::model::{Nanos, Pid, Tid};

const FUTEX_WAIT: u64 = 0;
const FUTEX_LOCK_PI: u64 = 6;
const FUTEX_WAIT_BITSET: u64 = 9;
const FUTEX_LOCK_PI2: u64 = 13;
/// The other bits of an operation say whether the futex is private, and which clock it uses.
const FUTEX_COMMAND_MASK: u64 = 0x7f;
const FUTEX_WAITERS: u64 = 1 << 31;

/// Where a glibc mutex has its owner.
const MUTEX_OWNER: u64 = 8;
/// Where a glibc rwlock has the futex of its readers, that of its writers, and the writer that holds it.
const RWLOCK_READERS: u64 = 8;
const RWLOCK_WRITERS: u64 = 12;
const RWLOCK_OWNER: u64 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LockWord {
    pub pid: Pid,
    pub address: u64,
}

/// The kind of lock that the arguments of a `futex` call fit. Other locks may use the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FutexPattern {
    Mutex,
    /// The futex holds its owner's id.
    RobustMutex,
    /// The same, by the kernel's own rule.
    PriorityInheritance,
    ReadWriteLock,
}

impl FutexPattern {
    pub fn of(operation: u64, expected_value: u64) -> Option<Self> {
        match (operation & FUTEX_COMMAND_MASK, expected_value & u64::from(u32::MAX)) {
            (FUTEX_LOCK_PI | FUTEX_LOCK_PI2, _) => Some(Self::PriorityInheritance),
            (FUTEX_WAIT | FUTEX_WAIT_BITSET, 2) => Some(Self::Mutex),
            (FUTEX_WAIT_BITSET, 3) => Some(Self::ReadWriteLock),
            (FUTEX_WAIT, value) if value & FUTEX_WAITERS != 0 => Some(Self::RobustMutex),
            _ => None,
        }
    }

    /// The address of the lock that has this futex.
    pub fn lock(self, futex: u64) -> u64 {
        match self {
            Self::ReadWriteLock if futex.is_multiple_of(8) => futex.wrapping_sub(RWLOCK_READERS),
            Self::ReadWriteLock => futex.wrapping_sub(RWLOCK_WRITERS),
            _ => futex,
        }
    }

    /// The address of the word that begins with the owner's id.
    pub fn owner_word(self, futex: u64) -> u64 {
        self.lock(futex).wrapping_add(match self {
            Self::Mutex => MUTEX_OWNER,
            Self::ReadWriteLock => RWLOCK_OWNER,
            Self::RobustMutex | Self::PriorityInheritance => 0,
        })
    }

    /// The id in such a word, as the owner's own pid namespace has it.
    pub fn owner(word: u64) -> Option<Tid> {
        const FUTEX_TID_MASK: u64 = (1 << 30) - 1;
        Some(Tid((word & FUTEX_TID_MASK) as i32)).filter(|tid| tid.0 != 0)
    }
}

/// Asks the off-CPU sampler to read the word of one of a runtime's locks for as long as that is contended.
pub struct LockWordRequest {
    pub word: LockWord,
    pub waiter: Tid,
    /// When the waiter was found blocked, on the monotonic clock.
    pub seen: Nanos,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_futex_call_leads_to_its_lock_and_to_the_word_with_its_owner() {
        let places = |operation: u64, value, futex| {
            FutexPattern::of(operation | 128, value).map(|it| (it.lock(futex), it.owner_word(futex)))
        };
        assert_eq!(places(FUTEX_WAIT, 2, 0x100), Some((0x100, 0x108)));
        assert_eq!(places(FUTEX_LOCK_PI, 0, 0x100), Some((0x100, 0x100)));
        assert_eq!(places(FUTEX_WAIT_BITSET, 3, 0x108), Some((0x100, 0x118)));
        assert_eq!(places(FUTEX_WAIT_BITSET, 3, 0x10c), Some((0x100, 0x118)));
        assert_eq!(places(FUTEX_WAIT_BITSET, 0, 0x100), None);
        assert_eq!([FUTEX_WAITERS | 77, 1 << 32].map(FutexPattern::owner), [Some(Tid(77)), None]);
    }
}
