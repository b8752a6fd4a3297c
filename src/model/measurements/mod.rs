//! What is measured of threads, loads and machines, apart from stacks.

pub(super) mod cgroup_stats;
pub(super) mod data;
pub(super) mod endpoint;
pub(super) mod histogram;
pub(super) mod neighbours;
pub(super) mod process_state;
pub(super) mod reported_metric;
pub(super) mod requests;
pub(super) mod timing;
pub(super) mod usage;
pub(super) mod wait;
