//! The three ways of `docs/ssh.md`, against a real sshd on loopback.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::support::server::{free_port, listening};
use crate::support::{
    Lab, Level, Process, Terminal, is_root, is_running, needs, needs_tools, text, tool, until_true,
};

/// A server, whose one user has the folder `home` of the lab as theirs.
struct Host {
    _sshd: Process,
    lab: Lab,
}

impl Host {
    /// Starts the server, and copies stalltop to it.
    fn start() -> Option<Self> {
        let sshd = tool("sshd").filter(|_| needs_tools(&["ssh", "scp", "ssh-keygen"]))?;
        if is_root() && !needs(Path::new("/run/sshd").is_dir(), "the folder /run/sshd, for sshd as root") {
            return None;
        }
        let lab = Lab::new(Level::Own);
        let folder = lab.path("").display().to_string();
        let port = free_port();
        lab.shell("mkdir home; ssh-keygen -q -t ed25519 -N '' -f key");
        let server = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {folder}key\nAuthorizedKeysFile {folder}key.pub\nStrictModes no\n\
             PidFile none\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\n\
             SetEnv HOME={folder}home LANG=C.UTF-8 STALLTOP_PERF_SCOPE=threads\n"
        );
        let client = format!(
            "Hostname 127.0.0.1\nPort {port}\nIdentityFile {folder}key\nIdentitiesOnly yes\nBatchMode yes\n\
             UserKnownHostsFile {folder}known\nStrictHostKeyChecking no\nLogLevel error\n"
        );
        fs::write(lab.path("sshd.conf"), server).unwrap();
        fs::write(lab.path("ssh.conf"), client).unwrap();
        let sshd = listening(lab.spawn(lab.command(sshd, &format!("-D -e -f {folder}sshd.conf"))), port);
        let stalltop = lab.stalltop("").get_program().display().to_string();
        lab.shell(&format!("scp -F ssh.conf {stalltop} host:{folder}home/stalltop"));
        Some(Self { _sshd: sshd, lab })
    }

    /// Runs the copy of stalltop in the user's home, after writing its id to the file `pid` there.
    fn ssh(&self, options: &str, arguments: &str) -> Command {
        let script = format!("cd; echo $$ >pid; exec ./stalltop {arguments}");
        let mut command = self.lab.line(&format!("ssh -F ssh.conf {options} host"));
        command.arg(script).env("TERM", "xterm-256color");
        command
    }

    /// Waits until stalltop has ended, and returns the name of the recording that it left on the server.
    fn name_of_rescued_recording(&self) -> String {
        let pid = fs::read_to_string(self.lab.path("home/pid")).unwrap().trim().parse().unwrap();
        until_true("the end of stalltop", || !is_running(pid));
        self.lab.shell("mv home/*.stall rescued.stall");
        self.lab.profile("rescued.stall").report["name"].as_str().unwrap().into()
    }
}

#[test]
fn the_screen_runs_over_ssh_and_saves_its_run_when_the_connection_drops() {
    let Some(host) = Host::start() else { return };
    let target = host.lab.spawn(host.lab.line("sleep 600"));
    let open = || Terminal::run(&host.lab, host.ssh("-t", &format!("-p {}", target.id())));

    let mut terminal = open();
    terminal.shows(&["live", "sleep", "q quit"]);
    assert!(terminal.press("q").finish().success());

    let mut terminal = open();
    terminal.shows(&["live", "sleep", "q quit"]);
    terminal.process.signal(Signal::KILL);
    assert_eq!(host.name_of_rescued_recording(), "sleep");
    assert!(is_running(target.id()));

    let without_terminal = host.lab.spawn(host.ssh("", &format!("-p {}", target.id()))).finish();
    assert!(text(&without_terminal.stderr).contains("ssh -t"), "{without_terminal:?}");
}

#[test]
fn a_recording_comes_back_through_ssh_or_ends_with_the_connection() {
    let Some(host) = Host::start() else { return };
    let lab = &host.lab;
    let target = lab.spawn(lab.line("sleep 600"));
    for (arguments, name, printed) in [
        (format!("-d .5s -p {}", target.id()), "sleep", "saved"),
        ("-- echo hello".into(), "echo", "hello\n"),
    ] {
        let output = lab.spawn(host.ssh("", &format!("record -o - {arguments}"))).finish();
        assert!(output.status.success() && text(&output.stderr).contains(printed), "{output:?}");
        fs::write(lab.path("local.stall"), output.stdout).unwrap();
        assert_eq!(lab.profile("local.stall").report["name"], name);
    }

    let mut ssh = lab.spawn(host.ssh("", &format!("record -o - -p {}", target.id())));
    ssh.await_error("recording");
    ssh.signal(Signal::KILL);
    assert_eq!(host.name_of_rescued_recording(), "sleep");
    assert!(is_running(target.id()));
}
