//! Shows a process that has rewritten its title by that title.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;

use super::state_histories;
use crate::model::{Pid, Recording, Task, TaskKey, Text};
use crate::query::Scope;

/// The name of each task's process, indexed by task id. Where a process id has been used again, a thread belongs to
/// the newest process before it.
pub fn program_names(recording: &Recording) -> Vec<Text> {
    let mut names = FxHashMap::<Pid, &Text>::default();
    let mut all = Vec::new();
    for task in recording.tasks.rows() {
        if task.key.tid == task.pid.main_thread() || task.pid == Pid(0) {
            names.insert(task.pid, &task.name);
        }
        all.push(Text::clone(names.entry(task.pid).or_insert(&task.name)));
    }
    all
}

/// The names of threads at the end of a scope.
pub struct ThreadNames<'a> {
    recording: &'a Recording,
    titles: FxHashMap<Pid, Text>,
    tasks: OnceCell<FxHashMap<TaskKey, &'a Task>>,
}

impl<'a> ThreadNames<'a> {
    pub fn of(scope: &Scope<'a>) -> Self {
        let histories = state_histories(scope).into_iter();
        let titles = histories.filter_map(|(pid, history)| Some((pid, history.last()?.1.title.clone()?)));
        Self { recording: scope.recording, titles: titles.collect(), tasks: OnceCell::new() }
    }

    /// Only the main thread goes by the title.
    pub fn title(&self, task: &Task) -> Option<Text> {
        self.titles.get(&task.pid).filter(|_| task.key.tid == task.pid.main_thread()).cloned()
    }

    pub fn of_key(&self, key: TaskKey) -> Text {
        let tasks =
            self.tasks.get_or_init(|| self.recording.tasks.rows().map(|task| (task.key, task)).collect());
        tasks
            .get(&key)
            .map_or(Task::ENDED.into(), |task| self.title(task).unwrap_or_else(|| task.name.clone()))
    }
}
