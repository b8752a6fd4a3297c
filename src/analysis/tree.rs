//! The call tree of a scope, by function. Flames, hot lists and comparisons are all read from it.

use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use super::{Chore, Class, Scope, Stalls};
use crate::model::{Function, FunctionId, Look, Origin, StackId, Table};

pub type NodeId = usize;

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Absent for the root.
    pub function: Option<FunctionId>,
    /// Always comes before its children.
    pub parent: Option<NodeId>,
    /// In order of name, so that a frame keeps its place while weights change.
    pub children: Vec<NodeId>,
    pub own: f64,
    pub total: f64,
    /// What each of those two is made of.
    pub own_mix: Mix,
    pub mix: Mix,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Mix {
    /// A runtime's chores, by [`Chore`].
    pub chores: [f64; 2],
    pub stalls: Stalls,
    /// Code that looks like SipHash, whatever it was inlined into.
    pub hashing: f64,
}

impl AddAssign for Mix {
    fn add_assign(&mut self, other: Self) {
        self.chores = [0, 1].map(|at| self.chores[at] + other.chores[at]);
        self.stalls += other.stalls;
        self.hashing += other.hashing;
    }
}

#[derive(Clone)]
pub struct CallTree {
    pub functions: Table<FunctionId, Function>,
    pub nodes: Vec<Node>,
}

struct Builder {
    tree: CallTree,
    edges: FxHashMap<(NodeId, FunctionId), NodeId>,
}

impl Builder {
    fn new(functions: &Table<FunctionId, Function>) -> Self {
        Self {
            tree: CallTree { functions: functions.clone(), nodes: vec![Node::default()] },
            edges: FxHashMap::default(),
        }
    }

    fn descend(&mut self, from: NodeId, path: impl Iterator<Item = FunctionId>) -> NodeId {
        path.fold(from, |parent, function| {
            *self.edges.entry((parent, function)).or_insert_with(|| {
                self.tree.nodes.push(Node {
                    function: Some(function),
                    parent: Some(parent),
                    ..Node::default()
                });
                self.tree.nodes.len() - 1
            })
        })
    }

    fn finish(mut self) -> CallTree {
        let CallTree { functions, nodes } = &mut self.tree;
        for id in (0..nodes.len()).rev() {
            let mut children = std::mem::take(&mut nodes[id].children);
            children
                .sort_unstable_by_key(|&child| nodes[child].function.map(|function| &functions[function]));
            let node = &mut nodes[id];
            (node.children, node.total) = (children, node.total + node.own);
            node.mix += node.own_mix;
            if let (Some(parent), total, mix) = (node.parent, node.total, node.mix) {
                nodes[parent].total += total;
                nodes[parent].mix += mix;
                nodes[parent].children.push(id);
            }
        }
        self.tree
    }
}

impl CallTree {
    pub const ROOT: NodeId = 0;

    pub fn of(scope: &Scope) -> Self {
        let recording = scope.recording;
        let mut builder = Builder::new(&recording.functions);
        let mut placed = FxHashMap::<StackId, NodeId>::default();
        let (mut unplaced, mut threads) = (Vec::new(), FxHashMap::default());
        for (entry, weight, stalls) in scope.weighed() {
            let known = recording.callers(entry.stack).find_map(|stack| {
                let node = placed.get(&stack).copied();
                unplaced.extend(node.is_none().then_some(stack));
                node
            });
            let mut node = known.unwrap_or(Self::ROOT);
            while let Some(stack) = unplaced.pop() {
                node = builder.descend(node, recording.chain(stack).iter().copied());
                placed.insert(stack, node);
            }
            builder.tree.nodes[node].own += weight;
            let is_hashing = recording.leaf(entry.stack).site.is_some_and(|site| site.look == Look::SipHash);
            builder.tree.nodes[node].own_mix +=
                Mix { stalls, hashing: if is_hashing { weight } else { 0.0 }, ..Mix::default() };
            if let Some(chore) = *threads
                .entry(entry.task)
                .or_insert_with(|| Chore::of_thread(&recording.tasks[entry.task].name))
            {
                builder.tree.nodes[node].own_mix.chores[chore as usize] += weight;
            }
        }
        // All that is below a chore's function is that chore. A node's parent comes before it.
        let (mut below, mut functions) = (Vec::<Option<Chore>>::new(), FxHashMap::default());
        for node in &mut builder.tree.nodes {
            let own = |id| {
                *functions.entry(id).or_insert_with(|| Chore::of_function(&recording.functions[id].name))
            };
            let chore = node.parent.and_then(|parent| below[parent]).or_else(|| node.function.and_then(own));
            if let Some(chore) = chore {
                node.own_mix.chores = Chore::ALL.map(|each| if each == chore { node.own } else { 0.0 });
            }
            below.push(chore);
        }
        builder.finish()
    }

    /// The same stacks, with the running function first and its callers below it.
    pub fn inverted(&self) -> Self {
        let mut builder = Builder::new(&self.functions);
        for (id, node) in self.nodes.iter().enumerate().filter(|(_, node)| node.own > 0.0) {
            let end =
                builder.descend(Self::ROOT, self.lineage(id).filter_map(|step| self.nodes[step].function));
            let end = &mut builder.tree.nodes[end];
            end.own += node.own;
            end.own_mix += node.own_mix;
        }
        builder.finish()
    }

    pub fn total(&self) -> f64 {
        self.nodes[Self::ROOT].total
    }

    pub fn function(&self, node: NodeId) -> Option<&Function> {
        self.nodes[node].function.map(|function| &self.functions[function])
    }

    /// A frame that is nearly all one chore counts as that, whoever's code it is.
    pub fn class(&self, node: NodeId) -> Class {
        let Node { mix: Mix { chores, .. }, total, .. } = self.nodes[node];
        let chore = Chore::ALL.into_iter().find(|&chore| chores[chore as usize] > total * 0.95);
        chore.map_or(self.function(node).map_or(Class::Code(Origin::Marker), Class::of), Class::Chore)
    }

    /// `node` and its ancestors, up to and including the root.
    pub fn lineage(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    /// Names `node` in a way that holds in any other tree.
    pub fn path(&self, node: NodeId) -> Vec<Function> {
        let mut path: Vec<_> = self.lineage(node).filter_map(|step| self.function(step)).cloned().collect();
        path.reverse();
        path
    }

    pub fn child(&self, parent: NodeId, function: &Function) -> Option<NodeId> {
        let children = &self.nodes[parent].children;
        children
            .binary_search_by_key(&Some(function), |&child| self.function(child))
            .ok()
            .map(|at| children[at])
    }

    /// The node at `path`, or as far along it as this tree goes.
    pub fn nearest(&self, path: &[Function]) -> NodeId {
        let (Ok(node) | Err(node)) =
            path.iter().try_fold(Self::ROOT, |node, function| self.child(node, function).ok_or(node));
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

    fn outline(tree: &CallTree, node: NodeId) -> String {
        let children: Vec<_> = tree.nodes[node].children.iter().map(|&child| outline(tree, child)).collect();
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
        let (before, after) = (
            CallTree::from_stacks(&[("main;b;c", 1)]),
            CallTree::from_stacks(&[("main;a", 1), ("main;b", 1)]),
        );
        assert_eq!(&*after.function(after.nearest(&before.path(3))).unwrap().name, "b");
    }
}
