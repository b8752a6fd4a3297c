//! The call tree of a scope, by function. Flames, hot lists and comparisons are all read from it.

mod builder;
mod class;
mod folds;
mod hot;
mod join;
mod search;
mod sources;

use std::collections::BTreeMap;
use std::hash::Hash;
use std::ops::{AddAssign, Range};

use rustc_hash::{FxHashMap, FxHashSet};

pub use self::builder::{StackNodes, TreeBuilder};
pub use self::class::{FrameClass, RuntimeWork};
pub use self::folds::{Fold, Folds, is_programs_own};
pub use self::hot::{CallEdges, CallersAndCallees, Hot, HotFunction};
pub use self::search::{Matches, SearchIndex};
pub use self::sources::{CodeSource, sources};
use crate::model::{CodePattern, Entry, Function, FunctionId, Id, Origin, Table, Tier};
use crate::query::processes::program_names;
use crate::query::{Scope, Stalls};

pub type NodeId = usize;

/// Inverting a tree with more nodes than this leaves out the callers of anything below one part in this many.
const INVERTED_DETAIL: usize = 200_000;

/// A node is kept small, because an imported file may produce millions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    /// Only the root has no function.
    pub function: Option<FunctionId>,
    parent: u32,
    /// Where its children end in [`CallTree::children`]. They begin where those of the node before it end.
    children_end: u32,
    pub own: f64,
    pub total: f64,
}

impl Node {
    /// A parent's id is always lower than the ids of its children.
    pub fn parent(&self) -> Option<NodeId> {
        self.function.map(|_| self.parent as NodeId)
    }
}

/// What a node's weight consists of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Breakdown {
    /// The time in each kind of [`RuntimeWork`].
    pub runtime_work: [f64; 2],
    /// The time in the functions of each [`Tier`] of a runtime.
    pub tiers: [f64; Tier::ALL.len()],
    pub stalls: Stalls,
    /// Code that looks like SipHash, whatever it was inlined into.
    pub hashing: f64,
}

impl AddAssign for Breakdown {
    fn add_assign(&mut self, other: Self) {
        self.runtime_work = [0, 1].map(|at| self.runtime_work[at] + other.runtime_work[at]);
        self.tiers = std::array::from_fn(|tier| self.tiers[tier] + other.tiers[tier]);
        self.stalls += other.stalls;
        self.hashing += other.hashing;
    }
}

#[derive(Clone)]
pub struct CallTree {
    pub functions: Table<FunctionId, Function>,
    pub nodes: Vec<Node>,
    children: Vec<u32>,
    /// The totals of `children`, so that a scan over thousands of narrow frames need not touch their nodes.
    child_totals: Vec<f64>,
    /// The breakdowns of the self and the total weight, for the nodes that have any.
    breakdowns: FxHashMap<NodeId, [Breakdown; 2]>,
    /// See [`Self::inferred_share`].
    inferred: FxHashMap<NodeId, f64>,
}

impl CallTree {
    pub const ROOT: NodeId = 0;

    pub fn of(scope: &Scope) -> Self {
        let recording = scope.recording;
        let mut builder = TreeBuilder::new(recording.functions.clone());
        let mut stack_nodes = StackNodes::of(scope);
        let runtime_work =
            Vec::from_iter(recording.tasks.rows().map(|task| RuntimeWork::of_thread(&task.name)));
        let add = |builder: &mut TreeBuilder,
                   stack_nodes: &mut StackNodes,
                   (entry, weight, stalls): (Entry, f64, Stalls)| {
            let is_hashing =
                recording.leaf(entry.stack).site.is_some_and(|site| site.pattern == CodePattern::SipHash);
            let part = |is_it| if is_it { weight } else { 0.0 };
            let runtime_work =
                RuntimeWork::ALL.map(|work_kind| part(runtime_work[entry.task.index()] == Some(work_kind)));
            let tier = recording.leaf(scope.visible_tip(entry.stack)).tier;
            let tiers = Tier::ALL.map(|each| part(tier == Some(each)));
            let node = builder.node_of(scope, stack_nodes, entry.stack, |_, function| function);
            builder.charge(
                node,
                weight,
                Breakdown { stalls, hashing: part(is_hashing), runtime_work, tiers },
            );
        };
        if recording.meta.is_of_all() {
            let programs = program_names(recording);
            let mut by_program = BTreeMap::<_, Vec<_>>::new();
            for weighed in scope.weighed() {
                by_program.entry(&programs[weighed.0.task.index()]).or_default().push(weighed);
            }
            for (program, entries) in by_program {
                builder.begin_branch(&mut stack_nodes, Function::process(program.clone()));
                for entry in entries {
                    add(&mut builder, &mut stack_nodes, entry);
                }
            }
        } else {
            for entry in scope.weighed() {
                add(&mut builder, &mut stack_nodes, entry);
            }
        }
        // Everything below a function that does runtime work counts as that work.
        let mut below = Vec::<Option<RuntimeWork>>::new();
        let mut functions = vec![None; builder.tree.functions.len()];
        for (id, node) in builder.tree.nodes.iter().enumerate() {
            let own = |id: FunctionId| {
                *functions[id.index()]
                    .get_or_insert_with(|| RuntimeWork::of_function(&builder.tree.functions[id].name))
            };
            let work_kind =
                node.parent().and_then(|parent| below[parent]).or_else(|| node.function.and_then(own));
            if let Some(work_kind) = work_kind {
                builder.tree.breakdowns.entry(id).or_default()[0].runtime_work =
                    RuntimeWork::ALL.map(|each| if each == work_kind { node.own } else { 0.0 });
            }
            below.push(work_kind);
        }
        builder.finish()
    }

