//! The query results that views draw. Each is computed when it is first needed, and cached until the recording or
//! the query changes.

mod describe;
mod query;
mod trees;

use std::cell::{OnceCell, RefCell};
use std::ops::{Deref, DerefMut, Range};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use self::query::{Baseline, Query};
pub use self::trees::Trees;
use crate::formats::report;
use crate::model::{
    Ability, Basis, Cause, Function, LatencyBucket, Nanos, Origin, Recording, SeriesId, SourceLine, TaskId,
    Text,
};
use crate::query::{
    CallTree, CallersAndCallees, CodeSource, Comparison, Contention, Contributor, Costs, Durations,
    ExplainedSpike, Finding, FlameChart, Group, GroupStats, Hot, HotFunction, HotRegion, LabelFilter,
    Latency, Listing, Matches, NameMatcher, ProcessFigures, Quality, Scope, ScopeCache, SharedLine,
    SlowCalls, StalledData, Summary, Window, awaited, busiest_lines, findings, growth, latencies, processes,
    regions, rows, shared_lines, spikes_at_any_time, spinners, stalled_data,
};

const REGIONS: usize = 50;
/// A tree with more nodes than this is prepared on another thread.
const LARGE_TREE: usize = 50_000;

/// A target that uses less than this share of a core has almost no CPU flame graph, so its waits are shown instead.
const ASLEEP: f64 = 0.005;

/// Caches the result for the most recent key.
struct LastResult<K, T>(RefCell<Option<(K, Rc<T>)>>);

impl<K, T> Default for LastResult<K, T> {
    fn default() -> Self {
        Self(RefCell::new(None))
    }
}

impl<K: Clone + PartialEq, T> LastResult<K, T> {
    fn get(&self, key: &K, compute: impl FnOnce() -> T) -> Rc<T> {
        let mut latest = self.0.borrow_mut();
        latest.take_if(|(cached, _)| cached != key);
        latest.get_or_insert_with(|| (key.clone(), Rc::new(compute()))).1.clone()
    }
}

pub struct SlowCallsFlame {
    pub calls: SlowCalls,
    pub tree: CallTree,
    /// For each node of `tree`, how much larger its share is than in the ordinary calls.
    pub growth: Vec<f64>,
}

#[derive(Default)]
struct Results {
    cache: ScopeCache,
    chart: LastResult<(TaskId, Range<Nanos>), FlameChart>,
    costs: OnceCell<Costs>,
    findings: OnceCell<Vec<Finding>>,
    regions: OnceCell<Vec<HotRegion>>,
    stalled_data: OnceCell<Vec<StalledData>>,
    shared_lines: OnceCell<Vec<SharedLine>>,
    listing: LastResult<Function, Listing>,
    callers_and_callees: LastResult<Function, CallersAndCallees>,
    series: OnceCell<SeriesId>,
    latencies: OnceCell<Vec<(Latency, Result<Durations, Text>)>>,
    slow_calls: LastResult<(Text, Option<LatencyBucket>), Option<SlowCallsFlame>>,
    waits: OnceCell<FxHashMap<Function, f64>>,
    only_waiting: OnceCell<Vec<HotFunction>>,
    awaited: OnceCell<Vec<Contention>>,
    waiters_and_holders: LastResult<LabelFilter, [Option<CallTree>; 2]>,
    processes: OnceCell<Vec<ProcessFigures>>,
    spinners: OnceCell<Vec<(Cause, Contributor)>>,
    spikes: OnceCell<Vec<ExplainedSpike>>,
    timeline_rows: OnceCell<Vec<GroupStats>>,
    trees: OnceCell<Arc<Trees>>,
    is_prepared: bool,
    sampling: OnceCell<String>,
    lines: OnceCell<FxHashMap<Function, SourceLine>>,
    matches: OnceCell<Option<Matches>>,
    rows: OnceCell<Vec<GroupStats>>,
    summary: OnceCell<Summary>,
    quality: OnceCell<Quality>,
    comparison: OnceCell<Option<Comparison>>,
}

