//! Attributes time to the innermost function that the program's authors wrote, and to the reason for its wait.

mod authorship;

use rustc_hash::FxHashMap;

pub use self::authorship::{is_entry, is_managed, is_own};
use crate::model::{Format, Frame, Function, FunctionId, Origin, Recording, SourceLine, StackId, WaitReason};
use crate::query::Scope;

/// The program's own functions in `stack`, innermost first, each with its line.
fn own_lines(
    recording: &Recording,
    stack: StackId,
) -> impl Iterator<Item = (FunctionId, Option<&SourceLine>)> {
    let lines = recording.callers(stack).flat_map(|stack| lines_of(recording.leaf(stack)));
    lines.filter(|&(function, line)| {
        let function = &recording.functions[function];
        function.unnamed.is_none() && is_own(function, line)
    })
}

/// The functions of `frame`, innermost first, each with its line.
fn lines_of(frame: &Frame) -> impl Iterator<Item = (FunctionId, Option<&SourceLine>)> {
    let line = |depth: usize| frame.lines.get(depth).and_then(Option::as_ref);
    frame.functions.iter().enumerate().rev().map(move |(depth, &function)| (function, line(depth)))
}

/// The innermost function of `frame` that the program's authors wrote, or else the one that the rest were inlined
/// into.
pub fn author_in<'a>(recording: &Recording, frame: &'a Frame) -> (FunctionId, Option<&'a SourceLine>) {
    let own = lines_of(frame).find(|&(function, line)| is_own(&recording.functions[function], line));
    own.unwrap_or((frame.functions[0], frame.lines.first().and_then(Option::as_ref)))
}

/// The program's own functions in `stack`, innermost first.
pub fn own_functions(recording: &Recording, stack: StackId) -> impl Iterator<Item = FunctionId> {
    own_lines(recording, stack).map(|(function, _)| function)
}

/// The innermost of the program's own functions in `stack`, or else the innermost function in user mode that has a name.
pub fn author(recording: &Recording, stack: StackId) -> FunctionId {
    author_and_line(recording, stack).0
}

/// The [`author`] or, if that is inlined, the outermost of the program's own functions that it is inlined into.
pub fn host_of_author(recording: &Recording, stack: StackId) -> FunctionId {
    let author = author(recording, stack);
    let frame =
        recording.callers(stack).map(|stack| recording.leaf(stack)).find(|it| it.functions.contains(&author));
    let own = frame
        .into_iter()
        .flat_map(lines_of)
        .filter(|&(function, line)| is_own(&recording.functions[function], line));
    own.last().map_or(author, |(function, _)| function)
}

pub fn author_and_line(recording: &Recording, stack: StackId) -> (FunctionId, Option<&SourceLine>) {
    let innermost = |is_wanted: &dyn Fn(&Function) -> bool| {
        let mut all = recording.callers(stack).flat_map(|stack| lines_of(recording.leaf(stack)));
        all.find(|&(function, _)| is_wanted(&recording.functions[function]))
    };
    let is_user_code = |function: &Function| !matches!(function.origin, Origin::Kernel | Origin::Marker);
    // Under a runtime, the program is what that runs, even if it has been installed as a package.
    let managed = [Origin::ManagedProgram, Origin::ManagedPackage, Origin::ManagedRuntime];
    let found = managed
        .into_iter()
        .find_map(|origin| innermost(&|function| function.origin == origin))
        .or_else(|| own_lines(recording, stack).next())
        .or_else(|| {
            innermost(&|function| is_user_code(function) && function.unnamed.is_none() && !is_entry(function))
        })
        .or_else(|| innermost(&is_user_code));
    found.unwrap_or((recording.chain(stack)[0], None))
}

/// The time that one function spent running, or waiting for one reason.
#[derive(Clone, Debug, PartialEq)]
pub struct Contributor {
    pub function: Function,
    pub reason: Option<WaitReason>,
    pub weight: f64,
    /// The function's weight in the baseline that it is compared with.
    pub usual: f64,
}

impl Contributor {
    /// Formats `weight` and `usual` as times.
    pub fn times(&self) -> [String; 2] {
        [self.weight, self.usual]
            .map(|time| if time > 0.0 { format!("~{}", Format::Time.show(time)) } else { "-".into() })
    }

    /// `running`, or the reason for the wait.
    pub fn state(&self) -> &'static str {
        self.reason.map_or("running", WaitReason::name)
    }
}

#[derive(Default)]
pub struct Attribution(FxHashMap<(FunctionId, Option<WaitReason>), f64>);

impl Attribution {
    pub fn of(scope: &Scope) -> Self {
        Self::by(scope, |stack| author(scope.recording, stack))
    }

    /// Attributes each stack to the function that `author` chooses.
    pub fn by(scope: &Scope, author: impl Fn(StackId) -> FunctionId) -> Self {
        Self::sum(
            scope.recording,
            scope.entries(scope.series).map(|(entry, weight)| (entry.stack, weight)),
            author,
        )
    }

    pub fn of_stacks(recording: &Recording, weights: impl IntoIterator<Item = (StackId, f64)>) -> Self {
        Self::sum(recording, weights, |stack| author(recording, stack))
    }

    fn sum(
        recording: &Recording,
        weights: impl IntoIterator<Item = (StackId, f64)>,
        author: impl Fn(StackId) -> FunctionId,
    ) -> Self {
        let mut stacks = FxHashMap::<_, f64>::default();
        let mut attribution = Self::default();
        for (stack, weight) in weights {
            *stacks.entry(stack).or_default() += weight;
        }
        for (stack, weight) in stacks {
            *attribution.0.entry((author(stack), recording.reason(stack))).or_default() += weight;
        }
        attribution
    }

    pub fn scaled(mut self, by: f64) -> Self {
        for weight in self.0.values_mut() {
            *weight *= by;
        }
        self
    }

    /// The functions that weigh more here than in `usual`, largest excess first.
    pub fn beyond(&self, usual: &Self, recording: &Recording) -> Vec<Contributor> {
        let contributor = |(key @ &(function, reason), &weight)| Contributor {
            function: Function::clone(&recording.functions[function]),
            reason,
            weight,
            usual: usual.0.get(key).copied().unwrap_or(0.0),
        };
        let mut contributors: Vec<_> =
            self.0.iter().map(contributor).filter(|it| it.weight > it.usual).collect();
        contributors.sort_by(|a, b| {
            (b.weight - b.usual)
                .total_cmp(&(a.weight - a.usual))
                .then_with(|| (&a.function, a.reason).cmp(&(&b.function, b.reason)))
        });
        contributors
    }

    /// Every function, heaviest first.
    pub fn ranked(&self, recording: &Recording) -> Vec<Contributor> {
        self.beyond(&Self::default(), recording)
    }
}
