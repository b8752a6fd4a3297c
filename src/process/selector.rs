//! Targets that are defined by a rule. They gain processes from outside, and go on while they have none.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::attach::NameSearch;
use super::cgroup::Cgroup;
use super::proc;
use crate::model::Pid;

#[derive(Clone)]
pub enum Selector {
    Cgroup(Cgroup),
    /// The container that was asked for by `name`, and the group that it has at present.
    Container {
        name: String,
        group: Cgroup,
    },
    Name(NameSearch),
    /// Every process but stalltop, or only those of one user.
    All {
        user: Option<u32>,
    },
}

impl Selector {
    pub fn name(&self) -> String {
        match self {
            Self::Cgroup(group) | Self::Container { group, .. } => group.name(),
            Self::Name(search) => search.name(),
            Self::All { user: None } => "all processes".into(),
            Self::All { user: Some(_) } => "own processes".into(),
        }
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        match self {
            Self::Cgroup(group) | Self::Container { group, .. } => Some(group),
            Self::Name(_) | Self::All { .. } => None,
        }
    }

    pub fn is_all(&self) -> bool {
        matches!(self, Self::All { .. })
    }

    /// The processes that match now, the oldest first.
    pub fn members(&mut self) -> Vec<Pid> {
        let mut members = match self {
            Self::Name(search) => search.attachable_matches().0,
            _ => self.newcomers(|_| false),
        };
        if !self.is_all() {
            members.sort_by_cached_key(|&pid| proc::stat(pid).map_or(u64::MAX, |stat| stat.starttime));
        }
        members
    }

    /// The processes that match and are not `known`. One that takes on a matching name late in its life may be found
    /// only at a later call.
    pub fn newcomers(&mut self, is_known: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let unknown = || proc::all().filter(|&pid| !is_known(pid) && pid != proc::own_pid());
        match self {
            Self::Cgroup(group) => group.members().into_iter().filter(|&pid| !is_known(pid)).collect(),
            Self::Container { name, group } => {
                let mut members = group.members();
                if members.is_empty()
                    && let Some(successor) = group.sibling_container(name)
                {
                    *group = successor;
                    members = group.members();
                }
                members.into_iter().filter(|&pid| !is_known(pid)).collect()
            }
            Self::Name(search) => search.new_matches(unknown()),
            Self::All { user: None } => unknown().collect(),
            Self::All { user: Some(uid) } => {
                let is_own =
                    |pid: &Pid| fs::metadata(format!("/proc/{pid}")).is_ok_and(|about| about.uid() == *uid);
                unknown().filter(is_own).collect()
            }
        }
    }
}
