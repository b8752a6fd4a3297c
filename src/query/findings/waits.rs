//! Findings about threads that are off the CPU. They apply however little the target runs.

use itertools::Itertools;

use super::{RuleMatch, percent};
use crate::model::{Entry, Format, Function, LockKind, Marker, Nanos, Origin, Span, Unnamed, WaitReason};
use crate::query::{Attribution, Contention, DeadlockedThread, Latency, Scope, awaited, deadlocks, share};

/// The finding needs this many nanoseconds of waiting.
pub const MIN_WAIT: f64 = 2e8;
/// Pauses matter if they take this percentage of the time, or if one is this long.
const PAUSED_SHARE: f64 = 10.0;
const LONG_PAUSE: Nanos = Nanos::millis(200);
/// An event loop that is blocked for this percentage of the time spoils the tail of its latency.
const BLOCKED_LOOP_SHARE: f64 = 3.0;

/// What the rules test that apply however little the target runs.
pub struct WaitFacts<'a> {
    pub scope: &'a Scope<'a>,
    pub awaited: Vec<Contention>,
    pub deadlocks: Vec<Vec<DeadlockedThread>>,
}

impl<'a> WaitFacts<'a> {
    pub fn of(scope: &'a Scope<'a>) -> Self {
        Self { scope, awaited: awaited(scope), deadlocks: deadlocks(scope) }
    }
}

pub fn gc_pauses(&WaitFacts { scope, .. }: &WaitFacts) -> Option<RuleMatch> {
    let whole = scope.clone().only(None);
    let pauses = Latency::Of(Span::GcPause).histogram(&whole);
    let total: f64 = pauses.buckets().map(|(length, count)| length.0 as f64 * count as f64).sum();
    let longest = pauses.percentile(100.0)?;
    let rows = whole.intervals.iter().flat_map(|interval| &interval.activity);
    let pausing = rows.filter(|(_, activity)| activity.timings.contains_key(&Span::GcPause));
    let processes = pausing.map(|&(task, _)| scope.recording.tasks[task].pid).sorted().dedup().count();
    let paused = share(total, scope.length().0 as f64 * processes as f64);
    let takes_long = paused >= PAUSED_SHARE && total >= MIN_WAIT;
    (takes_long || longest >= LONG_PAUSE).then(|| RuleMatch {
        impact: paused.max(PAUSED_SHARE),
        function: collection_cause(&whole),
        evidence: format!(
            "The collector has stopped the program {} of the time, for up to {} at once",
            percent(paused),
            Format::Time.show(longest.0 as f64)
        ),
        advice: "Try allocating less, keeping less alive, or a larger heap; for Java, also -XX:+UseZGC."
            .into(),
        ..RuleMatch::default()
    })
}

/// The waits of `scope` that `is_wanted` accepts, with their weights.
pub fn waits(scope: &Scope, is_wanted: impl Fn(&Entry) -> bool) -> Vec<(Entry, f64)> {
    let Some(scope) = scope.waiting() else { return Vec::new() };
    scope.entries(scope.series).filter(|(entry, _)| is_wanted(entry)).collect()
}

pub fn heaviest_author(scope: &Scope, waits: &[(Entry, f64)]) -> Option<Function> {
    let stacks = waits.iter().map(|(entry, weight)| (entry.stack, *weight));
    Some(Attribution::of_stacks(scope.recording, stacks).ranked(scope.recording).into_iter().next()?.function)
}

/// The function that waits most for collections which it has asked the JVM for, by allocating.
fn collection_cause(scope: &Scope) -> Option<Function> {
    let recording = scope.recording;
    let has_asked = |entry: &Entry| {
        recording.reason(entry.stack) == Some(WaitReason::Gc)
            && recording
                .functions_of(entry.stack)
                .any(|function| recording.functions[function].name.starts_with("VMThread::"))
    };
    heaviest_author(scope, &waits(scope, has_asked)).filter(|function| function.origin.is_managed())
}

/// A coroutine or a callback of asyncio makes a call that blocks, and so holds up all the others.
pub fn blocked_event_loop(&WaitFacts { scope, .. }: &WaitFacts) -> Option<RuleMatch> {
    let recording = scope.recording;
    let is_callback = |function: &Function| {
        function.origin == Origin::ManagedRuntime && function.name.ends_with("_run (events.py)")
    };
    let callback = recording.functions.iter().find(|(_, function)| is_callback(function))?.0;
    let is_blocking = |entry: &Entry| {
        let is_gil = recording
            .labels(entry.labels)
            .lock
            .is_some_and(|lock| recording.locks[lock].kind == LockKind::Interpreter);
        let is_its_own = !matches!(recording.reason(entry.stack), Some(WaitReason::Cpu | WaitReason::Other));
        is_its_own && !is_gil && recording.functions_of(entry.stack).any(|function| function == callback)
    };
    let mut blocking = waits(scope, is_blocking);
    let waited: f64 = blocking.iter().map(|(_, weight)| weight).sum();
    let impact = share(waited, scope.length().0 as f64);
    // Where the callback's own functions are missing, the nearest one would be whichever started the loop.
    blocking.retain(|(entry, _)| {
        let mut inside = recording.functions_of(entry.stack).take_while(|&function| function != callback);
        inside.all(|function| recording.functions[function].unnamed != Some(Unnamed::Marker(Marker::Missing)))
    });
    (waited >= MIN_WAIT && impact >= BLOCKED_LOOP_SHARE).then(|| RuleMatch {
        impact,
        function: heaviest_author(scope, &blocking),
        evidence: format!("The event loop is stuck in calls that block for ~{} of the time", percent(impact)),
        advice: "Try an asynchronous version of the call, or asyncio.to_thread.".into(),
        ..RuleMatch::default()
    })
}
