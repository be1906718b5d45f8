//! From a plan in the coordinator's memory to 64 workers that have each walked their own stage.

use std::path::{Path, PathBuf};

use anyhow::Result;
use plancast::{Edge, Plan, StageId};
use prost::Message;

use super::baseline::{self, Sending};
use super::cluster::{Cluster, verify};
use super::plan_file;
use super::tree::{Node, STAGES, Tree};
use super::worker::Job;
use super::workload::{WORKERS, WORKERS_PER_STAGE, Work};
use crate::harness::samples::Samples;
use crate::harness::trial::{Effort, Sender, Trial, interleave};
use crate::report::{Cell, Report, Table, progress};

// The contenders' positions among the trials.
const TYPED: usize = 0;
const OPAQUE: usize = 1;
const TCP_WHOLE_PLAN: usize = 2;
const TCP_OWN_STAGE: usize = 3;
const TCP_OWN_ARCHIVE: usize = 4;
const TCP_UNCHECKED: usize = 5;

pub fn run(files: &[PathBuf], effort: Effort, report: &Report) -> Result<()> {
    // A file that cannot be read should not have to wait for hundreds of processes.
    let mut plans = Vec::new();
    for path in files {
        plans.push((path.as_path(), plan_file::read(path)?));
    }

    progress("end-to-end");
    let trials = &mut [
        start("plancast, typed", Job::Typed)?,
        start("plancast, opaque", Job::Opaque)?,
        baseline::start("TCP, whole plan", Sending::WholePlan)?,
        baseline::start("TCP, own stage", Sending::OwnStage)?,
        baseline::start("TCP, own stage, typed", Sending::OwnArchive)?,
        baseline::start("TCP, own stage, unchecked", Sending::OwnUncheckedArchive)?,
    ];

    if plans.is_empty() {
        synthetic(trials, effort, report)
    } else {
        real(trials, plans, effort, report)
    }
}

fn real(
    trials: &mut [Trial<Work>],
    plans: Vec<(&Path, Tree)>,
    effort: Effort,
    report: &Report,
) -> Result<()> {
    let mut table = Table::new(
        "Real plans to 64 workers, as multiples of plancast with typed stages",
        &[
            "Plan",
            "Nodes",
            "Protobuf bytes",
            "plancast µs",
            "plancast CPU µs",
            "Opaque",
            "Opaque, CPU",
            "TCP",
            "TCP, CPU",
            "TCP by stage",
            "TCP by stage, CPU",
            "TCP typed",
            "TCP typed, CPU",
            "TCP unchecked",
            "TCP unchecked, CPU",
        ],
    );

    for (path, tree) in plans {
        progress(format_args!("end-to-end: {}", path.display()));
        let nodes = tree.stages.iter().map(Node::count).sum::<usize>();
        let bytes = tree.encoded_len();
        let results = interleave(trials, &mut Work::new(tree, 1), effort.budget(300))?;

        // The folder tells apart the suites, whose files have the same names.
        let outer_folders = path.iter().count().saturating_sub(2);
        let name: PathBuf = path.iter().skip(outer_folders).collect();

        let typed = &results[TYPED];
        let mut cells = vec![
            name.display().to_string().into(),
            Cell::Count(nodes as u64),
            Cell::Count(bytes as u64),
            typed.ready.median().into(),
            typed.cpu().into(),
        ];
        for other in &results[OPAQUE..] {
            cells.extend(ratios(other, typed).map(Cell::ratio));
        }
        table.row(cells);
    }

    report.print(&table)
}

/// Of time until ready, and of CPU.
pub fn ratios(samples: &Samples, base: &Samples) -> [f64; 2] {
    [
        samples.ready.median() / base.ready.median(),
        samples.cpu() / base.cpu(),
    ]
}

