//! One chunk of a JFR file. A chunk stands alone: it has its own types, its own constants and its own clock.
//!
//! Nothing is decoded ahead. A [`Value`] is a place in the chunk's bytes, and a field is found by passing over the
//! fields before it.

use std::borrow::Cow;
use std::cell::Cell;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use super::metadata::{self, Class, Classes, Encoding, Field};
use super::stream::{JfrString, Stream};
use crate::formats::import::{CUT_SHORT, TOO_LONG};
use crate::model::Nanos;

pub const MAGIC: &[u8] = b"FLR\0";
const DAMAGED: &str = "its JFR data is damaged; copy or record it again";
const HEADER_BYTES: usize = 68;
/// The JDK ends a chunk at about 12 MB, and async-profiler at 100 MB.
const MAX_BYTES: u64 = 512 << 20;
const MAX_CONSTANTS: usize = 6_000_000;
/// The most values that may be passed over in one chunk. That many take a few seconds.
const MAX_STEPS: usize = 500_000_000;
const MAX_NESTING: usize = 16;
const CHECKPOINT_EVENT: u64 = 1;

/// The offsets of the header's fields.
const SIZE: usize = 8;
const METADATA_OFFSET: usize = 24;
const START_NANOS: usize = 32;
const DURATION_NANOS: usize = 40;
const START_TICKS: usize = 48;
const TICKS_PER_SECOND: usize = 56;

fn header_field(bytes: &[u8], offset: usize) -> u64 {
    bytes[offset..].first_chunk().map_or(0, |field| u64::from_be_bytes(*field))
}

/// The bytes of the next chunk, or `None` at the end of the file.
pub fn read_next(input: &mut dyn Read) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    if input.take(HEADER_BYTES as u64).read_to_end(&mut bytes)? == 0 {
        return Ok(None);
    }
    ensure!(bytes.len() == HEADER_BYTES, CUT_SHORT);
    ensure!(bytes.starts_with(MAGIC), DAMAGED);
    let size = header_field(&bytes, SIZE);
    ensure!(
        size > HEADER_BYTES as u64 && header_field(&bytes, METADATA_OFFSET) > 0,
        "its recording has not been finished; stop it, or write a copy with jcmd PID JFR.dump"
    );
    ensure!(size <= MAX_BYTES, "a chunk of JFR may hold {} MiB at most; record less", MAX_BYTES >> 20);
    input.take(size - HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 == size, CUT_SHORT);
    Ok(Some(bytes))
}

pub struct Chunk<'a> {
    bytes: &'a [u8],
    classes: Classes,
    /// Where the constant with each class and key begins.
    constants: FxHashMap<(u64, u64), Stream<'a>>,
    steps: Cell<usize>,
}

/// An event, a constant, or one of their fields.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    chunk: &'a Chunk<'a>,
    class_id: u64,
    class: &'a Class,
    start: Stream<'a>,
}

