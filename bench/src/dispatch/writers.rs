//! One large plan goes to 1 and to 256 writers. The coordinator has a new process each time, so
//! that its peak memory is its own.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::unistd::getpid;
use plancast::Coordinator;
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, start_hosts};
use super::probe;
use super::worker::Job;
use crate::harness::noise;
use crate::harness::processes::{Role, answer, status};
use crate::harness::scratch::Paths;
use crate::report::{Bound, Cell, Report, Table, mebibytes, progress};

/// Large enough that a copy for each host, even compressed, would break the bound.
const PLAN_BYTES: usize = 4 << 20;
const ALLOWANCE_PER_HOST: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Figures {
    hosts: u64,
    plans_hashed: u64,
    chunks_compressed: u64,
    sent_per_host: u64,
    /// The plan included.
    peak_bytes: u64,
    time: Duration,
}

impl Figures {
    /// The plan, its compressed copy, and an allowance for each host.
    fn memory_bound(&self) -> u64 {
        PLAN_BYTES as u64 + self.sent_per_host + self.hosts * ALLOWANCE_PER_HOST
    }
}

pub fn run(report: &mut Report) -> Result<()> {
    let one = measure(1)?;
    let many = measure(256)?;
    ensure!(
        one.plans_hashed > 0 && one.chunks_compressed > 0,
        "the coordinator counted no work"
    );

    let mut table = Table::new(
        "The coordinator, sending a 4 MiB plan",
        &[
            "Writers",
            "Plans hashed",
            "Chunks compressed",
            "MiB to each",
            "Peak MiB",
            "Bound, MiB",
            "ms",
        ],
    );
    for figures in [&one, &many] {
        table.row([
            Cell::Count(figures.hosts),
            Cell::Count(figures.plans_hashed),
            Cell::Count(figures.chunks_compressed),
            mebibytes(figures.sent_per_host).into(),
            mebibytes(figures.peak_bytes).into(),
            mebibytes(figures.memory_bound()).into(),
            (figures.time.as_secs_f64() * 1e3).into(),
        ]);
    }

    let hashing = many.plans_hashed as f64 / one.plans_hashed as f64;
    let compression = many.chunks_compressed as f64 / one.chunks_compressed as f64;
    let measure = "Hashing and compression: 256 writers ÷ one";
    report.ratio_target(measure, hashing.max(compression), Bound::AtMost(1.0));

    let measure = "Coordinator memory with 256 writers (plan + compressed copy + 256 KiB each)";
    let bound = Bound::AtMost(mebibytes(many.memory_bound()));
    report.target(measure, mebibytes(many.peak_bytes), " MiB", bound);
    report.print(&table)
}

fn measure(hosts: u32) -> Result<Figures> {
    progress(format_args!("writers: {hosts}"));
    let (mut testbed, addresses) = start_hosts(hosts, &[Job::Answer])?;
    let paths = testbed.scratch.clone();
    testbed
        .processes
        .ask(MeasuredCoordinator { paths, addresses })
}

#[derive(Serialize, Deserialize)]
pub struct MeasuredCoordinator {
    paths: Paths,
    addresses: Vec<String>,
}

impl Role for MeasuredCoordinator {
    fn run(self) -> Result<()> {
        // Half zeros, so that it compresses to about half.
        let mut stage = noise(PLAN_BYTES);
        for run in stage.chunks_mut(256).step_by(2) {
            run.fill(0);
        }
        let plan = probe::plan(1, &stage, 0)?;

        // Resets the peak, which has the scratch copies above in it.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let resident_before = status(getpid(), "VmRSS")?;

        let start = Instant::now();
        // The writers are on loopback, where a plan would go uncompressed.
        let builder = Coordinator::builder().always_compress();
        let cluster = Cluster::join_with(builder, &self.paths, &self.addresses, 1)?;
        probe::execute(&cluster, &plan, 0..1, 1)?;
        let time = start.elapsed();

        let hosts = self.addresses.len() as u64;
        let stats = cluster.coordinator.stats();
        let growth = status(getpid(), "VmHWM")?.saturating_sub(resident_before);
        answer(&Figures {
            hosts,
            plans_hashed: stats.plans_hashed,
            chunks_compressed: stats.chunks_compressed,
            sent_per_host: stats.bytes_sent / hosts,
            peak_bytes: growth + plan.size() as u64,
            time,
        })
    }
}
