//! A small and a large plan, each run again and again on 16 workers.

use anyhow::{Result, ensure};

use super::cluster::Cluster;
use super::probe::{self, Probe};
use super::worker::Job;
use crate::harness::trial::{Effort, Trial, interleave};
use crate::harness::{KIB, MIB, noise};
use crate::report::{Cell, Report, Table, progress, size};

const STAGES: u32 = 8;
const COUNTED_RUNS: u32 = 20;

/// What is measured before the trials take turns.
struct FirstRuns {
    first_micros: f64,
    first_bytes: u64,
    /// The mean of the runs after the first.
    again_bytes: f64,
}

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    progress("prepared");
    let (small_trial, small) = start(8 * KIB)?;
    let (large_trial, large) = start(16 * MIB)?;
    let mut trials = [small_trial, large_trial];
    let results = interleave(&mut trials, &mut (), effort.budget(1000))?;

    let mut table = Table::new(
        "A prepared plan on 16 workers, until every outcome is in",
        &[
            "Plan",
            "First run, bytes sent",
            "First run, µs",
            "Again, bytes sent",
            "Again, µs",
            "p99 µs",
        ],
    );
    for ((trial, samples), runs) in trials.iter().zip(&results).zip([&small, &large]) {
        table.row([
            trial.name().into(),
            Cell::Count(runs.first_bytes),
            runs.first_micros.into(),
            runs.again_bytes.into(),
            samples.done.median().into(),
            samples.done.p99().into(),
        ]);
    }
    report.print(&table)
}

fn start(plan_bytes: usize) -> Result<(Trial<()>, FirstRuns)> {
    let (testbed, cluster) = Cluster::start(1, 16, Job::Touch)?;
    let coordinator = cluster.coordinator.clone();
    let stage = noise(plan_bytes / STAGES as usize);
    let probe = Probe {
        cluster,
        stages: STAGES,
        prepared: Some(probe::plan(STAGES, &stage, 0)?),
        stage,
    };
    let mut trial = Trial::new(size(plan_bytes), testbed, probe);

    let first_micros = trial.once(&mut ())?.done.median();
    let first_bytes = coordinator.stats().bytes_sent;

    for _ in 0..COUNTED_RUNS {
        trial.once(&mut ())?;
    }
    let later_bytes = coordinator.stats().bytes_sent - first_bytes;
    ensure!(later_bytes > 0, "the coordinator counted no bytes");

    let runs = FirstRuns {
        first_micros,
        first_bytes,
        again_bytes: later_bytes as f64 / f64::from(COUNTED_RUNS),
    };
    Ok((trial, runs))
}
