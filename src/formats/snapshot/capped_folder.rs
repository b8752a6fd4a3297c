//! The folder that `stalltop watch` saves to. It keeps the snapshots of one target below a size, by removing the oldest.
//!
//! A file counts as one of those only if it has the name that `watch` gives, and a trigger inside. A snapshot that the
//! user has renamed therefore stays.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use regex_lite::Regex;

use super::catalog::{EXTENSION, read_meta};
use crate::formats::destination::{compact_time, safe_file_name};
use crate::formats::{Destination, Folder, shown};
use crate::model::Format;
use crate::sys;

/// A file takes a whole number of these on the disk.
const BLOCK_BYTES: u64 = 4096;

pub struct CappedFolder {
    path: PathBuf,
    /// What the names of the files begin with.
    prefix: String,
    own_names: Regex,
    max_bytes: u64,
}

fn open_or_create(path: &Path) -> io::Result<Folder> {
    match Folder::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Folder::create(path),
        opened => opened,
    }
}

impl CappedFolder {
    /// Makes the folder if it is missing, and fails if it cannot be written.
    pub fn open(path: &Path, target: &str, max_bytes: u64) -> Result<Self> {
        // A disk that is full now may have room by the time of the first trigger.
        if let Err(error) = open_or_create(path).and_then(|folder| Destination::check_folder(&folder))
            && error.kind() != ErrorKind::StorageFull
        {
            bail!(
                "cannot write to {}: {}; choose another folder with -o",
                shown(path),
                sys::describe(&error)
            );
        }
        let prefix = safe_file_name(target);
        let pattern =
            format!(r"^{}-\d{{8}}T\d{{6}}Z-[a-z0-9]+(-\d+)?\.{EXTENSION}$", regex_lite::escape(&prefix));
        Ok(Self { path: path.into(), prefix, own_names: Regex::new(&pattern)?, max_bytes })
    }

    /// Saves an encoded snapshot. `time` is that of its trigger in RFC 3339, and `kind` is a word for that trigger.
    pub fn save(&self, snapshot: &[u8], time: &str, kind: &str) -> Result<PathBuf> {
        let stem = format!("{}-{}-{kind}", self.prefix, compact_time(time));
        let write = || {
            let folder = open_or_create(&self.path)?;
            self.make_room(&folder, (snapshot.len() as u64).next_multiple_of(BLOCK_BYTES))?;
            Destination::write_in(&folder, &stem, EXTENSION, &|out| out.write_all(snapshot))
        };
        write().map_err(|error| anyhow!("cannot write to {}: {}", shown(&self.path), sys::describe(&error)))
    }

    /// Whether the cap allows a snapshot of this size at all.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        if (bytes as u64).next_multiple_of(BLOCK_BYTES) > self.max_bytes {
            bail!(
                "the snapshot takes {}; raise --max-disk, or lower --keep",
                Format::Bytes.show(bytes as f64)
            );
        }
        Ok(())
    }

    fn make_room(&self, folder: &Folder, needed: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder.pinned())?.flatten() {
            let name = entry.file_name().into_string().ok().filter(|name| self.own_names.is_match(name));
            if let Some(name) = name
                && let Some(about) = entry.metadata().ok().filter(fs::Metadata::is_file)
            {
                files.push((name, about.len().next_multiple_of(BLOCK_BYTES)));
            }
        }
        // The names differ first in their times.
        files.sort();
        let mut total = needed + files.iter().map(|(_, bytes)| bytes).sum::<u64>();
        for (name, bytes) in files {
            if total <= self.max_bytes {
                break;
            }
            let path = folder.pinned().join(&name);
            if read_meta(&path).is_ok_and(|meta| meta.trigger.is_some()) {
                fs::remove_file(&path)?;
                log::info!("removed {name}, to stay within --max-disk");
            }
            total -= bytes;
        }
        Ok(())
    }
}
