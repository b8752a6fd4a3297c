//! Follows the mappings and names of a perf.data's processes, and gives each sample its stack.

use std::time::SystemTime;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::file::{DAMAGED, File};
use super::symbols::{FileIdentity, Symbols};
use crate::formats::import::events::Import;
use crate::formats::import::limits::MAX_DEPTH;
use crate::formats::import::names;
use crate::model::perf_record::{KERNEL_CONTEXT, MappedFile, Mmap, Record, Sample, Sideband, is_context};
use crate::model::{
    Column, FrameKey, Location, Marker, ModuleId, Origin, Pid, Registers, StackKey, SummedSamples, Text, Tid,
    Unnamed,
};
use crate::resolve::{AddressSpace, Backing, Position, Region, Stack, UnwindEnd, Unwinder, Walk};

/// The kernel's mappings are kept under this id, and a sample that names no process has it too.
const NO_PID: Pid = Pid(-1);
const NO_TID: Tid = Tid(-1);

pub struct Replay<'a> {
    file: &'a File<'a>,
    import: &'a mut Import,
    /// The column of each event.
    columns: Vec<Column>,
    symbols: Symbols,
    /// The location of each frame, to be symbolized at the end.
    locations: Vec<Location>,
    kernel: ModuleId,
    spaces: FxHashMap<Pid, AddressSpace>,
    thread_names: FxHashMap<Tid, Text>,
    /// The last value of each counter, by its event id.
    counter_totals: FxHashMap<u64, u64>,
    /// It is absent for a file from another architecture.
    unwinder: Option<Unwinder>,
    /// Newer versions of perf count each loss twice: as it happens, and for each event at the end.
    lost_as_it_happened: u64,
    lost_by_event: u64,
}

impl<'a> Replay<'a> {
    pub fn new(file: &'a File<'a>, modified: SystemTime, import: &'a mut Import) -> Result<Self> {
        let columns =
            file.events.iter().map(|event| import.columns.perf_event(&event.name, event.has_periods()));
        Ok(Self {
            file,
            columns: columns.collect::<Result<_>>()?,
            symbols: Symbols::new(&import.summary.machine, modified),
            locations: Vec::new(),
            kernel: import.add_module(names::module("[kernel.kallsyms]")),
            spaces: FxHashMap::default(),
            thread_names: FxHashMap::default(),
            counter_totals: FxHashMap::default(),
            unwinder: (*import.summary.machine.arch == *std::env::consts::ARCH).then(Unwinder::default),
            lost_as_it_happened: 0,
            lost_by_event: 0,
            import,
        })
    }

    pub fn sideband(&mut self, record: Record) -> Result<()> {
        match Sideband::parse(record).context(DAMAGED)? {
            Sideband::Mmap(mmap) => self.map(&mmap, record.is_in_kernel()),
            Sideband::Comm { pid, tid, name, is_exec } => {
                if is_exec {
                    self.spaces.remove(&pid);
                }
                self.thread_names.insert(tid, Text::from_bytes(name));
            }
            Sideband::Fork { pid, parent_pid, tid, parent_tid } => {
                if let Some(name) = self.thread_names.get(&parent_tid) {
                    self.thread_names.insert(tid, name.clone());
                }
                if pid != parent_pid
                    && let Some(space) = self.spaces.get(&parent_pid)
                {
                    self.spaces.insert(pid, space.clone());
                }
            }
            Sideband::Lost(count) => {
                self.lost_as_it_happened = self.lost_as_it_happened.saturating_add(count)
            }
            Sideband::LostSamples(count) => self.lost_by_event = self.lost_by_event.saturating_add(count),
            _ => {}
        }
        Ok(())
    }

    fn map(&mut self, mmap: &Mmap, is_kernel: bool) {
        let mut path = String::from_utf8_lossy(mmap.path);
        if let Some(symbol) = path.strip_prefix("[kernel.kallsyms]") {
            return self.symbols.locate_kernel(symbol, mmap.offset.0);
        }
        if mmap.is_data {
            return;
        }
        if is_kernel && !path.contains(".ko") {
            path = format!("{}.ko", path.trim_matches(['[', ']'])).into();
        }
        let mut identity =
            FileIdentity { path: &path, build_id: self.file.build_ids.get(mmap.path).copied(), inode: None };
        match mmap.file {
            MappedFile::BuildId(build_id) => identity.build_id = Some(build_id),
            MappedFile::Inode(file) => identity.inode = Some(file.inode),
            MappedFile::Unidentified => {}
        }
        let (module, binary) = self.symbols.module(self.import, mmap.pid, &identity);
        let linked = binary.as_ref().and_then(|binary| binary.address_of_mapping(mmap.offset, mmap.length));
        let backing = match self.import.module(module).origin {
            Origin::Jit | Origin::Kernel => Backing::Generated,
            _ => Backing::File {
                bias: mmap.start.wrapping_sub(linked.unwrap_or(mmap.offset.0)),
                binary: binary.ok_or(Unnamed::Imported),
            },
        };
        let region = Region { range: mmap.start..mmap.start.saturating_add(mmap.length), module, backing };
        self.spaces.entry(if is_kernel { NO_PID } else { mmap.pid }).or_default().map(region);
    }

