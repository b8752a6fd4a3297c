//! Readers of the files in /proc and /sys that several sources need. They import no source.

pub mod machine;
pub mod maps;
