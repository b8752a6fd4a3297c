//! The cgroup, or the whole machine, that shared perf events are opened on.
//!
//! Such events cost nothing for each thread, and go on from one thread to the next. They also see every other process
//! there, whose records the process table drops.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use perf_event::{Builder, Counter};

use crate::model::{Nanos, PerfScope, Pid};
use crate::process::cgroup::{Cgroup, Hierarchy, Memberships};
use crate::process::{machine, proc};
use crate::source::pmu::EventCode;
use crate::source::proc_files::machine::online_cpus;

/// Whether this user may open events on cgroups and CPUs. The event that this tries records nothing.
pub fn may_share_events() -> bool {
    let cpu = online_cpus().first().copied().unwrap_or(0);
    EventCode::DUMMY.builder().any_pid().one_cpu(cpu).build().is_ok()
}

pub struct OpenCgroup {
    hierarchy: Hierarchy,
    group: Cgroup,
    folder: File,
}

pub enum SharedScope {
    Cgroup(OpenCgroup),
    Cpus,
}

/// The cgroup of `pid`, unless it is ending: version 1 then shows the root instead.
fn folder_of(hierarchy: &Hierarchy, pid: Pid) -> Option<PathBuf> {
    let folder = hierarchy.folder_of(&Memberships::of(pid))?;
    proc::thread_stat(pid, pid.main_thread()).is_ok_and(|stat| !proc::is_ending(&stat)).then_some(folder)
}

fn common_ancestor(first: PathBuf, second: PathBuf) -> PathBuf {
    first.ancestors().find(|ancestor| second.starts_with(ancestor)).unwrap_or(Path::new("/")).into()
}

impl SharedScope {
    /// The smallest scope that has all of `processes`, if any of them is alive.
    pub fn enclosing(processes: &[Pid]) -> Option<Self> {
        let Some(hierarchy) = Hierarchy::of_perf_events() else { return Some(Self::Cpus) };
        let path = processes.iter().filter_map(|&pid| folder_of(&hierarchy, pid)).reduce(common_ancestor)?;
        // In a container, the top of the mount is that container's group. Only the true root has no type.
        let is_root =
            path == hierarchy.mount && !path.join("cgroup.type").exists() && !hierarchy.is_subtree();
        if is_root {
            return Some(Self::Cpus);
        }
        let folder =
            File::open(&path).inspect_err(|error| log::warn!("cannot open {}: {error}", path.display()));
        Some(Self::Cgroup(OpenCgroup { hierarchy, group: Cgroup { folder: path }, folder: folder.ok()? }))
    }

    pub fn kind(&self) -> PerfScope {
        match self {
            Self::Cgroup(_) => PerfScope::Cgroup,
            Self::Cpus => PerfScope::Cpus,
        }
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        match self {
            Self::Cgroup(open) => Some(&open.group),
            Self::Cpus => None,
        }
    }

    /// Whether `pid` runs outside of the scope. A service that restarts gets a new cgroup with the old path.
    pub fn lacks(&self, pid: Pid) -> bool {
        let Self::Cgroup(OpenCgroup { hierarchy, group, folder }) = self else { return false };
        let inode = |metadata: io::Result<std::fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
        folder_of(hierarchy, pid).is_some_and(|own| {
            !own.starts_with(&group.folder) || inode(group.folder.metadata()) != inode(folder.metadata())
        })
    }

    /// Whether nothing but the `target`'s processes run there now.
    pub fn has_only(&self, target: &[Pid]) -> bool {
        self.cgroup().is_some_and(|group| {
            !group.contains_stalltop() && group.members().iter().all(|member| target.contains(member))
        })
    }

    /// The CPU time that has ever been used there, or on the whole machine if the cgroup does not say.
    pub fn cpu_time(&self) -> Option<Nanos> {
        self.cgroup().and_then(Cgroup::cpu_time).or_else(machine::busy_time)
    }

    /// Opens the event that `builder` describes for a thread, on `cpu` of this scope instead.
    pub fn open(&self, builder: &Builder<'static>, cpu: usize, is_enabled: bool) -> io::Result<Counter> {
        let mut builder: Builder<'_> = builder.clone();
        builder.inherit(false).enable_on_exec(false).enabled(is_enabled).exclude_idle(true).one_cpu(cpu);
        match self {
            Self::Cgroup(open) => builder.observe_cgroup(&open.folder).build(),
            Self::Cpus => builder.any_pid().build(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_enclosing_cgroup_is_found_by_whole_names() {
        let common = |first: &str, second: &str| common_ancestor(first.into(), second.into());
        assert_eq!(common("/cg/shop/web", "/cg/shop/web/worker"), Path::new("/cg/shop/web"));
        assert_eq!(common("/cg/shop/web", "/cg/shop/web2"), Path::new("/cg/shop"));
    }
}
