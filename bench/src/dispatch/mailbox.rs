//! A 2 GiB partition is written and read, on one host and across two, while memory is watched.

use anyhow::Result;
use plancast::GroupTiming;

use super::cluster::Cluster;
use super::exchange::{self, BATCH_BYTES, CONSUMER, PRODUCER};
use super::worker::Job;
use crate::harness::processes::{Processes, status};
use crate::report::{Bound, Report, Table, mebibytes, progress};

const BATCHES: u64 = 2048;
const FEW_BATCHES: Bound = Bound::AtMost(8.0);

struct Figures {
    /// Of the peak resident memory of the producer, the consumer and the larger writer.
    growth: [u64; 3],
    write_seconds: f64,
    read_seconds: f64,
}

pub fn run(report: &mut Report) -> Result<()> {
    let mut table = Table::new(
        "A 2 GiB partition in batches of 1 MiB: growth of peak resident memory, in MiB",
        &[
            "Consumer's host",
            "Producer",
            "Consumer",
            "Larger of the writers",
            "Write, s",
            "Read, s",
        ],
    );

    let mut most = 0;
    for (name, hosts, workers) in [("The same", 1, 2), ("Another", 2, 1)] {
        progress(format_args!("mailbox: {hosts} of 2"));
        let figures = measure(hosts, workers)?;

        let [producer, consumer, writer] = figures.growth;
        most = most.max(producer).max(consumer).max(writer);
        table.row([
            name.into(),
            mebibytes(producer).into(),
            mebibytes(consumer).into(),
            mebibytes(writer).into(),
            figures.write_seconds.into(),
            figures.read_seconds.into(),
        ]);
    }

    let measure = "The most memory of any process, for a 2 GiB partition";
    let batches = most as f64 / BATCH_BYTES as f64;
    report.target(measure, batches, " batches", FEW_BATCHES);
    report.print(&table)
}

/// There are two workers in all. The first produces, and the last consumes.
fn measure(hosts: u32, workers: u32) -> Result<Figures> {
    let (testbed, cluster) = Cluster::start(hosts, workers, Job::Mailbox { batches: BATCHES })?;
    let before = memory(&testbed.processes, "VmRSS")?;

    let round = cluster
        .round(1, 1)
        .staged()
        .mailbox_quota(2 * BATCHES * BATCH_BYTES as u64)
        .place(PRODUCER, cluster.hosts[0], [0])
        .place(CONSUMER, cluster.hosts[hosts as usize - 1], [workers - 1]);
    let outcomes = cluster.run(&exchange::plan()?, round)?;
    exchange::verify_batches(&outcomes)?;

    let growth: Vec<_> = memory(&testbed.processes, "VmHWM")?
        .into_iter()
        .zip(before)
        .map(|(peak, before)| peak.saturating_sub(before))
        .collect();
    let (writers, workers) = growth.split_at(hosts as usize);
    let writer = writers.iter().copied().max().unwrap_or(0);

    let seconds = |group: &GroupTiming| (group.finished - group.started).as_secs_f64();
    Ok(Figures {
        growth: [workers[0], workers[1], writer],
        write_seconds: seconds(&outcomes.groups[0]),
        read_seconds: seconds(&outcomes.groups[1]),
    })
}

fn memory(processes: &Processes, field: &str) -> Result<Vec<u64>> {
    processes.pids().map(|pid| status(pid, field)).collect()
}
