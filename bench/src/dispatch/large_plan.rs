//! A new, incompressible plan of 1 MiB goes to 64 hosts, and a small query goes to them meanwhile.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use plancast::{Coordinator, Relay};

use super::cluster::{Cluster, Hosts};
use super::probe;
use super::worker::Job;
use crate::harness::network::{Network, time_on_wire};
use crate::harness::samples::Series;
use crate::harness::trial::Effort;
use crate::harness::watchdog::heartbeat;
use crate::harness::{KIB, MIB, noise};
use crate::report::{Cell, Report, Table, progress};

/// Lets the hosts free the last plan.
const REST: Duration = Duration::from_millis(50);

struct Contender {
    name: &'static str,
    cluster: Cluster,
    last_query: u32,
    large: Series,
    small: Series,
    /// By the coordinator, in the round in which it sent the most.
    most_bytes_sent: u64,
}

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    progress("large-plan");
    let network = Network::new(effort.size(64, 8))?;
    network.cap_links()?;
    let hosts = Hosts::on(network.hosts(), 2, Job::Answer)?;
    let stage = &noise(MIB);

    let measure = |name, relay, rounds| {
        network.coordinator().run(|| {
            let builder = Coordinator::builder().relay(relay);
            let cluster = hosts.join_with(builder)?;
            let mut contender = Contender::connect(name, cluster)?;
            for round in 0..rounds {
                // The small query sets out at several points of the first copy's way.
                let delay = time_on_wire(MIB).mul_f64(f64::from(round % 4 + 1) / 4.0);
                contender.run_round(stage, delay)?;
            }
            Ok(contender)
        })
    };
    let relayed = measure("Writers pass it on", Relay::Auto, effort.times(12))?;
    let direct = measure("A copy for each host", Relay::Never, 1)?;

    let one_copy_us = time_on_wire(MIB).as_secs_f64() * 1e6;
    let mut table = Table::new(
        format!(
            "A new 1 MiB plan to {} hosts at 100 Mbit/s, until every outcome is in",
            network.hosts().len()
        ),
        &[
            "Contender",
            "Rounds",
            "Median ms",
            "Most ms",
            "Against one copy",
            "Most copies sent",
            "Small query, median ms",
            "Small query, most ms",
        ],
    );
    for contender in [&relayed, &direct] {
        table.row([
            contender.name.into(),
            Cell::Count(contender.large.len() as u64),
            (contender.large.median() / 1e3).into(),
            (contender.large.max() / 1e3).into(),
            Cell::ratio(contender.large.median() / one_copy_us),
            contender.most_copies().into(),
            (contender.small.median() / 1e3).into(),
            (contender.small.max() / 1e3).into(),
        ]);
    }
    report.print(&table)
}

impl Contender {
    /// Only the coordinator connects in advance. The first round includes the writers' connecting
    /// to each other.
    fn connect(name: &'static str, cluster: Cluster) -> Result<Self> {
        probe::execute(&cluster, &probe::plan(1, &noise(KIB), 0)?, 0..2, 1)?;
        Ok(Self {
            name,
            cluster,
            last_query: 1,
            large: Series::default(),
            small: Series::default(),
            most_bytes_sent: 0,
        })
    }

    fn run_round(&mut self, stage: &[u8], small_delay: Duration) -> Result<()> {
        heartbeat();
        std::thread::sleep(REST);
        self.last_query += 1;

        let cluster = &self.cluster;
        let query = self.last_query;
        let id = cluster.coordinator.origin().wrapping_add(query.into());
        let large = probe::plan(1, stage, id)?;
        let small = probe::plan(1, &stage[..KIB], id)?;

        // Each has a worker of its own on every host, since one worker takes its tasks in order.
        let time = |plan, worker: u32| -> Result<Duration> {
            let began = Instant::now();
            probe::execute(cluster, plan, worker..worker + 1, query)?;
            Ok(began.elapsed())
        };

        let sent_before = cluster.coordinator.stats().bytes_sent;
        let (large_time, small_time) = std::thread::scope(|scope| {
            let beside = scope.spawn(|| {
                std::thread::sleep(small_delay);
                time(&small, 1)
            });
            (time(&large, 0), beside.join())
        });
        let sent = cluster.coordinator.stats().bytes_sent - sent_before;

        let small_time = small_time.map_err(|_| anyhow!("the small query panicked"))?;
        self.large.push(large_time?);
        self.small.push(small_time?);
        self.most_bytes_sent = self.most_bytes_sent.max(sent);
        Ok(())
    }

    /// It counts the small query and all control messages too.
    fn most_copies(&self) -> f64 {
        self.most_bytes_sent as f64 / MIB as f64
    }
}
