//! The synthetic plan, new in each round, goes to 16 hosts of 64 workers across slow links.

use anyhow::Result;

use super::capped::CappedNetwork;
use crate::dispatch::baseline::{self, Sending};
use crate::dispatch::cluster::{Cluster, start_hosts_on};
use crate::dispatch::end_to_end::{Dispatcher, ratios};
use crate::dispatch::tree::Tree;
use crate::dispatch::worker::Job;
use crate::dispatch::workload::{WORKERS, Work};
use crate::harness::trial::{Effort, Trial, interleave};
use crate::report::{Bound, Cell, Report, Table};

pub fn run(is_full_size: bool, effort: Effort, report: &mut Report) -> Result<()> {
    let hosts = if is_full_size { 16 } else { 1 };
    let network = CappedNetwork::new(hosts)?;
    let coordinator = network.coordinator();
    let sockets = |name, sending| baseline::start_on(name, sending, coordinator, network.hosts());

    let (testbed, addresses) = start_hosts_on(network.hosts(), &[Job::Typed; WORKERS as usize])?;
    let cluster = coordinator.run(|| Cluster::join(&testbed.scratch, &addresses, WORKERS))?;
    let trials = &mut [
        Trial::new("plancast", testbed, Dispatcher::new(cluster, Job::Typed)),
        sockets("TCP, own stage, typed", Sending::OwnArchive)?,
        sockets("TCP, own stage, unchecked", Sending::OwnUncheckedArchive)?,
    ];

    // A round that opens no connection and warms no window tells what each puts on the link.
    let work = &mut Work::new(Tree::synthetic(), hosts as u32);
    let mut link_bytes = Vec::new();
    for trial in trials.iter_mut() {
        coordinator.run(|| trial.once(work))?;
        let before = coordinator.link_bytes()?;
        trial.once(work)?;
        link_bytes.push(coordinator.link_bytes()? - before);
    }
    let results = interleave(trials, work, effort.budget(2000))?;

    let mut table = Table::new(
        format!("A new 60 KB plan to {hosts} × 64 workers at 100 Mbit/s"),
        &[
            "Contender",
            "Ready ms",
            "Outcomes in, ms",
            "CPU ms",
            "Bytes on the coordinator's link",
            "Time",
            "CPU",
        ],
    );
    for ((trial, samples), bytes) in trials.iter().zip(&results).zip(link_bytes) {
        let [time, cpu] = ratios(samples, &results[0]);
        table.row([
            trial.name().into(),
            (samples.ready.median() / 1e3).into(),
            (samples.done.median() / 1e3).into(),
            (samples.cpu() / 1e3).into(),
            Cell::Count(bytes),
            Cell::ratio(time),
            Cell::ratio(cpu),
        ]);
    }

    if is_full_size {
        let [time, _] = ratios(&results[1], &results[0]);
        let measure = "16 hosts of 64 workers ready: TCP with its own checked stage ÷ plancast";
        report.ratio_target(measure, time, Bound::AtLeast(8.0));
    }
    report.print(&table)
}
