//! Keeps what sampling and tracing cost the target within `--max-overhead`. It only does the arithmetic: the
//! sources measure their costs, and act on the answers.

mod sample_rate;
mod slowdown;
mod token_bucket;
mod tracer_budget;

pub use self::sample_rate::{SampleRateLimiter, clamp_frequency};
pub use self::slowdown::TargetActivity;
pub use self::token_bucket::TokenBucket;
pub use self::tracer_budget::{Allowance, TracerBudget};
