//! Findings about waits for files and for other servers.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::waits::{MIN_WAIT, WaitFacts, heaviest_author, waits};
use super::{RuleMatch, percent};
use crate::model::{
    Endpoint, EndpointKind, Entry, Format, Function, Id, IoOperation, SeriesId, Stat, TaskId, Unit,
    WaitReason,
};
use crate::query::{Scope, WaitKind, blocked_by, share};

/// The waits must last this percentage of one thread's time, and be this percentage of them and the CPU time together.
const MIN_OF_THREAD: f64 = 20.0;
const MIN_IMPACT: f64 = 40.0;
/// Without the threads that they hold up, they must last this percentage of one thread's time.
const MIN_DIRECT: f64 = 5.0;
/// A thread that wakes less often than this many times a second only keeps watch on its peer.
const MIN_REPLY_RATE: f64 = 1.0;
const SYNC_CALLS: [&str; 2] = ["fsync", "fdatasync"];

fn endpoint<'a>(scope: &Scope<'a>, entry: &Entry) -> Option<&'a Endpoint> {
    scope.recording.labels(entry.labels).endpoint.map(|id| &scope.recording.endpoints[id])
}

/// The waits for one name and operation.
struct EndpointWaits {
    name: String,
    operation: IoOperation,
    waited: f64,
    waits: Vec<(Entry, f64)>,
}

/// Groups `waits` by the `name` of their endpoints, and gives the group with the longest wait.
fn longest(
    scope: &Scope,
    waits: &[(Entry, f64)],
    name: impl Fn(&Endpoint) -> String,
) -> Option<EndpointWaits> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (entry, weight) in waits {
        let Some(endpoint) = endpoint(scope, entry) else { continue };
        groups.entry((name(endpoint), endpoint.operation)).or_default().push((*entry, *weight));
    }
    let groups = groups.into_iter().map(|((name, operation), waits)| EndpointWaits {
        name,
        operation,
        waited: waits.iter().map(|wait| wait.1).sum(),
        waits,
    });
    groups.max_by(|a, b| a.waited.total_cmp(&b.waited))
}

/// How much it matters that threads have `waited` so long, if that is enough for a finding. The threads that were
/// `held_up` by them in turn count too.
fn impact(scope: &Scope, waited: f64, held_up: f64) -> Option<f64> {
    let length = scope.length().0 as f64;
    let all = waited + held_up;
    let impact = share(all, all + scope.usage().cpu() as f64);
    let is_enough = waited >= MIN_WAIT
        && share(waited, length) >= MIN_DIRECT
        && share(all, length) >= MIN_OF_THREAD
        && impact >= MIN_IMPACT;
    is_enough.then_some(impact)
}

/// The time that goes to a sync besides its wait for the disk. On a fast disk that is most of it.
#[derive(Default)]
struct SyncCost {
    /// The call runs in the kernel, or waits for a CPU.
    in_call: f64,
    /// Other threads wait for a lock in the function that makes the call, as they do for a group commit.
    queued_behind: f64,
}

impl SyncCost {
    fn of(scope: &Scope, caller: &Function) -> Self {
        let recording = scope.recording;
        let functions =
            |entry: &Entry| recording.functions_of(entry.stack).map(|id| &recording.functions[id]);
        let is_in_call = |entry: &Entry| functions(entry).any(|it| SYNC_CALLS.contains(&&*it.name));
        let is_for = |entry: &Entry, reason| recording.reason(entry.stack) == Some(reason);
        let sum = |is_wanted: &dyn Fn(&Entry) -> bool| {
            waits(scope, is_wanted).iter().map(|wait| wait.1).sum::<f64>()
        };
        let samples = scope.entries(SeriesId::PRIMARY).filter(|_| scope.unit() == Unit::Nanoseconds);
        let running: f64 = samples.filter(|(entry, _)| is_in_call(entry)).map(|(_, weight)| weight).sum();
        Self {
            in_call: running + sum(&|entry| is_for(entry, WaitReason::Cpu) && is_in_call(entry)),
            queued_behind: sum(&|entry| {
                is_for(entry, WaitReason::Lock)
                    && scope.wait_kind(entry) != WaitKind::Idle
                    && functions(entry).any(|function| function == caller)
            }),
        }
    }
}

fn each_second(scope: &Scope, waited: f64) -> String {
    format!("~{} a second", Format::Time.show(waited / scope.length().seconds()))
}

