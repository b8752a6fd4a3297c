//! Finds cgroups of version 1 or 2, and the containers that they stand for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use procfs::process::MountInfo;
use procfs::{FromRead, ProcessCGroups};

use super::proc;
use crate::model::{Nanos, Pid};

/// A cgroup together with all the groups below it. It is only a path, so it stays valid when its service restarts.
#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    pub folder: PathBuf,
}

/// One mounted tree of cgroups.
#[derive(Clone, Debug, PartialEq)]
pub struct Hierarchy {
    pub mount: PathBuf,
    /// The group that is at `mount`. In a container, it need not be the root.
    top: PathBuf,
    /// The mount's options, which include its controllers. Version 2 has none.
    controllers: BTreeSet<String>,
}

impl Hierarchy {
    /// Lists the mounted hierarchies, with that of version 2 first.
    pub fn all() -> Vec<Self> {
        match fs::read("/proc/self/mountinfo") {
            Ok(mounts) => Self::parse(&String::from_utf8_lossy(&mounts)),
            Err(error) => {
                log::warn!("cannot read /proc/self/mountinfo, so no cgroup can be found: {error}");
                Vec::new()
            }
        }
    }

    /// The hierarchy whose groups perf events can be opened on. Version 2 has that controller unless version 1 does.
    pub fn of_perf_events() -> Option<Self> {
        let (unified, others): (Vec<_>, Vec<_>) =
            Self::all().into_iter().partition(|it| it.controllers.is_empty());
        others.into_iter().find(|it| it.controllers.contains("perf_event")).or(unified.into_iter().next())
    }

    /// Whether only a part of the tree is mounted.
    pub fn is_subtree(&self) -> bool {
        self.top != Path::new("/")
    }

    /// Each line is parsed alone, so that an odd mount does not hide the others.
    fn parse(mountinfo: &str) -> Vec<Self> {
        let mounts = mountinfo.lines().filter_map(|line| MountInfo::from_line(line).ok());
        let mut all: Vec<_> = mounts.filter_map(Self::of_mount).collect();
        all.sort_by_key(|hierarchy| !hierarchy.controllers.is_empty());
        all
    }

    fn of_mount(mount: MountInfo) -> Option<Self> {
        // A hierarchy without controllers has a name in their place, such as `name=systemd`.
        let spell = |(key, value): (String, Option<String>)| match value {
            Some(value) => format!("{key}={value}"),
            None => key,
        };
        let controllers = match mount.fs_type.as_str() {
            "cgroup" => mount.super_options.into_iter().map(spell).collect(),
            "cgroup2" => BTreeSet::new(),
            _ => return None,
        };
        Some(Self { mount: mount.mount_point, top: mount.root.into(), controllers })
    }

    /// The folder of a process's group in this hierarchy.
    pub fn folder_of(&self, memberships: &Memberships) -> Option<PathBuf> {
        let is_here = |membership: &&Membership| match membership.controllers.first() {
            Some(controller) => self.controllers.contains(controller),
            None => self.controllers.is_empty(),
        };
        let mut here = memberships.0.iter().filter(is_here);
        here.find_map(|membership| {
            Some(self.mount.join(Path::new(&membership.path).strip_prefix(&self.top).ok()?))
        })
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Membership {
    /// Version 2 has none.
    controllers: Vec<String>,
    path: String,
}

/// The group that a process is in, for each hierarchy.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Memberships(Vec<Membership>);

impl Memberships {
    /// The result is empty if the process has ended.
    pub fn of(pid: Pid) -> Self {
        Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default()))
    }

