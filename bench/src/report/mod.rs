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

/// What a figure has to be.
#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
    Below(f64),
    Above(f64),
}

impl Bound {
    /// How "independent of" is judged: a ratio of 1, give or take noise.
    pub const INDEPENDENT: Self = Self::AtMost(1.25);

    pub fn admits(self, figure: f64) -> bool {
        match self {
            Self::AtMost(bound) => figure <= bound,
            Self::AtLeast(bound) => figure >= bound,
            Self::Below(bound) => figure < bound,
            Self::Above(bound) => figure > bound,
        }
    }
}

pub struct Report {
    pub format: Format,
    targets: Table,
}

impl Report {
    pub fn start(format: Format) -> Result<Self> {
        if format != Format::Json {
            writeln!(stdout(), "{}\n", machine()?)?;
        }
        Ok(Self {
            format,
            targets: Table::new("Targets", &["Measure", "Figure", "Target", "Result"]),
        })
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

    /// Adds a row to the table that ends the report.
    pub fn target(
        &mut self,
        measure: impl Into<String>,
        figure: f64,
        unit: &'static str,
        bound: Bound,
    ) {
        let (relation, limit) = match bound {
            Bound::AtMost(limit) => ("at most", limit),
            Bound::AtLeast(limit) => ("at least", limit),
            Bound::Below(limit) => ("under", limit),
            Bound::Above(limit) => ("over", limit),
        };
        let result = if bound.admits(figure) {
            "met"
        } else {
            "MISSED"
        };

        self.targets.row([
            Cell::Text(measure.into()),
            Cell::Number(figure, unit),
            format!("{relation} {}{unit}", (limit * 100.0).round() / 100.0).into(),
            result.into(),
        ]);
    }

    pub fn ratio_target(&mut self, measure: impl Into<String>, ratio: f64, bound: Bound) {
        self.target(measure, ratio, "×", bound);
    }

    pub fn finish(&self) -> Result<()> {
        self.print(&self.targets)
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
