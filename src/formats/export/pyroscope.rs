//! The requests that push CPU profiles to Grafana Pyroscope, within its default limits.
//!
//! Each is the JSON form of a `push.v1.PushRequest`, and holds one gzipped pprof profile with its labels.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::json;

use super::pprof::{self, Writer};
use crate::formats::profile_proto::{Profile, Sample};
use crate::model::{Nanos, SeriesId, StackId, TaskId};
use crate::query::Scope;

pub const PUSH_PATH: &str = "/push.v1.PusherService/Push";
/// The labels that stalltop sets itself. A tag of the user's replaces any of them but the first.
pub const NAME_LABEL: &str = "__name__";
pub const SERVICE_LABEL: &str = "service_name";
pub const HOST_LABEL: &str = "host";
pub const CONTAINER_LABEL: &str = "container";

pub const MAX_LABELS: usize = 30;
pub const MAX_LABEL_NAME_BYTES: usize = 1024;
pub const MAX_LABEL_VALUE_BYTES: usize = 2048;
const MAX_PROFILE_BYTES: usize = 4 << 20;
const MAX_SAMPLES: usize = 16_000;
const MAX_DEPTH: usize = 1000;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Default)]
struct StackSum {
    count: i64,
    nanoseconds: f64,
}

/// A profile of `stacks`. It has no labels of threads, since Pyroscope would make a series of each.
fn profile(scope: &Scope, stacks: &[(StackId, StackSum)], unix_start: Nanos) -> Profile {
    let mut writer = Writer::new();
    let kinds = vec![writer.kind("samples", "count"), writer.kind("cpu", "nanoseconds")];
    for &(stack, sum) in stacks {
        let mut locations = writer.locations(scope, stack);
        // The innermost frames stay, so that each function keeps its own time.
        locations.truncate(MAX_DEPTH);
        let values = vec![sum.count, sum.nanoseconds.round() as i64];
        writer.profile.samples.push(Sample { locations, values, labels: Vec::new() });
    }
    let access = &scope.recording.meta.access;
    Profile {
        period_kind: kinds.last().cloned(),
        period: (Nanos::SECOND.0 / u64::from(access.frequency.max(1))).cast_signed(),
        kinds,
        time_nanos: unix_start.0.cast_signed(),
        duration_nanos: scope.length().0.cast_signed(),
        ..writer.profile
    }
}

/// Divides `stacks` among as many profiles as the limits call for. Pyroscope adds those up.
fn profiles(scope: &Scope, stacks: &[(StackId, StackSum)], unix_start: Nanos) -> Vec<Profile> {
    if stacks.len() <= MAX_SAMPLES {
        let whole = profile(scope, stacks, unix_start);
        if whole.encoded_len() <= MAX_PROFILE_BYTES || stacks.len() == 1 {
            return vec![whole];
        }
    }
    let (first, second) = stacks.split_at(stacks.len() / 2);
    [first, second].into_iter().flat_map(|half| profiles(scope, half, unix_start)).collect()
}

/// A random UUID, by which the store can tell a request that is sent again.
fn random_id() -> String {
    let [high, low] = [(); 2].map(|()| RandomState::new().hash_one(0));
    let digits = format!("{high:016x}{low:016x}");
    format!("{}-{}-4{}-8{}-{}", &digits[..8], &digits[8..12], &digits[13..16], &digits[17..20], &digits[20..])
}

fn request(labels: &Labels, profile: &Profile) -> io::Result<Vec<u8>> {
    let mut packed = Vec::new();
    pprof::pack(profile, &mut packed)?;
    let labels = labels.iter().map(|(name, value)| {
        json!({"name": name, "value": value[..value.floor_char_boundary(MAX_LABEL_VALUE_BYTES)]})
    });
    let sample = json!({"ID": random_id(), "rawProfile": BASE64_STANDARD.encode(packed)});
    Ok(json!({"series": [{"labels": Vec::from_iter(labels), "samples": [sample]}]}).to_string().into())
}

/// The bodies that push the CPU time of `scope`, which began `unix_start` after the Unix epoch.
pub fn requests(
    scope: &Scope,
    unix_start: Nanos,
    mut labels_of: impl FnMut(TaskId) -> Labels,
) -> io::Result<Vec<Vec<u8>>> {
    let mut tasks = BTreeMap::<TaskId, Vec<(StackId, StackSum)>>::new();
    for (entry, nanoseconds) in scope.entries(SeriesId::PRIMARY) {
        tasks
            .entry(entry.task)
            .or_default()
            .push((entry.stack, StackSum { count: entry.count.into(), nanoseconds }));
    }
    let mut series = BTreeMap::<Labels, BTreeMap<StackId, StackSum>>::new();
    for (task, stacks) in tasks {
        let mut labels = labels_of(task);
        labels.insert(NAME_LABEL.into(), "process_cpu".into());
        let sums = series.entry(labels).or_default();
        for (stack, more) in stacks {
            let sum = sums.entry(stack).or_default();
            sum.count += more.count;
            sum.nanoseconds += more.nanoseconds;
        }
    }
    let mut bodies = Vec::new();
    for (labels, stacks) in series {
        for profile in profiles(scope, &Vec::from_iter(stacks), unix_start) {
            bodies.push(request(&labels, &profile)?);
        }
    }
    Ok(bodies)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::Fixture;

    /// The profiles of one thread that has a millisecond in each of `stacks`.
    fn split(stacks: impl Iterator<Item = String>) -> Vec<Profile> {
        let stacks = Vec::from_iter(stacks);
        let recording = Fixture::of(&Vec::from_iter(stacks.iter().map(|stack| (&**stack, 1))));
        let scope = Scope::whole(&recording);
        let sum = StackSum { count: 1, nanoseconds: 1e6 };
        let sums = Vec::from_iter(scope.entries(SeriesId::PRIMARY).map(|(entry, _)| (entry.stack, sum)));
        let profiles = profiles(&scope, &sums, Nanos::SECOND);
        let samples = profiles.iter().flat_map(|profile| &profile.samples);
        assert_eq!(samples.map(|sample| sample.values[1]).sum::<i64>(), stacks.len() as i64 * 1_000_000);
        profiles
    }

    #[test]
    fn too_many_samples_or_bytes_are_divided_among_profiles_and_none_is_lost() {
        let many = split((0..20_000).map(|number| format!("main;f{number}")));
        assert_eq!(Vec::from_iter(many.iter().map(|profile| profile.samples.len())), [10_000; 2]);
        let long = split((0..3000).map(|number| format!("main;{}{number}", "f".repeat(2000))));
        assert!(long.len() == 2 && long.iter().all(|profile| profile.encoded_len() <= MAX_PROFILE_BYTES));
    }

    #[test]
    fn a_stack_that_is_too_deep_keeps_its_innermost_frames() {
        let profile = &split([format!("{}leaf", "walk;".repeat(1500))].into_iter())[0];
        assert_eq!(profile.samples[0].locations.len(), MAX_DEPTH);
        assert_eq!(profile.samples[0].locations[0], 1);
        assert_eq!(profile.strings[profile.functions[0].name as usize], b"leaf");
    }
}
