//! Figures of two whole runs, each with the confidence interval of its ratio. A metric that `bench` also has uses
//! the same name.

use super::noise::{self, BLOCKS, Variance};
use crate::model::Better::{Higher, Lower};
use crate::model::{Better, Figure, Format, Nanos, ReportedMetric, Text};
use crate::query::stats::{Ratio, critical_among};
use crate::query::{ProcessFigures, Scope, Summary, goroutine_count, processes};

pub const WALL_TIME: &str = "wall_time";
pub const CPU_TIME: &str = "cpu_time";
pub const CPU_PER_REQUEST: &str = "cpu_per_request";
pub const CPU_PER_SECOND: &str = "cpu_per_second";
pub const RPS: &str = "rps";
pub const LATENCY_P50: &str = "latency_p50";
pub const LATENCY_P99: &str = "latency_p99";
const STALL_PERCENT: &str = "stall_pct";
/// The sum of an imported file's weights.
pub const TOTAL: &str = "total";

/// The smallest relative standard error. However steady a figure is within a run, it varies this much between runs.
const LEAST_ERROR: f64 = 0.005;
/// The relative standard error that is assumed for a figure which a run gives only once.
const ASSUMED_ERROR: f64 = 0.04;
/// The additional error in a run's length, for its start and its end.
const EDGES: Nanos = Nanos::millis(10);
/// A figure of processes is left out unless one side has this much of it.
const MIN_MEBIBYTES: f64 = 0.1;

pub struct Metric {
    pub name: Text,
    pub label: Text,
    pub better: Better,
    /// The unit of a [`ReportedMetric`], or `%`.
    pub unit: Text,
    pub values: [Figure; 2],
    /// B over A. It is absent unless both are known and A is above zero.
    pub ratio: Option<Ratio>,
    /// The metric is about speed and is not a share, so `--fail-on-regression` may use it.
    pub is_absolute: bool,
}

impl Metric {
    pub fn shown(&self, side: usize) -> String {
        let Some(value) = self.values[side].value() else { return "n/a".into() };
        let text = match &*self.unit {
            "%" => Format::Percent.show(value),
            _ => {
                ReportedMetric { name: Text::default(), better: self.better, unit: self.unit.clone(), value }
                    .shown()
            }
        };
        if matches!(self.values[side], Figure::Estimated(_)) { format!("~{text}") } else { text }
    }

    /// Whether B is worse than A, or `None` if the difference is within the noise.
    pub fn is_worse(&self) -> Option<bool> {
        self.ratio.filter(|ratio| ratio.is_significant()).map(|ratio| ratio.slowdown(self.better).value > 1.0)
    }
}

/// One side's value of a metric.
struct Measurement {
    figure: Figure,
    /// The variance relative to the square of the figure, if it is known.
    variance: Option<Variance>,
}

impl Measurement {
    fn absent(reason: &str) -> Self {
        Self { figure: Figure::absent(reason), variance: None }
    }

    /// A figure that a run gives only once.
    fn once(figure: Figure) -> Self {
        Self { figure, variance: Some(Variance::known(ASSUMED_ERROR.powi(2))) }
    }
}

/// B over A, with its confidence interval if both variances are known.
fn ratio(a: &Measurement, b: &Measurement) -> Option<Ratio> {
    let baseline = a.figure.value().filter(|&baseline| baseline > 0.0)?;
    let value = b.figure.value()? / baseline;
    let margin = a
        .variance
        .zip(b.variance)
        .map(|(a, b)| critical_among(1, noise::freedom([a, b])) * (a.value + b.value).sqrt())
        .filter(|margin| margin.exp().is_finite() && value > 0.0);
    Some(Ratio { value, interval: margin.map(|margin| [-margin, margin].map(|margin| value * margin.exp())) })
}

fn metric(name: &str, label: &str, unit: &str, better: Better, [a, b]: [Measurement; 2]) -> Metric {
    let ratio = ratio(&a, &b);
    let is_absolute = unit != "%";
    Metric {
        name: name.into(),
        label: label.into(),
        better,
        unit: unit.into(),
        values: [a.figure, b.figure],
        ratio,
        is_absolute,
    }
}

/// A metric that is read from a [`Summary`], and so has a value in each block of time.
struct Rate {
    name: &'static str,
    label: &'static str,
    unit: &'static str,
    /// The factor that converts the summary's figure to `unit`.
    scale: f64,
    better: Better,
    read: fn(&Summary) -> Figure,
}

