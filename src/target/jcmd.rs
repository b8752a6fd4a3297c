//! Has a running JVM write the names of its compiled code to its perf map.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::launch::act_as;
use super::process;
use crate::model::Pid;
use crate::sys;

const PATIENCE: Duration = Duration::from_secs(15);

/// The JVM's own jcmd if it shares our file system, or else the one on our PATH.
fn program(pid: Pid) -> PathBuf {
    let mounts =
        |process: &str| fs::metadata(format!("/proc/{process}/ns/mnt")).map(|namespace| namespace.ino()).ok();
    let own = fs::read_link(format!("/proc/{pid}/exe")).map(|java| java.with_file_name("jcmd"));
    own.ok()
        .filter(|path| mounts(&pid.to_string()) == mounts("self") && path.is_file())
        .unwrap_or("jcmd".into())
}

/// jcmd runs as the JVM's user. The error is a reason, to end a sentence with.
pub fn write_map(pid: Pid) -> Result<(), String> {
    // jcmd begins by sending SIGQUIT, which would end a JVM that does not handle it.
    let status = process::status(pid).map_err(|error| sys::describe(&error))?;
    if status.sigcgt & 1 << (libc::SIGQUIT - 1) == 0 {
        return Err("the JVM does not take requests; restart it without -Xrs".into());
    }
    let mut command = Command::new(program(pid));
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .current_dir("/")
        .process_group(0);
    act_as(&mut command, process::identity(&status).as_ref());
    command.args(["-J-XX:+UseSerialGC", "-J-XX:TieredStopAtLevel=1", &pid.to_string(), "Compiler.perfmap"]);
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut jcmd =
        spawned.map_err(|error| format!("cannot run jcmd: {}; install a JDK", sys::describe(&error)))?;
    let deadline = Instant::now() + PATIENCE;
    while matches!(jcmd.try_wait(), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    let _ = jcmd.kill();
    let mut answer = String::new();
    if !jcmd.wait().is_ok_and(|status| status.success()) {
        return Err("jcmd could not attach to it".into());
    }
    let _ = jcmd.stdout.take().map(|mut output| output.read_to_string(&mut answer));
    if answer.contains("Exception") { Err("only Java 17 and later write a perf map".into()) } else { Ok(()) }
}
