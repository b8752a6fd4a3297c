//! How a monitor says which thread holds it. That has changed several times.

use super::vm_structs::VmStructs;
use crate::runtime::memory::{Fields, Memory, Remote};

/// The owner locked the object before it had a monitor, and has it on its stack of locks.
const ANONYMOUS_OWNER: u64 = 1;
/// The monitor is being taken apart.
const DEFLATER_MARKER: u64 = 2;
const MAX_LOCK_STACK: u64 = 8;

/// What a thread must have to be the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// Up to Java 23, this is the address of the thread, or one in its stack. From 24 on, it is the thread's id.
    Value(u64),
    /// This object is on its stack of locks.
    HasLocked(u64),
}

struct LockStack {
    /// The first object, and the field that has the offset after the last one. All count from the thread.
    objects: u64,
    top: u64,
}

pub struct OwnerLayout {
    /// The offset of the owner in a monitor. The others are in a thread.
    pub owner: u64,
    id: Option<u64>,
    stack_base: u64,
    stack_size: u64,
    lock_stack: Option<LockStack>,
}

impl OwnerLayout {
    pub fn of(structs: &VmStructs) -> Option<Self> {
        let lock_stack = || {
            let start = structs.offset("JavaThread::_lock_stack")?;
            let objects = start + structs.offset("LockStack::_base[0]")?;
            Some(LockStack { objects, top: start + structs.offset("LockStack::_top")? })
        };
        Some(Self {
            owner: structs.offset("ObjectMonitor::_owner")?,
            id: structs.offset("JavaThread::_monitor_owner_id JavaThread::_lock_id"),
            stack_base: structs.offset("JavaThread::_stack_base Thread::_stack_base")?,
            stack_size: structs.offset("JavaThread::_stack_size Thread::_stack_size")?,
            lock_stack: lock_stack(),
        })
    }

    /// What the `value` that `monitor` had a moment ago says of its owner. `object` gives what the monitor locks.
    pub fn owner_of(
        &self,
        memory: &dyn Memory,
        monitor: u64,
        value: u64,
        object: impl FnOnce() -> Option<u64>,
    ) -> Option<Owner> {
        match value {
            0 | DEFLATER_MARKER => None,
            // The stacks of locks are read now, so the monitor must not have changed hands.
            ANONYMOUS_OWNER if memory.at(monitor).u64(self.owner)? == value => object().map(Owner::HasLocked),
            ANONYMOUS_OWNER => None,
            _ => Some(Owner::Value(value)),
        }
    }

    pub fn is(&self, thread: Remote, owner: Owner) -> bool {
        let matches = match (owner, self.id) {
            (Owner::HasLocked(object), _) => self.locked_objects(thread).map(|all| all.contains(&object)),
            (Owner::Value(value), Some(id)) => thread.u64(id).map(|id| id == value),
            (Owner::Value(value), None) if value == thread.address => Some(true),
            (Owner::Value(value), None) => self.has_on_stack(thread, value),
        };
        matches == Some(true)
    }

    fn has_on_stack(&self, thread: Remote, address: u64) -> Option<bool> {
        Some(thread.u64(self.stack_base)?.checked_sub(address)? < thread.u64(self.stack_size)?)
    }

    fn locked_objects(&self, thread: Remote) -> Option<Vec<u64>> {
        let LockStack { objects, top } = self.lock_stack.as_ref()?;
        let count = u64::from(thread.u32(*top)?).checked_sub(*objects)? / 8;
        thread.inner(*objects).copy_words(count.min(MAX_LOCK_STACK))
    }
}
