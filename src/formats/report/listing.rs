//! The list of the snapshots in a folder.

use std::io::{self, Write};

use crate::formats::shown;
use crate::formats::snapshot::SnapshotInfo;
use crate::model::{Nanos, Trigger};

/// A snapshot's time, its trigger, its target and what was seen. One without a trigger has its label and note there.
pub fn listing(info: &SnapshotInfo) -> [String; 4] {
    let meta = match &info.meta {
        Ok(meta) => meta,
        Err(why) => return ["-".into(), "-".into(), "unreadable".into(), why.clone()],
    };
    let trigger = meta.trigger.as_ref();
    let time = meta.clock_time(trigger.map_or(Nanos::ZERO, |trigger| trigger.time));
    let texts =
        [meta.label.to_string(), meta.note.to_string(), trigger.map(Trigger::describe).unwrap_or_default()];
    [
        time.trim_end_matches('Z').replace('T', " "),
        trigger.map_or("-".into(), |trigger| trigger.name.to_string()),
        meta.name.to_string(),
        Vec::from_iter(texts.into_iter().filter(|text| !text.is_empty())).join(": "),
    ]
}

pub fn write_listing(snapshots: &[SnapshotInfo], out: &mut dyn Write) -> io::Result<()> {
    for info in snapshots {
        let [time, trigger, _, summary] = listing(info);
        writeln!(out, "{}", format!("{time:19}  {trigger:9}  {}  {summary}", shown(&info.path)).trim_end())?;
    }
    Ok(())
}
