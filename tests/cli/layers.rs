//! The rules of `docs/architecture.md`, checked on the source text.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex_lite::Regex;

/// Each layer, from the top, with the layers that it may import.
const LAYERS: [(&str, &str); 14] = [
    ("cli", "tui bench session formats query resolve runtime source loadgen process model sys"),
    ("tui", "session formats query resolve loadgen process model sys"),
    ("bench", "session formats query runtime source loadgen process model sys"),
    ("session", "formats aggregate query resolve runtime source loadgen process model sys"),
    ("formats", "aggregate query resolve runtime process model sys"),
    ("aggregate", "query model"),
    ("query", "resolve model"),
    ("resolve", "runtime process model sys"),
    ("runtime", "process model sys"),
    ("source", "loadgen process model sys"),
    ("loadgen", "process model sys"),
    ("process", "model sys"),
    ("model", ""),
    ("sys", ""),
];

/// These layers do no I/O and read no clock.
const PURE_LAYERS: [&str; 3] = ["aggregate", "query", "model"];

/// A module or an item, from the crate's root.
type RustPath = Vec<String>;

/// The product's modules, each with its code, without tests and comments.
struct Crate(BTreeMap<RustPath, String>);

/// One name that a module imports or mentions.
struct Import {
    local_name: String,
    path: RustPath,
}

fn pattern(regex: &str) -> Regex {
    Regex::new(regex).unwrap()
}

/// Spells out a tree such as `a::{b, c::{d, e}}`.
fn expand(tree: &str) -> Vec<String> {
    let innermost = pattern(r"([\w:]*)\{([^{}]*)\}");
    let mut text = tree.to_owned();
    while let Some(group) = innermost.captures(&text) {
        let names = group[2].split(',').map(str::trim).filter(|name| !name.is_empty());
        let paths = Vec::from_iter(names.map(|name| format!("{}{name}", &group[1])));
        text = text.replacen(&group[0], &paths.join(","), 1);
    }
    text.split(',').map(|path| path.trim().trim_end_matches("::self").to_owned()).collect()
}

impl Crate {
    fn read() -> Self {
        let mut modules = Self(BTreeMap::new());
        modules.read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
        modules
    }

    fn read_folder(&mut self, folder: &Path, module: &[String]) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap();
            let child = [module, &[name.to_owned()]].concat();
            if ["tests", "fixture", "main"].contains(&name) {
                continue;
            } else if path.is_dir() {
                self.read_folder(&path, &child);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.add(
                    if name == "mod" { module.to_vec() } else { child },
                    &fs::read_to_string(&path).unwrap(),
                );
            }
        }
    }

    fn add(&mut self, module: RustPath, text: &str) {
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = Vec::from_iter(product.lines().filter(|line| !line.trim_start().starts_with("//")));
        self.0.insert(module, lines.join("\n"));
    }

    /// `written` as a path from the crate's root, unless it leads to another crate.
    fn absolute(&self, module: &[String], written: &str) -> Option<RustPath> {
        let first = written.split("::").next()?;
        let is_child = self.0.contains_key(&[module, &[first.to_owned()]].concat());
        if !is_child && !["crate", "super", "self"].contains(&first) {
            return None;
        }
        let mut path = module.to_vec();
        for part in written.split("::") {
            match part {
                "crate" => path.clear(),
                "super" => _ = path.pop(),
                "self" => {}
                name => path.push(name.to_owned()),
            }
        }
        Some(path)
    }

    fn imports(&self) -> BTreeMap<&RustPath, Vec<Import>> {
        let declaration = pattern(r#"\buse ([^;"]+);"#);
        let inline_path = pattern(r"\b(crate|super)(::\w+)+");
        let mut imports = BTreeMap::new();
        for (module, code) in &self.0 {
            let mut written =
                Vec::from_iter(declaration.captures_iter(code).flat_map(|tree| expand(&tree[1])));
            let body = declaration.replace_all(code, "");
            written.extend(inline_path.find_iter(&body).map(|path| path.as_str().to_owned()));
            let import = |written: &String| {
                let local_name = written.rsplit([':', ' ']).next()?.to_owned();
                Some(Import { local_name, path: self.absolute(module, written.split(' ').next()?)? })
            };
            imports.insert(module, written.iter().filter_map(import).collect());
        }
        imports
    }
}

