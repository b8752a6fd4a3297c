//! Goes through a text line by line, and accounts for those that cannot be read.

use std::io::{BufRead, Read};

use anyhow::{Result, anyhow, bail, ensure};

use super::UNKNOWN;
use super::builder::Import;

const MAX_LINE_BYTES: u64 = 16 << 20;
/// Bad lines that are quoted, and those whose number is given after them.
const QUOTED: usize = 5;
const NUMBERED: usize = 100;
/// After so many bad lines and no good one, the rest is not looked at.
const PATIENCE: usize = 100;

pub enum Line {
    Good,
    /// It is blank, or a comment.
    Idle,
    /// With what is wrong with it.
    Bad(&'static str),
}

/// `read` is given each line without the white space at its end.
pub fn each(
    input: &mut dyn BufRead,
    import: &mut Import,
    mut read: impl FnMut(&[u8], &mut Import) -> Result<Line>,
) -> Result<()> {
    let (mut line, mut good, mut bad, mut quotes, mut numbers) = (Vec::new(), 0, 0, Vec::new(), Vec::new());
    for number in 1_u64.. {
        line.clear();
        if input.take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)? == 0 || good == 0 && bad >= PATIENCE {
            break;
        }
        ensure!(
            line.len() as u64 <= MAX_LINE_BYTES,
            "line {number} is longer than {} MiB; check that it is a profile",
            MAX_LINE_BYTES >> 20
        );
        ensure!(
            number > 1 || line.ends_with(b"\n") || !line.trim_ascii_end().contains(&b'\r'),
            "its lines end in a carriage return alone; convert it with tr '\\r' '\\n'"
        );
        let line = line.trim_ascii_end();
        match read(line, import).map_err(|error| anyhow!("line {number}: {error}"))? {
            Line::Good => good += 1,
            Line::Idle => {}
            Line::Bad(why) => {
                bad += 1;
                if quotes.len() < QUOTED {
                    let end = String::from_utf8_lossy(line[line.len().saturating_sub(60)..].trim_ascii());
                    quotes.push(format!(
                        "line {number} was left out, as {why}: {}{end}",
                        if line.len() > 60 { "…" } else { "" }
                    ));
                } else if numbers.len() < NUMBERED {
                    numbers.push(number.to_string());
                }
            }
        }
    }
    if good == 0 && bad == 0 {
        bail!("it has only blank lines and comments; record a busier target");
    }
    ensure!(bad <= QUOTED.max(good) && good > 0, UNKNOWN);
    quotes.into_iter().for_each(|quote| import.notice(quote));
    if bad > QUOTED {
        let rest = if bad > QUOTED + NUMBERED { " and later ones" } else { "" };
        import.notice(format!("{} more lines were left out: {}{rest}", bad - QUOTED, numbers.join(", ")));
    }
    Ok(())
}
