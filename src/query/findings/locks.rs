//! Findings about threads and goroutines that wait for each other.

use itertools::Itertools;

use super::waits::{MIN_WAIT, WaitFacts};
use super::{RuleMatch, percent};
use crate::model::{Lock, LockKind, SeriesId, WaitReason};
use crate::query::{Attribution, Awaited, Contention, WaitKind, share};

/// A deadlock comes before every other finding.
const DEADLOCK_IMPACT: f64 = 1000.0;
const MAX_DESCRIBED: usize = 6;

pub fn deadlock(facts: &WaitFacts) -> Option<RuleMatch> {
    let (cycle, others) = facts.deadlocks.split_first()?;
    let mut members = cycle.iter().take(MAX_DESCRIBED).map(|member| member.describe()).join("; ");
    if cycle.len() > MAX_DESCRIBED {
        members += &format!("; and {} more threads", cycle.len() - MAX_DESCRIBED);
    }
    let advice = if cycle.len() == 1 {
        "Unlock it first, or make it recursive."
    } else {
        "Take these locks in one order everywhere."
    };
    Some(RuleMatch {
        impact: DEADLOCK_IMPACT,
        function: Some(cycle[0].function.clone()),
        line: cycle[0].line.clone(),
        evidence: format!("Deadlock: {members}"),
        names_function: true,
        detail: (!others.is_empty()).then(|| format!("There are {} cycles in all.", facts.deadlocks.len())),
        advice: advice.into(),
    })
}

/// A sentence on what holds the waiters up, if that is known for a good part of the time.
fn holder(contention: &Contention) -> Option<String> {
    let functions = contention.holding_functions();
    let known: f64 = functions.iter().map(|doing| doing.weight).sum();
    let doing = functions
        .first()
        .filter(|doing| doing.function.unnamed.is_none() && known * 5.0 >= contention.waited)?;
    let threads = contention.holders.iter().filter(|holder| holder.doing.function == doing.function);
    let subject = match threads.unique_by(|holder| holder.thread).exactly_one() {
        Ok(only) => format!("{} ({}) holds it", only.name, only.thread.tid),
        Err(_) => "It is held".into(),
    };
    let state = doing.reason.map(|reason| format!(" ({})", reason.name())).unwrap_or_default();
    let part = percent(share(doing.weight, known));
    Some(format!("{subject} in {}{state} for ~{part} of that.", doing.function.name))
}

/// How much the wait matters, and for what percentage of one thread's time it lasts, if both are enough for a finding.
fn weigh(facts: &WaitFacts, waited: f64) -> Option<(f64, f64)> {
    let of_thread = share(waited, facts.scope.length().0 as f64);
    let impact = share(waited, waited + facts.scope.usage().cpu() as f64);
    (waited >= MIN_WAIT && of_thread >= 20.0 && impact >= 15.0).then_some((impact, of_thread))
}

pub fn contention(facts: &WaitFacts) -> Option<RuleMatch> {
    let in_cycle =
        |lock: &Lock| facts.deadlocks.iter().flatten().any(|member| member.wants.as_ref() == Some(lock));
    let is_mutex = |contention: &&Contention| {
        contention.wait_kind == WaitKind::Contended
            && contention.lock().is_some_and(|lock| lock.kind != LockKind::Interpreter && !in_cycle(lock))
    };
    let of_mutex = facts.awaited.iter().find(is_mutex).and_then(|worst| mutex(facts, worst));
    of_mutex.or_else(|| blocked_requests(facts))
}

fn mutex(facts: &WaitFacts, worst: &Contention) -> Option<RuleMatch> {
    let (impact, of_thread) = weigh(facts, worst.waited)?;
    let lock = &worst.awaited;
    let evidence = match worst.threads {
        0 => format!("~{:.1} goroutines on average wait for the lock {lock}", of_thread / 100.0),
        1 => format!("A thread waits for the lock {lock} ~{} of the time", percent(of_thread)),
        threads => format!(
            "{threads} threads wait for the lock {lock} ~{} of the time",
            percent(of_thread / threads as f64)
        ),
    };
    let detail = holder(worst);
    let all_cpu = facts.scope.clone().only(None).usage().cpu() as f64;
    let advice = match share(worst.waited, worst.waited + all_cpu) {
        99.9.. if detail.is_none() => {
            "Nothing else runs: look for a deadlock, or for a lock holder that is itself waiting."
        }
        _ => "Try holding the lock for less time, or splitting the data that it guards.",
    };
    let function = worst.main_waiter().cloned();
    Some(RuleMatch { impact, function, evidence, detail, advice: advice.into(), ..RuleMatch::default() })
}

/// Requests wait for other threads or processes through something else than a futex, as a database's do for a row.
fn blocked_requests(facts: &WaitFacts) -> Option<RuleMatch> {
    let is_blocker =
        |it: &&Contention| matches!(it.awaited, Awaited::Thread(..)) && it.wait_kind == WaitKind::InRequest;
    let blockers = Vec::from_iter(facts.awaited.iter().filter(is_blocker));
    let worst = blockers.first()?;
    let doing = &worst.holders.first()?.doing;
    // Other findings name the file or the peer.
    if matches!(doing.reason, Some(WaitReason::Disk | WaitReason::Network)) {
        return None;
    }
    let (impact, of_thread) = weigh(facts, blockers.iter().map(|blocker| blocker.waited).sum())?;
    Some(RuleMatch {
        impact,
        function: worst.main_waiter().cloned(),
        evidence: format!("~{:.1} requests on average wait for another thread or process", of_thread / 100.0),
        detail: Some(format!("They wait longest for {}.", worst.awaited)),
        advice: "The blockers flame shows what that is doing meanwhile.".into(),
        ..RuleMatch::default()
    })
}

/// Threads wait for the GIL, or for Ruby's lock like it. The function is the one that runs meanwhile, and so holds it.
pub fn interpreter_lock(facts: &WaitFacts) -> Option<RuleMatch> {
    let is_gil = |it: &&Contention| it.lock().is_some_and(|lock| lock.kind == LockKind::Interpreter);
    let worst = facts.awaited.iter().find(is_gil)?;
    let (impact, of_thread) = weigh(facts, worst.waited)?;
    let running = facts.scope.clone().only(None).showing(SeriesId::PRIMARY);
    Some(RuleMatch {
        impact,
        function: Attribution::of(&running)
            .ranked(running.recording)
            .into_iter()
            .next()
            .map(|holder| holder.function),
        evidence: format!(
            "Only one thread at a time can run bytecode: ~{:.1} on average wait for the {} while another runs",
            of_thread / 100.0,
            worst.awaited
        ),
        advice: "More threads will not help. Try more processes, or doing less in that function.".into(),
        ..RuleMatch::default()
    })
}
