//! The one table of keys. Dispatch, the footer, the help screen and the manual all follow it.

use crossterm::event::KeyCode::{self, Char};
use crossterm::event::{KeyEvent, KeyModifiers};

use crate::loadgen;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ViewId {
    Overview,
    Flame,
    Hot,
    Threads,
    Latency,
    Code,
    Compare,
    Locks,
    Time,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    First,
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// The next position after `at` in a ring of `length`. Without `at`, it is the first or the last position.
    pub fn step(self, at: Option<usize>, length: usize) -> Option<usize> {
        let last = length.checked_sub(1)?;
        Some(match self {
            Self::Forward => at.filter(|&at| at < last).map_or(0, |at| at + 1),
            Self::Backward => at.and_then(|at| at.checked_sub(1)).map_or(last, |at| at.min(last)),
        })
    }

    /// The first position after `at` that is `wanted`, going round the ring once.
    pub fn find(self, at: Option<usize>, length: usize, wanted: impl Fn(usize) -> bool) -> Option<usize> {
        std::iter::successors(self.step(at, length), |&at| self.step(Some(at), length))
            .take(length)
            .find(|&at| wanted(at))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Show(ViewId),
    CycleView(Direction),
    Move(Motion),
    Enter,
    Back,
    Search,
    Find(Direction),
    Pause,
    Snapshot,
    Compare,
    Flip,
    Normalise,
    Annotate,
    Export,
    Copy,
    Window,
    Invert,
    Unfold,
    Chart,
    Mode,
    Idle,
    InterpreterFrames,
    TimeCalls,
    Shift(Direction),
    Stretch(Direction),
    Colour,
    Finding,
    CycleThread(Direction),
    Group,
    Sort(Direction),
    Reverse,
    AdjustLoad(loadgen::LoadAdjustment),
    Ptrace,
    RequestPerfMaps,
    Help,
    Repaint,
    Suspend,
    Quit,
}

/// What a key is for. The help lists the keys under these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Move,
    Narrow,
    Display,
    Keep,
    Measure,
    Terminal,
}

impl Purpose {
    pub const ALL: [(Self, &str); 6] = [
        (Self::Move, "Move around"),
        (Self::Narrow, "Narrow it down"),
        (Self::Display, "Change what is shown"),
        (Self::Keep, "Save and compare"),
        (Self::Measure, "Measure more"),
        (Self::Terminal, "The terminal"),
    ];
}

pub struct Binding {
    pub purpose: Purpose,
    /// How the keys are written in the help and the manual.
    pub label: &'static str,
    pub help: &'static str,
    pub keys: &'static [(KeyCode, Action)],
    /// The footer hints: the view that shows each (`None` for every view), and its text.
    pub hints: &'static [(Option<ViewId>, &'static str)],
}

const CTRL_C: KeyCode = Char('\x03');
const CTRL_L: KeyCode = Char('\x0c');

use Action::*;
use Direction::{Backward, Forward};
use ViewId::{Code, Flame, Hot, Latency, Locks, Output, Overview, Threads, Time};
use loadgen::LoadAdjustment::{Decrease, FewerConnections, Increase, MoreConnections};

