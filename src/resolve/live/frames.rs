//! Gives each code address its frame, and has the new frames named and decoded.

use rustc_hash::FxHashMap;

use super::process_image::ProcessImage;
use super::runtime_link::{MemoryOf, RuntimeAccess};
use super::sites::{CodeAddress, Sites};
use crate::model::{
    EventWriter, FrameKey, Function, Location, Module, ModuleId, Nanos, Origin, Resolved, Role, Site, Text,
};
use crate::resolve::address_space::{Backing, Region};
use crate::resolve::disasm::MemoryAccess;
use crate::resolve::symbolize::Symbolizer;
use crate::resolve::symbolize::jit::{CodeOwner, GeneratedCode};
use crate::resolve::unwind::{Walk, WalkedFrame};
use crate::runtime::{CompiledCode, ManagedFrame, Poller};

/// How a thread came to be seen at its innermost frame in user mode.
#[derive(Clone, Copy, PartialEq)]
pub enum StopCause {
    /// An interrupt stopped the thread, after it had waited for an earlier instruction.
    Interrupt,
    /// That very instruction stopped the thread, as at a page fault.
    Trap,
}

/// The machine code that a sample has interrupted.
#[derive(Clone)]
pub struct SampledCode {
    pub location: Location,
    /// This is present if a runtime's reader has found the code. `location` then has its generation.
    pub compiled: Option<CompiledCode>,
}

impl SampledCode {
    pub fn of(frame: &WalkedFrame) -> Self {
        let compiled = frame.step.as_ref().and_then(|step| step.code.clone());
        let mut location = frame.location;
        if let (Location::Jit { generation, .. }, Some(compiled)) = (&mut location, &compiled) {
            *generation = compiled.generation;
        }
        Self { location, compiled }
    }
}

pub struct FrameResolver {
    pub symbolizer: Symbolizer,
    pub sites: Sites,
    runtimes: RuntimeAccess,
    kernel: ModuleId,
    /// The site of each frame that has one.
    frame_sites: FxHashMap<FrameKey, Site>,
}

impl FrameResolver {
    pub fn new(symbolizer: Symbolizer, memory_of: MemoryOf, out: &mut EventWriter) -> Self {
        let kernel =
            Module { name: "kernel".into(), path: Text::default(), build_id: None, origin: Origin::Kernel };
        Self {
            symbolizer,
            sites: Sites::default(),
            runtimes: RuntimeAccess { memory_of, poller: Poller::default() },
            kernel: out.add_module(kernel),
            frame_sites: FxHashMap::default(),
        }
    }

    pub fn kernel_frame(&mut self, out: &mut EventWriter, address: u64) -> FrameKey {
        let address = self.symbolizer.kernel_stand_in(address);
        let location = Location::Native { module: self.kernel, address };
        let (frame, is_new) = out.frame(location);
        if is_new {
            self.symbolizer.request_kernel(location, address);
        }
        frame
    }

    pub fn site(&self, frame: FrameKey) -> Option<Site> {
        self.frame_sites.get(&frame).copied()
    }

    pub fn forget_keys(&mut self) {
        self.frame_sites.clear();
    }

    /// Returns a resolver for the frames of `process` at `time` on the monotonic clock, and a walk through its code.
    pub fn of_process<'a>(
        &'a mut self,
        out: &'a mut EventWriter,
        process: &'a mut ProcessImage,
        time: Nanos,
    ) -> (ProcessFrames<'a>, Walk<'a, 'a>) {
        let guide = process.link.as_mut().and_then(|link| link.guide(out, &self.runtimes, time));
        let owner = CodeOwner {
            pid: process.pid,
            opener: process.opener.as_ref(),
            runtime: process.runtime,
            is_read: guide.is_some(),
        };
        let frames = ProcessFrames {
            resolver: self,
            out,
            generated: &mut process.generated,
            owner,
            time,
            compiled: None,
        };
        (frames, Walk::new(&process.space, guide))
    }
}

/// The frames of one process at one time.
pub struct ProcessFrames<'a> {
    resolver: &'a mut FrameResolver,
    pub out: &'a mut EventWriter,
    generated: &'a mut GeneratedCode,
    owner: CodeOwner<'a>,
    time: Nanos,
    /// The code that the innermost frame is in, if a runtime's reader has found it.
    compiled: Option<CompiledCode>,
}

