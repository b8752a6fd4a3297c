//! Reads the name, the script and the lines of a JavaScript function.

use std::sync::Arc;

use super::heap::{Heap, small_integer};
use crate::model::{Function, Origin, SourceLine, Text};
use crate::runtime::expiring::ExpiringCache;
use crate::runtime::map_entry::{NamedCode, base_name};
use crate::runtime::memory::{Fields, Remote};

/// A scope with this many variables has a table of their names, instead of a word for each.
const MAX_INLINE_NAMES: u64 = 75;
/// From V8 13 on, a scope has its position in the script at this index. Before, that follows its names.
const POSITION_INDEX: u64 = 3;
/// A larger script has no lines.
const MAX_SOURCE_BYTES: u64 = 32 << 20;
const SOURCE_BYTES_PER_READ: u64 = 256 << 10;

struct Script {
    path: Text,
    /// The position of each line feed.
    line_ends: Option<Vec<u32>>,
}

impl Script {
    fn line(&self, position: u32) -> Option<SourceLine> {
        let line = self.line_ends.as_ref()?.partition_point(|&end| end < position) as u32 + 1;
        Some(SourceLine { file: self.path.clone(), line })
    }
}

pub struct JsFunction {
    function: Function,
    script: Arc<Script>,
    start: u32,
}

impl JsFunction {
    /// The function at a position in its script, or at its start.
    pub fn at(&self, position: Option<u32>) -> NamedCode {
        (self.function.clone(), self.script.line(position.unwrap_or(self.start)))
    }
}

/// Both kinds of object are checked by two of their pointers.
#[derive(Default)]
pub struct Functions {
    functions: ExpiringCache<u64, [u64; 2], Arc<JsFunction>>,
    scripts: ExpiringCache<u64, [u64; 2], Arc<Script>>,
}

fn function(name: String, path: &str) -> Function {
    let (origin, module) = match path.rsplit_once("node_modules/") {
        Some((_, inside)) => {
            let parts = if inside.starts_with('@') { 2 } else { 1 };
            (
                Origin::ManagedPackage,
                inside.match_indices('/').nth(parts - 1).map_or(inside, |(end, _)| &inside[..end]),
            )
        }
        None if path.starts_with("node:") => (Origin::ManagedRuntime, "Node's library"),
        None => (Origin::ManagedProgram, "JavaScript"),
    };
    Function { name: name.into(), module: module.into(), origin, unnamed: None }
}

/// The function of the script at `path` that begins at `start`. One without a name is called after that place.
pub fn named_function(name: Option<&str>, path: &str, start: Option<&SourceLine>) -> Function {
    let name = match (name, start) {
        (Some(name), _) => format!("{name} ({})", base_name(path)),
        (None, Some(line)) => format!("(anonymous {line})"),
        (None, None) => format!("(anonymous {})", base_name(path)),
    };
    function(name, path)
}

/// V8 works out the lines of a script only when it needs them, so they are counted here.
fn line_ends(heap: &Heap, source: Remote) -> Option<Vec<u32>> {
    let parts = heap
        .characters(source)
        .filter(|parts| parts.iter().map(|part| part.count * part.width).sum::<u64>() <= MAX_SOURCE_BYTES)?;
    let mut ends = Vec::new();
    let mut position = 0;
    for part in parts {
        let bytes = part.count * part.width;
        for start in (0..bytes).step_by(SOURCE_BYTES_PER_READ as usize) {
            let chunk = part.start.inner(start).copy(SOURCE_BYTES_PER_READ.min(bytes - start))?;
            let is_line_feed =
                |&at: &usize| part.width == 1 || (at % 2 == 0 && chunk.get(at + 1) == Some(&0));
            let feeds = memchr::memchr_iter(b'\n', &chunk).filter(is_line_feed);
            ends.extend(feeds.map(|at| (position + (start + at as u64) / part.width) as u32));
        }
        position += part.count;
    }
    Some(ends)
}

/// The name of the function that has this scope, or the one that V8 has inferred for it, and its start in its script.
///
/// V8 does not publish this layout. After the variables come the name, its slot, the inferred name and the position.
fn name_and_start(heap: &Heap, scope: Remote) -> Option<(Option<String>, u32)> {
    let layout = &heap.layout;
    let word = |index: u64| scope.u64(8 + index * 8);
    let variables = u64::from(small_integer(word(layout.scope_variable_count)?)?);
    let after = layout.scope_variables + variables + if variables < MAX_INLINE_NAMES { variables } else { 1 };
    let name = [after, after + 2]
        .into_iter()
        .find_map(|index| heap.name(heap.object(word(index)?)?).filter(|name| !name.is_empty()));
    let start = word(if layout.scope_variables > POSITION_INDEX { POSITION_INDEX } else { after + 3 })
        .and_then(small_integer);
    Some((name, start.unwrap_or(0)))
}

impl Functions {
    /// The function whose `SharedFunctionInfo` this is. V8's own functions have no script, and give `None`.
    pub fn get(&mut self, heap: &Heap, shared: Remote) -> Option<Arc<JsFunction>> {
        let layout = &heap.layout;
        let read_pointers = |object: Remote, kind, offsets: [u64; 2]| {
            let fields = object.copy(offsets[0].max(offsets[1]) + 8)?;
            (heap.type_of_map(fields.u64(0)?)? == kind)
                .then_some([fields.u64(offsets[0])?, fields.u64(offsets[1])?])
        };
        let read_shared = || {
            read_pointers(
                shared,
                layout.types.shared_info,
                [layout.shared_info_scope, layout.shared_info_script],
            )
        };
        self.functions.get(shared.address, read_shared, |&[scope, script]| {
            let script = heap.object(script)?;
            let read_script =
                || read_pointers(script, layout.types.script, [layout.script_name, layout.script_source]);
            let script = self.scripts.get(script.address, read_script, |&[name, source]| {
                let name = heap.object(name).and_then(|name| heap.name(name)).filter(|name| !name.is_empty());
                let path =
                    name.as_deref().map_or("eval", |name| name.strip_prefix("file://").unwrap_or(name));
                Some(Arc::new(Script {
                    path: path.into(),
                    line_ends: heap.object(source).and_then(|source| line_ends(heap, source)),
                }))
            })?;
            let (name, start) = name_and_start(
                heap,
                heap.object(scope).filter(|&scope| heap.is_of_type(scope, layout.types.scope_info))?,
            )?;
            let function = named_function(name.as_deref(), &script.path, script.line(start).as_ref());
            Some(Arc::new(JsFunction { function, script, start }))
        })
    }

    pub fn expire(&mut self) {
        self.functions.expire();
        self.scripts.expire();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scripts_path_tells_whose_it_is() {
        let paths = [
            "/srv/app.js",
            "/srv/node_modules/a/node_modules/qs/lib/parse.js",
            "/srv/node_modules/@babel/core/x.js",
            "node:events",
        ];
        assert_eq!(
            paths.map(|path| function("run".into(), path).module.to_string()),
            ["JavaScript", "qs", "@babel/core", "Node's library"]
        );
    }
}
