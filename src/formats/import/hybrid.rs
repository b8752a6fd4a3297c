//! On a CPU with several kinds of core, perf records an event once for each kind, as in `cpu_core/cycles/P`
//! and `cpu_atom/cycles/P`. Either alone would give the flame of only some cores, so they become one event.

use crate::model::Series;

/// How the names of the cores' own counting units begin, on Intel and on Arm.
const CORE_UNITS: [&str; 4] = ["cpu_", "armv8_", "armv9_", "apple_"];

/// The name that the event has on a CPU with one kind of core, such as `cycles:P`.
fn plain_name(name: &str) -> Option<String> {
    let (unit, rest) = name.split_once('/')?;
    let (terms, modifiers) = rest.split_once('/')?;
    let event = terms.split(',').next()?;
    // A raw code may mean another thing on each kind of core.
    if !CORE_UNITS.iter().any(|start| unit.starts_with(start)) || event.contains('=') {
        return None;
    }
    let separator = if modifiers.is_empty() || event.contains(':') { "" } else { ":" };
    Some(format!("{event}{separator}{}", modifiers.trim_start_matches(':')))
}

/// The same for any precision, as kinds of core differ in what they offer.
fn identity(name: &str) -> Option<String> {
    let name = plain_name(name)?;
    let (event, modifiers) = name.split_once(':').unwrap_or((&name, ""));
    Some(format!("{event}:{}", modifiers.replace(['p', 'P'], "")))
}

/// Joins the events that have samples on several kinds of core. Returns the new place of each old series.
pub fn merge(series: &mut Vec<Series>, has_samples: impl Fn(usize) -> bool) -> Vec<usize> {
    let old = std::mem::take(series);
    let identities = Vec::from_iter(old.iter().map(|series| identity(&series.name)));
    let mut places = Vec::new();
    for (at, mut one) in old.into_iter().enumerate() {
        let is_kin = |other: &usize| identities[at].is_some() && identities[*other] == identities[at];
        let kin = Vec::from_iter((0..identities.len()).filter(is_kin));
        if kin.iter().filter(|&&other| has_samples(other)).count() > 1 {
            if kin[0] < at {
                places.push(places[kin[0]]);
                continue;
            }
            one.name = plain_name(&one.name).unwrap_or_default().into();
        }
        places.push(series.len());
        series.push(one);
    }
    places
}
