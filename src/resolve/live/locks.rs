//! Tells which lock a futex belongs to, names it after its global variable, and says who holds it.

use rustc_hash::FxHashMap;

use super::process_image::ProcessImage;
use super::processes::Processes;
use crate::model::{FutexPattern, Lock, LockKind, LockOwner, LockWord, Pid, Text};
use crate::resolve::address_space::AddressSpace;
use crate::resolve::elf::Symbol;

/// All that is remembered of locks is forgotten once there is more.
const MAX_KNOWN: usize = 4096;

/// What the code at one address has to do with locks.
#[derive(Clone, Copy, PartialEq)]
enum LockCode {
    Mutex,
    ReadWriteLock,
    /// Other code of glibc, which does not export the slow paths of its robust mutexes.
    Glibc,
    Other,
}

/// The lock that an owner's word belongs to.
#[derive(Clone, Copy)]
struct OwnedLock {
    address: u64,
    /// The word is a runtime's, and holds something else than a thread's id.
    is_runtimes: bool,
}

#[derive(Default)]
pub struct Locks {
    names: FxHashMap<(Pid, u64), Option<Text>>,
    code: FxHashMap<(Pid, u64), LockCode>,
    words: FxHashMap<LockWord, OwnedLock>,
}

/// The global variable that `address` is in, with the offset if there is one.
pub fn variable_at(space: &AddressSpace, address: u64) -> Option<Text> {
    let (binary, linked) = space.data_at(address)?;
    let (name, range) = binary.variable(linked)?;
    Some(if range.start == linked { name } else { format!("{name}+{:#x}", linked - range.start).into() })
}

fn lock_code(space: &AddressSpace, pc: u64) -> Option<LockCode> {
    let (region, location) = space.locate(pc, false)?;
    let binary = region.binary()?;
    let is_glibc =
        ["libc.so.6", "libc-2.", "libpthread"].iter().any(|name| binary.file_name().starts_with(name));
    // Reading the symbols of a large program takes long, and only a static one has the C library in it.
    if !is_glibc && !binary.is_static() {
        return None;
    }
    let name = match binary.symbol(location.address()?) {
        Symbol::Named(chain) => chain.into_iter().next()?.0,
        Symbol::Unnamed(_) => Text::default(),
    };
    if name.contains("pthread_mutex_") {
        Some(LockCode::Mutex)
    } else if name.contains("pthread_rwlock_") {
        Some(LockCode::ReadWriteLock)
    } else {
        is_glibc.then_some(LockCode::Glibc)
    }
}

impl Locks {
    /// Whether a wait that fits `pattern` is really for such a lock, by the program counters of its `innermost`
    /// frames. Rust's mutex, for one, waits as glibc's does and records no owner.
    fn confirms(&mut self, process: &ProcessImage, pattern: FutexPattern, innermost: &[u64]) -> bool {
        let mut code_at = |&pc: &u64| {
            let known = self.code.entry((process.pid, pc));
            *known.or_insert_with(|| lock_code(&process.space, pc).unwrap_or(LockCode::Other))
        };
        let code = Vec::from_iter(innermost.iter().map(&mut code_at));
        match pattern {
            FutexPattern::Mutex => code.contains(&LockCode::Mutex),
            FutexPattern::ReadWriteLock => code.contains(&LockCode::ReadWriteLock),
            FutexPattern::RobustMutex => code.first() == Some(&LockCode::Glibc) && innermost.len() > 1,
            FutexPattern::PriorityInheritance => true,
        }
    }

    fn forget_if_full(&mut self) {
        if self.names.len() + self.code.len() + self.words.len() > 3 * MAX_KNOWN {
            *self = Self::default();
        }
    }

    /// The lock that has this futex.
    pub fn of_futex(
        &mut self,
        pid: Pid,
        process: Option<&ProcessImage>,
        futex: u64,
        pattern: Option<FutexPattern>,
        innermost: &[u64],
    ) -> Lock {
        self.forget_if_full();
        let mut lock = Lock { pid, address: futex, name: None, kind: LockKind::Futex };
        let Some(process) = process else { return lock };
        if let Some(pattern) = pattern {
            let word = LockWord { pid, address: pattern.owner_word(futex) };
            if self.confirms(process, pattern, innermost) {
                lock.address = pattern.lock(futex);
                lock.kind = LockKind::Mutex;
                self.words.insert(word, OwnedLock { address: lock.address, is_runtimes: false });
            } else if innermost.len() > 1 {
                // Another kind of lock may have taken the place of one that was freed.
                self.words.remove(&word);
            }
        }
        let name = self.names.entry((pid, lock.address));
        lock.name = name.or_insert_with(|| variable_at(&process.space, lock.address)).clone();
        lock
    }

    /// From now on, the readings of `word` are for the runtime's lock at `address`.
    pub fn add_runtimes(&mut self, word: LockWord, address: u64) {
        self.forget_if_full();
        self.words.insert(word, OwnedLock { address, is_runtimes: true });
    }

    /// The owners that these readings show. A word that belongs to no known lock is left out.
    pub fn owners(&self, processes: &mut Processes, readings: &[(LockWord, u64)]) -> Vec<LockOwner> {
        let mut owners = Vec::new();
        for &(word, value) in readings {
            let Some((lock, process)) = self.words.get(&word).zip(processes.get_mut(word.pid)) else {
                continue;
            };
            let own_id = match &mut process.link {
                Some(link) if lock.is_runtimes => {
                    link.reader().and_then(|reader| reader.lock_owner(lock.address, value))
                }
                _ => FutexPattern::owner(value).filter(|_| !lock.is_runtimes),
            };
            let owner = own_id.and_then(|own_id| process.ids.ours(own_id));
            owners.push(LockOwner { pid: word.pid, address: lock.address, owner });
        }
        owners
    }
}
