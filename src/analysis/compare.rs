//! Two scopes side by side. A is the baseline.

use std::collections::BTreeMap;

use super::{CallTree, Hot, Scope, Summary, share};
use crate::model::{Figure, Format, Function, Id, SeriesId};

/// A function's own share in each, in percent.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub function: Function,
    pub a: f64,
    pub b: f64,
}

pub struct Metric {
    pub name: &'static str,
    pub format: Format,
    pub a: Figure,
    pub b: Figure,
}

pub struct Comparison {
    /// Those that either side has.
    pub metrics: Vec<Metric>,
    /// The largest change first. Empty unless both sides have samples.
    pub functions: Vec<Change>,
    /// Of B.
    pub tree: CallTree,
    /// Of each of its nodes, against A.
    pub growth: Vec<f64>,
}

type Reading = fn(&Summary) -> Figure;

const METRICS: [(&str, Format, Reading); 9] = [
    ("CPU", Format::Percent, |summary| summary.rates.cpu.clone()),
    ("requests/s", Format::Count, |summary| summary.requests_per_second.clone()),
    ("request p50", Format::Time, |summary| summary.request_percentile(50.0)),
    ("request p99", Format::Time, |summary| summary.request_percentile(99.0)),
    ("IPC", Format::Ratio, |summary| summary.rates.ipc.clone()),
    ("stalled", Format::Percent, |summary| summary.rates.stalled.clone()),
    ("system", Format::Percent, |summary| summary.rates.system.clone()),
    ("queued", Format::Percent, |summary| summary.rates.queued.clone()),
    ("switches/s", Format::Count, |summary| summary.rates.switches.clone()),
];

impl Comparison {
    pub fn of(a: &Scope, b: &Scope) -> Self {
        let (before, after) = (Summary::of(a), Summary::of(b));
        // Stalls in different units say nothing about each other.
        let is_comparable = |name| name != "stalled" || before.rates.stall_unit == after.rates.stall_unit;
        let metrics = METRICS
            .into_iter()
            .filter(|metric| is_comparable(metric.0))
            .map(|(name, format, read)| Metric { name, format, a: read(&before), b: read(&after) });
        // The same event on both sides, or else CPU time.
        let name = b.recording.series.get(b.series.index()).map(|series| &series.name);
        let twin = a.recording.flames().find(|(_, series)| Some(&series.name) == name).map(|found| found.0);
        let series = twin.map_or([SeriesId::PRIMARY; 2], |twin| [twin, b.series]);
        let trees = [(a, series[0]), (b, series[1])]
            .map(|(scope, series)| CallTree::of(&scope.clone().showing(series)));
        let mut shares = BTreeMap::<Function, [f64; 2]>::new();
        for (side, tree) in trees.iter().enumerate().filter(|_| trees.iter().all(|tree| tree.total() > 0.0)) {
            for hot in Hot::of(tree).functions.into_iter().filter(|hot| hot.own > 0.0) {
                shares.entry(hot.function).or_default()[side] += hot.own;
            }
        }
        let mut functions: Vec<_> =
            shares.into_iter().map(|(function, [a, b])| Change { function, a, b }).collect();
        functions.sort_by(|x, y| (y.b - y.a).abs().total_cmp(&(x.b - x.a).abs()));
        let [baseline, tree] = trees;
        Self {
            metrics: metrics.filter(|metric| metric.a.value().or(metric.b.value()).is_some()).collect(),
            functions,
            growth: growth(&baseline, &tree),
            tree,
        }
    }
}

/// For each node of `tree`, by how many points its share is above that of the same stack in `baseline`.
pub fn growth(baseline: &CallTree, tree: &CallTree) -> Vec<f64> {
    let mut twins = vec![Some(CallTree::ROOT)];
    for (id, node) in tree.nodes.iter().enumerate().skip(1) {
        twins.push(node.parent.and_then(|parent| baseline.child(twins[parent]?, tree.function(id)?)));
    }
    let before =
        |twin: Option<usize>| twin.map_or(0.0, |twin| share(baseline.nodes[twin].total, baseline.total()));
    tree.nodes.iter().zip(twins).map(|(node, twin)| share(node.total, tree.total()) - before(twin)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn the_largest_change_comes_first_even_if_its_function_vanished() {
        let a = Fixture::of(&[("main;old", 50), ("main;kept", 50)]);
        let b = Fixture::of(&[("main;kept", 150), ("main;new", 50)]);
        let (a, b) = (Scope::whole(&a), Scope::whole(&b));
        let comparison = Comparison::of(&a, &b);
        let changes: Vec<_> =
            comparison.functions.iter().map(|change| (&*change.function.name, change.a, change.b)).collect();
        assert_eq!(changes, [("old", 50.0, 0.0), ("kept", 50.0, 75.0), ("new", 0.0, 25.0)]);
        assert_eq!(comparison.growth, [0.0, 0.0, 25.0, 25.0]);
        assert_eq!(
            (comparison.metrics[0].a.value(), comparison.metrics[0].b.value()),
            (Some(20.0), Some(40.0))
        );
    }
}
