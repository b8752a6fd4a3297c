//! Compares two scopes. In each pair, index 0 is the baseline A, and index 1 is B.

mod matcher;
mod merged_tree;
pub mod metric;
mod noise;
mod pools;
mod waits;
mod warnings;

use std::cell::OnceCell;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

pub use self::matcher::NameMatcher;
pub use self::merged_tree::FunctionChange;
use self::merged_tree::MergedTree;
use self::metric::Metric;
pub use self::noise::Difference;
use self::noise::{BLOCKS, Denominator, SignificanceTest};
pub use self::pools::PoolChange;
pub use self::waits::WaitChange;
use super::{CallTree, Durations, Latency, NodeId, Scope, latencies};
use crate::model::{Format, Id, Requests, SeriesId, Unit};

/// What weights are divided by, so that the sampling rate and the length of a run do not affect the comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Normalisation {
    /// Each function's share of the total
    #[default]
    Share,
    /// Each function's time per second
    Second,
    /// Each function's time per request of the load
    Request,
}

impl Normalisation {
    pub const ALL: [Self; 3] = [Self::Share, Self::Second, Self::Request];

    pub fn name(self) -> &'static str {
        ["share", "second", "request"][self as usize]
    }

    fn whole(self, block: &Scope) -> f64 {
        match self {
            Self::Share => block.total() / 100.0,
            Self::Second => block.length().seconds(),
            Self::Request => {
                let requests = block.intervals.iter().filter_map(|interval| interval.requests.as_ref());
                requests.map(Requests::answered_in_time).map(|count| count as f64).sum()
            }
        }
    }

    /// The reason why `scopes` cannot be normalised this way, if there is one.
    pub fn unavailable_reason(self, scopes: [&Scope; 2]) -> Option<String> {
        let lacking = ["A", "B"].into_iter().zip(scopes).find(|(_, scope)| self.whole(scope) == 0.0);
        match (self, lacking) {
            (Self::Share, _) => None,
            (Self::Second, Some((name, _))) => Some(format!("{name} does not say how long it took")),
            (Self::Request, Some((name, _))) => Some(format!("{name} has no requests")),
            _ => (with_common_series(scopes)[0].unit() != with_common_series(scopes)[1].unit())
                .then(|| "A and B are in different units".into()),
        }
    }
}

pub struct Comparison {
    pub norm: Normalisation,
    unit: Unit,
    /// The name of the quantity that B's stacks are weighted by.
    pub measure: String,
    pub warnings: Vec<String>,
    pub metrics: Vec<Metric>,
    /// Sorted by the change in self weight, largest first. It is empty unless both sides have samples.
    pub functions: Vec<FunctionChange>,
    pub pools: Vec<PoolChange>,
    pub waits: Vec<WaitChange>,
    /// The latency histograms that both sides have.
    pub latencies: Vec<(Latency, [Durations; 2])>,
    /// The frames whose change is significant.
    marked: FxHashMap<NodeId, Difference>,
    merged: MergedTree,
    significance: SignificanceTest,
    flames: [OnceCell<CallTree>; 2],
}

/// Returns both scopes, set to the series that B shows. If A lacks that series, each uses its primary one.
fn with_common_series<'a>([a, b]: [&Scope<'a>; 2]) -> [Scope<'a>; 2] {
    let wanted = b
        .recording
        .series
        .get(b.series.index())
        .filter(|_| b.series != SeriesId::PRIMARY || !a.is_cpu_time());
    let in_baseline = wanted.and_then(|wanted| {
        a.recording.series_named(&wanted.name).or(a.recording.series_named(wanted.event()))
    });
    let series = in_baseline.map_or([SeriesId::PRIMARY; 2], |in_baseline| [in_baseline, b.series]);
    [a.clone().showing(series[0]), b.clone().showing(series[1])]
}

fn shared_latencies(scopes: [&Scope; 2]) -> Vec<(Latency, [Durations; 2])> {
    let [a, b] = scopes.map(|scope| {
        let known = latencies(scope).into_iter().filter_map(|(kind, found)| Some((kind, found.ok()?)));
        Vec::from_iter(known.filter(|(_, found)| found.histogram.count() > 0))
    });
    let mut before = BTreeMap::from_iter(a);
    b.into_iter().filter_map(|(kind, after)| Some((kind.clone(), [before.remove(&kind)?, after]))).collect()
}

