//! A call tree with the results that take a pass over all of it. For a large tree, another thread can compute them
//! in advance.

use std::sync::OnceLock;

use crate::query::{CallEdges, CallTree, CodeSource, Hot, SearchIndex, sources};

pub struct Trees {
    pub tree: CallTree,
    joined: OnceLock<Option<CallTree>>,
    inverted: OnceLock<CallTree>,
    hot: OnceLock<Hot>,
    sources: OnceLock<Vec<CodeSource>>,
    calls: OnceLock<CallEdges>,
    search_index: OnceLock<SearchIndex>,
}

impl Trees {
    pub fn new(tree: CallTree) -> Self {
        Self {
            tree,
            joined: OnceLock::new(),
            inverted: OnceLock::new(),
            hot: OnceLock::new(),
            sources: OnceLock::new(),
            calls: OnceLock::new(),
            search_index: OnceLock::new(),
        }
    }

    pub fn joined(&self) -> &CallTree {
        self.joined
            .get_or_init(|| self.tree.joined().map(|joined| joined.tree))
            .as_ref()
            .unwrap_or(&self.tree)
    }

    pub fn inverted(&self) -> &CallTree {
        self.inverted.get_or_init(|| self.tree.inverted().into_joined())
    }

    pub fn hot(&self) -> &Hot {
        self.hot.get_or_init(|| Hot::of(&self.tree))
    }

    pub fn sources(&self) -> &[CodeSource] {
        self.sources.get_or_init(|| sources(&self.tree))
    }

    pub fn calls(&self) -> &CallEdges {
        self.calls.get_or_init(|| CallEdges::of(&self.tree))
    }

    pub fn search_index(&self) -> &SearchIndex {
        self.search_index.get_or_init(|| SearchIndex::of(&self.tree))
    }

    pub fn prepare(&self) {
        self.hot();
        self.sources();
        self.search_index();
        self.calls();
        self.inverted();
    }
}
