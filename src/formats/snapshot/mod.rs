//! The `.stall` file: a header, then compressed and checksummed sections. `docs/snapshots.md`
//! gives the layout.

mod about;
mod code;
mod tables;
mod timeline;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, fs};

use super::Destination;
use crate::model::Recording;

const MAGIC: &[u8; 8] = b"STALLTOP";
const VERSION: u32 = 1;
const EXTENSION: &str = "stall";
/// A reader that does not know such a section must refuse the file instead of skipping it.
const REQUIRED: u32 = 1;
const COMPRESSION_LEVEL: i32 = 3;
/// Of a section, both as stored and unpacked. A recording's bounds keep it far below this.
const MAX_SECTION_BYTES: u64 = 1 << 30;

type Tag = [u8; 4];
const ABOUT: Tag = *b"META";
const TABLES: Tag = *b"TABL";
const TIMELINE: Tag = *b"TIME";
const CODE: Tag = *b"CODE";
const END: Tag = *b"END.";

#[derive(Debug)]
pub enum Error {
    Io(io::Error),
    NotASnapshot,
    Newer,
    Cut,
    Damaged(&'static str),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => write!(f, "{}; check the path", crate::sys::describe(error)),
            Self::NotASnapshot => write!(f, "it is not a stalltop snapshot; make one with stalltop record"),
            Self::Newer => write!(f, "it comes from a newer stalltop; upgrade to open it"),
            Self::Cut => write!(f, "the snapshot is cut short; copy or record it again"),
            Self::Damaged(what) => write!(f, "the snapshot is damaged ({what}); copy or record it again"),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Cut } else { Self::Io(error) }
    }
}

