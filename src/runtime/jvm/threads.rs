//! The JVM's list of threads: their names, and the monitors that they hold or are blocked on.

use rustc_hash::FxHashMap;

use super::heap::Heap;
use super::owners::{Owner, OwnerLayout};
use super::vm_structs::VmStructs;
use crate::model::{Text, Tid};
use crate::runtime::memory::{Fields, Memory};

const MAX_THREADS: usize = 32_768;
const MAX_MONITORS: usize = 4096;
/// In one epoch, searches for the owners of monitors go through the list only until they have tried this many threads.
const OWNER_CHECKS: usize = 512;

enum List {
    /// Up to Java 11, each thread points to the next.
    Linked {
        first: u64,
        next: u64,
    },
    Array {
        list: u64,
        length: u64,
        threads: u64,
    },
}

pub struct Threads {
    list: List,
    os_thread: u64,
    os_thread_id: u64,
    object: u64,
    pending_monitor: u64,
    monitor_object: u64,
    /// From Java 17 on, a thread and a monitor refer to their objects through handles.
    has_handles: bool,
    heap: Option<Heap>,
    /// The address of each `JavaThread`, by its id.
    addresses: FxHashMap<Tid, u64>,
    is_list_stale: bool,
    /// The monitors that threads have been seen blocked on, with their names.
    monitors: FxHashMap<u64, Text>,
    owner_layout: Option<OwnerLayout>,
    /// The `JavaThread` that each description of an owner has last meant.
    known_owners: FxHashMap<Owner, u64>,
    owner_checks_left: usize,
}

impl Threads {
    pub fn new(memory: &dyn Memory, structs: &VmStructs) -> Option<Self> {
        let list = match structs.address("Threads::_thread_list") {
            Some(first) => List::Linked { first, next: structs.offset("JavaThread::_next")? },
            None => List::Array {
                list: structs.address("ThreadsSMRSupport::_java_thread_list")?,
                length: structs.offset("ThreadsList::_length")?,
                threads: structs.offset("ThreadsList::_threads")?,
            },
        };
        Some(Self {
            list,
            os_thread: structs.offset("JavaThread::_osthread Thread::_osthread")?,
            os_thread_id: structs.offset("OSThread::_thread_id")?,
            object: structs.offset("JavaThread::_threadObj")?,
            pending_monitor: structs
                .offset("JavaThread::_current_pending_monitor Thread::_current_pending_monitor")?,
            monitor_object: structs.offset("ObjectMonitor::_object")?,
            has_handles: structs.offset("OopHandle::_obj").is_some(),
            heap: Heap::new(memory, structs),
            addresses: FxHashMap::default(),
            is_list_stale: true,
            monitors: FxHashMap::default(),
            owner_layout: OwnerLayout::of(structs),
            known_owners: FxHashMap::default(),
            owner_checks_left: OWNER_CHECKS,
        })
    }

    fn all(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        match self.list {
            List::Linked { first, next } => {
                let threads = std::iter::successors(memory.at(first).pointer(0), |&thread| {
                    memory.at(thread).pointer(next)
                });
                Some(threads.take(MAX_THREADS).collect())
            }
            List::Array { list, length, threads } => {
                let list = memory.at(list).follow(0)?;
                list.follow(threads)?.copy_words(u64::from(list.u32(length)?).min(MAX_THREADS as u64))
            }
        }
    }

    fn id_of(&self, memory: &dyn Memory, thread: u64) -> Option<Tid> {
        memory.at(thread).follow(self.os_thread)?.i32(self.os_thread_id).map(Tid)
    }

    /// The address of the `JavaThread` that has this id. The list is read again at most once in an epoch.
    fn find(&mut self, memory: &dyn Memory, tid: Tid) -> Option<u64> {
        let known =
            self.addresses.get(&tid).copied().filter(|&thread| self.id_of(memory, thread) == Some(tid));
        if known.is_some() || !std::mem::take(&mut self.is_list_stale) {
            return known;
        }
        self.addresses = self
            .all(memory)?
            .into_iter()
            .filter_map(|thread| Some((self.id_of(memory, thread)?, thread)))
            .collect();
        self.addresses.get(&tid).copied()
    }

    /// The object that the field at `offset` of a thread or a monitor refers to.
    fn object(&self, memory: &dyn Memory, owner: u64, offset: u64) -> Option<u64> {
        let reference = memory.at(owner).follow(offset)?;
        if self.has_handles { reference.pointer(0) } else { Some(reference.address) }
    }

    pub fn name(&mut self, memory: &dyn Memory, tid: Tid) -> Option<String> {
        let thread = self.find(memory, tid)?;
        self.heap.as_ref()?.thread_name(memory, self.object(memory, thread, self.object)?)
    }

    /// Takes note of the monitor that a thread is blocked on by now, which may be a later one than in its sample.
    pub fn note_pending_monitor(&mut self, memory: &dyn Memory, tid: Tid) -> Option<()> {
        let monitor = memory.at(self.find(memory, tid)?).pointer(self.pending_monitor)?;
        if !self.monitors.contains_key(&monitor) {
            let class =
                || self.heap.as_ref()?.class_name(memory, self.object(memory, monitor, self.monitor_object)?);
            let name = format!("{}@{:x}", class().as_deref().unwrap_or("monitor"), monitor & 0xff_ffff);
            self.monitors.insert(monitor, name.into());
        }
        Some(())
    }

    pub fn monitor_name(&self, address: u64) -> Option<&Text> {
        self.monitors.get(&address)
    }

    pub fn owner_word(&self, monitor: u64) -> Option<u64> {
        monitor.checked_add(self.owner_layout.as_ref()?.owner)
    }

    /// The thread that held `monitor` when its owner's word had this `value`.
    pub fn owner(&mut self, memory: &dyn Memory, monitor: u64, value: u64) -> Option<Tid> {
        let layout = self.owner_layout.as_ref()?;
        let owner =
            layout.owner_of(memory, monitor, value, || self.object(memory, monitor, self.monitor_object))?;
        let is_owner = |thread: &u64| layout.is(memory.at(*thread), owner);
        let known = self.known_owners.get(&owner).copied().filter(is_owner);
        let thread = match known {
            Some(thread) => thread,
            None => {
                let threads = self.all(memory)?;
                self.owner_checks_left =
                    self.owner_checks_left.checked_sub(threads.len().min(OWNER_CHECKS))?;
                threads.into_iter().find(is_owner)?
            }
        };
        self.known_owners.insert(owner, thread);
        self.id_of(memory, thread)
    }

    pub fn expire(&mut self) {
        self.owner_checks_left = OWNER_CHECKS;
        if self.known_owners.len() > MAX_MONITORS {
            self.known_owners.clear();
        }
        self.is_list_stale = true;
        if self.monitors.len() > MAX_MONITORS {
            self.monitors.clear();
        }
    }
}
