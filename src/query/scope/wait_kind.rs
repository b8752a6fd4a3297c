//! Tells an idle wait from a wait in the middle of work, by the functions on its stack and by what it is for.

use crate::model::{Entry, Flags, Function, IoOperation, LockKind, Origin, Recording, StackId, WaitReason};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitKind {
    /// The thread waits for a lock that another thread holds.
    Contended,
    /// The thread waits for work, a connection or another thread's end.
    Idle,
    /// The thread waits as an idle one would, but while it handles a request.
    InRequest,
    Other,
}

/// Only this many of the innermost user-mode functions are examined for locks and conditions.
const DEPTH: usize = 16;
#[rustfmt::skip]
const MUTEXES: [&str; 16] = [
    "mutex_lock", "mutex_timedlock", "mutex_clocklock", "lll_lock", "rwlock_", "_contended", "lock_slow", "lock_exclusive_slow",
    "lock_shared_slow", "Mutex::lock", "Mutex>::lock", "ObjectMonitor::enter", "ReentrantLock.lock", "ReadWriteLock", "take_gil", "runtime.lock",
];
#[rustfmt::skip]
const CONDITIONS: [&str; 17] = [
    "cond_wait", "cond_timedwait", "cond_clockwait", "Condvar", "condvar", "condition_variable", "park", "Park", "sem_wait", "sem_timedwait",
    "sem_clockwait", "barrier_wait", "notesleep", "notetsleep", "_join", "clockjoin", "gomp_barrier",
];
/// How the functions end through which well-known servers handle a request: those of PostgreSQL, of Python's and
/// Java's web servers, and of PHP.
#[rustfmt::skip]
const HANDLERS: [&str; 12] = [
    "PortalRun", "ProcSleep", "CommitTransactionCommand", "LWLockAcquire", "LWLockAcquireOrWait",
    "wsgi_app", "get_response", "run_wsgi", "HttpServlet.service", ".doFilter", "ServerCallListener.onHalfClose",
    "php_execute_script",
];
/// Any other function handles a request if its name ends in one of these verbs and one of these nouns.
const HANDLER_VERBS: [&str; 5] = ["handle", "process", "serve", "dispatch", "execute"];
const HANDLER_NOUNS: [&str; 4] = ["request", "query", "command", "statement"];

fn is_handler(function: &Function) -> bool {
    // A script's function has its file after its name.
    let name = function.name.split(" (").next().unwrap_or_default();
    let plain = name.replace('_', "").to_ascii_lowercase();
    let mut before_noun = HANDLER_NOUNS.iter().filter_map(|noun| plain.strip_suffix(noun));
    HANDLERS.iter().any(|handler| name.ends_with(handler))
        || before_noun.any(|rest| HANDLER_VERBS.iter().any(|verb| rest.ends_with(verb)))
}

/// What the stack of a wait says by itself.
#[derive(Clone, Copy)]
pub struct WaitSite {
    reason: Option<WaitReason>,
    /// The kind, by the innermost functions alone.
    kind: WaitKind,
    pub is_beneath_handler: bool,
}

impl WaitSite {
    pub fn of(recording: &Recording, stack: StackId) -> Self {
        let functions = || recording.functions_of(stack).map(|function| &recording.functions[function]);
        let user =
            || functions().filter(|function| !matches!(function.origin, Origin::Kernel | Origin::Marker));
        let has = |parts: &[&str]| {
            user().take(DEPTH).any(|function| parts.iter().any(|part| function.name.contains(part)))
        };
        let reason = recording.reason(stack);
        let is_accept =
            |function: &Function| function.origin != Origin::Marker && function.name.contains("accept");
        let kind = match reason {
            Some(WaitReason::Poll | WaitReason::Child) => WaitKind::Idle,
            Some(WaitReason::Network) if functions().take(DEPTH).any(is_accept) => WaitKind::Idle,
            Some(WaitReason::Lock) if has(&MUTEXES) => WaitKind::Contended,
            Some(WaitReason::Lock) if has(&CONDITIONS) => WaitKind::Idle,
            _ => WaitKind::Other,
        };
        Self { reason, kind, is_beneath_handler: reason != Some(WaitReason::Cpu) && user().any(is_handler) }
    }

    /// The kind of a wait that has this stack.
    pub fn kind(self, recording: &Recording, wait: &Entry) -> WaitKind {
        let labels = recording.labels(wait.labels);
        // A runtime's lock is made of conditions, and its waiters only look idle.
        let has_owner = labels.lock.is_some_and(|lock| recording.locks[lock].kind != LockKind::Futex);
        if has_owner || wait.flags.contains(Flags::DEADLOCKED) {
            return WaitKind::Contended;
        }
        let endpoint = labels.endpoint.map(|endpoint| &recording.endpoints[endpoint]);
        match endpoint {
            Some(endpoint) if endpoint.brings_work() => {
                let reads_body = self.is_beneath_handler
                    && self.reason == Some(WaitReason::Network)
                    && endpoint.operation == IoOperation::Read;
                if reads_body { WaitKind::Other } else { WaitKind::Idle }
            }
            Some(_) => WaitKind::Other,
            None if self.kind == WaitKind::Idle
                && (self.is_beneath_handler || wait.flags.contains(Flags::IN_REQUEST)) =>
            {
                WaitKind::InRequest
            }
            None => self.kind,
        }
    }
}
