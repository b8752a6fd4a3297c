//! Everything that the screen depends on. Cursors hold functions and threads instead of row
//! numbers, so they stay on the same thing while the figures change.

use std::ops::Range;
use std::path::PathBuf;

use super::canvas::{HitMap, List};
use super::data::{Baseline, Data};
use super::keymap::ViewId;
use super::notes::Notes;
use super::theme::Tone;
use crate::formats::snapshot::SnapshotInfo;
use crate::model::{DataObject, Function, LatencyBucket, Location, Nanos, SourceLine, TaskKey};
use crate::process::OutputLines;
use crate::query::{Group, Grouping, LabelFilter, Latency, Window, default_latency};
use crate::session::Status;

pub const WINDOWS: [Window; 4] = [
    Window::Last(Nanos::millis(10_000)),
    Window::Whole,
    Window::Last(Nanos::millis(60_000)),
    Window::Last(Nanos::millis(2000)),
];

/// The functions from the root of a flame down to one of its frames.
pub type FramePath = Vec<Function>;

#[derive(Default)]
pub struct FlameState {
    /// Each zoom so far, the current one last.
    pub zooms: Vec<FramePath>,
    /// Until the cursor is placed, the flame graph scrolls by itself to where it branches.
    pub cursor: Option<FramePath>,
}

/// A row of the flame chart, and a time within one of its frames.
#[derive(Clone, Copy)]
pub struct ChartCursor {
    pub depth: usize,
    pub time: Nanos,
}

#[derive(Default)]
pub struct ChartState {
    /// The thread that it was opened on. It stays there when another gets busier.
    pub thread: Option<TaskKey>,
    /// The time of each zoom so far, the current one last.
    pub zooms: Vec<Range<Nanos>>,
    pub cursor: Option<ChartCursor>,
}

/// The list that the keys move in.
#[derive(Clone, Copy)]
pub struct Focus {
    pub list: List,
    /// The cursor in a side pane. The list of functions has its own.
    pub row: usize,
}

impl Focus {
    pub fn top_of(list: List) -> Self {
        Self { list, row: 0 }
    }
}

pub struct HotState {
    pub cursor: Option<Function>,
    /// The column to sort by: self, total or waits.
    pub sort: usize,
    pub focus: Focus,
}

#[derive(Default)]
pub struct ThreadsState {
    pub cursor: Option<Group>,
    /// The column to sort by. `None` sorts by CPU time.
    pub sort: Option<usize>,
    pub reversed: bool,
}

pub struct CodeState {
    /// The function that is shown. `None` shows that of the hottest region.
    pub function: Option<Function>,
    pub focus: List,
    pub line: Option<SourceLine>,
    pub location: Option<Location>,
    /// The cursor of the Data pane.
    pub object: Option<DataObject>,
}

impl Default for CodeState {
    fn default() -> Self {
        Self { function: None, focus: List::Regions, line: None, location: None, object: None }
    }
}

#[derive(Default)]
pub struct CompareState {
    pub cursor: Option<Function>,
    /// Functions are sorted by the change in their total weight, instead of their self weight.
    pub by_total: bool,
    /// The flame has A's widths.
    pub is_flipped: bool,
    pub zooms: Vec<FramePath>,
    /// Which pane is shown beside the functions when not all fit: the metrics, the pools or one of the histograms.
    pub page: usize,
}

pub struct SlowCallsState {
    /// Where the slow calls begin, once the user has moved that.
    pub threshold: Option<LatencyBucket>,
}

pub enum Choices {
    Exports,
    Flames,
    /// The snapshots to choose from. A selected time range is listed before them.
    Baselines(Vec<SnapshotInfo>),
}

/// A list that covers the view, and takes the keys.
pub struct Menu {
    pub choices: Choices,
    pub cursor: usize,
    /// The label and the note of the selected snapshot, while they are typed.
    pub draft: Option<String>,
}

