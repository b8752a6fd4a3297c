//! How much a snapshot may hold. A small compressed file can stand for billions of rows, so the reader checks each limit
//! before it allocates. The writer checks them too, which matters only with tens of thousands of busy threads.

use super::error::Error;
use super::schema::Record;
use crate::model::{
    AccessedData, Activity, Endpoint, Entry, Frame, Function, Interval, Lock, Module, Series, Slice, Spike,
    StackNode, Task, Track,
};

/// The limit of a section, both as stored and unpacked. It also bounds the text, histograms and machine code in memory.
pub const MAX_SECTION_BYTES: u64 = 1 << 30;
/// Only one record is decoded at a time, so this bounds the memory that decoding takes.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
const MAX_ROW_BYTES: u64 = 4 << 30;

/// About what a string or an item of a list takes, without its text.
const ITEM_BYTES: usize = 64;
/// About what an item of a `BTreeMap` takes when it has a node to itself.
const NODE_BYTES: usize = 1024;

/// Adds up the memory that the rows of a recording take. A row of two bytes in the file can take hundreds in memory.
#[derive(Default)]
pub struct MemoryBudget {
    used: u64,
}

impl MemoryBudget {
    pub fn charge(&mut self, record: &Record) -> Result<(), Error> {
        self.used += memory_of(record) as u64;
        if self.used > MAX_ROW_BYTES {
            return Err(Error::TooLarge("its rows would take over 4 GiB of memory"));
        }
        Ok(())
    }
}

fn memory_of(record: &Record) -> usize {
    match record {
        // Each of these replaces the one before.
        Record::Label(_) | Record::Note(_) | Record::Meta(_) => 0,
        Record::Series(_) => size_of::<Series>() + ITEM_BYTES,
        Record::Module(_) => size_of::<Module>() + 2 * ITEM_BYTES,
        Record::Function(_) => size_of::<Function>() + ITEM_BYTES,
        Record::SourceFile(_) | Record::LabelSet(_) => ITEM_BYTES,
        Record::Frame(frame) => {
            size_of::<Frame>() + frame.functions.len().max(frame.lines.len()) * ITEM_BYTES
        }
        Record::Stacks(stacks) => stacks.frames.len() * size_of::<StackNode>(),
        Record::Task(_) => size_of::<Task>() + ITEM_BYTES,
        Record::Lock(_) => size_of::<Lock>() + ITEM_BYTES,
        Record::Endpoint(_) => size_of::<Endpoint>() + ITEM_BYTES,
        Record::AccessedData(_) => size_of::<AccessedData>() + ITEM_BYTES,
        Record::Entries(entries) => entries.tasks.len() * size_of::<Entry>(),
        Record::Activity(activity) => {
            // A node of a `BTreeMap` that is not its only one has at least five items.
            let timings = activity.timings.len().div_ceil(5) * NODE_BYTES;
            let process = if activity.process.is_some() { 2 * ITEM_BYTES } else { 0 };
            size_of::<Activity>() + timings + process + activity.placement.len() * size_of::<(u32, u64)>()
        }
        Record::Interval(interval) => {
            let requests = interval.requests.iter();
            let requests: usize =
                requests.map(|it| it.errors.len() + it.statuses.len() + it.backends.len()).sum();
            let items = requests
                + interval.metrics.len()
                + interval.touched.len()
                + interval.coverage.len()
                + interval.neighbours.len();
            size_of::<Interval>()
                + interval.tracks as usize * size_of::<Track>()
                + interval.order.as_ref().map_or(0, |order| order.tasks.len()) * size_of::<Slice>()
                + 2 * NODE_BYTES
                + items * ITEM_BYTES
        }
        Record::Spike(_) => size_of::<Spike>() + ITEM_BYTES,
        Record::Routine(_) => 2 * ITEM_BYTES,
        Record::Excerpt(excerpt) => NODE_BYTES + excerpt.lines.len() * ITEM_BYTES,
    }
}