#[rustfmt::skip]
const RATES: [Rate; 13] = [
    Rate { name: CPU_PER_REQUEST, label: "CPU/req", unit: "s", scale: 1e-9, better: Lower, read: |it| it.per_request.cpu.clone() },
    Rate { name: CPU_PER_SECOND, label: "CPU", unit: "cores", scale: 0.01, better: Lower, read: |it| it.rates.cpu.clone() },
    Rate { name: RPS, label: "req/s", unit: "/s", scale: 1.0, better: Higher, read: |it| it.requests_per_second.clone() },
    Rate { name: LATENCY_P50, label: "req p50", unit: "s", scale: 1e-9, better: Lower, read: |it| it.request_percentile(50.0) },
    Rate { name: LATENCY_P99, label: "req p99", unit: "s", scale: 1e-9, better: Lower, read: |it| it.request_percentile(99.0) },
    Rate { name: "ipc", label: "IPC", unit: "", scale: 1.0, better: Higher, read: |it| it.rates.ipc.clone() },
    Rate { name: STALL_PERCENT, label: "stalled", unit: "%", scale: 1.0, better: Lower, read: |it| it.rates.stalled.clone() },
    Rate { name: "instructions_per_request", label: "ins/req", unit: "", scale: 1.0, better: Lower, read: |it| it.per_request.instructions.clone() },
    Rate { name: "system_pct", label: "system", unit: "%", scale: 1.0, better: Lower, read: |it| it.rates.system.clone() },
    Rate { name: "queued_pct", label: "queued", unit: "%", scale: 1.0, better: Lower, read: |it| it.rates.queued.clone() },
    Rate { name: "switches_per_s", label: "CS/s", unit: "/s", scale: 1.0, better: Lower, read: |it| it.rates.switches.clone() },
    Rate { name: "branch_miss_pct", label: "branch miss", unit: "%", scale: 1.0, better: Lower, read: |it| it.rates.branch_misses.clone() },
    Rate { name: "cache_miss_pct", label: "cache miss", unit: "%", scale: 1.0, better: Lower, read: |it| it.rates.cache_misses.clone() },
];

struct Side<'a> {
    scope: &'a Scope<'a>,
    summary: Summary,
    processes: Vec<ProcessFigures>,
    /// The summary of each block of time, with its length in seconds.
    blocks: Vec<(Summary, f64)>,
}

impl<'a> Side<'a> {
    fn of(scope: &'a Scope<'a>) -> Self {
        let blocks =
            scope.blocks(BLOCKS).into_iter().map(|block| (Summary::of(&block), block.length().seconds()));
        Self { scope, summary: Summary::of(scope), processes: processes(scope), blocks: blocks.collect() }
    }

    fn rate(&self, scale: f64, read: fn(&Summary) -> Figure) -> Measurement {
        let known = self
            .blocks
            .iter()
            .filter_map(|(block, seconds)| Some((read(block).value()? * seconds, *seconds)));
        let (parts, wholes): (Vec<_>, Vec<_>) = known.unzip();
        let mean = parts.iter().sum::<f64>() / wholes.iter().sum::<f64>();
        let relative = |variance: Variance| Variance {
            value: variance.value / (mean * mean) + LEAST_ERROR.powi(2),
            ..variance
        };
        let figure = read(&self.summary);
        let scaled = figure.value().map(|value| Figure::Measured(value * scale));
        let is_estimated = matches!(figure, Figure::Estimated(_));
        Measurement {
            figure: scaled.unwrap_or(figure).estimated_if(is_estimated),
            variance: noise::variance(&parts, &wholes).map(relative).or_else(|| self.total().variance),
        }
    }

    fn reported(&self, name: &Text) -> Measurement {
        let found = self.summary.readings.iter().find(|reading| reading.name == *name);
        let figure = found
            .map_or(Figure::absent("the target did not print it"), |reading| Figure::Measured(reading.value));
        Measurement::once(figure)
    }

    /// Treats `time` as a figure of the whole run, which exists only for a command that was recorded until it
    /// ended.
    fn whole_run(&self, time: Nanos) -> Measurement {
        let recording = self.scope.recording;
        if recording.meta.exit_status.is_none() || self.scope.length() != recording.duration() {
            return Measurement::absent("the command did not run to its end");
        }
        let variance = ASSUMED_ERROR.powi(2) + (EDGES.seconds() / time.seconds()).powi(2);
        Measurement {
            figure: Figure::Measured(time.seconds()),
            variance: (time >= EDGES + EDGES).then_some(Variance::known(variance)),
        }
    }

