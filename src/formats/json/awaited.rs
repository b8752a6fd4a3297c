//! The parts of the report on who and what was waited for.

use serde_json::{Value, json};

use super::round;
use super::waits::{ROWS, timed};
use crate::model::EndpointKind;
use crate::query::{self, Awaited, Contention, DeadlockedThread, Holder, Scope, WaitKind};

fn holders(contention: &Contention) -> Value {
    let holder = |Holder { thread, name, doing }: &Holder| {
        json!({
            "tid": thread.tid.0, "name": **name, "function": *doing.function.name, "state": doing.state(),
            "seconds": round(doing.weight / 1e9),
        })
    };
    contention.holders.iter().take(ROWS).map(holder).collect()
}

fn waiters(contention: &Contention) -> Value {
    contention.waiters.iter().take(ROWS).map(timed).collect()
}

pub fn locks(awaited: &[Contention]) -> Value {
    let lock = |it: &Contention| {
        let lock = it.lock()?;
        Some(json!({
            "pid": lock.pid.0,
            "address": format!("{:#x}", lock.address),
            "name": lock.name.as_deref(),
            "kind": it.kind(),
            "seconds": round(it.waited / 1e9),
            "threads": it.threads,
            "waiters": waiters(it),
            "holders": holders(it),
        }))
    };
    awaited.iter().filter_map(lock).take(ROWS).collect()
}

pub fn io(awaited: &[Contention]) -> Value {
    let endpoint = |it: &Contention| {
        let endpoint = it.endpoint()?;
        Some(json!({
            "name": *endpoint.name,
            "kind": it.kind(),
            "operation": endpoint.operation.name(),
            "incoming": endpoint.kind == EndpointKind::Clients,
            "idle": it.wait_kind == WaitKind::Idle,
            "pid": endpoint.pid.map(|pid| pid.0),
            "seconds": round(it.waited / 1e9),
            "threads": it.threads,
            "functions": it.waiters.iter().take(ROWS).map(|waiter| &*waiter.function.name).collect::<Value>(),
        }))
    };
    awaited.iter().filter_map(endpoint).take(ROWS).collect()
}

/// The threads that have held others up without a lock that stalltop can see.
pub fn blockers(awaited: &[Contention]) -> Value {
    let blocker = |it: &Contention| {
        let Awaited::Thread(key, name) = &it.awaited else { return None };
        Some(json!({
            "tid": key.tid.0, "name": **name, "seconds": round(it.waited / 1e9),
            "waiters": waiters(it), "holders": holders(it),
        }))
    };
    awaited.iter().filter_map(blocker).take(ROWS).collect()
}

pub fn deadlocks(scope: &Scope) -> Value {
    let member = |member: &DeadlockedThread| {
        json!({
            "tid": member.thread.tid.0,
            "name": *member.name,
            "holds": member.holds.as_ref().map(ToString::to_string),
            "waits_for": member.wants.as_ref().map(ToString::to_string),
            "function": *member.function.name,
            "file": member.line.as_ref().map(|line| &*line.file),
            "line": member.line.as_ref().map(|line| line.line),
        })
    };
    query::deadlocks(scope).iter().map(|cycle| cycle.iter().map(member).collect::<Value>()).collect()
}
