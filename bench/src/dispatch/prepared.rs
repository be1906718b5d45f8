//! A small and a large plan, each run again and again on 16 workers.

use anyhow::{Result, ensure};

use super::cluster::Cluster;
use super::probe::{self, Probe};
use super::worker::Job;
use crate::harness::noise;
use crate::harness::race::{Entrant, race};
use crate::options::Options;
use crate::report::{Bound, Cell, Report, Table, progress, size};

const STAGES: u32 = 8;
const COUNTED_RUNS: u32 = 20;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("prepared");
    let (mut entrants, mut wire) = (Vec::new(), Vec::new());
    for bytes in [8 << 10, 16 << 20] {
        let (team, cluster) = Cluster::start(1, 16, Job::Touch)?;
        let (coordinator, stage) = (cluster.coordinator.clone(), noise(bytes / STAGES as usize));
        let prepared = Some(probe::plan(STAGES, &stage, 0)?);
        let mut entrant = Entrant::new(
            size(bytes),
            team,
            Probe {
                cluster,
                stages: STAGES,
                stage,
                prepared,
            },
        );
        let first = entrant.once(&mut ())?.done.median();
        let first_bytes = coordinator.stats().bytes_sent;
        for _ in 0..COUNTED_RUNS {
            entrant.once(&mut ())?;
        }
        let again_bytes =
            (coordinator.stats().bytes_sent - first_bytes) as f64 / f64::from(COUNTED_RUNS);
        ensure!(again_bytes > 0.0, "the coordinator counted no bytes");
        wire.push((first, first_bytes, again_bytes));
        entrants.push(entrant);
    }
    let results = race(&mut entrants, &mut (), options.budget(1000))?;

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
    for ((entrant, samples), &(first, first_bytes, again_bytes)) in
        entrants.iter().zip(&results).zip(&wire)
    {
        let figures = [
            first,
            again_bytes,
            samples.done.median(),
            samples.done.p99(),
        ]
        .map(Cell::from);
        table.row(
            [entrant.name().into(), Cell::Count(first_bytes)]
                .into_iter()
                .chain(figures),
        );
    }
    // Lengths are varints, so a few bytes may differ.
    report.target(
        "A prepared plan again, bytes sent: 16 MiB ÷ 8 KiB",
        wire[1].2 / wire[0].2,
        "×",
        Bound::AtMost(1.05),
    );
    let time = results[1].done.median() / results[0].done.median();
    report.target(
        "A prepared plan again, time: 16 MiB ÷ 8 KiB",
        time,
        "×",
        Bound::INDEPENDENT,
    );
    report.print(&table)
}
