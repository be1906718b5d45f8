//! Far more tasks than workers, each for whichever worker is free.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use plancast::{Outcomes, Plan};
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, Hosts};
use super::worker::Job;
use crate::harness::board::Board;
use crate::harness::checksum;
use crate::harness::processes::{self, Role};
use crate::harness::samples::Series;
use crate::harness::scratch::Paths;
use crate::harness::trial::{Effort, Testbed};
use crate::report::{Cell, Report, Table, progress};

const EMPTY_TASKS: u32 = 100_000;
/// Hosts, and the workers of each.
const POOL_SIZES: [(u32, u32); 4] = [(1, 1), (1, 4), (1, 16), (4, 4)];
const REPEATS: u32 = 5;

/// How long a task takes on each of four hosts.
const TASK_MILLISECONDS: [u64; 4] = [50, 5, 5, 5];
const WORKERS_PER_HOST: u32 = 4;

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    empty_tasks(effort, report)?;
    slow_host(effort, report)
}

/// What each of a number of tasks or hand-offs has taken.
#[derive(Default)]
struct Cost {
    elapsed: Series,
    cpu: Series,
}

impl Cost {
    fn measure(
        &mut self,
        testbed: &Testbed,
        count: u32,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let cpu = || anyhow::Ok(testbed.processes.cpu()? + processes::cpu(getpid())?);
        let cpu_before = cpu()?;
        let start = Instant::now();
        work()?;

        self.elapsed.push(start.elapsed() / count);
        self.cpu.push((cpu()? - cpu_before) / count);
        Ok(())
    }
}

fn empty_tasks(effort: Effort, report: &Report) -> Result<()> {
    let tasks = effort.times(EMPTY_TASKS).min(EMPTY_TASKS);

    let mut pair = Testbed::new(1)?;
    let paths = pair.scratch.clone();
    pair.start_readers(|_| Replier(paths.clone()))?;
    let mut bare = Cost::default();

    let mut pools = Vec::new();
    for (hosts, workers) in POOL_SIZES {
        let (testbed, cluster) = Cluster::start(hosts, workers, Job::Empty)?;
        pools.push((testbed, cluster, Cost::default()));
    }

    for query in 0..effort.times(REPEATS) {
        progress("pool: empty tasks");
        bare.measure(&pair, tasks, || {
            hand_off(&pair.board, tasks);
            Ok(())
        })?;
        for (testbed, cluster, cost) in &mut pools {
            cost.measure(testbed, tasks, || {
                run_stage(cluster, query, tasks).map(drop)
            })?;
        }
    }

    let mut table = Table::new(
        format!("{tasks} empty tasks on any free worker"),
        &["Contender", "µs each", "Ratio", "CPU µs each", "CPU ratio"],
    );
    let mut row = |name: &str, cost: &Cost| {
        table.row([
            name.into(),
            cost.elapsed.median().into(),
            Cell::ratio(cost.elapsed.median() / bare.elapsed.median()),
            cost.cpu.median().into(),
            Cell::ratio(cost.cpu.median() / bare.cpu.median()),
        ]);
    };

    row("A futex hand-off and reply", &bare);
    for (_, cluster, cost) in &pools {
        row(
            &format!("{} × {} workers", cluster.hosts.len(), cluster.workers),
            cost,
        );
    }
    report.print(&table)
}

fn slow_host(effort: Effort, report: &Report) -> Result<()> {
    let tasks = effort.size(2400, 120);
    let jobs = TASK_MILLISECONDS.map(|time| (None, Job::Sleep(Duration::from_millis(time))));
    let hosts = Hosts::start(&jobs, WORKERS_PER_HOST)?;
    let cluster = hosts.join()?;

    let mut taken = Series::default();
    let mut best = Series::default();
    for query in 0..effort.times(REPEATS) {
        progress("pool: a slow host");
        let start = Instant::now();
        let outcomes = run_stage(&cluster, query, tasks)?;
        taken.push(start.elapsed());
        best.push(best_schedule(&cluster, &outcomes));
    }

    let mut table = Table::new(
        format!("{tasks} tasks on four hosts, of which one is ten times as slow"),
        &["Schedule", "Median ms", "Ratio"],
    );
    for (name, time) in [("The best possible", &best), ("Any free worker", &taken)] {
        table.row([
            name.into(),
            (time.median() / 1e3).into(),
            Cell::ratio(time.median() / best.median()),
        ]);
    }
    report.print(&table)
}

fn run_stage(cluster: &Cluster, query: u32, tasks: u32) -> Result<Outcomes> {
    let mut plan = Plan::builder();
    let stage = plan.stage("")?;
    let round = cluster.round(1, query);
    let round = match cluster.hosts[..] {
        [host] => round.place_on_any(stage, host, 0..cluster.workers, tasks),
        _ => round.place_on_pool(stage, &cluster.pool(), tasks),
    };
    let outcomes = cluster.run(&plan.build()?, round)?;

    let ran = outcomes.tasks.iter().filter(|task| task.ran).count();
    ensure!(ran == tasks as usize, "{ran} tasks ran, not {tasks}");
    Ok(outcomes)
}

/// The time with every worker busy to the end, at the pace at which its host really ran tasks. Each
/// task returns the nanoseconds that it took.
fn best_schedule(cluster: &Cluster, outcomes: &Outcomes) -> Duration {
    let mut tasks_per_second = 0.0;
    for &host in &cluster.hosts {
        let tasks = outcomes.tasks.iter().filter(|task| task.host == Some(host));
        let nanoseconds: u64 = tasks.clone().map(|task| checksum(&task.data)).sum();
        let pace = tasks.count() as f64 * 1e9 / nanoseconds.max(1) as f64;
        tasks_per_second += pace * f64::from(cluster.workers);
    }
    Duration::from_secs_f64(outcomes.tasks.len() as f64 / tasks_per_second)
}

/// Wakes the [`Replier`] and waits for its reply, `count` times.
fn hand_off(board: &Board, count: u32) {
    let last = board.published.get();
    for number in last + 1..=last + count {
        board.published.set_and_wake(number);
        board.completed.wait_for(number + 1);
    }
}

#[derive(Serialize, Deserialize)]
pub struct Replier(Paths);

impl Role for Replier {
    fn run(self) -> Result<()> {
        // This raises `completed` to 1, so each reply is one above its hand-off.
        let board = Board::open(&self.0)?;
        board.acknowledge(0);

        for number in 1.. {
            board.published.wait_for(number);
            board.completed.set_and_wake(number + 1);
        }
        Ok(())
    }
}