    fn parse(text: &str) -> Self {
        let groups = ProcessCGroups::from_read(text.as_bytes()).into_iter().flatten();
        Self(
            groups.map(|group| Membership { controllers: group.controllers, path: group.pathname }).collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The one path that says best where the process belongs: that of its container, or else of its service.
    pub fn path(&self) -> String {
        let is_telling = |membership: &&Membership| {
            let has = |controller: &str| membership.controllers.iter().any(|it| it == controller);
            membership.path != "/" && (membership.controllers.is_empty() || has("name=systemd") || has("cpu"))
        };
        let of_container = self.container().and_then(|id| {
            let ancestors = self.0.iter().flat_map(|membership| Path::new(&membership.path).ancestors());
            ancestors.filter(|path| is_folder_of(id, path)).min_by_key(|path| path.as_os_str().len())
        });
        let own = self.0.iter().rfind(is_telling).map(|membership| Path::new(&membership.path));
        of_container.or(own).unwrap_or(Path::new("/")).display().to_string()
    }

    /// The innermost container that the process is in.
    pub fn container(&self) -> Option<&str> {
        self.0.iter().find_map(|membership| membership.path.rsplit('/').find_map(container_in))
    }
}

/// The container that one component of a cgroup's path stands for: an id, or the name of an LXC or nspawn container.
fn container_in(component: &str) -> Option<&str> {
    let named = component
        .strip_prefix("lxc.payload.")
        .or_else(|| component.strip_prefix("machine-")?.strip_suffix(".scope"));
    let id = component
        .trim_end_matches(".scope")
        .rsplit(['-', ':'])
        .next()
        .filter(|_| !component.contains("conmon"));
    named.or(id.filter(|id| id.len() == 64 && id.bytes().all(|digit| digit.is_ascii_hexdigit())))
}

fn is_folder_of(container: &str, folder: &Path) -> bool {
    folder.file_name().and_then(|component| container_in(component.to_str()?)) == Some(container)
}

/// Docker's name for a container, which only root may read, or else the first 12 digits of its id.
pub fn container_label(id: &str) -> String {
    let by_docker = || {
        let settings: serde_json::Value = serde_json::from_slice(
            &fs::read(format!("/var/lib/docker/containers/{id}/config.v2.json")).ok()?,
        )
        .ok()?;
        Some(settings["Name"].as_str()?.trim_start_matches('/').to_owned())
    };
    if id.len() == 64 {
        by_docker().or(id.get(..12).map(String::from)).unwrap_or_default()
    } else {
        id.into()
    }
}

impl Cgroup {
    /// `path` is a group's folder, or its path within a hierarchy as `/proc/PID/cgroup` gives it.
    pub fn at(path: &Path) -> Result<Self> {
        let within = Hierarchy::all()
            .into_iter()
            .map(|hierarchy| hierarchy.mount.join(path.strip_prefix("/").unwrap_or(path)));
        let folders = [path.to_owned()]
            .into_iter()
            .chain(within)
            .filter(|folder| folder.join("cgroup.procs").is_file());
        let found: Vec<_> =
            folders.filter_map(|folder| Some(Self { folder: folder.canonicalize().ok()? })).collect();
        let chosen = found.iter().find(|group| !group.members().is_empty()).or(found.first());
        chosen.cloned().with_context(|| {
            format!("there is no cgroup {}; /proc/PID/cgroup names a process's", path.display())
        })
    }

    /// The group of the running container whose id starts with `wanted`, or that has that name.
    pub fn of_container(wanted: &str) -> Result<Self> {
        let all: BTreeSet<Memberships> = proc::all().map(Memberships::of).collect();
        let is_wanted = |id: &&str| id.starts_with(wanted) || container_label(id) == wanted;
        let mut found = all
            .iter()
            .filter_map(|memberships| Some((memberships.container().filter(is_wanted)?, memberships)));
        let (id, memberships) = found.next().with_context(|| {
            format!("no running container is {wanted}; run stalltop alone to see their ids")
        })?;
        if found.any(|other| other.0 != id) {
            bail!("more than one container starts with {wanted}; give more of the id");
        }
        let own_folder = |hierarchy: Hierarchy| {
            let folder = hierarchy.folder_of(memberships)?;
            Some(Self { folder: folder.ancestors().filter(|folder| is_folder_of(id, folder)).last()?.into() })
        };
        Hierarchy::all()
            .into_iter()
            .find_map(own_folder)
            .with_context(|| format!("the cgroup of {wanted} is not mounted here; use -p PID"))
    }

    /// The group of a running container that is beside this one and has that name. A container that is made anew
    /// keeps its name, and gets another id.
    pub fn sibling_container(&self, name: &str) -> Option<Self> {
        let has_name = |entry: &fs::DirEntry| {
            entry.file_name().to_str().and_then(container_in).is_some_and(|id| container_label(id) == name)
        };
        let siblings = fs::read_dir(self.folder.parent()?).ok()?.flatten().filter(has_name);
        siblings.map(|entry| Self { folder: entry.path() }).find(|group| !group.members().is_empty())
    }

    /// The processes that are in this group or below it, except stalltop.
    pub fn members(&self) -> Vec<Pid> {
        let mut folders = vec![self.folder.clone()];
        let mut members = Vec::new();
        while let Some(folder) = folders.pop() {
            let list = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
            // A process that our pid namespace cannot see is listed as 0.
            members.extend(
                list.lines()
                    .filter_map(|line| line.parse().ok())
                    .map(Pid)
                    .filter(|&pid| pid.0 > 0 && pid != proc::own_pid()),
            );
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            folders.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        members.sort();
        members
    }

    /// Whether stalltop itself is in this group.
    pub fn contains_stalltop(&self) -> bool {
        let memberships = Memberships::of(proc::own_pid());
        let mut own = Hierarchy::all().into_iter().filter_map(|hierarchy| hierarchy.folder_of(&memberships));
        own.any(|folder| folder.starts_with(&self.folder))
    }

    /// The CPU time that the group's processes have ever used. In version 1, only the `cpuacct` controller counts that.
    pub fn cpu_time(&self) -> Option<Nanos> {
        let read = |file: &str| fs::read_to_string(self.folder.join(file)).ok();
        if let Some(nanos) = read("cpuacct.usage") {
            return nanos.trim().parse().ok().map(Nanos);
        }
        let micros: u64 =
            read("cpu.stat")?.lines().find_map(|line| line.strip_prefix("usage_usec "))?.parse().ok()?;
        Some(Nanos(micros * 1000))
    }

    pub fn name(&self) -> String {
        let last = self.folder.file_name().unwrap_or_default().to_string_lossy();
        container_in(&last).map_or_else(|| last.to_string(), container_label)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engine_names_its_containers_in_its_own_way() {
        let id = "ab".repeat(32);
        for path in [
            "/docker/ID",
            "/system.slice/docker-ID.scope",
            "/kubepods.slice/pod1.slice/cri-containerd-ID.scope",
            "/machine.slice/libpod-ID.scope/container",
        ] {
            let memberships = Memberships::parse(&format!("3:pids:/\n0::{}", path.replace("ID", &id)));
            assert_eq!(memberships.container(), Some(&*id), "{path}");
        }
        assert_eq!(Memberships::parse("0::/lxc.payload.web/init.scope").container(), Some("web"));
        let monitor = format!("0::/libpod-conmon-{id}.scope\n1:cpu:/system.slice/docker.service");
        assert_eq!(Memberships::parse(&monitor).container(), None);
    }

    #[test]
    fn a_process_has_a_folder_in_each_hierarchy() {
        let mounts = "1 0 0:1 /pod /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                      2 0 0:2 / /sys/fs/cgroup/unified rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n\
                      3 0 0:3 / /sys/fs/cgroup rw - tmpfs tmpfs rw\n\
                      a line that cannot be parsed\n\
                      4 0 0:4 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd";
        let memberships =
            Memberships::parse("4:cpuset:/x\n2:cpu,cpuacct:/pod/app\n1:name=systemd:/a\n0::/web");
        let folders = Vec::from_iter(Hierarchy::parse(mounts).iter().map(|it| it.folder_of(&memberships)));
        let expected = ["unified/web", "cpu/app", "systemd/a"];
        assert_eq!(folders, expected.map(|path| Some(Path::new("/sys/fs/cgroup").join(path))));
    }
}
