//! Cgroups and containers as targets.

use std::fs;
use std::path::PathBuf;

use crate::machine::in_namespace;
use crate::support::cgroup::{TestCgroup, original_memberships};
use crate::support::pyroscope::Store;
use crate::support::{Lab, Level, Terminal, needs, needs_root};

#[test]
fn a_cgroup_is_followed_across_a_restart() {
    let Some(lab) = Lab::with_perf(Level::Own) else { return };
    for name in ["before", "after"] {
        lab.build_as("inlined", name, &[&format!("-DWORK={name}")]);
    }
    lab.shell("mkdir group; touch group/cgroup.procs");
    let mut terminal = Terminal::open(&lab, "--cgroup group");
    terminal.shows(&["group", "live"]);
    terminal.press("w");
    for name in ["before", "after"] {
        // A list in a plain folder stands in for the kernel's, so that this needs no root.
        let mut member = lab.start(name);
        lab.shell(&format!(
            "rm -r group; mkdir -p group/inner; touch group/cgroup.procs; echo {} > group/inner/cgroup.procs",
            member.id()
        ));
        terminal.shows(&[&format!("{}  {name}", member.id())]);
        member.go();
        member.wait();
        terminal.shows(&[&format!("{}  {name} (en", member.id()), "live"]);
    }
    let profile = terminal.save(&lab);
    assert!(profile.seconds(&["main;before"]) > 0.3 && profile.seconds(&["main;after"]) > 0.3, "{profile}");
}

/// A real group with a quota of a fifth of a core, named as Docker names them, below the one that the tests started in.
fn create_container(id: &str) -> Option<TestCgroup> {
    let versions = [
        (":cpu:", "cpu", "cpu.cfs_quota_us"),
        (":cpu,cpuacct:", "cpu", "cpu.cfs_quota_us"),
        ("0::", "", "cpu.max"),
    ];
    versions.into_iter().find_map(|(key, mount, quota)| {
        let path = original_memberships().split_once(key)?.1.lines().next()?;
        let folder = PathBuf::from(format!("/sys/fs/cgroup/{mount}{path}/docker-{id}.scope"));
        let container =
            TestCgroup::create(Some(folder).filter(|it| it.with_file_name("cgroup.procs").exists())?)?;
        fs::write(container.0.join(quota), "20000").ok().map(|()| container)
    })
}

#[test]
fn a_container_is_listed_found_by_its_id_and_shown_with_its_throttling() {
    if !needs_root("to create a cgroup") {
        return;
    }
    let id = format!("{:012x}{}", std::process::id(), "c".repeat(52));
    let container = create_container(&id);
    needs(container.is_some(), "a cgroup that it may create, with a CPU quota");
    let Some(container) = container else { return };
    let lab = Lab::new(Level::Own);
    lab.build("tree", &[]);
    let prelude = format!("({}; exec ./tree >/dev/null) & :", container.entry());
    let Some(command) = in_namespace(&lab, &prelude, "") else { return };
    let mut machine = Terminal::xterm(&lab, command);
    machine.shows(&["CONTAINER"]);
    machine.press(&id[..11]).shows(&[&id[..12], "tree", "1 of"]);
    machine.press("\t").shows(&["Cgroups: 1 of"]);
    machine.press("\r").shows(&["live", "tree", "quota 20.0%"]);
    assert!(machine.press("q").finish().success());

    let member = lab.start("tree");
    container.add(member.id());
    let store = Store::start(&[]);
    let mut terminal = Terminal::open(&lab, &format!("--container {} --push {}", &id[..12], store.url));
    terminal.shows(&["tree", "quota 20.0%", "throttled", "!throttled 0.0%", "steal"]);
    let profile = terminal.save(&lab);
    assert!(profile.number("/cgroup/throttled_pct") > 0.0 && profile.number("/cgroup/quota_pct") == 20.0);
    assert_eq!(profile.report["name"], id[..12]);
    assert!(terminal.press("q").finish().success());
    assert_eq!(store.accepted()[0].labels["container"], id[..12]);
}

#[test]
fn a_named_container_is_followed_when_it_is_made_anew_and_another_is_not() {
    let Some(lab) = Lab::with_perf(Level::Own).filter(|_| needs_root("to create a cgroup")) else { return };
    let Some(options) = lab.unshare("--mount") else { return };
    let names = [("old", "web"), ("other", "db"), ("new", "web")];
    let ids = ["a", "b", "d"].map(|digit| format!("{:012x}{}", std::process::id(), digit.repeat(52)));
    let containers = Vec::from_iter(ids.iter().filter_map(|id| create_container(id)));
    if !needs(containers.len() == 3, "a cgroup that it may create, with a CPU quota") {
        return;
    }
    for (id, (program, name)) in ids.iter().zip(names) {
        lab.build_as("tree", program, &[]);
        let folder = lab.path(&format!("lib/docker/containers/{id}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("config.v2.json"), format!(r#"{{"Name": "/{name}"}}"#)).unwrap();
    }
    let start = |nth: usize| {
        let member = lab.start(names[nth].0);
        containers[nth].add(member.id());
        member
    };
    let old = start(0);
    let command = lab.after(&format!("unshare {options}"), "mount --bind lib /var/lib", "--container web");
    let mut terminal = Terminal::xterm(&lab, command);
    terminal.shows(&[&format!("{}  old", old.id()), "quota 20.0%"]);
    let _other = start(1);
    drop(old);
    terminal.press("w").shows(&["old (en"]);
    let quota = ["cpu.cfs_quota_us", "cpu.max"].map(|file| containers[2].0.join(file));
    fs::write(quota.iter().find(|file| file.exists()).unwrap(), "50000").unwrap();
    let new = start(2);
    terminal.shows(&[&format!("{}  new", new.id()), "quota 50.0%"]);
    new.works(0.5);
    let profile = terminal.save(&lab);
    assert!(profile.seconds(&["new", "main;left_leaf"]) > 0.0, "{profile}");
    assert!(!profile.report["threads"].to_string().contains("other"), "{profile}");
    assert!(terminal.press("q").finish().success());
}
