//! Exports to other tools' formats. Each format has a file, and a variant of [`Export`].

mod firefox;
pub(super) mod folded;
pub mod hgrm;
mod hlog;
mod html;
mod pprof;
pub mod pyroscope;
mod speedscope;
pub(super) mod svg;
pub mod tables;

use std::io::{self, Write};

use anyhow::{Result, bail};

use super::report;
use crate::query::{Durations, Latency, Scope, latencies};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Export {
    /// One page with the flame, threads, histograms and findings
    Html,
    /// An interactive flame graph for a browser
    Svg,
    /// One line for each stack, for flame graph scripts
    Folded,
    /// For pprof and the tools that read its files
    Pprof,
    /// For the Firefox Profiler
    Firefox,
    /// For speedscope
    Speedscope,
    /// A row for each function
    Csv,
    /// A row for each thread
    ThreadsCsv,
    /// A line of JSON for each interval of time
    Jsonl,
    /// One histogram's percentiles, as HdrHistogram prints them
    Hgrm,
    /// One histogram for each interval, as HdrHistogram's interval log
    Hlog,
}

pub type Writer<'a> = Box<dyn Fn(&mut dyn Write) -> io::Result<()> + 'a>;

/// The histogram with the name `wanted`, or the first one that is not empty if no name is given.
fn histogram(scope: &Scope, wanted: Option<&str>) -> Result<(Latency, Durations)> {
    let known = latencies(scope).into_iter().filter_map(|(kind, found)| Some((kind, found.ok()?)));
    let mut known = Vec::from_iter(known.filter(|(_, found)| found.histogram.count() > 0));
    if known.is_empty() {
        bail!("it has no histogram; record with --load, --time or --syscalls");
    }
    let Some(wanted) = wanted else { return Ok(known.swap_remove(0)) };
    let position = |name: fn(&Latency) -> String| known.iter().position(|(kind, _)| name(kind) == wanted);
    match position(Latency::label).or_else(|| position(Latency::name)) {
        Some(at) => Ok(known.swap_remove(at)),
        None => {
            let names = Vec::from_iter(known.iter().map(|(kind, _)| kind.label())).join(", ");
            bail!("it has no histogram of {wanted}; give --histogram one of: {names}")
        }
    }
}

impl Export {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Html => "html",
            Self::Svg => "svg",
            Self::Folded => "folded",
            Self::Pprof => "pb.gz",
            Self::Firefox => "json",
            Self::Speedscope => "speedscope.json",
            Self::Csv | Self::ThreadsCsv => "csv",
            Self::Jsonl => "jsonl",
            Self::Hgrm => "hgrm",
            Self::Hlog => "hlog",
        }
    }

    /// Whether the format holds a histogram, and so needs no samples.
    pub fn is_histogram(self) -> bool {
        matches!(self, Self::Hgrm | Self::Hlog)
    }

    /// Prepares the export. It fails before any file is touched if there is nothing to write in this format.
    /// `latency` picks the histogram.
    pub fn of<'a>(self, scope: &'a Scope, latency: Option<&str>) -> Result<Writer<'a>> {
        let write = match self {
            Self::Svg | Self::Speedscope if scope.total() == 0.0 => {
                bail!("it has {}; record a busier target to get a flame", report::sampling(scope))
            }
            Self::Hgrm => {
                let (_, found) = histogram(scope, latency)?;
                return Ok(Box::new(move |out| hgrm::write_durations(&found, out)));
            }
            Self::Hlog => {
                let (kind, found) = histogram(scope, latency)?;
                return Ok(Box::new(move |out| hlog::write(scope, &kind, &found, out)));
            }
            Self::Speedscope => speedscope::write,
            Self::Html => html::write,
            Self::Svg => svg::write,
            Self::Folded => folded::write,
            Self::Pprof => pprof::write,
            Self::Firefox => firefox::write,
            Self::Csv => tables::functions,
            Self::ThreadsCsv => |scope: &Scope, out: &mut dyn Write| tables::threads(scope, &|_| None, out),
            Self::Jsonl => |scope: &Scope, out: &mut dyn Write| tables::timeline(scope, &|_| None, out),
        };
        Ok(Box::new(move |out| write(scope, out)))
    }
}

/// For formats that hold only integers: the factor to multiply weights by, and the unit that they then have.
fn integer_unit(scope: &Scope) -> (f64, String) {
    if scope.has_fractions() {
        (1000.0, format!("thousandths of {}", scope.measure()))
    } else if scope.is_time() {
        (0.001, "µs".into())
    } else {
        (1.0, scope.measure())
    }
}

/// Rounds one of a series of values so that their sum stays right. `rest` carries the rounding error to the next.
fn whole(value: f64, rest: &mut f64) -> f64 {
    // Round ties to even, so that a carried error of -0.5 does not turn 0 into -1.
    let whole = (value + *rest).round_ties_even();
    *rest += value - whole;
    whole
}

#[cfg(test)]
mod tests;
