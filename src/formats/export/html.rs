//! A self-contained HTML page with the findings, the flame graph, the threads, the waits, the functions and the histograms.
//!
//! Its only script is the flame graph's, and its content security policy forbids loading anything.

use std::fmt::Display;
use std::io::{self, Write};

use super::svg;
use crate::formats::report;
use crate::model::{Basis, Format, Nanos};
use crate::query::{
    self, CallTree, Contention, Costs, Durations, Group, Grouping, Hot, ProcessFigures, Rates, Scope,
    ThreadStatus, WaitKind, busiest_lines, cache_sizes, findings, latencies, rows, shared_lines,
    stalled_data,
};

const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";
const ROWS: usize = 50;
const COLUMNS_A_DECADE: u32 = 16;

fn text(raw: impl Display) -> String {
    raw.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A horizontal bar. Each part has its width in percent and the name of its colour.
fn bar(parts: &[(f64, &str)]) -> String {
    let parts = parts
        .iter()
        .map(|(percent, colour)| format!("<i style=\"width:{percent:.1}%;background:var(--{colour})\"></i>"));
    format!("<div class=bar>{}</div>", String::from_iter(parts))
}

/// Writes a table whose cells are already HTML. A title that starts with a space marks a left-aligned text column.
fn table<const N: usize>(
    out: &mut dyn Write,
    heading: &str,
    titles: [&str; N],
    rows: Vec<[String; N]>,
) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    // A column without a title and without any content is left out.
    let is_shown = |at: &usize| !titles[*at].is_empty() || rows.iter().any(|row| !row[*at].is_empty());
    let shown = Vec::from_iter((0..N).filter(is_shown));
    let class = titles.map(|title| if title.starts_with(' ') { " class=text" } else { "" });
    let row = |tag: &str, cells: [&str; N]| {
        String::from_iter(shown.iter().map(|&at| format!("<{tag}{}>{}", class[at], cells[at])))
    };
    writeln!(out, "<h2>{heading}</h2>\n<table><thead><tr>{}<tbody>", row("th", titles))?;
    for cells in rows.iter().take(ROWS) {
        writeln!(out, "<tr>{}", row("td", cells.each_ref().map(String::as_str)))?;
    }
    writeln!(out, "</table>")?;
    if rows.len() > ROWS { writeln!(out, "<small>and {} more</small>", rows.len() - ROWS) } else { Ok(()) }
}

fn threads(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let has_ipc = Rates::of(scope).ipc.value().is_some();
    let threads = rows(scope, Grouping::Thread)
        .into_iter()
        .filter(|_| scope.recording.has_threads())
        .filter_map(|row| {
            let Group::Thread(key) = &row.group else { return None };
            let rates = &row.rates;
            let colours = ["good", "bad", "kernel", "faint", "warning"];
            Some([
                key.tid.to_string(),
                text(row.label()),
                rates.cpu.show(Format::Share),
                bar(&Vec::from_iter(rates.time_parts().into_iter().zip(colours))),
                rates.system.show(Format::Share),
                rates.queued.show(Format::Share),
                report::stalled(&rates.stalled, &rates.estimate, Format::Share),
                if has_ipc { rates.ipc.show(Format::Ratio) } else { String::new() },
                rates.switches.show(Format::Count),
                ThreadStatus::of(scope, &row.members).map(text).unwrap_or_default(),
            ])
        });
    let legend = " user, stalled, kernel, unknown, queued";
    table(
        out,
        "Threads",
        [
            "TID",
            " name",
            "CPU %",
            legend,
            "system %",
            "queued %",
            "stalled %",
            if has_ipc { "IPC" } else { "" },
            "switches/s",
            if scope.recording.waits().is_some() { " state" } else { "" },
        ],
        threads.collect(),
    )
}

fn processes(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let row = |process: &ProcessFigures| {
        let [resident, growth, reads, writes] = report::process_cells(process);
        [process.pid.to_string(), text(&process.name), resident, growth, reads, writes]
    };
    let titles = ["PID", " process", "resident", "growth", "disk read", "disk write"];
    table(out, "Processes", titles, query::processes(scope).iter().map(row).collect())?;
    let rows =
        |basis| report::level_by_function(scope, basis).into_iter().map(|cells| cells.map(text)).collect();
    table(out, "Goroutines", ["count", " in"], rows(Basis::Goroutines))?;
    table(out, "Not freed", ["bytes", " allocated in"], rows(Basis::Unfreed))
}

fn waits(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let row = |it: &Contention| {
        let idle = if it.wait_kind == WaitKind::Idle { ", idle" } else { "" };
        [
            format!("~{}", Format::Time.show(it.waited)),
            if it.threads > 0 { it.threads.to_string() } else { String::new() },
            it.full_kind() + idle,
            text(&it.awaited),
            it.main_waiter().map(|waiter| text(&waiter.name)).unwrap_or_default(),
            report::main_holder(it).map(text).unwrap_or_default(),
        ]
    };
    let awaited = query::awaited(scope);
    let (io, locks): (Vec<_>, Vec<_>) = awaited.iter().partition(|it| it.endpoint().is_some());
    let titles = ["waited", "threads", " kind", " for", " in", " held up by"];
    table(out, "Locks", titles, locks.into_iter().map(row).collect())?;
    table(out, "Files and peers", titles, io.into_iter().map(row).collect())
}

