//! V8's `.cpuprofile`, which Chrome's DevTools and `node --cpu-prof` write.
//!
//! V8 samples by the clock, so the weights are wall time, and `(idle)` is among the frames. A sample lasts until the
//! next one, as it does in DevTools.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::events::Import;
use super::json::{self, List};
use super::{limits, names};
use crate::model::{FrameKey, Function, Nanos, Origin, SourceLine, StackKey, SummedSamples, Unit};
use crate::process::redact;
use crate::runtime;

const DAMAGED: &str = "its nodes and samples do not fit together; copy or record it again";
const NANOS_PER_MICRO: f64 = 1000.0;

/// All times are in microseconds.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Profile {
    nodes: List<Node>,
    start_time: f64,
    end_time: f64,
    /// The node that was running at each sample.
    #[serde(default)]
    samples: List<u32>,
    #[serde(default)]
    time_deltas: List<f64>,
}

/// A node of the call tree. A writer gives either the children of each, or its parent.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    id: u32,
    call_frame: CallFrame,
    #[serde(default)]
    hit_count: u32,
    #[serde(default)]
    children: List<u32>,
    parent: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CallFrame {
    #[serde(default)]
    function_name: String,
    #[serde(default)]
    url: String,
    /// Where the function begins, counted from 0.
    line_number: Option<i64>,
}

impl CallFrame {
    fn define(&self, import: &mut Import) -> Result<FrameKey> {
        let name = Some(self.function_name.as_str()).filter(|name| !name.is_empty());
        if self.url.is_empty() {
            let builtin = names::function(name.unwrap_or("(anonymous)"), None);
            let builtin = Function { module: "V8".into(), origin: Origin::ManagedRuntime, ..builtin };
            return import.frame_at_line(builtin, None);
        }
        // The query of a page's script may hold a secret.
        let path = match self.url.strip_prefix("file://") {
            Some(path) => path.into(),
            None if self.url.contains("://") => redact::text(self.url.split(['?', '#']).next().unwrap_or("")),
            None => self.url.clone(),
        };
        let line = self.line_number.and_then(|line| u32::try_from(line).ok()?.checked_add(1));
        let start = line.map(|line| SourceLine { file: path.as_str().into(), line });
        import.frame_at_line(runtime::javascript_function(name, &path, start.as_ref()), start)
    }
}

/// The call tree, whose nodes become stacks when a sample first needs them.
struct Tree<'a> {
    nodes: FxHashMap<u32, &'a Node>,
    parents: FxHashMap<u32, u32>,
    /// The stack of a node, and how many frames that has.
    stacks: FxHashMap<u32, (StackKey, usize)>,
}

impl<'a> Tree<'a> {
    fn new(nodes: &'a [Node]) -> Self {
        let mut parents = FxHashMap::default();
        for node in nodes {
            parents.extend(node.parent.map(|parent| (node.id, parent)));
            parents.extend(node.children.0.iter().map(|&child| (child, node.id)));
        }
        let nodes = nodes.iter().map(|node| (node.id, node)).collect();
        Self { nodes, parents, stacks: FxHashMap::default() }
    }

    fn stack(&mut self, id: u32, import: &mut Import) -> Result<StackKey> {
        let mut undefined = Vec::new();
        let mut next = Some(id);
        while let Some(id) = next.filter(|id| !self.stacks.contains_key(id)) {
            undefined.push(*self.nodes.get(&id).context(DAMAGED)?);
            // A circle among the nodes ends here too.
            limits::check_depth(undefined.len())?;
            next = self.parents.get(&id).copied();
        }
        let mut known = next.map(|id| self.stacks[&id]);
        for node in undefined.into_iter().rev() {
            if known.is_none() && node.call_frame.function_name == "(root)" {
                continue;
            }
            let frame = node.call_frame.define(import)?;
            let depth = known.map_or(0, |(_, depth)| depth) + 1;
            limits::check_depth(depth)?;
            let stack = import.call(known.map(|(stack, _)| stack), frame);
            self.stacks.insert(node.id, (stack, depth));
            known = Some((stack, depth));
        }
        known.map_or_else(|| import.stack([]), |(stack, _)| Ok(stack))
    }
}

pub fn matches(head: &str) -> bool {
    head.contains("\"callFrame\"") || head.contains("\"timeDeltas\"")
}

pub fn read(input: &mut dyn Read, import: &mut Import) -> Result<()> {
    let profile: Profile = json::parse(input, true)?;
    let column = import.columns.named("time", Unit::Nanoseconds)?;
    let task = import.all_threads();
    let mut tree = Tree::new(&profile.nodes.0);
    let nanos = |micros: f64| Nanos((micros * NANOS_PER_MICRO).round() as u64);
    let length = nanos(profile.end_time - profile.start_time);
    import.summary.length = length;

    if profile.samples.0.is_empty() {
        let hits: f64 = profile.nodes.0.iter().map(|node| f64::from(node.hit_count)).sum();
        for node in profile.nodes.0.iter().filter(|node| node.hit_count > 0) {
            let stack = tree.stack(node.id, import)?;
            let weight = (length.0 as f64 * f64::from(node.hit_count) / hits).round();
            import.add(SummedSamples { time: None, column, task, stack, count: node.hit_count, weight })?;
        }
        return Ok(());
    }

    ensure!(profile.samples.0.len() == profile.time_deltas.0.len(), DAMAGED);
    let times = profile.time_deltas.0.iter().scan(0.0, |time, delta| {
        *time += delta;
        Some(nanos(*time))
    });
    // Samples can be out of order, which makes some of the deltas negative.
    let mut samples = Vec::from_iter(times.zip(profile.samples.0));
    samples.sort_by_key(|&(time, _)| time);
    for (index, &(time, node)) in samples.iter().enumerate() {
        let end = samples.get(index + 1).map_or(length, |&(next, _)| next);
        let stack = tree.stack(node, import)?;
        let weight = (end - time).0 as f64;
        import.add(SummedSamples { time: Some(time), column, task, stack, count: 1, weight })?;
    }
    Ok(())
}
