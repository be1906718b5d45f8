//! `plancast stat` and `plancast list`.

mod json;
mod prometheus;
mod text;

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use plancast::{EntryState, ErrorKind, Role, Stat, Store};
use serde_json::json;

use crate::output;
use crate::store::{Sharing, Target};
use crate::units::{parse_time, size};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Show it again and again, until interrupted
    #[arg(long)]
    watch: bool,
    /// How often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time, requires = "watch")]
    interval: Duration,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let store = self.target.open()?;
        let (before, after) = match (self.watch, io::stdout().is_terminal()) {
            (true, true) => (CLEAR_SCREEN, ""),
            (true, false) => ("", "\n"),
            (false, _) => ("", ""),
        };
        loop {
            let stat = store.stat()?;
            if self.json {
                output::json(&json::describe(store.path(), &stat))?;
            } else if self.prometheus {
                output::bytes(prometheus::describe(&self.target.store, &stat).as_bytes())?;
            } else {
                let text = text::describe(store.path(), &stat);
                output::bytes([before, &text, after].concat().as_bytes())?;
            }
            if !self.watch {
                return Ok(());
            }
            std::thread::sleep(self.interval);
        }
    }
}

#[derive(clap::Args)]
pub struct List {
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sharing: Sharing,
}

impl List {
    pub fn run(&self) -> Result<()> {
        let (mut stores, mut rows) = (Vec::new(), Vec::new());
        for name in Store::list()? {
            match self
                .sharing
                .options()
                .open(&name)
                .and_then(|store| store.stat())
            {
                Ok(stat) => {
                    let (entries, handles) = (stat.entries.len(), stat.handles.len());
                    stores.push(json!({
                        "name": name,
                        "capacity_bytes": stat.capacity_bytes,
                        "used_bytes": stat.used_bytes,
                        "entries": entries,
                        "handles": handles,
                    }));
                    let (used, capacity) = (size(stat.used_bytes), size(stat.capacity_bytes));
                    let (entries, handles) = (entries.to_string(), handles.to_string());
                    rows.push([name, used, capacity, entries, handles, String::new()]);
                }
                // It has gone since the directory was read.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Removed) => {}
                Err(error) => {
                    stores.push(json!({ "name": name, "error": error.to_string() }));
                    let unknown = || "-".to_owned();
                    rows.push([
                        name,
                        unknown(),
                        unknown(),
                        unknown(),
                        unknown(),
                        error.to_string(),
                    ]);
                }
            }
        }
        if self.json {
            return Ok(output::json(&json!({ "stores": stores }))?);
        }
        let table = output::table(
            ["STORE", "USED", "CAPACITY", "ENTRIES", "HANDLES", ""],
            rows,
        );
        Ok(output::bytes(table.as_bytes())?)
    }
}

fn state_name(state: EntryState) -> &'static str {
    match state {
        EntryState::Reserved => "reserved",
        EntryState::Live => "live",
        EntryState::Closed => "closed",
        _ => "other",
    }
}

fn role_name(role: Role) -> &'static str {
    match role {
        Role::Reader => "reader",
        Role::Writer => "writer",
        Role::Worker { .. } => "worker",
        _ => "other",
    }
}

/// The keys that each slot holds.
fn holdings(stat: &Stat) -> HashMap<usize, Vec<String>> {
    let mut held = HashMap::<_, Vec<_>>::new();
    for entry in &stat.entries {
        for &slot in &entry.holders {
            held.entry(slot).or_default().push(entry.key.to_string());
        }
    }
    held
}