pub struct State {
    pub data: Data,
    /// The session's newest status, which is ahead of `data` during a pause.
    pub status: Status,
    /// The file that is shown, or `None` for a live session.
    pub file: Option<PathBuf>,
    pub output: Option<OutputLines>,
    /// This screen was opened from a list, which Esc goes back to once it has nothing else to undo.
    pub can_return: bool,
    pub paused: bool,
    pub view: ViewId,
    /// The first line shown, while the help is open.
    pub help: Option<usize>,
    /// Keys go to the search line.
    pub typing: bool,
    /// Enter was pressed in the Output view. See [`Self::types_to_command`].
    pub gives_keys_to_command: bool,
    /// The response to the last key press. The next key clears it.
    pub message: Option<(Tone, String)>,
    /// The snapshots saved so far, oldest first.
    pub saved: Vec<PathBuf>,
    /// The baseline is older than the last snapshot.
    pub stale_baseline: bool,
    pub flame: FlameState,
    /// This is `Some` while the Flame view shows the flame chart.
    pub chart: Option<ChartState>,
    /// No frames are folded.
    pub shows_all_frames: bool,
    pub notes: Notes,
    pub colours_stalls: bool,
    pub hot: HotState,
    pub code: CodeState,
    /// The id of the selected finding.
    pub finding: Option<&'static str>,
    pub threads: ThreadsState,
    /// The histogram in the Overview and the other views, once one has been chosen.
    pub latency: Option<Latency>,
    /// This is `Some` while the slow calls of `latency` are shown.
    pub slow_calls: Option<SlowCallsState>,
    /// The selected row of the Locks view.
    pub lock: Option<LabelFilter>,
    pub timeline_top: usize,
    pub compare: CompareState,
    pub menu: Option<Menu>,
    /// The first line of output shown, counted from the very first. Absent while following the end.
    pub output_top: Option<usize>,
    /// Where things were when the screen was last drawn.
    pub drawn: HitMap,
}

impl State {
    pub fn new(status: Status, file: Option<PathBuf>) -> Self {
        let mut data =
            Data::new(status.recording.clone(), if file.is_some() { Window::Whole } else { WINDOWS[0] });
        data.query_mut().range = status.recording.moment();
        if status.recording.meta.is_of_all() {
            data.query_mut().grouping = Grouping::Process;
        }
        Self {
            data,
            status,
            file,
            output: None,
            can_return: false,
            paused: false,
            view: ViewId::Overview,
            help: None,
            typing: false,
            gives_keys_to_command: false,
            message: None,
            saved: Vec::new(),
            stale_baseline: false,
            flame: FlameState::default(),
            chart: None,
            shows_all_frames: false,
            notes: Notes::default(),
            colours_stalls: false,
            code: CodeState::default(),
            finding: None,
            hot: HotState { cursor: None, sort: 0, focus: Focus::top_of(List::Functions) },
            threads: ThreadsState::default(),
            latency: None,
            slow_calls: None,
            lock: None,
            timeline_top: 0,
            compare: CompareState::default(),
            menu: None,
            output_top: None,
            drawn: HitMap::default(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.file.is_none() && self.status.end.is_none()
    }

    /// Whether keys go to the launched command instead of the screen.
    pub fn types_to_command(&self) -> bool {
        self.gives_keys_to_command && self.is_live()
    }

    pub fn set_baseline(&mut self, baseline: Baseline) {
        self.data.set_baseline(baseline);
        self.stale_baseline = false;
        self.compare.cursor = None;
        self.compare.zooms.clear();
    }

    /// The latency that the user chose, or else the one that says most about this target, if any does.
    pub fn telling_latency(&self) -> Option<Latency> {
        self.latency.clone().or_else(|| default_latency(self.data.latencies(), &self.data.summary().rates))
    }

    /// That, or else the first one that has any durations.
    pub fn selected_latency(&self) -> Latency {
        if let Some(telling) = self.telling_latency() {
            return telling;
        }
        let mut all = self.data.latencies().iter();
        let first = all.find(|(_, found)| found.as_ref().is_ok_and(|found| found.histogram.count() > 0));
        first.map_or(Latency::RUNQUEUE, |(kind, _)| kind.clone())
    }

    pub fn say(&mut self, tone: Tone, message: impl Into<String>) {
        self.message = Some((tone, message.into()));
    }

    pub fn found_nothing(&mut self) {
        self.say(Tone::Warning, format!("nothing here matches {}", self.data.query().search));
    }
}
