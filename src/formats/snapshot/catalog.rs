//! Snapshots as files: saving one, listing those nearby, and changing a label.

use std::cmp::Reverse;
use std::fs;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, anyhow};

use super::{Description, Error, write};
use crate::formats::{Destination, Entry, shown};
use crate::model::{Meta, Recording};

pub(super) const EXTENSION: &str = "stall";
const MAX_LISTED: usize = 500;

/// Saves `NAME-TIME.stall` in the working directory or, if that fails, in the home or the temporary directory.
pub fn save_new(recording: &Recording) -> Result<PathBuf> {
    Destination::write_anywhere(&recording.meta.name, EXTENSION, &|out| write(recording, out))
}

/// What a snapshot's first section says about it.
pub struct SnapshotInfo {
    pub path: PathBuf,
    /// The error says why the file cannot be read.
    pub meta: Result<Arc<Meta>, String>,
}

pub(super) fn read_meta(path: &Path) -> Result<Arc<Meta>, Error> {
    let mut file = Entry::find(path)?.open_regular()?;
    Description::read(&mut file)?.meta()
}

/// The file names of the snapshots in `folder`.
fn names_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder)?.flatten().map(|entry| PathBuf::from(entry.file_name()));
    Ok(names.filter(|name| name.extension().is_some_and(|extension| extension == EXTENSION)).collect())
}

fn in_working_directory() -> Vec<PathBuf> {
    names_in(".".as_ref())
        .inspect_err(|error| log::warn!("cannot list the snapshots in the working directory: {error}"))
        .unwrap_or_default()
}

impl SnapshotInfo {
    fn read(path: PathBuf) -> Self {
        Self { meta: read_meta(&path).map_err(|error| error.to_string()), path }
    }

    /// When its trigger fired, or else when its recording began, in seconds since the Unix epoch.
    fn time(&self) -> Option<u64> {
        let meta = self.meta.as_ref().ok()?;
        Some(
            meta.started
                .saturating_add(meta.trigger.as_ref().map_or(0, |it| it.time.seconds().round() as u64)),
        )
    }
}

/// Lists all snapshots in `folder`, newest first.
pub fn list_folder(folder: &Path) -> io::Result<Vec<SnapshotInfo>> {
    let mut snapshots =
        Vec::from_iter(names_in(folder)?.into_iter().map(|name| SnapshotInfo::read(folder.join(name))));
    snapshots.sort_by_cached_key(|info| Reverse((info.time(), info.path.clone())));
    Ok(snapshots)
}

/// Gives `None` unless `path` leads to a regular file.
fn modified(path: &Path) -> Option<SystemTime> {
    let metadata =
        path.metadata().inspect_err(|error| log::warn!("cannot list {}: {error}", shown(path))).ok()?;
    metadata.modified().ok().filter(|_| metadata.is_file())
}

/// Lists the snapshots in the working directory and those that were `saved` elsewhere, newest first.
/// The one that is `open` on the screen is left out.
pub fn list(saved: &[PathBuf], open: Option<&Path>) -> Vec<SnapshotInfo> {
    let open = open.and_then(|path| path.canonicalize().ok());
    let paths = in_working_directory().into_iter().chain(saved.iter().cloned());
    let others = paths.filter(|path| path.canonicalize().ok() != open);
    let mut dated = Vec::from_iter(others.filter_map(|path| Some((modified(&path)?, path))));
    dated.sort();
    dated.dedup();
    let newest = dated.into_iter().rev().take(MAX_LISTED);
    newest.map(|(_, path)| SnapshotInfo::read(path)).collect()
}

/// Gives a snapshot another label and note. The file keeps its version and everything else, including the sections and
/// fields that this release does not know.
pub fn annotate(path: &Path, label: &str, note: &str) -> Result<()> {
    let mut rest = Vec::new();
    let mut read = || {
        let entry = Entry::find(path)?;
        let mut input = BufReader::new(entry.open_regular()?);
        let mut description = Description::read(&mut input)?;
        description.relabel(label, note)?;
        input.read_to_end(&mut rest)?;
        Ok((entry, description))
    };
    let (entry, description) =
        read().map_err(|error: Error| anyhow!("cannot read {}: {error}", shown(path)))?;
    // The file keeps its place in the list, and whoever could read it still can.
    Destination::rewrite(path, &entry, &|out| {
        description.write(out)?;
        out.write_all(&rest)
    })
}
