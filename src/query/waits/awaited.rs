//! Ranks the locks, files, peers and threads that were waited for, each with its waiters and its holders.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{
    Basis, Endpoint, EndpointId, Entry, Flags, Function, LabelSet, Lock, LockId, LockKind, Nanos, Recording,
    SeriesId, StackId, TaskId, TaskKey, Text, WaitReason,
};
use crate::query::processes::ThreadNames;
use crate::query::{Attribution, Contributor, LabelFilter, Scope, WaitKind};

#[derive(Clone, Debug, PartialEq)]
pub enum Awaited {
    Lock(Lock),
    Endpoint(Endpoint),
    /// A thread that has ended waits which were for no lock or pipe, such as those for a database's row.
    Thread(TaskKey, Text),
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lock(lock) => lock.fmt(f),
            Self::Endpoint(endpoint) => endpoint.fmt(f),
            Self::Thread(key, name) => write!(f, "{} {name}", key.tid),
        }
    }
}

/// The time for which one thread held others up while it was in one function.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub thread: TaskKey,
    pub name: Text,
    pub doing: Contributor,
}

pub struct Contention {
    pub awaited: Awaited,
    /// The series that has these waits, and the filter that selects them there and among the holders.
    pub series: SeriesId,
    pub filter: LabelFilter,
    /// The kind of wait that took most of the time.
    pub wait_kind: WaitKind,
    /// The time waited, in nanoseconds summed over all threads or goroutines.
    pub waited: f64,
    /// This is 0 if goroutines did the waiting.
    pub threads: usize,
    /// Both are sorted by time, longest first. The holders add up to less than the wait if some are not known.
    pub waiters: Vec<Contributor>,
    pub holders: Vec<Holder>,
}

impl Contention {
    pub fn lock(&self) -> Option<&Lock> {
        if let Awaited::Lock(lock) = &self.awaited { Some(lock) } else { None }
    }

    pub fn endpoint(&self) -> Option<&Endpoint> {
        if let Awaited::Endpoint(endpoint) = &self.awaited { Some(endpoint) } else { None }
    }

    pub fn kind(&self) -> &'static str {
        match (&self.awaited, self.wait_kind) {
            (Awaited::Endpoint(endpoint), _) => endpoint.kind.name(),
            (Awaited::Thread(..), _) => "thread",
            (Awaited::Lock(Lock { kind: LockKind::Interpreter, .. }), _) => "interpreter",
            (Awaited::Lock(Lock { kind: LockKind::Monitor, .. }), _) => "monitor",
            (_, WaitKind::Contended) => "mutex",
            (_, WaitKind::Idle | WaitKind::InRequest) => "condition",
            (_, WaitKind::Other) => "futex",
        }
    }

    /// The kind, and for a file or a peer what was done with it, as in `disk fsync`.
    pub fn full_kind(&self) -> String {
        match self.endpoint() {
            Some(endpoint) => format!("{} {}", self.kind(), endpoint.operation.name()),
            None => self.kind().into(),
        }
    }

    pub fn main_waiter(&self) -> Option<&Function> {
        self.waiters.first().map(|waiter| &waiter.function)
    }

    /// What the holders did, whichever threads they were, longest first.
    pub fn holding_functions(&self) -> Vec<Contributor> {
        let mut functions = Vec::<Contributor>::new();
        for Holder { doing, .. } in &self.holders {
            match functions
                .iter_mut()
                .find(|known| (&known.function, known.reason) == (&doing.function, doing.reason))
            {
                Some(known) => known.weight += doing.weight,
                None => functions.push(doing.clone()),
            }
        }
        functions.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        functions
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Lock(LockId),
    Endpoint(EndpointId),
    Thread(TaskKey),
}

impl Key {
    fn of(labels: LabelSet) -> Option<Self> {
        labels
            .lock
            .map(Self::Lock)
            .or(labels.endpoint.map(Self::Endpoint))
            .or(labels.blocker.map(Self::Thread))
    }
}

/// The waits for one lock, endpoint or thread.
#[derive(Default)]
struct Sums {
    stacks: FxHashMap<StackId, f64>,
    /// The time in each [`WaitKind`].
    kinds: BTreeMap<WaitKind, f64>,
    tasks: FxHashSet<TaskId>,
    holder_stacks: BTreeMap<TaskKey, Vec<(StackId, f64)>>,
}

impl Sums {
    fn add(&mut self, entry: &Entry, kind: WaitKind, weight: f64) {
        *self.stacks.entry(entry.stack).or_default() += weight;
        *self.kinds.entry(kind).or_default() += weight;
    }
}

