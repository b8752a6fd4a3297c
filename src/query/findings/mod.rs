//! Rules that say what is slow, why, and what to try. To add a finding, write its rule and list it in `RULES`.

mod code;
mod data;
mod facts;
mod io;
mod kernel;
mod leaks;
mod load;
mod locks;
mod operations;
mod scheduling;
mod serving;
mod stalls;
mod waits;

use rustc_hash::FxHashMap;

use self::facts::Facts;
use self::waits::WaitFacts;
use super::{CallTree, Scope, busiest_lines};
use crate::model::{Format, Function, SeriesId, SourceLine};

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub id: &'static str,
    /// The program's own function that is nearest to the evidence, if one function is responsible.
    pub function: Option<Function>,
    /// The line of that function, if the evidence points at one.
    pub line: Option<SourceLine>,
    /// What was seen, as a sentence.
    pub evidence: String,
    pub advice: String,
}

impl Finding {
    pub fn message(&self) -> String {
        format!("{} {}", self.evidence, self.advice)
    }
}

/// The result of a rule that matched.
#[derive(Default)]
struct RuleMatch {
    /// About what percentage of the time is affected. Findings are ranked by it.
    impact: f64,
    function: Option<Function>,
    /// The line in the function, if the rule knows a better one than its busiest.
    line: Option<SourceLine>,
    /// A sentence without the function's name or a full stop.
    evidence: String,
    /// The evidence names the function after all.
    names_function: bool,
    /// A further sentence of evidence.
    detail: Option<String>,
    advice: String,
}

struct Rule {
    id: &'static str,
    check: fn(&Facts) -> Option<RuleMatch>,
    /// The findings that explain this one. Any of them replaces it if its impact is at least half as large.
    explained_by: &'static [&'static str],
    /// Most rules are about how the target uses the CPU. The others can explain why it gets little done.
    needs_busy_target: bool,
}

impl Rule {
    const fn new(id: &'static str, check: fn(&Facts) -> Option<RuleMatch>) -> Self {
        Self { id, check, explained_by: &[], needs_busy_target: true }
    }

    const fn explained_by(self, explained_by: &'static [&'static str]) -> Self {
        Self { explained_by, ..self }
    }

    const fn even_if_idle(self) -> Self {
        Self { needs_busy_target: false, ..self }
    }
}

const LOCK_CONTENTION: &str = "lock-contention";

#[rustfmt::skip]
const RULES: &[Rule] = &[
    Rule::new("memory-bound", data::memory).explained_by(&["gc-heavy", "false-sharing"]),
    Rule::new("false-sharing", data::false_sharing),
    Rule::new("atomic-contention", stalls::atomics).explained_by(&[LOCK_CONTENTION, "false-sharing"]),
    Rule::new("spinning", stalls::spinning),
    Rule::new("clock-reads", stalls::clock_reads),
    Rule::new("branch-misses", stalls::branch_misses),
    Rule::new(LOCK_CONTENTION, code::locks),
    Rule::new("allocator-heavy", code::allocator),
    Rule::new("copy-heavy", code::copies),
    Rule::new("slow-hasher", code::hasher),
    Rule::new("vec-growth", code::growth),
    Rule::new("formatting", code::formatting),
    Rule::new("debug-build", code::debug_build),
    Rule::new("gc-heavy", code::garbage_collection),
    Rule::new("jit-warming", code::compilation),
    Rule::new("small-writes", kernel::small_writes),
    Rule::new("page-faults", kernel::page_faults).even_if_idle(),
    Rule::new("switch-storm", kernel::switches).explained_by(&[LOCK_CONTENTION, "disk-wait"]),
    Rule::new("kernel-heavy", kernel::system_time).explained_by(&["small-writes", "page-faults", "switch-storm", LOCK_CONTENTION, "clock-reads"]),
    Rule::new("noisy-neighbour", scheduling::neighbours).even_if_idle().explained_by(&["cpu-throttled"]),
    Rule::new("cpu-saturated", scheduling::saturation).even_if_idle().explained_by(&["cpu-throttled", "noisy-neighbour"]),
    Rule::new("cpu-throttled", scheduling::throttling).even_if_idle(),
    Rule::new("runqueue-delay", scheduling::queueing).even_if_idle().explained_by(&["noisy-neighbour", "cpu-saturated", "cpu-throttled", "switch-storm", LOCK_CONTENTION]),
    Rule::new("numa-remote", scheduling::numa_nodes),
    Rule::new("smt-shared", scheduling::smt_siblings),
];

