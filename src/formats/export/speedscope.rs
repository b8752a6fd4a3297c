//! speedscope's JSON. It has a profile for each thread, with the busiest first, since speedscope opens on the first.
//!
//! A recording keeps what ran in each interval but not in which order, so each stack stands once, with its total.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use crate::model::{FunctionId, StackId, TaskId, Unit};
use crate::query::Scope;

#[derive(Serialize)]
struct File<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    name: String,
    exporter: &'static str,
    shared: Shared<'a>,
    profiles: Vec<Profile>,
}

#[derive(Serialize)]
struct Shared<'a> {
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    name: &'a str,
    /// The function's module. speedscope gives the frames of one file similar colours.
    file: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Profile {
    #[serde(rename = "type")]
    kind: &'static str,
    name: String,
    unit: &'static str,
    start_value: f64,
    end_value: f64,
    samples: Vec<Vec<usize>>,
    weights: Vec<f64>,
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let recording = scope.recording;
    let mut threads = BTreeMap::<TaskId, BTreeMap<StackId, f64>>::new();
    for (entry, weight) in scope.entries(scope.series) {
        *threads.entry(entry.task).or_default().entry(entry.stack).or_default() += weight;
    }
    let unit = match scope.unit() {
        Unit::Nanoseconds => "nanoseconds",
        Unit::Bytes => "bytes",
        Unit::Count => "none",
    };
    let mut frames = Vec::new();
    let mut indexes = BTreeMap::<FunctionId, usize>::new();
    let mut index_of = |id| {
        *indexes.entry(id).or_insert_with(|| {
            let function = &recording.functions[id];
            frames.push(Frame { name: &function.name, file: &function.module });
            frames.len() - 1
        })
    };
    let mut profiles = Vec::new();
    for (task, stacks) in threads {
        let mut paths = BTreeMap::<Vec<usize>, f64>::new();
        for (stack, weight) in stacks {
            let mut path = Vec::from_iter(scope.visible_functions(stack).map(&mut index_of));
            path.reverse();
            *paths.entry(path).or_default() += weight;
        }
        let task = &recording.tasks[task];
        let name = match task.key.tid.0 {
            _ if !recording.has_threads() => recording.meta.name.to_string(),
            0 => task.name.to_string(),
            tid => format!("{} ({tid})", task.name),
        };
        let (samples, weights): (_, Vec<f64>) = paths.into_iter().unzip();
        let end_value = weights.iter().sum();
        profiles.push(Profile { kind: "sampled", name, unit, start_value: 0.0, end_value, samples, weights });
    }
    profiles.sort_by(|a, b| b.end_value.total_cmp(&a.end_value));
    let file = File {
        schema: "https://www.speedscope.app/file-format-schema.json",
        name: format!("{}: {}", recording.meta.name, scope.measure()),
        exporter: concat!("stalltop@", env!("CARGO_PKG_VERSION")),
        shared: Shared { frames },
        profiles,
    };
    Ok(serde_json::to_writer(out, &file)?)
}
