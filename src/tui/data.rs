//! The answers that views draw. Each is worked out when it is first needed, and kept until the
//! recording or the question changes.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::analysis::{
    CallTree, Comparison, Group, Grouping, Hot, Matches, Quality, Row, Scope, Source, Summary, Window,
    busiest_lines, rows, sources,
};
use crate::model::{Format, Function, Provenance, Recording, SourceLine};

/// A snapshot that was read from a file.
pub struct Opened {
    pub path: PathBuf,
    pub recording: Arc<Recording>,
}

#[derive(Clone, PartialEq)]
pub struct Query {
    pub window: Window,
    pub filter: Option<Group>,
    pub inverted: bool,
    pub grouping: Grouping,
    pub search: String,
}

#[derive(Default)]
struct Answers {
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
        Scope::new(&self.recording, self.query.window)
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

    pub fn line(&self, function: &Function) -> Option<&SourceLine> {
        self.answers.lines.get_or_init(|| busiest_lines(&self.scope())).get(function)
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
        let compare = |baseline: &Opened| {
            Comparison::of(&Scope::new(&baseline.recording, Window::Whole), &self.window())
        };
        self.answers.comparison.get_or_init(|| self.baseline.as_ref().map(compare)).as_ref()
    }

    /// Sampled CPU time, marked if it is an estimate.
    pub fn time(&self, nanos: f64) -> String {
        let estimated =
            self.recording.series.first().is_some_and(|series| series.provenance == Provenance::Estimated);
        format!("{}{}", if estimated { "~" } else { "" }, Format::Time.show(nanos))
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
        format!("{}, {who}", self.when())
    }
}
