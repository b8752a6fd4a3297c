//! The parts of the report on time off the CPU, and on what was traced.

use serde_json::{Value, json};

use super::{histogram, round};
use crate::model::{Figure, Span, Text, Tracer, WaitReason};
use crate::query::{
    self, Attribution, Contributor, Durations, GroupStats, Latency, Scope, SlowCalls, ThreadStates,
    ThreadStatus, share, spans, spinners,
};

/// The limit on each list that would otherwise grow with the size of the program.
pub(super) const ROWS: usize = 100;

type Latencies = [(Latency, Result<Durations, Text>)];

/// Sets `key` to the figure. Where only a bound is known, it is null, and the bound is under the
/// same key in `at_least` or `at_most`.
fn put(object: &mut Value, key: &str, figure: &Figure, convert: fn(f64) -> Value) {
    object[key] = json!(figure.value().map(convert));
    match *figure {
        Figure::AtLeast(bound) => object["at_least"][key] = convert(bound),
        Figure::AtMost(bound) => object["at_most"][key] = convert(bound),
        _ => {}
    }
}

fn whole(value: f64) -> Value {
    json!(value.round() as u64)
}

/// The percentiles, and the number of durations that they are based on.
pub fn percentiles(durations: &Durations) -> Value {
    let mut object = histogram(&durations.histogram);
    for (key, percent) in
        [("p50_us", 50.0), ("p90_us", 90.0), ("p99_us", 99.0), ("p999_us", 99.9), ("max_us", 100.0)]
    {
        if let Some(figure) = durations.percentile(percent) {
            put(&mut object, key, &figure, |nanos| json!(nanos.round() / 1000.0));
        }
    }
    object
}

fn durations(durations: &Durations) -> Value {
    let mut object = percentiles(durations);
    if let Some(duty_cycle) = &durations.duty_cycle {
        put(&mut object, "count", &durations.count, whole);
        put(&mut object, "per_s", &durations.per_second, |rate| json!(round(rate)));
        object["timed"] = json!(durations.histogram.count());
        object["missed"] = json!(durations.missed);
        object["traced_pct"] = json!(round(duty_cycle.traced_percent()));
        object["estimated"] = json!(duty_cycle.is_estimated());
    }
    object
}

fn syscall(found: &Durations) -> Value {
    let mut object = durations(found);
    put(&mut object, "bytes", &found.bytes, whole);
    object
}

fn slow_calls(calls: &SlowCalls) -> Value {
    let contributor = |it: &Contributor| json!({"name": *it.function.name, "state": it.state(), "slow_us": round(it.weight / 1e3), "ordinary_us": round(it.usual / 1e3)});
    json!({
        "from_us": calls.least().0 as f64 / 1e3,
        "count": calls.slow,
        "functions": calls.contributors.iter().take(ROWS).map(contributor).collect::<Value>(),
    })
}

pub fn latency(scope: &Scope, latencies: &Latencies) -> Value {
    let mut all = json!({"runqueue": null, "wakeup": null, "blocked": null, "request": null, "service": null, "gc_pause": null, "functions": {}, "syscalls": {}});
    for (kind, found) in latencies {
        let mut object = json!(found.as_ref().ok().map(durations));
        let place = match (kind, found) {
            // The report has this latency under `load`.
            (Latency::Sent, _) => continue,
            (Latency::Requests, _) => &mut all["request"],
            (Latency::Of(Span::GcPause), _) => &mut all["gc_pause"],
            (Latency::Of(Span::Runqueue), _) => &mut all["runqueue"],
            (Latency::Of(Span::Wakeup), _) => &mut all["wakeup"],
            (Latency::Of(Span::Blocked), _) => &mut all["blocked"],
            (Latency::Of(Span::Service), found) => {
                if found.is_ok() {
                    object["estimated"] = json!(true);
                }
                &mut all["service"]
            }
            (Latency::Of(Span::Call(function)), found) => {
                if let Ok(found) = found {
                    object["nested"] = json!(found.nested);
                    object["slow"] = json!(SlowCalls::of(scope, function, None).as_ref().map(slow_calls));
                }
                &mut all["functions"][&**function]
            }
            (Latency::Of(Span::Syscall(name)), found) => {
                object = json!(found.as_ref().ok().map(syscall));
                &mut all["syscalls"][&**name]
            }
        };
        *place = object;
    }
    all
}

/// Adds what the row's threads waited for, and their system calls.
pub fn with_states(mut object: Value, scope: &Scope, row: &GroupStats) -> Value {
    let states = ThreadStates::of(scope, scope.intervals, &row.members);
    let percent =
        |reason: WaitReason| (reason.name(), round(share(states.waiting(reason), scope.length().0 as f64)));
    object["waits_pct"] =
        json!(scope.recording.waits().map(|_| Value::from_iter(WaitReason::all().map(percent))));
    let status = ThreadStatus::of(scope, &row.members);
    object["state"] = json!(status.as_ref().map(ThreadStatus::name));
    let (awaited, blocker) = match status {
        Some(ThreadStatus::Waiting { awaited, blocker, .. }) => (awaited, blocker),
        _ => (None, None),
    };
    object["waits_for"] = json!(awaited.as_deref());
    object["blocker_tid"] = json!(blocker.map(|tid| tid.0));
    let is_traced = scope.duty_cycle(Tracer::Syscalls).total.wanted.0 > 0;
    let calls = is_traced.then(|| spans(&scope.clone().only(Some(&row.group)), Tracer::Syscalls));
    let named = |(span, found): (Span, Durations)| {
        if let Span::Syscall(name) = span { Some((name.to_string(), syscall(&found))) } else { None }
    };
    object["syscalls"] = json!(calls.map(|calls| calls.into_iter().filter_map(named).collect::<Value>()));
    object
}

pub(super) fn timed(contributor: &Contributor) -> Value {
    json!({"name": *contributor.function.name, "state": contributor.state(), "seconds": round(contributor.weight / 1e9)})
}

pub fn waits(scope: &Scope) -> Option<Value> {
    Some(Attribution::of(&scope.waiting()?).ranked(scope.recording).iter().take(ROWS).map(timed).collect())
}

pub fn spinning(scope: &Scope) -> Value {
    let spinners = spinners(scope).into_iter().take(ROWS);
    spinners.map(|(cause, it)| json!({"name": *it.function.name, "cause": cause.name(), "seconds": round(it.weight / 1e9)})).collect()
}

pub fn allocations(scope: &Scope) -> Option<Value> {
    let all = query::allocations(scope)?;
    let duty_cycle = scope.duty_cycle(Tracer::Allocations);
    let with_amounts = |mut object: Value, amounts: &query::Allocated| {
        put(&mut object, "count", &amounts.count, whole);
        put(&mut object, "bytes", &amounts.bytes, whole);
        object
    };
    let functions = all.functions.iter().take(ROWS);
    let functions =
        functions.map(|(function, amounts)| with_amounts(json!({"name": *function.name}), amounts));
    let object = json!({
        "traced_pct": round(duty_cycle.traced_percent()),
        "estimated": duty_cycle.is_estimated(),
        "functions": functions.collect::<Value>(),
    });
    Some(with_amounts(object, &all.total))
}
