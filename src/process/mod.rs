//! The profiled processes: finding, launching and ending them, and opening the files they name.
//!
//! May import `model` and `sys`.

mod attach;
pub mod cgroup;
mod launch;
mod members;
mod opener;
mod output;
mod pipes;
pub mod proc;
pub mod redact;
mod sockets;
mod supervisor;
mod table;

pub use attach::{ProcessLister, ProcessRow, check_attachable, find_by_name};
pub use launch::{Launch, Launched, Prepared, confine};
pub use members::MemberScanner;
pub use opener::{FileMetadata, Opener, TargetFile, serve_as_file_helper, stalled_mounts};
pub use output::{Output, OutputLines, metrics};
pub use pipes::other_end_of_pipe;
pub use sockets::{Protocol, SocketRole, Sockets, backends, socket_roles};
pub use supervisor::{Cleanup, CommandEnd, ExpectedFiles, Supervisor, TerminalAccess, serve_as_supervisor};
pub use table::{Arrival, Change, ProcessTable};
