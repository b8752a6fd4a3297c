//! The keys, what each figure means, and all that is known about the recording.

use ratatui::layout::Rect;

use crate::formats::report;
use crate::tui::canvas::Canvas;
use crate::tui::keymap::{BINDINGS, IN_VIEW, Purpose};
use crate::tui::state::State;
use crate::tui::widgets::help::{self, Section};

const FIGURES: [(&str, &str); 38] = [
    ("CPU", "Time on a CPU, in percent of one core. A thread at 100% can only get faster by doing less."),
    (
        "user, system",
        "CPU time in the program and in the kernel. Above 30% system, look for many small system calls.",
    ),
    ("queued", "Ready to run, but waiting for a CPU. Above 10%, there are too few cores or a quota."),
    (
        "blocked",
        "Asleep on I/O, a lock or a timer. That is harmless in an idle thread, but adds latency in a busy one.",
    ),
    ("IPC", "Instructions per cycle. Below 1 the code mostly waits for memory; above 2 it mostly computes."),
    (
        "stalled",
        "Time in which the CPU waited. Counters give it in cycles or slots; with ~ it is an estimated share of user time. Above 50%, its cause matters more than the number of instructions.",
    ),
    (
        "FRONT, BACK",
        "Front-end stalls (no instructions to run) and back-end stalls (no data or free execution unit). The two add up only when counted in slots.",
    ),
    (
        "causes",
        "Causes are always estimates. memory is data outside the core's own caches or written by another core, branch is mispredictions, and unknown is a load whose address could not be worked out.",
    ),
    ("cached", "The line waits for loads that hit the cache. That counts as work, not as a stall."),
    (
        "TOUCHED",
        "How much of a variable or memory region the stalled accesses range over. If that is far more than the caches hold, most loads miss.",
    ),
    (
        "misses",
        "Branches that were mispredicted, and cache references that missed. Branch misses above 5% are worth a look.",
    ),
    (
        "counted",
        "The share of the time in which the counters were running. Below 100%, counts are scaled up.",
    ),
    ("CS/s", "Context switches a second. Above 10k in a thread, it does too little between waits."),
    (
        "MIG/s",
        "Migrations to another CPU a second. Each leaves warm caches behind; at hundreds, try pinning the thread.",
    ),
    (
        "FLT/s, MAJ/s",
        "Page faults a second, and those that read the disk. Steady major faults mean too little memory.",
    ),
    (
        "self, total",
        "A function's share while it runs, and while it is on the stack. Optimise a function with high self; call one with high total less often.",
    ),
    (
        "flame",
        "Callers are above callees. Width is CPU time, or what m chose. Frames are ordered by name, not by time.",
    ),
    (
        "p50, p99",
        "50% and 99% of the durations were shorter than this. A p99 over ten times p50 usually has a separate cause.",
    ),
    (
        "CPU/req, CS/req",
        "The CPU time, context switches and instructions of the threads shown, per answered request. The lower they are, the more requests a core can serve.",
    ),
    (
        "in flight",
        "Requests that have been sent and not yet answered. Once every connection has one, a set rate cannot be held.",
    ),
    ("run-queue waits", "From being preempted to running again. Milliseconds here go straight into latency."),
    ("wake-ups", "From being woken to running. Without root, that is part of blocked time."),
    (
        "off-CPU, wall",
        "Off-CPU is time not running, by the stack that waited and the reason. Wall adds CPU time to it. WAIT SUM is a function's off-CPU time. These are sums over threads, and so can be longer than the window.",
    ),
    (
        "mutex, condition",
        "A wait for a mutex is contention. A wait on a condition is usually an idle thread, and z hides it.",
    ),
    (
        "STATE",
        "What a thread mainly did. After a wait come the lock, file or peer, and after ← the thread that held it or ended the wait. idle is waiting for work.",
    ),
    (
        "holders, blockers",
        "Waits under the stack of the thread that was waited for. Holders are the next thread; blockers follow the chain to its end.",
    ),
    (
        "goroutines, unfreed",
        "These two flames are levels, as they were at the end of the window: goroutines by stack, and under --alloc the bytes still held.",
    ),
    (
        "service time",
        "From sending a request to its answer, without its wait to be sent. With ~, from a read on an accepted socket to the next write.",
    ),
    (
        "traced",
        "The share of the time that a tracer ran, when it had to pause for --max-overhead. Counts are scaled up.",
    ),
    (
        "quota, throttled",
        "The cgroup's CPU limit, in percent of one core, and the time that it held the target back. Any throttling adds latency.",
    ),
    (
        "steal, pressure",
        "Time that the hypervisor took, and time in which some thread waited for a resource (PSI). Either matters above 10%.",
    ),
    (
        "A, B, *",
        "A is the baseline, B is what is shown, and * marks a change beyond the noise within the two. Only stalltop bench measures the noise between runs.",
    ),
    (
        "[cut], ~frame",
        "The outer part of a stack is missing. In a flame, ~ marks a frame whose callers were partly found apart from the sample, or taken from the other stacks.",
    ),
    ("5 frames", "A row of a flame that stands for a run of frames. Below it is what any of them calls."),
    ("own CPU", "stalltop's own CPU time, in percent of one core, without the load generator's."),
    (
        "complete, named",
        "The share of stacks that reach the thread's entry point, and of samples whose function has a name. Trust the flame above 95%.",
    ),
    ("lost", "Records dropped because they came too fast. The rest are scaled up; lower -F if it grows."),
    (
        "~ and n/a",
        "~ marks an estimate, and n/a a figure that is not available here. The notes on this recording say why.",
    ),
];

fn about(state: &State) -> Vec<(&'static str, String)> {
    let meta = &state.data.recording().meta;
    let notes = meta.warnings().into_iter().chain(meta.access.explanations());
    let facts = [
        ("label", meta.label.to_string()),
        ("about", meta.note.to_string()),
        ("command", report::command(meta)),
        ("started", if meta.started > 0 { report::started(meta) } else { String::new() }),
        ("machine", report::machine(&meta.machine)),
        ("access", meta.access.level().into()),
        ("samples", state.data.sampling().into()),
    ];
    facts.into_iter().filter(|fact| !fact.1.is_empty()).chain(notes.map(|note| ("note", note))).collect()
}

/// The keys that mean something special in the current view, and those that its footer names.
fn keys_of_view(state: &State) -> Vec<(&'static str, &'static str)> {
    let special = IN_VIEW.iter().filter(|(view, ..)| *view == state.view);
    let mut keys = Vec::from_iter(special.map(|&(_, label, help)| (label, help)));
    for binding in BINDINGS.iter().filter(|it| it.hints.iter().any(|hint| hint.0 == Some(state.view))) {
        if keys.iter().all(|key| key.0 != binding.label) {
            keys.push((binding.label, binding.help));
        }
    }
    keys
}

/// `view` is the title of the current view.
pub fn draw(state: &State, canvas: &mut Canvas, area: Rect, view: &str, top: usize) {
    let mut keys = vec![Section::new(format!("In the {view} view"), keys_of_view(state))];
    for (purpose, title) in Purpose::ALL {
        let bindings = BINDINGS.iter().filter(|binding| binding.purpose == purpose);
        let mouse = (purpose == Purpose::Move)
            .then_some(("mouse", "click to zoom, select or sort; right-click is Esc"));
        keys.push(Section::new(title, bindings.map(|binding| (binding.label, binding.help)).chain(mouse)));
    }
    let others = [Section::new("This recording", about(state)), Section::new("Figures", FIGURES)];
    help::draw(canvas, area, &keys, &others, top);
}