/// An id, a check, and the findings that explain this one.
type WaitRule = (&'static str, fn(&WaitFacts) -> Option<RuleMatch>, &'static [&'static str]);

/// These apply however little the target runs.
const WAIT_RULES: &[WaitRule] = &[
    ("deadlock", locks::deadlock, &[]),
    ("gil-contention", locks::interpreter_lock, &[]),
    ("gc-pauses", waits::gc_pauses, &[]),
    ("event-loop-blocked", waits::blocked_event_loop, &[]),
    ("disk-wait", io::disk, &[]),
    ("network-wait", io::network, &[]),
    ("goroutine-growth", leaks::goroutines, &[]),
    ("memory-growth", leaks::memory, &["goroutine-growth"]),
];

/// A rule that matched, before the findings are ranked.
struct MatchedRule {
    id: &'static str,
    matched: RuleMatch,
    explained_by: &'static [&'static str],
}

fn percent(value: f64) -> String {
    if value < 9.5 { Format::Percent.show(value) } else { format!("{value:.0}%") }
}

pub const BACKEND_SATURATED: &str = "backend-saturated";

/// The findings for `scope`, most important first. `tree` and `lines` must be computed from the same scope.
pub fn findings(scope: &Scope, tree: &CallTree, lines: &FxHashMap<Function, SourceLine>) -> Vec<Finding> {
    // An interpreter's own functions say what it spends its time on.
    if scope.series != SeriesId::PRIMARY || scope.is_folding() {
        let lines = busiest_lines(&scope.clone().showing(SeriesId::PRIMARY));
        let scope = scope.clone().showing(SeriesId::PRIMARY).showing_interpreter(true);
        return findings(&scope, &CallTree::of(&scope), &lines);
    }
    let mut all_matches = Vec::new();
    if let Some(facts) = Facts::of(scope, tree, lines) {
        for rule in RULES.iter().filter(|rule| facts.is_busy() || !rule.needs_busy_target) {
            if let Some(matched) = (rule.check)(&facts) {
                all_matches.push(MatchedRule { id: rule.id, matched, explained_by: rule.explained_by });
            }
        }
    }
    let wait_facts = WaitFacts::of(scope);
    // The finding from off-CPU time names the lock, so it replaces the one from CPU time in the lock's slow path.
    if let Some(mut matched) = locks::contention(&wait_facts) {
        for on_cpu in all_matches.extract_if(.., |found| found.id == LOCK_CONTENTION) {
            matched.impact = matched.impact.max(on_cpu.matched.impact);
        }
        all_matches.push(MatchedRule { id: LOCK_CONTENTION, matched, explained_by: &[] });
    }
    for &(id, check, explained_by) in WAIT_RULES {
        all_matches.extend(check(&wait_facts).map(|matched| MatchedRule { id, matched, explained_by }));
    }
    if let Some((id, matched)) = load::limit(scope) {
        all_matches.push(MatchedRule { id, matched, explained_by: &[] });
    }
    let impacts: Vec<_> = all_matches.iter().map(|found| (found.id, found.matched.impact)).collect();
    all_matches.retain(|MatchedRule { matched, explained_by, .. }| {
        !impacts.iter().any(|(id, impact)| explained_by.contains(id) && *impact >= matched.impact / 2.0)
    });
    all_matches.sort_by(|a, b| b.matched.impact.total_cmp(&a.matched.impact));
    let finding = |MatchedRule { id, matched, .. }| {
        let RuleMatch { function, line, evidence, names_function, detail, advice, .. } = matched;
        let place = function.as_ref().filter(|_| !names_function).map(|function| {
            format!(", above all in {}", function.name_at(line.as_ref().or(lines.get(function))))
        });
        let detail = detail.map(|detail| format!(" {detail}"));
        let evidence = format!("{evidence}{}.{}", place.unwrap_or_default(), detail.unwrap_or_default());
        Finding { id, evidence, advice, function, line }
    };
    all_matches.into_iter().map(finding).collect()
}

#[cfg(test)]
mod tests;