impl Comparison {
    pub const CAVEAT: &str = "noise is judged within each recording: two single runs cannot show run-to-run noise, which stalltop bench does";

    /// Compares shares if `norm` [cannot be applied](Normalisation::unavailable_reason).
    pub fn of(scopes: [&Scope; 2], norm: Normalisation, matcher: &mut NameMatcher) -> Self {
        let norm = if norm.unavailable_reason(scopes).is_some() { Normalisation::Share } else { norm };
        let with_common_series = with_common_series(scopes);
        let scopes = with_common_series.each_ref();
        let blocks = with_common_series.each_ref().map(|scope| scope.blocks(BLOCKS));
        let blocks = blocks.each_ref().map(Vec::as_slice);
        let merged = MergedTree::of(scopes, blocks, matcher);
        let denominators = [0, 1].map(|side| Denominator {
            wholes: blocks[side].iter().map(|block| norm.whole(block)).collect(),
            weight: merged.trees[side].total(),
            sample_weight: noise::sample_weight(scopes[side]),
        });
        let significance = SignificanceTest { denominators, is_share: norm == Normalisation::Share };
        let has_samples = merged.trees.iter().all(|tree| tree.total() > 0.0);
        // The table of functions has only what was sampled, and the flame joins its towers.
        let functions = if has_samples { merged.function_changes(&significance) } else { Vec::new() };
        let merged = merged.into_joined();
        let marked =
            if has_samples { merged.significant_frames(&significance) } else { FxHashMap::default() };
        Self {
            norm,
            unit: scopes[1].unit(),
            measure: scopes[1].measure(),
            warnings: warnings::of(scopes),
            metrics: metric::all(scopes),
            functions,
            pools: pools::pools(scopes, blocks, &significance),
            waits: waits::waits(scopes),
            latencies: shared_latencies(scopes),
            marked,
            merged,
            significance,
            flames: Default::default(),
        }
    }

    /// The flame graph with the widths of one side. The trees of both sides have the same nodes.
    pub fn flame(&self, side: usize) -> &CallTree {
        self.flames[side].get_or_init(|| self.merged.flame(side, &self.significance))
    }

    /// The change in a frame's total weight, which includes its callees.
    pub fn frame(&self, node: NodeId) -> Difference {
        self.marked.get(&node).copied().unwrap_or_else(|| self.merged.frame_change(node, &self.significance))
    }

    /// The size of a change, in percent of the mean of the two sides' totals.
    pub fn points(&self, difference: &Difference) -> f64 {
        super::share(difference.delta(), self.significance.whole())
    }

    /// Describes what is compared, as in `share of CPU time`.
    pub fn subject(&self) -> String {
        match self.norm {
            Normalisation::Share => format!("share of {}", self.measure),
            Normalisation::Second if self.unit == Unit::Nanoseconds => {
                format!("{} in % of a core", self.measure)
            }
            Normalisation::Second => format!("{} a second", self.measure),
            Normalisation::Request => format!("{} per request", self.measure),
        }
    }

    /// Whether [`Self::show`] gives percentages, which are narrower than times and counts.
    pub fn shows_percentages(&self) -> bool {
        matches!(
            (self.norm, self.unit),
            (Normalisation::Share, _) | (Normalisation::Second, Unit::Nanoseconds)
        )
    }

    /// Formats one side's value of a [`Difference`].
    pub fn show(&self, value: f64) -> String {
        match (self.norm, self.unit) {
            (Normalisation::Share, _) => Format::Share.show(value),
            (Normalisation::Second, Unit::Nanoseconds) => Format::Share.show(value / 1e7),
            (_, Unit::Nanoseconds) => Format::Time.show(value),
            (_, Unit::Count) => Format::Count.show(value),
            (_, Unit::Bytes) => Format::Bytes.show(value),
        }
    }

    /// Formats a change with its sign, and a star if it is significant.
    pub fn show_change(&self, difference: &Difference) -> String {
        let size = self.show(difference.delta().abs());
        let sign = if size == self.show(0.0) {
            ""
        } else if difference.delta() < 0.0 {
            "-"
        } else {
            "+"
        };
        format!("{sign}{size}{}", if difference.is_significant { '*' } else { ' ' })
    }
}

#[cfg(test)]
mod tests;
