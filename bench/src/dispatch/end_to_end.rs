//! From a plan in the coordinator's memory to 64 workers that have each walked their own stage.

use anyhow::{Result, ensure};
use plancast::{Edge, Plan, StageId};
use prost::Message;

use super::baseline::Sending;
use super::cluster::{Cluster, total};
use super::tree::{Node, STAGES, Tree};
use super::worker::Job;
use super::{baseline, plan_file};
use crate::harness::PATIENCE;
use crate::harness::race::{Entrant, Samples, Sender, race};
use crate::options::Options;
use crate::report::{Bound, Cell, Report, Table, progress};

pub const WORKERS_PER_STAGE: u32 = 8;
pub const WORKERS: u32 = WORKERS_PER_STAGE * STAGES as u32;

pub struct Work {
    pub tree: Tree,
    walks: u64,
}

impl Work {
    fn new(tree: Tree) -> Self {
        Self {
            walks: tree
                .stages
                .iter()
                .map(Node::walk)
                .fold(0, u64::wrapping_add),
            tree,
        }
    }

    /// Makes it a plan that no host has seen, and gives the workers' sum.
    pub fn stamp(&mut self, round: u32) -> u64 {
        self.tree.common.query = round.into();
        let queries = u64::from(round) * u64::from(WORKERS);
        self.walks
            .wrapping_mul(WORKERS_PER_STAGE.into())
            .wrapping_add(queries)
    }
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let trees = options
        .files
        .iter()
        .map(|path| plan_file::read(path))
        .collect::<Result<Vec<_>>>()?;
    progress("end-to-end");
    let entrants = &mut [
        enter("plancast, typed", Job::Typed)?,
        enter("plancast, opaque", Job::Opaque)?,
        baseline::enter("TCP, whole plan", Sending::WholePlan)?,
        baseline::enter("TCP, own stage", Sending::OwnStage)?,
        baseline::enter("TCP, own stage, typed", Sending::OwnArchive)?,
    ];
    if trees.is_empty() {
        return synthetic(entrants, options, report);
    }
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
        ],
    );
    for (path, tree) in options.files.iter().zip(trees) {
        progress(format_args!("end-to-end: {}", path.display()));
        let nodes = tree.stages.iter().map(Node::count).sum::<usize>();
        let sizes = [nodes, tree.encoded_len()].map(|size| Cell::Count(size as u64));
        let results = race(entrants, &mut Work::new(tree), options.budget(300))?;
        let typed = &results[0];
        // The folder tells apart the suites, whose files have the same names.
        let name: std::path::PathBuf = path
            .iter()
            .skip(path.iter().count().saturating_sub(2))
            .collect();
        let cells = [name.display().to_string().into()].into_iter().chain(sizes);
        let cells = cells.chain([typed.ready.median().into(), typed.cpu().into()]);
        table.row(
            cells.chain(
                results[1..]
                    .iter()
                    .flat_map(|other| ratios(other, typed).map(Cell::ratio)),
            ),
        );
    }
    report.print(&table)
}

/// Of time until ready, and of CPU.
fn ratios(samples: &Samples, base: &Samples) -> [f64; 2] {
    [
        samples.ready.median() / base.ready.median(),
        samples.cpu() / base.cpu(),
    ]
}

fn synthetic(entrants: &mut [Entrant<Work>], options: &Options, report: &mut Report) -> Result<()> {
    let work = &mut Work::new(Tree::synthetic());
    let cold = entrants
        .iter_mut()
        .map(|entrant| entrant.once(work))
        .collect::<Result<Vec<_>>>()?;
    let warm = race(entrants, work, options.budget(2000))?;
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
    for ((entrant, cold), samples) in entrants.iter().zip(&cold).zip(&warm) {
        let Samples { ready, done, .. } = samples;
        let times = [
            ready.median(),
            ready.p99(),
            cold.ready.median(),
            done.median(),
            samples.cpu(),
        ];
        let cells = [entrant.name().into()]
            .into_iter()
            .chain(times.map(Cell::from));
        table.row(cells.chain(ratios(samples, &warm[0]).map(Cell::ratio)));
    }
    report.print(&table)?;

    let title = "The same: what an engine gains over each baseline";
    let mut gains = Table::new(title, &["Baseline", "Contender", "Time", "CPU"]);
    for (baseline, ours) in [(2, 0), (3, 0), (4, 0), (2, 1), (3, 1)] {
        let names = [baseline, ours].map(|index| entrants[index].name().into());
        gains.row(
            names
                .into_iter()
                .chain(ratios(&warm[baseline], &warm[ours]).map(Cell::ratio)),
        );
    }
    for (what, ratio) in ["time", "CPU"].into_iter().zip(ratios(&warm[2], &warm[0])) {
        let measure = format!("64 workers ready, {what}: TCP and prost ÷ plancast");
        report.target(measure, ratio, "×", Bound::AtLeast(20.0));
    }
    report.print(&gains)
}

fn enter(name: &str, job: Job) -> Result<Entrant<Work>> {
    let (team, cluster) = Cluster::start(1, WORKERS, job)?;
    Ok(Entrant::new(
        name,
        team,
        Dispatcher {
            cluster,
            job,
            expected: 0,
        },
    ))
}

struct Dispatcher {
    cluster: Cluster,
    job: Job,
    expected: u64,
}

impl Dispatcher {
    fn serialize(&self, tree: &Tree) -> Result<Plan> {
        let (mut plan, is_typed) = (Plan::builder(), matches!(self.job, Job::Typed));
        if is_typed {
            plan.common(&tree.common)
        } else {
            plan.common(&tree.common.encode_to_vec())
        }?;
        for stage in &tree.stages {
            let id = if is_typed {
                plan.stage(stage)
            } else {
                plan.stage(&stage.encode_to_vec())
            }?;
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
        let (plan, cluster) = (self.serialize(&work.tree)?, &self.cluster);
        let round = (0..STAGES as u32).fold(cluster.round(1, query), |round, stage| {
            let first = stage * WORKERS_PER_STAGE;
            round.place(
                StageId(stage),
                cluster.hosts[0],
                first..first + WORKERS_PER_STAGE,
            )
        });
        let outcomes = cluster
            .coordinator
            .dispatch(&plan, round, PATIENCE)?
            .wait()?;
        ensure!(
            total(&outcomes, WORKERS)? == self.expected,
            "the outcomes differ from what was sent"
        );
        Ok(())
    }
}
