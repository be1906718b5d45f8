//! Ten times the readers, bytes, hosts or stages, with everything else the same.

use std::time::Duration;

use anyhow::Result;

use super::cluster::Cluster;
use super::probe::Probe;
use super::worker::Job;
use crate::grid::{Contender, Reading, Work};
use crate::harness::noise;
use crate::harness::race::{Entrant, Samples, race};
use crate::options::Options;
use crate::report::{Bound, Cell, Report, Table, progress};

/// Ten times, and a tenth more for noise.
const LINEAR: Bound = Bound::AtMost(11.0);
const ALTERNATIONS: u32 = 10;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let budget = options.budget(800);
    let mut table = Table::new(
        "Ten times the load",
        &["Step", "Before, µs", "After, µs", "Time", "CPU"],
    );
    let mut record = |what: &str, step: &str, [small, large]: [Samples; 2]| {
        let (before, after) = (small.done.median(), large.done.median());
        let (time, cpu) = (after / before, large.cpu() / small.cpu());
        table.row([
            step.into(),
            before.into(),
            after.into(),
            Cell::ratio(time),
            Cell::ratio(cpu),
        ]);
        report.target(
            format!("Ten times the {what}: the greater of time and CPU"),
            time.max(cpu),
            "×",
            LINEAR,
        );
    };
    progress("scaling");
    let readers = alternate(budget, 25, |readers| publisher(readers, 64 << 10))?;
    record("readers", "Publish 64 KiB to 25, then 250 readers", readers);
    let bytes = alternate(budget, 1, |mebibytes| {
        publisher(16, (mebibytes as usize) << 20)
    })?;
    record(
        "bytes published",
        "Publish 1, then 10 MiB to 16 readers",
        bytes,
    );
    let bytes = alternate(budget, 1, |mebibytes| {
        dispatcher(1, 1, (mebibytes as usize) << 20)
    })?;
    record(
        "bytes dispatched",
        "Dispatch 1, then 10 MiB to one worker",
        bytes,
    );
    let hosts = alternate(budget, 4, |hosts| dispatcher(hosts, 1, 8 << 10))?;
    record("hosts", "Dispatch 8 KiB to 4, then 40 hosts", hosts);
    let stages = alternate(budget, 8, |stages| dispatcher(1, stages, 1 << 10))?;
    record(
        "stages",
        "Dispatch 8, then 80 stages of 1 KiB, a worker each",
        stages,
    );
    report.print(&table)
}

/// The two sizes have different work, so they cannot share a race.
fn alternate<W>(
    budget: Duration,
    small: u32,
    enter: impl Fn(u32) -> Result<(Entrant<W>, W)>,
) -> Result<[Samples; 2]> {
    let (mut pair, mut results) = (
        [enter(small)?, enter(small * 10)?],
        <[Samples; 2]>::default(),
    );
    for _ in 0..ALTERNATIONS {
        for ((entrant, work), all) in pair.iter_mut().zip(&mut results) {
            all.absorb(race(std::slice::from_mut(entrant), work, budget / ALTERNATIONS)?.remove(0));
        }
    }
    Ok(results)
}

fn publisher(readers: u32, bytes: usize) -> Result<(Entrant<Work>, Work)> {
    Ok((
        Contender::Plancast.enter(readers, bytes)?,
        Work::new(readers, bytes, Reading::Share),
    ))
}

fn dispatcher(hosts: u32, stages: u32, stage_bytes: usize) -> Result<(Entrant<()>, ())> {
    let (team, cluster) = Cluster::start(hosts, stages, Job::Touch)?;
    let probe = Probe {
        cluster,
        stages,
        stage: noise(stage_bytes),
        prepared: None,
    };
    Ok((Entrant::new("plancast", team, probe), ()))
}
