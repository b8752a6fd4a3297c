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
    /// For each side and each block of time, the sampled nodes and their weights.
    blocks: [Vec<Vec<(NodeId, f64)>>; 2],
}

/// One quantity's weight in each block of each side.
type BlockWeights = [Vec<f64>; 2];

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
        let shape = builder.finish();
        let blocks = [a, b];
        let trees = blocks.each_ref().map(|blocks| {
            let mut own = vec![0.0; shape.nodes.len()];
            for &(node, weight) in blocks.iter().flatten() {
                own[node] += weight;
            }
            shape.reweighed(|node| own[node])
        });
        Self { trees, blocks }
    }

    /// Every function's change, and the frames whose change is significant.
    pub fn changes(
        &self,
        significance: &SignificanceTest,
    ) -> (Vec<FunctionChange>, FxHashMap<NodeId, Difference>) {
        let tree = &self.trees[1];
        let mut is_outermost = vec![false; tree.nodes.len()];
        tree.each_outermost(|node| node.function, |id, is_it| is_outermost[id] = is_it);
        let empty = || self.blocks.each_ref().map(|blocks| vec![0.0; blocks.len()]);
        let frame = |node: NodeId| {
            (node, significance.difference(self.trees.each_ref().map(|tree| tree.nodes[node].total)))
        };
        let wide = (1..tree.nodes.len())
            .map(frame)
            .filter(|(_, difference)| significance.is_worth_testing(difference));
        let mut frames: Vec<(NodeId, Difference, BlockWeights)> =
            wide.map(|(node, difference)| (node, difference, empty())).collect();
        let mut functions: Vec<[BlockWeights; 2]> = vec![[empty(), empty()]; tree.functions.len()];
        for (side, at, block) in (0..2)
            .flat_map(|side| self.blocks[side].iter().enumerate().map(move |(at, block)| (side, at, block)))
        {
            let mut totals = vec![0.0; tree.nodes.len()];
            for &(node, weight) in block {
                totals[node] += weight;
                if let Some(function) = tree.nodes[node].function {
                    functions[function.index()][0][side][at] += weight;
                }
            }
            for (id, node) in tree.nodes.iter().enumerate().rev() {
                let Some((parent, function)) = node.parent().zip(node.function).filter(|_| totals[id] > 0.0)
                else {
                    continue;
                };
                totals[parent] += totals[id];
                functions[function.index()][1][side][at] += if is_outermost[id] { totals[id] } else { 0.0 };
            }
            for (node, _, series) in &mut frames {
                series[side][at] = totals[*node];
            }
        }

        let difference = |series: &BlockWeights| {
            significance.difference(series.each_ref().map(|blocks| blocks.iter().sum()))
        };
        let tested = |difference: Difference, [a, b]: &BlockWeights, tests| Difference {
            is_significant: significance.is_significant(&difference, [a, b], tests),
            ..difference
        };
        let tests = functions
            .iter()
            .flatten()
            .filter(|series| significance.is_worth_testing(&difference(series)))
            .count();
        let change = |(function, both): (&Function, &[BlockWeights; 2])| {
            let [own, total] = both.each_ref().map(|series| tested(difference(series), series, tests));
            FunctionChange { function: function.clone(), own, total }
        };
        let mut changes = Vec::from_iter(tree.functions.rows().zip(&functions).map(change));
        FunctionChange::sort(&mut changes, false);
        let marked = frames
            .iter()
            .map(|(node, difference, series)| (*node, tested(*difference, series, frames.len())));
        (changes, marked.filter(|(_, difference)| difference.is_significant).collect())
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
