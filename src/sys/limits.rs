//! The limit on open descriptors, of which perf events take two for each thread and CPU.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The limit as stalltop found it, which a launched command gets back.
pub fn original_descriptors() -> Rlimit {
    static ORIGINAL: OnceLock<Rlimit> = OnceLock::new();
    *ORIGINAL.get_or_init(|| getrlimit(Resource::Nofile))
}

/// Raises the soft limit as far as it goes and returns it.
pub fn raise_descriptors() -> usize {
    let original = original_descriptors();
    let raised = Rlimit { current: original.maximum, ..original };
    let limit = if setrlimit(Resource::Nofile, raised).is_ok() { raised } else { original };
    limit.current.map_or(usize::MAX, |limit| limit as usize)
}
