//! One function's source and machine code, with the share of each line.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use crate::model::{FrameId, Function, Location, Recording, SourceLine, Text};
use crate::query::{Scope, Stalls, share};
use crate::resolve::disasm::{Arch, Flow};

/// A function that was inlined or compiled many times is shown in at most this many of its hottest copies.
const MAX_ROUTINES: usize = 4;
/// Up to this many lines without samples are shown between two lines that have some.
const MAX_GAP: u32 = 12;
const CONTEXT: u32 = 4;

/// The time at one line or instruction, in percent of the scope.
#[derive(Clone, Copy, Debug, Default)]
pub struct LineTime {
    /// The self time, including code that was inlined there.
    pub own: f64,
    /// The time in the calls that are made there, and in the kernel.
    pub calls: f64,
    pub stalls: Stalls,
}

impl LineTime {
    pub fn total(&self) -> f64 {
        self.own + self.calls
    }
}

impl AddAssign for LineTime {
    fn add_assign(&mut self, other: Self) {
        self.own += other.own;
        self.calls += other.calls;
        self.stalls += other.stalls;
    }
}

/// A line of source or an instruction.
#[derive(Clone, Debug, Default)]
pub struct ListingRow {
    /// The address of the instruction, or of a source line's hottest instruction.
    pub location: Option<Location>,
    /// The source line. An instruction has one only if it has samples.
    pub line: Option<SourceLine>,
    pub text: Option<Text>,
    pub time: LineTime,
    /// Where an instruction jumps to.
    pub target: Option<u64>,
    /// There is a gap between this row and the one before it.
    pub is_apart: bool,
}

#[derive(Default)]
pub struct Listing {
    pub source: Vec<ListingRow>,
    pub instructions: Vec<ListingRow>,
    /// A source file was changed after the build.
    pub is_stale: bool,
}

/// A frame in which the function has samples.
struct FrameTime {
    location: Location,
    line: Option<SourceLine>,
    time: LineTime,
}

fn frame_times(scope: &Scope, function: &Function) -> Vec<FrameTime> {
    let recording = scope.recording;
    let Some((id, _)) = recording
        .functions
        .iter()
        .find(|(_, candidate)| *candidate == function)
        .filter(|_| recording.has_code())
    else {
        return Vec::new();
    };
    let mut frames = BTreeMap::<FrameId, LineTime>::new();
    let mut total = 0.0;
    for (entry, weight, stalls) in scope.weighed() {
        total += weight;
        let Some(stack) = recording.callers(entry.stack).find(|&stack| recording.chain(stack).contains(&id))
        else {
            continue;
        };
        *frames.entry(recording.stacks[stack].frame).or_default() +=
            if stack == entry.stack || stack == scope.visible_tip(entry.stack) {
                LineTime { own: weight, stalls, calls: 0.0 }
            } else {
                LineTime { calls: weight, ..LineTime::default() }
            };
    }
    let frame_time = |(frame, time): (FrameId, LineTime)| {
        let frame = &recording.frames[frame];
        let depth = frame.functions.iter().rposition(|&function| function == id);
        FrameTime {
            location: frame.site.map_or(frame.location, |site| frame.location.at(site.culprit_address())),
            line: depth.and_then(|depth| frame.lines.get(depth)?.clone()).filter(|line| line.line > 0),
            time: LineTime { own: share(time.own, total), calls: share(time.calls, total), ..time },
        }
    };
    let mut frame_times: Vec<_> = frames.into_iter().map(frame_time).collect();
    // Sort the hottest last, so that a row ends up with its location.
    frame_times.sort_by(|a, b| a.time.total().total_cmp(&b.time.total()));
    frame_times
}

