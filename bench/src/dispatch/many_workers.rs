//! The synthetic plan, new in each round, goes to 16 hosts of 64 workers, across slow links and fast.

use anyhow::Result;

use super::baseline::Sending;
use super::cluster::Hosts;
use super::end_to_end::{Dispatcher, ratios};
use super::forwarder;
use super::tree::Tree;
use super::worker::Job;
use super::workload::{WORKERS, Work};
use crate::harness::network::Network;
use crate::harness::trial::{Effort, Trial, interleave};
use crate::report::{Cell, Report, Table, progress};

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    for is_capped in [true, false] {
        progress("many-workers");
        report.print(&measure(is_capped, effort)?)?;
    }
    Ok(())
}

fn measure(is_capped: bool, effort: Effort) -> Result<Table> {
    let host_count = effort.size(16, 2);
    let network = Network::new(host_count)?;
    if is_capped {
        network.cap_links()?;
    }
    let coordinator = network.coordinator();
    let forwarders = |name, sending| forwarder::start(name, &network, sending, is_capped);

    let hosts = Hosts::on(network.hosts(), WORKERS, Job::Typed)?;
    let cluster = coordinator.run(|| hosts.join())?;
    let trials = &mut [
        Trial::new(
            "plancast",
            hosts.testbed,
            Dispatcher::new(cluster, Job::Typed),
        ),
        forwarders("A forwarder on each host", Sending::OwnArchive)?,
        forwarders("The same, unchecked", Sending::OwnUncheckedArchive)?,
    ];

    // A round that opens no connection and warms no window tells what each puts on the link.
    let work = &mut Work::new(Tree::synthetic(), host_count as u32);
    let mut link_bytes = Vec::new();
    for trial in trials.iter_mut() {
        coordinator.run(|| trial.once(work))?;
        let before = coordinator.link_bytes()?;
        trial.once(work)?;
        link_bytes.push(coordinator.link_bytes()? - before);
    }
    let results = interleave(trials, work, effort.budget(2000))?;

    let links = if is_capped {
        "at 100 Mbit/s"
    } else {
        "with no cap"
    };
    let mut table = Table::new(
        format!("A new 60 KB plan to {host_count} × 64 workers {links}"),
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
    Ok(table)
}
