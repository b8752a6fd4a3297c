//! The stalls, cycles and instructions of each function and module.

use rustc_hash::FxHashMap;

use crate::model::{Entry, Figure, Function, FunctionId, Series, Stat, Text};
use crate::query::{Scope, Stalls};

/// An IPC needs this many samples of cycles, and as many of instructions.
const MIN_SAMPLES: u64 = 20;

/// The estimated number of one kind of event.
#[derive(Clone, Copy, Default)]
struct EventCount {
    events: f64,
    /// The number of samples that the estimate is based on.
    samples: u64,
}

impl EventCount {
    fn figure(self) -> Figure {
        if self.samples == 0 {
            Figure::absent("the counter gave no sample there")
        } else {
            Figure::Estimated(self.events)
        }
    }

    fn add(&mut self, other: Self) {
        self.events += other.events;
        self.samples += other.samples;
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub stalls: Stalls,
    cycles: EventCount,
    instructions: EventCount,
}

impl Cost {
    pub fn cycles(&self) -> Figure {
        self.cycles.figure()
    }

    pub fn instructions(&self) -> Figure {
        self.instructions.figure()
    }

    /// The IPC is always an estimate, because of skid: a counter's interrupt arrives some instructions late.
    pub fn ipc(&self) -> Figure {
        let Self { cycles, instructions, .. } = self;
        // Code that stalls has few samples of instructions but matters most, so many samples of cycles make up for them.
        let has_instructions = instructions.samples >= MIN_SAMPLES
            || instructions.samples > 0 && cycles.samples >= 10 * MIN_SAMPLES;
        let known_cycles =
            if cycles.samples >= MIN_SAMPLES && has_instructions { cycles.events } else { 0.0 };
        Figure::ratio(instructions.events, known_cycles, 1.0, "too few samples").estimated_if(true)
    }

    fn add(&mut self, other: &Self) {
        self.stalls += other.stalls;
        self.cycles.add(other.cycles);
        self.instructions.add(other.instructions);
    }
}

/// A function's cost is that of its own machine code, with whatever was inlined into it.
#[derive(Default)]
pub struct Costs {
    functions: FxHashMap<Function, Cost>,
    modules: FxHashMap<Text, Cost>,
    /// Both cycles and instructions were sampled.
    pub has_counts: bool,
}

impl Costs {
    pub fn of(scope: &Scope) -> Self {
        let recording = scope.recording;
        let mut frames = FxHashMap::<_, Cost>::default();
        let leaf = |entry: Entry| recording.stacks[scope.visible_tip(entry.stack)].frame;
        for (entry, stalls) in scope.stalls() {
            frames.entry(leaf(entry)).or_default().stalls += stalls;
        }
        let mut has_counts = true;
        let mut add_series = |name: &str, stat: Stat, count: fn(&mut Cost) -> &mut EventCount| {
            let Some(series) = recording.series_named(name) else {
                has_counts = false;
                return;
            };
            // Scale the samples to the counted total, because sampling misses the time in which its counter was
            // multiplexed out.
            let sampled: f64 = scope.entries(series).map(|entry| entry.1).sum();
            let counted = scope.usage()[stat] as f64 * scope.usage().counter_scale();
            let scale = if counted > 0.0 && sampled > 0.0 { counted / sampled } else { 1.0 };
            for (entry, weight) in scope.entries(series) {
                let sample = EventCount { events: weight * scale, samples: entry.count.into() };
                count(frames.entry(leaf(entry)).or_default()).add(sample);
            }
        };
        add_series(Series::CYCLES, Stat::Cycles, |cost| &mut cost.cycles);
        add_series(Series::INSTRUCTIONS, Stat::Instructions, |cost| &mut cost.instructions);

        let mut functions = FxHashMap::<FunctionId, Cost>::default();
        let mut costs = Self::default();
        for (frame, cost) in frames {
            let chain = &recording.frames[frame].functions;
            for (depth, &function) in chain.iter().enumerate() {
                if !chain[..depth].contains(&function) {
                    functions.entry(function).or_default().add(&cost);
                }
            }
            costs.modules.entry(recording.functions[chain[0]].module.clone()).or_default().add(&cost);
        }
        costs.functions =
            functions.into_iter().map(|(id, cost)| (recording.functions[id].clone(), cost)).collect();
        Self { has_counts, ..costs }
    }

    pub fn function(&self, function: &Function) -> Cost {
        self.functions.get(function).copied().unwrap_or_default()
    }

    pub fn module(&self, name: &Text) -> Cost {
        self.modules.get(name).copied().unwrap_or_default()
    }
}
