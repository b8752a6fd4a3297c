//! Writes a file whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use tempfile::NamedTempFile;

use super::shown;
use crate::sys::{self, users::Identity};

/// A path that was writable when this was made.
pub struct Destination {
    path: PathBuf,
    /// A device or a pipe, which is written to and must never be replaced.
    stream: Option<File>,
}

fn failure(path: &Path, error: &io::Error) -> anyhow::Error {
    let remedy = if error.kind() == io::ErrorKind::StorageFull { "free some space, or " } else { "" };
    anyhow!("cannot write {}: {}; {remedy}choose another path with -o", shown(path), sys::describe(error))
}

/// Readable by its owner alone, who under sudo is the user who ran it.
fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let create = |path: &Path| {
        std::os::unix::fs::OpenOptionsExt::mode(File::options().write(true).create_new(true), 0o600)
            .open(path)
    };
    let draft = tempfile::Builder::new().prefix(".stalltop-").make_in(folder, create)?;
    if let Some(user) = Identity::behind_sudo() {
        // Some file systems have no owners, and the file is worth more than its owner.
        let _ = fchown(draft.as_file(), Some(user.uid.as_raw()), Some(user.gid.as_raw()));
    }
    Ok(draft)
}

type Content<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

fn fill(file: &File, content: Content) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    content(&mut out)?;
    out.flush()
}

fn finished_draft(path: &Path, content: Content) -> io::Result<NamedTempFile> {
    let draft = draft_beside(path)?;
    fill(draft.as_file(), content)?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

impl Destination {
    pub fn check(path: &Path) -> Result<Self> {
        let check = || match fs::metadata(path) {
            Ok(found) if !found.is_file() => File::options().write(true).open(path).map(Some),
            // Renaming would replace a file that its owner has protected.
            Ok(_) => File::options().write(true).open(path).and_then(|_| draft_beside(path)).map(|_| None),
            Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                Err(io::ErrorKind::IsADirectory.into())
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            Err(_) => draft_beside(path).map(|_| None),
        };
        let stream = check().map_err(|error| failure(path, &error))?;
        // A link, such as /dev/stdout, stays a link.
        Ok(Self {
            path: if path.is_symlink() { path.canonicalize().unwrap_or(path.into()) } else { path.into() },
            stream,
        })
    }

    pub fn is_stream(&self) -> bool {
        self.stream.is_some()
    }

    /// An earlier file stays as it is unless the new one is complete.
    pub fn write(&self, content: Content) -> Result<()> {
        let written = match &self.stream {
            Some(stream) => fill(stream, content),
            None => finished_draft(&self.path, content)
                .and_then(|draft| Ok(draft.persist(&self.path).map(drop)?)),
        };
        written.map_err(|error| failure(&self.path, &error))
    }

    /// Writes `NAME-TIME.EXTENSION` in the working directory or, if that fails, somewhere that works.
    pub fn write_anywhere(name: &str, extension: &str, content: Content) -> Result<PathBuf> {
        // A process name may hold anything, `../` included.
        let safe = |c: char| if c.is_ascii_alphanumeric() || "_-.".contains(c) { c } else { '_' };
        let name: String = name.chars().take(40).map(safe).collect();
        let name =
            Some(name.trim_start_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("stalltop");
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        let folders = [Some(PathBuf::new()), std::env::home_dir(), Some(std::env::temp_dir())];
        Self::write_new(
            &Vec::from_iter(folders.into_iter().flatten()),
            &format!("{name}-{time}"),
            extension,
            content,
        )
    }

    /// Writes `STEM.EXTENSION` into the first of `folders` that takes it, with a number added to
    /// the stem if that name is taken.
    fn write_new(folders: &[PathBuf], stem: &str, extension: &str, content: Content) -> Result<PathBuf> {
        let write = |folder: &PathBuf| {
            let mut draft = finished_draft(&folder.join(stem), content)?;
            for number in 1.. {
                let suffix = if number == 1 { String::new() } else { format!("-{number}") };
                let path = folder.join(format!("{stem}{suffix}.{extension}"));
                match draft.persist_noclobber(&path) {
                    Ok(_) => return Ok(path),
                    Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => draft = taken.file,
                    Err(failed) => return Err(failed.error),
                }
            }
            Err(io::ErrorKind::AlreadyExists.into())
        };
        let mut first_error = None;
        for folder in folders {
            match write(folder) {
                Ok(path) => return Ok(path),
                Err(error) => first_error = first_error.or(Some(sys::describe(&error))),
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
    use std::os::unix::fs::PermissionsExt;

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
    fn a_new_file_replaces_nothing_and_finds_a_folder_that_works() {
        let folder = tempfile::tempdir().unwrap();
        let folders = [folder.path().join("missing"), folder.path().to_owned()];
        let save = || Destination::write_new(&folders, "run", "stall", &|out| out.write_all(b"x")).unwrap();
        assert_eq!([save(), save()], ["run.stall", "run-2.stall"].map(|name| folder.path().join(name)));
    }
}
