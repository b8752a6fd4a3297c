//! Collects a launched command's output as lines of plain text.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use crate::model::Text;
use crate::sys;

const MAX_LINES: usize = 5000;
const MAX_LINE_BYTES: usize = 2000;

/// The newest lines of output.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputLines {
    /// How many earlier lines were let go.
    pub dropped: usize,
    pub lines: VecDeque<Text>,
}

#[derive(Clone, Default)]
pub struct Output(Arc<Mutex<Transcript>>);

impl Output {
    /// Also returns the descriptor for the command to write to.
    pub(super) fn capture() -> io::Result<(Self, OwnedFd)> {
        // On a terminal, programs flush each line as they would for the user.
        let (reader, writer) = sys::pty::open().or_else(|_| io::pipe().map(|(r, w)| (r.into(), w.into())))?;
        let output = Self::default();
        let shared = output.0.clone();
        std::thread::Builder::new().name("output".into()).spawn(move || {
            let (mut reader, mut buffer) = (File::from(reader), vec![0; 16 << 10]);
            loop {
                match reader.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Ok(0) | Err(_) => break,
                    Ok(length) => {
                        shared.lock().unwrap_or_else(PoisonError::into_inner).feed(&buffer[..length])
                    }
                }
            }
        })?;
        Ok((output, writer))
    }

    pub fn lines(&self) -> OutputLines {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).lines()
    }
}

/// Where in an escape sequence the stream is.
#[derive(Clone, Copy, Default)]
enum Escape {
    #[default]
    Outside,
    Begun,
    /// After `ESC [`, until a final byte.
    Control,
    /// After `ESC ]` and its kin, until a bell or the next escape.
    String,
}

#[derive(Default)]
struct Transcript {
    done: OutputLines,
    current: Vec<u8>,
    /// After a carriage return, more text starts the line over, as a progress bar expects.
    returned: bool,
    escape: Escape,
}

impl Transcript {
    fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.escape = match (self.escape, byte) {
                (_, b'\n') => {
                    self.end_line();
                    Escape::Outside
                }
                (_, 0x1b) => Escape::Begun,
                (Escape::Begun, b'[') => Escape::Control,
                (Escape::Begun, b']' | b'P' | b'X' | b'^' | b'_') => Escape::String,
                (Escape::Begun, 0x20..=0x2f) => Escape::Begun,
                (Escape::Begun, _) | (Escape::Control, 0x40..) | (Escape::String, 0x07) => Escape::Outside,
                (Escape::Outside, _) => {
                    self.print(byte);
                    Escape::Outside
                }
                (inside, _) => inside,
            };
        }
    }

    fn print(&mut self, byte: u8) {
        if std::mem::replace(&mut self.returned, byte == b'\r') && byte != b'\r' {
            self.current.clear();
        }
        match byte {
            b'\r' => {}
            b'\t' => self.current.resize((self.current.len() / 8 + 1) * 8, b' '),
            byte => self.current.push(byte),
        }
        if self.current.len() >= MAX_LINE_BYTES {
            self.end_line();
        }
    }

    fn end_line(&mut self) {
        if self.done.lines.len() == MAX_LINES {
            self.done.lines.pop_front();
            self.done.dropped += 1;
        }
        self.done.lines.push_back(Text::from_bytes(&self.current));
        self.current.clear();
    }

    fn lines(&self) -> OutputLines {
        let mut lines = self.done.clone();
        lines.lines.extend((!self.current.is_empty()).then(|| Text::from_bytes(&self.current)));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_vanish_even_when_split_between_reads() {
        let mut transcript = Transcript::default();
        transcript.feed(b"\x1b[1;3");
        transcript.feed(b"1mred\x1b(B\x1b]0;title\x07\tx\r\n10%\r99%\r\n\x08open");
        assert_eq!(transcript.lines().lines, ["red     x", "99%", "\\x08open"].map(Text::new));
    }

    #[test]
    fn endless_output_is_bounded_and_counted() {
        let mut transcript = Transcript::default();
        transcript.feed(&vec![b'x'; MAX_LINE_BYTES * (MAX_LINES + 3)]);
        let lines = transcript.lines();
        assert_eq!((lines.lines.len(), lines.dropped), (MAX_LINES, 3));
    }
}
