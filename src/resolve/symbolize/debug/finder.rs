//! Where debug files are looked for. Each is checked to belong to its binary before it is used, and the log says
//! what became of each.
//!
//! A path that a binary names is opened as the target would. The user's own folders are searched
//! only by build id or by a bare file name.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::Debuginfod;
use crate::process::Opener;
use crate::resolve::elf::{Binary, Elf, hex};
use crate::resolve::log_once::log_once;
use crate::sys;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

#[derive(Default)]
pub struct DebugFileFinder {
    /// Absolute paths, from `--debug-dir`.
    pub folders: Vec<PathBuf>,
    pub servers: Option<Debuginfod>,
}

pub struct DebugFile {
    pub elf: Elf,
    pub path: PathBuf,
}

/// A path at which a debug file may be.
enum Candidate {
    /// It is opened in the target's root, with the target's rights.
    InTarget(PathBuf),
    OnHost(PathBuf),
}

impl fmt::Display for Candidate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::InTarget(path) => write!(out, "{} in the target's root", path.display()),
            Self::OnHost(path) => write!(out, "{} in stalltop's root", path.display()),
        }
    }
}

/// Says why a file is not the wanted one.
type Check<'a> = &'a dyn Fn(&Elf) -> Result<(), String>;

impl Candidate {
    fn load(&self, binary: &Binary, check: Check) -> Result<DebugFile, String> {
        let (file, path) = match self {
            Self::InTarget(path) => (binary.opener().ok_or("the binary has no root")?.open(path), path),
            Self::OnHost(path) => (Opener::own().and_then(|opener| opener.open(path)), path),
        };
        let file = file.map_err(|error| sys::describe(&error))?;
        let elf = Elf::load(file).ok_or("it cannot be read as a 64-bit little-endian ELF file")?;
        check(&elf)?;
        Ok(DebugFile { elf, path: path.clone() })
    }

    fn open(self, binary: &Binary, check: Check) -> Option<DebugFile> {
        let result = self.load(binary, check);
        match &result {
            Ok(_) => log_once!(Info, "debug file for {binary}: found {self}"),
            Err(reason) => log_once!(Info, "debug file for {binary}: not {self}: {reason}"),
        }
        result.ok()
    }
}

/// The content of `.gnu_debuglink` or `.gnu_debugaltlink`.
struct Link {
    name: PathBuf,
    /// What follows the name: padding and a checksum, or a build id.
    identity: Vec<u8>,
}

impl Link {
    fn read(elf: &Elf, section: &str) -> Option<Self> {
        let bytes = elf.section(section)?;
        let end = bytes.iter().position(|&byte| byte == 0)?;
        Some(Self { name: OsStr::from_bytes(&bytes[..end]).into(), identity: bytes[end + 1..].to_vec() })
    }
}

fn folder_of(binary: &Binary) -> Option<&Path> {
    binary.found_at.as_ref()?.path.parent()
}

fn check_build_id(elf: &Elf, wanted: &[u8]) -> Result<(), String> {
    if elf.build_id.as_deref() != Some(wanted) {
        let found = elf.build_id.as_deref().map_or("missing".into(), hex);
        return Err(format!("its build id is {found}, not {}", hex(wanted)));
    }
    if !elf.has_dwarf() && elf.extent(".symtab").is_none() && elf.extent(".debug_str").is_none() {
        return Err("it is stripped too".into());
    }
    Ok(())
}

impl DebugFileFinder {
    /// The file name of `path` in each of the user's folders.
    fn in_user_folders(&self, path: &Path) -> Vec<Candidate> {
        let Some(name) = path.file_name() else { return Vec::new() };
        self.folders.iter().map(|folder| Candidate::OnHost(folder.join(name))).collect()
    }