fn synthetic(trials: &mut [Trial<Work>], effort: Effort, report: &Report) -> Result<()> {
    let work = &mut Work::new(Tree::synthetic(), 1);
    let mut cold = Vec::new();
    for trial in trials.iter_mut() {
        cold.push(trial.once(work)?);
    }
    let warm = interleave(trials, work, effort.budget(2000))?;

    let bytes = Cell::Count(work.tree.encoded_len() as u64).text();
    let mut table = Table::new(
        format!(
            "A plan of 8 stages and {bytes} bytes as protobuf, from the coordinator to 64 workers"
        ),
        &[
            "Contender",
            "Ready µs",
            "p99 µs",
            "Cold µs",
            "Outcomes in, µs",
            "CPU µs",
            "Time",
            "CPU",
        ],
    );
    for ((trial, cold), samples) in trials.iter().zip(&cold).zip(&warm) {
        let [time, cpu] = ratios(samples, &warm[TYPED]);
        table.row([
            trial.name().into(),
            samples.ready.median().into(),
            samples.ready.p99().into(),
            cold.ready.median().into(),
            samples.done.median().into(),
            samples.cpu().into(),
            Cell::ratio(time),
            Cell::ratio(cpu),
        ]);
    }
    report.print(&table)?;
    report.print(&gains(trials, &warm))
}

fn gains(trials: &[Trial<Work>], warm: &[Samples]) -> Table {
    let title = "The same: what an engine gains over each baseline";
    let mut table = Table::new(title, &["Baseline", "Contender", "Time", "CPU"]);

    for (baseline, ours) in [
        (TCP_WHOLE_PLAN, TYPED),
        (TCP_OWN_STAGE, TYPED),
        (TCP_OWN_ARCHIVE, TYPED),
        (TCP_UNCHECKED, TYPED),
        (TCP_WHOLE_PLAN, OPAQUE),
        (TCP_OWN_STAGE, OPAQUE),
    ] {
        let [time, cpu] = ratios(&warm[baseline], &warm[ours]);
        table.row([
            trials[baseline].name().into(),
            trials[ours].name().into(),
            Cell::ratio(time),
            Cell::ratio(cpu),
        ]);
    }
    table
}

fn start(name: &str, job: Job) -> Result<Trial<Work>> {
    let (testbed, cluster) = Cluster::start(1, WORKERS, job)?;
    Ok(Trial::new(name, testbed, Dispatcher::new(cluster, job)))
}

/// Runs each stage on the same eight workers of every host.
pub struct Dispatcher {
    cluster: Cluster,
    job: Job,
    expected: u64,
}

impl Dispatcher {
    pub fn new(cluster: Cluster, job: Job) -> Self {
        Self {
            cluster,
            job,
            expected: 0,
        }
    }

    fn serialize(&self, tree: &Tree) -> Result<Plan> {
        let is_typed = matches!(self.job, Job::Typed);
        let mut plan = Plan::builder();
        if is_typed {
            plan.common(&tree.common)?;
        } else {
            plan.common(&tree.common.encode_to_vec())?;
        }

        for stage in &tree.stages {
            let id = if is_typed {
                plan.stage(stage)?
            } else {
                plan.stage(&stage.encode_to_vec())?
            };
            if id.0 > 0 {
                plan.edge(StageId(id.0 - 1), id, Edge::Streaming);
            }
        }
        Ok(plan.build()?)
    }
}

impl Sender<Work> for Dispatcher {
    fn prepare(&mut self, work: &mut Work, round: u32) -> Result<u64> {
        self.expected = work.stamp(round);
        Ok(self.expected)
    }

    fn send(&mut self, work: &Work, query: u32) -> Result<()> {
        let plan = self.serialize(&work.tree)?;

        let mut round = self.cluster.round(1, query);
        for stage in 0..STAGES as u32 {
            let first = stage * WORKERS_PER_STAGE;
            let workers = first..first + WORKERS_PER_STAGE;
            for &host in &self.cluster.hosts {
                round = round.place(StageId(stage), host, workers.clone());
            }
        }

        let tasks = self.cluster.hosts.len() as u32 * WORKERS;
        verify(&self.cluster.run(&plan, round)?, tasks, self.expected)
    }
}
