//! The stacks of two scopes in one tree, and how each frame and each function changed.

use std::borrow::Borrow;

use rustc_hash::FxHashMap;

use super::NameMatcher;
use super::noise::{Difference, SignificanceTest};
use crate::model::{Function, FunctionId, Id, Table, Text};
use crate::query::tree::{StackNodes, TreeBuilder};
use crate::query::{CallTree, NodeId, Scope};

#[derive(Clone, Debug, PartialEq)]
pub struct FunctionChange {
    /// The function, under the normalised name that it has in any build.
    pub function: Function,
    /// The change in its self weight, and in its total weight with callees.
    pub own: Difference,
    pub total: Difference,
}

/// A change of at least this share of the largest counts as about as large.
const NEAR: f64 = 0.65;

impl FunctionChange {
    /// Sorts by the change in self or total weight, largest first. But what one function gains in share the others
    /// lose, so among changes of about the same size, the one that caused the others comes first.
    pub fn sort(changes: &mut [impl Borrow<Self>], by_total: bool) {
        let differences = |it: &Self| if by_total { [it.total, it.own] } else { [it.own, it.total] };
        changes.sort_by(|a, b| {
            let [mine, theirs] =
                [a, b].map(|it| differences(it.borrow()).map(|difference| difference.delta().abs()));
            theirs[0]
                .total_cmp(&mine[0])
                .then(theirs[1].total_cmp(&mine[1]))
                .then_with(|| a.borrow().function.cmp(&b.borrow().function))
        });
        let sorted = || changes.iter().map(|it| differences(it.borrow())[0]);
        let least = sorted().next().map_or(0.0, |largest| largest.delta().abs() * NEAR);
        let near = sorted().take_while(|difference| difference.delta().abs() >= least).enumerate();
        if let Some((at, _)) = near
            .filter_map(|(at, difference)| Some((at, difference.effect_size()?)))
            .min_by(|a, b| b.1.total_cmp(&a.1))
        {
            changes[..=at].rotate_right(1);
        }
    }
}

pub struct MergedTree {
    /// The tree of each side. Both have the same nodes.
    pub trees: [CallTree; 2],
    blocks: [Blocks; 2],
}

/// For each block of one side's time, the sampled nodes and their weights.
type Blocks = Vec<Vec<(NodeId, f64)>>;

/// One quantity's weight in each block of each side.
type BlockWeights = [Vec<f64>; 2];

/// `difference`, marked if it is significant as one of so many `tests`.
fn tested(
    significance: &SignificanceTest,
    difference: Difference,
    [a, b]: &BlockWeights,
    tests: usize,
) -> Difference {
    Difference { is_significant: significance.is_significant(&difference, [a, b], tests), ..difference }
}

impl MergedTree {
    /// `blocks` are the `scopes`, cut into blocks of time.
    pub fn of(scopes: [&Scope; 2], blocks: [&[Scope]; 2], matcher: &mut NameMatcher) -> Self {
        let mut builder = TreeBuilder::new(Table::default());
        let mut named = FxHashMap::<Text, FunctionId>::default();
        // Add B first, so that a function is shown with its module in B.
        let [b, a] = [1, 0].map(|side| {
            let recording = scopes[side].recording;
            let mut stack_nodes = StackNodes::of(scopes[side]);
            let mut merged_ids = vec![None; recording.functions.len()];
            let mut rename = |table: &mut Table<_, _>, id: FunctionId| {
                *merged_ids[id.index()].get_or_insert_with(|| {
                    let function = &recording.functions[id];
                    let name = matcher.name(function, scopes.map(|scope| scope.recording));
                    *named
                        .entry(name.clone())
                        .or_insert_with(|| table.push(Function { name, ..function.clone() }))
                })
            };
            Vec::from_iter(blocks[side].iter().map(|block| {
                let entries = block.entries(block.series);
                Vec::from_iter(entries.map(|(entry, weight)| {
                    (builder.node_of(scopes[side], &mut stack_nodes, entry.stack, &mut rename), weight)
                }))
            }))
        });
        Self::weigh(&builder.finish(), [a, b])
    }

    fn weigh(shape: &CallTree, blocks: [Blocks; 2]) -> Self {
        let trees = blocks.each_ref().map(|blocks| {
            let mut own = vec![0.0; shape.nodes.len()];
            for &(node, weight) in blocks.iter().flatten() {
                own[node] += weight;
            }
            shape.reweighed(|node| own[node])
        });
        Self { trees, blocks }
    }