/// The module that defines `path`, behind any re-exports.
fn home<'a>(imports: &BTreeMap<&'a RustPath, Vec<Import>>, path: &[String]) -> Option<&'a RustPath> {
    let mut modules =
        (1..=path.len()).rev().filter_map(|length| imports.get_key_value(&path[..length].to_vec()));
    let (module, its_imports) = modules.next()?;
    let Some((name, rest)) = path[module.len()..].split_first() else { return Some(module) };
    let is_reexport = |import: &&Import| import.local_name == *name && import.path != path[..=module.len()];
    match its_imports.iter().find(is_reexport) {
        Some(import) => home(imports, &[&import.path, rest].concat()),
        None => Some(module),
    }
}

/// The files and folders that need a sibling which in turn needs them. A folder's `mod.rs` may define what its
/// children share, and so is no sibling of theirs.
fn circles(modules: &Crate) -> Vec<String> {
    let imports = modules.imports();
    let mut needs = BTreeMap::<&[String], BTreeSet<&[String]>>::new();
    for (module, its_imports) in &imports {
        for other in its_imports.iter().filter_map(|import| home(&imports, &import.path)) {
            let shared = module.iter().zip(other).take_while(|(mine, theirs)| mine == theirs).count();
            if shared < module.len().min(other.len()) {
                needs.entry(&module[..=shared]).or_default().insert(&other[..=shared]);
            }
        }
    }
    let reaches_itself = |start: &[String]| {
        let mut reached = BTreeSet::new();
        let mut open = vec![start];
        while let Some(next) = open.pop() {
            open.extend(needs.get(next).into_iter().flatten().filter(|needed| reached.insert(**needed)));
        }
        reached.contains(start)
    };
    needs.keys().filter(|module| reaches_itself(module)).map(|module| module.join("::")).collect()
}

#[test]
fn each_layer_imports_only_the_layers_that_it_may_and_those_are_below_it() {
    let rank = |layer: &str| LAYERS.iter().position(|(name, _)| *name == layer).expect(layer);
    for (layer, allowed) in LAYERS {
        assert!(allowed.split_whitespace().all(|other| rank(other) > rank(layer)), "{layer}");
    }
    for (module, imports) in Crate::read().imports() {
        let (layer, allowed) = LAYERS[rank(&module[0])];
        for Import { path, .. } in imports.iter().filter(|import| import.path[0] != layer) {
            assert!(allowed.split(' ').any(|other| other == path[0]), "{module:?} imports {path:?}");
            let is_pure = path[0] != "resolve" || path[1] == "disasm";
            assert!(is_pure || !PURE_LAYERS.contains(&layer), "{module:?} imports {path:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(circles(&Crate::read()), [""; 0]);
}

#[test]
fn a_circle_is_found_through_a_reexport_and_a_folder() {
    let mut modules = Crate(BTreeMap::new());
    for (module, code) in [
        ("top", "pub use first::Thing; use self::second::Other;"),
        ("top::first", "use super::second::{self, inner::Deep};"),
        ("top::second", "mod inner;"),
        ("top::second::inner", "fn make() -> crate::top::Thing {}"),
        ("top::third", "use super::Thing;"),
    ] {
        modules.add(module.split("::").map(String::from).collect(), code);
    }
    assert_eq!(circles(&modules), ["top::first", "top::second"]);
}

#[test]
fn unsafe_code_stays_in_sys_and_the_pure_layers_do_no_io() {
    let io = pattern(
        r"\b(fs|net|thread|env|process)::[a-z{A-Z]|\b(Instant|SystemTime)::now\(|\b(rustix|libc|procfs)::",
    );
    for (module, code) in &Crate::read().0 {
        assert!(module[0] == "sys" || !code.contains("unsafe_code"), "{module:?}");
        if PURE_LAYERS.contains(&&*module[0]) {
            assert_eq!(io.find(code).map(|found| found.as_str()), None, "{module:?}");
        }
    }
}
