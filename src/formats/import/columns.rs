//! The quantities that a file attributes to stacks, and the series that they become.

use std::cmp::Reverse;

use anyhow::{Result, ensure};

use super::hybrid;
use super::limits::MAX_EVENTS;
use crate::model::{Basis, Column, ImportedSeries, Series, Stat, SummedSamples, Text, Unit};

/// perf's events that show where the CPU time goes.
const TIME_EVENTS: [&str; 5] = ["cpu-clock", "task-clock", Series::CYCLES, "cpu-cycles", "ref-cycles"];
const MAX_EVENT_NAME: usize = 4096;

struct ColumnTotals {
    series: Series,
    weight: f64,
    /// The number of samples that weigh anything.
    samples: u64,
}

#[derive(Default)]
pub struct Columns {
    all: Vec<ColumnTotals>,
    /// Without periods, the number of samples follows their rate, and says nothing of cycles or time.
    lacks_periods: bool,
    /// perf's files do not say which event to show, and its text has them in the order of their first samples.
    is_from_perf: bool,
}

/// The total of each thread that a series adds to.
fn stat_of(series: &Series) -> Option<Stat> {
    match (series.event(), series.unit) {
        ("cpu" | "cpu-clock" | "task-clock" | "cpu-time", Unit::Nanoseconds) => Some(Stat::CpuInferred),
        (Series::CYCLES | "cpu-cycles", _) => Some(Stat::Cycles),
        (Series::INSTRUCTIONS, _) => Some(Stat::Instructions),
        _ => None,
    }
}

impl Columns {
    /// The column with this name, which is added if there is none.
    pub fn named(&mut self, name: &str, unit: Unit) -> Result<Column> {
        ensure!(
            name.len() <= MAX_EVENT_NAME,
            "an event's name is over {MAX_EVENT_NAME} bytes long; check that it is a profile"
        );
        let series = Series::new(name, unit, Basis::Samples);
        let known = self.all.iter().position(|column| column.series.name == series.name);
        let index = known.unwrap_or(self.all.len());
        ensure!(index < MAX_EVENTS, "it has more than {MAX_EVENTS} events; record fewer");
        if known.is_none() {
            self.all.push(ColumnTotals { series, weight: 0.0, samples: 0 });
        }
        Ok(Column(index as u32))
    }

    /// Gives the column named `old` the name `new`, unless another has that name.
    pub fn rename_if_free(&mut self, old: &str, new: &str) {
        let position = |name: &str| self.all.iter().position(|column| *column.series.name == *name);
        if let (Some(index), None) = (position(old), position(new)) {
            self.all[index].series.name = new.into();
        }
    }

    /// The column of one of perf's events. Without periods, each sample counts as one.
    pub fn perf_event(&mut self, name: &str, has_periods: bool) -> Result<Column> {
        let column = self.named(name, Unit::Count)?;
        let series = &mut self.all[column.0 as usize].series;
        if has_periods && ["cpu-clock", "task-clock"].contains(&series.event()) {
            series.unit = Unit::Nanoseconds;
        }
        self.lacks_periods |= !has_periods;
        self.is_from_perf = true;
        Ok(column)
    }

    pub fn count(&mut self, samples: &SummedSamples) -> Result<()> {
        let totals = &mut self.all[samples.column.0 as usize];
        totals.weight += samples.weight;
        if samples.weight > 0.0 {
            totals.samples += u64::from(samples.count.max(1));
        }
        ensure!(
            totals.weight <= u64::MAX as f64,
            "its counts add up to more than 64 bits hold; use a larger unit"
        );
        Ok(())
    }

    /// The series of the recording, beginning with the one to show.
    pub fn into_series(self) -> Vec<ImportedSeries> {
        let names: Vec<Text> = self.all.iter().map(|column| column.series.name.clone()).collect();
        let mut all_series = Vec::new();
        for group in hybrid::group(&names, |index| self.all[index].samples > 0) {
            let series = Series { name: group.name, ..self.all[group.members[0]].series.clone() };
            let stat = if self.lacks_periods { None } else { stat_of(&series) };
            let columns = group.members.iter().map(|&index| Column(index as u32)).collect();
            all_series.push(ImportedSeries { series, columns, stat });
        }
        if let Some(shown) = self.series_to_show(&all_series) {
            all_series[..=shown].rotate_right(1);
        }
        all_series
    }

    /// The index of the series to show at first, which must have samples.
    fn series_to_show(&self, all_series: &[ImportedSeries]) -> Option<usize> {
        let samples = |index: usize| -> u64 {
            all_series[index].columns.iter().map(|column| self.all[column.0 as usize].samples).sum()
        };
        let mut sampled = (0..all_series.len()).filter(|&index| samples(index) > 0);
        if !self.is_from_perf {
            return sampled.next();
        }
        let time = sampled.clone().find(|&index| TIME_EVENTS.contains(&all_series[index].series.event()));
        time.or_else(|| sampled.min_by_key(|&index| Reverse(samples(index))))
    }
}
