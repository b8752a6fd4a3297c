//! The answers that views draw. Each is worked out when it is first needed, and kept until the
//! recording or the question changes.

use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::analysis::{
    CallTree, Comparison, Costs, Finding, Group, Grouping, Hot, Listing, Matches, Memo, Neighbours, Quality,
    Region, Row, Scope, Source, Summary, Window, busiest_lines, findings, regions, rows, sources,
};
use crate::model::{Format, Function, Id, Provenance, Recording, SeriesId, SourceLine};

/// A snapshot that was read from a file.
pub struct Opened {
    pub path: PathBuf,
    pub recording: Arc<Recording>,
}

#[derive(Clone, PartialEq)]
pub struct Query {
    pub window: Window,
    pub filter: Option<Group>,
    /// Unless it is the default.
    pub series: Option<SeriesId>,
    pub inverted: bool,
    pub grouping: Grouping,
    pub search: String,
}

const REGIONS: usize = 50;

/// The answer for the function that was last asked about.
struct Latest<T>(RefCell<Option<(Function, Rc<T>)>>);

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self(RefCell::new(None))
    }
}

impl<T> Latest<T> {
    fn get(&self, function: &Function, answer: impl FnOnce() -> T) -> Rc<T> {
        let mut latest = self.0.borrow_mut();
        latest.take_if(|(asked, _)| asked != function);
        latest.get_or_insert_with(|| (function.clone(), Rc::new(answer()))).1.clone()
    }
}

#[derive(Default)]
struct Answers {
    memo: Memo,
    costs: OnceCell<Costs>,
    findings: OnceCell<Vec<Finding>>,
    regions: OnceCell<Vec<Region>>,
    listing: Latest<Listing>,
    neighbours: Latest<Neighbours>,
    tree: OnceCell<CallTree>,
    inverted: OnceCell<CallTree>,
    hot: OnceCell<Hot>,
    sources: OnceCell<Vec<Source>>,
    lines: OnceCell<FxHashMap<Function, SourceLine>>,
    matches: OnceCell<Option<Matches>>,
    rows: OnceCell<Vec<Row>>,
    summary: OnceCell<Summary>,
    quality: OnceCell<Quality>,
    comparison: OnceCell<Option<Comparison>>,
}

pub struct Data {
    recording: Arc<Recording>,
    baseline: Option<Opened>,
    query: Query,
    answers: Answers,
}

impl Data {
    pub fn new(recording: Arc<Recording>, window: Window) -> Self {
        let query = Query {
            window,
            filter: None,
            series: None,
            inverted: false,
            grouping: Grouping::Thread,
            search: String::new(),
        };
        Self { recording, baseline: None, query, answers: Answers::default() }
    }

    pub fn recording(&self) -> &Arc<Recording> {
        &self.recording
    }

    pub fn baseline(&self) -> Option<&Opened> {
        self.baseline.as_ref()
    }

    pub fn query(&self) -> &Query {
        &self.query
    }

    pub fn set_recording(&mut self, recording: &Arc<Recording>) {
        if !Arc::ptr_eq(&self.recording, recording) {
            (self.recording, self.answers) = (recording.clone(), Answers::default());
        }
    }

    pub fn set_baseline(&mut self, baseline: Opened) {
        (self.baseline, self.answers) = (Some(baseline), Answers::default());
    }

    pub fn ask(&mut self) -> &mut Query {
        self.answers = Answers::default();
        &mut self.query
    }

