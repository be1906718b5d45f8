//! `stat` for a terminal.

use std::path::Path;

use plancast::{EntryStat, HandleStat, Role, Stat};

use super::{holdings, role_name, state_name};
use crate::output::printable;
use crate::output::table;
use crate::units::{size, time};

/// How much of a key or a list a cell shows. JSON has it all.
const DIGEST_DIGITS: usize = 12;
const LISTED_KEYS: usize = 3;

pub fn describe(path: &Path, stat: &Stat) -> String {
    let counters = &stat.counters;
    let mut text = format!(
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
    );
    if !stat.entries.is_empty() {
        let header = [
            "KEY",
            "SIZE",
            "STATE",
            "HOLDERS",
            "CLAIMS",
            "AGE",
            "EXPIRES IN",
            "PLAN",
        ];
        text = text + "\n" + &table(header, stat.entries.iter().map(entry));
    }
    if !stat.handles.is_empty() {
        let mut held = holdings(stat);
        let row = |h: &HandleStat| handle(h, &held.remove(&h.slot).unwrap_or_default());
        let header = [
            "SLOT",
            "PID",
            "ROLE",
            "ATTACHED",
            "HOLDS",
            "FOR",
            "WAITS FOR",
            "FOR",
        ];
        text = text + "\n" + &table(header, stat.handles.iter().map(row));
    }
    text
}

fn entry(entry: &EntryStat) -> [String; 8] {
    [
        short(entry.key),
        size(entry.bytes),
        state_name(entry.state).into(),
        entry.holders.len().to_string(),
        if entry.leased {
            "lease".into()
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
    let more = (holds.len() > LISTED_KEYS).then(|| format!("{} more", holds.len() - LISTED_KEYS));
    let keys: Vec<_> = holds
        .iter()
        .take(LISTED_KEYS)
        .map(short)
        .chain(more)
        .collect();
    [
        handle.slot.to_string(),
        handle.pid.to_string(),
        role,
        time(handle.age),
        or_dash((!keys.is_empty()).then(|| keys.join(", "))),
        or_dash(handle.holding.map(time)),
        or_dash(handle.waits_for.map(short)),
        or_dash(handle.waiting.map(time)),
    ]
}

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
