//! The text of `perf script`: a line for each sample, and an indented one for each of its frames.
//!
//! Which fields the first has depends on perf's version and on `-F`:
//! `NAME [PID/]TID [[CPU]] [TIME:] [PERIOD] [EVENT:] [ADDRESS SYMBOL (FILE)]`.

use std::io::BufRead;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::builder::{Import, Sample};
use super::frames;
use super::lines::{self, Line};
use crate::model::{FrameId, Module, Nanos, Origin, Pid, Series, StackId, Text, Tid};
use crate::target::redact;

struct Header<'a> {
    name: &'a str,
    pid: Pid,
    tid: Tid,
    time: Option<Nanos>,
    period: Option<u64>,
    event: Option<&'a str>,
    rest: &'a str,
}

/// Takes the next word off `text`, if `read` makes something of it.
fn take<'a, T>(text: &mut &'a str, read: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    read(word).inspect(|_| *text = rest.trim_start())
}

fn seconds(word: &str) -> Option<Nanos> {
    let (whole, fraction) = word.strip_suffix(':')?.split_once('.')?;
    let nanos: u64 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Nanos(whole.parse::<u64>().ok()?.checked_mul(Nanos::SECOND.0)?.checked_add(nanos)?))
}

impl<'a> Header<'a> {
    /// A name may have spaces and numbers in it, so each word in turn is tried as the thread's id.
    fn parse(line: &'a str) -> Option<Self> {
        let line = line.trim_start();
        let starts = line.match_indices([' ', '\t']).map(|found| found.0).take_while(|&at| at < 64);
        starts.filter_map(|at| Self::after(line[..at].trim_end(), line[at..].trim_start())).next()
    }

    fn after(name: &'a str, mut rest: &'a str) -> Option<Self> {
        let (pid, tid) = take(&mut rest, |ids| {
            let (pid, tid) = ids.split_once('/').unwrap_or((ids, ids));
            Some((Pid(pid.parse().ok()?), Tid(tid.parse().ok()?)))
        })?;
        take(&mut rest, |cpu| cpu.strip_prefix('[')?.strip_suffix(']')?.parse::<i32>().ok());
        let time = take(&mut rest, seconds);
        let period = take(&mut rest, |period| period.parse().ok());
        let event = take(&mut rest, |event| event.strip_suffix(':').filter(|_| seconds(event).is_none()));
        (time.is_some() || event.is_some()).then_some(Self { name, pid, tid, time, period, event, rest })
    }
}

/// The address, the symbol and the file in `7f12 write+0x4f (/usr/lib/libc.so.6)`.
fn split_frame(mut line: &str) -> Option<(u64, &str, Option<&str>)> {
    let address = take(&mut line, |address| u64::from_str_radix(address, 16).ok())?;
    // A symbol may have brackets too, but not after a space.
    let open = ["(/", "([", "(inlined)"]
        .iter()
        .find_map(|start| line.rfind(start))
        .or_else(|| Some(line.rfind(" (")? + 1));
    let (symbol, file) =
        match open.filter(|&at| line.ends_with(')') && (at == 0 || line[..at].ends_with(' '))) {
            Some(at) => (line[..at].trim_end(), Some(&line[at + 1..line.len() - 1])),
            None => (line, None),
        };
    let is_offset = |digits: &str| digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    Some((
        address,
        symbol.rsplit_once("+0x").filter(|split| is_offset(split.1)).map_or(symbol, |split| split.0),
        file,
    ))
}

pub fn is_one(head: &str) -> bool {
    let mut lines =
        head.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#')).take(20).peekable();
    let is_sample = |line: &str| {
        Header::parse(line).is_some_and(|header| header.time.is_some() || header.rest.is_empty())
    };
    // A header of `--header` may fill all that is looked at.
    lines.peek().is_none() && head.starts_with("# ========") || lines.any(is_sample)
}

#[derive(Default)]
struct Reader {
    /// The sample whose frames are being read, with no stack yet, and those frames from the innermost.
    open: Option<(Sample, Vec<String>)>,
    /// By a frame's text and the file of its caller, if it was inlined there.
    known: FxHashMap<(String, Text), FrameId>,
}

