//! Turns each period of a recording into requests, and labels them.

use std::time::SystemTime;

use rustc_hash::FxHashMap;

use crate::formats::export::pyroscope::{self, CONTAINER_LABEL, HOST_LABEL, Labels, SERVICE_LABEL};
use crate::model::{Id, Nanos, Pid, Recording, SeriesId, TaskId};
use crate::process::cgroup::{self, Memberships};
use crate::query::{Scope, Window, program_names};

pub struct Encoder {
    tags: Labels,
    /// The end of the time that has been encoded.
    encoded_until: Nanos,
    /// The container of each process of the last period, if it has one.
    containers: FxHashMap<Pid, Option<String>>,
    /// The last container that was found. It stands for that of a process which has ended unseen.
    last_container: Option<String>,
}

/// The result is `None` if the process has ended.
fn container_of(pid: Pid) -> Option<Option<String>> {
    let memberships = Memberships::of(pid);
    (!memberships.is_empty()).then(|| memberships.container().map(cgroup::container_label))
}

impl Encoder {
    pub fn new(tags: Labels) -> Self {
        Self { tags, encoded_until: Nanos::ZERO, containers: FxHashMap::default(), last_container: None }
    }

    /// The requests for the intervals up to `until` that have not been encoded yet.
    pub fn encode(&mut self, recording: &Recording, until: Nanos) -> Vec<Vec<u8>> {
        let first = recording.intervals.partition_point(|interval| interval.start < self.encoded_until);
        let count = recording.intervals[first..].partition_point(|interval| interval.end <= until);
        let period = &recording.intervals[first..][..count];
        let Some((first, last)) = period.first().zip(period.last()) else { return Vec::new() };
        self.encoded_until = last.end;
        let mut scope =
            Scope::new(recording, Window::Range(first.start, last.end)).showing(SeriesId::PRIMARY);
        scope.intervals = period;

        // The wall clock may have been set since the recording began.
        let unix_now = Nanos::from(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let unix_start = unix_now - (recording.duration() - first.start);
        let meta = &recording.meta;
        let programs = meta.is_of_all().then(|| program_names(recording));
        let known = std::mem::take(&mut self.containers);
        let labels_of = |task: TaskId| {
            let pid = recording.tasks[task].pid;
            let container = self.containers.entry(pid).or_insert_with(|| {
                let found = known.get(&pid).cloned().or_else(|| container_of(pid));
                found.unwrap_or_else(|| self.last_container.clone().filter(|_| programs.is_none()))
            });
            self.last_container.clone_from(container);
            let service = programs.as_ref().map_or(&meta.name, |programs| &programs[task.index()]);
            let service = if service.is_empty() { "unknown" } else { service };
            let mut labels = Labels::from([
                (SERVICE_LABEL.into(), service.into()),
                (HOST_LABEL.into(), meta.machine.host.to_string()),
            ]);
            labels.extend(container.clone().map(|container| (CONTAINER_LABEL.into(), container)));
            labels.extend(self.tags.clone());
            labels
        };
        pyroscope::requests(&scope, unix_start, labels_of).unwrap_or_else(|error| {
            log::warn!("cannot encode a profile to push: {error}");
            Vec::new()
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::model::Meta;
    use crate::model::fixture::Fixture;

    #[test]
    fn among_all_processes_each_program_is_a_service_and_no_interval_is_encoded_twice() {
        let mut run = Fixture::new();
        run.recorder.meta_mut().settings.insert(Meta::ALL.into(), "true".into());
        for (pid, name) in [(1, "cc1"), (2, "cc1"), (3, "shop")] {
            let task = run.thread(i32::MAX - pid, i32::MAX - pid, name);
            run.spend(task, "main", 100).tick();
        }
        let recording = run.finish();
        let mut encoder = Encoder::new(Labels::new());
        let mut services = |until| {
            let bodies = encoder.encode(&recording, Nanos::millis(until));
            let service = |body: &Vec<u8>| {
                let request: Value = serde_json::from_slice(body).unwrap();
                let labels = request["series"][0]["labels"].as_array().unwrap();
                labels.iter().find(|label| label["name"] == SERVICE_LABEL).unwrap()["value"].to_string()
            };
            Vec::from_iter(bodies.iter().map(service)).join(" ")
        };
        assert_eq!([1200, 1400, 1500].map(&mut services), [r#""cc1""#, "", r#""shop""#]);
    }
}
