//! The help of the machine view.

use ratatui::layout::Rect;

use crate::tui::canvas::Canvas;
use crate::tui::widgets::help::{self, Section};

const PROFILING: [(&str, &str); 3] = [
    ("Enter", "profile the selected process or cgroup; Esc comes back here"),
    ("*", "profile every process at once"),
    ("mouse", "click a row to select it, and again to profile it"),
];
const FINDING: [(&str, &str); 6] = [
    ("↑, ↓, PgUp, PgDn", "move the cursor"),
    ("←, →", "sort by the previous or next column"),
    ("Tab", "list cgroups and containers, or processes again"),
    ("any text", "filter the rows; begin with / if the text begins with q"),
    ("Esc", "clear the filter"),
    ("q, Ctrl-C", "quit"),
];
const FIGURES: [(&str, &str); 6] = [
    ("CPU%", "Time on a CPU, in percent of one core. Children that have ended count for their parent."),
    ("QUEUE%", "Time ready to run but waiting for a CPU, summed over the threads."),
    ("~DISK%", "Time blocked on the disk, summed over the threads. It is sampled, and so an estimate."),
    ("MEM", "Resident memory."),
    ("READ/s, WRITE/s", "Bytes a second from and to the disk."),
    (
        "steal, pressure",
        "Time that the hypervisor took, and time in which some thread waited for a resource (PSI).",
    ),
];

pub fn draw(canvas: &mut Canvas, area: Rect, top: usize) {
    let keys = [Section::new("Find a process", FINDING), Section::new("Profile it", PROFILING)];
    help::draw(canvas, area, &keys, &[Section::new("Figures", FIGURES)], top);
}
