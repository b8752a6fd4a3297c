//! A comparison as text, as JSON and as a flame.

use std::io::{self, Write};

use inferno::flamegraph::Options;
use inferno::flamegraph::color::{Color, PaletteMap};
use serde_json::{Value, json};

use super::export::{folded, svg};
use super::json::waits::percentiles;
use super::json::{number, round};
use crate::model::Format;
use crate::query::metric::Metric;
use crate::query::{Comparison, Difference, FunctionChange, NodeId, Normalisation, PoolChange, WaitChange};

const ROWS: usize = 15;
/// A change of fewer percentage points than this is listed only if it is significant.
const VISIBLE: f64 = 0.05;
/// The change, in points, that gives a frame its strongest colour.
pub const STRONG: f64 = 10.0;

/// B over A, with a star if that is significant.
pub fn ratio(metric: &Metric) -> String {
    let size = |value| if value < 99.0 { Format::Ratio } else { Format::Count }.show(value);
    metric.ratio.map_or("- ".into(), |ratio| {
        format!("{}{}", size(ratio.value), if ratio.is_significant() { '*' } else { ' ' })
    })
}

/// The confidence interval and the verdict, as in `1.92 to 2.08, worse`.
pub fn verdict(metric: &Metric) -> String {
    let Some(ratio) = metric.ratio else { return String::new() };
    let word = metric.is_worse().map_or("", |is_worse| if is_worse { ", worse" } else { ", better" });
    ratio.interval.map_or("too little data".into(), |[low, high]| format!("{low:.2} to {high:.2}{word}"))
}

/// The pool's number of threads on each side, as in `4` or `4→8`.
pub fn threads(pool: &PoolChange) -> String {
    match pool.sides.each_ref().map(|side| side.as_ref().map_or(0, |side| side.threads)) {
        [a, b] if a == b => a.to_string(),
        [a, b] => format!("{a}→{b}"),
    }
}

/// The time waited in each second, on each side.
pub fn waited(change: &WaitChange) -> [String; 2] {
    change
        .per_second
        .map(|time| if time > 0.0 { format!("~{}", Format::Time.show(time)) } else { "-".into() })
}

/// A remark for a function that only one side has.
pub fn new_or_gone(total: &Difference) -> &'static str {
    match (total.a, total.b) {
        (0.0, _) => " (new)",
        (_, 0.0) => " (gone)",
        _ => "",
    }
}

fn write_functions(comparison: &Comparison, by_total: bool, out: &mut dyn Write) -> io::Result<()> {
    let difference = |change: &FunctionChange| if by_total { change.total } else { change.own };
    // List a change of the total only where the change of the self weight does not already show it.
    let is_listed = |change: &&FunctionChange| {
        if by_total {
            change.total.is_significant && !change.own.is_significant
        } else {
            change.own.is_significant || comparison.points(&change.own).abs() >= VISIBLE
        }
    };
    let mut changes = Vec::from_iter(comparison.functions.iter().filter(is_listed));
    FunctionChange::sort(&mut changes, by_total);
    // One change moves the totals of all its callers, so the list of totals is cut short.
    let rows = changes.iter().enumerate().filter(|(at, change)| *at < ROWS || change.own.is_significant);
    for (at, change) in rows {
        if at == 0 {
            let title = if by_total { "FUNCTION WITH ITS CALLEES" } else { "FUNCTION" };
            writeln!(out, "\n{:>9}{:>9}{:>10}   {title}: {}", "A", "B", "B-A", comparison.subject())?;
        }
        let difference = difference(change);
        let function = &change.function;
        let [a, b] = [difference.a, difference.b].map(|value| comparison.show(value));
        writeln!(
            out,
            "{a:>9}{b:>9}{:>11}  {}{}  ({})",
            comparison.show_change(&difference),
            function.name,
            new_or_gone(&change.total),
            function.module
        )?;
    }
    if by_total && changes.len() > ROWS {
        writeln!(out, "  and {} more, which --json has", changes.len() - ROWS)?;
    }
    Ok(())
}

