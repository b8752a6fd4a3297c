//! Writes a file atomically: it is either complete or not changed at all.

mod folder;

use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::NamedTempFile;

pub use self::folder::{Entry, Folder};
use super::shown;
use crate::sys;

/// An output path that was checked to be writable.
pub struct Destination {
    path: PathBuf,
    sink: Sink,
}

enum Sink {
    /// A name in a folder. Each write creates a new file and renames it to that name.
    File(Entry),
    /// A device or a pipe, which is written to and must never be replaced.
    Stream(File),
}

fn failure(path: &Path, error: &io::Error) -> anyhow::Error {
    let remedy = if error.kind() == io::ErrorKind::StorageFull { "free some space, or " } else { "" };
    anyhow!("cannot write {}: {}; {remedy}choose another path with -o", shown(path), sys::describe(error))
}

/// Creates a temporary file that only its owner can read. Under sudo, the owner is the user who ran sudo.
fn temporary_in(folder: &Folder) -> io::Result<NamedTempFile> {
    let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
    let temporary = tempfile::Builder::new().prefix(".stalltop-").make_in(folder.pinned(), create)?;
    folder::chown_to_sudo_user(temporary.as_file());
    Ok(temporary)
}

type Content<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

fn fill(file: &File, content: Content) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    content(&mut out)?;
    out.flush()
}

fn filled_temporary(folder: &Folder, content: Content) -> io::Result<NamedTempFile> {
    let temporary = temporary_in(folder)?;
    fill(temporary.as_file(), content)?;
    temporary.as_file().sync_all()?;
    Ok(temporary)
}

/// Replaces `entry` with a new file, which takes the owner, mode and modification time of `like` if that is given.
fn replace(entry: &Entry, content: Content, like: Option<&Metadata>) -> io::Result<()> {
    let temporary = filled_temporary(&entry.folder, content)?;
    if let Some(like) = like {
        // Each attribute is kept only where that is allowed: only root can give a file away.
        let file = temporary.as_file();
        for (attribute, result) in [
            ("modification time", like.modified().and_then(|time| file.set_modified(time))),
            ("mode", file.set_permissions(Permissions::from_mode(like.mode() & 0o777))),
            ("owner", fchown(file, Some(like.uid()), Some(like.gid()))),
        ] {
            if let Err(error) = result {
                log::warn!("cannot keep the {attribute} of {}: {error}", shown(entry.name.as_ref()));
            }
        }
    }
    Ok(temporary.persist(entry.folder.pinned().join(&entry.name)).map(drop)?)
}

