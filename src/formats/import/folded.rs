//! Folded stacks: `outer;inner COUNT`, or with two counts as `difffolded` writes them.

use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::Result;
use regex_lite::Regex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::builder::{Import, Sample};
use super::lines::{self, Line};
use super::py_spy::{self, Commands};
use super::{HEAD_BYTES, frames};
use crate::model::{FrameId, Series, StackId, Unit};

/// What comes before the last word, and that word as a count.
fn split_count(line: &[u8]) -> Option<(&[u8], f64)> {
    let (stack, word) = line.split_at(line.iter().rposition(u8::is_ascii_whitespace)?);
    let word = std::str::from_utf8(&word[1..])
        .ok()
        .filter(|word| word.starts_with(|first: char| first.is_ascii_digit() || first == '.'))?;
    Some((stack.trim_ascii_end(), word.parse().ok().filter(|&count| count <= u64::MAX as f64)?))
}

fn is_idle(line: &[u8]) -> bool {
    line.is_empty() || line.starts_with(b"#")
}

/// The lines of `head` that are neither blank nor comments, but for a last one that may be cut.
fn content_lines(head: &str) -> Vec<&str> {
    let whole =
        if head.len() < HEAD_BYTES as usize { head } else { head.rsplit_once('\n').unwrap_or_default().0 };
    whole.lines().map(str::trim_end).filter(|line| !is_idle(line.trim_start().as_bytes())).collect()
}

/// A name may end in a number, but not every name in a file does. And a file with two counts never repeats a
/// stack, so in `worker 1 75` and `worker 2 25` the first number belongs to the name.
fn has_two_counts(lines: &[&str]) -> bool {
    let mut stacks = FxHashSet::default();
    let is_new_stack = |line: &&str| {
        let split = split_count(line.trim().as_bytes()).and_then(|(rest, _)| split_count(rest));
        split.is_some_and(|(stack, _)| stacks.insert(stack.to_vec()))
    };
    lines.len() > 1 && lines.iter().all(is_new_stack)
}

/// A line of a log or a table has a date or a time of day where a stack has the name of a thread or a function.
fn is_dated(root: &str) -> bool {
    static DATE_OR_CLOCK: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^\[?\d{4}-\d\d-\d\d|(^|[ \[]|\d[T:])\d\d:\d\d:\d\d")
            .expect("the pattern is a tested constant")
    });
    // py-spy puts a command line there, which may hold anything.
    !root.starts_with("process ") && DATE_OR_CLOCK.is_match(root)
}

/// Sentences and source code have several words before a semicolon, and a space after each. So may a stack
/// that begins with a thread's name, but then its parts look like frames.
fn is_prose(stack: &str) -> bool {
    let Some((root, rest)) = stack.split_once(';') else { return false };
    let has_words = root.contains(' ') && !root.ends_with([' ', ')']);
    let is_spaced = rest.split(';').all(|part| part.is_empty() || part.starts_with(' '));
    let callees = Vec::from_iter(rest.split(';').map(str::trim));
    let are_functions =
        callees.len() > 1 && callees.iter().all(|name| !name.contains(' ') || has_signature(name));
    let are_frames = callees.iter().all(|name| is_lone_frame(name)) && (is_lone_frame(root) || are_functions);
    has_words && is_spaced && !are_frames
}

fn has_signature(name: &str) -> bool {
    name.contains("::") || name.ends_with([')', '>', ']'])
}

/// Whether a stack of one frame is the name of a function or a thread, and not a sentence or a table's row.
fn is_lone_frame(name: &str) -> bool {
    let words = Vec::from_iter(name.split(' '));
    // A thread may have a number, but not a fraction or a negative one.
    let is_measurement = |word: &&str| word.contains(['.', '-']) && word.parse::<f64>().is_ok();
    words[0].contains(|letter: char| letter.is_alphabetic() || letter == '_')
        && !name.ends_with([':', '=', ','])
        && !name.contains('\t')
        && !name.contains("=\"")
        && !words.contains(&"")
        && !words.last().is_some_and(is_measurement)
        && (words.len() <= 2 || has_signature(name))
}

