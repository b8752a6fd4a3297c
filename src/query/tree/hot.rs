//! Functions and modules ranked by their share of a call tree, and the callers and callees of a function.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::model::{Function, FunctionId, Text};
use crate::query::tree::Node;
use crate::query::{CallTree, share};

/// Shares are percentages of the whole tree.
#[derive(Clone, Debug, PartialEq)]
pub struct HotFunction {
    pub function: Function,
    /// The share in which it is the running function.
    pub own: f64,
    /// The share in which it is anywhere on the stack. Recursive calls count once.
    pub total: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HotModule {
    pub name: Text,

    pub own: f64,
}

/// Both lists are sorted by self share, largest first.
#[derive(Clone, Default)]
pub struct Hot {
    pub functions: Vec<HotFunction>,
    pub modules: Vec<HotModule>,
}

impl Hot {
    pub fn of(tree: &CallTree) -> Self {
        let mut weights = FxHashMap::<_, (f64, f64)>::default();
        tree.each_outermost(
            |node| node.function,
            |id, is_outermost| {
                let node = &tree.nodes[id];
                let Some(function) = node.function else { return };
                let (own, total) = weights.entry(function).or_default();
                *own += node.own;
                *total += if is_outermost { node.total } else { 0.0 };
            },
        );
        let hot = |(function, (own, total))| HotFunction {
            function: Function::clone(&tree.functions[function]),
            own: share(own, tree.total()),
            total: share(total, tree.total()),
        };
        let mut functions: Vec<_> = weights.into_iter().map(hot).collect();
        functions.sort_by(|a, b| {
            b.own
                .total_cmp(&a.own)
                .then(b.total.total_cmp(&a.total))
                .then_with(|| a.function.cmp(&b.function))
        });

        let mut shares = BTreeMap::<_, f64>::new();
        for hot in functions.iter().filter(|hot| hot.own > 0.0) {
            *shares.entry(hot.function.module.clone()).or_default() += hot.own;
        }
        let mut modules: Vec<_> = shares.into_iter().map(|(name, own)| HotModule { name, own }).collect();
        modules.sort_by(|a, b| b.own.total_cmp(&a.own));
        Self { functions, modules }
    }
}

/// The weight that goes through each call of one function by another.
pub struct CallEdges(Vec<([FunctionId; 2], f64)>);

impl CallEdges {
    pub fn of(tree: &CallTree) -> Self {
        let call = |node: &Node| Some([tree.nodes[node.parent()?].function?, node.function?]);
        let mut calls = FxHashMap::<_, f64>::default();
        tree.each_outermost(call, |id, is_outermost| {
            if let Some(call) = call(&tree.nodes[id]).filter(|_| is_outermost) {
                *calls.entry(call).or_default() += tree.nodes[id].total;
            }
        });
        Self(calls.into_iter().collect())
    }
}

/// A function's callers and callees, each with the share of the tree that goes through that call.
pub struct CallersAndCallees {
    pub callers: Vec<(Function, f64)>,
    pub callees: Vec<(Function, f64)>,
}

impl CallersAndCallees {
    pub fn of(tree: &CallTree, calls: &CallEdges, function: &Function) -> Self {
        let subject = tree.functions.iter().find(|(_, candidate)| *candidate == function).map(|(id, _)| id);
        let [callers, callees] = [0, 1].map(|other| {
            let its = calls.0.iter().filter(|(call, _)| Some(call[1 - other]) == subject);
            let mut list = Vec::from_iter(its.map(|(call, weight)| {
                (Function::clone(&tree.functions[call[other]]), share(*weight, tree.total()))
            }));
            list.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
            list
        });
        Self { callers, callees }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recursion_counts_once() {
        let tree = CallTree::from_stacks(&[("main;f;f;f", 50), ("main;f;libc`g", 25), ("main", 25)]);
        let hot = Hot::of(&tree);
        let functions: Vec<_> =
            hot.functions.iter().map(|hot| (&*hot.function.name, hot.own, hot.total)).collect();
        assert_eq!(functions, [("f", 50.0, 75.0), ("main", 25.0, 100.0), ("g", 25.0, 25.0)]);
        let modules: Vec<_> = hot.modules.iter().map(|module| (&*module.name, module.own)).collect();
        assert_eq!(modules, [("shop", 75.0), ("libc", 25.0)]);

        let names = |list: Vec<(Function, f64)>| {
            list.iter().map(|(f, share)| format!("{} {share}", f.name)).collect::<Vec<_>>()
        };
        let CallersAndCallees { callers, callees } =
            CallersAndCallees::of(&tree, &CallEdges::of(&tree), &hot.functions[0].function);
        assert_eq!(names(callers), ["main 75", "f 50"]);
        assert_eq!(names(callees), ["f 50", "g 25"]);
    }
}
