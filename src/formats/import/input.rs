//! Adapters for the stream of a file's bytes.

use std::cell::Cell;
use std::io::{self, Cursor, ErrorKind, Read};
use std::rc::Rc;

use anyhow::{Result, ensure};

/// A file's format is told from this many of its first bytes, which are called its head.
pub const HEAD_BYTES: usize = 64 << 10;

pub type Input<'a> = Box<dyn Read + 'a>;

/// Fails once the input goes beyond a limit, where [`Read::take`] would end silently.
pub struct LimitedReader<R> {
    pub inner: R,
    pub bytes_left: u64,
}

impl<R: Read> Read for LimitedReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.bytes_left = self.bytes_left.checked_sub(length as u64).ok_or(ErrorKind::FileTooLarge)?;
        Ok(length)
    }
}

pub struct CountingReader<R> {
    pub inner: R,
    pub bytes_read: Rc<Cell<usize>>,
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.bytes_read.set(self.bytes_read.get() + length);
        Ok(length)
    }
}

/// Returns the head of `input`, and an input that begins at the first byte again.
pub fn read_head<'a>(mut input: impl Read + 'a) -> io::Result<(Vec<u8>, Input<'a>)> {
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(input))))
}

/// Reads all of `input`, which may hold at most `max_bytes`. `what` names its format in the error.
pub fn read_whole(input: &mut dyn Read, max_bytes: u64, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "{what} may hold {} MiB at most; record less", max_bytes >> 20);
    Ok(bytes)
}