/// A process name may hold anything, `../` included.
pub(super) fn safe_file_name(name: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || "_-.".contains(c) { c } else { '_' };
    let name: String = name.chars().take(40).map(safe).collect();
    Some(name.trim_start_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("stalltop").into()
}

/// A time in RFC 3339, as a part of a file's name.
pub(super) fn compact_time(time: &str) -> String {
    time.replace(['-', ':'], "")
}

impl Destination {
    pub fn check(path: &Path) -> Result<Self> {
        let check = || {
            let entry = Entry::find(path)?;
            if let Some(found) = entry.existing.as_ref().map(File::metadata).transpose()? {
                // A rename would replace even a write-protected file, so check that the file can be opened for
                // writing.
                let opened = entry.open(File::options().write(true))?;
                if !found.is_file() || found.nlink() == 0 {
                    return Ok(Sink::Stream(opened));
                }
            }
            if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            temporary_in(&entry.folder)?;
            Ok(Sink::File(Entry { existing: None, ..entry }))
        };
        Ok(Self { path: path.into(), sink: check().map_err(|error| failure(path, &error))? })
    }

    pub fn standard_output() -> io::Result<Self> {
        let stream = io::stdout().as_fd().try_clone_to_owned()?.into();
        Ok(Self { path: "standard output".into(), sink: Sink::Stream(stream) })
    }

    pub fn is_stream(&self) -> bool {
        matches!(self.sink, Sink::Stream(_))
    }

    /// Whether this is a pipe or a socket whose reader has gone, as when an ssh connection has ended.
    pub fn is_abandoned(&self) -> bool {
        let Sink::Stream(stream) = &self.sink else { return false };
        let mut polled = [PollFd::new(stream, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
    }

    /// Writes `content`. An existing file is replaced only once the new one is complete.
    pub fn write(&self, content: Content) -> Result<()> {
        let written = match &self.sink {
            Sink::Stream(stream) => fill(stream, content),
            // A launched build may remove the folder and make it anew.
            Sink::File(entry) if entry.folder.is_removed() => {
                Entry::find(&self.path).and_then(|entry| replace(&entry, content, None))
            }
            Sink::File(entry) => replace(entry, content, None),
        };
        written.map_err(|error| failure(&self.path, &error))
    }

    /// Replaces the file that `entry` has found at `path`, and keeps its owner, mode and time.
    pub fn rewrite(path: &Path, entry: &Entry, content: Content) -> Result<()> {
        let rewrite = || {
            let before = entry.open(File::options().write(true))?.metadata()?;
            replace(entry, content, Some(&before))
        };
        rewrite().map_err(|error| failure(path, &error))
    }

    /// Writes `NAME-TIME.EXTENSION` in the working directory or, if that fails, in the home or temporary directory.
    pub fn write_anywhere(name: &str, extension: &str, content: Content) -> Result<PathBuf> {
        let name = safe_file_name(name);
        let time = compact_time(&humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
        let folders = [Some(PathBuf::new()), std::env::home_dir(), Some(std::env::temp_dir())];
        Self::write_new(
            &Vec::from_iter(folders.into_iter().flatten()),
            &format!("{name}-{time}"),
            extension,
            content,
        )
    }

    /// Fails if no file can be made in `folder`.
    pub(super) fn check_folder(folder: &Folder) -> io::Result<()> {
        temporary_in(folder).map(drop)
    }

    /// Writes `STEM.EXTENSION` into `folder`, with a number added to the stem if that name is taken.
    pub(super) fn write_in(
        folder: &Folder,
        stem: &str,
        extension: &str,
        content: Content,
    ) -> io::Result<PathBuf> {
        let mut temporary = filled_temporary(folder, content)?;
        for number in 1.. {
            let suffix = if number == 1 { String::new() } else { format!("-{number}") };
            let name = format!("{stem}{suffix}.{extension}");
            match temporary.persist_noclobber(folder.pinned().join(&name)) {
                Ok(_) => return Ok(folder.path.join(name)),
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => temporary = taken.file,
                Err(failed) => return Err(failed.error),
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }

    /// Writes a new file into the first of `folders` that takes it.
    fn write_new(folders: &[PathBuf], stem: &str, extension: &str, content: Content) -> Result<PathBuf> {
        let write = |folder: &PathBuf| Self::write_in(&Folder::open(folder)?, stem, extension, content);
        let mut first_error = None;
        for folder in folders {
            match write(folder) {
                Ok(path) => return Ok(path),
                Err(error) => {
                    log::warn!("cannot save {stem}.{extension} in \"{}\": {error}", shown(folder));
                    first_error.get_or_insert_with(|| sys::describe(&error));
                }
            }
        }
        Err(anyhow!(
            "cannot save {stem}.{extension}: {}; free some space or set TMPDIR",
            first_error.unwrap_or_default()
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_failed_write_keeps_the_earlier_file_and_leaves_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.stall");
        let destination = Destination::check(&path).unwrap();
        destination.write(&|out| out.write_all(b"first")).unwrap();
        let error = destination
            .write(&|out| out.write_all(b"second").and(Err(io::ErrorKind::StorageFull.into())))
            .unwrap_err();
        assert!(error.to_string().starts_with("cannot write"));
        assert_eq!(fs::read(&path).unwrap(), b"first");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_that_appears_later_is_replaced_and_a_folder_that_is_made_anew_is_found() {
        let top = tempfile::tempdir().unwrap();
        let [folder, path, victim] = ["out", "out/run.stall", "victim"].map(|name| top.path().join(name));
        fs::create_dir(&folder).unwrap();
        fs::write(&victim, "precious").unwrap();
        let destination = Destination::check(&path).unwrap();
        symlink(&victim, &path).unwrap();
        destination.write(&|out| out.write_all(b"first")).unwrap();
        assert_eq!([&path, &victim].map(|path| fs::read_to_string(path).unwrap()), ["first", "precious"]);

        fs::remove_dir_all(&folder).unwrap();
        fs::create_dir(&folder).unwrap();
        destination.write(&|out| out.write_all(b"second")).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"second");
    }

    #[test]
    fn a_rewrite_changes_only_the_file_that_was_found() {
        let top = tempfile::tempdir().unwrap();
        let [path, victim] = ["run.stall", "victim"].map(|name| top.path().join(name));
        for (file, mode) in [(&path, 0o644), (&victim, 0o600)] {
            fs::write(file, "old").unwrap();
            fs::set_permissions(file, Permissions::from_mode(mode)).unwrap();
        }
        let entry = Entry::find(&path).unwrap();
        fs::remove_file(&path).unwrap();
        symlink(&victim, &path).unwrap();
        Destination::rewrite(&path, &entry, &|out| out.write_all(b"new")).unwrap();
        let state = |file| (fs::read(file).unwrap(), fs::symlink_metadata(file).unwrap().mode() & 0o777);
        assert_eq!([&path, &victim].map(state), [(b"new".into(), 0o644), (b"old".into(), 0o600)]);
    }

    #[test]
    fn a_new_file_replaces_nothing_and_finds_a_folder_that_works() {
        let folder = tempfile::tempdir().unwrap();
        let folders = [folder.path().join("missing"), folder.path().to_owned()];
        let save = || Destination::write_new(&folders, "run", "stall", &|out| out.write_all(b"x")).unwrap();
        assert_eq!([save(), save()], ["run.stall", "run-2.stall"].map(|name| folder.path().join(name)));
    }
}