    /// The window, with every thread.
    pub fn window(&self) -> Scope<'_> {
        let series = self.query.series.unwrap_or(self.recording.default_series());
        Scope::new(&self.recording, self.query.window).showing(series).remembering(&self.answers.memo)
    }

    /// The window, with the threads that pass the filter.
    pub fn scope(&self) -> Scope<'_> {
        self.window().only(self.query.filter.as_ref())
    }

    pub fn tree(&self) -> &CallTree {
        self.answers.tree.get_or_init(|| CallTree::of(&self.scope()))
    }

    /// The tree in the order that the flame shows.
    pub fn flame(&self) -> &CallTree {
        match self.query.inverted {
            true => self.answers.inverted.get_or_init(|| self.tree().inverted()),
            false => self.tree(),
        }
    }

    pub fn hot(&self) -> &Hot {
        self.answers.hot.get_or_init(|| Hot::of(self.tree()))
    }

    pub fn sources(&self) -> &[Source] {
        self.answers.sources.get_or_init(|| sources(self.tree()))
    }

    fn lines(&self) -> &FxHashMap<Function, SourceLine> {
        self.answers.lines.get_or_init(|| busiest_lines(&self.scope()))
    }

    pub fn line(&self, function: &Function) -> Option<&SourceLine> {
        self.lines().get(function)
    }

    pub fn costs(&self) -> &Costs {
        self.answers.costs.get_or_init(|| Costs::of(&self.scope()))
    }

    pub fn findings(&self) -> &[Finding] {
        self.answers.findings.get_or_init(|| findings(&self.scope(), self.tree(), self.lines()))
    }

    pub fn regions(&self) -> &[Region] {
        self.answers.regions.get_or_init(|| regions(&self.scope(), REGIONS))
    }

    pub fn listing(&self, function: &Function) -> Rc<Listing> {
        self.answers.listing.get(function, || Listing::of(&self.scope(), function))
    }

    pub fn neighbours(&self, function: &Function) -> Rc<Neighbours> {
        self.answers.neighbours.get(function, || Neighbours::of(self.tree(), function))
    }

    pub fn matches(&self) -> Option<&Matches> {
        let search = &self.query.search;
        self.answers
            .matches
            .get_or_init(|| (!search.is_empty()).then(|| Matches::of(self.tree(), search)))
            .as_ref()
    }

    /// Of every thread, so that the filter can be moved to another.
    pub fn rows(&self) -> &[Row] {
        self.answers.rows.get_or_init(|| rows(&self.window(), self.query.grouping))
    }

    pub fn summary(&self) -> &Summary {
        self.answers.summary.get_or_init(|| Summary::of(&self.scope()))
    }

    pub fn quality(&self) -> &Quality {
        self.answers.quality.get_or_init(|| Quality::of(&self.window()))
    }

    /// Of all threads, since those of one run are not those of another.
    pub fn comparison(&self) -> Option<&Comparison> {
        let compare = |baseline: &Opened| Comparison::of(&Scope::whole(&baseline.recording), &self.window());
        self.answers.comparison.get_or_init(|| self.baseline.as_ref().map(compare)).as_ref()
    }

    /// A weight in its unit, marked if it is an estimate.
    pub fn weight(&self, weight: f64) -> String {
        let scope = self.window();
        let series = self.recording.series.get(scope.series.index());
        let mark =
            if series.is_some_and(|series| series.provenance == Provenance::Estimated) { "~" } else { "" };
        format!(
            "{mark}{}",
            if scope.is_time() { Format::Time.show(weight) } else { Format::Count.show(weight.round()) }
        )
    }

    /// As in `last 10 s`.
    pub fn when(&self) -> String {
        match self.query.window {
            Window::Last(length) => format!("last {:.0} s", length.seconds()),
            Window::Whole => "whole run".into(),
        }
    }

    /// As in `last 10 s, thread worker-1`.
    pub fn subject(&self) -> String {
        let who = match &self.query.filter {
            None => "all threads".into(),
            Some(Group::Pool(name)) => format!("pool {name}"),
            Some(Group::Process(pid)) => format!("process {pid}"),
            Some(Group::Thread(key)) => {
                let task = self.recording.tasks.rows().find(|task| task.key == *key);
                task.map_or(format!("thread {}", key.tid), |task| {
                    format!("thread {} ({})", task.name, key.tid)
                })
            }
        };
        match self.window() {
            scope if scope.series == SeriesId::PRIMARY => format!("{}, {who}", self.when()),
            scope => format!("{}, {}, {who}", scope.measure(), self.when()),
        }
    }
}
