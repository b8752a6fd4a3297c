//! Folded stacks: `outer;inner COUNT`, or with two counts as `difffolded` writes them.

use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::Result;
use regex_lite::Regex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::events::Import;
use super::input::HEAD_BYTES;
use super::lines::{self, Line, Outcome};
use super::py_spy::MaskedCommands;
use super::{limits, names};
use crate::model::{FrameKey, Series, StackKey, SummedSamples, Unit};

/// Splits a line into the text before its last word, and that word as a count.
fn split_count(line: &[u8]) -> Option<(&[u8], f64)> {
    let (stack, word) = line.split_at(line.iter().rposition(u8::is_ascii_whitespace)?);
    let word = std::str::from_utf8(&word[1..])
        .ok()
        .filter(|word| word.starts_with(|first: char| first.is_ascii_digit() || first == '.'))?;
    Some((stack.trim_ascii_end(), word.parse().ok().filter(|&count| count <= u64::MAX as f64)?))
}

fn is_blank_or_comment(line: &[u8]) -> bool {
    line.is_empty() || line.starts_with(b"#")
}

/// The lines of `head` that are neither blank nor comments, without a last one that may be cut.
fn content_lines(head: &str) -> Vec<&str> {
    let whole = if head.len() < HEAD_BYTES { head } else { head.rsplit_once('\n').unwrap_or_default().0 };
    whole
        .lines()
        .map(str::trim_end)
        .filter(|line| !is_blank_or_comment(line.trim_start().as_bytes()))
        .collect()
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

/// Sentences and source code have several words before the first semicolon, and a space after each semicolon. A stack
/// that begins with a thread's name may have that too, but then its parts look like frames.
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
pub fn matches(head: &str) -> bool {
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
    let valid = stacks.iter().filter(|stack| is_stack(stack)).count();
    if roots.is_empty() { valid * 10 >= lines.len() * 9 } else { valid * 2 >= lines.len() }
}

/// A frame of the previous stack.
struct Prefix {
    /// Where the frame's name ends in the text.
    end: usize,
    /// The stack from the root to this frame.
    stack: StackKey,
}

#[derive(Default)]
struct StackParser {
    frames: FxHashMap<Box<[u8]>, FrameKey>,
    /// Files are sorted, so a stack shares most of its text with the previous one, and that part is not parsed again.
    previous: Vec<u8>,
    prefixes: Vec<Prefix>,
}

impl StackParser {
    fn frame(&mut self, name: &[u8], import: &mut Import) -> FrameKey {
        if let Some(&frame) = self.frames.get(name) {
            return frame;
        }
        let frame = import.named_frame(names::function(&String::from_utf8_lossy(name), None));
        self.frames.insert(name.into(), frame);
        frame
    }

    fn parse(&mut self, text: &[u8], import: &mut Import) -> Result<StackKey> {
        let equal_chunks = text.chunks(16).zip(self.previous.chunks(16)).take_while(|(new, old)| new == old);
        let shared = (equal_chunks.count() * 16).min(text.len()).min(self.previous.len());
        self.prefixes.truncate(self.prefixes.partition_point(|prefix| prefix.end < shared));
        let from = self.prefixes.last().map_or(0, |prefix| prefix.end + 1);
        let mut stack = self.prefixes.last().map(|prefix| prefix.stack);
        let mut start = from;
        let mut frames_read = 0;
        for end in memchr::memchr_iter(b';', &text[from..]).map(|offset| from + offset).chain([text.len()]) {
            frames_read += 1;
            let name = text[start..end].trim_ascii();
            start = end + 1;
            // BCC's tools put a dash between the user's frames and the kernel's.
            if name.is_empty() || name == b"-" {
                continue;
            }
            let frame = self.frame(name, import);
            let longer = import.call(stack, frame);
            stack = Some(longer);
            self.prefixes.push(Prefix { end, stack: longer });
            limits::check_depth(self.prefixes.len())?;
        }
        import.count_frames_read(frames_read)?;
        import.check_footprint()?;
        text.clone_into(&mut self.previous);
        match stack {
            Some(stack) => Ok(stack),
            None => import.stack([]),
        }
    }
}

pub fn read(head: &str, input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    // Austin writes a line for each sample, which ends in its microseconds.
    let is_austin = head.starts_with("# austin: ");
    let (event, unit) = if is_austin { ("time", Unit::Nanoseconds) } else { (Series::SAMPLES, Unit::Count) };
    // The counts are read from the right.
    let mut columns = vec![import.columns.named(event, unit)?];
    if has_two_counts(&content_lines(head)) {
        columns.push(import.columns.named("before", Unit::Count)?);
        import
            .notice("each line has two counts; the second is shown, and the first is the event named before");
    }
    let task = import.all_threads();
    let mut stacks = StackParser::default();
    let mut commands = MaskedCommands::default();
    lines::read_each(input, import, |Line { text, is_cut }, import| {
        let mut rest = text.trim_ascii_start();
        if is_blank_or_comment(rest) {
            return Ok(Outcome::Ignored);
        }
        // py-spy writes a space and a count alone for samples that had no stack, so one space is kept.
        if rest.len() < text.len() {
            rest = &text[text.len() - rest.len() - 1..];
        }
        let mut weights = [0.0; 2];
        for weight in &mut weights[..columns.len()] {
            let Some((before, count)) = split_count(rest) else {
                return Ok(Outcome::Invalid("it does not end in a count"));
            };
            rest = before;
            *weight = count;
        }
        if is_cut {
            return Ok(Outcome::Invalid("its command line is cut"));
        }
        let masked = commands.mask(rest, import);
        let stack = stacks.parse(&masked, import)?;
        for (&column, weight) in columns.iter().zip(weights) {
            if weight > 0.0 {
                let (count, weight) =
                    if is_austin { (1, weight * 1e3) } else { ((weight.round() as u32).max(1), weight) };
                import.add(SummedSamples { time: None, column, task, stack, count, weight })?;
            }
        }
        Ok(Outcome::Data)
    })
}
