//! Joins the towers that `[stitched]` and `[cut]` would split in a flame. Tables keep the markers.

use rustc_hash::FxHashMap;

use super::{CallTree, NodeId, TreeBuilder};
use crate::model::{FunctionId, Marker, Unnamed};

/// Cut stacks are joined to a frame that has this share of their outermost function's time in the other stacks.
const UNAMBIGUOUS: f64 = 0.95;
/// A frame is marked if more than this share of it has callers that were not in the samples themselves.
const MARKED_SHARE: f64 = 0.05;

/// The frames that a function has in the stacks that are not cut, leaving out its recursive calls.
#[derive(Default)]
struct Places {
    total: f64,
    widest: Option<NodeId>,
}

pub struct Joined {
    pub tree: CallTree,
    /// For each node of the original tree, the node that has its self weight now.
    pub copies: Vec<NodeId>,
}

impl CallTree {
    fn marker(&self, node: NodeId) -> Option<Marker> {
        match self.function(node)?.unnamed? {
            Unnamed::Marker(marker) => Some(marker),
            _ => None,
        }
    }

    /// For each node, whether it is a `[cut]` or lies below one.
    fn cut_nodes(&self) -> Vec<bool> {
        let mut are_cut = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter().enumerate() {
            let is_below = node.parent().is_some_and(|parent| are_cut[parent]);
            are_cut.push(is_below || self.marker(id) == Some(Marker::Cut));
        }
        are_cut
    }

    /// The tree without its `[stitched]` frames and its cut stacks, and the node in it for each of this tree's.
    fn without_markers(&self, are_cut: &[bool]) -> (TreeBuilder, Vec<NodeId>) {
        let mut builder = TreeBuilder::new(self.functions.clone());
        let mut copies = vec![Self::ROOT; self.nodes.len()];
        for id in (1..self.nodes.len()).filter(|&id| !are_cut[id]) {
            copies[id] = self.copy_node(id, copies[self.nodes[id].parent as NodeId], &mut builder);
        }
        (builder, copies)
    }

    /// Adds the node `id` below the builder's node `parent`, and returns where its callees go.
    fn copy_node(&self, id: NodeId, parent: NodeId, builder: &mut TreeBuilder) -> NodeId {
        let node = &self.nodes[id];
        let copy = match node.function {
            Some(function) if self.marker(id) != Some(Marker::Stitched) => builder.child(parent, function),
            _ => parent,
        };
        builder.charge(copy, node.own, self.own_breakdown(id));
        copy
    }

    fn places(&self) -> FxHashMap<FunctionId, Places> {
        let mut all = FxHashMap::<FunctionId, Places>::default();
        self.each_outermost(
            |node| node.function,
            |id, is_outermost| {
                let counts = is_outermost && self.nodes[id].total > 0.0;
                let Some(function) = self.nodes[id].function.filter(|_| counts) else { return };
                let places = all.entry(function).or_default();
                places.total += self.nodes[id].total;
                if places.widest.is_none_or(|widest| self.nodes[widest].total < self.nodes[id].total) {
                    places.widest = Some(id);
                }
            },
        );
        all
    }

