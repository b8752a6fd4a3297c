//! Findings about the data that threads wait for: too much of it, or a cache line that they pass around.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::facts::Facts;
use super::{RuleMatch, percent, stalls};
use crate::model::{Caches, Cause, Format, FrameId};
use crate::query::{SharedOffset, StalledData, share, shared_lines, stalled_data};

/// The threshold for memory stalls, in percent of a pool's user time.
const MEMORY_BOUND: f64 = 40.0;
/// The threshold for false sharing, in percent of all CPU time.
const FALSELY_SHARED: f64 = 10.0;
/// Half of the memory stalls must be at no more than this many instructions. A large program that stalls a little
/// everywhere has nothing in particular to change.
const HOT_LOADS: usize = 20;
/// A finding names no more offsets than this.
const OFFSETS: usize = 4;

/// A sentence on how much data `subject` ranges over, and the cache that this exceeds. The first of `data` has the
/// longest stall.
fn range(subject: &str, data: &[&StalledData], caches: Caches) -> String {
    let description = data[0].description();
    // The heap may be several mappings.
    let parts = data
        .iter()
        .filter(|it| it.description() == description && it.object.program == data[0].object.program);
    let Some(touched) = parts.filter_map(|part| part.touched).reduce(u64::saturating_add) else {
        return format!("{subject} waits for {description}.");
    };
    let size = |bytes: u64| Format::Bytes.show(bytes as f64);
    let cache = match caches {
        Caches { last: Some(last), .. } if touched > last => format!("; the last cache holds {}", size(last)),
        Caches { core: Some(core), .. } => format!("; the core's own cache holds {}", size(core)),
        _ => String::new(),
    };
    format!("{subject} ranges over ~{} of {description}{cache}.", size(touched))
}

fn is_at_few_instructions(facts: &Facts) -> bool {
    let mut waits = FxHashMap::<FrameId, f64>::default();
    for (entry, stalls) in facts.scope.stalls() {
        *waits.entry(facts.scope.recording.stacks[entry.stack].frame).or_default() +=
            stalls.time_of(Cause::Memory);
    }
    let hottest: f64 = waits.values().sorted_by(|a, b| b.total_cmp(a)).take(HOT_LOADS).sum();
    hottest >= waits.values().sum::<f64>() / 2.0
}

pub fn memory(facts: &Facts) -> Option<RuleMatch> {
    let advice = "Try smaller or contiguous data, and fewer pointers to follow.";
    let mut matched = stalls::stalled(facts, Cause::Memory, MEMORY_BOUND, "for memory", advice)
        .filter(|_| is_at_few_instructions(facts))?;
    let all = stalled_data(facts.scope);
    // The function that is responsible may only call the one that waits.
    let waiters = || all.iter().flat_map(|data| &data.waiters);
    let responsible = waiters().find(|waiter| Some(&waiter.function) == matched.function.as_ref());
    let Some(waiter) = responsible.or_else(|| waiters().next()) else { return Some(matched) };
    let wait_for = |data: &StalledData| {
        data.waiters.iter().find(|other| other.function == waiter.function).map(|waiter| waiter.stall)
    };
    let waits = all.iter().filter_map(|data| Some((data, wait_for(data)?)));
    let data = Vec::from_iter(waits.sorted_by(|a, b| b.1.total_cmp(&a.1)).map(|(data, _)| data));
    let named =
        Some(&waiter.function).filter(|function| function.unnamed.is_none()).or(matched.function.as_ref());
    let subject = &named.unwrap_or(&waiter.function).name.clone();
    let worst = data.first()?;
    if worst.shared > worst.stall / 2.0 {
        matched.detail =
            Some(format!("{subject} waits for {}, which other threads use too.", worst.description()));
        matched.advice = "Try a copy for each thread, or writing it less often.".into();
    } else {
        let caches = facts.scope.recording.meta.machine.caches.unwrap_or_default();
        matched.detail = Some(range(subject, &data, caches));
    }
    Some(matched)
}

/// Describes an access, as in `offset 8 (misses) is written at count.c:14`. `first` is the cache line's first
/// offset.
fn offset_use(offset: &SharedOffset, first: &SharedOffset) -> String {
    let variable = (offset.object != first.object).then(|| format!(" ({})", offset.object.name));
    let place = offset.waiters.first().map(|waiter| format!(" at {}", waiter.line_or_function()));
    let access = offset.access();
    format!(
        "offset {}{} is {access}{}",
        offset.offset,
        variable.unwrap_or_default(),
        place.unwrap_or_default()
    )
}

pub fn false_sharing(facts: &Facts) -> Option<RuleMatch> {
    let mut lines = shared_lines(facts.scope);
    lines.retain(|line| line.is_false);
    let stall: f64 = lines.iter().map(|line| line.stall).sum();
    let impact = share(stall / 100.0 * facts.rates.estimate.examined(), facts.tree.total());
    let (worst, others) = lines.split_first().filter(|_| impact >= FALSELY_SHARED)?;
    let subject = match others.len() {
        0 => format!("the cache line at {}", worst.name),
        _ => format!("{} cache lines such as {}", lines.len(), worst.name),
    };
    let first = worst.offsets.first()?;
    let uses = worst.offsets.iter().take(OFFSETS).map(|offset| offset_use(offset, first)).join("; ");
    let waiter = *worst.waiters().first()?;
    Some(RuleMatch {
        impact,
        function: Some(waiter.function.clone()),
        line: waiter.line.clone(),
        evidence: format!(
            "{} threads use different parts of {subject}, which takes ~{} of the time in user mode",
            worst.threads,
            percent(stall)
        ),
        detail: Some(format!("There, {uses}.")),
        advice: "Try giving each thread's part a cache line of its own, by aligning it to 64 bytes.".into(),
        ..RuleMatch::default()
    })
}