/// A narrow footer drops hints from the end, except for the last two.
#[rustfmt::skip]
pub const BINDINGS: &[Binding] = &[
    Binding { purpose: Purpose::Move, label: "1-9, o", help: "go to a view; o is a launched command's output", hints: &[], keys: &[
        (Char('1'), Show(Overview)), (Char('2'), Show(Flame)), (Char('3'), Show(Hot)), (Char('4'), Show(Threads)),
        (Char('5'), Show(Latency)), (Char('6'), Show(Code)), (Char('7'), Show(ViewId::Compare)), (Char('8'), Show(Locks)),
        (Char('9'), Show(Time)), (Char('o'), Show(Output)),
    ] },
    Binding { purpose: Purpose::Move, label: "Tab, Shift-Tab", help: "next or previous view", hints: &[], keys: &[
        (KeyCode::Tab, CycleView(Forward)), (KeyCode::BackTab, CycleView(Backward)),
    ] },
    Binding { purpose: Purpose::Move, label: "arrows, hjkl", help: "move the cursor", hints: &[], keys: &[
        (KeyCode::Up, Move(Motion::Up)), (Char('k'), Move(Motion::Up)),
        (KeyCode::Down, Move(Motion::Down)), (Char('j'), Move(Motion::Down)),
        (KeyCode::Left, Move(Motion::Left)), (Char('h'), Move(Motion::Left)),
        (KeyCode::Right, Move(Motion::Right)), (Char('l'), Move(Motion::Right)),
    ] },
    Binding { purpose: Purpose::Move, label: "PgUp, PgDn", help: "move by a page", hints: &[], keys: &[
        (KeyCode::PageUp, Move(Motion::PageUp)), (KeyCode::PageDown, Move(Motion::PageDown)),
    ] },
    Binding { purpose: Purpose::Move, label: "Home, End", help: "move to the first or the last", hints: &[], keys: &[
        (KeyCode::Home, Move(Motion::First)), (KeyCode::End, Move(Motion::Last)),
    ] },
    Binding { purpose: Purpose::Move, label: "Enter", help: "zoom into what is selected, or follow it", keys: &[(KeyCode::Enter, Enter)], hints: &[
        (Some(Overview), "narrow"), (Some(Flame), "zoom"), (Some(Hot), "follow"), (Some(Threads), "narrow"),
        (Some(Code), "follow"), (Some(Latency), "slow calls"), (Some(Locks), "follow"), (Some(Time), "stacks"),
    ] },
    Binding { purpose: Purpose::Move, label: "f", help: "select the next finding", keys: &[(Char('f'), Finding)], hints: &[(Some(Overview), "finding")] },
    Binding { purpose: Purpose::Move, label: "Esc", help: "undo the zoom, then the search, the lock or slow calls, the time range and the thread filter; then go back to the machine or the folder", hints: &[(Some(Flame), "out")], keys: &[
        (KeyCode::Esc, Back), (KeyCode::Backspace, Back),
    ] },
    Binding { purpose: Purpose::Narrow, label: "[, ]", help: "narrow to a moment, and move it earlier or later", hints: &[(Some(Time), "range")], keys: &[
        (Char('['), Shift(Backward)), (Char(']'), Shift(Forward)),
    ] },
    Binding { purpose: Purpose::Narrow, label: "{, }", help: "make that range shorter or longer", hints: &[(Some(Time), "length")], keys: &[
        (Char('{'), Stretch(Backward)), (Char('}'), Stretch(Forward)),
    ] },
    Binding { purpose: Purpose::Display, label: "m", help: "choose what the flame shows: CPU, off-CPU or wall time, page faults, allocations or an event", keys: &[(Char('m'), Mode)], hints: &[
        (Some(Overview), "mode"), (Some(Flame), "mode"), (Some(Hot), "mode"),
    ] },
    Binding { purpose: Purpose::Display, label: "C", help: "show one thread's stacks in the order of time, for the last seconds or around the selected spike", keys: &[(Char('C'), Chart)], hints: &[
        (Some(Flame), "chart"), (Some(Time), "chart"),
    ] },
    Binding { purpose: Purpose::Measure, label: "+, -", help: "raise or lower the load's rate by a quarter; without a rate, its connections", hints: &[(Some(Latency), "load")], keys: &[
        (Char('+'), AdjustLoad(Increase)), (Char('='), AdjustLoad(Increase)), (Char('-'), AdjustLoad(Decrease)),
    ] },
    Binding { purpose: Purpose::Measure, label: "(, )", help: "halve or double the load's connections", hints: &[(Some(Latency), "connections")], keys: &[
        (Char(')'), AdjustLoad(MoreConnections)), (Char('('), AdjustLoad(FewerConnections)),
    ] },
    Binding { purpose: Purpose::Keep, label: "b", help: "in a comparison, flip the flame between B's widths and A's", keys: &[(Char('b'), Flip)], hints: &[(Some(ViewId::Compare), "flip")] },
    Binding { purpose: Purpose::Keep, label: "u", help: "compare shares, time in each second, or time per request", keys: &[(Char('u'), Normalise)], hints: &[(Some(ViewId::Compare), "unit")] },
    Binding { purpose: Purpose::Keep, label: "s", help: "save a snapshot of the whole run", keys: &[(Char('s'), Snapshot)], hints: &[(None, "snapshot")] },
    Binding { purpose: Purpose::Display, label: "g", help: "group threads by pool, by process, or not at all", keys: &[(Char('g'), Group)], hints: &[(Some(Threads), "group")] },
    Binding { purpose: Purpose::Display, label: "<, >", help: "sort by the previous or next column", hints: &[
        (Some(Threads), "sort"), (Some(Hot), "sort"), (Some(ViewId::Compare), "self/total"), (Some(Code), "hot lines"), (Some(Time), "heat map"),
    ], keys: &[
        (Char('>'), Sort(Forward)), (Char('<'), Sort(Backward)),
    ] },
    Binding { purpose: Purpose::Narrow, label: "/", help: "search, for text or else a regular expression", keys: &[(Char('/'), Search)], hints: &[(None, "search")] },
    Binding { purpose: Purpose::Narrow, label: "n, N", help: "next or previous match", hints: &[], keys: &[(Char('n'), Find(Forward)), (Char('N'), Find(Backward))] },
    Binding { purpose: Purpose::Display, label: "i", help: "invert the flame: running functions first", keys: &[(Char('i'), Invert)], hints: &[(Some(Flame), "invert")] },
    Binding { purpose: Purpose::Display, label: "F", help: "open or fold the runs of frames that only start a thread, call the program's code or enter the kernel", keys: &[(Char('F'), Unfold)], hints: &[(Some(Flame), "folds")] },
    Binding { purpose: Purpose::Narrow, label: "z", help: "hide or show waits for work, such as a pool's idle threads", keys: &[(Char('z'), Idle)], hints: &[(Some(Flame), "idle"), (Some(Locks), "idle")] },
    Binding { purpose: Purpose::Display, label: "I", help: "show or fold the native frames of an interpreter", keys: &[(Char('I'), InterpreterFrames)], hints: &[] },
    Binding { purpose: Purpose::Measure, label: "d", help: "time each call of the selected function, or stop (needs root)", keys: &[(Char('d'), TimeCalls)], hints: &[(Some(Flame), "time"), (Some(Hot), "time")] },
    Binding { purpose: Purpose::Display, label: "x", help: "colour the flame by stalls, or by whose code it is", keys: &[(Char('x'), Colour)], hints: &[(Some(Flame), "stalls")] },
    Binding { purpose: Purpose::Keep, label: "c", help: "compare with a snapshot, or with the time range; again to choose another", keys: &[(Char('c'), Compare)], hints: &[(Some(ViewId::Compare), "choose"), (None, "compare")] },
    Binding { purpose: Purpose::Keep, label: "a", help: "in that list, give a snapshot a label and a note", keys: &[(Char('a'), Annotate)], hints: &[] },
    Binding { purpose: Purpose::Keep, label: "e", help: "export what is shown", keys: &[(Char('e'), Export)], hints: &[(None, "export")] },
    Binding { purpose: Purpose::Keep, label: "y", help: "copy the selected stack, or else a summary, to the terminal's clipboard", keys: &[(Char('y'), Action::Copy)], hints: &[] },
    Binding { purpose: Purpose::Narrow, label: "w", help: "window: the last 10 s, the whole run, 60 s or 2 s", keys: &[(Char('w'), Window)], hints: &[(None, "window")] },
    Binding { purpose: Purpose::Display, label: "Space", help: "pause the screen; recording goes on", keys: &[(Char(' '), Pause)], hints: &[(None, "pause")] },
    Binding { purpose: Purpose::Narrow, label: "t, T", help: "narrow to the next or previous thread", hints: &[(Some(Flame), "thread"), (Some(Hot), "thread"), (Some(Latency), "thread")], keys: &[
        (Char('t'), CycleThread(Forward)), (Char('T'), CycleThread(Backward)),
    ] },
    Binding { purpose: Purpose::Display, label: "r", help: "reverse the order of threads", keys: &[(Char('r'), Reverse)], hints: &[(Some(Threads), "reverse")] },
    Binding { purpose: Purpose::Measure, label: "p", help: "start the ptrace sampler, when it is offered", keys: &[(Char('p'), Ptrace)], hints: &[] },
    Binding { purpose: Purpose::Measure, label: "J", help: "fetch a JVM's method names with jcmd, when that is offered", keys: &[(Char('J'), RequestPerfMaps)], hints: &[] },
    Binding { purpose: Purpose::Terminal, label: "Ctrl-L", help: "redraw the screen", keys: &[(CTRL_L, Repaint)], hints: &[] },
    Binding { purpose: Purpose::Terminal, label: "Ctrl-Z", help: "suspend stalltop, but not its target", keys: &[(Char('\x1a'), Suspend)], hints: &[] },
    Binding { purpose: Purpose::Terminal, label: "?", help: "this help", keys: &[(Char('?'), Help)], hints: &[(None, "help")] },
    Binding { purpose: Purpose::Terminal, label: "q, Ctrl-C", help: "quit, and end a launched command", keys: &[(Char('q'), Quit), (CTRL_C, Quit)], hints: &[(None, "quit")] },
];