fn sums(scope: &Scope) -> BTreeMap<Key, Sums> {
    let recording = scope.recording;
    let mut all = BTreeMap::<Key, Sums>::new();
    for (entry, weight) in scope.entries(scope.series) {
        let Some(key) = Key::of(recording.labels(entry.labels)) else { continue };
        let kind = scope.wait_kind(&entry);
        // Nobody holds up a thread that waits for work.
        if !(matches!(key, Key::Thread(_)) && kind == WaitKind::Idle) {
            let sums = all.entry(key).or_default();
            sums.add(&entry, kind, weight);
            sums.tasks.insert(entry.task);
        }
    }
    // The weights of a level are multiplied by milliseconds.
    for entry in
        recording.series_of(Basis::Goroutines).into_iter().flat_map(|series| scope.stored_entries(series))
    {
        if let Some(key) = Key::of(recording.labels(entry.labels)) {
            all.entry(key).or_default().add(
                &entry,
                WaitKind::Contended,
                Nanos::millis(1).0 as f64 * entry.weight as f64,
            );
        }
    }
    for (entry, weight) in
        recording.series_of(Basis::Holders).into_iter().flat_map(|series| scope.entries(series))
    {
        let labels = recording.labels(entry.labels);
        let Some((key, holder)) = Key::of(labels).zip(labels.blocker) else { continue };
        if let Some(sums) =
            all.get_mut(&key).filter(|_| key != Key::Thread(holder) || !entry.flags.contains(Flags::IDLE))
        {
            sums.holder_stacks.entry(holder).or_default().push((entry.stack, weight));
        }
    }
    all
}

fn holders(
    recording: &Recording,
    names: &ThreadNames,
    stacks: BTreeMap<TaskKey, Vec<(StackId, f64)>>,
) -> Vec<Holder> {
    let mut holders = Vec::new();
    for (thread, stacks) in stacks {
        let name = names.of_key(thread);
        let ranked = Attribution::of_stacks(recording, stacks).ranked(recording);
        holders.extend(ranked.into_iter().map(|doing| Holder { thread, name: name.clone(), doing }));
    }
    holders.sort_by(|a, b| b.doing.weight.total_cmp(&a.doing.weight));
    holders
}

/// All that was waited for, longest first. What idle threads wait for comes last.
pub fn awaited(scope: &Scope) -> Vec<Contention> {
    let Some(scope) = scope.waiting() else { return Vec::new() };
    let recording = scope.recording;
    let names = ThreadNames::of(&scope);
    let mut all = Vec::new();
    for (key, sums) in sums(&scope) {
        let (awaited, filter) = match key {
            Key::Lock(id) => (Awaited::Lock(recording.locks[id].clone()), LabelFilter::Lock(id)),
            Key::Endpoint(id) => {
                (Awaited::Endpoint(recording.endpoints[id].clone()), LabelFilter::Endpoint(id))
            }
            Key::Thread(thread) => {
                (Awaited::Thread(thread, names.of_key(thread)), LabelFilter::Thread(thread))
            }
        };
        let holders = holders(recording, &names, sums.holder_stacks);
        let mut waited = sums.kinds.values().sum::<f64>();
        if let Key::Thread(_) = key {
            // Only the last part of a wait has its waker's label, but all of it is charged to that thread.
            waited = waited.max(holders.iter().map(|holder| holder.doing.weight).sum());
        }
        let goroutines = recording.series_of(Basis::Goroutines).filter(|_| sums.tasks.is_empty());
        all.push(Contention {
            awaited,
            series: goroutines.unwrap_or(scope.series),
            filter,
            wait_kind: sums
                .kinds
                .iter()
                .max_by(|a, b| a.1.total_cmp(b.1))
                .map_or(WaitKind::Other, |most| *most.0),
            waited,
            threads: sums.tasks.len(),
            waiters: Attribution::of_stacks(recording, sums.stacks).ranked(recording),
            holders,
        });
    }
    let is_idle = |contention: &Contention| contention.wait_kind == WaitKind::Idle;
    all.sort_by(|a, b| is_idle(a).cmp(&is_idle(b)).then(b.waited.total_cmp(&a.waited)));
    all
}

/// The time that was spent waiting for threads which were themselves blocked for `reason`, at the end of their chain.
pub fn blocked_by(scope: &Scope, reason: WaitReason) -> f64 {
    let entries =
        scope.recording.series_of(Basis::Blockers).into_iter().flat_map(|series| scope.entries(series));
    let is_wanted = |entry: &Entry| {
        !entry.flags.contains(Flags::IDLE) && scope.recording.reason(entry.stack) == Some(reason)
    };
    entries.filter(|(entry, _)| is_wanted(entry)).map(|(_, weight)| weight).sum()
}
