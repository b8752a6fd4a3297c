//! Opens a profile, whatever wrote it. The format is told from the content, and each format has its own reader.
//!
//! A reader gives what it finds to an [`Import`], which turns it into resolved events for the aggregator.

mod columns;
mod cpuprofile;
mod events;
mod folded;
mod hybrid;
mod input;
mod jfr;
mod json;
mod limits;
mod lines;
mod names;
mod perf_data;
mod perf_script;
mod pprof;
mod py_spy;
mod speedscope;
mod stack_counts;
mod stackprof;
mod unsupported;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use self::events::Import;
use self::input::{CountingReader, Input, LimitedReader, read_head};
use self::limits::MAX_BYTES;
use self::stack_counts::{bcc, bpftrace};
use super::{shown, snapshot};
use crate::model::Recording;
use crate::sys;

const BUFFER_BYTES: usize = 256 << 10;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const CUT_SHORT: &str = "the file is cut short; copy or record it again";
const TOO_LONG: &str = "it has too many samples or frames; record less";
const UNKNOWN_FORMAT: &str = "it is no snapshot, and none of the profiles that stalltop reads: folded stacks, perf, pprof, JFR, cpuprofile, speedscope, StackProf, bpftrace and BCC; make a snapshot with stalltop record";

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => CUT_SHORT.into(),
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

fn is_binary(head: &[u8]) -> bool {
    let start = &head[..head.len().min(256)];
    let is_utf16 = start.starts_with(&[0xff, 0xfe]) || start.starts_with(&[0xfe, 0xff]);
    !is_utf16 && start.iter().filter(|&&byte| byte < b'\t').count() * 32 > start.len()
}

fn read_text(input: Input, import: &mut Import) -> Result<()> {
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    let (head, input) = read_head(decoded)?;
    let head = String::from_utf8_lossy(&head);
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    unsupported::refuse_text(&head)?;
    let has_bare_carriage_returns = !head.contains('\n') && head.trim_end().contains('\r');
    let is_json = json::matches(&head);
    match () {
        _ if is_json && cpuprofile::matches(&head) => cpuprofile::read(&mut input, import),
        _ if is_json && speedscope::matches(&head) => speedscope::read(&head, &mut input, import),
        _ if is_json => stackprof::read_json(&head, &mut input, import),
        _ if has_bare_carriage_returns => {
            bail!("its lines end in a carriage return alone; convert it with tr '\\r' '\\n'")
        }
        _ if bpftrace::matches(&head) => bpftrace::read(&mut input, import),
        _ if bcc::matches(&head) => bcc::read(&head, &mut input, import),
        _ if perf_script::matches(&head) => perf_script::read(&head, &mut input, import),
        _ if folded::matches(&head) => folded::read(&head, &mut input, import),
        _ => bail!(UNKNOWN_FORMAT),
    }
}

/// `name` becomes the name of the recording, and `modified` is when the file was last changed.
fn read(input: impl Read, name: &str, modified: SystemTime) -> Result<Recording> {
    let mut import = Import::new(name);
    let bytes_read = import.footprint.stored_bytes.clone();
    let (head, input) = read_head(CountingReader { inner: input, bytes_read })?;
    let is_gzipped = head.starts_with(GZIP_MAGIC);
    let input: Input = if is_gzipped { Box::new(MultiGzDecoder::new(input)) } else { input };
    let (head, mut input) = read_head(LimitedReader { inner: input, bytes_left: MAX_BYTES })?;
    unsupported::refuse_binary(&head)?;

    match &head[..] {
        [] => bail!("it is empty; make a snapshot with stalltop record"),
        _ if snapshot::is_one(&head) => {
            return snapshot::read(&mut input).map_err(|error| match error {
                snapshot::Error::Io(error) => error.into(),
                other => anyhow!("{other}"),
            });
        }
        _ if perf_data::matches(&head) => perf_data::read(&mut input, is_gzipped, modified, &mut import)?,
        _ if jfr::matches(&head) => jfr::read(&mut input, &mut import)?,
        _ if stackprof::matches_dump(&head) => stackprof::read_dump(&mut input, &mut import)?,
        _ if is_binary(&head) && pprof::matches(&head) => pprof::read(&mut input, &mut import)?,
        _ if is_binary(&head) => bail!(UNKNOWN_FORMAT),
        _ => read_text(input, &mut import)?,
    }
    Ok(import.finish())
}

/// Reads a file, or standard input for `-`.
pub fn open(path: &Path) -> Result<Recording> {
    let attempt = || {
        if path.as_os_str() == "-" {
            return read(io::stdin().lock(), "stdin", SystemTime::now());
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.len() > MAX_BYTES {
            bail!(io::Error::from(ErrorKind::FileTooLarge));
        }
        read(file, &shown(path.file_name().map_or(path, Path::new)), metadata.modified()?)
    };
    attempt().map_err(|error| {
        anyhow!("cannot read {}: {}", shown(path), error.downcast_ref().map_or(error.to_string(), explain))
    })
}

#[cfg(test)]
mod tests;
