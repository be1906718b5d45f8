//! A small query's time, alone and while a 1 GiB plan or mailbox comes and goes on its host.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use plancast::{Plan, Query, StageId, Store};

use crate::dispatch::cluster::{Cluster, start_hosts, verify};
use crate::dispatch::exchange::{self, CONSUMER, PRODUCER};
use crate::dispatch::probe;
use crate::dispatch::site::Site;
use crate::dispatch::worker::Job;
use crate::harness::samples::Series;
use crate::harness::scratch::Paths;
use crate::harness::trial::Effort;
use crate::harness::watchdog::heartbeat;
use crate::harness::{KIB, MIB, TIMEOUT, noise};
use crate::report::{Bound, Cell, Report, Table, progress};

// Each host's workers, by id.
const JOBS: [Job; 3] = [Job::Answer, Job::Answer, Job::Mailbox { batches: 1024 }];
const SMALL_QUERY_WORKER: u32 = 0;
const LARGE_PLAN_WORKER: u32 = 1;
const MAILBOX_WORKER: u32 = 2;

/// The largest plan that a default store takes, with room for its envelope.
const LARGE_STAGE_BYTES: usize = 1024 * MIB - 4 * KIB;
/// Between the times at which small queries are due.
const INTERVAL: Duration = Duration::from_millis(2);
/// Nothing announces that a plan or a mailbox has gone, so it is looked for this often.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Its memory or its blocks may still be on their way back after that.
const SETTLING_TIME: Duration = Duration::from_millis(200);

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    let (testbed, addresses) = start_hosts(2, &JOBS)?;
    let paths = &*testbed.scratch;
    let mut small = SmallQueries::new(paths, &addresses[..1])?;
    let large_plan = probe::plan(1, &noise(LARGE_STAGE_BYTES), 0)?;

    // The three cases take turns, so that whatever else the machine does falls on all alike.
    let mut alone = Series::default();
    let mut beside_plan = Series::default();
    let mut beside_mailbox = Series::default();
    for _ in 0..effort.times(3) {
        progress("overload: beside a large plan and a large mailbox");
        small.time_during(&mut alone, || {
            std::thread::sleep(effort.budget(1000));
            Ok(())
        })?;
        small.time_during(&mut beside_plan, || {
            send_large_plan(paths, &addresses, &large_plan)
        })?;
        small.time_during(&mut beside_mailbox, || {
            move_large_mailbox(paths, &addresses)
        })?;
    }

    let mut table = Table::new(
        "A small query that is due every 2 ms, from then until its outcome",
        &["Beside", "Samples", "Median µs", "p99 µs", "Longest µs"],
    );
    let neighbours = [
        ("a 1 GiB plan", &beside_plan),
        ("a 1 GiB mailbox", &beside_mailbox),
    ];
    for (name, times) in [("nothing", &alone), neighbours[0], neighbours[1]] {
        table.row([
            name.into(),
            Cell::Count(times.len() as u64),
            times.median().into(),
            times.p99().into(),
            times.max().into(),
        ]);
    }

    for (name, times) in neighbours {
        let measure = format!("A small query's p99 beside {name}, less its p99 alone");
        let added_ms = (times.p99() - alone.p99()) / 1e3;
        report.target(measure, added_ms, " ms", Bound::AtMost(10.0));
    }
    report.print(&table)
}

/// A coordinator of its own, which runs a prepared plan on one worker.
struct SmallQueries {
    cluster: Cluster,
    plan: Plan,
    last_query: u32,
}

impl SmallQueries {
    fn new(paths: &Paths, addresses: &[String]) -> Result<Self> {
        let mut queries = Self {
            cluster: Cluster::join(paths, addresses, 1)?,
            plan: probe::plan(1, &noise(8 * KIB), 0)?,
            last_query: 0,
        };

        // The first one connects, and sends the plan.
        queries.dispatch(Instant::now())?.finish()?;
        Ok(queries)
    }