fn source(recording: &Recording, frame_times: &[FrameTime]) -> Vec<ListingRow> {
    let mut rows = BTreeMap::<SourceLine, ListingRow>::new();
    for (frame_time, line) in
        frame_times.iter().filter_map(|frame_time| Some((frame_time, frame_time.line.clone()?)))
    {
        let row = rows.entry(line).or_default();
        row.time += frame_time.time;
        row.location = Some(frame_time.location);
    }
    let text = |at: &SourceLine| recording.listings.sources.get(&at.file)?.lines.get(&at.line).cloned();
    for hot in rows.keys().cloned().collect::<Vec<_>>() {
        let near = |line| SourceLine { line, ..hot.clone() };
        let next = rows
            .range(near(hot.line.saturating_add(1))..=near(hot.line.saturating_add(MAX_GAP).max(hot.line)))
            .next();
        let last = next.map_or(hot.line.saturating_add(CONTEXT), |next| next.0.line);
        for line in (hot.line.saturating_sub(CONTEXT)..=last).map(near).filter(|line| text(line).is_some()) {
            rows.entry(line).or_default();
        }
    }
    let mut previous: Option<SourceLine> = None;
    let finish = |(line, row): (SourceLine, ListingRow)| {
        let before = previous.replace(line.clone());
        let is_apart = before.is_some_and(|before| before.file != line.file || before.line + 1 != line.line);
        ListingRow { text: text(&line), line: Some(line), is_apart, ..row }
    };
    rows.into_iter().map(finish).collect()
}

fn instructions(recording: &Recording, frame_times: &[FrameTime]) -> Option<Vec<ListingRow>> {
    let arch = Arch::named(&recording.meta.machine.arch)?;
    let mut routines = FxHashMap::<Location, Vec<&FrameTime>>::default();
    for (&start, code) in &recording.listings.routines {
        let is_inside = |frame_time: &&FrameTime| {
            let from = start.address().unwrap_or_default();
            let address = frame_time.location.address().unwrap_or_default();
            address.wrapping_sub(from) < code.len() as u64 && start.at(address) == frame_time.location
        };
        let inside: Vec<_> = frame_times.iter().filter(is_inside).collect();
        if !inside.is_empty() {
            routines.insert(start, inside);
        }
    }
    let mut routines: Vec<_> = routines.into_iter().collect();
    let time = |frame_times: &[&FrameTime]| {
        frame_times.iter().map(|frame_time| frame_time.time.total()).sum::<f64>()
    };
    routines.sort_by(|a, b| time(&b.1).total_cmp(&time(&a.1)).then(a.0.address().cmp(&b.0.address())));

    let mut rows = Vec::new();
    for (start, frame_times) in routines.into_iter().take(MAX_ROUTINES) {
        let first = rows.len();
        let code = arch.disassemble(start.address()?, &recording.listings.routines[&start]);
        rows.extend(code.iter().enumerate().map(|(at, instruction)| ListingRow {
            location: Some(start.at(instruction.address)),
            text: Some(Text::new(&instruction.text)),
            target: if let Flow::Branch(to) | Flow::Jump(Some(to)) = instruction.flow {
                Some(to)
            } else {
                None
            },
            is_apart: at == 0 && first > 0,
            ..ListingRow::default()
        }));
        for frame_time in frame_times {
            let after = code
                .partition_point(|instruction| Some(instruction.address) <= frame_time.location.address());
            let Some(row) = after.checked_sub(1).map(|at| &mut rows[first + at]) else { continue };
            row.time += frame_time.time;
            row.line.clone_from(&frame_time.line);
        }
    }
    Some(rows)
}

impl Listing {
    pub fn of(scope: &Scope, function: &Function) -> Self {
        let recording = scope.recording;
        let frame_times = frame_times(scope, function);
        let mut files = frame_times
            .iter()
            .filter_map(|frame_time| recording.listings.sources.get(&frame_time.line.as_ref()?.file));
        Self {
            is_stale: files.any(|excerpt| excerpt.is_newer),
            source: source(recording, &frame_times),
            instructions: instructions(recording, &frame_times).unwrap_or_default(),
        }
    }
}
