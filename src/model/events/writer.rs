//! Writes resolved events, and defines each module, frame and stack the first time that it is needed.

use crate::model::base::lookup::{Keyed, Lookup};
use crate::model::{
    FrameKey, Function, Location, Marker, Module, ModuleId, Nanos, Observation, Resolved, ResolvedEvent,
    Site, SourceLine, StackKey, Table, Text,
};

#[derive(Clone, PartialEq, Eq, Hash)]
enum FrameIdentity {
    Code(Location),
    Named(Box<Function>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct StackIdentity {
    caller: Option<StackKey>,
    frame: FrameKey,
}

impl Keyed for FrameIdentity {
    type Key = Self;
    fn key(&self) -> &Self {
        self
    }
}

impl Keyed for StackIdentity {
    type Key = Self;
    fn key(&self) -> &Self {
        self
    }
}

#[derive(Default)]
struct Keys {
    frames: Table<FrameKey, FrameIdentity>,
    frame_lookup: Lookup<FrameKey>,
    stacks: Table<StackKey, StackIdentity>,
    stack_lookup: Lookup<StackKey>,
    /// The stacks that were asked for last, by their depth. The next sample mostly has the same outer frames.
    last_stacks: Vec<(StackIdentity, StackKey)>,
}

#[derive(Default)]
pub struct EventWriter {
    events: Vec<ResolvedEvent>,
    modules: Table<ModuleId, Module>,
    keys: Keys,
}

impl EventWriter {
    pub fn push(&mut self, time: Nanos, event: Resolved) {
        self.events.push(event.at(time));
    }

    /// Writes an event whose time does not matter.
    pub fn define(&mut self, event: Resolved) {
        self.push(Nanos::ZERO, event);
    }

    /// How many events wait to be taken.
    pub fn pending(&self) -> usize {
        self.events.len()
    }

    pub fn take(&mut self) -> Vec<ResolvedEvent> {
        std::mem::take(&mut self.events)
    }

    /// Takes the pending events, and keeps their buffer for the next ones.
    pub fn drain(&mut self) -> impl Iterator<Item = ResolvedEvent> {
        self.events.drain(..)
    }

    pub fn notice(&mut self, notice: impl Into<Text>) {
        self.define(Observation::Notice(notice.into()).into());
    }

    pub fn add_module(&mut self, module: Module) -> ModuleId {
        self.define(Resolved::Module(module.clone().into()));
        self.modules.push(module)
    }

    pub fn module(&self, id: ModuleId) -> &Module {
        &self.modules[id]
    }

    /// The frame at `location`, and whether it is new.
    pub fn frame(&mut self, location: Location) -> (FrameKey, bool) {
        let identity = FrameIdentity::Code(location);
        if let Some(frame) = self.keys.frame_lookup.find(&self.keys.frames, &identity) {
            return (frame, false);
        }
        self.define(Resolved::Frame(location));
        (self.keys.frame_lookup.add(&mut self.keys.frames, identity), true)
    }

    /// The frame of a function that is known only by its name.
    pub fn named_frame(&mut self, function: Function) -> FrameKey {
        let identity = FrameIdentity::Named(function.clone().into());
        if let Some(frame) = self.keys.frame_lookup.find(&self.keys.frames, &identity) {
            return frame;
        }
        self.define(Resolved::NamedFrame(function.into()));
        self.keys.frame_lookup.add(&mut self.keys.frames, identity)
    }

    /// The function of a frame that [`Self::named_frame`] gave.
    pub fn function_of(&self, frame: FrameKey) -> Option<&Function> {
        match &self.keys.frames[frame] {
            FrameIdentity::Named(function) => Some(function),
            FrameIdentity::Code(_) => None,
        }
    }

    pub fn marker(&mut self, marker: Marker) -> FrameKey {
        self.frame(Location::Marker(marker)).0
    }

    /// Gives the frame at `location` its inline chain, outermost first.
    pub fn name(
        &mut self,
        location: Location,
        chain: impl IntoIterator<Item = (Function, Option<SourceLine>)>,
    ) {
        self.define(Resolved::Symbols { location, chain: chain.into_iter().collect() });
    }

    pub fn set_site(&mut self, frame: FrameKey, site: Site) {
        self.define(Resolved::Site { frame, site: site.into() });
    }

    /// The stack in which `caller` calls `frame`.
    pub fn stack(&mut self, caller: Option<StackKey>, frame: FrameKey) -> StackKey {
        let identity = StackIdentity { caller, frame };
        if let Some(stack) = self.keys.stack_lookup.find(&self.keys.stacks, &identity) {
            return stack;
        }
        self.define(Resolved::Stack { caller, frame });
        self.keys.stack_lookup.add(&mut self.keys.stacks, identity)
    }

    /// The stack in which `outer` calls `frames`, which are innermost first.
    pub fn stack_of(&mut self, outer: Option<StackKey>, frames: &[FrameKey]) -> Option<StackKey> {
        let mut caller = outer;
        for (depth, &frame) in frames.iter().rev().enumerate() {
            let identity = StackIdentity { caller, frame };
            if self.keys.last_stacks.get(depth).is_none_or(|(last, _)| *last != identity) {
                let stack = self.stack(caller, frame);
                self.keys.last_stacks.truncate(depth);
                self.keys.last_stacks.push((identity, stack));
            }
            caller = Some(self.keys.last_stacks[depth].1);
        }
        caller
    }

    /// Lets the recording drop its rare stacks. Every frame and stack key that was given out is invalid after this.
    pub fn compact(&mut self) {
        self.define(Resolved::Compact);
        self.keys = Keys::default();
    }
}
