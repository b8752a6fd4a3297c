//! Cgroups of the tests' own. As root, stalltop may open its perf events on the smallest cgroup that holds its target,
//! so the tests move into one of their own, and never sample anything else that runs on the machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{needs, needs_root, until};

struct Confinement {
    /// What /proc/self/cgroup said before the move.
    original: String,
    folder: Option<PathBuf>,
    /// A shell removes the folder once this is closed, at the end of the process.
    _cleaner: Option<ChildStdin>,
}

static CONFINEMENT: LazyLock<Confinement> = LazyLock::new(|| {
    let original = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let folder = own_folder(&original).map(|own| own.join(format!("stalltop-tests-{}", std::process::id())));
    let folder = folder.filter(|folder| fs::create_dir(folder).is_ok());
    let cleaner = folder.as_deref().map(start_cleaner);
    let folder = folder.filter(|folder| fs::write(folder.join("cgroup.procs"), "0").is_ok());
    Confinement { original, folder, _cleaner: cleaner }
});

/// The folder of our group in the hierarchy that has the perf controller.
fn own_folder(memberships: &str) -> Option<PathBuf> {
    [(":perf_event:", "perf_event"), ("0::", "unified"), ("0::", "")].into_iter().find_map(|(key, mount)| {
        let path = memberships.split_once(key)?.1.lines().next()?;
        Some(PathBuf::from(format!("/sys/fs/cgroup/{mount}{path}")))
            .filter(|it| it.join("cgroup.procs").exists())
    })
}

fn start_cleaner(folder: &Path) -> ChildStdin {
    let script = r#"trap '' INT TERM; read -r _; for _ in 1 2 3 4 5; do rmdir "$0" && exit; sleep 1; done"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(folder).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    shell.spawn().unwrap().stdin.take().unwrap()
}

/// Moves the tests into a cgroup of their own, and returns whether they are in one.
pub fn confine() -> bool {
    CONFINEMENT.folder.is_some()
}

/// What /proc/self/cgroup said before [`confine`].
pub fn original_memberships() -> &'static str {
    &CONFINEMENT.original
}

/// A cgroup that is removed when it is dropped. Its processes must be dropped first.
pub struct TestCgroup(pub PathBuf);

impl TestCgroup {
    /// A new group that perf events can be opened on, if root may make one here.
    pub fn for_perf() -> Option<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        if !needs_root("to create a cgroup") || !needs(confine(), "a cgroup that it may create") {
            return None;
        }
        let name = format!("group-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        Self::create(CONFINEMENT.folder.as_ref()?.join(name))
    }

    pub fn create(folder: PathBuf) -> Option<Self> {
        fs::create_dir(&folder).ok().map(|()| Self(folder))
    }

    pub fn add(&self, pid: u32) {
        fs::write(self.0.join("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// A shell command that moves its shell into the group.
    pub fn entry(&self) -> String {
        format!("echo 0 >{}/cgroup.procs", self.0.display())
    }
}

impl Drop for TestCgroup {
    fn drop(&mut self) {
        until(|| fs::remove_dir(&self.0).map_err(|error| error.to_string()));
    }
}
