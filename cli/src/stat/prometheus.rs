//! `stat --prometheus`: the text exposition format, version 0.0.4.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use plancast::Stat;

use crate::output::printable;

pub fn describe(store: &Path, stat: &Stat) -> String {
    let label = printable(&store.to_string_lossy())
        .replace('\\', r"\\")
        .replace('"', "\\\"");

    let counters = &stat.counters;
    let waits: Vec<_> = stat
        .handles
        .iter()
        .filter_map(|handle| handle.waiting)
        .collect();
    let holds: Vec<_> = stat
        .handles
        .iter()
        .filter_map(|handle| handle.holding)
        .collect();

    #[rustfmt::skip]
    let metrics: [(&str, &str, &dyn Display); 16] = [
        ("capacity_bytes", "Size of the arena.", &stat.capacity_bytes),
        ("used_bytes", "Memory that entries take, overflow included.", &stat.used_bytes),
        ("overflow_bytes", "Memory that entries take outside the arena.", &stat.overflow_bytes),
        ("high_water_bytes", "Most memory taken at once.", &counters.high_water_bytes),
        ("entries", "Entries that occupy memory.", &stat.entries.len()),
        ("entry_capacity", "Entries that the store has room for.", &stat.entry_capacity),
        ("handles", "Attached readers, writers and workers.", &stat.handles.len()),
        ("slot_capacity", "Handles that the store has room for.", &stat.slot_capacity),
        ("waiters", "Readers that wait for a key.", &waits.len()),
        ("longest_wait_seconds", "Longest wait now in progress.", &longest_seconds(&waits)),
        ("longest_hold_seconds", "Longest hold now in progress.", &longest_seconds(&holds)),
        ("published_total", "Entries published.", &counters.published),
        ("freed_total", "Entries freed.", &counters.freed),
        ("expired_total", "Entries whose time to live ran out.", &counters.expired),
        ("reclaimed_total", "Holds taken back from dead processes.", &counters.reclaimed),
        ("refused_total", "Publishes refused for lack of space.", &counters.refused),
    ];

    let mut text = String::new();
    for (name, help, value) in metrics {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        text += &format!("# HELP plancast_{name} {help}\n");
        text += &format!("# TYPE plancast_{name} {kind}\n");
        text += &format!("plancast_{name}{{store=\"{label}\"}} {value}\n");
    }
    text
}

fn longest_seconds(times: &[Duration]) -> f64 {
    times.iter().max().map_or(0.0, Duration::as_secs_f64)
}
