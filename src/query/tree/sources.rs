//! Whose code the time goes to: the program, each library, the kernel, each JIT tier, or a
//! runtime's own housekeeping.

use std::collections::BTreeMap;

use super::{CallTree, FrameClass, RuntimeWork};
use crate::model::{Origin, Text, Tier};
use crate::query::share;

#[derive(Clone, Debug, PartialEq)]
pub struct CodeSource {
    pub name: Text,
    pub class: FrameClass,
    /// The self time in percent of the tree. Each sample has one source, so these add up to 100.
    pub own: f64,
}

impl CodeSource {
    /// The name, after the class if it is that of a tier, since the program and its packages each have those.
    pub fn label(&self) -> String {
        let is_tier = Tier::ALL.iter().any(|tier| *tier.name() == *self.name);
        if is_tier { format!("{}, {}", self.class.label(), self.name) } else { self.name.to_string() }
    }
}

/// The sources of the tree's time, largest first.
pub fn sources(tree: &CallTree) -> Vec<CodeSource> {
    let mut weights = BTreeMap::<(FrameClass, &str), f64>::new();
    for (id, node) in tree.nodes.iter().enumerate().filter(|(_, node)| node.own > 0.0) {
        let Some(function) = tree.function(id) else { continue };
        let name = if matches!(function.origin, Origin::Interpreter | Origin::Interpreted) {
            "interpreter and stubs"
        } else {
            function.wait_reason().map_or(&*function.module, |reason| reason.name())
        };
        let class = FrameClass::of(function);
        let breakdown = tree.own_breakdown(id);
        let mut rest = node.own - breakdown.runtime_work.iter().sum::<f64>();
        for (tier, weight) in Tier::ALL.into_iter().zip(breakdown.tiers) {
            let weight = weight.min(rest);
            *weights.entry((class, tier.name())).or_default() += weight;
            rest -= weight;
        }
        *weights.entry((class, name)).or_default() += rest;
        for (work_kind, name) in RuntimeWork::ALL.into_iter().zip(["GC threads", "compiler threads"]) {
            *weights.entry((FrameClass::RuntimeWork(work_kind), name)).or_default() +=
                breakdown.runtime_work[work_kind as usize];
        }
    }
    // Drop tiny weights, which may be rounding errors from the subtraction above.
    let source = |((class, name), weight): ((FrameClass, &str), f64)| {
        (weight >= 1.0).then(|| CodeSource { name: name.into(), class, own: share(weight, tree.total()) })
    };
    let mut sources: Vec<_> = weights.into_iter().filter_map(source).collect();
    sources.sort_by(|a, b| b.own.total_cmp(&a.own));
    sources
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;
    use crate::query::Scope;

    #[test]
    fn runtime_work_takes_all_the_time_of_its_threads_and_colours_only_its_own_frames() {
        let mut run = Fixture::new();
        let [main, collector] = [(1, "main"), (2, "GC Thread#0")].map(|(tid, name)| run.thread(1, tid, name));
        run.spend(main, "start;work;libc`memcpy", 40).spend(main, "start;runtime.gcBgMarkWorker;scan", 25);
        run.spend(collector, "start;copy;libc`memcpy", 30).spend(main, "start;kernel`read", 5);
        let recording = run.tick().finish();
        let tree = CallTree::of(&Scope::whole(&recording));
        let found: Vec<_> =
            sources(&tree).iter().map(|source| format!("{} {:.0}", source.name, source.own)).collect();
        assert_eq!(found, ["GC threads 55", "libc 40", "kernel 5"]);
        let class = |name| {
            tree.class(
                (0..tree.nodes.len())
                    .find(|&id| tree.function(id).is_some_and(|it| &*it.name == name))
                    .unwrap(),
            )
            .label()
        };
        assert_eq!(["start", "copy", "scan", "work"].map(class), ["application", "GC", "GC", "application"]);
    }
}
