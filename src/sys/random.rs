//! Random delays. They need no quality beyond being unrelated to what the target does.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

/// A random duration between zero and `whole`.
pub fn random_part(whole: Duration) -> Duration {
    whole * (RandomState::new().hash_one(0) % 1024) as u32 / 1024
}

/// Three to five quarters of `period`. An uneven rhythm cannot fall in step with a loop in the target.
pub fn jitter(period: Duration) -> Duration {
    period * 3 / 4 + random_part(period / 2)
}