/// What a key does in one view, where that is more than its binding says.
#[rustfmt::skip]
pub const IN_VIEW: &[(ViewId, &str, &str)] = &[
    (Overview, "↑, ↓", "select a thread, or a finding after f"),
    (Overview, "←, →", "show another histogram"),
    (Overview, "Enter", "narrow every view to the thread, or go to the finding's code"),
    (Flame, "↑, ↓", "go to the caller, or to the widest callee"),
    (Flame, "←, →", "go to the next frame in the row"),
    (Flame, "Enter", "zoom into the frame"),
    (Flame, "Esc", "zoom out"),
    (Hot, "←, →", "move between the functions, their callers, their callees and the sources"),
    (Hot, "Enter", "show the function in the flame, or select the caller or callee"),
    (Threads, "Enter", "show the flame of this thread alone"),
    (Latency, "↑, ↓", "select a histogram"),
    (Latency, "Enter", "show the flame of a timed function's slow calls"),
    (Latency, "←, →", "move the threshold of the slow calls"),
    (Code, "←, →", "move between the hottest code, the data, the source and the instructions"),
    (Code, "<, >", "go to a hotter or a cooler line"),
    (ViewId::Compare, "←, →", "show the metrics, the pools or a histogram beside the functions"),
    (ViewId::Compare, "<, >", "sort by the change in self or in total"),
    (Locks, "Enter", "enlarge the flame of the waiters"),
    (Locks, "→", "enlarge the flame of the holders"),
    (Time, "↑, ↓", "select a spike"),
    (Time, "Enter", "show the wall-time flame of the spike or the range"),
    (Time, "<, >", "show another latency in the heat map"),
    (Time, "PgUp, PgDn", "scroll the threads"),
    (Output, "Enter", "type to the command, until Esc"),
];

