//! The maps that bpftrace prints, where their keys hold stacks and their values are counts or sums:
//!
//! ```text
//! @reads[
//!     vfs_read+1
//!     do_syscall_64+96
//! ,
//!     read+18
//! , nginx]: 25
//! ```
//!
//! Each such map becomes an event. The parts of a key that are no stacks name the thread.

use std::io::BufRead;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex_lite::Regex;
use rustc_hash::FxHashSet;

use super::{LAST_STACK_CUT, PrintedStack, joined, sample_count};
use crate::formats::import::events::Import;
use crate::formats::import::lines::{self, Line, Outcome};
use crate::model::{Pid, Series, SummedSamples, Tid, Unit};

/// What one entry without a stack adds to the footprint while it is held back.
const HELD_ENTRY_BYTES: usize = 256;

/// One key of a map.
#[derive(Default)]
struct Key {
    map: String,
    words: Vec<String>,
    stacks: Vec<PrintedStack>,
}

impl Key {
    /// Takes the parts of the key that are no frames, such as `, nginx, 41`. Frames after them are another stack.
    fn add_words(&mut self, text: &str) -> Result<()> {
        let words = text.split(',').map(str::trim).filter(|word| !word.is_empty());
        self.words.extend(words.map(String::from));
        self.stacks.push(PrintedStack::default());
        if self.words.len() + self.stacks.len() > 64 {
            bail!("a key of a map has too many parts; check that it is a profile");
        }
        Ok(())
    }

    fn has_frames(&self) -> bool {
        !self.stacks.iter().all(PrintedStack::is_empty)
    }

    fn import(self, total: u64, import: &mut Import) -> Result<()> {
        let event = if self.map.is_empty() { Series::SAMPLES } else { &self.map };
        let column = import.columns.named(event, Unit::Count)?;
        let task = if self.words.is_empty() {
            import.all_threads()
        } else {
            import.task(Pid(0), Tid(0), self.words.join(" ").into())
        };
        let stack = joined(self.stacks, import)?;
        let count = sample_count(total);
        import.add(SummedSamples { time: None, column, task, stack, count, weight: total as f64 })
    }
}

#[derive(Default)]
struct Reader {
    /// The key whose closing bracket has not come yet.
    open: Option<Key>,
    maps_with_stacks: FxHashSet<String>,
    /// An empty stack prints as nothing. Such an entry counts only if its map has stacks, which may come later.
    without_frames: Vec<(Key, u64)>,
}

/// The name of the map and the rest of a line that begins like `@name[`.
fn opening(line: &str) -> Option<(&str, &str)> {
    let (map, rest) = line.strip_prefix('@')?.split_once('[')?;
    map.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_').then_some((map, rest))
}

impl Reader {
    fn read_line(&mut self, line: &str, import: &mut Import) -> Result<Outcome> {
        // The terminal echoes the key that ends bpftrace.
        let mut rest = line.trim_start_matches("^C").trim_start();
        let mut is_frame = !rest.starts_with(',');
        if let Some((map, after)) = opening(rest) {
            self.open = Some(Key { map: map.into(), ..Key::default() });
            rest = after;
            is_frame = false;
        }
        // A script may print anything between its maps.
        let Some(mut key) = self.open.take() else { return Ok(Outcome::Ignored) };
        if let Some((words, value)) = rest.rsplit_once("]:") {
            key.add_words(words)?;
            return self.close(key, value.trim(), import);
        }
        match key.stacks.last_mut() {
            Some(_) if is_frame && rest.is_empty() => {}
            Some(stack) if is_frame => stack.push(rest, import)?,
            _ => key.add_words(rest)?,
        }
        self.open = Some(key);
        Ok(Outcome::Ignored)
    }

    fn close(&mut self, key: Key, value: &str, import: &mut Import) -> Result<Outcome> {
        match (value.parse(), key.has_frames()) {
            (Ok(total), true) => {
                self.maps_with_stacks.insert(key.map.clone());
                key.import(total, import)?;
            }
            (Ok(total), false) => {
                let words: usize = key.words.iter().map(String::len).sum();
                import.footprint.name_bytes += HELD_ENTRY_BYTES + key.map.len() + words;
                import.check_footprint()?;
                self.without_frames.push((key, total));
            }
            (Err(_), true) => return Ok(Outcome::Invalid("the value of its stack is no count or sum")),
            (Err(_), false) => return Ok(Outcome::Ignored),
        }
        Ok(Outcome::Data)
    }
}

pub fn matches(head: &str) -> bool {
    static MAP: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^(\^C)?[ \t]*@\w*(\[([^;\n]*,)?[ \t\r]*$|(\[[^\n]*\])?:( |\r?$))")
            .expect("the pattern is a tested constant")
    });
    MAP.is_match(head)
}

pub fn read(input: &mut dyn BufRead, import: &mut Import) -> Result<()> {
    let mut reader = Reader::default();
    let outcome = lines::read_each(input, import, |Line { text, .. }, import| {
        reader.read_line(&String::from_utf8_lossy(text), import)
    });
    let is_read_to_the_end = input.fill_buf().is_ok_and(<[u8]>::is_empty);
    if is_read_to_the_end && reader.maps_with_stacks.is_empty() {
        bail!(
            "it is the output of bpftrace, but no map has counts by stack; count them as in @[kstack, ustack, comm] = count()"
        );
    }
    outcome?;
    for (key, total) in reader.without_frames {
        if reader.maps_with_stacks.contains(&key.map) {
            key.import(total, import)?;
        }
    }
    if reader.open.is_some() {
        import.notice(LAST_STACK_CUT);
    }
    Ok(())
}