/// Much text has lines that end in a number. So at least half of the lines must be stacks, and nearly all
/// of them if no stack has a second frame.
pub fn is_one(head: &str) -> bool {
    let lines = content_lines(head);
    let counts = if has_two_counts(&lines) { 2 } else { 1 };
    let stack_of = |line| {
        let stack = (0..counts).try_fold(str::as_bytes(line), |rest, _| Some(split_count(rest)?.0))?;
        str::from_utf8(stack).ok()
    };
    let stacks = Vec::from_iter(lines.iter().copied().filter_map(stack_of));
    let roots = Vec::from_iter(stacks.iter().filter_map(|stack| Some(stack.split_once(';')?.0)));
    let is_stack = |stack: &str| match stack.split_once(';') {
        Some((root, _)) => !is_dated(root) && !is_prose(stack) && stack.contains(char::is_alphabetic),
        // py-spy writes a count alone for samples that had no stack.
        None if stack.is_empty() => !roots.is_empty(),
        None => roots.contains(&stack) || is_lone_frame(stack) && !is_dated(stack),
    };
    // A table has its numbers in a column, or several of them in each row.
    let is_aligned = lines.iter().filter(|line| line.contains("  ")).count() * 2 > lines.len();
    if roots.is_empty() && (is_aligned || counts > 1) {
        return false;
    }
    let good = stacks.iter().filter(|stack| is_stack(stack)).count();
    if roots.is_empty() { good * 10 >= lines.len() * 9 } else { good * 2 >= lines.len() }
}

#[derive(Default)]
struct Stacks {
    frames: FxHashMap<Box<[u8]>, FrameId>,
    /// The last stack, and where each of its frames ends. Files are sorted, so most of the next is the same.
    last: Vec<u8>,
    ends: Vec<(usize, StackId)>,
}

impl Stacks {
    fn intern(&mut self, text: &[u8], import: &mut Import) -> Result<Option<StackId>> {
        let shared =
            text.chunks(16).zip(self.last.chunks(16)).take_while(|(new, old)| new == old).count() * 16;
        self.ends
            .truncate(self.ends.partition_point(|end| end.0 < shared.min(text.len()).min(self.last.len())));
        let from = self.ends.last().map_or(0, |end| end.0 + 1);
        let mut start = from;
        let mut frames_read = 0;
        for end in memchr::memchr_iter(b';', &text[from..]).map(|at| from + at).chain([text.len()]) {
            frames_read += 1;
            let name = text[std::mem::replace(&mut start, end + 1)..end].trim_ascii();
            // BCC's tools put a dash between the user's frames and the kernel's.
            if name.is_empty() || name == b"-" {
                continue;
            }
            let frame = self.frames.get(name).copied().unwrap_or_else(|| {
                let frame = import.frame(frames::function(&String::from_utf8_lossy(name), None));
                *self.frames.entry(name.into()).or_insert(frame)
            });
            self.ends.push((end, import.call(self.ends.last().map(|end| end.1), frame)));
            import.check_depth(self.ends.len())?;
        }
        import.count_frames_read(frames_read)?;
        import.check_size()?;
        text.clone_into(&mut self.last);
        Ok(self.ends.last().map(|end| end.1))
    }
}

pub fn read(head: &str, input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    let mut columns = vec![import.series(Series::SAMPLES, Unit::Count)?];
    if has_two_counts(&content_lines(head)) {
        columns.push(import.series("before", Unit::Count)?);
        import
            .notice("each line has two counts; the second is shown, and the first is the event named before");
    }
    let (task, mut stacks) = (import.all_threads(), Stacks::default());
    let mut commands = Commands::default();
    lines::each(input, import, |line, import| {
        let (mut rest, mut counts) = (line.trim_ascii_start(), [0.0; 2]);
        if is_idle(rest) {
            return Ok(Line::Idle);
        }
        // py-spy writes a count alone for samples that had no stack.
        if rest.len() < line.len() {
            rest = &line[line.len() - rest.len() - 1..];
        }
        for count in &mut counts[..columns.len()] {
            let Some(split) = split_count(rest) else { return Ok(Line::Bad("it does not end in a count")) };
            (rest, *count) = split;
        }
        if py_spy::ends_in_command(line) {
            return Ok(Line::Bad("its command line is cut"));
        }
        let text = commands.mask(rest, import);
        let stack = stacks.intern(&text, import)?.map_or_else(|| import.stack([]), Ok)?;
        for (&series, weight) in columns.iter().zip(counts).filter(|column| column.1 > 0.0) {
            import.add(Sample {
                time: None,
                series,
                task,
                stack,
                count: (weight.round() as u32).max(1),
                weight,
            })?;
        }
        Ok(Line::Good)
    })
}
