//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{Parser, ValueEnum};

use crate::grid::{Contender, Reading};
use crate::report::Format;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    /// Every contender, by readers and bytes
    Grid,
    /// One polling reader, against iceoryx2
    Poll,
    /// The memory of one plan with 64 readers
    Memory,
    /// The cost of 256 idle waiters
    Idle,
    /// A look-up among 4 and among 4,096 entries
    Lookup,
    /// A new process's first view, in a small and a large store
    Attach,
    /// From the coordinator to 64 workers, against TCP and prost
    EndToEnd,
    /// A small and a large prepared plan, run again
    Prepared,
    /// Ten times the readers, bytes, hosts and stages
    Scaling,
    /// Plans per second with 1, 8 and 64 sessions
    Sessions,
    /// From a group's last outcome to its consumer waking
    Barrier,
    /// Memory while a 2 GiB partition is written and read
    Mailbox,
    /// The coordinator's work and memory with 256 writers
    Writers,
}

/// Measures plancast beside its peers, and prints each target as met or missed.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench", after_help = list_parts())]
pub struct Options {
    /// Parts to run (default: all), or plan files to send through the end-to-end part
    #[arg(value_name = "PART|FILE")]
    words: Vec<PathBuf>,
    /// Only the grid's 16 and 64 readers up to 1 MiB, own share
    #[arg(long)]
    pub quick: bool,
    /// Print one JSON object a line
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print the tables as Markdown
    #[arg(long)]
    markdown: bool,
    /// Draw the grid's own-share medians as an SVG file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// Multiply the time spent sampling, from 0.01 to 100
    #[arg(long, default_value_t = 1.0, value_name = "FACTOR")]
    effort: f64,
    /// The grid's reader counts, such as 16,64
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub readers: Vec<u32>,
    /// The grid's plan sizes, such as 8KiB,1MiB
    #[arg(long, value_delimiter = ',')]
    pub bytes: Vec<ByteSize>,
    /// The grid's contenders
    #[arg(long, value_delimiter = ',')]
    pub contenders: Vec<Contender>,
    /// What each of the grid's readers reads
    #[arg(long, value_delimiter = ',')]
    pub reading: Vec<Reading>,

    #[arg(skip)]
    pub parts: Vec<Part>,
    #[arg(skip)]
    pub files: Vec<PathBuf>,
}

impl Options {
    pub fn from_arguments() -> Result<Self> {
        let mut options = Self::parse();
        ensure!(
            (0.01..=100.0).contains(&options.effort),
            "--effort must be from 0.01 to 100"
        );
        for size in options.bytes.iter().map(ByteSize::as_u64) {
            ensure!(
                size.is_multiple_of(8) && (8 << 10..=256 << 20).contains(&size),
                "--bytes takes multiples of 8 from 8KiB to 256MiB, not {size}"
            );
        }
        for word in std::mem::take(&mut options.words) {
            if let Ok(part) = Part::from_str(&word.to_string_lossy(), true) {
                options.parts.push(part);
                continue;
            }
            ensure!(
                word.is_file(),
                "{word:?} is neither a part nor a file\n\n{}",
                list_parts()
            );
            options.files.push(word);
        }
        let names_cells = options.quick
            || !(options.readers.is_empty()
                && options.bytes.is_empty()
                && options.contenders.is_empty()
                && options.reading.is_empty());
        options.imply(Part::Grid, names_cells);
        options.imply(Part::EndToEnd, !options.files.is_empty());
        if options.parts.is_empty() {
            options.parts = Part::value_variants().to_vec();
        }
        options.imply(Part::Grid, options.chart.is_some());
        Ok(options)
    }

    fn imply(&mut self, part: Part, implied: bool) {
        if implied && !self.parts.contains(&part) {
            self.parts.push(part);
        }
    }

    pub fn format(&self) -> Format {
        match (self.json, self.markdown) {
            (true, _) => Format::Json,
            (_, true) => Format::Markdown,
            _ => Format::Text,
        }
    }

    /// A time to spend sampling, scaled by `--effort`.
    pub fn budget(&self, milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds).mul_f64(self.effort)
    }
}

/// The name by which the command line knows a value.
pub fn name_of(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .expect("no value is hidden")
        .get_name()
        .to_owned()
}

fn list_parts() -> String {
    let line = |part: &Part| {
        let help = part.to_possible_value()?.get_help()?.to_string();
        Some(format!("  {:<12}{help}\n", name_of(part)))
    };
    let parts: String = Part::value_variants().iter().filter_map(line).collect();
    format!("Parts:\n{parts}\n`scripts/bench lookahead`, alone, runs the lookahead's benchmark.")
}
