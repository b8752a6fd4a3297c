//! The report's tables of threads, functions and hot code.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::{ROWS, columns, more, stalled};
use crate::model::{Format, Function, SourceLine, Unnamed};
use crate::query::{
    CallTree, Cost, Costs, Group, Grouping, Hot, Rates, Scope, ThreadStatus, regions, rows, sources,
};

const REGIONS: usize = 5;

pub fn write_threads(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let has_ipc = Rates::of(scope).ipc.value().is_some();
    let ipc = |cell: &str| if has_ipc { columns([cell], 7) } else { String::new() };
    let times = columns(["CPU%", "USER", "SYS", "QUEUE"], 7);
    let counts = columns(["STALL", "CS/s", "FLT/s"], 7);
    let state = if scope.recording.waits().is_some() { "  STATE" } else { "" };
    writeln!(out, "\n{:>9} {:<15}{times}{}{counts}{state}", "TID", "THREAD", ipc("IPC"))?;
    let threads = rows(scope, Grouping::Thread);
    for row in threads.iter().take(ROWS) {
        let Group::Thread(key) = &row.group else { continue };
        let rates = &row.rates;
        let times = columns(
            [&rates.cpu, &rates.user, &rates.system, &rates.queued].map(|time| time.show(Format::Share)),
            7,
        );
        let counters = ipc(&rates.ipc.show(Format::Ratio)) + &columns([rates.stalled.show(Format::Share)], 7);
        let counts = columns([&rates.switches, &rates.faults].map(|count| count.show(Format::Count)), 7);
        let state =
            ThreadStatus::of(scope, &row.members).map(|status| format!("  {status}")).unwrap_or_default();
        let title = row.title.as_ref().map(|title| format!("  ({title})")).unwrap_or_default();
        writeln!(out, "{:>9} {:<15}{times}{counters}{counts}{state}{title}", key.tid, row.name)?;
    }
    more(out, threads.len())
}

pub fn write_hot(
    scope: &Scope,
    tree: &CallTree,
    lines: &FxHashMap<Function, SourceLine>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let hot = Hot::of(tree);
    let sources = sources(tree);
    let costs = Costs::of(scope);
    let counts = |cells: [String; 3]| if costs.has_counts { columns(cells, 8) } else { String::new() };
    let titles = counts(["CYCLES", "INSTR", "IPC"].map(String::from));
    let cost = |cost: Cost| {
        let counts = counts([
            cost.cycles().show(Format::Count),
            cost.instructions().show(Format::Count),
            cost.ipc().show(Format::Ratio),
        ]);
        format!("{:>8}{counts}", cost.stalls.percent().show(Format::Share))
    };
    if hot.functions.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{}  STALL%{titles}  FUNCTION", columns(["SELF%", "TOTAL%"], 9))?;
    let running: Vec<_> = hot.functions.iter().filter(|hot| hot.own > 0.0).collect();
    for hot in running.iter().take(ROWS) {
        let shares = columns([hot.own, hot.total].map(|share| Format::Share.show(share)), 9);
        let line = lines.get(&hot.function).map(|line| format!(", {line}")).unwrap_or_default();
        writeln!(
            out,
            "{shares}{}  {}  ({}{line})",
            cost(costs.function(&hot.function)),
            hot.function.name,
            hot.function.module
        )?;
    }
    more(out, running.len())?;
    let mut unnamed = BTreeMap::<_, f64>::new();
    for hot in running.iter().filter(|hot| !matches!(hot.function.unnamed, Some(Unnamed::Marker(_)))) {
        if let Some(why) = hot.function.unnamed {
            *unnamed.entry((&hot.function.module, why)).or_default() += hot.own;
        }
    }
    for ((module, why), share) in unnamed.into_iter().filter(|row| row.1 >= 1.0) {
        writeln!(out, "  {} in {module} has no name: {}", Format::Percent.show(share), why.reason())?;
    }
    writeln!(out, "\n{:>9}  {:<13}SOURCE", "SELF%", "CLASS")?;
    for source in sources.iter().take(ROWS) {
        writeln!(out, "{:>9}  {:<13}{}", Format::Share.show(source.own), source.class.label(), source.name)?;
    }
    more(out, sources.len())?;
    if costs.has_counts {
        writeln!(out, "\n    SELF%  STALL%{titles}  MODULE")?;
        for module in hot.modules.iter().take(ROWS) {
            writeln!(
                out,
                "{:>9}{}  {}",
                Format::Share.show(module.own),
                cost(costs.module(&module.name)),
                module.name
            )?;
        }
    }
    Ok(())
}

pub fn write_regions(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    for (at, region) in regions(scope, REGIONS).iter().enumerate() {
        if at == 0 {
            writeln!(out, "\n    SELF%  {:<16}HOTTEST CODE", "STALL%")?;
        }
        let place = match (&region.line, &region.addresses) {
            (Some(line), _) => line.to_string(),
            (None, Some(addresses)) => format!("{}+{:#x}", region.function.module, addresses.start()),
            (None, None) => region.function.module.to_string(),
        };
        let stalled = stalled(&region.stalls.percent(), &region.stalls, Format::Share);
        writeln!(
            out,
            "{:>9}  {stalled:<16}{}  ({place})",
            Format::Share.show(region.share),
            region.function.name
        )?;
    }
    Ok(())
}
