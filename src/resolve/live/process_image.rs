//! What one process has mapped, from one exec to the next.

use std::sync::Arc;

use super::dormant::DormantMappings;
use super::namespace_ids::NamespaceIds;
use super::runtime_link::RuntimeLink;
use crate::model::{EventWriter, Pid, ProcessState, ResidentSize, Text, Tid};
use crate::process::{Opener, proc, redact};
use crate::resolve::address_space::AddressSpace;
use crate::resolve::symbolize::jit::{CodeOwner, GeneratedCode};
use crate::runtime::{Evidence, Runtime};

/// A runtime has had the time to start, and to write its map, after this many samples.
const SAMPLES_TO_ADVISE: u64 = 100;
/// A process without a title is checked for one at this many reports of its size, and then at one in this many.
const TITLE_PERIOD: u32 = 6;

pub struct ProcessImage {
    pub pid: Pid,
    pub ids: NamespaceIds,
    /// How often its size has been reported, and its title by then.
    size_reports: u32,
    title: Option<Text>,
    /// The name of the program's file.
    pub program: Text,
    pub space: AddressSpace,
    pub generated: GeneratedCode,
    pub runtime: Option<&'static dyn Runtime>,
    /// This is present once the binary that holds the runtime has been recognised by its symbols.
    pub link: Option<RuntimeLink>,
    /// The samples since the runtime's options were last checked, and those of them whose stacks were cut.
    pub samples: u64,
    pub cut_stacks: u64,
    were_options_checked: bool,
    /// One of the process's stacks has been recorded.
    pub has_run: bool,
    /// A child inherits its parent's opener, so that the files of a process that has already ended can still be read.
    pub opener: Option<Arc<Opener>>,
    /// The opener is known to be this program's own.
    pub has_own_opener: bool,
    /// While this is present, `space` is empty.
    pub dormant: Option<DormantMappings>,
    /// The number of the last interval that has needed its binaries.
    pub last_needed: u64,
    pub is_kernel_thread: bool,
}

impl ProcessImage {
    pub fn new(pid: Pid, opener: Option<Arc<Opener>>) -> Self {
        Self {
            pid,
            ids: NamespaceIds::new(pid),
            size_reports: 0,
            title: None,
            program: Text::default(),
            space: AddressSpace::default(),
            generated: GeneratedCode::default(),
            runtime: None,
            link: None,
            samples: 0,
            cut_stacks: 0,
            were_options_checked: false,
            has_run: false,
            opener,
            has_own_opener: false,
            dormant: None,
            last_needed: 0,
            is_kernel_thread: false,
        }
    }

    pub fn fork(&self, child: Pid) -> Self {
        Self {
            program: self.program.clone(),
            space: self.space.clone(),
            generated: self.generated.forked(),
            runtime: self.runtime,
            link: self.link.as_ref().map(|link| link.for_child(child)),
            were_options_checked: self.were_options_checked,
            has_own_opener: self.has_own_opener,
            dormant: self.dormant.clone(),
            last_needed: self.last_needed,
            is_kernel_thread: self.is_kernel_thread,
            ..Self::new(child, self.opener.as_ref().map(|opener| Arc::new(opener.for_child(child))))
        }
    }

    /// Reads what a dormant process needs from /proc, for itself or for a child that may end before it is woken.
    pub fn list_mappings(&mut self) {
        let pid = self.pid;
        if self.dormant.as_mut().is_some_and(|dormant| dormant.list(pid)) {
            self.opener = Opener::of(pid).ok().map(Arc::new).or(self.opener.take());
            self.is_kernel_thread = proc::stat(pid).is_ok_and(|stat| proc::is_kernel_thread(&stat));
        }
    }

    /// The id by which its runtime knows the thread `tid`.
    pub fn own_tid(&mut self, tid: Tid) -> Tid {
        if self.link.is_some() { self.ids.own(tid) } else { tid }
    }

    /// The state of the process, now that it has this size.
    pub fn state(&mut self, resident: ResidentSize) -> ProcessState {
        // Most programs that set a title do so as they start.
        let is_due = self.size_reports < TITLE_PERIOD || self.size_reports.is_multiple_of(TITLE_PERIOD);
        if is_due || self.title.is_some() {
            // A process that has ended keeps its last title.
            self.title = redact::title_of(self.pid).or(self.title.take());
        }
        self.size_reports = self.size_reports.wrapping_add(1);
        ProcessState { resident, title: self.title.clone() }
    }

    /// Names what its perf map has gained, and says so if its runtime was started without the options it needs.
    pub fn check_runtime(&mut self, out: &mut EventWriter, is_alive: bool) {
        let is_read = self.link.as_ref().is_some_and(RuntimeLink::finds_frames);
        let owner = CodeOwner { pid: self.pid, opener: self.opener.as_ref(), runtime: self.runtime, is_read };
        self.generated.refresh(out, owner);
        if owner.is_read {
            self.generated.wants_names = false;
            return;
        }
        let Some(runtime) = self.runtime.filter(|_| self.samples >= SAMPLES_TO_ADVISE) else { return };
        let evidence = Evidence {
            samples: std::mem::take(&mut self.samples),
            cut_stacks: std::mem::take(&mut self.cut_stacks),
            has_names: self.generated.has_names(),
            // The options of a process that has ended cannot be read.
            is_first_check: !std::mem::replace(&mut self.were_options_checked, true) && is_alive,
        };
        if runtime.lacks_options(self.pid, &evidence) {
            out.notice(runtime.advice());
        }
    }
}
