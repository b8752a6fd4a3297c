//! Tests of the real binary on real programs. They are one crate, so that it is linked only once.

// Helpers fail a test the same way that the tests do.
#![allow(clippy::unwrap_used)]

mod access;
mod accuracy;
mod bad_input;
mod bench;
mod containers;
mod corpus;
mod counters;
mod cpu_time;
mod data;
mod depth;
mod diff;
mod distrust;
mod emulated;
mod files;
mod findings;
mod grpc;
mod holders;
mod interchange;
mod launch;
mod layers;
mod leaks;
mod limits;
mod load;
mod loaded;
mod machine;
mod names;
mod old_snapshots;
mod other_profilers;
mod pauses;
mod perf_maps;
mod privacy;
mod push;
mod record;
mod runtimes;
mod scenarios;
mod screen;
mod servers;
mod shared_events;
mod ssh;
mod stalled_mount;
mod stalls;
mod stamina;
mod support;
mod tracing;
mod waits;
mod watch;
mod whole_machine;
