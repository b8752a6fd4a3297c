//! Builds a call tree from the stacks of one or more recordings.

use rustc_hash::FxHashMap;

use super::{Breakdown, CallTree, Node, NodeId};
use crate::model::{Function, FunctionId, Id, StackId, Table};
use crate::query::Scope;

#[derive(Clone)]
pub struct TreeBuilder {
    pub tree: CallTree,
    edges: FxHashMap<(u32, FunctionId), u32>,
}

/// The node of each stack of one recording, or 0 until it has one.
pub struct StackNodes {
    whole: Vec<u32>,
    /// The same for a stack as the outer part of one whose interpreter frames are left out.
    folded: Vec<u32>,
    /// The node that stacks begin below, and the stacks that have been placed there unless that is the root.
    base: u32,
    placed: Vec<StackId>,
}

impl StackNodes {
    pub fn of(scope: &Scope) -> Self {
        let count = scope.recording.stacks.len();
        let folded = vec![0; if scope.is_folding() { count } else { 0 }];
        Self { whole: vec![0; count], folded, base: 0, placed: Vec::new() }
    }
}

impl TreeBuilder {
    pub fn new(functions: Table<FunctionId, Function>) -> Self {
        let tree = CallTree {
            functions,
            nodes: vec![Node::default()],
            children: Vec::new(),
            child_totals: Vec::new(),
            breakdowns: FxHashMap::default(),
            inferred: FxHashMap::default(),
        };
        Self { tree, edges: FxHashMap::default() }
    }

    pub(super) fn add(nodes: &mut Vec<Node>, parent: u32, function: FunctionId) -> u32 {
        nodes.push(Node { function: Some(function), parent, ..Node::default() });
        nodes.len() as u32 - 1
    }

    /// Finds or adds the node of `function` below `parent`.
    pub(super) fn child(&mut self, parent: NodeId, function: FunctionId) -> NodeId {
        let parent = parent as u32;
        let add = || Self::add(&mut self.tree.nodes, parent, function);
        *self.edges.entry((parent, function)).or_insert_with(add) as NodeId
    }

    /// Adds a node for `function` below the root, and places the stacks that follow below that.
    pub(super) fn begin_branch(&mut self, stack_nodes: &mut StackNodes, function: Function) {
        let function = self.tree.functions.push(function);
        stack_nodes.base = Self::add(&mut self.tree.nodes, 0, function);
        for stack in stack_nodes.placed.drain(..) {
            stack_nodes.whole[stack.index()] = 0;
            if let Some(node) = stack_nodes.folded.get_mut(stack.index()) {
                *node = 0;
            }
        }
    }

    /// Finds or adds the node of `stack`. `rename` maps each of the recording's functions to the tree's.
    pub fn node_of(
        &mut self,
        scope: &Scope,
        stack_nodes: &mut StackNodes,
        stack: StackId,
        mut rename: impl FnMut(&mut Table<FunctionId, Function>, FunctionId) -> FunctionId,
    ) -> NodeId {
        let recording = scope.recording;
        let folds = scope.folds(stack);
        let nodes = if folds { &mut stack_nodes.folded } else { &mut stack_nodes.whole };
        let unplaced = Vec::from_iter(recording.callers(stack).take_while(|stack| nodes[stack.index()] == 0));
        let known = unplaced.last().map_or(Some(stack), |&outermost| recording.stacks[outermost].caller);
        let mut node = known.map_or(stack_nodes.base, |stack| nodes[stack.index()]);
        if stack_nodes.base != 0 {
            stack_nodes.placed.extend(&unplaced);
        }

        for stack in unplaced.into_iter().rev() {
            for &function in
                recording.chain(stack).iter().filter(|&&function| !(folds && scope.is_foldable(function)))
            {
                let function = rename(&mut self.tree.functions, function);
                node = self.child(node as NodeId, function) as u32;
            }
            nodes[stack.index()] = node;
        }
        node as NodeId
    }

    /// Adds the nodes that have weight in `other`, which has the same functions, but not their weights. Returns the node
    /// here for each of `other`'s.
    pub fn add_shape(&mut self, other: &CallTree) -> Vec<NodeId> {
        let mut copies = vec![CallTree::ROOT; other.nodes.len()];
        for (id, node) in other.nodes.iter().enumerate() {
            if let Some(function) = node.function.filter(|_| node.total > 0.0) {
                copies[id] = self.child(copies[node.parent as NodeId], function);
            }
        }
        copies
    }

    pub(super) fn charge(&mut self, node: NodeId, weight: f64, breakdown: Breakdown) {
        self.tree.nodes[node].own += weight;
        if breakdown != Breakdown::default() {
            self.tree.breakdowns.entry(node).or_default()[0] += breakdown;
        }
    }

    pub fn finish(self) -> CallTree {
        let mut tree = self.tree;
        let CallTree { functions, nodes, children, breakdowns, .. } = &mut tree;
        // A counting sort by parent: each end is first a count, then a start, and moves on as it is filled.
        for id in 1..nodes.len() {
            let parent = nodes[id].parent as NodeId;
            nodes[parent].children_end += 1;
        }
        let mut start = 0;
        for node in nodes.iter_mut() {
            start += std::mem::replace(&mut node.children_end, start);
        }
        *children = vec![0; nodes.len() - 1];
        for id in 1..nodes.len() {
            let parent = nodes[id].parent as NodeId;
            children[nodes[parent].children_end as usize] = id as u32;
            nodes[parent].children_end += 1;
        }
        let name = |&child: &u32| nodes[child as NodeId].function.map(|function| &functions[function]);
        let mut start = 0;
        for node in nodes.iter() {
            children[start..node.children_end as usize].sort_unstable_by_key(name);
            start = node.children_end as usize;
        }
        for id in (0..nodes.len()).rev() {
            let Some([own, total]) = breakdowns.get_mut(&id) else { continue };
            *total += *own;
            let total = *total;
            if let Some(parent) = nodes[id].parent() {
                breakdowns.entry(parent).or_default()[1] += total;
            }
        }
        tree.add_up();
        tree
    }
}