    /// The sum of a figure in bytes over all processes, in mebibytes.
    fn of_processes(&self, read: fn(&ProcessFigures) -> Option<f64>) -> Measurement {
        match self.processes.iter().filter_map(read).reduce(|sum, bytes| sum + bytes) {
            Some(bytes) => Measurement::once(Figure::Measured(bytes / f64::from(1 << 20))),
            None => Measurement::absent("the recording has no figures of processes"),
        }
    }

    fn goroutines(&self) -> Measurement {
        let count = goroutine_count(self.scope).map(|count| Figure::Estimated(count.last()));
        count.map_or_else(|| Measurement::absent("the target has no goroutines"), Measurement::once)
    }

    /// The sum of the weights, which stands in for CPU time in a recording that has none.
    fn total(&self) -> Measurement {
        if self.scope.recording.has_cpu_time() {
            return Measurement::absent("the recording has CPU time instead");
        }
        let total = self.scope.total();
        let variance = noise::sample_weight(self.scope) / total + LEAST_ERROR.powi(2);
        Measurement { figure: Figure::Measured(total), variance: Some(Variance::known(variance)) }
    }
}

/// Every metric that either side has. `--fail-on-regression` uses the first one that has a ratio.
pub(super) fn all(scopes: [&Scope; 2]) -> Vec<Metric> {
    let sides = scopes.map(Side::of);
    let both = |measure: &dyn Fn(&Side) -> Measurement| sides.each_ref().map(measure);
    let mut readings = sides[1].summary.readings.clone();
    let asked = scopes[1].recording.meta.settings.get(&"metric".into()).cloned().unwrap_or_default();
    readings.sort_by_key(|reading| {
        asked.split(", ").position(|name| name == &*reading.name).unwrap_or(usize::MAX)
    });
    let printed = |it: &ReportedMetric| {
        metric(&it.name, &it.name, &it.unit, it.better, both(&|side| side.reported(&it.name)))
    };
    // Stalls in different units say nothing about each other, nor do estimates with and without addresses.
    let methods = sides.each_ref().map(|side| {
        let is_estimate = side.summary.rates.counted_stalls().is_none();
        (side.summary.rates.stall_basis, is_estimate && !side.scope.recording.has_addresses())
    });
    let is_comparable = |rate: &Rate| rate.name != STALL_PERCENT || methods[0] == methods[1];
    let mut all = Vec::from_iter(RATES.into_iter().filter(is_comparable).map(|rate| {
        metric(rate.name, rate.label, rate.unit, rate.better, both(&|side| side.rate(rate.scale, rate.read)))
    }));
    let lower = |name, label, unit, measure: &dyn Fn(&Side) -> Measurement| {
        metric(name, label, unit, Lower, both(measure))
    };
    all.insert(2, lower(TOTAL, "total", "", &|side| side.total()));
    all.insert(3, lower(CPU_TIME, "CPU time", "s", &|side| side.whole_run(Nanos(side.scope.usage().cpu()))));
    all.insert(1, lower(WALL_TIME, "wall time", "s", &|side| side.whole_run(side.scope.length())));
    let of_processes = [
        lower("rss", "memory", "MiB", &|side| {
            side.of_processes(|it| (!it.has_ended).then(|| it.resident.last()))
        }),
        lower("rss_growth", "mem growth", "MiB/s", &|side| {
            side.of_processes(|it| it.resident.per_second().value())
        }),
        lower("disk_reads", "disk read", "MiB/s", &|side| side.of_processes(|it| it.disk_reads.value())),
        lower("disk_writes", "disk write", "MiB/s", &|side| side.of_processes(|it| it.disk_writes.value())),
        lower("goroutines", "goroutines", "", &|side| side.goroutines()),
    ];
    let is_notable = |metric: &Metric| metric.values.iter().any(|value| value.value() >= Some(MIN_MEBIBYTES));
    // These say nothing of speed, and so never decide `--fail-on-regression`.
    all.extend(
        of_processes.into_iter().filter(is_notable).map(|metric| Metric { is_absolute: false, ..metric }),
    );
    all.splice(..0, readings.iter().map(printed));
    all.retain(|metric| metric.values.iter().any(|value| value.value().is_some()));
    all
}