    /// The same weights, in which a stitched stack has no frame for its marker, and a cut stack lies below the callers
    /// that its outermost function nearly always has. Both are then known by [`Self::inferred_share`].
    ///
    /// Returns `None` if there is neither.
    pub fn joined(&self) -> Option<Joined> {
        let splits = |id| matches!(self.marker(id), Some(Marker::Cut | Marker::Stitched));
        (0..self.nodes.len()).find(|&id| splits(id))?;
        let are_cut = self.cut_nodes();
        let (mut builder, mut copies) = self.without_markers(&are_cut);
        let uncut = are_cut.contains(&true).then(|| builder.clone().finish());
        let places = uncut.as_ref().map(Self::places).unwrap_or_default();
        // The caller that the function of `id` has among the whole stacks below `base`, if there is no doubt of it.
        let usual_caller = |id: NodeId, base: NodeId| {
            let uncut = uncut.as_ref()?;
            let places = places.get(&self.nodes[id].function?).filter(|_| self.marker(id).is_none())?;
            let widest = places.widest.filter(|&it| uncut.nodes[it].total >= places.total * UNAMBIGUOUS)?;
            uncut.nodes[widest].parent().filter(|&caller| uncut.ancestry(caller).any(|outer| outer == base))
        };
        let is_stitched = |&id: &NodeId| {
            self.marker(id) != Some(Marker::Cut)
                && self.marker(self.nodes[id].parent as NodeId) == Some(Marker::Stitched)
        };
        let mut with_inferred_callers = Vec::from_iter((1..self.nodes.len()).filter(is_stitched));
        for id in (1..self.nodes.len()).filter(|&id| are_cut[id]) {
            let node = &self.nodes[id];
            let parent = node.parent as NodeId;
            let grandparent = self.nodes[parent].parent as NodeId;
            if !are_cut[parent] {
                // The marker gets a frame only for what stays below it.
                if node.own > 0.0 {
                    copies[id] = self.copy_node(id, copies[parent], &mut builder);
                }
            } else if are_cut[grandparent] {
                copies[id] = self.copy_node(id, copies[parent], &mut builder);
            } else if let Some(caller) = usual_caller(id, copies[grandparent]) {
                copies[id] = self.copy_node(id, caller, &mut builder);
                with_inferred_callers.push(id);
            } else {
                let marker = builder.child(copies[grandparent], self.nodes[parent].function?);
                copies[id] = self.copy_node(id, marker, &mut builder);
            }
        }
        let mut tree = builder.finish();
        for id in with_inferred_callers {
            let copy = copies[id];
            *tree.inferred.entry(copy).or_default() += self.nodes[id].total / tree.nodes[copy].total;
        }
        Some(Joined { tree, copies })
    }

    pub fn into_joined(self) -> Self {
        self.joined().map_or(self, |joined| joined.tree)
    }

    /// The share of a joined tree's `node` whose callers were not in the samples themselves, if that is enough to mark.
    pub fn inferred_share(&self, node: NodeId) -> Option<f64> {
        self.inferred.get(&node).copied().filter(|&share| share > MARKED_SHARE)
    }

    /// Takes over the inferred shares of `other`. `copies` has the node here for each of its nodes.
    pub(in crate::query) fn mark_like(&mut self, other: &Self, copies: &[NodeId]) {
        let marked =
            other.inferred.keys().filter_map(|&node| Some((copies[node], other.inferred_share(node)?)));
        self.inferred = marked.collect();
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::outline;
    use super::*;

    /// The outline of the joined tree, and each marked function with its inferred share.
    fn joined(stacks: &[(&str, u32)]) -> (String, Vec<(String, f64)>) {
        let tree = CallTree::from_stacks(stacks).joined().unwrap().tree;
        let mark = |node| Some((tree.function(node)?.name.to_string(), tree.inferred_share(node)?));
        (outline(&tree, CallTree::ROOT), (0..tree.nodes.len()).filter_map(mark).collect())
    }

    #[test]
    fn a_stitched_stack_joins_its_tower_and_is_marked() {
        let (tree, marks) = joined(&[("main;[stitched];run;leaf", 3), ("main;run;leaf", 5)]);
        assert_eq!((&*tree, marks), ("all 8(main 8(run 8(leaf 8)))", vec![("run".into(), 3.0 / 8.0)]));
        assert!(CallTree::from_stacks(&[("main;run", 1)]).joined().is_none());
    }

    #[test]
    fn a_cut_stack_joins_a_tower_only_where_its_outermost_function_has_one_place() {
        let (tree, marks) = joined(&[
            ("main;walk;walk;copy", 10),
            ("main;copy", 10),
            ("[cut];walk;visit", 2),
            ("[cut];copy", 1),
            ("[cut];stranger", 4),
        ]);
        assert_eq!(
            tree,
            "all 27([cut] 5(copy 1, stranger 4), main 22(copy 10, walk 12(visit 2, walk 10(copy 10))))"
        );
        assert_eq!(marks, [("walk".into(), 2.0 / 12.0)]);
    }
}
