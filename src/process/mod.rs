//! The profiled processes: finding, listing, launching and ending them, and opening the files they name.
//!
//! May import `model` and `sys`.

mod attach;
pub mod cgroup;
mod launch;
pub mod machine;
mod members;
mod opener;
mod output;
mod pipes;
pub mod proc;
pub mod redact;
pub mod schedstat;
mod selector;
mod sockets;
mod supervisor;
mod table;

pub use attach::{NameSearch, check_attachable};
pub use launch::{Launch, Launched, Prepared, confine};
pub use members::MemberScanner;
pub use opener::{FileMetadata, Opener, TargetFile, serve_as_file_helper, stalled_mounts};
pub use output::{Output, OutputLines, metrics};
pub use pipes::other_end_of_pipe;
pub use selector::Selector;
pub use sockets::{Protocol, SocketRole, Sockets, backends, socket_roles};
pub use supervisor::{Cleanup, CommandEnd, ExpectedFiles, Supervisor, TerminalAccess, serve_as_supervisor};
pub use table::{Arrival, Change, ProcessTable};
