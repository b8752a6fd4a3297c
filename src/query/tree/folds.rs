//! Finds the runs of frames that say little, which a flame draws as one row each: the libraries and executors that
//! call the program's code, the start of a thread, and the way into the kernel.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{CallTree, NodeId};
use crate::model::{Function, Origin, SourceLine};
use crate::query::attribution::{is_entry, is_own};

/// A run goes on into a callee that has this share of its first frame.
const DOMINANT: f64 = 0.8;

/// Frameworks that are linked into a program, where they pass for its own code unless it has debug data.
#[rustfmt::skip]
const FRAMEWORKS: [&str; 16] = [
    "tokio::", "tokio_", "futures::", "futures_", "hyper::", "hyper_", "h2::", "tower", "axum::", "actix_", "rayon", "async_std::",
    "boost::asio::", "folly::", "grpc", "google.golang.org/",
];

/// A run of frames, each called by the one before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fold {
    pub first: NodeId,
    pub last: NodeId,
    pub frames: usize,
}

/// The fold of each frame that is in one.
#[derive(Default)]
pub struct Folds(FxHashMap<NodeId, Fold>);

/// Whether the program's authors have written `function`.
pub fn is_programs_own(function: &Function, line: Option<&SourceLine>) -> bool {
    let name = function.name.trim_start_matches('<');
    is_own(function, line) && !is_entry(function) && !FRAMEWORKS.iter().any(|start| name.starts_with(start))
}

impl Folds {
    /// Looks only at the frames that have more than `part` of the tree. `is_own` tells the program's own functions.
    pub fn of(tree: &CallTree, part: f64, is_own: impl Fn(&Function) -> bool) -> Self {
        // Each caller comes before its callees.
        let nodes = Vec::from_iter(tree.wider_than(part).skip(1));
        let mut known = FxHashMap::default();
        let mut leads_to_own = FxHashSet::default();
        let mut callers_of_own = FxHashSet::default();
        for &node in nodes.iter().rev() {
            let Some(function) = tree.function(node) else { continue };
            let is_own = *known.entry(tree.nodes[node].function).or_insert_with(|| is_own(function));
            let is_caller = !is_own && leads_to_own.contains(&node);
            if is_caller && function.origin != Origin::Marker {
                callers_of_own.insert(node);
            }
            if is_own || is_caller {
                leads_to_own.extend(tree.nodes[node].parent());
            }
        }
        let says_little =
            |node: NodeId| callers_of_own.contains(&node) || tree.function(node).is_some_and(is_entry);
        let is_kernel = |node| tree.function(node).is_some_and(|function| function.origin == Origin::Kernel);

        let mut folds = Self::default();
        for first in nodes {
            if folds.0.contains_key(&first) || !says_little(first) {
                continue;
            }
            let least = tree.nodes[first].total * DOMINANT;
            let next = |&node: &NodeId| {
                let (callee, _) = tree.weighed_children(node).find(|&(_, total)| total >= least)?;
                (says_little(callee) && is_kernel(callee) == is_kernel(first)).then_some(callee)
            };
            let run = Vec::from_iter(std::iter::successors(Some(first), next));
            if let [_, .., last] = run[..] {
                let fold = Fold { first, last, frames: run.len() };
                folds.0.extend(run.into_iter().map(|node| (node, fold)));
            }
        }
        folds
    }

    pub fn at(&self, node: NodeId) -> Option<Fold> {
        self.0.get(&node).copied()
    }

    /// Opens the fold that would hide `node`.
    pub fn reveal(&mut self, node: NodeId) {
        if let Some(hiding) = self.at(node).filter(|fold| fold.first != node) {
            self.0.retain(|_, fold| *fold != hiding);
        }
    }

    /// The node that stands for the row of `node`: the first of its fold, or itself.
    pub fn head(&self, node: NodeId) -> NodeId {
        self.at(node).map_or(node, |fold| fold.first)
    }

    /// The frames in the row of `head`, innermost first.
    pub fn members<'a>(&self, tree: &'a CallTree, head: NodeId) -> impl Iterator<Item = NodeId> + use<'a> {
        let (last, count) = self.at(head).map_or((head, 1), |fold| (fold.last, fold.frames));
        tree.ancestry(last).take(count)
    }

    /// What any frame in the row of `head` calls, with the total of each.
    pub fn callees(&self, tree: &CallTree, head: NodeId) -> impl Iterator<Item = (NodeId, f64)> {
        let all = self.members(tree, head).flat_map(|member| tree.weighed_children(member));
        all.filter(move |&(callee, _)| self.head(callee) != head)
    }

    /// The heads of the rows from that of `node` up to the root's.
    pub fn rows_above(&self, tree: &CallTree, node: NodeId) -> impl Iterator<Item = NodeId> {
        let above = |&head: &NodeId| Some(self.head(tree.nodes[head].parent()?));
        std::iter::successors(Some(self.head(node)), above)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first and the last frame of each fold.
    fn folds(stacks: &[(&str, u32)]) -> Vec<String> {
        let tree = CallTree::from_stacks(stacks);
        let folds = Folds::of(&tree, 0.0, |function| is_programs_own(function, None));
        let name = |node| &tree.function(node).unwrap().name;
        let heads = (0..tree.nodes.len()).filter_map(|node| folds.at(node).filter(|fold| fold.first == node));
        heads.map(|fold| format!("{} {}", name(fold.first), name(fold.last))).collect()
    }

    #[test]
    fn callers_of_the_programs_code_fold_but_not_the_libraries_that_it_calls() {
        let executor = "libc`start_thread;std::thread::start;tokio::run;tokio::poll";
        let stacks = [
            (&*format!("{executor};handle;std::sort;std::merge;libc`memcpy"), 90),
            ("libc`start_thread;std::thread::start;tokio::run;tokio::park", 10),
        ];
        assert_eq!(folds(&stacks), ["start_thread tokio::poll"]);
    }

    #[test]
    fn a_programs_functions_do_not_fold_for_a_name_that_begins_like_an_entry() {
        assert_eq!(
            folds(&[("_start;start_thread;_start_server;thread_start_pool;serve", 1)]),
            ["_start start_thread"]
        );
    }

    #[test]
    fn entries_fold_by_name_and_a_run_ends_where_it_branches() {
        let call = "main;libc`write;kernel`entry_SYSCALL_64;kernel`do_syscall_64;kernel`__x64_sys_write;kernel`vfs_write";
        assert_eq!(folds(&[(call, 1)]), ["entry_SYSCALL_64 __x64_sys_write"]);
        assert_eq!(
            folds(&[("libc`__clone;libc`start_thread;libc`collect;libc`mark", 1)]),
            ["__clone start_thread"]
        );
        let branching = [("std::a;std::b;std::c;left", 5), ("std::a;std::b;std::d;right", 5)];
        assert_eq!(folds(&branching), ["std::a std::b"]);
    }
}
