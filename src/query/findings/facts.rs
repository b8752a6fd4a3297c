//! The facts that the rules test, gathered in one walk of the call tree.

use rustc_hash::FxHashMap;

use super::operations::{Operation, is_probing};
use crate::model::{Cause, Function, FunctionId, Origin, SourceLine, Stat, Usage};
use crate::query::{
    CallTree, GroupStats, Grouping, Rates, RuntimeWork, Scope, Summary, busiest_lines, busy_rows, is_managed,
    is_own, rows, share,
};

/// A target that runs or is queued for less than this percentage of a core is practically idle.
const ACTIVE: f64 = 5.0;
/// A target that runs or is queued for less than this percentage of a core is not limited by the CPU.
const BUSY: f64 = 20.0;
/// The rules need this many nanoseconds of CPU time or run-queue time.
const MIN_CPU_TIME: u64 = 200_000_000;
/// The walk does not descend into a frame with less than this share of the tree.
const NEGLIGIBLE: f64 = 0.0005;
/// If probes take more than this percentage of the CPU time, their effect on caches and on nearby samples could
/// cause a false finding.
const MAX_PROBING: f64 = 20.0;

/// What time can be spent on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Category {
    Anything,
    /// stalltop's own probes. Their time is in no other category.
    Probes,
    Kernel,
    /// The part of an operation that runs in the kernel.
    KernelIn(Operation),
    Operation(Operation),
    /// Stalls outside of the operations that already explain them.
    Stall(Cause),
}

pub struct Facts<'a> {
    pub scope: &'a Scope<'a>,
    pub tree: &'a CallTree,
    pub usage: Usage,
    pub rates: Rates,
    pub pools: Vec<GroupStats>,
    /// The threads that used at least `ACTIVE` percent of a core.
    pub threads: Vec<GroupStats>,
    /// The time in each category, by the responsible function if there is one.
    spent: TimeByCategory,
}

type TimeByCategory = FxHashMap<(Category, Option<FunctionId>), f64>;

fn walk(tree: &CallTree, lines: &FxHashMap<Function, SourceLine>) -> TimeByCategory {
    let mut spent = TimeByCategory::default();
    let mut known = FxHashMap::default();
    let mut work = vec![(CallTree::ROOT, None::<FunctionId>, None::<Operation>)];
    while let Some((id, mut author, mut operation)) = work.pop() {
        let node = &tree.nodes[id];
        if let Some((id, function)) = node.function.zip(tree.function(id)) {
            let (found, own, is_probe) = *known.entry(id).or_insert_with(|| {
                let line = lines.get(function);
                // A function without a name leaves its time to the nearest caller that has one.
                let is_author = function.unnamed.is_none() && is_own(function, line);
                (Operation::of(function, line), is_author, is_probing(function))
            });
            if is_probe {
                *spent.entry((Category::Probes, None)).or_default() += node.total;
                continue;
            }
            operation = found.filter(|found| found.overrides_outer()).or(operation).or(found);
            let is_under_managed = author.is_some_and(|author| is_managed(&tree.functions[author]));
            if own && operation.is_none() && (is_managed(function) || !is_under_managed) {
                author = Some(id);
            }
            // A program that has been installed as a package has no other functions of its own.
            let is_under_program =
                author.is_some_and(|author| tree.functions[author].origin == Origin::ManagedProgram);
            if function.origin == Origin::ManagedPackage && operation.is_none() && !is_under_program {
                author = Some(id);
            }
        }
        let is_kernel = tree.function(id).is_some_and(|function| function.origin == Origin::Kernel);
        let is_leaf = node.total < tree.total() * NEGLIGIBLE;
        let (weight, breakdown) =
            if is_leaf { (node.total, tree.breakdown(id)) } else { (node.own, tree.own_breakdown(id)) };
        let whole = [
            Some(Category::Anything),
            is_kernel.then_some(Category::Kernel),
            operation.filter(|_| is_kernel).map(Category::KernelIn),
            operation.map(Category::Operation),
        ];
        let is_explained = operation.is_some_and(Operation::explains_stalls);
        let stalls = Cause::ALL.map(|cause| {
            (Category::Stall(cause), if is_explained { 0.0 } else { breakdown.stalls.time_of(cause) })
        });
        let hashing =
            (Category::Operation(Operation::Hash), if operation.is_none() { breakdown.hashing } else { 0.0 });
        let parts =
            whole.into_iter().flatten().map(|category| (category, weight)).chain(stalls).chain([hashing]);
        for (category, weight) in parts.filter(|part| part.1 > 0.0) {
            *spent.entry((category, author)).or_default() += weight;
        }
        work.extend(tree.children(id).filter(|_| !is_leaf).map(|child| (child, author, operation)));
    }
    spent
}

