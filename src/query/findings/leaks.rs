//! Findings about memory and goroutines that keep growing.

use rustc_hash::FxHashMap;

use super::RuleMatch;
use super::waits::WaitFacts;
use crate::model::{Basis, Coverage, Format, Function, Series, Tracer};
use crate::query::{Attribution, Group, Scope, author, goroutine_count, goroutine_growth, processes, share};

const MIN_BYTES: f64 = 8.0 * 1024.0 * 1024.0;
/// Growth by less than this percentage of the size may be a heap that is finding its size.
const MIN_PERCENT: f64 = 2.0;
/// A tracer that is over its budget makes about this many bursts a second.
const BURSTS_PER_SECOND: f64 = 5.0;
const MIN_GOROUTINES: f64 = 100.0;
/// A leak slows nothing down yet, so it ranks below whatever takes this percentage of the time.
const SUSPECTED_IMPACT: f64 = 10.0;
const NAMED_IMPACT: f64 = 60.0;

/// The function that holds most of the unfreed bytes, if those would be a good part of the `growth` in a second,
/// or in one burst if the tracer had to pause.
fn leaking_function(scope: &Scope, growth: f64) -> Option<(Function, f64)> {
    let unfreed = scope.clone().showing(scope.recording.series_of(Basis::Unfreed)?);
    let most = Attribution::of(&unfreed).ranked(scope.recording).into_iter().next()?;
    let Coverage { traced, wanted, .. } = scope.duty_cycle(Tracer::Allocations).total;
    let seconds = if traced < wanted { traced.seconds() / wanted.seconds() / BURSTS_PER_SECOND } else { 1.0 };
    (most.weight * 2.0 >= unfreed.total() && most.weight * 4.0 >= growth * seconds)
        .then_some((most.function, most.weight))
}

pub fn memory(facts: &WaitFacts) -> Option<RuleMatch> {
    let scope = facts.scope;
    let growing = processes(scope).into_iter().filter(|process| {
        let memory = &process.anonymous;
        let increase = memory.increase();
        !process.has_ended
            && memory.is_steady()
            && increase >= MIN_BYTES
            && share(increase, memory.last()) >= MIN_PERCENT
    });
    let process = growing.max_by(|a, b| a.anonymous.increase().total_cmp(&b.anonymous.increase()))?;
    let rate = process.anonymous.per_second().value()?;
    let of_process = scope.clone().only(Some(&Group::Process(process.pid)));
    let holder = leaking_function(&of_process, rate);
    let advice = match scope.unfreed_notice() {
        _ if holder.is_some() => "Free those blocks, or bound whatever keeps them.".into(),
        _ if scope.recording.series_named(Series::ALLOCATED).is_none() => {
            "If it should not, --alloc shows which native allocations are never freed.".into()
        }
        Some(notice) => format!("What holds it cannot be told, since {notice}."),
        None if scope.duty_cycle(Tracer::Allocations).total.kept > 0 => {
            "No one function's native allocations explain that; see the unfreed flame.".into()
        }
        None => "It does not come from the native allocator.".into(),
    };
    Some(RuleMatch {
        impact: if holder.is_some() { NAMED_IMPACT } else { SUSPECTED_IMPACT },
        evidence: format!(
            "The memory of {} ({}) has grown steadily for {}, by {} a second",
            process.name,
            process.pid,
            Format::Time.show(process.anonymous.span().0 as f64),
            Format::Bytes.show(rate)
        ),
        detail: holder
            .as_ref()
            .map(|(_, bytes)| format!("At least {} from there are not freed.", Format::Bytes.show(*bytes))),
        function: holder.map(|(function, _)| function),
        advice,
        ..RuleMatch::default()
    })
}

pub fn goroutines(facts: &WaitFacts) -> Option<RuleMatch> {
    let scope = facts.scope;
    let recording = scope.recording;
    let count =
        goroutine_count(scope).filter(|count| count.is_steady() && count.increase() >= MIN_GOROUTINES)?;
    let at_end = scope.clone().showing(recording.series_of(Basis::Goroutines)?);
    let mut stacks = FxHashMap::<_, f64>::default();
    for (entry, weight) in at_end.entries(at_end.series) {
        *stacks.entry(entry.stack).or_default() += weight;
    }
    // A leak need not be the largest group, but it is one of them.
    let mut stacks = Vec::from_iter(stacks);
    stacks.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let increase = |&(stack, _): &(_, f64)| {
        Some((stack, goroutine_growth(scope, |entry| entry.stack == stack)?.increase()))
    };
    let fastest = stacks.iter().take(8).filter_map(increase).max_by(|a, b| a.1.total_cmp(&b.1));
    let stack = fastest.filter(|(_, increase)| increase * 4.0 >= count.increase()).map(|(stack, _)| stack);
    Some(RuleMatch {
        impact: NAMED_IMPACT,
        function: stack.map(|stack| recording.functions[author(recording, stack)].clone()),
        evidence: format!(
            "Goroutines pile up: there are ~{}, and ~{} more each second",
            Format::Count.show(count.last().round()),
            Format::Count.show(count.per_second().value()?)
        ),
        detail: stack
            .map(|stack| format!("Those are in {}.", recording.functions[recording.chain(stack)[0]].name)),
        advice: "Give each a way to end, such as a context or a channel that is closed.".into(),
        ..RuleMatch::default()
    })
}