fn checksum(head: &[u8], body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(head);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

fn write_section(out: &mut dyn Write, tag: Tag, flags: u32, content: &[u8]) -> io::Result<()> {
    let body = zstd::bulk::compress(content, COMPRESSION_LEVEL)?;
    let head = [&tag[..], &flags.to_le_bytes(), &(body.len() as u64).to_le_bytes()].concat();
    [&head[..], &body, &checksum(&head, &body)].iter().try_for_each(|part| out.write_all(part))
}

pub fn write(recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    write_section(out, ABOUT, REQUIRED, &serde_json::to_vec(&about::About::of(recording))?)?;
    write_section(
        out,
        TABLES,
        REQUIRED,
        &postcard::to_stdvec(&tables::Tables::of(recording)).map_err(io::Error::other)?,
    )?;
    write_section(
        out,
        TIMELINE,
        REQUIRED,
        &postcard::to_stdvec(&timeline::Timeline::of(recording)).map_err(io::Error::other)?,
    )?;
    write_section(
        out,
        CODE,
        REQUIRED,
        &postcard::to_stdvec(&code::Code::of(recording)).map_err(io::Error::other)?,
    )?;
    write_section(out, END, REQUIRED, &[])
}

fn read_array<const N: usize>(input: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// The sections that this version knows, still compressed.
fn read_sections(input: &mut dyn Read) -> Result<BTreeMap<Tag, Vec<u8>>, Error> {
    let mut sections = BTreeMap::new();
    while !sections.contains_key(&END) {
        let (tag, flags, length): (Tag, _, _) = (read_array(input)?, read_array(input)?, read_array(input)?);
        if u64::from_le_bytes(length) > MAX_SECTION_BYTES {
            return Err(Error::Damaged("a section is too long"));
        }
        let mut body = Vec::new();
        input.take(u64::from_le_bytes(length)).read_to_end(&mut body)?;
        if read_array(input)? != checksum(&[&tag[..], &flags, &length].concat(), &body) {
            return Err(Error::Damaged("a checksum does not match"));
        }
        if [ABOUT, TABLES, TIMELINE, CODE, END].contains(&tag) {
            sections.insert(tag, body);
        } else if u32::from_le_bytes(flags) & REQUIRED != 0 {
            return Err(Error::Newer);
        }
    }
    Ok(sections)
}

pub fn read(input: &mut dyn Read) -> Result<Recording, Error> {
    match read_array(input).map_err(Error::from) {
        Ok(magic) if magic == *MAGIC => {}
        Ok(_) | Err(Error::Cut) => return Err(Error::NotASnapshot),
        Err(error) => return Err(error),
    }
    match u32::from_le_bytes(read_array(input)?) {
        0 => return Err(Error::Damaged("it has no version")),
        VERSION => {}
        _ => return Err(Error::Newer),
    }
    let sections = read_sections(input)?;
    let unpack = |tag: Tag| {
        let mut content = Vec::new();
        let body = sections.get(&tag).ok_or(Error::Damaged("a section is missing"))?;
        let unpacked = zstd::Decoder::new(&body[..])
            .and_then(|decoder| decoder.take(MAX_SECTION_BYTES).read_to_end(&mut content));
        unpacked.map(|_| content).map_err(|_| Error::Damaged("a section does not unpack"))
    };
    const UNREADABLE: Error = Error::Damaged("a section does not parse");
    let about: about::About = serde_json::from_slice(&unpack(ABOUT)?).map_err(|_| UNREADABLE)?;
    let tables: tables::Tables = postcard::from_bytes(&unpack(TABLES)?).map_err(|_| UNREADABLE)?;
    let timeline: timeline::Timeline = postcard::from_bytes(&unpack(TIMELINE)?).map_err(|_| UNREADABLE)?;
    let code: code::Code = postcard::from_bytes(&unpack(CODE)?).map_err(|_| UNREADABLE)?;
    let mut recording = about.restore();
    tables.restore(&mut recording).ok_or(Error::Damaged("its tables contradict each other"))?;
    timeline.restore(&mut recording).ok_or(Error::Damaged("its timeline contradicts its tables"))?;
    code.restore(&mut recording).ok_or(Error::Damaged("its code contradicts its tables"))?;
    Ok(recording)
}

/// Saves `NAME-TIME.stall` in the working directory or, if that fails, somewhere that works.
pub fn save_new(recording: &Recording) -> anyhow::Result<PathBuf> {
    // A process name may hold anything, `../` included.
    let safe = |c: char| if c.is_ascii_alphanumeric() || "_-.".contains(c) { c } else { '_' };
    let name: String = recording.meta.name.chars().take(40).map(safe).collect();
    let name =
        Some(name.trim_start_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("stalltop");
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let folders: Vec<PathBuf> = [Some(PathBuf::new()), std::env::home_dir(), Some(std::env::temp_dir())]
        .into_iter()
        .flatten()
        .collect();
    Destination::write_new(&folders, &format!("{name}-{time}"), EXTENSION, &|out| write(recording, out))
}

/// The snapshots in the working directory, newest first.
pub fn at_hand() -> Vec<PathBuf> {
    let entries = fs::read_dir(".").into_iter().flatten().flatten();
    let mut found: Vec<_> = entries
        .map(|entry| PathBuf::from(entry.file_name()))
        .filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
        .filter_map(|path| {
            Some((Path::metadata(&path).ok().filter(fs::Metadata::is_file)?.modified().ok()?, path))
        })
        .collect();
    found.sort();
    found.into_iter().rev().map(|(_, path)| path).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::json;
    use crate::model::fixture::Fixture;

    fn bytes(recording: &Recording) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(recording, &mut bytes).unwrap();
        bytes
    }

    fn with_section_first(file: &[u8], tag: Tag, flags: u32) -> Vec<u8> {
        let mut changed = file[..12].to_vec();
        write_section(&mut changed, tag, flags, b"from the future").unwrap();
        [&changed, &file[12..]].concat()
    }

    #[test]
    fn a_recording_comes_back_unchanged() {
        for recording in [Fixture::server(), Fixture::waiting(), Fixture::paced()] {
            assert_eq!(read(&mut &bytes(&recording)[..]).unwrap(), recording);
        }
    }

    #[test]
    fn every_cut_and_every_flipped_byte_is_refused() {
        let file = bytes(&Fixture::of(&[("main;work", 5)]));
        for at in 0..file.len() {
            assert!(read(&mut &file[..at]).is_err(), "cut at {at}");
            let mut flipped = file.clone();
            flipped[at] ^= 0x10;
            assert!(read(&mut &flipped[..]).is_err(), "flipped at {at}");
        }
    }

    #[test]
    fn an_unknown_section_is_skipped_unless_it_is_required() {
        let file = bytes(&Fixture::of(&[("main", 5)]));
        assert!(read(&mut &with_section_first(&file, *b"NEW!", 0)[..]).is_ok());
        assert!(matches!(read(&mut &with_section_first(&file, *b"NEW!", REQUIRED)[..]), Err(Error::Newer)));
    }

    proptest::proptest! {
        /// Damage under a correct checksum reaches the checks behind it.
        #[test]
        fn whatever_opens_can_be_reported(timeline: bool, paced: bool, at: usize, byte: u8) {
            let file = bytes(&if paced { Fixture::paced() } else { Fixture::waiting() });
            let mut forged = file[..12].to_vec();
            let sections = read_sections(&mut &file[12..]).unwrap();
            for tag in [ABOUT, TABLES, TIMELINE, CODE, END] {
                let mut content = zstd::decode_all(&sections[&tag][..]).unwrap();
                if tag == if timeline { TIMELINE } else { TABLES } {
                    let at = at % content.len();
                    content[at] = byte;
                }
                write_section(&mut forged, tag, REQUIRED, &content).unwrap();
            }
            let opened = read(&mut &forged[..]);
            assert!(!matches!(opened, Err(Error::Damaged("a section is missing" | "a checksum does not match"))));
            if let Ok(recording) = opened {
                let mut report = Vec::new();
                json::write(&crate::analysis::Scope::whole(&recording), &mut report).unwrap();
                assert!(serde_json::from_slice::<serde_json::Value>(&report).is_ok());
            }
        }
    }
}