/// Writes the comparison as text. `sides` describe A and B.
pub fn text(comparison: &Comparison, sides: &[String; 2], out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "A  {}\nB  {}", sides[0], sides[1])?;
    for warning in &comparison.warnings {
        writeln!(out, "warning: {warning}")?;
    }
    for (at, metric) in comparison.metrics.iter().enumerate() {
        if at == 0 {
            writeln!(out, "\n  {:<26}{:>10}{:>10}{:>8}   99% CI", "METRIC", "A", "B", "B/A")?;
        }
        let row = format!(
            "  {:<26}{:>10}{:>10}{:>9}  {}",
            metric.name,
            metric.shown(0),
            metric.shown(1),
            ratio(metric),
            verdict(metric)
        );
        writeln!(out, "{}", row.trim_end())?;
    }
    write_functions(comparison, false, out)?;
    write_functions(comparison, true, out)?;
    for (at, pool) in comparison.pools.iter().take(ROWS).enumerate().filter(|_| comparison.pools.len() > 1) {
        if at == 0 {
            writeln!(out, "\n{:>9}{:>9}{:>10}   POOL", "A", "B", "B-A")?;
        }
        let [a, b] = [pool.difference.a, pool.difference.b].map(|value| comparison.show(value));
        writeln!(
            out,
            "{a:>9}{b:>9}{:>11}  {}  ({})",
            comparison.show_change(&pool.difference),
            pool.name,
            threads(pool)
        )?;
    }
    for (at, change) in comparison.waits.iter().take(ROWS).enumerate() {
        if at == 0 {
            writeln!(out, "\n{:>9}{:>9}  EACH SECOND, WAITED FOR", "A", "B")?;
        }
        let [a, b] = waited(change);
        writeln!(out, "{a:>9}{b:>9}  {} {}", change.kind, change.name)?;
    }
    for (at, (kind, both)) in comparison.latencies.iter().take(ROWS).enumerate() {
        let cells = |cells: [String; 6]| cells.map(|cell| format!("{cell:>9}")).concat();
        if at == 0 {
            writeln!(
                out,
                "\n  {:<24}{}",
                "LATENCY",
                cells(["A P50", "B P50", "A P99", "B P99", "A MAX", "B MAX"].map(String::from))
            )?;
        }
        let time = |at: usize| both[at % 2].show([50.0, 99.0, 100.0][at / 2]);
        writeln!(out, "  {:<24}{}", kind.label(), cells(std::array::from_fn(time)))?;
    }
    let is_marked =
        comparison.functions.iter().any(|change| change.own.is_significant || change.total.is_significant);
    let outcome = if comparison.functions.is_empty() {
        "One of the two has no samples, so functions are not compared.\n"
    } else if !is_marked {
        "No function changed by more than the noise.\n"
    } else {
        ""
    };
    writeln!(
        out,
        "\n{outcome}* marks a change beyond the noise, at the 1% level.\nnote: {}",
        Comparison::CAVEAT
    )
}

