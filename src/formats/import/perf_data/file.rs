//! The layout of perf.data, as a file and as a pipe: its events, its features and its records.
//!
//! No size in it is trusted: all that is read is a slice of the file.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;

use super::event::Event;
use crate::formats::import::CUT;
use crate::formats::import::limits::{MAX_BYTES, MAX_EVENTS};
use crate::model::{Fields, Text};

pub const DAMAGED: &str = "the perf.data is damaged; copy or record it again";
const PIPE_HEADER_BYTES: u64 = 16;
/// Compressed records are held in memory. They may unpack to this much, or to so many times their own size.
const UNPACKED_BYTES: usize = 500 << 20;
const UNPACKED_RATIO: usize = 100;
/// One for each event and thread or CPU, and one for each mapped file.
const MAX_IDS: usize = 4_000_000;

/// Records of perf's own, as opposed to the kernel's.
const ATTR: u32 = 64;
const TRACING_DATA: u32 = 66;
const BUILD_ID: u32 = 67;
const AUXTRACE: u32 = 71;
const EVENT_UPDATE: u32 = 78;
const FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

const BUILD_IDS: u64 = 2;
pub const HOSTNAME: u64 = 3;
pub const OS_RELEASE: u64 = 4;
pub const ARCH: u64 = 6;
pub const CPUS: u64 = 7;
pub const CPU_NAME: u64 = 8;
pub const COMMAND: u64 = 11;
const EVENT_NAMES: u64 = 12;
const FOLDER: u64 = 24;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: Fields<'a>,
}

impl<'a> Record<'a> {
    fn take(data: &mut Fields<'a>) -> Result<Self> {
        let mut head = || Some((data.u32()?, data.u16()?, data.u16()?));
        let (kind, misc, size) = head().context(CUT)?;
        let body = Fields(data.bytes(size.checked_sub(8).context(DAMAGED)?.into()).context(CUT)?);
        // These two are followed by data that their size leaves out.
        let more = match kind {
            TRACING_DATA => { body }.u32().map(u64::from),
            AUXTRACE => { body }.u64(),
            _ => Some(0),
        };
        data.bytes(more.context(DAMAGED)?).context(CUT)?;
        Ok(Self { kind, misc, body })
    }

    /// The kernel's records in `data`.
    pub fn all(mut data: Fields<'a>) -> impl Iterator<Item = Result<Self>> {
        let records = std::iter::from_fn(move || (!data.0.is_empty()).then(|| Self::take(&mut data)));
        records.filter(|record| record.as_ref().map_or(true, |record| record.kind < ATTR))
    }
}

/// A length, and so many bytes with a NUL among them.
pub fn string(fields: &mut Fields) -> Option<Text> {
    let length = fields.u32()?;
    Some(Text::from_bytes(Fields(fields.bytes(length.into())?).string()))
}

#[derive(Default)]
pub struct Unpacked {
    pub bytes: Vec<u8>,
    limit: usize,
}

impl Write for Unpacked {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(ErrorKind::FileTooLarge.into());
        }
        self.bytes.try_reserve(bytes.len())?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
pub struct File<'a> {
    pub events: Vec<Event>,
    /// The event of each of the kernel's ids.
    pub ids: FxHashMap<u64, usize>,
    pub features: FxHashMap<u64, Fields<'a>>,
    /// By path.
    pub build_ids: FxHashMap<&'a [u8], &'a [u8]>,
    pub data: Fields<'a>,
    /// More records, which were compressed.
    pub unpacked: Unpacked,
}