    /// The same stacks, with each side [joined](CallTree::joined) by itself, so that a cut stack is never placed below
    /// the callers that it has in the other side.
    pub fn into_joined(self) -> Self {
        let [Some(a), Some(b)] = self.trees.each_ref().map(CallTree::joined) else { return self };
        let sides = [a, b];
        let mut builder = TreeBuilder::new(self.trees[0].functions.clone());
        let merged_nodes = sides.each_ref().map(|side| builder.add_shape(&side.tree));
        let mut blocks = self.blocks;
        for side in 0..2 {
            for (node, _) in blocks[side].iter_mut().flatten() {
                *node = merged_nodes[side][sides[side].copies[*node]];
            }
        }
        let mut joined = Self::weigh(&builder.finish(), blocks);
        for side in 0..2 {
            joined.trees[side].mark_like(&sides[side].tree, &merged_nodes[side]);
        }
        joined
    }

    fn no_weights(&self) -> BlockWeights {
        self.blocks.each_ref().map(|blocks| vec![0.0; blocks.len()])
    }

    /// Calls `visit` with the side and the index of each block, and the total of every node in it.
    fn each_block(&self, mut visit: impl FnMut(usize, usize, &[f64])) {
        let nodes = &self.trees[0].nodes;
        for (side, blocks) in self.blocks.iter().enumerate() {
            for (at, block) in blocks.iter().enumerate() {
                let mut totals = vec![0.0; nodes.len()];
                for &(node, weight) in block {
                    totals[node] += weight;
                }
                for (id, node) in nodes.iter().enumerate().rev() {
                    if let Some(parent) = node.parent() {
                        totals[parent] += totals[id];
                    }
                }
                visit(side, at, &totals);
            }
        }
    }

    /// Every function's change.
    pub fn function_changes(&self, significance: &SignificanceTest) -> Vec<FunctionChange> {
        let tree = &self.trees[1];
        let mut outermost = Vec::new();
        tree.each_outermost(
            |node| node.function,
            |id, is_outermost| outermost.extend(is_outermost.then_some(id)),
        );
        let mut own = vec![self.no_weights(); tree.functions.len()];
        let mut total = own.clone();
        self.each_block(|side, at, totals| {
            for &(node, weight) in &self.blocks[side][at] {
                if let Some(function) = tree.nodes[node].function {
                    own[function.index()][side][at] += weight;
                }
            }
            for &node in &outermost {
                if let Some(function) = tree.nodes[node].function {
                    total[function.index()][side][at] += totals[node];
                }
            }
        });

        let difference = |weights: &BlockWeights| {
            significance.difference(weights.each_ref().map(|blocks| blocks.iter().sum()))
        };
        let is_worth_testing = |weights: &&BlockWeights| significance.is_worth_testing(&difference(weights));
        let tests = own.iter().chain(&total).filter(is_worth_testing).count();
        let test = |weights: &BlockWeights| tested(significance, difference(weights), weights, tests);
        let change = |(at, function): (usize, &Function)| FunctionChange {
            function: function.clone(),
            own: test(&own[at]),
            total: test(&total[at]),
        };
        let mut changes = Vec::from_iter(tree.functions.rows().enumerate().map(change));
        FunctionChange::sort(&mut changes, false);
        changes
    }

    /// The change in a frame's total weight, not yet tested.
    pub fn frame_change(&self, node: NodeId, significance: &SignificanceTest) -> Difference {
        significance.difference(self.trees.each_ref().map(|tree| tree.nodes[node].total))
    }

    /// The frames whose change is significant.
    pub fn significant_frames(&self, significance: &SignificanceTest) -> FxHashMap<NodeId, Difference> {
        let is_wide = |&node: &NodeId| significance.is_worth_testing(&self.frame_change(node, significance));
        let wide = (1..self.trees[0].nodes.len()).filter(is_wide);
        let mut frames = Vec::from_iter(wide.map(|node| (node, self.no_weights())));
        self.each_block(|side, at, totals| {
            for (node, weights) in &mut frames {
                weights[side][at] = totals[*node];
            }
        });
        let changes = frames.iter().map(|(node, weights)| {
            (*node, tested(significance, self.frame_change(*node, significance), weights, frames.len()))
        });
        changes.filter(|(_, difference)| difference.is_significant).collect()
    }

    /// The flame graph of one side. A frame that only the other side has keeps its width from that side.
    pub fn flame(&self, side: usize, significance: &SignificanceTest) -> CallTree {
        let shown = &self.trees[side];
        let other = &self.trees[1 - side];
        shown.reweighed(|node| {
            if shown.nodes[node].total > 0.0 {
                shown.nodes[node].own * significance.scale(side)
            } else {
                other.nodes[node].own * significance.scale(1 - side)
            }
        })
    }
}