impl Reader {
    fn frame(&mut self, text: String, caller: Option<FrameId>, import: &mut Import) -> FrameId {
        let recording = import.recorder.recording();
        let host = caller
            .filter(|_| text.ends_with("(inlined)"))
            .map(|frame| &recording.functions[recording.frames[frame].functions[0]]);
        let host = host.map(|it| Module { name: it.module.clone(), origin: it.origin, ..frames::module("") });
        *self
            .known
            .entry((text, host.as_ref().map(|host| host.name.clone()).unwrap_or_default()))
            .or_insert_with_key(|(text, _)| {
                let (address, symbol, file) = split_frame(text).unwrap_or_default();
                let module = match host.unwrap_or_else(|| {
                    frames::module(file.filter(|&file| file != "inlined").unwrap_or_default())
                }) {
                    module if address >> 48 == 0xffff && module.origin != Origin::Kernel => {
                        frames::module("[kernel.kallsyms]")
                    }
                    module => module,
                };
                import.frame(frames::function(symbol, Some(&module)))
            })
    }

    fn close(&mut self, import: &mut Import) -> Result<()> {
        let Some((sample, texts)) = self.open.take() else { return Ok(()) };
        let mut frames = Vec::new();
        for text in texts.into_iter().rev() {
            frames.push(self.frame(text, frames.last().copied(), import));
        }
        let stack = import.stack(frames)?;
        import.add(Sample { stack, ..sample })
    }

    fn begin(&mut self, header: &Header, import: &mut Import) -> Result<Line> {
        self.close(import)?;
        if header.rest.starts_with("PERF_RECORD_")
            || header.event.is_some_and(|event| event.starts_with("PERF_RECORD_"))
        {
            return Ok(Line::Idle);
        }
        let series = import.event(header.event.unwrap_or(Series::SAMPLES), header.period.is_some())?;
        let (task, weight) =
            (import.task(header.pid, header.tid, header.name.into()), header.period.unwrap_or(1) as f64);
        // Without a call chain, the one frame is on this line.
        let frame = Some(header.rest).filter(|rest| split_frame(rest).is_some_and(|frame| frame.2.is_some()));
        let sample = Sample { time: header.time, series, task, stack: StackId(0), count: 1, weight };
        self.open = Some((sample, frame.into_iter().map(String::from).collect()));
        Ok(Line::Good)
    }

    fn line(&mut self, line: &str, import: &mut Import) -> Result<Line> {
        let text = line.trim_start();
        if text.is_empty() {
            return self.close(import).map(|()| Line::Idle);
        }
        if let Some(header) = Header::parse(line)
            .filter(|it| it.time.is_some() || text.len() == line.len() && !line.starts_with('#'))
        {
            return self.begin(&header, import);
        }
        Ok(match &mut self.open {
            _ if text.starts_with('#') => describe(text, import),
            Some((_, frames)) if text.len() < line.len() && split_frame(text).is_some() => {
                frames.push(text.into());
                import.check_depth(frames.len()).map(|()| Line::Good)?
            }
            // What `-F +srcline` adds.
            Some(_)
                if text.len() < line.len()
                    && !text.trim_end_matches(" (inlined)").contains(' ')
                    && text.contains([':', '[']) =>
            {
                Line::Idle
            }
            _ => Line::Bad("it is neither a sample nor one of its frames"),
        })
    }
}

/// Takes what it can from a line of `--header`.
fn describe(comment: &str, import: &mut Import) -> Line {
    let (meta, (key, value)) = (import.recorder.meta_mut(), comment.split_once(" : ").unwrap_or_default());
    match key.trim_start_matches(['#', ' ']) {
        "hostname" => meta.machine.host = value.into(),
        "os release" => meta.machine.kernel = value.into(),
        "arch" => meta.machine.arch = value.into(),
        "cpudesc" => meta.machine.cpu = value.into(),
        "nrcpus online" => meta.machine.cpus = value.parse().unwrap_or(0),
        "cmdline" => {
            meta.command = redact::command(&Vec::from_iter(value.split(' ').map(String::from)))
                .into_iter()
                .map(Text::from)
                .collect()
        }
        _ => {}
    }
    Line::Idle
}

pub fn read(input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    let mut reader = Reader::default();
    lines::each(input, import, |line, import| reader.line(&String::from_utf8_lossy(line), import))?;
    reader.close(import)
}
