//! The writer's CPU for each query, when many others wait and when few do.

use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use plancast::{Query, StageId};

use crate::dispatch::cluster::{Cluster, verify};
use crate::dispatch::probe;
use crate::dispatch::worker::Job;
use crate::harness::TIMEOUT;
use crate::harness::processes::cpu;
use crate::harness::trial::{Effort, Testbed};
use crate::harness::watchdog::heartbeat;
use crate::report::{Bound, Cell, Report, Table, progress};

const WORKERS: u32 = 4;
const LONG_QUEUE: u32 = 4000;
const SHORT_QUEUE: u32 = 40;
const ABSENT_WORKERS: u32 = 500;
const QUERIES_IN_A_TURN: u32 = 100;

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("overload: a long queue");
    let queue = compare_queues(effort.times(3))?;
    progress("overload: absent workers");
    let absent = compare_absent_workers(effort.times(20))?;

    let mut table = Table::new(
        "The writer's CPU for each query",
        &["Crowd", "Without, µs", "With, µs", "Ratio"],
    );
    for (crowd, [without, with]) in [
        ("4,000 queries queued at once, against 40", queue),
        ("500 tasks queued for absent workers, against none", absent),
    ] {
        let ratio = with / without;
        table.row([
            crowd.into(),
            without.into(),
            with.into(),
            Cell::ratio(ratio),
        ]);

        let measure = format!("The writer's CPU for each query: {crowd}");
        report.ratio_target(measure, ratio, Bound::INDEPENDENT);
    }
    report.print(&table)
}

/// In each turn, both hosts run the same number of queries.
fn compare_queues(turns: u32) -> Result<[f64; 2]> {
    let mut short = MeasuredHost::start()?;
    let mut long = MeasuredHost::start()?;

    for _ in 0..turns {
        for _ in 0..LONG_QUEUE / SHORT_QUEUE {
            short.run_at_once(SHORT_QUEUE)?;
        }
        long.run_at_once(LONG_QUEUE)?;
    }
    Ok([short.micros_per_query(), long.micros_per_query()])
}

fn compare_absent_workers(turns: u32) -> Result<[f64; 2]> {
    let mut empty = MeasuredHost::start()?;
    let mut crowded = MeasuredHost::start()?;

    let mut waiting = Vec::new();
    for worker in WORKERS..WORKERS + ABSENT_WORKERS {
        waiting.push(crowded.dispatch(worker)?);
    }
    // The writer takes its messages in order, so it has queued all those when this one is done.
    crowded.run_one()?;

    for _ in 0..turns {
        empty.run_in_sequence(QUERIES_IN_A_TURN)?;
        crowded.run_in_sequence(QUERIES_IN_A_TURN)?;
    }

    // They count as a crowd only if they were waiting all along.
    if let Some(error) = waiting.iter().find_map(|sent| sent.query.error()) {
        return Err(error.into());
    }
    Ok([empty.micros_per_query(), crowded.micros_per_query()])
}

/// A host with a default store, and the count of what its writer has spent.
struct MeasuredHost {
    testbed: Testbed,
    cluster: Cluster,
    last_query: u32,
    counted_queries: u32,
    writer_cpu: Duration,
}

/// A query, which returns its own number.
struct Sent {
    query: Query,
    number: u32,
}

impl Sent {
    fn verify(self) -> Result<()> {
        verify(&self.query.wait()?, 1, self.number.into())
    }
}

impl MeasuredHost {
    fn start() -> Result<Self> {
        let (testbed, cluster) = Cluster::start(1, WORKERS, Job::Answer)?;
        let mut host = Self {
            testbed,
            cluster,
            last_query: 0,
            counted_queries: 0,
            writer_cpu: Duration::ZERO,
        };

        // This connects, which a stopped writer could not.
        host.run_one()?;
        Ok(host)
    }

    /// Queues a tiny plan that is used once.
    fn dispatch(&mut self, worker: u32) -> Result<Sent> {
        self.last_query += 1;
        let number = self.last_query;

        let plan = probe::plan(1, &[0; 8], number.into())?;
        let round = self
            .cluster
            .round(1, number)
            .place(StageId(0), self.cluster.hosts[0], [worker])
            .params(&u64::from(number).to_le_bytes())
            .queue()
            .wait_for_space();
        let query = self.cluster.coordinator.dispatch(&plan, round, TIMEOUT)?;
        Ok(Sent { query, number })
    }

    fn run_one(&mut self) -> Result<()> {
        self.dispatch(0)?.verify()
    }

    fn run_in_sequence(&mut self, queries: u32) -> Result<()> {
        self.count(queries, |host| {
            for _ in 0..queries {
                host.run_one()?;
            }
            Ok(())
        })
    }

    /// The writer is stopped while they are dispatched, so that it meets them all together.
    fn run_at_once(&mut self, queries: u32) -> Result<()> {
        let writer = self.testbed.first_pid();
        self.count(queries, |host| {
            kill(writer, Signal::SIGSTOP)?;
            let mut sent = Vec::new();
            for position in 0..queries {
                sent.push(host.dispatch(position % WORKERS)?);
            }
            kill(writer, Signal::SIGCONT)?;

            sent.into_iter().try_for_each(Sent::verify)
        })
    }

    /// Charges the writer's CPU during `work` to this many queries.
    fn count(&mut self, queries: u32, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        heartbeat();
        let writer = self.testbed.first_pid();
        let before = cpu(writer)?;
        work(self)?;

        self.writer_cpu += cpu(writer)? - before;
        self.counted_queries += queries;
        Ok(())
    }

    fn micros_per_query(&self) -> f64 {
        self.writer_cpu.as_secs_f64() * 1e6 / f64::from(self.counted_queries)
    }
}
