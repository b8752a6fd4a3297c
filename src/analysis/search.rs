//! Which functions a search finds, and how much of the tree is theirs.

use regex_lite::RegexBuilder;

use super::{CallTree, share};
use crate::model::{FunctionId, Id};

pub struct Matches {
    /// By function id.
    found: Vec<bool>,
    /// Percent of the tree that has a match anywhere on its stack.
    pub share: f64,
}

impl Matches {
    /// Ignores case. Names are full of brackets, so `query` is taken literally, and as a regular
    /// expression only if that finds nothing.
    pub fn of(tree: &CallTree, query: &str) -> Self {
        let lowercase = query.to_lowercase();
        let names = || tree.functions.rows().map(|function| &*function.name);
        let mut found: Vec<bool> = names().map(|name| name.to_lowercase().contains(&lowercase)).collect();
        if !found.contains(&true)
            && let Ok(regex) = RegexBuilder::new(query).case_insensitive(true).build()
        {
            found = names().map(|name| regex.is_match(name)).collect();
        }
        let (mut weight, mut work) = (0.0, vec![CallTree::ROOT]);
        while let Some(node) = work.pop().map(|id| &tree.nodes[id]) {
            match node.function.is_some_and(|function| found[function.index()]) {
                true => weight += node.total,
                false => work.extend(&node.children),
            }
        }
        Self { found, share: share(weight, tree.total()) }
    }

    pub fn contains(&self, function: FunctionId) -> bool {
        self.found[function.index()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_matches_count_once_and_brackets_are_literal() {
        let tree =
            CallTree::from_stacks(&[("main;Parse;parse_int", 40), ("main;[kernel]", 10), ("main;emit", 50)]);
        let shares =
            ["parse", "[kernel]", "^e|int$", "nothing", "("].map(|query| Matches::of(&tree, query).share);
        assert_eq!(shares, [40.0, 10.0, 90.0, 0.0, 0.0]);
    }
}
