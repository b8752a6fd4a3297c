//! Reads a file, whatever wrote it. The kind is told by its content, and a file for each reads it.

mod builder;
mod folded;
mod foreign;
mod frames;
mod hybrid;
mod limits;
mod lines;
mod perf_data;
mod perf_script;
mod pprof;
mod py_spy;
mod stackprof;

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use self::builder::Import;
use self::limits::MAX_BYTES;
use super::{shown, snapshot};
use crate::model::Recording;
use crate::sys;

const HEAD_BYTES: u64 = 64 << 10;
const BUFFER_BYTES: usize = 256 << 10;
const GZIP: &[u8] = &[0x1f, 0x8b];
const CUT: &str = "the file is cut short; copy or record it again";
const UNKNOWN: &str = "it is no snapshot, folded stacks, perf script text, perf.data, pprof or StackProf JSON; make a snapshot with stalltop record";

type Input<'a> = Box<dyn Read + 'a>;

/// Fails instead of ending once so many bytes have come.
struct Capped<R>(R, u64);

impl<R: Read> Read for Capped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1 = self.1.checked_sub(length as u64).ok_or(ErrorKind::FileTooLarge)?;
        Ok(length)
    }
}

/// Counts the bytes that have come.
struct Counted<R>(R, Rc<Cell<usize>>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.set(self.1.get() + length);
        Ok(length)
    }
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => CUT.into(),
        ErrorKind::FileTooLarge => format!("it holds more than {} GiB; record less", MAX_BYTES >> 30),
        ErrorKind::InvalidInput | ErrorKind::InvalidData => {
            format!("the file is damaged ({error}); copy or record it again")
        }
        ErrorKind::NotFound
        | ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::InvalidFilename => {
            format!("{}; check the path", sys::describe(error))
        }
        ErrorKind::PermissionDenied => format!("{}; check who owns it", sys::describe(error)),
        _ => sys::describe(error),
    }
}

/// Its first bytes, and all of it again.
fn peek(mut input: Input) -> io::Result<(Vec<u8>, Input)> {
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(input))))
}

fn is_binary(head: &[u8]) -> bool {
    let start = &head[..head.len().min(256)];
    let is_utf16 = start.starts_with(&[0xff, 0xfe]) || start.starts_with(&[0xfe, 0xff]);
    !is_utf16 && start.iter().filter(|&&byte| byte < b'\t').count() * 32 > start.len()
}

fn read_text(input: Input, import: &mut Import) -> Result<()> {
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let (head, input) = peek(Box::new(decoded))?;
    let (head, mut input) = (String::from_utf8_lossy(&head), BufReader::with_capacity(BUFFER_BYTES, input));
    foreign::refuse_text(&head)?;
    let has_returns_alone = !head.contains('\n') && head.trim_end().contains('\r');
    match head.trim_start().strip_prefix('{') {
        Some(rest) if rest.trim_start().starts_with('"') => stackprof::read(&head, &mut input, import),
        _ if has_returns_alone => {
            bail!("its lines end in a carriage return alone; convert it with tr '\\r' '\\n'")
        }
        _ if perf_script::is_one(&head) => perf_script::read(&head, &mut input, import),
        _ if folded::is_one(&head) => folded::read(&head, &mut input, import),
        _ => bail!(UNKNOWN),
    }
}

/// `name` is what to call it, and `written` when it was last changed.
fn read(input: Input, name: &str, written: SystemTime) -> Result<Recording> {
    let mut import = Import::new(name);
    let (head, input) = peek(Box::new(Counted(input, import.size.stored_bytes.clone())))?;
    let is_gzipped = head.starts_with(GZIP);
    let input: Input = if is_gzipped { Box::new(MultiGzDecoder::new(input)) } else { input };
    let (head, mut input) = peek(Box::new(Capped(input, MAX_BYTES)))?;
    foreign::refuse_binary(&head)?;

    match &head[..] {
        [] => bail!("it is empty; make a snapshot with stalltop record"),
        _ if snapshot::is_one(&head) => {
            return snapshot::read(&mut input).map_err(|error| match error {
                snapshot::Error::Io(error) => error.into(),
                other => anyhow!("{other}"),
            });
        }
        _ if perf_data::is_one(&head) => perf_data::read(&mut input, is_gzipped, written, &mut import)?,
        _ if is_binary(&head) && pprof::is_one(&head) => pprof::read(&mut input, &mut import)?,
        _ if is_binary(&head) => bail!(UNKNOWN),
        _ => read_text(input, &mut import)?,
    }
    Ok(import.finish())
}

/// Reads a file, or standard input for `-`.
pub fn open(path: &Path) -> Result<Recording> {
    let attempt = || {
        if path.as_os_str() == "-" {
            return read(Box::new(io::stdin().lock()), "stdin", SystemTime::now());
        }
        let file = File::open(path)?;
        let about = file.metadata()?;
        if about.len() > MAX_BYTES {
            bail!(io::Error::from(ErrorKind::FileTooLarge));
        }
        read(Box::new(file), &shown(path.file_name().map_or(path, Path::new)), about.modified()?)
    };
    attempt().map_err(|error| {
        anyhow!("cannot read {}: {}", shown(path), error.downcast_ref().map_or(error.to_string(), explain))
    })
}

#[cfg(test)]
mod tests;
