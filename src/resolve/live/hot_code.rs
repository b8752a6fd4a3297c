//! Copies the machine code and the source lines of hot functions into the recording, while they can be had.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};

use super::processes::Processes;
use super::sites::Sites;
use crate::model::{
    Basis, EventWriter, Excerpt, FrameId, Location, Pid, Recording, Resolved, SourceLine, Text,
};
use crate::process::proc;
use crate::resolve::log_once::log_once;

/// Code is hot if it has this share of the samples.
const HOT_SHARE: f64 = 0.005;
/// Once half of a budget is spent, code needs this share.
const VERY_HOT_SHARE: f64 = 0.05;
const MIN_SAMPLES: u64 = 2;
const MAX_CODE_BYTES: usize = 4 << 20;
const MAX_SOURCE_LINES: usize = 20_000;
const MAX_SOURCE_BYTES: u64 = 4 << 20;
const MAX_LINE_BYTES: usize = 200;
/// While no new code runs, it is enough to look once in this many intervals.
const CALM_INTERVALS: usize = 4;
/// This many lines are kept on either side of one that has samples.
const CONTEXT_LINES: u32 = 4;
/// The sources of a JVM's classes are looked for in these folders of its working directory.
const JVM_SOURCE_FOLDERS: [&str; 5] = ["", "src", "src/main/java", "src/main/kotlin", "src/main/scala"];
const JVM_EXTENSIONS: [&str; 3] = ["java", "kt", "scala"];

#[derive(Default)]
pub struct HotCodeCapture {
    /// The lines that have been asked for, whether or not their file could be read.
    tried: FxHashSet<SourceLine>,
    /// The number of frames in the recording at the last capture.
    frames: usize,
    /// The number of intervals since the last capture.
    intervals_since_capture: usize,
}

/// How much one frame ran, and where.
#[derive(Default)]
struct FrameSamples {
    samples: u64,
    /// A process that ran it, and whose rights are still known. One that lives is preferred.
    reader: Option<Pid>,
}

/// Counts the samples of each frame, and all samples, in the series with that basis.
fn count_samples(
    recording: &Recording,
    processes: &Processes,
    intervals: Range<usize>,
    basis: Basis,
) -> (FxHashMap<FrameId, FrameSamples>, u64) {
    let mut stacks = FxHashMap::<_, u64>::default();
    let series = || recording.flames().filter(|(_, series)| series.basis == basis);
    let tracks = recording.intervals[intervals]
        .iter()
        .flat_map(|at| series().filter_map(|(series, _)| at.track(series)));
    for entry in tracks.flat_map(|track| track.entries.iter()) {
        let pid = recording.tasks[entry.task].pid;
        *stacks.entry((entry.stack, pid)).or_default() += u64::from(entry.count);
    }
    let mut frames = FxHashMap::<_, FrameSamples>::default();
    for (&(stack, pid), count) in &stacks {
        let lives = processes.get(pid).is_some();
        let is_known = processes.opener(pid).is_some();
        for caller in recording.callers(stack) {
            let frame = frames.entry(recording.stacks[caller].frame).or_default();
            frame.samples += count;
            if is_known && (lives || frame.reader.is_none()) {
                frame.reader = Some(pid);
            }
        }
    }
    (frames, stacks.values().sum())
}

/// The number of samples that makes code hot, out of `total`.
fn threshold(total: u64, spent: usize, budget: usize) -> u64 {
    match spent {
        _ if spent >= budget => u64::MAX,
        _ if spent >= budget / 2 => (total as f64 * VERY_HOT_SHARE) as u64,
        _ => (total as f64 * HOT_SHARE) as u64,
    }
    .max(MIN_SAMPLES)
}

struct SourceFile {
    text: Vec<u8>,
    /// The file was changed after the binary that names it, or after the start of the runtime that does.
    is_newer: bool,
}

/// Where a file of a runtime's function may be. Java names only its package's folder, and a script may be named as it
/// was typed.
fn managed_source_paths(pid: Pid, path: &Path) -> Vec<PathBuf> {
    if path.is_absolute() {
        return vec![path.into()];
    }
    let Some(folder) = proc::working_folder(pid) else { return Vec::new() };
    let below: &[&str] = if path.extension().is_some_and(|it| JVM_EXTENSIONS.iter().any(|jvm| it == *jvm)) {
        &JVM_SOURCE_FOLDERS
    } else {
        &[""]
    };
    below.iter().map(|below| folder.join(below).join(path)).collect()
}

