//! The snapshots at hand: saving one, listing them, and changing a label.

use std::fs;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::about::About;
use super::{
    ABOUT, Error, MAGIC, REQUIRED, UNREADABLE, VERSION, read_header, read_section, unpack, write,
    write_section,
};
use crate::formats::{Destination, Entry, shown};
use crate::model::{Meta, Recording};

const EXTENSION: &str = "stall";
const MAX_LISTED: usize = 500;

/// Saves `NAME-TIME.stall` in the working directory or, if that fails, somewhere that works.
pub fn save_new(recording: &Recording) -> Result<PathBuf> {
    Destination::write_anywhere(&recording.meta.name, EXTENSION, &|out| write(recording, out))
}

/// The JSON of the first section, which describes the rest.
fn description(input: &mut dyn Read) -> Result<Vec<u8>, Error> {
    read_header(input)?;
    match read_section(input)? {
        (ABOUT, _, body) => unpack(&body),
        _ => Err(Error::Damaged("a section is missing")),
    }
}

/// What a snapshot says about itself, without the rest of it being read.
pub struct Card {
    pub path: PathBuf,
    /// Or why it cannot be read.
    pub meta: Result<Arc<Meta>, String>,
}

impl Card {
    fn of(path: PathBuf) -> Self {
        let read = || {
            let mut file = Entry::find(&path)?.open_regular()?;
            let about: About = serde_json::from_slice(&description(&mut file)?).map_err(|_| UNREADABLE)?;
            Ok(about.restore().meta)
        };
        Self { meta: read().map_err(|error: Error| error.to_string()), path }
    }
}

/// Those in the working directory and those that were `saved` elsewhere, newest first, but for the one that is `shown`.
pub fn at_hand(saved: &[PathBuf], shown: Option<&Path>) -> Vec<Card> {
    let here =
        fs::read_dir(".").into_iter().flatten().flatten().map(|entry| PathBuf::from(entry.file_name()));
    let paths = here
        .filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
        .chain(saved.iter().cloned());
    let dated =
        |path: PathBuf| Some((path.metadata().ok().filter(fs::Metadata::is_file)?.modified().ok()?, path));
    let shown = shown.and_then(|path| path.canonicalize().ok());
    let mut found = Vec::from_iter(paths.filter(|path| path.canonicalize().ok() != shown).filter_map(dated));
    found.sort();
    found.dedup();
    found.into_iter().rev().take(MAX_LISTED).map(|(_, path)| Card::of(path)).collect()
}

/// Gives a snapshot another label and note. All else stays as it is, also what this version does not know.
pub fn annotate(path: &Path, label: &str, note: &str) -> Result<()> {
    let read = || {
        let entry = Entry::find(path)?;
        let (mut input, mut rest) = (BufReader::new(entry.open_regular()?), Vec::new());
        let about: Value = serde_json::from_slice(&description(&mut input)?)
            .ok()
            .filter(Value::is_object)
            .ok_or(UNREADABLE)?;
        input.read_to_end(&mut rest)?;
        Ok((entry, about, rest))
    };
    let (entry, mut about, rest) =
        read().map_err(|error: Error| anyhow!("cannot read {}: {error}", shown(path)))?;
    (about["label"], about["note"]) = (label.into(), note.into());
    // It keeps its place in the list, and whoever could read it still can.
    Destination::rewrite(path, &entry, &|out| {
        out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        write_section(out, ABOUT, REQUIRED, about.to_string().as_bytes())?;
        out.write_all(&rest)
    })
}
