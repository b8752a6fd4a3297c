//! Gives time to the innermost function that the program's authors wrote, with what it waited for.

use rustc_hash::FxHashMap;

use super::Scope;
use super::authorship::is_own;
use crate::model::{Function, FunctionId, Origin, Reason, Recording, Series, StackId};

/// The innermost of the program's own functions in `stack`, or else the innermost in user mode.
pub fn author(recording: &Recording, stack: StackId) -> FunctionId {
    let functions = || {
        recording.callers(stack).map(|stack| recording.leaf(stack)).flat_map(|frame| {
            (0..frame.functions.len())
                .rev()
                .map(|depth| (frame.functions[depth], frame.lines.get(depth).and_then(Option::as_ref)))
        })
    };
    let own = functions().find(|&(function, line)| {
        is_own(&recording.functions[function], line) && recording.functions[function].unnamed.is_none()
    });
    let any = || {
        functions()
            .find(|found| !matches!(recording.functions[found.0].origin, Origin::Kernel | Origin::Marker))
    };
    own.or_else(any).map_or(recording.chain(stack)[0], |found| found.0)
}

/// A function, while it runs or while it waits for one thing.
#[derive(Clone, Debug, PartialEq)]
pub struct Culprit {
    pub function: Function,
    pub reason: Option<Reason>,
    pub weight: f64,
    /// Its weight in what this is held against.
    pub usual: f64,
}

impl Culprit {
    /// `running`, or the reason.
    pub fn state(&self) -> &'static str {
        self.reason.map_or("running", Reason::name)
    }
}

#[derive(Default)]
pub struct Blame(FxHashMap<(FunctionId, Option<Reason>), f64>);

impl Blame {
    pub fn of(scope: &Scope) -> Self {
        Self::of_stacks(
            scope.recording,
            scope.entries(scope.series).map(|(entry, weight)| (entry.stack, weight)),
        )
    }

    pub fn of_stacks(recording: &Recording, weights: impl IntoIterator<Item = (StackId, f64)>) -> Self {
        let (mut stacks, mut blame) = (FxHashMap::<_, f64>::default(), Self::default());
        weights.into_iter().for_each(|(stack, weight)| *stacks.entry(stack).or_default() += weight);
        for (stack, weight) in stacks {
            *blame.0.entry((author(recording, stack), recording.reason(stack))).or_default() += weight;
        }
        blame
    }

    pub fn scaled(mut self, by: f64) -> Self {
        self.0.values_mut().for_each(|weight| *weight *= by);
        self
    }

    /// Those that have more than in `usual`, the largest excess first.
    pub fn beyond(&self, usual: &Self, recording: &Recording) -> Vec<Culprit> {
        let culprit = |(key @ &(function, reason), &weight)| Culprit {
            function: Function::clone(&recording.functions[function]),
            reason,
            weight,
            usual: usual.0.get(key).copied().unwrap_or(0.0),
        };
        let mut culprits: Vec<_> = self.0.iter().map(culprit).filter(|it| it.weight > it.usual).collect();
        culprits.sort_by(|a, b| {
            (b.weight - b.usual)
                .total_cmp(&(a.weight - a.usual))
                .then_with(|| (&a.function, a.reason).cmp(&(&b.function, b.reason)))
        });
        culprits
    }

    /// The heaviest first.
    pub fn ranked(&self, recording: &Recording) -> Vec<Culprit> {
        self.beyond(&Self::default(), recording)
    }
}

/// A function's native allocations.
pub struct Allocator {
    pub function: Function,
    pub count: f64,
    pub bytes: f64,
}

/// The most bytes first. `None` if allocations were not traced.
pub fn allocators(scope: &Scope) -> Option<Vec<Allocator>> {
    let blame = |name| Some(Blame::of(&scope.clone().showing(scope.recording.series_named(name)?)));
    let (bytes, counts) = (blame(Series::ALLOCATED)?, blame(Series::ALLOCATIONS)?);
    let allocator = |(key, count): ((FunctionId, _), f64)| Allocator {
        function: scope.recording.functions[key.0].clone(),
        count,
        bytes: bytes.0.get(&key).copied().unwrap_or(0.0),
    };
    let mut all: Vec<_> = counts.0.into_iter().map(allocator).collect();
    all.sort_by(|a, b| b.bytes.total_cmp(&a.bytes).then_with(|| a.function.cmp(&b.function)));
    Some(all)
}
