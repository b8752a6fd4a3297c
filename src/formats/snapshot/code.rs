//! The section with the hot code: machine code and lines of source.
//!
//! Fields are stored by position: changing their order changes the format.

use serde::{Deserialize, Serialize};

use super::tables::StoredLocation;
use crate::model::{Excerpt, Listings, Recording};

#[derive(Serialize, Deserialize)]
pub struct Code {
    routines: Vec<(StoredLocation, Vec<u8>)>,
    sources: Vec<StoredExcerpt>,
}

#[derive(Serialize, Deserialize)]
struct StoredExcerpt {
    path: String,
    is_newer: bool,
    lines: Vec<(u32, String)>,
}

impl Code {
    pub fn of(recording: &Recording) -> Self {
        let Listings { routines, sources } = &*recording.listings;
        let mut routines: Vec<_> =
            routines.iter().map(|(&start, code)| (StoredLocation::of(start), code.to_vec())).collect();
        routines.sort();
        let sources = sources.iter().map(|(path, excerpt)| StoredExcerpt {
            path: path.to_string(),
            is_newer: excerpt.is_newer,
            lines: excerpt.lines.iter().map(|(&number, text)| (number, text.to_string())).collect(),
        });
        Self { routines, sources: sources.collect() }
    }

    /// `None` if it refers to a module that `recording` does not have.
    pub fn restore(self, recording: &mut Recording) -> Option<()> {
        let routines =
            self.routines.into_iter().map(|(start, code)| Some((start.restore(recording)?, code.into())));
        let sources = self.sources.into_iter().map(|StoredExcerpt { path, is_newer, lines }| {
            let lines = lines.into_iter().map(|(number, text)| (number, text.into())).collect();
            (path.into(), Excerpt { lines, is_newer }.into())
        });
        recording.listings =
            Listings { routines: routines.collect::<Option<_>>()?, sources: sources.collect() }.into();
        Some(())
    }
}
