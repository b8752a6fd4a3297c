//! Folded stacks: `outer;inner COUNT`, or with two counts as `difffolded` writes them.

use std::io::BufRead;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::builder::{Import, Sample};
use super::frames;
use super::lines::{self, Line};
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

/// A name may end in a number, but not every name in a file does.
fn has_two_counts(head: &str) -> bool {
    let whole_lines =
        head.rsplit_once('\n').map_or("", |split| split.0).lines().map(|line| line.trim().as_bytes());
    let has_two = |line| split_count(line).and_then(|(rest, _)| split_count(rest)).is_some();
    let lines = Vec::from_iter(whole_lines.filter(|line| !is_idle(line)));
    lines.len() > 1 && lines.into_iter().all(has_two)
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
        for end in memchr::memchr_iter(b';', &text[from..]).map(|at| from + at).chain([text.len()]) {
            let name = text[std::mem::replace(&mut start, end + 1)..end].trim_ascii();
            if name.is_empty() {
                continue;
            }
            let frame = self.frames.get(name).copied().unwrap_or_else(|| {
                let frame = import.frame(frames::function(&String::from_utf8_lossy(name), None));
                *self.frames.entry(name.into()).or_insert(frame)
            });
            self.ends.push((end, import.recorder.stack(self.ends.last().map(|end| end.1), frame)));
            import.check_depth(self.ends.len())?;
        }
        text.clone_into(&mut self.last);
        Ok(self.ends.last().map(|end| end.1))
    }
}

pub fn read(head: &str, input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    let mut columns = vec![import.series(Series::SAMPLES, Unit::Count)?];
    if has_two_counts(head) {
        columns.push(import.series("before", Unit::Count)?);
        import
            .notice("each line has two counts; the second is shown, and the first is the event named before");
    }
    let (task, mut stacks) = (import.all_threads(), Stacks::default());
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
        let stack = stacks.intern(rest, import)?.map_or_else(|| import.stack([]), Ok)?;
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
