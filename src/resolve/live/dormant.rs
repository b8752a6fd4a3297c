//! The mappings of a process whose binaries have not been opened, because it has no samples.
//!
//! Only a recording of all processes has such. Most of a machine's processes never run, and most of the brief ones
//! end between two samples.

use std::sync::Arc;

use crate::model::{Mapping, Nanos, Pid};
use crate::process::proc;

/// Beyond this many records, the mappings are read from /proc instead.
const MAX_RECORDED: usize = 512;

#[derive(Clone, Default)]
pub struct DormantMappings {
    /// What /proc has listed, or nothing after an exec. It is absent until it is needed.
    listed: Option<Arc<[Mapping]>>,
    /// What has been mapped since, each with its time on the monotonic clock.
    recorded: Vec<(Mapping, Nanos)>,
}

impl DormantMappings {
    pub fn of(listed: &[Mapping]) -> Self {
        Self { listed: Some(listed.into()), recorded: Vec::new() }
    }

    pub fn add(&mut self, mapping: &Mapping, time: Nanos) {
        if self.recorded.len() == MAX_RECORDED {
            *self = Self::default();
        } else if self.listed.is_some() {
            self.recorded.push((mapping.clone(), time));
        }
    }

    /// Reads the mappings of `pid`, unless they are known. Returns whether it has tried to.
    pub fn list(&mut self, pid: Pid) -> bool {
        let is_unknown = self.listed.is_none();
        if is_unknown {
            let mappings =
                proc::mappings(pid).inspect_err(|error| log::info!("process {pid} has no mappings: {error}"));
            self.listed = Some(mappings.unwrap_or_default().into());
        }
        is_unknown
    }

    pub fn listed(&self) -> &[Mapping] {
        self.listed.as_deref().unwrap_or_default()
    }

    pub fn recorded(&self) -> &[(Mapping, Nanos)] {
        &self.recorded
    }
}