pub struct Data {
    recording: Arc<Recording>,
    baseline: Option<Baseline>,
    query: Query,
    results: Results,
    matcher: RefCell<NameMatcher>,
}

/// Gives mutable access to the query. Dropping the guard clears the cached results that the changes made stale.
pub struct QueryGuard<'a> {
    data: &'a mut Data,
    before: Query,
}

impl Deref for QueryGuard<'_> {
    type Target = Query;

    fn deref(&self) -> &Query {
        &self.data.query
    }
}

impl DerefMut for QueryGuard<'_> {
    fn deref_mut(&mut self) -> &mut Query {
        &mut self.data.query
    }
}

impl Drop for QueryGuard<'_> {
    fn drop(&mut self) {
        let Data { recording, query, results, .. } = &mut *self.data;
        let before = &self.before;
        if !query.selects_like(before, recording) {
            *results = Results::default();
        }
        if query.search != before.search {
            results.matches.take();
        }
        if query.grouping != before.grouping {
            results.rows.take();
            results.timeline_rows.take();
        }
        if query.norm != before.norm {
            results.comparison.take();
        }
    }
}

/// The default series, unless the target is asleep and its waits have stacks.
fn initial_series(scope: &Scope) -> SeriesId {
    let is_asleep = (scope.usage().cpu() as f64) < scope.length().0 as f64 * ASLEEP;
    let has_stacks = scope.recording.meta.access.gap(Ability::WaitStacks).is_none();
    scope
        .recording
        .waits()
        .filter(|_| scope.series == SeriesId::PRIMARY && is_asleep && has_stacks)
        .unwrap_or(scope.series)
}

impl Data {
    pub fn new(recording: Arc<Recording>, window: Window) -> Self {
        Self {
            recording,
            baseline: None,
            query: Query::new(window),
            results: Results::default(),
            matcher: RefCell::default(),
        }
    }

    /// Returns a closure that builds a copy on another thread, fixed to the series that is shown.
    pub fn clone_for_thread(&self) -> impl FnOnce() -> Self + Send + use<> {
        let query = Query { series: Some(self.window().series), ..self.query.clone() };
        let recording = self.recording.clone();
        let baseline = self.baseline.clone();
        move || Self { baseline, query, ..Self::new(recording, Window::Whole) }
    }

    pub fn recording(&self) -> &Arc<Recording> {
        &self.recording
    }

    pub fn baseline(&self) -> Option<&Baseline> {
        self.baseline.as_ref()
    }

    pub fn query(&self) -> &Query {
        &self.query
    }

    pub fn set_recording(&mut self, recording: &Arc<Recording>) {
        if !Arc::ptr_eq(&self.recording, recording) {
            self.recording = recording.clone();
            self.results = Results::default();
        }
    }

    pub fn set_baseline(&mut self, baseline: Baseline) {
        self.baseline = Some(baseline);
        self.results.comparison.take();
    }

