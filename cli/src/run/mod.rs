//! `plancast run`: a whole cluster on this machine, for as long as it takes to dispatch some plans.
//!
//! This process is the coordinator. [`cluster`] starts the hosts, whose workers run [`reader`], and
//! counts what each plan costs. A plan is a file's bytes, or is built by [`replay`].

mod cluster;
mod progress;
pub mod reader;
mod replay;
mod report;
mod task;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use plancast::{Content, Plan, Round};

use crate::input::{self, Input, MAX_PLAN};
use crate::output;
use crate::units::{count, parse_timeout};
use cluster::Cluster;
use replay::Replay;
use report::Measurement;

const DEFAULT_READERS: u32 = 4;
const MAX_PROCESSES: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// Plans to send to every reader; - for standard input [default: a built-in typed plan]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Hosts, each with a store and a writer of its own
    #[arg(long, value_name = "H", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    hosts: u32,
    /// Reader processes on each host [default: 4; with --explain, no fewer than the plan needs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    readers: Option<u32>,
    /// Replay the shape of a Greenplum or Cloudberry EXPLAIN
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    explain: Option<PathBuf>,
    /// Materialize its redistribute motions, and start its groups in waves; on a terminal, with a
    /// progress bar
    // clap waives a requirement that conflicts with another argument, so the conflict is repeated.
    #[arg(long, requires = "explain", conflicts_with = "files")]
    staged: bool,
    /// Print a line of JSON for each plan
    #[arg(long)]
    json: bool,
    /// Where the stores and mailboxes go
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// Give up on a plan after this long, or `never`
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_timeout)]
    timeout: Duration,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        match &self.explain {
            Some(path) => self.replay(path),
            None => self.send_files(),
        }
    }

    fn replay(&self, path: &Path) -> Result<()> {
        let statements = input::statements(path)?;
        let replays: Vec<_> = statements
            .iter()
            .map(|statement| Replay::new(statement, self.hosts, self.staged))
            .collect();

        let needed = replays.iter().map(Replay::workers_per_host).max();
        let asked = self.readers.map(u64::from);
        let mut cluster = self.start(needed.max(asked).unwrap_or(0))?;

        for (number, replay) in (1..).zip(&replays) {
            let measurement = replay
                .run(&mut cluster, number)
                .with_context(|| format!("{}, statement {number}", input::name(path)))?;
            self.show(&path.to_string_lossy(), &measurement)?;
        }
        Ok(())
    }

    fn send_files(&self) -> Result<()> {
        // A misspelt name should not have to wait for the files before it.
        for path in self.files.iter().filter(|path| path.as_os_str() != "-") {
            path.metadata()
                .with_context(|| format!("cannot open {}", path.display()))?;
        }

        let mut cluster = self.start(self.readers.unwrap_or(DEFAULT_READERS).into())?;
        if self.files.is_empty() {
            let measurement = broadcast(&mut cluster, &task::Slice::built_in())?;
            return self.show("built-in", &measurement);
        }

        for path in &self.files {
            let bytes = Input::open(path)?.read(MAX_PLAN, "no store of `run` takes more")?;
            let measurement = broadcast(&mut cluster, &bytes).with_context(|| input::name(path))?;
            self.show(&path.to_string_lossy(), &measurement)?;
        }
        Ok(())
    }

    fn start(&self, readers: u64) -> Result<Cluster> {
        let processes = readers.saturating_add(1).saturating_mul(self.hosts.into());
        ensure!(
            processes <= MAX_PROCESSES,
            "that takes {processes} processes, over the limit of {MAX_PROCESSES}; use fewer hosts \
             or readers, or a narrower plan"
        );

        let cluster = Cluster::start(&self.dir, self.hosts, readers as u32, self.timeout)?;
        if !self.json {
            output::line(&format!(
                "Started {}, each with a store, a writer and {}.",
                count(self.hosts.into(), "host", "hosts"),
                count(readers, "reader process", "reader processes")
            ))?;
        }
        Ok(cluster)
    }

    fn show(&self, file: &str, measurement: &Measurement) -> Result<()> {
        if self.json {
            measurement.print_json(file)?;
        } else {
            measurement.print_text(file)?;
        }

        let left = measurement.entries_left as u64;
        ensure!(
            left == 0,
            "{file}: {} not freed",
            count(left, "entry was", "entries were")
        );
        Ok(())
    }
}

/// Gives `content` to every reader of every host, as the one stage of a plan.
fn broadcast(cluster: &mut Cluster, content: &(impl Content + ?Sized)) -> Result<Measurement> {
    let mut builder = Plan::builder();
    let stage = builder.stage(content)?;
    let plan = builder.build()?;

    let payload = plan.view().stage(stage)?;
    let bytes = payload.bytes().len();
    let sent = task::sha256(payload.bytes());

    let measurement = cluster.measure(plan, bytes, |cluster, plan, measurement| {
        let mut round = Round::new(cluster.key(0));
        for &host in &cluster.hosts {
            round = round.place(stage, host, 0..cluster.readers);
        }
        let query = cluster.coordinator.dispatch(plan, round, cluster.timeout)?;
        measurement.add(&query.wait()?)?;
        Ok(())
    })?;

    ensure!(
        measurement.sha256.iter().eq([&sent]),
        "{sent} was sent, but readers saw {:?}",
        measurement.sha256
    );
    Ok(measurement)
}
