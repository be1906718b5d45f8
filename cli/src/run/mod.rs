//! `plancast run`: a whole cluster on this machine, for as long as it takes to dispatch some plans.
//!
//! This process is the coordinator. [`crew`] starts the writers and workers, which run [`child`],
//! and [`cluster`] counts what each plan costs. A plan is a file's bytes, or is built by [`replay`].

pub mod child;
mod cluster;
mod crew;
mod replay;
mod report;
mod task;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use plancast::{Plan, Round};

use crate::input::{self, Input, MAX_PLAN};
use crate::output;
use crate::units::{count, parse_timeout};
use cluster::Cluster;
use replay::Replay;
use report::Line;

const DEFAULT_READERS: u32 = 4;
const MAX_PROCESSES: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// Plans to send to every reader; - for standard input [default: a built-in typed plan]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Writer processes, each with a store of its own
    #[arg(long, value_name = "H", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    hosts: u32,
    /// Reader processes on each host [default: 4; with --explain, no fewer than the plan needs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    readers: Option<u32>,
    /// Replay the shape of a Greenplum or Cloudberry EXPLAIN
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    explain: Option<PathBuf>,
    /// Materialize its redistribute motions, and start its groups in waves
    #[arg(long, requires = "explain")]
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
        if let Some(path) = &self.explain {
            let statements = input::statements(path)?;
            let replays: Vec<_> = statements
                .iter()
                .map(|s| Replay::new(s, self.hosts))
                .collect();
            let needed = replays
                .iter()
                .map(Replay::workers_per_host)
                .max()
                .unwrap_or(0);
            let mut cluster = self.start(needed.max(self.readers.unwrap_or(0).into()))?;
            for (number, replay) in (1..).zip(&replays) {
                let line = replay
                    .run(&mut cluster, number, self.staged)
                    .with_context(|| format!("{}, statement {number}", input::name(path)))?;
                self.show(&path.to_string_lossy(), line)?;
            }
            return Ok(());
        }

        // A misspelt name should not have to wait for the files before it.
        for path in self.files.iter().filter(|path| path.as_os_str() != "-") {
            path.metadata()
                .with_context(|| format!("cannot open {}", path.display()))?;
        }
        let mut cluster = self.start(self.readers.unwrap_or(DEFAULT_READERS).into())?;
        if self.files.is_empty() {
            return self.show(
                "built-in",
                broadcast(&mut cluster, &task::Slice::built_in())?,
            );
        }
        for path in &self.files {
            let bytes = Input::open(path)?.read(MAX_PLAN, "no store of `run` takes more")?;
            let line = broadcast(&mut cluster, &bytes).with_context(|| input::name(path))?;
            self.show(&path.to_string_lossy(), line)?;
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

    fn show(&self, file: &str, line: Line) -> Result<()> {
        if self.json {
            line.print_json(file)?
        } else {
            line.print_text(file)?
        }
        let left = count(line.entries_left as u64, "entry was", "entries were");
        ensure!(line.entries_left == 0, "{file}: {left} not freed");
        Ok(())
    }
}

/// Gives `content` to every reader of every host, as the one stage of a plan.
fn broadcast(cluster: &mut Cluster, content: &(impl plancast::Content + ?Sized)) -> Result<Line> {
    let mut builder = Plan::builder();
    let stage = builder.stage(content)?;
    let plan = builder.build()?;
    let payload = plan.view().stage(stage)?;
    let bytes = payload.bytes().len();
    let sent = task::sha256(payload.bytes());

    let line = cluster.measure(plan, bytes, |cluster, plan, line| {
        let round = cluster
            .hosts
            .iter()
            .fold(Round::new(cluster.key(0)), |round, &host| {
                round.place(stage, host, 0..cluster.readers)
            });
        let outcomes = cluster
            .coordinator
            .dispatch(plan, round, cluster.timeout)?
            .wait()?;
        line.add(&outcomes).map(drop)
    })?;
    ensure!(
        line.sha256.iter().eq([&sent]),
        "{sent} was sent, but readers saw {:?}",
        line.sha256
    );
    Ok(line)
}