    /// Tries the `.build-id` folders, then `elsewhere`, and then the debuginfod servers.
    fn by_build_id(&self, binary: &Binary, id: &[u8], elsewhere: Vec<Candidate>) -> Option<DebugFile> {
        let name = format!(".build-id/{}/{}.debug", hex(id.get(..1)?), hex(&id[1..]));
        let ours = self.folders.iter().map(|folder| Candidate::OnHost(folder.join(&name)));
        let system_path = Path::new(SYSTEM_FOLDER).join(&name);
        let system = [Candidate::InTarget(system_path.clone()), Candidate::OnHost(system_path)];
        let downloaded = self.servers.iter().filter_map(|servers| servers.fetch(id).map(Candidate::OnHost));
        let mut candidates = ours.chain(system).chain(elsewhere).chain(downloaded);
        candidates.find_map(|candidate| candidate.open(binary, &|elf| check_build_id(elf, id)))
    }

    /// Finds the file with the symbols and DWARF that were stripped from `binary`.
    pub(in crate::resolve) fn debug_file(&self, binary: &Binary) -> Option<DebugFile> {
        let link = Link::read(&binary.elf, ".gnu_debuglink");
        let mut candidates = Vec::new();
        if let Some(Link { name, .. }) = &link {
            candidates = self.in_user_folders(name);
            if let Some(folder) = folder_of(binary) {
                let mirrored = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
                for folder in [folder, &folder.join(".debug"), &mirrored] {
                    candidates.push(Candidate::InTarget(folder.join(name)));
                }
            }
        }
        if let Some(id) = &binary.elf.build_id {
            if let Some(found_at) = &binary.found_at {
                // A copy from before the binary was stripped does as well.
                candidates.extend(self.in_user_folders(&found_at.path));
                candidates.extend(self.in_user_folders(&found_at.path.with_added_extension("debug")));
            }
            return self.by_build_id(binary, id, candidates);
        }
        let Some(link) = link else {
            log_once!(Info, "debug file for {binary}: it has no build id or debug link to find one by");
            return None;
        };
        let crc = u32::from_le_bytes(*link.identity.last_chunk()?);
        let check = |elf: &Elf| {
            if elf.crc() == Some(crc) {
                Ok(())
            } else {
                Err("its checksum is not that in the debug link".into())
            }
        };
        candidates.into_iter().find_map(|candidate| candidate.open(binary, &check))
    }

    /// Finds the dwz file that `debug`, which is at `path`, refers to.
    pub(super) fn supplement(&self, binary: &Binary, debug: &Elf, path: Option<&Path>) -> Option<Elf> {
        let Link { name, identity } = Link::read(debug, ".gnu_debugaltlink")?;
        let beside = path.and_then(Path::parent).map_or(name.clone(), |folder| folder.join(&name));
        let mut candidates = vec![Candidate::InTarget(beside.clone())];
        // Whatever the link names on the host is used only if it has this very build id.
        let is_in_debug_folder =
            beside.starts_with(SYSTEM_FOLDER) || self.folders.iter().any(|folder| beside.starts_with(folder));
        if is_in_debug_folder && !name.components().any(|component| component == Component::ParentDir) {
            candidates.push(Candidate::OnHost(beside));
        }
        candidates.extend(self.in_user_folders(&name));
        Some(self.by_build_id(binary, &identity, candidates)?.elf)
    }

    /// The files that may be the split unit at `path`: there, beside the binary or in the user's folders.
    pub(super) fn split_units<'a>(
        &self,
        binary: &'a Binary,
        path: &Path,
    ) -> impl Iterator<Item = Elf> + use<'a> {
        let mut candidates = vec![Candidate::InTarget(path.into())];
        if let Some((folder, name)) = folder_of(binary).zip(path.file_name()) {
            candidates.push(Candidate::InTarget(folder.join(name)));
        }
        candidates.extend(self.in_user_folders(path));
        candidates.into_iter().filter_map(|candidate| Some(candidate.open(binary, &|_| Ok(()))?.elf))
    }

    /// The files that may be the package of all of `binary`'s split units.
    pub(super) fn packages(&self, binary: &Binary) -> impl Iterator<Item = Elf> {
        binary
            .found_at
            .iter()
            .flat_map(|found_at| self.split_units(binary, &found_at.path.with_added_extension("dwp")))
    }
}
