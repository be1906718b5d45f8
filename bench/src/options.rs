//! The command line.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};

use crate::grid;
use crate::harness::trial::Effort;
use crate::report::Format;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    /// The store alone: every contender, by readers and bytes
    Grid,
    /// The memory of one plan with 64 readers
    Memory,
    /// From the coordinator to 64 workers, against TCP
    EndToEnd,
    /// A small and a large prepared plan, run again
    Prepared,
    /// 50 MB to 16 workers, against one copy into shared memory
    LargeValue,
    /// 16 hosts of 64 workers, against a forwarder on each
    ManyWorkers,
    /// A 1 MiB plan to 64 hosts on slow links, and a small query beside it
    LargePlan,
    /// The coordinator's CPU with 1,000 hosts
    ManyHosts,
    /// 100,000 empty tasks, and a stage with one slow host
    Pool,
    /// Shuffles between two hosts, against a plain copy
    Shuffle,
    /// Ten times the tasks, retries and hosts
    Scaling,
    /// Fetching a batch ahead, against a plain loop
    Lookahead,
}

/// Measures plancast beside its peers.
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
    /// Multiply the time spent sampling, from 0.01 to 100; below 0.1, clusters are tiny too
    #[arg(long, default_value_t = 1.0, value_name = "FACTOR")]
    effort: f64,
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

        // Cells and files choose their part. A chart only adds its own to whatever else runs.
        if options.grid.names_cells() {
            options.include(Part::Grid);
        }
        if !options.files.is_empty() {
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
        text += &format!("  {:<14}{help}\n", value.get_name());
    }
    text
}