/// The key, with Ctrl folded into the control character that it makes.
pub fn code(key: KeyEvent) -> KeyCode {
    match key.code {
        Char(letter @ 'a'..='z') if key.modifiers.contains(KeyModifiers::CONTROL) => {
            Char(char::from(letter as u8 & 0x1f))
        }
        code => code,
    }
}

pub fn action(key: KeyCode) -> Option<Action> {
    BINDINGS.iter().flat_map(|binding| binding.keys).find(|bound| bound.0 == key).map(|bound| bound.1)
}

/// Applies a key to a line that is being typed. Returns whether it was an editing key.
pub fn edit(line: &mut String, key: KeyCode) -> bool {
    match key {
        KeyCode::Backspace | Char('\x08') => _ = line.pop(),
        Char('\x15' | '\x17') => line.clear(),
        Char(typed) if !typed.is_control() => line.push(typed),
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_is_bound_twice() {
        let keys: Vec<_> = BINDINGS.iter().flat_map(|binding| binding.keys).map(|bound| bound.0).collect();
        assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), keys.len());
    }

    #[test]
    fn the_manual_has_the_same_table() {
        let in_order =
            Purpose::ALL.iter().flat_map(|(purpose, _)| BINDINGS.iter().filter(|it| it.purpose == *purpose));
        let rows: String =
            in_order.map(|binding| format!("| `{}` | {} |\n", binding.label, binding.help)).collect();
        assert!(include_str!("../../docs/screen.md").contains(&rows), "docs/screen.md needs:\n{rows}");
    }
}