impl ProcessFrames<'_> {
    fn code_address<'r>(&self, region: &'r Region, location: Location) -> CodeAddress<'r> {
        let compiled = self.compiled.as_ref().map(|code| code.range.clone());
        let bounds = compiled.or_else(|| self.generated.bounds(location.address()?));
        CodeAddress { pid: self.owner.pid, region, location, bounds }
    }

    /// The site at `location`, and the length of the instruction there.
    fn decode(&mut self, region: &Region, location: Location) -> Option<(Site, u64)> {
        self.resolver.sites.find(&self.code_address(region, location))
    }

    /// The access of the instruction at `culprit`, as the samples of the innermost frame `sampled` see it.
    pub fn memory_access(
        &mut self,
        region: &Region,
        sampled: &SampledCode,
        culprit: u64,
    ) -> Option<MemoryAccess> {
        self.compiled = sampled.compiled.clone();
        let location = match sampled.location {
            Location::Jit { .. } if sampled.compiled.is_none() => {
                self.generated.locate(sampled.location, self.time)
            }
            location => location,
        };
        self.resolver.sites.memory_access(&self.code_address(region, location), culprit)
    }

    /// The frame of a place in a runtime's function.
    pub fn managed(&mut self, managed: &ManagedFrame) -> FrameKey {
        self.name_managed(Location::Managed(managed.id), managed).0
    }

    /// The frame at `location`, which is named after `managed`, and whether it is new.
    fn name_managed(&mut self, location: Location, managed: &ManagedFrame) -> (FrameKey, bool) {
        let (frame, is_new) = self.out.frame(location);
        if is_new {
            self.out.name(location, managed.chain.iter().cloned());
            if let Some(tier) = managed.tier {
                self.out.define(Resolved::Tier { frame, tier });
            }
        }
        (frame, is_new)
    }

    /// The innermost frame, in a function that a runtime has compiled. It keeps its address, for its instructions.
    pub fn innermost_compiled(
        &mut self,
        region: &Region,
        sampled: &SampledCode,
        managed: &ManagedFrame,
    ) -> FrameKey {
        let (frame, is_new) = self.name_managed(sampled.location, managed);
        if is_new {
            self.compiled = sampled.compiled.clone();
            let site = self.decode(region, sampled.location).map(|(site, _)| site);
            self.compiled = None;
            self.set_site(frame, site);
        }
        frame
    }

    fn set_site(&mut self, frame: FrameKey, site: Option<Site>) {
        if let Some(site) = site {
            self.out.set_site(frame, site);
            self.resolver.frame_sites.insert(frame, site);
        }
    }

    pub fn caller(&mut self, region: &Region, location: Location) -> FrameKey {
        self.intern(region, location, |_, _| None)
    }

    pub fn innermost(&mut self, region: &Region, location: Location, stop: StopCause) -> FrameKey {
        // An instruction's first byte stands for an interrupt, so a trap takes its second, as a call does.
        if stop == StopCause::Trap
            && let Location::Native { address, .. } = location
            && let Some((site, 2..)) = self.decode(region, location)
            && site.culprit_address() != address
        {
            let site = Site { culprit: (address - site.routine) as u32, role: Role::Unclear, ..site };
            return self.intern(region, location.at(address + 1), |_, _| Some(site));
        }
        self.intern(region, location, |this, location| Some(this.decode(region, location)?.0))
    }

    /// `find_site` is called only if the frame is new.
    fn intern(
        &mut self,
        region: &Region,
        mut location: Location,
        find_site: impl FnOnce(&mut Self, Location) -> Option<Site>,
    ) -> FrameKey {
        if let Backing::Generated = region.backing {
            self.generated.catch_up_to(self.out, self.owner, self.time);
            location = self.generated.locate(location, self.time);
        }
        let (frame, is_new) = self.out.frame(location);
        if !is_new {
            return frame;
        }
        let site = find_site(self, location);
        self.set_site(frame, site);
        match &region.backing {
            Backing::File { binary: Ok(binary), .. } => {
                if let Some(opener) = self.owner.opener {
                    binary.set_opener(opener);
                }
                let address = location.address().unwrap_or_default();
                // A page may hold several functions, and a jump may have come from another one.
                let is_same_function = |culprit: &u64| {
                    binary.function_range(address).is_some_and(|range| range.contains(culprit))
                };
                let culprit = site.map(|site| site.culprit_address()).filter(is_same_function);
                self.resolver.symbolizer.request(location, culprit.unwrap_or(address), binary);
            }
            Backing::File { binary: Err(why), .. } => {
                let function = Function::unnamed(self.out.module(region.module), None, *why);
                self.out.name(location, [(function, None)]);
            }
            Backing::Generated => self.generated.name_new_frame(self.out, self.owner, location, self.time),
        }
        frame
    }
}