pub fn json(comparison: &Comparison) -> Value {
    let difference = |difference: &Difference| {
        let [a, b] = difference.shares;
        let mut object = json!({"a_pct": round(a), "b_pct": round(b), "delta_pct": round(b - a), "significant": difference.is_significant});
        if comparison.norm != Normalisation::Share {
            [object["a"], object["b"], object["delta"]] =
                [difference.a, difference.b, difference.delta()].map(Value::from);
        }
        object
    };
    let with_shift = |mut object: Value, of: &Difference| {
        for (key, value) in difference(of).as_object().into_iter().flatten() {
            object[key] = value.clone();
        }
        object
    };
    let function = |it: &FunctionChange| {
        let mut object =
            with_shift(json!({"name": *it.function.name, "module": *it.function.module}), &it.own);
        object["total"] = difference(&it.total);
        object
    };
    let metric = |it: &Metric| {
        json!({
            "name": *it.name,
            "a": it.values[0].value(),
            "b": it.values[1].value(),
            "ratio": it.ratio.map(|ratio| ratio.value),
            "ci": it.ratio.and_then(|ratio| ratio.interval),
            "significant": it.is_worse().is_some(),
            "unit": *it.unit,
            "better": it.better.name(),
        })
    };
    let pool = |it: &PoolChange| {
        let [a, b] = it.sides.each_ref().map(|side| {
            side.as_ref().map(|side| {
                let rates = &side.rates;
                json!({"threads": side.threads, "cpu_pct": number(&rates.cpu), "ipc": number(&rates.ipc), "stall_pct": number(&rates.stalled)})
            })
        });
        with_shift(json!({"name": *it.name, "in_a": a, "in_b": b}), &it.difference)
    };
    let wait = |it: &WaitChange| {
        let [a, b] = it.per_second.map(|nanos| round(nanos / 1e9));
        json!({"name": it.name, "kind": it.kind, "a_seconds_per_s": a, "b_seconds_per_s": b})
    };
    let latency = comparison
        .latencies
        .iter()
        .map(|(kind, [a, b])| json!({"name": kind.name(), "a": percentiles(a), "b": percentiles(b)}));
    json!({
        "schema": 1,
        "measure": comparison.measure,
        "normalise": comparison.norm.name(),
        "warnings": comparison.warnings,
        "note": Comparison::CAVEAT,
        "functions": comparison.functions.iter().map(function).collect::<Value>(),
        "metrics": comparison.metrics.iter().map(metric).collect::<Value>(),
        "pools": comparison.pools.iter().map(pool).collect::<Value>(),
        "waits": comparison.waits.iter().map(wait).collect::<Value>(),
        "latency": latency.collect::<Value>(),
    })
}

/// Writes B's flame graph, including the code that is gone. A significant change shows in a frame's name and
/// colour.
pub fn flame(comparison: &Comparison, sides: &[String; 2], out: &mut dyn Write) -> io::Result<()> {
    const GREY: [f64; 3] = [214.0, 214.0, 218.0];
    let tree = comparison.flame(1);
    let mut palette = PaletteMap::default();
    let colour = |difference: &Difference| {
        let strength = if difference.is_significant {
            0.35 + 0.65 * (comparison.points(difference).abs() / STRONG).min(1.0)
        } else {
            0.0
        };
        let full = if difference.delta() > 0.0 { [250.0, 92.0, 84.0] } else { [84.0, 156.0, 250.0] };
        let [r, g, b] = std::array::from_fn(|at| (GREY[at] + (full[at] - GREY[at]) * strength) as u8);
        Color { r, g, b }
    };
    let name = |node: NodeId| {
        let difference = comparison.frame(node);
        let change = difference
            .is_significant
            .then(|| format!(" ({})", comparison.show_change(&difference).trim_end_matches('*')));
        let name = folded::frame(tree.function(node).map_or("", |function| &function.name));
        let name = format!(
            "{name}{}{}{}",
            if tree.inferred_share(node).is_some() { " (callers inferred)" } else { "" },
            change.unwrap_or_default(),
            if node == 0 { "" } else { new_or_gone(&difference) }
        );
        // A frame at either end of a stack may be escaped, so register those spellings too.
        for spelling in [name.clone(), format!("{name}\u{200b}"), format!("_{name}")] {
            palette.insert(spelling, colour(&difference));
        }
        name
    };
    let names = Vec::from_iter((0..tree.nodes.len()).map(name));
    let stack = |node: NodeId| {
        let mut frames =
            Vec::from_iter(tree.ancestry(node).filter(|&step| step > 0).map(|step| names[step].clone()));
        frames.reverse();
        (folded::stack(frames), tree.nodes[node].own / tree.total() * 1e6)
    };
    let mut options = Options::default();
    options.title =
        format!("Change in {}: red grew, blue shrank, grey is within the noise", comparison.subject());
    options.subtitle = Some(format!("A: {}; B: {}", sides[0], sides[1]));
    options.count_name = "ppm".into();
    options.palette_map = Some(&mut palette);
    svg::draw(options, (1..tree.nodes.len()).filter(|&node| tree.nodes[node].own > 0.0).map(stack), out)
}
