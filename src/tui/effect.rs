//! The work that an input asks for outside of the state, such as I/O. `run` carries it out.

use std::path::PathBuf;
use std::sync::Arc;

use crate::model::Recording;
use crate::session::Command;

pub enum Effect {
    Quit,
    /// Go back to the list that this screen was opened from.
    Return,
    Repaint,
    Send(Command),
    AllowMapRequests,
    Save(Arc<Recording>),
    Open(PathBuf),
    /// List the snapshots that are available. If `quick` is set and there is only one, open it instead.
    List {
        quick: bool,
    },
    /// Give a snapshot a label and a note, and list the snapshots again.
    Annotate(PathBuf, [String; 2]),
    /// Write a file, and report its path.
    Export(Box<dyn FnOnce() -> anyhow::Result<PathBuf> + Send>),
    Copy(String),
    /// Send keys to the launched command's terminal.
    Type(String),
}
