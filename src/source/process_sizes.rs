//! Reports the resident size of each process that is new or has run.

use procfs::FromRead;
use procfs::process::StatM;
use rustc_hash::FxHashSet;

use super::{Context, Source};
use crate::model::{EventKind, Pid, ResidentSize};
use crate::process::{Change, proc};

#[derive(Default)]
pub struct ProcessSizes {
    /// The processes that have been reported at least once.
    reported: FxHashSet<Pid>,
}

impl Source for ProcessSizes {
    fn poll(&mut self, context: &mut Context) {
        let mut read = FxHashSet::default();
        for (tid, thread) in context.table.living() {
            let pid = thread.pid;
            let is_due = thread.has_run || !self.reported.contains(&pid);
            if !is_due || !read.insert(pid) {
                continue;
            }
            let file = proc::read(&proc::thread_file(pid, tid, "statm")).unwrap_or_default();
            // A process that is ending has no memory any more.
            let Some(pages) = StatM::from_read(&file[..]).ok().filter(|pages| pages.size > 0) else {
                continue;
            };
            let size = ResidentSize {
                bytes: pages.resident * procfs::page_size(),
                anonymous_bytes: pages.resident.saturating_sub(pages.shared) * procfs::page_size(),
            };
            self.reported.insert(pid);
            context.out.push(EventKind::Resident { pid, size }.at(context.time));
        }
    }

    fn on_change(&mut self, change: &Change, _: &mut Context) {
        if let Change::ProcessEnded { pid, .. } = change {
            self.reported.remove(pid);
        }
    }
}