impl<'a> Chunk<'a> {
    /// `bytes` come from [`read_next`].
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let classes = || {
            let offset = usize::try_from(header_field(bytes, METADATA_OFFSET)).ok()?;
            metadata::classes(Stream::new(bytes.get(offset..)?).event()?.1)
        };
        let classes = classes().context(DAMAGED)?;
        let mut chunk = Self { bytes, classes, constants: FxHashMap::default(), steps: Cell::new(0) };
        let mut events = Stream::new(&bytes[HEADER_BYTES..]);
        while events.bytes_left() > 0 {
            let outcome = events.event().and_then(|(kind, event)| {
                chunk.step(1)?;
                if kind == CHECKPOINT_EVENT { chunk.add_constants(event) } else { Some(()) }
            });
            chunk.check(outcome)?;
        }
        Ok(chunk)
    }

    /// Turns the failure to read something into an error that gives its cause.
    pub fn check<T>(&self, outcome: Option<T>) -> Result<T> {
        ensure!(self.steps.get() <= MAX_STEPS && self.constants.len() <= MAX_CONSTANTS, TOO_LONG);
        outcome.context(DAMAGED)
    }

    fn step(&self, count: usize) -> Option<()> {
        self.steps.set(self.steps.get() + count);
        (self.steps.get() <= MAX_STEPS).then_some(())
    }

    /// How many values have been passed over so far.
    pub fn steps(&self) -> usize {
        self.steps.get()
    }

    fn add_constants(&mut self, mut checkpoint: Stream<'a>) -> Option<()> {
        // Its start, its duration, the distance to the previous checkpoint, and its kind.
        checkpoint.skip_numbers(3)?;
        checkpoint.byte()?;
        for _ in 0..checkpoint.number()? {
            let class = checkpoint.number()?;
            self.step(1)?;
            for _ in 0..checkpoint.number()? {
                self.constants.insert((class, checkpoint.number()?), checkpoint);
                self.skip_value(class, &mut checkpoint, 0)?;
                if self.constants.len() > MAX_CONSTANTS {
                    return None;
                }
            }
        }
        Some(())
    }

    fn skip_value(&self, class: u64, stream: &mut Stream, depth: usize) -> Option<()> {
        self.step(1).filter(|()| depth <= MAX_NESTING)?;
        let class = self.classes.get(&class)?;
        match class.encoding {
            Encoding::Fixed(length) => stream.0.bytes(length).map(drop),
            Encoding::Number => stream.skip_numbers(1),
            Encoding::String => self.string(stream).map(drop),
            Encoding::Fields => class.fields.iter().try_for_each(|it| self.skip_field(it, stream, depth + 1)),
        }
    }

    fn string<'s>(&self, stream: &mut Stream<'s>) -> Option<JfrString<'s>> {
        let before = stream.bytes_left();
        let string = stream.string()?;
        self.step((before - stream.bytes_left()) / 4)?;
        Some(string)
    }

    fn skip_field(&self, field: &Field, stream: &mut Stream, depth: usize) -> Option<()> {
        let count = if field.is_array { stream.number()? } else { 1 };
        self.step(1)?;
        for _ in 0..count {
            if field.is_pooled {
                stream.skip_numbers(1)?;
            } else {
                self.skip_value(field.class, stream, depth)?;
            }
        }
        Some(())
    }

    fn value(&'a self, class_id: u64, start: Stream<'a>) -> Option<Value<'a>> {
        Some(Value { chunk: self, class_id, class: self.classes.get(&class_id)?, start })
    }

    fn constant(&'a self, class: u64, key: u64) -> Option<Value<'a>> {
        self.value(class, *self.constants.get(&(class, key))?)
    }

    /// The events of the types that the metadata describes.
    pub fn events(&'a self) -> impl Iterator<Item = Value<'a>> {
        let mut events = Stream::new(&self.bytes[HEADER_BYTES..]);
        let all = std::iter::from_fn(move || events.event());
        all.filter(|&(kind, _)| kind > CHECKPOINT_EVENT).filter_map(|(kind, fields)| self.value(kind, fields))
    }

    /// When the chunk began, since the Unix epoch.
    pub fn start(&self) -> Nanos {
        Nanos(header_field(self.bytes, START_NANOS))
    }

    pub fn duration(&self) -> Nanos {
        Nanos(header_field(self.bytes, DURATION_NANOS))
    }

    pub fn nanos_in(&self, ticks: i64) -> f64 {
        ticks as f64 * (1e9 / header_field(self.bytes, TICKS_PER_SECOND).max(1) as f64)
    }

    /// The time since the Unix epoch at which the chunk's clock read `ticks`.
    pub fn time_at(&self, ticks: u64) -> Nanos {
        let since_start = ticks.wrapping_sub(header_field(self.bytes, START_TICKS)).cast_signed();
        Nanos(self.start().0.saturating_add_signed(self.nanos_in(since_start) as i64))
    }
}

impl<'a> Value<'a> {
    pub fn class_name(&self) -> &'a str {
        &self.class.name
    }

    /// Tells this value from all others of its chunk.
    pub fn id(&self) -> usize {
        self.start.0.0.as_ptr().addr()
    }

    fn find(&self, name: &str) -> Option<(&'a Field, Stream<'a>)> {
        let mut stream = self.start;
        for field in &self.class.fields {
            if field.name == name {
                return Some((field, stream));
            }
            self.chunk.skip_field(field, &mut stream, 0)?;
        }
        None
    }

    /// The value of a field, or `None` if there is no such field, or if it is null.
    pub fn field(&self, name: &str) -> Option<Self> {
        let (field, mut stream) = self.find(name).filter(|(field, _)| !field.is_array)?;
        if field.is_pooled {
            self.chunk.constant(field.class, stream.number()?)
        } else {
            self.chunk.value(field.class, stream)
        }
    }

    /// The items of a field that is an array of structures.
    pub fn items(&self, name: &str) -> Option<impl Iterator<Item = Self> + use<'a>> {
        let (field, mut stream) = self.find(name).filter(|(field, _)| field.is_array && !field.is_pooled)?;
        let chunk = self.chunk;
        Some((0..stream.number()?).map_while(move |_| {
            let item = chunk.value(field.class, stream)?;
            chunk.skip_value(field.class, &mut stream, 0)?;
            Some(item)
        }))
    }

    /// The value of a field that is a whole number or a boolean.
    pub fn number(&self, name: &str) -> Option<u64> {
        let mut field = self.field(name)?;
        match field.class.encoding {
            Encoding::Number => field.start.number(),
            Encoding::Fixed(1) => field.start.byte().map(u64::from),
            _ => None,
        }
    }

    /// The text of a field that is a string, or a symbol that wraps one.
    pub fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        let mut value = self.field(name)?;
        if value.class.encoding == Encoding::Fields {
            value = value.field("string")?;
        }
        // A string in the pool may refer to no other.
        for _ in 0..2 {
            match self.chunk.string(&mut value.start).filter(|_| value.class.encoding == Encoding::String)? {
                JfrString::Inline(text) => return Some(text),
                JfrString::Pooled(key) => value = self.chunk.constant(value.class_id, key)?,
                JfrString::Null => break,
            }
        }
        None
    }
}
