//! The command line.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};

use crate::dispatch::fan_out::Measurement;
use crate::grid;
use crate::harness::trial::Effort;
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
    /// 100,000 empty tasks, and uneven ones, on any free worker
    Pool,
    /// From a group's last outcome to its consumer waking
    Barrier,
    /// Memory while a 2 GiB partition is written and read
    Mailbox,
    /// Shuffles across network namespaces, against an earlier release and a plain copy
    Shuffle,
    /// The coordinator's work and memory with 256 writers
    Writers,
    /// Hosts behind links of 100 Mbit/s, 1,000 writers, and sessions against an earlier release
    Cluster,
    /// A writer under too much load, with long queues, and beside 1 GiB plans and mailboxes
    Overload,
}

/// Measures plancast beside its peers, and prints each target as met or missed.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench", after_help = list_parts())]
pub struct Options {
    /// Parts to run (default: all), or plan files to send through the end-to-end part
    #[arg(value_name = "PART|FILE")]
    words: Vec<PathBuf>,
    /// Print one JSON object a line
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print the tables as Markdown
    #[arg(long)]
    markdown: bool,
    /// Multiply the time spent sampling, from 0.01 to 100
    #[arg(long, default_value_t = 1.0, value_name = "FACTOR")]
    effort: f64,
    /// Take only these measurements of the cluster part
    #[arg(long, value_delimiter = ',', value_name = "NAME,...")]
    pub only: Vec<Measurement>,
    #[command(flatten)]
    pub grid: grid::Args,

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
        options.grid.check()?;

        for word in std::mem::take(&mut options.words) {
            match Part::from_str(&word.to_string_lossy(), true) {
                Ok(part) => options.parts.push(part),
                Err(_) if word.is_file() => options.files.push(word),
                Err(_) => bail!("{word:?} is neither a part nor a file\n\n{}", list_parts()),
            }
        }

        // Cells, measurements and files choose their part. A chart only adds its own to whatever else runs.
        if options.grid.names_cells() {
            options.include(Part::Grid);
        }
        if !options.only.is_empty() {
            options.include(Part::Cluster);
        }
        // The cluster's figure for one host is that of the end-to-end part.
        let has_whole_cluster = options.parts.contains(&Part::Cluster) && options.only.is_empty();
        if has_whole_cluster || !options.files.is_empty() {
            options.include(Part::EndToEnd);
        }
        if options.parts.is_empty() {
            options.parts = Part::value_variants().to_vec();
        }
        if options.grid.chart.is_some() {
            options.include(Part::Grid);
        }
        Ok(options)
    }

    fn include(&mut self, part: Part) {
        if !self.parts.contains(&part) {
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

    pub fn effort(&self) -> Effort {
        Effort(self.effort)
    }
}

fn list_parts() -> String {
    let mut text = String::from("Parts:\n");
    for value in Part::value_variants()
        .iter()
        .filter_map(Part::to_possible_value)
    {
        let help = value.get_help().cloned().unwrap_or_default();
        text += &format!("  {:<12}{help}\n", value.get_name());
    }
    text + "\n`scripts/bench lookahead`, alone, runs the lookahead's benchmark."
}
