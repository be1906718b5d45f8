//! Far more tasks than workers, each for whichever worker of one host is free.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use plancast::{Outcomes, Plan};
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::worker::{Job, SLOW_TASK_EVERY};
use crate::harness::board::Board;
use crate::harness::checksum;
use crate::harness::processes::{self, Role};
use crate::harness::samples::Series;
use crate::harness::scratch::Paths;
use crate::harness::trial::{Effort, Testbed};
use crate::report::{Bound, Cell, Report, Table, progress};

const EMPTY_TASKS: u32 = 100_000;
const POOL_SIZES: [u32; 3] = [1, 4, 16];
const REPEATS: u32 = 5;

const UNEVEN_WORKERS: u32 = 8;
const UNEVEN_TASKS: u32 = 1024;
const USUAL_TASK_TIME: Duration = Duration::from_millis(5);

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    empty_tasks(effort, report)?;
    uneven_tasks(effort, report)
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

fn empty_tasks(effort: Effort, report: &mut Report) -> Result<()> {
    let tasks = effort.times(EMPTY_TASKS).min(EMPTY_TASKS);

    let mut pair = Testbed::new(1)?;
    let paths = pair.scratch.clone();
    pair.start_readers(|_| Replier(paths.clone()))?;
    let mut bare = Cost::default();

    let mut pools = Vec::new();
    for workers in POOL_SIZES {
        let (testbed, cluster) = Cluster::start(1, workers, Job::Empty)?;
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
        let ratio = cost.elapsed.median() / bare.elapsed.median();
        table.row([
            name.into(),
            cost.elapsed.median().into(),
            Cell::ratio(ratio),
            cost.cpu.median().into(),
            Cell::ratio(cost.cpu.median() / bare.cpu.median()),
        ]);
        ratio
    };

    row("A futex hand-off and reply", &bare);
    for (_, cluster, cost) in &pools {
        let ratio = row(&format!("A pool of {}", cluster.workers), cost);
        let measure = format!(
            "An empty task in a pool of {} ÷ a futex hand-off and reply",
            cluster.workers
        );
        report.ratio_target(measure, ratio, Bound::AtMost(2.0));
    }
    report.print(&table)
}

fn uneven_tasks(effort: Effort, report: &mut Report) -> Result<()> {
    let tasks = effort
        .times(UNEVEN_TASKS)
        .min(UNEVEN_TASKS)
        .next_multiple_of(SLOW_TASK_EVERY);
    let (_testbed, cluster) = Cluster::start(1, UNEVEN_WORKERS, Job::Uneven(USUAL_TASK_TIME))?;

    let mut taken = Series::default();
    let mut best = Series::default();
    for query in 0..effort.times(REPEATS) {
        progress("pool: uneven tasks");
        let start = Instant::now();
        let outcomes = run_stage(&cluster, query, tasks)?;
        taken.push(start.elapsed());
        best.push(best_schedule(&outcomes));
    }

    let mut table = Table::new(
        format!("{tasks} tasks on {UNEVEN_WORKERS} workers, one in 64 ten times as slow"),
        &["Schedule", "Median ms"],
    );
    table.row(["Any free worker".into(), (taken.median() / 1e3).into()]);
    table.row(["The best possible".into(), (best.median() / 1e3).into()]);

    let measure = "A stage of uneven tasks ÷ its best schedule";
    report.ratio_target(measure, taken.median() / best.median(), Bound::AtMost(1.15));
    report.print(&table)
}

fn run_stage(cluster: &Cluster, query: u32, tasks: u32) -> Result<Outcomes> {
    let mut plan = Plan::builder();
    let stage = plan.stage("")?;
    let round =
        cluster
            .round(1, query)
            .place_on_any(stage, cluster.hosts[0], 0..cluster.workers, tasks);
    let outcomes = cluster.run(&plan.build()?, round)?;

    let ran = outcomes.tasks.iter().filter(|task| task.ran).count();
    ensure!(ran == tasks as usize, "{ran} tasks ran, not {tasks}");
    Ok(outcomes)
}

/// Each task returns the nanoseconds that it took.
fn best_schedule(outcomes: &Outcomes) -> Duration {
    let times = outcomes
        .tasks
        .iter()
        .map(|task| Duration::from_nanos(checksum(&task.data)));
    let even_share = times.clone().sum::<Duration>() / UNEVEN_WORKERS;
    times.fold(even_share, Duration::max)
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
