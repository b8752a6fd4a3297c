//! A line on standard error that shows how far things are.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::termios::tcgetwinsize;
use unicode_width::UnicodeWidthChar;

use crate::model::{Format, Requests, Text};

const BEAT: Duration = Duration::from_millis(500);

/// Its line is taken away when it is dropped.
#[derive(Default)]
pub struct Progress {
    is_shown: bool,
    last_beat: Option<Instant>,
}

impl Progress {
    /// Replaces the last one. Only a terminal gets these.
    pub fn show(&mut self, line: &str) {
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let Some(size) = tcgetwinsize(io::stderr()).ok().filter(|_| !is_dumb) else { return };
        let mut room = usize::from(if size.ws_col > 0 { size.ws_col } else { 80 }) - 1;
        let fits = |c: &char| room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_some();
        let line: String = Text::new(line).chars().take_while(fits).collect();
        self.is_shown = io::stderr().write_all(format!("\r{line}\x1b[K").as_bytes()).is_ok();
    }

    /// The same, twice a second at most.
    pub fn beat(&mut self, line: impl FnOnce() -> String) {
        if self.last_beat.get_or_insert_with(Instant::now).elapsed() >= BEAT {
            self.last_beat = None;
            self.show(&line());
        }
    }

    /// A line that stays, wherever standard error goes.
    pub fn say(&mut self, line: &str) {
        self.clear();
        let _ = writeln!(io::stderr(), "stalltop: {}", Text::new(line));
    }

    fn clear(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            let _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }

    pub fn of_load(elapsed: Duration, requests: Option<&Requests>) -> String {
        let seconds = elapsed.as_secs();
        let Some(requests) = requests else { return format!("{seconds} s") };
        let asked = requests.rate.map(|rate| format!(" of {}", Format::Count.show(rate))).unwrap_or_default();
        let p99 =
            requests.latency.percentile(99.0).map_or("-".into(), |nanos| Format::Time.show(nanos.0 as f64));
        format!(
            "{seconds} s: {}{asked} req/s, p99 {p99}, {} in flight, {} connections, {} errors",
            requests.throughput().show(Format::Count),
            requests.in_flight().show(Format::Count),
            requests.open,
            requests.error_count()
        )
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
