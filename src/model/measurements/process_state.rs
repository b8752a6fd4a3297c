//! What is known of a whole process at one moment.

use crate::model::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct ResidentSize {
    pub bytes: u64,
    /// The part that is neither a mapped file nor shared memory. A leak makes this part grow.
    pub anonymous_bytes: u64,
}

/// A process has this state from the end of the interval that holds it until its next one.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Serialize, serde::Deserialize))]
pub struct ProcessState {
    pub resident: ResidentSize,
    /// What the process has replaced its command line with, masked.
    pub title: Option<Text>,
}
