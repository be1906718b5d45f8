//! `plancast inspect`: what dispatching a real plan takes.

mod dot;
mod report;
mod table;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use clap::value_parser;

use crate::{input, output};
use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// The output of EXPLAIN, as text or JSON; - for standard input
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw the stages, edges and groups for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Segment hosts that each stage's processes are spread over
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    hosts: u32,
    /// Processes of a DML stage that the plan does not size [default: as its widest stage, or one per host]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    segments: Option<u32>,
}

#[derive(serde::Serialize)]
struct Json<'a> {
    statements: &'a [Report<'a>],
}

impl Args {
    pub fn run(&self) -> anyhow::Result<()> {
        let statements = input::statements(&self.file)?;
        let reports: Vec<_> = statements
            .iter()
            .map(|statement| Report::new(statement, self.hosts, self.segments))
            .collect();

        if self.json {
            let statements = &reports;
            return Ok(output::indented_json(&Json { statements })?);
        }

        let mut out = BufWriter::new(io::stdout().lock());
        if self.dot {
            dot::write(&mut out, &reports)?;
        } else {
            table::write(&mut out, &reports)?;
        }
        Ok(out.flush()?)
    }
}
