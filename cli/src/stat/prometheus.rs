//! `stat --prometheus`: the text exposition format, version 0.0.4.

use std::path::Path;

use plancast::Stat;

use crate::output::printable;

pub fn describe(store: &Path, stat: &Stat) -> String {
    let label = printable(&store.to_string_lossy())
        .replace('\\', r"\\")
        .replace('"', "\\\"");
    let mut text = String::new();
    let mut metric = |name: &str, help: &str, value: &dyn std::fmt::Display| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        text += &format!(
            "# HELP plancast_{name} {help}\n# TYPE plancast_{name} {kind}\n\
             plancast_{name}{{store=\"{label}\"}} {value}\n"
        );
    };
    let (counters, handles) = (&stat.counters, stat.handles.iter());
    let waits = handles.clone().filter_map(|handle| handle.waiting);
    let longest_wait = waits.clone().max().unwrap_or_default().as_secs_f64();
    let longest_hold = handles
        .filter_map(|h| h.holding)
        .max()
        .unwrap_or_default()
        .as_secs_f64();

    metric("capacity_bytes", "Size of the arena.", &stat.capacity_bytes);
    metric(
        "used_bytes",
        "Memory that entries take, overflow included.",
        &stat.used_bytes,
    );
    metric(
        "overflow_bytes",
        "Memory that entries take outside the arena.",
        &stat.overflow_bytes,
    );
    metric(
        "high_water_bytes",
        "Most memory taken at once.",
        &counters.high_water_bytes,
    );
    metric(
        "entries",
        "Entries that occupy memory.",
        &stat.entries.len(),
    );
    metric(
        "entry_capacity",
        "Entries that the store has room for.",
        &stat.entry_capacity,
    );
    metric(
        "handles",
        "Attached readers, writers and workers.",
        &stat.handles.len(),
    );
    metric(
        "slot_capacity",
        "Handles that the store has room for.",
        &stat.slot_capacity,
    );
    metric("waiters", "Readers that wait for a key.", &waits.count());
    metric(
        "longest_wait_seconds",
        "Longest wait now in progress.",
        &longest_wait,
    );
    metric(
        "longest_hold_seconds",
        "Longest hold now in progress.",
        &longest_hold,
    );
    metric("published_total", "Entries published.", &counters.published);
    metric("freed_total", "Entries freed.", &counters.freed);
    metric(
        "expired_total",
        "Entries whose time to live ran out.",
        &counters.expired,
    );
    metric(
        "reclaimed_total",
        "Holds taken back from dead processes.",
        &counters.reclaimed,
    );
    metric(
        "refused_total",
        "Publishes refused for lack of space.",
        &counters.refused,
    );
    text
}