/// The file is read with the rights of `pid`, which ran the code at `location`.
fn read_source(processes: &Processes, pid: Pid, location: Location, path: &Path) -> Option<SourceFile> {
    let (paths, built) = match location {
        Location::Native { module, .. } if path.is_absolute() => {
            (vec![path.into()], Some(processes.modules.binary(module)?.modified()))
        }
        Location::Managed(_) | Location::Jit { .. } => {
            (managed_source_paths(pid, path), proc::namespace_pid_and_start(pid).map(|(_, start)| start))
        }
        _ => return None,
    };
    let opener = processes.opener(pid)?;
    let read = || -> io::Result<SourceFile> {
        let file = paths
            .iter()
            .map(|path| opener.open(path))
            .reduce(Result::or)
            .ok_or(io::ErrorKind::NotFound)??;
        let modified = file.metadata()?.modified;
        Ok(SourceFile {
            text: file.read_start(MAX_SOURCE_BYTES)?,
            is_newer: built.is_some_and(|built| modified > built),
        })
    };
    let source = read()
        .inspect_err(|error| log_once!(Warn, "cannot read the source file {}: {error}", path.display()));
    source.ok().filter(|source| !source.text.contains(&0))
}

fn copy_lines(excerpt: &mut Excerpt, source: &[u8], wanted: &[u32]) {
    let lines: Vec<_> = source.strip_suffix(b"\n").unwrap_or(source).split(|&byte| byte == b'\n').collect();
    for number in wanted
        .iter()
        .flat_map(|line| line.saturating_sub(CONTEXT_LINES).max(1)..=line.saturating_add(CONTEXT_LINES))
    {
        let Some(line) = lines.get(number as usize - 1) else { continue };
        let text = String::from_utf8_lossy(&line[..line.len().min(MAX_LINE_BYTES)]);
        excerpt.lines.insert(number, text.trim_end().replace('\t', "    ").into());
    }
}

impl HotCodeCapture {
    /// Call it after each interval.
    pub fn capture_recent(
        &mut self,
        out: &mut EventWriter,
        recording: &Recording,
        sites: &Sites,
        processes: &Processes,
    ) {
        self.intervals_since_capture += 1;
        let has_new_frames = self.frames != recording.frames.len();
        self.frames = recording.frames.len();
        if has_new_frames || self.intervals_since_capture == CALM_INTERVALS {
            let first = recording.intervals.len() - std::mem::take(&mut self.intervals_since_capture);
            self.capture(out, recording, first, sites, processes);
        }
    }

    pub fn capture_all(
        &mut self,
        out: &mut EventWriter,
        recording: &Recording,
        sites: &Sites,
        processes: &Processes,
    ) {
        self.capture(out, recording, 0, sites, processes);
    }

    /// Copies what is hot in the intervals from `first` on.
    fn capture(
        &mut self,
        out: &mut EventWriter,
        recording: &Recording,
        first: usize,
        sites: &Sites,
        processes: &Processes,
    ) {
        for basis in [Basis::Samples, Basis::Waits, Basis::Allocations] {
            let (frames, total) =
                count_samples(recording, processes, first..recording.intervals.len(), basis);
            self.capture_hot(out, recording, (&frames, total), sites, processes);
        }
    }

    fn capture_hot(
        &mut self,
        out: &mut EventWriter,
        recording: &Recording,
        (frames, total): (&FxHashMap<FrameId, FrameSamples>, u64),
        sites: &Sites,
        processes: &Processes,
    ) {
        let mut routines = FxHashMap::<_, u64>::default();
        let mut functions = FxHashMap::<_, u64>::default();
        for (&frame, &FrameSamples { samples, .. }) in frames {
            let frame = &recording.frames[frame];
            if let Some(site) = frame.site {
                *routines.entry(frame.location.at(site.routine)).or_default() += samples;
            }
            for &function in frame.functions.iter() {
                *functions.entry(function).or_default() += samples;
            }
        }

        let spent = recording.listings.routines.values().map(|code| code.len()).sum();
        let least = threshold(total, spent, MAX_CODE_BYTES);
        let is_wanted = |(start, samples): &(Location, u64)| {
            *samples >= least && !recording.listings.routines.contains_key(start)
        };
        let code: Vec<_> = routines
            .into_iter()
            .filter(is_wanted)
            .filter_map(|(start, _)| Some((start, sites.code(start)?.clone())))
            .collect();

        let least = threshold(total, self.tried.len(), MAX_SOURCE_LINES);
        let mut files = FxHashMap::<(Text, Pid), (Location, Vec<u32>)>::default();
        for (&frame, FrameSamples { reader, .. }) in frames {
            let frame = &recording.frames[frame];
            let lines = frame
                .functions
                .iter()
                .zip(frame.lines.iter())
                .filter(|(function, _)| functions[function] >= least);
            let Some(pid) = *reader else { continue };
            for line in
                lines.filter_map(|(_, line)| line.as_ref()).filter(|line| self.tried.insert((*line).clone()))
            {
                let (_, numbers) =
                    files.entry((line.file.clone(), pid)).or_insert((frame.location, Vec::new()));
                numbers.push(line.line);
            }
        }

        for (start, code) in code {
            out.define(Resolved::Routine { start, code });
        }
        for ((file, pid), (location, numbers)) in files {
            let Some(source) = read_source(processes, pid, location, Path::new(&*file)) else { continue };
            let mut lines = Excerpt { is_newer: source.is_newer, ..Excerpt::default() };
            copy_lines(&mut lines, &source.text, &numbers);
            out.define(Resolved::SourceLines { file, lines: lines.into() });
        }
    }
}
