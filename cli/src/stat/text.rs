//! `stat` for a terminal.

use std::path::Path;

use plancast::{EntryStat, HandleStat, Role, Stat};

use super::fields::{Holdings, role_name, state_name};
use crate::output::{printable, table};
use crate::units::{abridge, size, time};

/// How much of a key or a list a cell shows. JSON has it all.
const DIGEST_DIGITS: usize = 12;
const LISTED_KEYS: usize = 3;

#[rustfmt::skip]
const ENTRY_HEADER: [&str; 8] =
    ["KEY", "SIZE", "STATE", "HOLDERS", "CLAIMS", "AGE", "EXPIRES IN", "PLAN"];
#[rustfmt::skip]
const HANDLE_HEADER: [&str; 8] =
    ["SLOT", "PID", "ROLE", "ATTACHED", "HOLDS", "FOR", "WAITS FOR", "FOR"];

pub fn describe(path: &Path, stat: &Stat) -> String {
    let mut text = summary(path, stat);

    if !stat.entries.is_empty() {
        text += "\n";
        text += &table(ENTRY_HEADER, stat.entries.iter().map(entry));
    }

    if !stat.handles.is_empty() {
        let holdings = Holdings::new(stat);
        let row = |each: &HandleStat| handle(each, holdings.of(each.slot));
        text += "\n";
        text += &table(HANDLE_HEADER, stat.handles.iter().map(row));
    }
    text
}

fn summary(path: &Path, stat: &Stat) -> String {
    let counters = &stat.counters;
    format!(
        "{}\n\
         Memory   {} of {} in the arena, {} in overflow; high-water mark {}\n\
         Tables   {} of {} entries, {} of {} slots\n\
         Totals   {} published, {} freed, {} expired, {} reclaimed from the dead, {} refused for space\n",
        printable(&path.to_string_lossy()),
        size(stat.used_bytes.saturating_sub(stat.overflow_bytes)),
        size(stat.capacity_bytes),
        size(stat.overflow_bytes),
        size(counters.high_water_bytes),
        stat.entries.len(),
        stat.entry_capacity,
        stat.handles.len(),
        stat.slot_capacity,
        counters.published,
        counters.freed,
        counters.expired,
        counters.reclaimed,
        counters.refused,
    )
}

fn entry(entry: &EntryStat) -> [String; 8] {
    [
        short(entry.key),
        size(entry.bytes),
        state_name(entry.state).into(),
        entry.holders.len().to_string(),
        if entry.leased {
            "lease".into()
        } else if entry.cached {
            "cache".into()
        } else {
            entry.claims_left.to_string()
        },
        time(entry.age),
        or_dash(entry.expires_in.map(time)),
        or_dash(entry.plan.map(short)),
    ]
}

fn handle(handle: &HandleStat, holds: &[String]) -> [String; 8] {
    let role = match handle.role {
        Role::Worker { id, busy, .. } => {
            format!("worker {id}, {}", if busy { "busy" } else { "idle" })
        }
        role => role_name(role).into(),
    };
    let keys = match holds {
        [] => None,
        _ => Some(abridge(holds, LISTED_KEYS, |key| short(key)).join(", ")),
    };

    [
        handle.slot.to_string(),
        handle.pid.to_string(),
        role,
        time(handle.age),
        or_dash(keys),
        or_dash(handle.holding.map(time)),
        or_dash(handle.waits_for.map(short)),
        or_dash(handle.waiting.map(time)),
    ]
}

/// Abridges a digest. A round's key, which has dots, stays whole.
fn short(key: impl ToString) -> String {
    let mut key = key.to_string();
    if !key.contains('.') {
        key.truncate(DIGEST_DIGITS);
    }
    key
}

fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}
