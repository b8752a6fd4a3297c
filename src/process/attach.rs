//! Chooses running processes, by id or by name.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use regex_lite::Regex;
use rustc_hash::FxHashMap;

use super::{proc, redact};
use crate::model::{Pid, Text};
use crate::sys::users;

pub(super) fn user_name(uid: u32) -> Text {
    users::account(uid)
        .map_or_else(|| uid.to_string().into(), |account| Text::from_bytes(account.name.as_encoded_bytes()))
}

/// Checks that `pid` can be profiled at all. If it is a thread's id, the result is that thread's process.
pub fn check_attachable(pid: Pid) -> Result<Pid> {
    let missing = || anyhow!("cannot attach to {pid}: no such process; run stalltop alone to pick one");
    let status = proc::status(pid).map_err(|_| missing())?;
    let pid = Pid(status.tgid);
    let stat = proc::stat(pid).map_err(|_| missing())?;
    if !proc::is_alive(&stat) {
        bail!("cannot attach to {pid}: it has already ended; run stalltop alone to pick another");
    }
    if proc::is_kernel_thread(&stat) || pid == proc::own_pid() {
        bail!("cannot attach to {pid}: it is a kernel thread or stalltop itself; pick another process");
    }
    // A process of our own user may refuse us too, but its threads are then still worth showing.
    let refused = fs::File::open(proc::thread_file(pid, proc::living_thread(pid), "maps"))
        .is_err_and(|e| e.kind() == ErrorKind::PermissionDenied);
    if refused && !users::is_root() && status.euid != rustix::process::geteuid().as_raw() {
        bail!("cannot attach to {pid}: it belongs to user {}; run with sudo", user_name(status.euid));
    }
    Ok(pid)
}

/// A new process is examined at this many searches, since it takes its name only with its exec.
const SEARCHES_WHILE_NEW: u32 = 4;
/// An older one is examined at one search in this many.
const SEARCHES_PER_TURN: u32 = 16;

/// Finds the processes whose name matches a pattern or, as long as no name has, those whose command line does.
#[derive(Clone)]
pub struct NameSearch {
    regex: Regex,
    /// The shell or sudo that started us has the pattern in its own command line.
    ancestors: Vec<Pid>,
    /// The first name that has matched.
    matched_name: Option<Text>,
    /// The search that first listed each process which has not matched.
    first_listed: FxHashMap<Pid, u32>,
    searches: u32,
}

impl NameSearch {
    pub fn new(pattern: &str) -> Result<Self> {
        let regex = Regex::new(pattern).map_err(|error| {
            anyhow!("--name {pattern} is not a regular expression ({error}); escape it with \\")
        })?;
        let parent = |pid: &Pid| proc::stat(*pid).ok().map(|stat| Pid(stat.ppid));
        let ancestors = std::iter::successors(Some(proc::own_pid()), parent).collect();
        Ok(Self { regex, ancestors, matched_name: None, first_listed: FxHashMap::default(), searches: 0 })
    }

    /// What to call the target. It does not depend on which processes run now, unless the pattern may be private.
    pub fn name(&self) -> String {
        let pattern = self.regex.as_str().trim_start_matches('^').trim_end_matches('$');
        let masked = redact::command(&["--name".into(), pattern.into()]).pop();
        let matched = self.matched_name.as_ref().map(Text::to_string);
        masked.filter(|masked| masked == pattern).or(matched).unwrap_or("process".into())
    }

    fn matches_among(&mut self, candidates: impl Iterator<Item = Pid>) -> Vec<Pid> {
        let others: Vec<_> = candidates
            .filter(|pid| !self.ancestors.contains(pid))
            .filter_map(|pid| Some((pid, proc::stat(pid).ok()?)))
            .filter(|(_, stat)| proc::is_alive(stat) && !proc::is_kernel_thread(stat))
            .collect();
        let by_name = Vec::from_iter(others.iter().filter(|(_, stat)| self.regex.is_match(&stat.comm)));
        if let (None, Some((pid, stat))) = (&self.matched_name, by_name.first()) {
            self.matched_name = Some(redact::thread_name(*pid, pid.main_thread(), stat.comm.as_str().into()));
        }
        if self.matched_name.is_some() {
            return by_name.iter().map(|found| found.0).collect();
        }
        let by_command = |pid: &Pid| self.regex.is_match(&proc::command_line(*pid).join(" "));
        others.iter().map(|found| found.0).filter(by_command).collect()
    }

    /// All matches that can be attached to, and the error for each of the others.
    pub fn attachable_matches(&mut self) -> (Vec<Pid>, Vec<anyhow::Error>) {
        self.matches_among(proc::all()).into_iter().map(check_attachable).partition_result()
    }

    /// The matches that can be attached to, and the number of those that cannot. It fails if that leaves none.
    pub fn find(&mut self) -> Result<(Vec<Pid>, usize)> {
        let (allowed, refusals) = self.attachable_matches();
        for error in &refusals {
            log::info!("skipping a process that matches --name: {error}");
        }
        if !allowed.is_empty() {
            return Ok((allowed, refusals.len()));
        }
        match refusals.into_iter().next() {
            Some(error) => Err(error),
            None => bail!("no process matches {}; run stalltop alone to pick one", self.regex),
        }
    }

    /// The matches among those of `listed` that are new, or whose turn it is.
    pub fn new_matches(&mut self, listed: impl Iterator<Item = Pid>) -> Vec<Pid> {
        self.searches = self.searches.wrapping_add(1);
        let now = self.searches;
        self.first_listed =
            listed.map(|pid| (pid, self.first_listed.get(&pid).copied().unwrap_or(now))).collect();
        let is_due = |(pid, first): &(&Pid, &u32)| {
            now.wrapping_sub(**first) < SEARCHES_WHILE_NEW
                || pid.0.cast_unsigned() % SEARCHES_PER_TURN == now % SEARCHES_PER_TURN
        };
        let due = Vec::from_iter(self.first_listed.iter().filter(is_due).map(|(&pid, _)| pid));
        self.matches_among(due.into_iter()).into_iter().filter(|&pid| check_attachable(pid).is_ok()).collect()
    }
}
