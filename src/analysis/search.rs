//! Which functions a search finds, and how much of the tree is theirs.

use regex_lite::{Regex, RegexBuilder};

use super::{CallTree, share};
use crate::model::{FunctionId, Id};

pub struct Matches {
    lowercase: String,
    regex: Option<Regex>,
    /// By function id.
    found: Vec<bool>,
    /// Percent of the tree that has a match anywhere on its stack.
    pub share: f64,
}

impl Matches {
    /// Ignores case. Names are full of brackets, so `query` is taken literally, and as a regular
    /// expression only if that finds no function.
    pub fn of(tree: &CallTree, query: &str) -> Self {
        let mut matches =
            Self { lowercase: query.to_lowercase(), regex: None, found: Vec::new(), share: 0.0 };
        let names = || tree.functions.rows().map(|function| &*function.name);
        if !names().any(|name| matches.finds(name)) {
            matches.regex = RegexBuilder::new(query).case_insensitive(true).build().ok();
        }
        matches.found = names().map(|name| matches.finds(name)).collect();
        // In order of id, which is far quicker on a large tree than following its branches.
        let mut is_below = vec![false; if matches.found.contains(&true) { tree.nodes.len() } else { 0 }];
        let mut weight = 0.0;
        for (id, node) in tree.nodes.iter().enumerate().take(is_below.len()) {
            let Some((parent, function)) = node.parent().zip(node.function) else { continue };
            is_below[id] = is_below[parent] | matches.contains(function);
            weight += node.own * f64::from(u8::from(is_below[id]));
        }
        Self { share: share(weight, tree.total()), ..matches }
    }

    pub fn contains(&self, function: FunctionId) -> bool {
        self.found[function.index()]
    }

    /// The same search in any other text.
    pub fn finds(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.lowercase)
            || self.regex.as_ref().is_some_and(|regex| regex.is_match(text))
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
