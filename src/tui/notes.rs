//! The notes on a recording that stay true for all of it, such as what this user may not measure. Each has the line
//! above the keys for a while, and is in the help from then on.

use rustc_hash::FxHashSet;

use super::theme::Tone;
use crate::model::{Meta, Nanos};

/// On a live screen, a note stays for this long.
const SHOWN_FOR: Nanos = Nanos::millis(15_000);

#[derive(Default)]
pub struct Notes {
    /// The subjects of the notes that have had their turn.
    said: FxHashSet<String>,
    /// The subject of the note that is shown, and the length of the recording when it came.
    shown: Option<(String, Nanos)>,
}

/// A note whose numbers have changed is still the same note.
fn subject(note: &str) -> String {
    note.replace(|letter: char| letter.is_ascii_digit(), "")
}

impl Notes {
    /// The newest warning that has not been said, or else the first limit of access.
    pub fn current(&self, meta: &Meta) -> Option<(Tone, String)> {
        // A lower rate is usual on a VM.
        let rate = meta.rate_notice();
        let tone =
            |warning: &String| if Some(warning) == rate.as_ref() { Tone::Faint } else { Tone::Warning };
        let warnings = meta.warnings().into_iter().rev().map(|warning| (tone(&warning), warning));
        let limit = meta.access.explanations().into_iter().next().map(|limit| (Tone::Faint, limit));
        warnings.chain(limit).find(|(_, note)| !self.said.contains(&subject(note)))
    }

    /// Counts the current note as said.
    pub fn dismiss(&mut self, meta: &Meta) {
        self.said.extend(self.current(meta).map(|(_, note)| subject(&note)));
    }

    /// Moves on to the next note, if the current one has been shown for long enough at `time`.
    pub fn advance(&mut self, meta: &Meta, time: Nanos) {
        let current = self.current(meta).map(|(_, note)| subject(&note));
        match &self.shown {
            Some((shown, since)) if Some(shown) == current.as_ref() => {
                if time - *since >= SHOWN_FOR {
                    self.dismiss(meta);
                }
            }
            _ => self.shown = current.map(|current| (current, time)),
        }
    }
}
