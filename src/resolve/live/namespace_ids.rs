//! Translates thread ids between our pid namespace and that of a process, whose locks and runtime use its own.

use rustc_hash::FxHashMap;

use crate::model::{Pid, Tid};
use crate::process::proc;

const MAX_THREAD_IDS: usize = 20_000;

pub struct NamespaceIds {
    pid: Pid,
    /// The process is in another pid namespace than ours. That is not known until it is needed.
    is_nested: Option<bool>,
    /// Each thread's own id, by ours.
    own_ids: FxHashMap<Tid, Tid>,
    /// Those are of all threads.
    is_complete: bool,
}

impl NamespaceIds {
    pub fn new(pid: Pid) -> Self {
        Self { pid, is_nested: None, own_ids: FxHashMap::default(), is_complete: false }
    }

    fn is_nested(&mut self) -> bool {
        let main = self.pid.main_thread();
        *self.is_nested.get_or_insert_with(|| proc::namespace_tid(main) != main)
    }

    /// The id that a thread has in its own pid namespace.
    pub fn own(&mut self, tid: Tid) -> Tid {
        if !self.is_nested() {
            return tid;
        }
        if self.own_ids.len() > MAX_THREAD_IDS {
            self.own_ids.clear();
            self.is_complete = false;
        }
        *self.own_ids.entry(tid).or_insert_with(|| proc::namespace_tid(tid))
    }

    /// Our id for the thread that has `own_id`. In another namespace, only the process's own threads are found.
    pub fn ours(&mut self, own_id: Tid) -> Option<Tid> {
        if !self.is_nested() {
            return Some(own_id);
        }
        if !self.is_complete {
            self.own_ids = proc::threads(self.pid).map(|tid| (tid, self.own(tid))).collect();
            self.is_complete = true;
        }
        self.own_ids.iter().find(|(_, own)| **own == own_id).map(|(&tid, _)| tid)
    }

    /// The thread is new, and may have the id of one that has ended.
    pub fn note_thread(&mut self, tid: Tid) {
        self.own_ids.remove(&tid);
        self.is_complete = false;
    }
}
