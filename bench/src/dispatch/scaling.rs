//! What ten times the tasks, retries or hosts cost the coordinator, in a sparse shuffle.

use std::time::Instant;

use anyhow::Result;
use nix::unistd::getpid;

use super::cluster::{Cluster, Hosts};
use super::exchange::Shuffle;
use super::probe;
use super::worker::Job;
use crate::harness::processes::cpu;
use crate::harness::samples::Series;
use crate::harness::trial::Effort;
use crate::report::{Cell, Report, Table, progress};

const WORKERS_PER_HOST: u32 = 2;

/// What one load has taken.
#[derive(Default)]
struct Cost {
    time: Series,
    cpu: Series,
    /// Sent and received, in the latest run.
    bytes: u64,
}

impl Cost {
    fn measure(&mut self, cluster: &Cluster, shuffle: Shuffle, query: u32) -> Result<()> {
        let bytes = || {
            let stats = cluster.coordinator.stats();
            stats.bytes_sent + stats.bytes_received
        };
        let bytes_before = bytes();
        let cpu_before = cpu(getpid())?;
        let began = Instant::now();

        probe::shuffle(cluster, shuffle, query)?;

        self.time.push(began.elapsed());
        self.cpu.push(cpu(getpid())? - cpu_before);
        self.bytes = bytes() - bytes_before;
        Ok(())
    }
}

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    let few_count = effort.size(4, 2);
    let few_hosts = Hosts::on_loopback(few_count, WORKERS_PER_HOST, Job::Shuffle)?;
    let many_hosts = Hosts::on_loopback(10 * few_count, WORKERS_PER_HOST, Job::Shuffle)?;
    let [few, many] = [&few_hosts.join()?, &many_hosts.join()?];

    let width = effort.size(1000, 20);
    let narrow = Shuffle::sparse(width);
    let wide = Shuffle::sparse(10 * width);
    let failing = |failures| Shuffle { failures, ..narrow };
    let steps = [
        ("Tasks", [(few, narrow), (few, wide)]),
        ("Retries", [(few, failing(2)), (few, failing(20))]),
        ("Hosts, and tasks with them", [(few, narrow), (many, wide)]),
    ];

    // The first query also pays for connecting.
    let mut query = 0;
    probe::shuffle(few, narrow, query)?;
    probe::shuffle(many, narrow, query)?;

    let mut table = Table::new(
        format!("Ten times the load, from a shuffle of {width} × {width} on {few_count} hosts"),
        &[
            "Ten times the",
            "Before, ms",
            "After, ms",
            "Coordinator's CPU",
            "Coordinator's bytes",
        ],
    );
    for (name, loads) in steps {
        let mut costs = <[Cost; 2]>::default();
        for _ in 0..effort.times(5) {
            progress(format_args!("scaling: {name}"));
            for (cost, (cluster, shuffle)) in costs.iter_mut().zip(loads) {
                query += 1;
                cost.measure(cluster, shuffle, query)?;
            }
        }

        let [before, after] = costs;
        table.row([
            name.into(),
            (before.time.median() / 1e3).into(),
            (after.time.median() / 1e3).into(),
            Cell::ratio(after.cpu.median() / before.cpu.median()),
            Cell::ratio(after.bytes as f64 / before.bytes as f64),
        ]);
    }
    report.print(&table)
}
