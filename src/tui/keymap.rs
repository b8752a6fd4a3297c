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

pub struct Binding {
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
    Binding { label: "1-9, o", help: "go to a view; o is a launched command's output", hints: &[], keys: &[
        (Char('1'), Show(Overview)), (Char('2'), Show(Flame)), (Char('3'), Show(Hot)), (Char('4'), Show(Threads)),
        (Char('5'), Show(Latency)), (Char('6'), Show(Code)), (Char('7'), Show(ViewId::Compare)), (Char('8'), Show(Locks)),
        (Char('9'), Show(Time)), (Char('o'), Show(Output)),
    ] },
    Binding { label: "Tab, Shift-Tab", help: "next or previous view", hints: &[], keys: &[
        (KeyCode::Tab, CycleView(Forward)), (KeyCode::BackTab, CycleView(Backward)),
    ] },
    Binding { label: "arrows, hjkl", help: "move; left and right also switch pane or histogram, or move the threshold of slow calls", hints: &[], keys: &[
        (KeyCode::Up, Move(Motion::Up)), (Char('k'), Move(Motion::Up)),
        (KeyCode::Down, Move(Motion::Down)), (Char('j'), Move(Motion::Down)),
        (KeyCode::Left, Move(Motion::Left)), (Char('h'), Move(Motion::Left)),
        (KeyCode::Right, Move(Motion::Right)), (Char('l'), Move(Motion::Right)),
    ] },
    Binding { label: "PgUp, PgDn", help: "move by a page", hints: &[], keys: &[
        (KeyCode::PageUp, Move(Motion::PageUp)), (KeyCode::PageDown, Move(Motion::PageDown)),
    ] },
    Binding { label: "Home, End", help: "move to the first or the last", hints: &[], keys: &[
        (KeyCode::Home, Move(Motion::First)), (KeyCode::End, Move(Motion::Last)),
    ] },
    Binding { label: "Enter", help: "zoom into a frame, narrow to a thread, or follow a function, finding, lock, spike or slow calls", keys: &[(KeyCode::Enter, Enter)], hints: &[
        (Some(Overview), "narrow"), (Some(Flame), "zoom"), (Some(Hot), "follow"), (Some(Threads), "narrow"),
        (Some(Code), "follow"), (Some(Latency), "slow calls"), (Some(Locks), "follow"), (Some(Time), "stacks"),
    ] },
    Binding { label: "f", help: "select the next finding", keys: &[(Char('f'), Finding)], hints: &[(Some(Overview), "finding")] },
    Binding { label: "Esc", help: "undo the zoom, then the search, the lock or slow calls, the time range and the thread filter; then go back to the machine or the folder", hints: &[(Some(Flame), "out")], keys: &[
        (KeyCode::Esc, Back), (KeyCode::Backspace, Back),
    ] },
    Binding { label: "[, ]", help: "narrow to a moment, and move it earlier or later", hints: &[(Some(Time), "range")], keys: &[
        (Char('['), Shift(Backward)), (Char(']'), Shift(Forward)),
    ] },
    Binding { label: "{, }", help: "make that range shorter or longer", hints: &[(Some(Time), "length")], keys: &[
        (Char('{'), Stretch(Backward)), (Char('}'), Stretch(Forward)),
    ] },
    Binding { label: "m", help: "choose what the flame shows: CPU, off-CPU or wall time, page faults, allocations or an event", keys: &[(Char('m'), Mode)], hints: &[
        (Some(Overview), "mode"), (Some(Flame), "mode"), (Some(Hot), "mode"),
    ] },
    Binding { label: "+, -", help: "raise or lower the load's rate by a quarter; without a rate, its connections", hints: &[(Some(Latency), "load")], keys: &[
        (Char('+'), AdjustLoad(Increase)), (Char('='), AdjustLoad(Increase)), (Char('-'), AdjustLoad(Decrease)),
    ] },
    Binding { label: "(, )", help: "halve or double the load's connections", hints: &[(Some(Latency), "connections")], keys: &[
        (Char(')'), AdjustLoad(MoreConnections)), (Char('('), AdjustLoad(FewerConnections)),
    ] },
    Binding { label: "b", help: "in a comparison, flip the flame between B's widths and A's", keys: &[(Char('b'), Flip)], hints: &[(Some(ViewId::Compare), "flip")] },
    Binding { label: "u", help: "compare shares, time in each second, or time per request", keys: &[(Char('u'), Normalise)], hints: &[(Some(ViewId::Compare), "unit")] },
    Binding { label: "s", help: "save a snapshot of the whole run", keys: &[(Char('s'), Snapshot)], hints: &[(None, "snapshot")] },
    Binding { label: "g", help: "group threads by pool, by process, or not at all", keys: &[(Char('g'), Group)], hints: &[(Some(Threads), "group")] },
    Binding { label: "<, >", help: "sort by the previous or next column; in code, go to a hotter or cooler line; in time, change the heat map", hints: &[
        (Some(Threads), "sort"), (Some(Hot), "sort"), (Some(ViewId::Compare), "self/total"), (Some(Code), "hot lines"), (Some(Time), "heat map"),
    ], keys: &[
        (Char('>'), Sort(Forward)), (Char('<'), Sort(Backward)),
    ] },
    Binding { label: "/", help: "search, for text or else a regular expression", keys: &[(Char('/'), Search)], hints: &[(None, "search")] },
    Binding { label: "n, N", help: "next or previous match", hints: &[], keys: &[(Char('n'), Find(Forward)), (Char('N'), Find(Backward))] },
    Binding { label: "i", help: "invert the flame: running functions first", keys: &[(Char('i'), Invert)], hints: &[(Some(Flame), "invert")] },
    Binding { label: "z", help: "hide or show waits for work, such as a pool's idle threads", keys: &[(Char('z'), Idle)], hints: &[(Some(Flame), "idle"), (Some(Locks), "idle")] },
    Binding { label: "I", help: "show or fold the native frames of an interpreter", keys: &[(Char('I'), InterpreterFrames)], hints: &[] },
    Binding { label: "d", help: "time each call of the selected function, or stop (needs root)", keys: &[(Char('d'), TimeCalls)], hints: &[(Some(Flame), "time"), (Some(Hot), "time")] },
    Binding { label: "x", help: "colour the flame by stalls, or by whose code it is", keys: &[(Char('x'), Colour)], hints: &[(Some(Flame), "stalls")] },
    Binding { label: "c", help: "compare with a snapshot, or with the time range; again to choose another", keys: &[(Char('c'), Compare)], hints: &[(Some(ViewId::Compare), "choose"), (None, "compare")] },
    Binding { label: "a", help: "in that list, give a snapshot a label and a note", keys: &[(Char('a'), Annotate)], hints: &[] },
    Binding { label: "e", help: "export what is shown", keys: &[(Char('e'), Export)], hints: &[(None, "export")] },
    Binding { label: "y", help: "copy the selected stack, or else a summary, to the terminal's clipboard", keys: &[(Char('y'), Action::Copy)], hints: &[] },
    Binding { label: "w", help: "window: the last 10 s, the whole run, 60 s or 2 s", keys: &[(Char('w'), Window)], hints: &[(None, "window")] },
    Binding { label: "Space", help: "pause the screen; recording goes on", keys: &[(Char(' '), Pause)], hints: &[(None, "pause")] },
    Binding { label: "t, T", help: "narrow to the next or previous thread", hints: &[(Some(Flame), "thread"), (Some(Hot), "thread"), (Some(Latency), "thread")], keys: &[
        (Char('t'), CycleThread(Forward)), (Char('T'), CycleThread(Backward)),
    ] },
    Binding { label: "r", help: "reverse the order of threads", keys: &[(Char('r'), Reverse)], hints: &[(Some(Threads), "reverse")] },
    Binding { label: "p", help: "start the ptrace sampler, when it is offered", keys: &[(Char('p'), Ptrace)], hints: &[] },
    Binding { label: "J", help: "fetch a JVM's method names with jcmd, when that is offered", keys: &[(Char('J'), RequestPerfMaps)], hints: &[] },
    Binding { label: "Ctrl-L", help: "redraw the screen", keys: &[(CTRL_L, Repaint)], hints: &[] },
    Binding { label: "Ctrl-Z", help: "suspend stalltop, but not its target", keys: &[(Char('\x1a'), Suspend)], hints: &[] },
    Binding { label: "?", help: "this help", keys: &[(Char('?'), Help)], hints: &[(None, "help")] },
    Binding { label: "q, Ctrl-C", help: "quit, and end a launched command", keys: &[(Char('q'), Quit), (CTRL_C, Quit)], hints: &[(None, "quit")] },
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
        let rows: String =
            BINDINGS.iter().map(|binding| format!("| `{}` | {} |\n", binding.label, binding.help)).collect();
        assert!(include_str!("../../docs/screen.md").contains(&rows), "docs/screen.md needs:\n{rows}");
    }
}
