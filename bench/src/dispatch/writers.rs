//! One large plan goes to 1 and to 256 writers. The coordinator has a new process each time, so that
//! its peak memory is its own.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use plancast::Coordinator;
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, credentials, start_hosts};
use super::probe;
use super::worker::Job;
use crate::Role;
use crate::harness::fleet::{answer, proc_number};
use crate::harness::noise;
use crate::harness::scratch::Place;
use crate::report::{Bound, Cell, Report, Table, mebibytes, progress};

/// Large enough that a copy for each host, even compressed, would break the bound.
const PLAN_BYTES: usize = 4 << 20;
const ALLOWANCE_PER_HOST: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Figures {
    plans_hashed: u64,
    chunks_compressed: u64,
    sent_per_host: u64,
    /// The plan included.
    peak_bytes: u64,
    time: Duration,
}

pub fn run(report: &mut Report) -> Result<()> {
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
    let mut measure = |hosts: u32| -> Result<(Figures, u64)> {
        progress(format_args!("writers: {hosts}"));
        let (mut team, addresses) = start_hosts(hosts, 1, Job::Answer)?;
        let role = Role::Coordinator(CoordinatorRole {
            place: team.scratch.clone(),
            addresses,
        });
        let figures: Figures = team.fleet.ask(role)?;
        let bound =
            PLAN_BYTES as u64 + figures.sent_per_host + u64::from(hosts) * ALLOWANCE_PER_HOST;
        let counts = [
            hosts.into(),
            figures.plans_hashed,
            figures.chunks_compressed,
        ]
        .map(Cell::Count);
        let sizes =
            [figures.sent_per_host, figures.peak_bytes, bound].map(|bytes| mebibytes(bytes).into());
        table.row(
            counts
                .into_iter()
                .chain(sizes)
                .chain([(figures.time.as_secs_f64() * 1e3).into()]),
        );
        Ok((figures, bound))
    };
    let ((one, _), (many, bound)) = (measure(1)?, measure(256)?);
    ensure!(
        one.plans_hashed > 0 && one.chunks_compressed > 0,
        "the coordinator counted no work"
    );
    let hashed = many.plans_hashed as f64 / one.plans_hashed as f64;
    let work = hashed.max(many.chunks_compressed as f64 / one.chunks_compressed as f64);
    report.target(
        "Hashing and compression: 256 writers ÷ one",
        work,
        "×",
        Bound::AtMost(1.0),
    );
    let measure = "Coordinator memory with 256 writers (plan + compressed copy + 256 KiB each)";
    report.target(
        measure,
        mebibytes(many.peak_bytes),
        " MiB",
        Bound::AtMost(mebibytes(bound)),
    );
    report.print(&table)
}

#[derive(Serialize, Deserialize)]
pub struct CoordinatorRole {
    place: Place,
    addresses: Vec<String>,
}

impl CoordinatorRole {
    pub fn play(self) -> Result<()> {
        // Half zeros, so that it compresses to about half.
        let mut stage = noise(PLAN_BYTES);
        stage.chunks_mut(256).step_by(2).for_each(|run| run.fill(0));
        let plan = probe::plan(1, &stage, 0)?;
        // Resets the peak, which has the scratch copies above in it.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let (before, start) = (proc_number("self/status", "VmRSS")?, Instant::now());
        let coordinator = Coordinator::builder().credentials(credentials(&self.place)?);
        let cluster = Cluster::join(coordinator.build()?, &self.addresses, 1)?;
        probe::execute(&cluster, &plan, 0..1, 1)?;
        let (time, stats) = (start.elapsed(), cluster.coordinator.stats());
        answer(&Figures {
            plans_hashed: stats.plans_hashed,
            chunks_compressed: stats.chunks_compressed,
            sent_per_host: stats.bytes_sent / self.addresses.len() as u64,
            peak_bytes: proc_number("self/status", "VmHWM")?.saturating_sub(before)
                + plan.size() as u64,
            time,
        })
    }
}