    pub fn query_mut(&mut self) -> QueryGuard<'_> {
        QueryGuard { before: self.query.clone(), data: self }
    }

    /// The selected range or else the window, without the thread filter.
    pub fn window(&self) -> Scope<'_> {
        let Query { series, label_filter, hides_idle, shows_interpreter, .. } = &self.query;
        let scope = Scope::new(&self.recording, self.query.time()).with_cache(&self.results.cache);
        let series = *self.results.series.get_or_init(|| series.unwrap_or_else(|| initial_series(&scope)));
        scope
            .showing(series)
            .labelled(label_filter.clone())
            .hiding_idle(*hides_idle)
            .showing_interpreter(*shows_interpreter)
    }

    /// The window, widened to hold the range.
    pub fn timeline(&self) -> Scope<'_> {
        let start = Scope::new(&self.recording, self.query.window).start();
        self.scope().within(Window::Range(
            self.query.range.map_or(start, |range| range.0.min(start)),
            self.recording.duration(),
        ))
    }

    pub fn timeline_rows(&self) -> &[GroupStats] {
        self.results.timeline_rows.get_or_init(|| rows(&self.timeline(), self.query.grouping))
    }

    pub fn latencies(&self) -> &[(Latency, Result<Durations, Text>)] {
        self.results.latencies.get_or_init(|| latencies(&self.scope()))
    }

    pub fn spikes(&self) -> &[ExplainedSpike] {
        self.results.spikes.get_or_init(|| spikes_at_any_time(&self.timeline()))
    }

    pub fn slow_calls(
        &self,
        function: &Text,
        threshold: Option<LatencyBucket>,
    ) -> Rc<Option<SlowCallsFlame>> {
        self.results.slow_calls.get(&(function.clone(), threshold), || {
            let calls = SlowCalls::of(&self.scope(), function, threshold)?;
            let tree = CallTree::of(&calls.slow_scope(self.scope())).into_joined();
            Some(SlowCallsFlame {
                growth: growth(&CallTree::of(&calls.ordinary_scope(self.scope())).into_joined(), &tree),
                tree,
                calls,
            })
        })
    }

    /// Each function's time off the CPU, with its callees'.
    pub fn waits(&self) -> &FxHashMap<Function, f64> {
        self.results.waits.get_or_init(|| {
            let Some(tree) = self.scope().waiting().as_ref().map(CallTree::of) else {
                return FxHashMap::default();
            };
            Hot::of(&tree)
                .functions
                .into_iter()
                .map(|hot| (hot.function, hot.total / 100.0 * tree.total()))
                .collect()
        })
    }

    /// The user-mode functions that waited but have no CPU time, longest wait first.
    pub fn only_waiting(&self) -> &[HotFunction] {
        self.results.only_waiting.get_or_init(|| {
            let ran: FxHashSet<_> = self.hot().functions.iter().map(|hot| &hot.function).collect();
            let is_listed = |function: &Function| {
                !ran.contains(function) && !matches!(function.origin, Origin::Kernel | Origin::Marker)
            };
            let is_cpu = self.window().series == SeriesId::PRIMARY && !ran.is_empty();
            let mut all: Vec<_> = self.waits().iter().filter(|wait| is_cpu && is_listed(wait.0)).collect();
            all.sort_by(|a, b| b.1.total_cmp(a.1).then(a.0.cmp(b.0)));
            all.into_iter()
                .map(|(function, _)| HotFunction { function: function.clone(), own: 0.0, total: 0.0 })
                .collect()
        })
    }

    pub fn awaited(&self) -> &[Contention] {
        self.results.awaited.get_or_init(|| awaited(&self.scope()))
    }

    pub fn waiters_and_holders(&self, contention: &Contention) -> Rc<[Option<CallTree>; 2]> {
        let filter = &contention.filter;
        let tree =
            |series| CallTree::of(&self.scope().showing(series).labelled(Some(filter.clone()))).into_joined();
        let both = [Some(contention.series), self.recording.series_of(Basis::Holders)];
        self.results.waiters_and_holders.get(filter, || both.map(|series| series.map(tree)))
    }

    pub fn processes(&self) -> &[ProcessFigures] {
        self.results.processes.get_or_init(|| processes(&self.scope()))
    }

    pub fn spinners(&self) -> &[(Cause, Contributor)] {
        self.results.spinners.get_or_init(|| spinners(&self.scope()))
    }

    /// The window, with the threads that pass the filter.
    pub fn scope(&self) -> Scope<'_> {
        self.window().only(self.query.filter.as_ref())
    }

    fn trees(&self) -> &Arc<Trees> {
        self.results.trees.get_or_init(|| Trees::new(CallTree::of(&self.scope())).into())
    }

    /// Returns a tree that is too large to analyse between a key press and the next frame. Each tree is returned
    /// once.
    pub fn unprepared(&mut self) -> Option<Arc<Trees>> {
        let trees = self.results.trees.get().filter(|trees| trees.tree.nodes.len() > LARGE_TREE)?;
        (!std::mem::replace(&mut self.results.is_prepared, true)).then(|| trees.clone())
    }

    pub fn tree(&self) -> &CallTree {
        &self.trees().tree
    }

    /// The tree in the order that the flame shows.
    pub fn flame(&self) -> &CallTree {
        if self.query.inverted { self.trees().inverted() } else { self.trees().joined() }
    }

    pub fn chart(&self, task: TaskId, time: Range<Nanos>) -> Rc<FlameChart> {
        self.results.chart.get(&(task, time.clone()), || FlameChart::of(&self.window(), task, time))
    }

    pub fn hot(&self) -> &Hot {
        self.trees().hot()
    }

    pub fn sources(&self) -> &[CodeSource] {
        self.trees().sources()
    }

    /// The line on how the whole recording was sampled.
    pub fn sampling(&self) -> &str {
        self.results.sampling.get_or_init(|| {
            let whole = Scope::whole(&self.recording);
            let is_shown = whole.length() == self.window().length() && whole.series == self.window().series;
            if is_shown { report::sampled(&whole, self.quality()) } else { report::sampling(&whole) }
        })
    }

    fn lines(&self) -> &FxHashMap<Function, SourceLine> {
        self.results.lines.get_or_init(|| busiest_lines(&self.scope()))
    }

    pub fn line(&self, function: &Function) -> Option<&SourceLine> {
        self.lines().get(function)
    }

    pub fn costs(&self) -> &Costs {
        self.results.costs.get_or_init(|| Costs::of(&self.scope()))
    }

    pub fn findings(&self) -> &[Finding] {
        self.results.findings.get_or_init(|| findings(&self.scope(), self.tree(), self.lines()))
    }

    pub fn stalled_data(&self) -> &[StalledData] {
        self.results.stalled_data.get_or_init(|| stalled_data(&self.scope()))
    }

    pub fn shared_lines(&self) -> &[SharedLine] {
        self.results.shared_lines.get_or_init(|| shared_lines(&self.scope()))
    }

    pub fn regions(&self) -> &[HotRegion] {
        self.results.regions.get_or_init(|| regions(&self.scope(), REGIONS))
    }

    pub fn listing(&self, function: &Function) -> Rc<Listing> {
        self.results.listing.get(function, || Listing::of(&self.scope(), function))
    }

    pub fn callers_and_callees(&self, function: &Function) -> Rc<CallersAndCallees> {
        self.results
            .callers_and_callees
            .get(function, || CallersAndCallees::of(self.tree(), self.trees().calls(), function))
    }

    pub fn matches(&self) -> Option<&Matches> {
        let search = &self.query.search;
        self.results
            .matches
            .get_or_init(|| {
                (!search.is_empty()).then(|| Matches::of(self.tree(), self.trees().search_index(), search))
            })
            .as_ref()
    }

    /// The rows ignore the thread filter, so that it can be moved to another thread.
    pub fn rows(&self) -> &[GroupStats] {
        self.results.rows.get_or_init(|| rows(&self.window(), self.query.grouping))
    }

    pub fn summary(&self) -> &Summary {
        self.results.summary.get_or_init(|| Summary::of(&self.scope()))
    }

    pub fn quality(&self) -> &Quality {
        self.results.quality.get_or_init(|| Quality::of(&self.window()))
    }

    /// The scopes of A and B. Thread and process ids differ between runs, so across runs only a pool filters both.
    pub fn sides(&self) -> Option<[Scope<'_>; 2]> {
        let baseline = self.baseline.as_ref()?;
        let a = Scope::new(&baseline.recording, baseline.window)
            .hiding_idle(self.query.hides_idle)
            .showing_interpreter(self.query.shows_interpreter);
        Some([a, self.window()].map(|scope| scope.only(self.shared_filter())))
    }

    pub fn shared_filter(&self) -> Option<&Group> {
        let is_same_run = self
            .baseline
            .as_ref()
            .is_some_and(|it| it.path.is_none() || it.recording.meta.is_same_run(&self.recording.meta));
        self.query.filter.as_ref().filter(|filter| is_same_run || matches!(filter, Group::Pool(_)))
    }

    pub fn comparison(&self) -> Option<&Comparison> {
        let compare = |sides: [Scope; 2]| {
            Comparison::of(sides.each_ref(), self.query.norm, &mut self.matcher.borrow_mut())
        };
        self.results.comparison.get_or_init(|| self.sides().map(compare)).as_ref()
    }
}