    fn dispatch(&mut self, due: Instant) -> Result<SmallQuery> {
        self.last_query += 1;
        let number = u64::from(self.last_query);

        let round = self
            .cluster
            .round(1, self.last_query)
            .place(StageId(0), self.cluster.hosts[0], [SMALL_QUERY_WORKER])
            .params(&number.to_le_bytes())
            .queue();
        let coordinator = &self.cluster.coordinator;
        let query = coordinator.dispatch(&self.plan, round, TIMEOUT)?;
        Ok(SmallQuery { query, number, due })
    }

    /// Times queries for as long as `neighbour` runs on another thread.
    ///
    /// Each is dispatched when it is due, whether or not the one before has ended. A stall thus
    /// counts for every query that it holds up, and not as one slow sample that a percentile would
    /// hide.
    fn time_during(
        &mut self,
        times: &mut Series,
        neighbour: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        heartbeat();
        std::thread::scope(|scope| {
            // They share a worker, so they end in the order of their dispatch.
            let (sender, dispatched) = mpsc::channel::<SmallQuery>();
            let collector = scope.spawn(move || {
                for query in dispatched {
                    times.push(query.finish()?);
                }
                Ok(())
            });
            let neighbour = scope.spawn(neighbour);

            let mut due = Instant::now();
            while !neighbour.is_finished() {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                // If the collector has failed, joining it gives the cause.
                let _ = sender.send(self.dispatch(due)?);
                due += INTERVAL;
            }
            drop(sender);

            for thread in [neighbour, collector] {
                thread.join().map_err(|_| anyhow!("a thread panicked"))??;
            }
            Ok(())
        })
    }
}

/// One that has been dispatched. It returns its own number.
struct SmallQuery {
    query: Query,
    number: u64,
    due: Instant,
}

impl SmallQuery {
    /// Gives the time from when it was due until its outcome.
    fn finish(self) -> Result<Duration> {
        verify(&self.query.wait()?, 1, self.number)?;
        Ok(self.due.elapsed())
    }
}

/// Runs the plan once on the first host, from a new coordinator, and waits until it is freed.
fn send_large_plan(paths: &Paths, addresses: &[String], plan: &Plan) -> Result<()> {
    let cluster = Cluster::join(paths, addresses, 1)?;
    let round = cluster
        .round(1, 1)
        .place(StageId(0), cluster.hosts[0], [LARGE_PLAN_WORKER])
        .params(&7_u64.to_le_bytes());
    verify(&cluster.run(plan, round)?, 1, 7)?;
    cluster.coordinator.close(TIMEOUT)?;

    let store = Store::open(Site::new(paths, 0).store())?;
    while store.stat()?.overflow_bytes > 0 {
        std::thread::sleep(POLL_INTERVAL);
    }
    std::thread::sleep(SETTLING_TIME);
    Ok(())
}

/// Has the first host write a mailbox and serve it to the second, and waits until it is removed.
fn move_large_mailbox(paths: &Paths, addresses: &[String]) -> Result<()> {
    let cluster = Cluster::join(paths, addresses, 1)?;
    let round = cluster
        .round(1, 1)
        .staged()
        .place(PRODUCER, cluster.hosts[0], [MAILBOX_WORKER])
        .place(CONSUMER, cluster.hosts[1], [MAILBOX_WORKER]);
    exchange::verify_batches(&cluster.run(&exchange::plan()?, round)?)?;
    cluster.coordinator.close(TIMEOUT)?;

    while has_files(&Site::new(paths, 0).mailboxes()) {
        std::thread::sleep(POLL_INTERVAL);
    }
    std::thread::sleep(SETTLING_TIME);
    Ok(())
}

/// Whether there is a file anywhere below `dir`, from which a writer may be removing things.
fn has_files(dir: &Path) -> bool {
    let Ok(entries) = dir.read_dir() else {
        return false;
    };
    entries
        .flatten()
        .any(|entry| entry.path().is_file() || has_files(&entry.path()))
}
