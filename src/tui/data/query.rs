//! The user's selection of time, threads and series, and the baseline to compare it with.

use std::path::PathBuf;
use std::sync::Arc;

use crate::formats::shown;
use crate::model::{Nanos, Recording, SeriesId};
use crate::query::{Group, Grouping, LabelFilter, Normalisation, Scope, Window};

/// What the screen is compared with.
#[derive(Clone)]
pub struct Baseline {
    /// The baseline's file, or `None` if it is another time of the same run.
    pub path: Option<PathBuf>,
    pub recording: Arc<Recording>,
    pub window: Window,
}

impl Baseline {
    pub fn file(path: PathBuf, recording: Recording) -> Self {
        Self { path: Some(path), recording: Arc::new(recording), window: Window::Whole }
    }

    pub fn name(&self) -> String {
        match (&self.path, &self.recording.meta.label) {
            (None, _) => when(self.window),
            (Some(path), label) if label.is_empty() => {
                shown(path.file_name().map_or(path.as_path(), AsRef::as_ref)).to_string()
            }
            (_, label) => label.to_string(),
        }
    }
}

/// Describes a window, as in `last 10 s`.
pub fn when(window: Window) -> String {
    match window {
        Window::Range(from, to) => format!("{:.1} to {:.1} s", from.seconds(), to.seconds()),
        Window::Last(length) => format!("last {:.0} s", length.seconds()),
        Window::Whole => "whole run".into(),
    }
}

#[derive(Clone, PartialEq)]
pub struct Query {
    pub window: Window,
    /// A selected time range, which overrides the window.
    pub range: Option<(Nanos, Nanos)>,
    pub filter: Option<Group>,
    /// The series that the user chose, if any.
    pub series: Option<SeriesId>,
    /// Restricts that series to one lock, or to the slow calls.
    pub label_filter: Option<LabelFilter>,
    pub hides_idle: bool,
    pub shows_interpreter: bool,
    pub inverted: bool,
    pub grouping: Grouping,
    pub search: String,
    /// How a comparison is normalised.
    pub norm: Normalisation,
}

impl Query {
    pub fn new(window: Window) -> Self {
        Self {
            window,
            range: None,
            filter: None,
            series: None,
            label_filter: None,
            hides_idle: false,
            shows_interpreter: false,
            inverted: false,
            grouping: Grouping::Thread,
            search: String::new(),
            norm: Normalisation::Share,
        }
    }

    /// The range, or else the window.
    pub fn time(&self) -> Window {
        self.range.map_or(self.window, |(from, to)| Window::Range(from, to))
    }

    /// Whether the two queries select the same entries of `recording`, however they display them.
    pub fn selects_like(&self, other: &Self, recording: &Recording) -> bool {
        let [mine, theirs] = [self, other].map(|it| {
            let times = [it.time(), it.window]
                .map(|window| Scope::new(recording, window))
                .map(|scope| (scope.start(), scope.end()));
            (
                times,
                it.filter.as_ref(),
                it.series,
                it.label_filter.as_ref(),
                it.hides_idle && recording.waits().is_some(),
                it.shows_interpreter,
            )
        });
        mine == theirs
    }
}