    fn frame(&mut self, pid: Pid, address: u64, in_kernel: bool, is_innermost: bool) -> FrameKey {
        let space = self.spaces.get(&if in_kernel { NO_PID } else { pid });
        let location = match space.and_then(|space| space.locate(address, is_innermost)) {
            Some((region, location)) if in_kernel => {
                Location::Native { module: region.module, address: location.address().unwrap_or(address) }
            }
            Some((_, location)) => location,
            None if in_kernel => Location::Native {
                module: self.kernel,
                address: address.wrapping_sub((!is_innermost).into()),
            },
            None => return self.import.unknown_frame(),
        };
        let (frame, is_new) = self.import.frame(location);
        if is_new {
            self.locations.push(location);
            self.import.footprint.locations += 1;
        }
        frame
    }

    /// The user frames of `--call-graph dwarf`, innermost first.
    fn unwind(&mut self, pid: Pid, sample: &Sample) -> Option<Vec<FrameKey>> {
        if sample.stack.is_empty() {
            return None;
        }
        let registers = sample.registers()?;
        let stack = Stack { address: registers.get(Registers::SP)?, bytes: sample.stack };
        let position = Position { registers, interrupted: true };
        let mut frames = Vec::new();
        let mut walk = Walk::new(self.spaces.get(&pid)?, None);
        let reach = self.unwinder.as_mut()?.unwind(&mut walk, position, stack);
        for location in walk.frames.iter().map(|frame| frame.location) {
            let (frame, is_new) = self.import.frame(location);
            if is_new {
                self.locations.push(location);
            }
            frames.push(frame);
        }
        frames.truncate(MAX_DEPTH / 2);
        if !matches!(reach, UnwindEnd::Whole(_)) {
            frames.push(self.import.frame(Location::Marker(Marker::Cut)).0);
        }
        Some(frames)
    }

    /// The user frames come from unwinding if the sample has a copy of its stack, or else from its branch records if
    /// those are a call stack, or else from its call chain.
    fn stack(&mut self, pid: Pid, sample: &Sample, mut in_kernel: bool) -> Result<StackKey> {
        let unwound = self.unwind(pid, sample);
        let has_branch_callers = sample.branch_callers().next().is_some();
        let has_chain = !sample.call_chain.words().all(is_context);
        let lone_address = if has_chain { None } else { sample.ip };
        let mut frames = Vec::new();
        let mut is_innermost = true;
        for entry in lone_address.into_iter().chain(sample.call_chain.words()) {
            if is_context(entry) {
                in_kernel = entry == KERNEL_CONTEXT;
                is_innermost = true;
            } else if in_kernel || unwound.is_none() && (is_innermost || !has_branch_callers) {
                frames.push(self.frame(pid, entry, in_kernel, is_innermost));
                is_innermost = false;
            }
        }
        for address in sample.branch_callers() {
            frames.push(self.frame(pid, address, false, true));
        }
        frames.extend(unwound.unwrap_or_default());
        self.import.stack(frames.into_iter().rev())
    }

    fn thread_name(&self, tid: Tid) -> Text {
        match self.thread_names.get(&tid) {
            Some(name) => name.clone(),
            None if tid.0 == 0 => "swapper".into(),
            None => format!(":{tid}").into(),
        }
    }

    pub fn sample(&mut self, event_index: usize, record: Record) -> Result<()> {
        let event = &self.file.events[event_index];
        let sample = Sample::parse(&event.format, record.body).context(DAMAGED)?;
        let (pid, tid) = event.format.thread(record).unwrap_or((NO_PID, NO_TID));
        let time = event.format.time(record);
        let stack = self.stack(pid, &sample, record.is_in_kernel())?;
        let task = self.import.task(pid, tid, self.thread_name(tid));
        let mut add = |event_index: usize, weight: u64| {
            let column = self.columns[event_index];
            self.import.add(SummedSamples { time, column, task, stack, count: 1, weight: weight as f64 })
        };
        if !sample.has_counters() {
            return add(event_index, sample.period.or(event.fixed_period).unwrap_or(1));
        }
        // Where one event reads a group, each member weighs what it has counted since the last sample.
        for counter in sample.counters() {
            let Some(&member) = self.file.event_of_id.get(&counter.event_id) else { continue };
            let previous = self.counter_totals.insert(counter.event_id, counter.total).unwrap_or(0);
            if counter.total > previous {
                add(member, counter.total - previous)?;
            }
        }
        Ok(())
    }

    pub fn finish(self) {
        self.symbols.symbolize(&self.locations, self.import);
        self.import.summary.lost_samples = self.lost_as_it_happened.max(self.lost_by_event);
    }
}