/// The function with the most time in `category`, if it has at least a tenth of that time.
fn responsible(spent: &TimeByCategory, tree: &CallTree, category: Category) -> Option<Function> {
    let parts = || spent.iter().filter(|(key, _)| key.0 == category);
    let named = parts().filter_map(|(key, &weight)| Some((key.1?, weight)));
    let (function, weight) = named.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)))?;
    (weight * 10.0 >= parts().map(|part| part.1).sum()).then(|| tree.functions[function].clone())
}

impl<'a> Facts<'a> {
    /// Returns `None` for a target that hardly ran, or that spent much of its time in probes.
    pub fn of(
        scope: &'a Scope<'a>,
        tree: &'a CallTree,
        lines: &FxHashMap<Function, SourceLine>,
    ) -> Option<Self> {
        let usage = scope.usage();
        let rates = Summary::of(scope).rates;
        let demand = rates.cpu.value()? + rates.queued.value().unwrap_or(0.0);
        let coverage = scope.intervals.iter().flat_map(|interval| interval.coverage.values());
        let probing: f64 = coverage.map(|coverage| coverage.cost.0 as f64).sum();
        if share(probing, scope.clone().only(None).usage().cpu() as f64) > MAX_PROBING {
            return None;
        }
        let is_enough = usage.cpu() + usage[Stat::Queued] >= MIN_CPU_TIME;
        (demand >= ACTIVE && is_enough && scope.is_time()).then(|| Self {
            scope,
            tree,
            usage,
            rates,
            pools: rows(scope, Grouping::Pool),
            threads: busy_rows(scope, Grouping::Thread, ACTIVE),
            spent: walk(tree, lines),
        })
    }

    fn weight(&self, category: Category) -> f64 {
        self.spent.iter().filter(|(key, _)| key.0 == category).map(|part| part.1).sum()
    }

    /// The time in `category`, in percent of the sampled CPU time outside of probes.
    pub fn share(&self, category: Category) -> f64 {
        share(self.weight(category), self.tree.total() - self.weight(Category::Probes))
    }

    pub fn runtime_share(&self, work_kind: RuntimeWork) -> f64 {
        share(self.tree.breakdown(CallTree::ROOT).runtime_work[work_kind as usize], self.tree.total())
    }

    pub fn responsible(&self, category: Category) -> Option<Function> {
        responsible(&self.spent, self.tree, category)
    }

    /// The function that caused most occurrences of `event`, if that event was sampled.
    pub fn source_of(&self, event: &str) -> Option<Function> {
        let scope = self.scope.clone().showing(self.scope.recording.series_named(event)?);
        let tree = CallTree::of(&scope);
        responsible(&walk(&tree, &busiest_lines(&scope)), &tree, Category::Anything)
    }

    /// The CPU time, in percent of one core.
    pub fn cpu(&self) -> f64 {
        self.rates.cpu.value().unwrap_or(0.0)
    }

    /// The time that the threads ran or were runnable, in percent of one core.
    pub fn demand(&self) -> f64 {
        self.rates.demand()
    }

    /// Whether the target uses enough CPU time for that use to be worth a finding.
    pub fn is_busy(&self) -> bool {
        self.usage.cpu() >= MIN_CPU_TIME && self.cpu() >= ACTIVE && self.wants_cpu()
    }

    /// Whether the target wants enough CPU time that a shortage would slow it down.
    pub fn wants_cpu(&self) -> bool {
        self.demand() >= BUSY
    }

    /// Whether the stacks have named kernel frames.
    pub fn sees_kernel(&self) -> bool {
        let mut functions = self.scope.recording.functions.rows();
        self.scope.recording.has_kernel_stacks()
            && functions.any(|function| function.origin == Origin::Kernel && function.unnamed.is_none())
    }

    /// The system time, in percent of the CPU time outside of probes.
    pub fn system(&self) -> f64 {
        // Time whose mode is not known counts as user time.
        let [user, system] = [Stat::User, Stat::System].map(|mode| self.usage[mode] as f64);
        let system = share(system, (user + system).max(self.usage.cpu() as f64));
        let probes = share(self.weight(Category::Probes), self.tree.total());
        share((system - probes).max(0.0), 100.0 - probes)
    }
}
