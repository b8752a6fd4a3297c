//! Functions and modules by their share, and who calls whom.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{CallTree, NodeId, share};
use crate::model::{Function, Id, Text};

/// Shares are percentages of the whole tree.
#[derive(Clone, Debug, PartialEq)]
pub struct HotFunction {
    pub function: Function,
    /// While it is the running function.
    pub own: f64,
    /// While it is anywhere on the stack, counted once however often it recurs.
    pub total: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HotModule {
    pub name: Text,

    pub own: f64,
}

/// Both lists have the largest own share first.
#[derive(Clone, Default)]
pub struct Hot {
    pub functions: Vec<HotFunction>,
    pub modules: Vec<HotModule>,
}

impl Hot {
    pub fn of(tree: &CallTree) -> Self {
        let mut weights = FxHashMap::<_, (f64, f64)>::default();
        let mut on_stack = vec![0_u32; tree.functions.len()];
        let mut work = vec![(CallTree::ROOT, true)];
        while let Some((id, entering)) = work.pop() {
            let node = &tree.nodes[id];
            if entering {
                work.push((id, false));
                work.extend(node.children.iter().map(|&child| (child, true)));
            }
            let Some(function) = node.function else { continue };
            let depth = &mut on_stack[function.index()];
            if entering {
                let (own, total) = weights.entry(function).or_default();
                *own += node.own;
                *total += if *depth == 0 { node.total } else { 0.0 };
            }
            *depth = if entering { *depth + 1 } else { *depth - 1 };
        }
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

/// A function's callers and callees, each with the share of the tree that goes through that call.
pub struct Neighbours {
    pub callers: Vec<(Function, f64)>,
    pub callees: Vec<(Function, f64)>,
}

impl Neighbours {
    pub fn of(tree: &CallTree, function: &Function) -> Self {
        let call =
            |id: NodeId| Some((tree.nodes[tree.nodes[id].parent?].function?, tree.nodes[id].function?));
        let subject = tree.functions.iter().find(|(_, candidate)| *candidate == function).map(|(id, _)| id);
        let (mut callers, mut callees) = (FxHashMap::default(), FxHashMap::default());
        for (id, node) in tree.nodes.iter().enumerate() {
            let Some((caller, callee)) =
                call(id).filter(|&(from, to)| subject == Some(from) || subject == Some(to))
            else {
                continue;
            };
            // In a recursion, the outermost call already holds the weight of the inner ones.
            if tree.lineage(id).skip(1).any(|outer| call(outer) == Some((caller, callee))) {
                continue;
            }
            for (list, this, other) in [(&mut callers, callee, caller), (&mut callees, caller, callee)] {
                if subject == Some(this) {
                    *list.entry(other).or_default() += share(node.total, tree.total());
                }
            }
        }
        let [callers, callees] = [callers, callees].map(|list: FxHashMap<_, f64>| {
            let mut list: Vec<_> =
                list.into_iter().map(|(id, share)| (Function::clone(&tree.functions[id]), share)).collect();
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
        let Neighbours { callers, callees } = Neighbours::of(&tree, &hot.functions[0].function);
        assert_eq!(names(callers), ["main 75", "f 50"]);
        assert_eq!(names(callees), ["f 50", "g 25"]);
    }
}
