//! Ten times the readers, bytes, hosts or stages, with everything else the same.

use std::time::Duration;

use anyhow::Result;

use super::cluster::Cluster;
use super::probe::Probe;
use super::worker::Job;
use crate::grid::{self, Contender, Reading, Work};
use crate::harness::samples::Samples;
use crate::harness::trial::{Effort, Trial, interleave};
use crate::harness::{KIB, MIB, noise};
use crate::report::{Bound, Cell, Report, Table, progress};

/// Ten times, and a tenth more for noise.
const LINEAR: Bound = Bound::AtMost(11.0);
const ALTERNATIONS: u32 = 10;

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    let budget = effort.budget(800);
    let mut table = Table::new(
        "Ten times the load",
        &["Step", "Before, µs", "After, µs", "Time", "CPU"],
    );
    let mut record = |what: &str, step: &str, [small, large]: [Samples; 2]| {
        let before = small.done.median();
        let after = large.done.median();
        let time = after / before;
        let cpu = large.cpu() / small.cpu();
        table.row([
            step.into(),
            before.into(),
            after.into(),
            Cell::ratio(time),
            Cell::ratio(cpu),
        ]);

        let measure = format!("Ten times the {what}: the greater of time and CPU");
        report.ratio_target(measure, time.max(cpu), LINEAR);
    };

    progress("scaling");
    let samples = alternate(budget, 25, |readers| publisher(readers, 64 * KIB))?;
    record("readers", "Publish 64 KiB to 25, then 250 readers", samples);

    let samples = alternate(budget, 1, |size| publisher(16, size as usize * MIB))?;
    let step = "Publish 1, then 10 MiB to 16 readers";
    record("bytes published", step, samples);

    let samples = alternate(budget, 1, |size| dispatcher(1, 1, size as usize * MIB))?;
    let step = "Dispatch 1, then 10 MiB to one worker";
    record("bytes dispatched", step, samples);

    let samples = alternate(budget, 4, |hosts| dispatcher(hosts, 1, 8 * KIB))?;
    record("hosts", "Dispatch 8 KiB to 4, then 40 hosts", samples);

    let samples = alternate(budget, 8, |stages| dispatcher(1, stages, KIB))?;
    let step = "Dispatch 8, then 80 stages of 1 KiB, a worker each";
    record("stages", step, samples);

    report.print(&table)
}

/// The two sizes have different work, so they cannot be interleaved as contenders are.
fn alternate<W>(
    budget: Duration,
    small: u32,
    start: impl Fn(u32) -> Result<(Trial<W>, W)>,
) -> Result<[Samples; 2]> {
    let mut pair = [start(small)?, start(small * 10)?];
    let mut results = <[Samples; 2]>::default();

    for _ in 0..ALTERNATIONS {
        for ((trial, work), all) in pair.iter_mut().zip(&mut results) {
            let alone = std::slice::from_mut(trial);
            all.absorb(interleave(alone, work, budget / ALTERNATIONS)?.remove(0));
        }
    }
    Ok(results)
}

fn publisher(readers: u32, bytes: usize) -> Result<(Trial<Work>, Work)> {
    let trial = grid::start(Contender::Plancast, readers, bytes)?;
    Ok((trial, Work::new(readers, bytes, Reading::Share)))
}

fn dispatcher(hosts: u32, stages: u32, stage_bytes: usize) -> Result<(Trial<()>, ())> {
    let (testbed, cluster) = Cluster::start(hosts, stages, Job::Touch)?;
    let probe = Probe {
        cluster,
        stages,
        stage: noise(stage_bytes),
        prepared: None,
    };
    Ok((Trial::new("plancast", testbed, probe), ()))
}
