//! The code that spins instead of waiting.

use crate::model::{Cause, SeriesId};
use crate::query::{Attribution, Contributor, Scope};

/// The functions with CPU time in spin loops and on atomics, according to the stall estimate, largest first.
pub fn spinners(scope: &Scope) -> Vec<(Cause, Contributor)> {
    let scope = scope.clone().showing(SeriesId::PRIMARY);
    let mut spinners = Vec::new();
    if !scope.is_cpu_time() {
        return spinners;
    }
    for cause in [Cause::Spin, Cause::Atomic] {
        let stalled = scope
            .weighed()
            .map(|(entry, _, stalls)| (entry.stack, stalls.time_of(cause)))
            .filter(|stack| stack.1 > 0.0);
        spinners.extend(
            Attribution::of_stacks(scope.recording, stalled)
                .ranked(scope.recording)
                .into_iter()
                .map(|contributor| (cause, contributor)),
        );
    }
    spinners.sort_by(|a, b| b.1.weight.total_cmp(&a.1.weight));
    spinners
}
