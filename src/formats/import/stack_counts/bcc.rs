//! The stacks that BCC's `profile`, `offcputime`, `offwaketime` and `stackcount` print. Each is indented, may end in a
//! line that names the process, and is followed by its count.

use std::io::BufRead;
use std::mem::take;
use std::sync::LazyLock;

use anyhow::Result;
use regex_lite::Regex;

use super::{LAST_STACK_CUT, PrintedStack, joined, sample_count};
use crate::formats::import::events::Import;
use crate::formats::import::lines::{self, Line, Outcome};
use crate::model::{Pid, Series, SummedSamples, TaskId, Tid, Unit};

/// How the lines begin that the tools print around their stacks.
const MESSAGES: [&str; 7] = ["Tracing ", "Sampling ", "Detaching", "WARNING", "^C", "[...]", "#"];

/// The text in a name that Python 3 has printed as `b'name'`.
fn unquoted(name: &str) -> &str {
    name.strip_prefix("b'").and_then(|name| name.strip_suffix('\'')).unwrap_or(name)
}

/// The name and the id in `-  nginx (41)`, `nginx [41]` or `target:  nginx 41`.
fn process_in(line: &str) -> Option<(&str, i32)> {
    let (name, id) = if let Some(rest) = line.strip_prefix('-') {
        rest.strip_suffix(')')?.rsplit_once(" (")?
    } else if let Some(rest) = line.strip_prefix("target:") {
        rest.rsplit_once(' ')?
    } else {
        line.strip_suffix(']')?.rsplit_once(" [")?
    };
    Some((unquoted(name.trim()), id.parse().ok()?))
}

/// `stackcount -T` prints the time of day between its intervals.
fn is_message(line: &str) -> bool {
    let is_clock = line.len() == 8 && line.split(':').all(|part| part.parse::<u8>().is_ok());
    is_clock || MESSAGES.iter().any(|start| line.starts_with(start))
}

pub fn matches(head: &str) -> bool {
    static STACK_END: LazyLock<Regex> = LazyLock::new(|| {
        let process = r"(-[ \t]+[^\n]+ \(\d+\)|[^\n]+ \[\d+\]|target:[^\n]+ \d+)";
        Regex::new(&format!(r"(?m)^[ \t]+{process}\s*\n[ \t]+\d+[ \t\r]*$|^Tracing \d+ functions for "))
            .expect("the pattern is a tested constant")
    });
    STACK_END.is_match(head)
}

pub fn read(head: &str, input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    let is_time = head.lines().any(|line| line.starts_with("Tracing ") && line.contains(" time (us)"));
    let column = if is_time {
        import.columns.named(Series::OFF_CPU, Unit::Nanoseconds)?
    } else {
        import.columns.named(Series::SAMPLES, Unit::Count)?
    };
    let mut frames = PrintedStack::default();
    let mut process: Option<TaskId> = None;
    lines::read_each(input, import, |Line { text, .. }, import| {
        let line = String::from_utf8_lossy(text);
        let content = line.trim_start();
        let is_delimiter = content.split_whitespace().all(|word| word == "--");
        if is_delimiter || is_message(&line) {
            return Ok(Outcome::Ignored);
        }
        if content.len() == line.len() {
            return Ok(Outcome::Invalid("it is not indented like a frame or a count"));
        }
        if let Some((name, id)) = process_in(content) {
            process = Some(import.task(Pid(id), Tid(id), name.into()));
            import.check_footprint()?;
        } else if let Ok(total) = content.parse::<u64>() {
            let stack = joined(vec![take(&mut frames)], import)?;
            let task = process.take().unwrap_or_else(|| import.all_threads());
            let (count, weight) =
                if is_time { (1, total as f64 * 1000.0) } else { (sample_count(total), total as f64) };
            import.add(SummedSamples { time: None, column, task, stack, count, weight })?;
        } else {
            frames.push(unquoted(content), import)?;
        }
        Ok(Outcome::Data)
    })?;
    if !frames.is_empty() {
        import.notice(LAST_STACK_CUT);
    }
    Ok(())
}