impl<'a> File<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut header = Fields(&bytes[8..]);
        let mut file = Self::default();
        match header.u64().context(CUT)? {
            PIPE_HEADER_BYTES => file.data = header,
            _ => file.read_sections(bytes, header)?,
        }
        file.read_own_records()?;
        ensure!(
            !file.features.contains_key(&FOLDER),
            "it is a part of what perf record --threads wrote; convert that with perf script"
        );
        ensure!(!file.events.is_empty(), CUT);
        let mut build_ids = file.features.get(&BUILD_IDS).copied().unwrap_or_default();
        while let Ok(record) = Record::take(&mut build_ids) {
            file.add_build_id(record);
        }
        file.name_events();
        Ok(file)
    }

    fn read_sections(&mut self, bytes: &'a [u8], mut header: Fields<'a>) -> Result<()> {
        // Its bytes, and all that follows them.
        let section = |place: &mut Fields| {
            let (mut rest, offset, size) = (Fields(bytes), place.u64()?, place.u64()?);
            rest.bytes(offset)?;
            Some((Fields(rest.bytes(size)?), rest))
        };
        let attr_size = header.u64().filter(|&size| size > 16).context(CUT)?;
        let ((attrs, _), (data, mut places)) = section(&mut header).zip(section(&mut header)).context(CUT)?;
        if data.0.is_empty() {
            bail!(
                "its header says that it has no data, as it does until perf record ends properly; record it again"
            );
        }
        self.data = data;
        for attr in attrs.0.chunks_exact(attr_size as usize) {
            let (attr, ids) = attr.split_at(attr.len() - 16);
            self.add_event(attr, section(&mut Fields(ids)).context(CUT)?.0)?;
        }
        header.bytes(16).context(CUT)?;
        for (word, flags) in (0..).zip(header.words().take(4)) {
            for bit in (0..64).filter(|bit| flags >> bit & 1 == 1) {
                self.features.insert(word * 64 + bit, section(&mut places).context(CUT)?.0);
            }
        }
        Ok(())
    }

    fn add_event(&mut self, attr: &[u8], ids: Fields) -> Result<()> {
        // perf may describe an event once for each CPU's counting unit.
        ensure!(self.events.len() < 4 * MAX_EVENTS, "it has more than {MAX_EVENTS} events; record fewer");
        ensure!(self.ids.len() + ids.0.len() / 8 <= MAX_IDS, DAMAGED);
        self.ids.extend(ids.words().map(|id| (id, self.events.len())));
        self.events.push(Event::parse(attr).context(DAMAGED)?);
        Ok(())
    }

    fn add_build_id(&mut self, Record { misc, mut body, .. }: Record<'a>) -> Option<()> {
        const HAS_SIZE: u16 = 1 << 15;
        let id = &body.bytes(28)?[4..];
        let size = if misc & HAS_SIZE != 0 { id[20].min(20) } else { 20 };
        if self.build_ids.len() < MAX_IDS {
            self.build_ids.insert(body.string(), &id[..size.into()]);
        }
        Some(())
    }

    fn name_events(&mut self) -> Option<()> {
        let mut fields = *self.features.get(&EVENT_NAMES)?;
        let (count, attr_size) = (fields.u32()?, fields.u32()?);
        for at in 0..count as usize {
            fields.bytes(attr_size.into())?;
            let (ids, name) = (fields.u32()?, string(&mut fields)?);
            let first = Fields(fields.bytes(u64::from(ids) * 8)?).u64();
            self.events.get_mut(first.and_then(|id| self.ids.get(&id).copied()).unwrap_or(at))?.name = name;
        }
        Some(())
    }

    /// A pipe has as records what a file has in sections. One record may span two compressed ones.
    fn read_own_records(&mut self) -> Result<()> {
        const NAME: u64 = 2;
        let mut data = self.data;
        let limit = (data.0.len() * UNPACKED_RATIO).clamp(UNPACKED_BYTES, MAX_BYTES as usize);
        let mut decoder = zstd::stream::write::Decoder::new(Unpacked { bytes: Vec::new(), limit })?;
        let unpacking = |error: io::Error| match error.kind() {
            ErrorKind::FileTooLarge => {
                anyhow!("its records unpack to more than {} MiB; convert it with perf script", limit >> 20)
            }
            ErrorKind::OutOfMemory => error.into(),
            _ => anyhow!(DAMAGED),
        };
        while !data.0.is_empty() {
            let record @ Record { mut body, .. } = Record::take(&mut data)?;
            match record.kind {
                ATTR => {
                    let size = Fields(body.0.get(4..).unwrap_or_default()).u32().context(DAMAGED)?;
                    self.add_event(body.bytes(size.into()).context(DAMAGED)?, body)?;
                }
                BUILD_ID => _ = self.add_build_id(record),
                FEATURE => {
                    _ = self.features.insert(body.u64().filter(|&bit| bit < 256).context(DAMAGED)?, body)
                }
                EVENT_UPDATE if body.u64() == Some(NAME) => {
                    let event = body.u64().and_then(|id| self.ids.get(&id));
                    event.into_iter().for_each(|&at| self.events[at].name = Text::from_bytes(body.string()));
                }
                COMPRESSED => decoder.write_all(body.0).map_err(unpacking)?,
                COMPRESSED2 => decoder
                    .write_all(body.u64().and_then(|size| body.bytes(size)).context(DAMAGED)?)
                    .map_err(unpacking)?,
                _ => {}
            }
        }
        decoder.flush().map_err(unpacking)?;
        self.unpacked = decoder.into_inner();
        Ok(())
    }
}