    fn add_up(&mut self) {
        for node in &mut self.nodes {
            node.total = node.own;
        }
        for id in (1..self.nodes.len()).rev() {
            let Node { parent, total, .. } = self.nodes[id];
            self.nodes[parent as NodeId].total += total;
        }
        self.child_totals = self.children.iter().map(|&child| self.nodes[child as NodeId].total).collect();
    }

    /// A copy of the tree in which `own` gives each node's self weight.
    pub(in crate::query) fn reweighed(&self, own: impl Fn(NodeId) -> f64) -> Self {
        let mut tree = self.clone();
        for (id, node) in tree.nodes.iter_mut().enumerate() {
            node.own = own(id);
        }
        tree.add_up();
        tree
    }

    /// The same stacks, with the running function first and its callers below it.
    pub fn inverted(&self) -> Self {
        let least =
            if self.nodes.len() > INVERTED_DETAIL { self.total() / INVERTED_DETAIL as f64 } else { 0.0 };
        // Track each stack as the caller that has been reached so far, and its running frame.
        let step = |at: NodeId, running: NodeId| (self.nodes[at].function, at, running);
        let running = (1..self.nodes.len()).filter(|&id| self.nodes[id].own > 0.0);
        let mut builder = TreeBuilder::new(self.functions.clone());
        let mut work = vec![(0, Vec::from_iter(running.map(|id| step(id, id))))];
        while let Some((node, mut stacks)) = work.pop() {
            stacks.sort_unstable();
            for alike in stacks.chunk_by(|a, b| a.0 == b.0) {
                let weight: f64 = alike.iter().map(|stack| self.nodes[stack.2].own).sum();
                match alike[0].0.filter(|_| node == 0 || weight >= least) {
                    Some(function) => {
                        let callers = alike
                            .iter()
                            .map(|&(_, at, running)| step(self.nodes[at].parent as NodeId, running));
                        work.push((
                            TreeBuilder::add(&mut builder.tree.nodes, node, function),
                            callers.collect(),
                        ));
                    }
                    None => {
                        for &(.., id) in alike {
                            builder.charge(node as NodeId, self.nodes[id].own, self.own_breakdown(id));
                        }
                    }
                }
            }
        }
        builder.finish()
    }

    fn child_range(&self, node: NodeId) -> Range<usize> {
        let start = node.checked_sub(1).map_or(0, |before| self.nodes[before].children_end);
        start as usize..self.nodes[node].children_end as usize
    }

    fn child_ids(&self, node: NodeId) -> &[u32] {
        &self.children[self.child_range(node)]
    }

    /// The children in order of name, so that a frame keeps its position while weights change.
    pub fn children(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.child_ids(node).iter().map(|&child| child as NodeId)
    }

    /// The children with their totals.
    pub fn weighed_children(&self, node: NodeId) -> impl Iterator<Item = (NodeId, f64)> {
        self.children(node).zip(self.child_totals[self.child_range(node)].iter().copied())
    }

    /// The nodes that have more than `part` of the tree's weight. Narrower subtrees are not visited.
    pub fn wider_than(&self, part: f64) -> impl Iterator<Item = NodeId> {
        let mut work = vec![Self::ROOT];
        let least = self.total() * part;
        std::iter::from_fn(move || {
            let node = work.pop()?;
            work.extend(self.weighed_children(node).filter(|child| child.1 > least).map(|child| child.0));
            Some(node)
        })
    }

    /// Visits each node with a function, and says whether it is the outermost with its `key`. In a
    /// recursion, that one already holds the weight of the inner ones.
    pub(in crate::query) fn each_outermost<K: Eq + Hash>(
        &self,
        key: impl Fn(&Node) -> K,
        mut visit: impl FnMut(NodeId, bool),
    ) {
        let mut open = FxHashSet::default();
        let mut work = Vec::from_iter(self.children(Self::ROOT).map(|id| (id, true)));
        while let Some((id, is_entering)) = work.pop() {
            if !is_entering {
                open.remove(&key(&self.nodes[id]));
                continue;
            }
            let is_outermost = open.insert(key(&self.nodes[id]));
            visit(id, is_outermost);
            if is_outermost {
                work.push((id, false));
            }
            work.extend(self.children(id).map(|child| (child, true)));
        }
    }

