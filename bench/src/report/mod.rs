//! Tables on standard output, progress on standard error.

pub mod chart;
mod table;

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr, stdout};

use anyhow::Result;
use clap::ValueEnum;
pub use table::{Cell, Format, Table};

use crate::harness::processes::proc_number;
use crate::harness::watchdog::heartbeat;

pub struct Report {
    pub format: Format,
}

impl Report {
    pub fn start(format: Format) -> Result<Self> {
        if format != Format::Json {
            writeln!(stdout(), "{}\n", machine()?)?;
        }
        Ok(Self { format })
    }

    pub fn print(&self, table: &Table) -> Result<()> {
        self.print_raw(&table.render(self.format))
    }

    pub fn print_raw(&self, text: &str) -> Result<()> {
        // This wipes the line of progress.
        if stderr().is_terminal() {
            eprint!("\r\x1b[K");
        }
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

pub fn progress(what: impl Display) {
    heartbeat();
    if stderr().is_terminal() {
        eprint!("\r\x1b[K{what} ...");
    } else {
        eprintln!("{what} ...");
    }
}

/// The name by which the command line knows a value.
pub fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().to_owned()
}

/// A size in the largest binary unit that divides it.
pub fn size(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

fn machine() -> Result<String> {
    let read = |file| std::fs::read_to_string(format!("/proc/{file}"));
    let processors = read("cpuinfo")?;
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));

    Ok(format!(
        "{}, {} cores, {:.0} GiB, Linux {}. Load average at the start: {}.",
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        std::thread::available_parallelism()?,
        mebibytes(proc_number("meminfo", "MemTotal")?) / 1024.0,
        read("sys/kernel/osrelease")?.trim(),
        read("loadavg")?.split(' ').next().unwrap_or_default(),
    ))
}
