//! The line of each function that has the most time.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::model::{Function, Id, SourceLine};
use crate::query::Scope;

#[derive(Default)]
struct Weights {
    own: f64,
    total: f64,
}

/// Where each function runs most or, if it was never seen running, where it makes its heaviest call.
pub fn busiest_lines(scope: &Scope) -> FxHashMap<Function, SourceLine> {
    let recording = scope.recording;
    if !recording.has_code() {
        return FxHashMap::default();
    }
    // Own and total weight by stack. Callers have lower ids, so one pass downwards adds them up.
    let mut weights = FxHashMap::<_, Weights>::default();
    for (entry, weight) in scope.entries(scope.series) {
        let sums = weights.entry(scope.visible_tip(entry.stack)).or_default();
        sums.own += weight;
        sums.total += weight;
    }
    let mut weights = BTreeMap::from_iter(weights);
    let mut lines = FxHashMap::<_, Weights>::default();
    while let Some((stack, Weights { own, total })) = weights.pop_last() {
        let node = recording.stacks[stack];
        if let Some(caller) = node.caller {
            weights.entry(caller).or_default().total += total;
        }
        let frame = &recording.frames[node.frame];
        for (depth, (function, line)) in frame.functions.iter().zip(frame.lines.iter()).enumerate() {
            let Some(line) = line else { continue };
            let sums = lines.entry((function.index(), line)).or_default();
            sums.own += if depth + 1 == frame.functions.len() { own } else { 0.0 };
            sums.total += total;
        }
    }
    let mut lines: Vec<_> = lines.into_iter().collect();
    lines.sort_by(|(a, a_sums), (b, b_sums)| {
        a_sums.own.total_cmp(&b_sums.own).then(a_sums.total.total_cmp(&b_sums.total)).then(a.cmp(b))
    });
    // The heaviest comes last, and so is the one that stays.
    lines
        .into_iter()
        .map(|((function, line), _)| (recording.functions[Id::from_index(function)].clone(), line.clone()))
        .collect()
}
