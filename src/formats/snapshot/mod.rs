//! The `.stall` file, which holds a whole recording. `docs/snapshots.md` gives the layout.
//!
//! `encode` turns a recording into the records of `schema`, and `decode` checks them and builds the recording again.
//! `version1` turns a file of 0.1.0 into the same records. May import `model`, `sys` and `formats::destination`.

mod capped_folder;
mod catalog;
mod decode;
mod encode;
mod enums;
mod error;
mod framing;
mod limits;
mod records;
// One line for each field reads like a `.proto` file.
#[rustfmt::skip]
mod schema;
#[cfg(test)]
mod tests;
mod version1;

use std::io::{self, Read, Write};
use std::sync::Arc;

pub use self::capped_folder::CappedFolder;
pub use self::catalog::{SnapshotInfo, annotate, list, list_folder, save_new};
use self::decode::Decoder;
pub use self::error::Error;
use self::error::MISSING_SECTION;
use self::framing::{CODE, END, MAGIC, META, REQUIRED, Section, Sections, TABLES, TIMELINE, Version};
use self::limits::MemoryBudget;
use self::records::CheckedWriter;
use crate::model::{Meta, Recording};

/// Whether a file that starts with `head` is a snapshot, or one that was cut short within its first bytes.
pub fn is_one(head: &[u8]) -> bool {
    head.starts_with(MAGIC) || MAGIC.starts_with(head)
}

pub fn write(recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
    framing::write_header(out, Version::Two)?;
    let mut budget = MemoryBudget::default();
    let mut section = |tag, encode: &dyn Fn(&mut CheckedWriter) -> io::Result<()>| {
        framing::write_section(out, tag, REQUIRED, |out| encode(&mut CheckedWriter::new(out, &mut budget)))
    };
    section(META, &|out| encode::description(&recording.meta, out))?;
    section(TABLES, &|out| encode::tables(recording, out))?;
    section(TIMELINE, &|out| encode::timeline(recording, out))?;
    section(CODE, &|out| encode::code(&recording.listings, out))?;
    framing::write_section(out, END, REQUIRED, |_| Ok(()))
}

pub fn read(input: &mut dyn Read) -> Result<Recording, Error> {
    let version = framing::read_header(input)?;
    let sections = Sections::read(input)?;
    let mut decoder = Decoder::default();
    match version {
        Version::One => version1::migrate(&sections, &mut decoder)?,
        Version::Two => {
            for tag in [META, TABLES, TIMELINE, CODE] {
                decoder.add_section(&sections.unpack(tag)?)?;
            }
        }
    }
    decoder.finish()
}

/// The header and the first section of a file, which can be read and replaced without touching the rest.
struct Description {
    version: Version,
    content: Vec<u8>,
}

impl Description {
    fn read(input: &mut dyn Read) -> Result<Self, Error> {
        let version = framing::read_header(input)?;
        let section = Section::read(input)?;
        if section.tag != META {
            return Err(MISSING_SECTION);
        }
        Ok(Self { version, content: section.unpack()? })
    }

    fn meta(&self) -> Result<Arc<Meta>, Error> {
        let mut decoder = Decoder::default();
        match self.version {
            Version::One => version1::migrate_description(&self.content, &mut decoder)?,
            Version::Two => decoder.add_section(&self.content)?,
        }
        Ok(decoder.finish()?.meta)
    }

    fn relabel(&mut self, label: &str, note: &str) -> Result<(), Error> {
        self.content = match self.version {
            Version::One => version1::relabel(&self.content, label, note)?,
            Version::Two => records::relabel(&self.content, label, note)?,
        };
        Ok(())
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        framing::write_header(out, self.version)?;
        framing::write_section(out, META, REQUIRED, |out| out.write_all(&self.content))
    }
}
