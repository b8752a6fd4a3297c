//! Compares the slow calls of a timed function with its ordinary calls.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{Figure, FunctionId, Histogram, LatencyBucket, Nanos, SeriesId, Span, Text, Tracer};
use crate::query::{
    Attribution, CallTree, Contributor, Durations, LabelFilter, Scope, author, own_functions, share, spans,
};

pub struct SlowCalls {
    series: SeriesId,
    /// Calls in this bucket and above count as slow.
    pub threshold: LatencyBucket,
    pub histogram: Histogram,
    /// The numbers of slow and of ordinary calls that were traced.
    pub slow: u64,
    pub ordinary: u64,
    /// Each function's time in the mean slow call and in the mean ordinary call, largest difference first.
    pub contributors: Vec<Contributor>,
}

/// The default threshold: p99, but at least twice the median.
fn tail(histogram: &Histogram) -> LatencyBucket {
    let [median, tail] = [50.0, 99.0].map(|percent| histogram.percentile(percent).unwrap_or_default());
    LatencyBucket::of(tail.max(median + median))
}

/// The functions that account for at least 1% of the time in `calls`.
fn common(calls: &Scope) -> FxHashSet<FunctionId> {
    let tree = CallTree::of(calls);
    let mut totals = FxHashMap::<_, f64>::default();
    for (function, node) in tree.nodes.iter().filter_map(|node| Some((node.function?, node))) {
        *totals.entry(function).or_default() += node.total;
    }
    totals.into_iter().filter(|total| total.1 * 100.0 >= tree.total()).map(|total| total.0).collect()
}

/// For each node of `tree`, by how many points its share is above that of the same stack in `baseline`.
pub fn growth(baseline: &CallTree, tree: &CallTree) -> Vec<f64> {
    let mut twins = vec![Some(CallTree::ROOT)];
    for (id, node) in tree.nodes.iter().enumerate().skip(1) {
        twins.push(node.parent().and_then(|parent| baseline.child(twins[parent]?, tree.function(id)?)));
    }
    let before =
        |twin: Option<usize>| twin.map_or(0.0, |twin| share(baseline.nodes[twin].total, baseline.total()));
    tree.nodes.iter().zip(twins).map(|(node, twin)| share(node.total, tree.total()) - before(twin)).collect()
}

impl SlowCalls {
    /// Returns `None` if `function` was never timed. Without a `threshold`, one is chosen from the histogram.
    pub fn of(scope: &Scope, function: &str, threshold: Option<LatencyBucket>) -> Option<Self> {
        let series = scope.recording.calls_of(function)?;
        let span = Span::Call(Text::new(function));
        let tracer = Tracer::Calls(Text::new(function));
        let durations = spans(scope, tracer.clone()).remove(&span);
        let scale = durations.as_ref().map_or(1.0, |all| all.scale);
        let is_exact =
            durations.as_ref().is_none_or(|all| matches!(all.percentile(50.0), Some(Figure::Measured(_))));
        let are_bounds = durations.as_ref().is_some_and(Durations::are_upper_bounds);
        // If calls are shorter than their probes, the tail consists of interrupts that hit the probes.
        let noise = if are_bounds {
            Nanos(scope.duty_cycle(tracer).cost_per_record().0.saturating_mul(100))
        } else {
            Nanos::ZERO
        };
        let histogram = durations.map(|durations| durations.histogram).unwrap_or_default();
        let threshold = threshold.unwrap_or_else(|| tail(&histogram).max(LatencyBucket::of(noise)));
        let slow = histogram
            .buckets()
            .filter(|bucket| LatencyBucket::of(bucket.0) >= threshold)
            .fold(0_u64, |sum, bucket| sum.saturating_add(bucket.1));
        let mut calls = Self {
            series,
            threshold,
            slow,
            ordinary: histogram.count() - slow,
            histogram,
            contributors: Vec::new(),
        };
        let common = common(&calls.ordinary_scope(scope.clone()));
        // Attribute a stack to the function where it leaves the ordinary path. That says more than a helper which
        // both paths call.
        let fork = |stack| {
            let own: Vec<_> = own_functions(scope.recording, stack).collect();
            let timed = own
                .iter()
                .rposition(|&id| scope.recording.functions[id].name.contains(function))
                .filter(|_| !common.is_empty());
            own[..timed.unwrap_or(0)]
                .iter()
                .rfind(|id| !common.contains(id))
                .copied()
                .unwrap_or_else(|| author(scope.recording, stack))
        };
        let mean = |part: Scope, count: u64, is_slow: bool| {
            let mut each = 1.0 / (count.max(1) as f64 * scale);
            // The samples in short calls are mostly in the probes, whose cost is not part of the durations.
            if are_bounds && !is_slow {
                each = 0.0;
            } else if !is_exact {
                let buckets = calls
                    .histogram
                    .buckets()
                    .filter(|bucket| (LatencyBucket::of(bucket.0) >= threshold) == is_slow);
                let total: f64 = buckets.map(|(duration, count)| duration.0 as f64 * count as f64).sum();
                each *= (total * scale / part.total()).min(1.0);
            }
            Attribution::by(&part, fork).scaled(each)
        };
        let usual = mean(calls.ordinary_scope(scope.clone()), calls.ordinary, false);
        calls.contributors =
            mean(calls.slow_scope(scope.clone()), slow, true).beyond(&usual, scope.recording);
        Some(calls)
    }

    pub fn least(&self) -> Nanos {
        self.threshold.least()
    }

    pub fn slow_scope<'a>(&self, scope: Scope<'a>) -> Scope<'a> {
        scope.showing(self.series).labelled(Some(LabelFilter::at_least(self.threshold)))
    }

    pub fn ordinary_scope<'a>(&self, scope: Scope<'a>) -> Scope<'a> {
        scope.showing(self.series).labelled(Some(LabelFilter::below(self.threshold)))
    }
}
