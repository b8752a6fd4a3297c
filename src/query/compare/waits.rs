//! Compares the locks, files, peers and threads that two scopes have waited for.

use std::collections::BTreeMap;

use crate::query::{Awaited, Contention, Scope, WaitKind, awaited};

/// A wait of less than this share of one thread's time is not listed.
const MIN_SHARE: f64 = 0.005;

pub struct WaitChange {
    pub kind: String,
    pub name: String,
    /// The nanoseconds waited in each second, on each side.
    pub per_second: [f64; 2],
}

/// A name without the addresses and ids that differ from run to run.
fn lasting_name(contention: &Contention) -> String {
    match &contention.awaited {
        Awaited::Lock(lock) => match (&lock.name, contention.main_waiter()) {
            (Some(name), _) => name.split('@').next().unwrap_or_default().into(),
            (None, Some(waiter)) => format!("in {}", waiter.name),
            (None, None) => lock.to_string(),
        },
        Awaited::Endpoint(endpoint) => endpoint.name.to_string(),
        Awaited::Thread(_, name) => name.to_string(),
    }
}

/// The largest change comes first. Waits for work are left out.
pub fn waits(scopes: [&Scope; 2]) -> Vec<WaitChange> {
    if scopes.iter().any(|scope| scope.recording.waits().is_none()) {
        return Vec::new();
    }
    let mut sums = BTreeMap::<_, [f64; 2]>::new();
    for (side, scope) in scopes.into_iter().enumerate() {
        for contention in awaited(scope).iter().filter(|it| it.wait_kind != WaitKind::Idle) {
            let key = (contention.full_kind(), lasting_name(contention));
            sums.entry(key).or_default()[side] += contention.waited / scope.length().seconds();
        }
    }
    let listed = sums.into_iter().filter(|(_, [a, b])| a.max(*b) >= MIN_SHARE * 1e9);
    let mut changes =
        Vec::from_iter(listed.map(|((kind, name), per_second)| WaitChange { kind, name, per_second }));
    let size = |change: &WaitChange| (change.per_second[1] - change.per_second[0]).abs();
    changes.sort_by(|x, y| size(y).total_cmp(&size(x)));
    changes
}
