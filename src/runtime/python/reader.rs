//! Reads a running CPython.

use super::interpreter::CPython;
use super::layout::Layout;
use crate::model::{LockKind, Tid};
use crate::runtime::interpreter::Joiner;
use crate::runtime::{AttachError, InterpretedFrames, Process, Reader, ThreadStack, WaitCause};

pub struct PythonReader(Joiner<CPython>);

impl PythonReader {
    pub fn attach(process: &Process) -> Result<Self, AttachError> {
        let python = CPython::new(process, Layout::of(process)?);
        Ok(Self(Joiner::new(python, process.memory.clone(), process.poller.clone())))
    }
}

impl Reader for PythonReader {
    fn has_own_stack(&self) -> bool {
        true
    }

    fn interpreted_frames(&mut self, stack: &ThreadStack) -> Vec<InterpretedFrames> {
        self.0.interpreted_frames(stack)
    }

    /// The GIL is two mutexes and two conditions, each with futexes of its own.
    fn explain_wait(&mut self, stack: &ThreadStack, futex: u64) -> Option<WaitCause> {
        // A thread that is about to run its first function has no frames yet.
        let (gil, owner_word) = self.0.with(|python, threads| {
            let gil = python.gil(*threads.get(&stack.tid).or(threads.values().next())?)?;
            Some((gil.clone(), python.holder_word(gil.start)))
        })?;
        gil.contains(&futex).then(|| WaitCause::Lock {
            address: gil.start,
            name: "GIL".into(),
            kind: LockKind::Interpreter,
            owner_word: Some(owner_word),
        })
    }

    fn lock_owner(&mut self, _gil: u64, holder: u64) -> Option<Tid> {
        // A thread's state may have the address of one that has ended, and the later thread has the higher id.
        self.0.with(|_, threads| {
            threads.iter().filter(|(_, state)| **state == holder).map(|(&tid, _)| tid).max()
        })
    }

    fn thread_name(&mut self, tid: Tid) -> Option<String> {
        self.0.with(|python, threads| python.thread_name(*threads.get(&tid)?))
    }

    fn expire(&mut self) {
        self.0.expire();
    }
}