fn data(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let objects = stalled_data(scope).into_iter().map(|data| {
        let kind = data.object.kind.name().into();
        [
            report::stall_share(data.stall),
            data.touched_text(),
            kind,
            text(&data.object.name),
            text(report::waiters(&data)),
        ]
    });
    let caches = cache_sizes(scope.recording.meta.machine.caches.unwrap_or_default());
    let titles = ["stalled %", "touched", " kind", " data", " waited for in"];
    table(out, &format!("Data <small>{caches}</small>"), titles, objects.collect())?;
    let lines = shared_lines(scope).into_iter().map(|line| {
        let uses = line
            .offsets
            .iter()
            .map(|offset| text(format!("+{} {}", offset.offset, report::offset_use(offset))));
        [
            report::stall_share(line.stall),
            line.kind().into(),
            text(&line.name),
            Vec::from_iter(uses).join("<br>"),
        ]
    });
    table(out, "Shared cache lines", ["stalled %", " sharing", " line", " offsets"], lines.collect())
}

fn histogram(durations: &Durations) -> String {
    let histogram = &durations.histogram;
    let at = |percent| histogram.percentile(percent).unwrap_or_default();
    let [first, last] = [0.0, 100.0].map(|percent| at(percent).0.max(1).ilog10());
    let mut counts = vec![0.0; ((last + 1 - first) * COLUMNS_A_DECADE) as usize];
    let most = counts.len() - 1;
    let column = |value: Nanos| {
        ((((value.0 as f64).log10() - f64::from(first)) * f64::from(COLUMNS_A_DECADE)) as usize).min(most)
    };
    for (value, count) in histogram.buckets() {
        counts[column(value)] += count as f64;
    }
    let peak = counts.iter().copied().fold(1.0, f64::max);
    let limits = [50.0, 99.0].map(|percent| column(at(percent)));
    let columns = counts.iter().enumerate().map(|(column, &count)| {
        let height = if count > 0.0 { (count / peak * 100.0).max(2.0) } else { 0.0 };
        let colour = ["accent", "warning", "bad"][limits.partition_point(|&limit| limit < column)];
        format!("<i title=\"{count}\" style=\"height:{height:.0}%;background:var(--{colour})\"></i>")
    });
    let axis = (first..=last)
        .map(|decade| format!("<span>{}</span>", Format::Time.show(10_f64.powi(decade as i32))));
    let percentiles = [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("max", 100.0)]
        .map(|(name, percent)| format!("<small>{name}</small> {}", text(durations.show(percent))));
    format!(
        "<div class=columns>{}</div><div class=axis>{}</div>{}",
        String::from_iter(columns),
        String::from_iter(axis),
        percentiles.join(" &ensp;")
    )
}

fn histograms(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let known = latencies(scope)
        .into_iter()
        .filter_map(|(kind, found)| Some((kind, found.ok().filter(|it| it.histogram.count() > 0)?)));
    let panes = String::from_iter(known.take(ROWS).map(|(kind, found)| {
        let count = found.count.show(Format::Count);
        let chart = histogram(&found);
        format!(
            "<div><h3>{} <small>{count}, {}</small></h3>{chart}</div>\n",
            text(kind.label()),
            kind.meaning()
        )
    }));
    if panes.is_empty() {
        Ok(())
    } else {
        writeln!(out, "<h2>Latency</h2>\n<div class=histograms>\n{panes}</div>")
    }
}

pub fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let tree = CallTree::of(scope);
    let lines = busiest_lines(scope);
    let costs = Costs::of(scope);
    let title = text(report::title(&scope.recording.meta));
    writeln!(
        out,
        "<!DOCTYPE html>\n<html lang=en>\n<meta charset=utf-8>\n<meta name=viewport content=\"width=device-width\">"
    )?;
    writeln!(out, "<meta http-equiv=Content-Security-Policy content=\"{POLICY}\">\n<title>{title}</title>")?;
    writeln!(out, "<style>\n{}</style>\n<h1>{title}</h1>\n<dl>", include_str!("report.css"))?;
    for (name, value) in report::facts(scope) {
        writeln!(out, "<dt>{name}<dd>{}", text(value))?;
    }
    let found = findings(scope, &tree, &lines)
        .into_iter()
        .map(|it| format!("<li>{} <em>{}</em>\n", text(it.evidence), text(it.advice)));
    let found = Some(String::from_iter(found)).filter(|items| !items.is_empty());
    writeln!(
        out,
        "</dl>\n<h2>Findings</h2>\n{}",
        found.map_or("<p>Nothing stands out.".into(), |items| format!("<ol>\n{items}</ol>"))
    )?;
    if tree.total() > 0.0 {
        let mut flame = Vec::new();
        svg::write(scope, &mut flame)?;
        let flame = String::from_utf8_lossy(&flame);
        writeln!(
            out,
            "<h2>Flame <small>click a frame to zoom</small></h2>\n{}",
            &flame[flame.find("<svg").unwrap_or(0)..]
        )?;
    }
    threads(scope, out)?;
    processes(scope, out)?;
    waits(scope, out)?;
    histograms(scope, out)?;
    let functions = Hot::of(&tree).functions.into_iter().filter(|hot| hot.own > 0.0).map(|hot| {
        let stalls = costs.function(&hot.function).stalls;
        [
            Format::Share.show(hot.own),
            Format::Share.show(hot.total),
            bar(&[(hot.own, "warning"), (hot.total - hot.own, "line")]),
            report::stalled(&stalls.percent(), &stalls, Format::Share),
            text(&hot.function.name),
            text(lines.get(&hot.function).map_or(hot.function.module.to_string(), ToString::to_string)),
        ]
    });
    table(out, "Functions", ["self %", "total %", "", "stalled %", " function", " in"], functions.collect())?;
    data(scope, out)?;
    writeln!(out, "<p><small>Made by stalltop {}. ~ marks an estimate.</small>", env!("CARGO_PKG_VERSION"))
}
