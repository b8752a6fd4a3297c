//! Leaves an interpreter's own native frames out of the stacks in which the functions that it runs are known.

use super::Scope;
use crate::model::{FunctionId, Origin, StackId};

fn is_read_from_runtime(origin: Origin) -> bool {
    matches!(origin, Origin::ManagedProgram | Origin::ManagedPackage | Origin::ManagedRuntime)
}

impl Scope<'_> {
    pub fn showing_interpreter(self, shows_interpreter: bool) -> Self {
        Self { shows_interpreter, ..self }
    }

    /// Whether the recording has functions that were read from a runtime, and so frames that can be folded.
    pub fn can_fold(&self) -> bool {
        *self.cache.can_fold.get_or_init(|| {
            self.recording.functions.rows().any(|function| is_read_from_runtime(function.origin))
        })
    }

    pub fn is_folding(&self) -> bool {
        !self.shows_interpreter && self.can_fold()
    }

    /// Whether the interpreter's frames are left out of `stack`. They stay where nothing else says what runs, as in
    /// a collector's thread.
    pub fn folds(&self, stack: StackId) -> bool {
        let recording = self.recording;
        self.is_folding()
            && recording
                .functions_of(stack)
                .any(|function| is_read_from_runtime(recording.functions[function].origin))
    }

    pub fn is_foldable(&self, function: FunctionId) -> bool {
        self.recording.functions[function].origin == Origin::Interpreter
    }

    /// The functions of `stack` that are shown, innermost first.
    pub fn visible_functions(&self, stack: StackId) -> impl Iterator<Item = FunctionId> {
        let folds = self.folds(stack);
        self.recording.functions_of(stack).filter(move |&function| !(folds && self.is_foldable(function)))
    }

    /// `stack` without the folded frames at its tip. Their time is the own time of the frame that is left.
    pub fn visible_tip(&self, stack: StackId) -> StackId {
        let recording = self.recording;
        let is_visible = |&stack: &StackId| !self.is_foldable(recording.chain(stack)[0]);
        if is_visible(&stack) || !self.folds(stack) {
            return stack;
        }
        recording.callers(stack).find(is_visible).unwrap_or(stack)
    }
}

#[cfg(test)]
mod tests {
    use crate::model::fixture::Fixture;
    use crate::query::{CallTree, Scope};

    #[test]
    fn an_interpreters_frames_fold_only_where_a_function_of_the_program_is_known() {
        let recording = Fixture::of(&[
            ("python`start;script`serve;python`eval;libc`malloc", 10),
            ("python`start;script`serve;python`eval", 20),
            ("python`start;python`finalize", 5),
        ]);
        let own_times = |scope: Scope| {
            let tree = CallTree::of(&scope);
            let path = |node| {
                Vec::from_iter(tree.ancestry(node).filter_map(|node| tree.function(node)).map(|it| &*it.name))
                    .join("<")
            };
            let running = (0..tree.nodes.len()).filter(|&node| tree.nodes[node].own > 0.0);
            let mut times =
                Vec::from_iter(running.map(|node| format!("{} {}", path(node), tree.nodes[node].own / 1e6)));
            times.sort();
            times
        };
        assert_eq!(own_times(Scope::whole(&recording)), ["finalize<start 5", "malloc<serve 10", "serve 20"]);
        let shown = own_times(Scope::whole(&recording).showing_interpreter(true));
        assert_eq!(shown, ["eval<serve<start 20", "finalize<start 5", "malloc<eval<serve<start 10"]);
    }
}
