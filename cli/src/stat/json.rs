//! `stat --json`.

use std::path::Path;
use std::time::Duration;

use plancast::{EntryStat, HandleStat, Role, Stat};
use serde_json::{Value, json};

use super::fields::{Holdings, role_name, state_name};

pub fn describe(path: &Path, stat: &Stat) -> Value {
    let holdings = Holdings::new(stat);
    let handles = stat
        .handles
        .iter()
        .map(|each| handle(each, holdings.of(each.slot)));
    let counters = &stat.counters;

    json!({
        "path": path.to_string_lossy(),
        "size_bytes": stat.size_bytes,
        "capacity_bytes": stat.capacity_bytes,
        "used_bytes": stat.used_bytes,
        "overflow_bytes": stat.overflow_bytes,
        "entry_capacity": stat.entry_capacity,
        "slot_capacity": stat.slot_capacity,
        "entries": stat.entries.iter().map(entry).collect::<Value>(),
        "handles": handles.collect::<Value>(),
        "counters": {
            "published": counters.published,
            "freed": counters.freed,
            "expired": counters.expired,
            "reclaimed": counters.reclaimed,
            "refused": counters.refused,
            "high_water_bytes": counters.high_water_bytes,
        },
    })
}

fn entry(entry: &EntryStat) -> Value {
    json!({
        "key": entry.key.to_string(),
        "bytes": entry.bytes,
        "state": state_name(entry.state),
        "holders": entry.holders.len(),
        "claims_left": entry.claims_left,
        "leased": entry.leased,
        "cached": entry.cached,
        "plan": entry.plan.map(|key| key.to_string()),
        "age_ms": millis(entry.age),
        "expires_in_ms": entry.expires_in.map(millis),
    })
}

fn handle(handle: &HandleStat, holds: &[String]) -> Value {
    let worker = match handle.role {
        Role::Worker { id, busy, .. } => json!({ "id": id, "busy": busy }),
        _ => Value::Null,
    };
    json!({
        "slot": handle.slot,
        "pid": handle.pid,
        "role": role_name(handle.role),
        "worker": worker,
        "age_ms": millis(handle.age),
        "holds": holds,
        "holding_ms": handle.holding.map(millis),
        "waits_for": handle.waits_for.map(|key| key.to_string()),
        "waiting_ms": handle.waiting.map(millis),
    })
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
