//! A flame chart: one thread's stacks in the order of time.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::model::{Nanos, Series, SeriesId, Slice, TaskId};
use crate::query::tree::{StackNodes, TreeBuilder};
use crate::query::{CallTree, NodeId, Scope, Window};

pub struct FlameChart {
    pub time: Range<Nanos>,
    /// The stacks of that time, weighted by how long each lasted.
    pub tree: CallTree,
    /// When each ran or waited, in order.
    slices: Vec<(Range<Nanos>, NodeId)>,
}

fn overlap(a: &Range<Nanos>, b: &Range<Nanos>) -> Nanos {
    a.end.min(b.end) - a.start.max(b.start)
}

/// The thread of `scope` that is most worth a chart. That is the one which ran longest or, with `counts_waits`, the
/// one which ran and was held up longest.
pub fn busiest_thread(scope: &Scope, counts_waits: bool) -> Option<TaskId> {
    let wall = scope.recording.series_named(Series::WALL).filter(|_| counts_waits);
    let scope = scope.clone().showing(wall.unwrap_or(SeriesId::PRIMARY)).hiding_idle(true);
    let mut times = FxHashMap::<TaskId, f64>::default();
    for slice in scope.intervals.iter().flat_map(|interval| &interval.order) {
        times.entry(slice.task).or_default();
    }
    for (entry, weight) in scope.entries(scope.series) {
        times.entry(entry.task).and_modify(|time| *time += weight);
    }
    let included = times.into_iter().filter(|&(task, _)| scope.includes(task));
    included.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).map(|(task, _)| task)
}

impl FlameChart {
    pub fn of(scope: &Scope, task: TaskId, time: Range<Nanos>) -> Self {
        let scope = scope.within(Window::Whole);
        let mut builder = TreeBuilder::new(scope.recording.functions.clone());
        let mut stack_nodes = StackNodes::of(&scope);
        let intervals = scope.intervals.iter().filter(|it| it.start < time.end && time.start < it.end);
        let mut slices = Vec::new();
        for &Slice { start, end, stack, .. } in
            intervals.flat_map(|it| &it.order).filter(|it| it.task == task)
        {
            let length = overlap(&(start..end), &time);
            if length > Nanos::ZERO {
                let node = builder.node_of(&scope, &mut stack_nodes, stack, |_, function| function);
                builder.tree.nodes[node].own += length.0 as f64;
                slices.push((start..end, node));
            }
        }
        let mut tree = builder.finish();
        if let Some(joined) = tree.joined() {
            tree = joined.tree;
            for (_, node) in &mut slices {
                *node = joined.copies[*node];
            }
        }
        Self { time, tree, slices }
    }

    /// The time that `columns` cover, of `width` in all.
    pub fn time_of(&self, columns: Range<usize>, width: usize) -> Range<Nanos> {
        let length = u128::from((self.time.end - self.time.start).0);
        let at = |column: usize| self.time.start + Nanos((length * column as u128 / width as u128) as u64);
        at(columns.start)..at(columns.end)
    }

    /// The stack that stands for `time`. From the root down, each of its frames is the one that had most of the time
    /// of its caller.
    pub fn main_stack(&self, time: &Range<Nanos>) -> Option<NodeId> {
        let first = self.slices.partition_point(|slice| slice.0.end <= time.start);
        let mut totals = FxHashMap::<NodeId, Nanos>::default();
        for (span, leaf) in self.slices[first..].iter().take_while(|slice| slice.0.start < time.end) {
            for node in self.tree.ancestry(*leaf) {
                *totals.entry(node).or_default() += overlap(span, time);
            }
        }
        let mut node = CallTree::ROOT;
        let mut total = *totals.get(&node)?;
        loop {
            let callees =
                || self.tree.children(node).filter_map(|callee| Some((*totals.get(&callee)?, callee)));
            let own = callees().fold(total, |rest, (time, _)| rest - time);
            match callees().max().filter(|&(time, _)| time >= own) {
                Some(heaviest) => (total, node) = heaviest,
                None => return Some(node),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    #[test]
    fn each_column_has_the_stack_that_took_most_of_its_time() {
        let mut run = Fixture::new();
        let [idle, busy] = [(1, "idle"), (2, "busy")].map(|(tid, name)| run.thread(1, tid, name));
        run.in_order(idle, &[("main;poll", 10)]);
        let turns = [
            ("main;parse", 100),
            ("main;log", 40),
            ("main;sort;a", 30),
            ("main;sort;b", 20),
            ("main", 110),
            ("main;parse", 90),
        ];
        let recording = run.in_order(busy, &turns).tick().finish();
        let scope = Scope::whole(&recording);
        assert_eq!(busiest_thread(&scope, false), Some(busy));

        let chart = FlameChart::of(&scope, busy, Nanos::ZERO..Nanos::millis(500));
        let names = (0..5).map(|column| {
            let stack = chart.main_stack(&chart.time_of(column..column + 1, 5));
            stack.map_or("", |node| &chart.tree.function(node).unwrap().name)
        });
        assert_eq!(Vec::from_iter(names), ["parse", "a", "main", "parse", ""]);
    }

    #[test]
    fn cut_and_stitched_samples_do_not_break_a_frame_up() {
        let mut run = Fixture::new();
        let busy = run.thread(1, 1, "busy");
        let turns = [("main;walk", 100), ("[cut];walk", 100), ("main;[stitched];walk", 100)];
        let recording = run.in_order(busy, &turns).tick().finish();
        let chart = FlameChart::of(&Scope::whole(&recording), busy, Nanos::ZERO..Nanos::millis(300));
        let stacks = [0, 1, 2].map(|column| chart.main_stack(&chart.time_of(column..column + 1, 3)).unwrap());
        assert_eq!(stacks, [stacks[0]; 3]);
        assert_eq!(chart.tree.inferred_share(stacks[0]), Some(2.0 / 3.0));
    }
}