pub fn disk(facts: &WaitFacts) -> Option<RuleMatch> {
    let scope = facts.scope;
    let waits = waits(scope, |entry| scope.recording.reason(entry.stack) == Some(WaitReason::Disk));
    let total: f64 = waits.iter().map(|wait| wait.1).sum();
    // A log goes from one file to the next.
    let folder = |endpoint: &Endpoint| {
        format!("the files in {}/", endpoint.name.rsplit_once('/').unwrap_or_default().0)
    };
    let is_main = |group: &EndpointWaits| group.waited * 3.0 >= total;
    let file = longest(scope, &waits, |endpoint| endpoint.name.to_string()).filter(is_main);
    let worst = file.or_else(|| longest(scope, &waits, folder).filter(is_main));
    let advice = match worst.as_ref().map(|worst| worst.operation) {
        Some(IoOperation::Sync) => "Try fewer and larger commits, or a disk that flushes faster.",
        Some(IoOperation::Write) => "Try writing less, or a faster disk.",
        _ => "Try reading less, more memory for the page cache, or a faster disk.",
    };
    let function = heaviest_author(scope, worst.as_ref().map_or(&waits, |worst| &worst.waits));
    let is_sync = worst.as_ref().is_some_and(|worst| worst.operation == IoOperation::Sync);
    let sync =
        function.as_ref().filter(|_| is_sync).map(|caller| SyncCost::of(scope, caller)).unwrap_or_default();
    let held_up = blocked_by(scope, WaitReason::Disk).max(sync.queued_behind);
    let impact = impact(scope, total + sync.in_call, held_up)?;
    let detail = worst.map(|EndpointWaits { name, operation, waited, .. }| {
        let mut detail =
            format!("~{} of that is in {} of {name}.", percent(share(waited, total)), operation.name());
        if sync.in_call + held_up > total {
            let whole = each_second(scope, total + sync.in_call + held_up);
            detail +=
                &format!(" With the rest of those calls and the threads that wait for them, it is {whole}.");
        }
        detail
    });
    Some(RuleMatch {
        impact,
        function,
        evidence: format!("Threads wait for the disk {}", each_second(scope, total)),
        detail,
        advice: advice.into(),
        ..RuleMatch::default()
    })
}

/// The threads whose waits for a peer hold up the target's work. Others only listen to it, as a subscriber does.
fn callers(scope: &Scope, waits: &[(Entry, f64)]) -> FxHashSet<TaskId> {
    let recording = scope.recording;
    let serves = |entry: &Entry| {
        scope.is_beneath_handler(entry.stack) || endpoint(scope, entry).is_some_and(Endpoint::brings_work)
    };
    let all = scope.waiting().map(|all| all.hiding_idle(false));
    let serving = all.iter().flat_map(|all| all.entries(all.series)).filter(|(entry, _)| serves(entry));
    let serving = FxHashSet::from_iter(serving.map(|(entry, _)| entry.task));
    let has_handlers = waits.iter().any(|(entry, _)| serving.contains(&entry.task));
    let is_caller = |task: &TaskId| {
        if has_handlers {
            return serving.contains(task);
        }
        let wakes =
            scope.usages()[task.index()][Stat::Switches] as f64 >= MIN_REPLY_RATE * scope.length().seconds();
        let pid = recording.tasks[*task].pid;
        wakes || recording.tasks[*task].key.tid == pid.main_thread()
    };
    waits.iter().map(|(entry, _)| entry.task).filter(is_caller).collect()
}

pub fn network(facts: &WaitFacts) -> Option<RuleMatch> {
    let scope = facts.scope;
    let mut waits =
        waits(scope, |entry| endpoint(scope, entry).is_some_and(|it| it.kind == EndpointKind::Peer));
    if waits.is_empty() {
        return None;
    }
    let callers = callers(scope, &waits);
    waits.retain(|(entry, _)| callers.contains(&entry.task));
    let worst = longest(scope, &waits, |endpoint| endpoint.name.to_string())?;
    let (doing, advice) = match worst.operation {
        IoOperation::Connect => {
            ("to connect to", "Check that it is up and accepts in time, or keep connections open.")
        }
        IoOperation::Write => {
            ("to send to", "It reads too slowly, or the link is full: profile it, or send less.")
        }
        _ => ("for replies from", "The time is spent there: profile that server, or call it less."),
    };
    Some(RuleMatch {
        impact: impact(scope, worst.waited, blocked_by(scope, WaitReason::Network))?,
        evidence: format!("Threads wait {} {doing} {}", each_second(scope, worst.waited), worst.name),
        function: heaviest_author(scope, &worst.waits),
        advice: advice.into(),
        ..RuleMatch::default()
    })
}
