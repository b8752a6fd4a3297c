//! Where Ruby has the fields that are read, in the version that a process runs.

use super::fields::Offsets;
use super::offsets::VERSIONS;
use crate::runtime::{AttachError, Image};

#[derive(Clone, Copy)]
pub struct Layout {
    /// The major and the minor version.
    pub version: [u32; 2],
    pub offsets: Offsets,
}

impl Layout {
    /// A patch release that is newer than the table gets the offsets of the last one, and all that is read is checked.
    pub fn of(image: &Image) -> Result<Self, AttachError> {
        let text =
            image.variable("ruby_version").and_then(|address| image.c_string(address)).unwrap_or_default();
        let numbers = Vec::from_iter(text.split('.').map_while(|number| number.parse::<u32>().ok()));
        let row =
            VERSIONS.iter().rfind(|(since, _)| numbers.starts_with(&since[..2]) && numbers[..] >= since[..]);
        match row {
            Some(&([major, minor, _], offsets)) => Ok(Self { version: [major, minor], offsets }),
            None => Err(AttachError::Unsupported(format!("Ruby {text}"))),
        }
    }
}