    pub fn own_breakdown(&self, node: NodeId) -> Breakdown {
        self.breakdowns.get(&node).map(|breakdowns| breakdowns[0]).unwrap_or_default()
    }

    pub fn breakdown(&self, node: NodeId) -> Breakdown {
        self.breakdowns.get(&node).map(|breakdowns| breakdowns[1]).unwrap_or_default()
    }

    pub fn total(&self) -> f64 {
        self.nodes[Self::ROOT].total
    }

    pub fn function(&self, node: NodeId) -> Option<&Function> {
        self.nodes[node].function.map(|function| &self.functions[function])
    }

    /// The class of a frame. One that is nearly all runtime work has the class of that work, whichever module its
    /// code is in.
    pub fn class(&self, node: NodeId) -> FrameClass {
        let runtime_work = self.breakdown(node).runtime_work;
        let total = self.nodes[node].total;
        let work_kind =
            RuntimeWork::ALL.into_iter().find(|&work_kind| runtime_work[work_kind as usize] > total * 0.95);
        work_kind.map_or(
            self.function(node).map_or(FrameClass::Code(Origin::Marker), FrameClass::of),
            FrameClass::RuntimeWork,
        )
    }

    /// `node` and its ancestors, up to and including the root.
    pub fn ancestry(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent())
    }

    /// The functions from the root down to `node`, which identify it in any other tree.
    pub fn path(&self, node: NodeId) -> Vec<Function> {
        let mut path: Vec<_> = self.ancestry(node).filter_map(|step| self.function(step)).cloned().collect();
        path.reverse();
        path
    }

    pub fn child(&self, parent: NodeId, function: &Function) -> Option<NodeId> {
        let children = self.child_ids(parent);
        let found = children.binary_search_by_key(&Some(function), |&child| self.function(child as NodeId));
        found.ok().map(|at| children[at] as NodeId)
    }

    /// The child of `parent` that calls `callee` and may be `unnamed`, which debug data has named since.
    fn renamed_child(&self, parent: NodeId, unnamed: &Function, callee: &Function) -> Option<NodeId> {
        let may_be_it = |&child: &NodeId| {
            self.function(child).is_some_and(|function| function.module == unnamed.module)
                && self.child(child, callee).is_some()
        };
        unnamed.unnamed?;
        self.child_ids(parent).iter().map(|&child| child as NodeId).find(may_be_it)
    }

    /// The node at `path`, or as far along it as this tree goes.
    pub fn nearest(&self, path: &[Function]) -> NodeId {
        let mut node = Self::ROOT;
        for (depth, function) in path.iter().enumerate() {
            let renamed = || self.renamed_child(node, function, path.get(depth + 1)?);
            let Some(child) = self.child(node, function).or_else(renamed) else { break };
            node = child;
        }
        node
    }
}

#[cfg(test)]
impl CallTree {
    pub fn from_stacks(stacks: &[(&str, u32)]) -> Self {
        Self::of(&Scope::whole(&crate::model::fixture::Fixture::of(stacks)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn outline(tree: &CallTree, node: NodeId) -> String {
        let children: Vec<_> = tree.children(node).map(|child| outline(tree, child)).collect();
        let name = tree.function(node).map_or("all", |function| &function.name);
        format!("{name} {}({})", tree.nodes[node].total / 1e6, children.join(", ")).replace("()", "")
    }

    #[test]
    fn children_are_in_order_of_name_whatever_their_weight() {
        let tree = CallTree::from_stacks(&[("main;z;x", 5), ("main;a;x", 1), ("main", 2)]);
        assert_eq!(outline(&tree, CallTree::ROOT), "all 8(main 8(a 1(x 1), z 5(x 5)))");
        assert_eq!(outline(&tree.inverted(), CallTree::ROOT), "all 8(main 2, x 6(a 1(main 1), z 5(main 5)))");
    }

    #[test]
    fn a_path_finds_its_place_in_another_tree() {
        let before = CallTree::from_stacks(&[("main;b;c", 1)]);
        let after = CallTree::from_stacks(&[("main;a", 1), ("main;b", 1)]);
        assert_eq!(&*after.function(after.nearest(&before.path(3))).unwrap().name, "b");
    }

    #[test]
    fn a_path_outlasts_the_naming_of_a_caller_but_not_its_absence() {
        let tree = CallTree::from_stacks(&[("start;call_main;main", 1), ("start;other", 1)]);
        let main =
            (0..tree.nodes.len()).find(|&node| tree.function(node).is_some_and(|it| &*it.name == "main"));
        let mut path = tree.path(main.unwrap());
        let start = tree.nearest(&path[..1]);
        path[1].name = "[shop+0x10]".into();
        assert_eq!(tree.nearest(&path), start);
        path[1].unnamed = Some(crate::model::Unnamed::Stripped);
        assert_eq!(Some(tree.nearest(&path)), main);
    }
}
