//! Queries arrive at a fixed rate, from half to ten times what one host can complete.
//!
//! The host's workers sleep through each task. Were they to compute instead, a coordinator on the
//! same machine could never offer ten times their rate.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use anyhow::Result;
use plancast::{ErrorKind, Query, StageId, Store};

use crate::dispatch::cluster::{Cluster, verify};
use crate::dispatch::probe;
use crate::dispatch::site::Site;
use crate::dispatch::worker::Job;
use crate::harness::processes::{cpu, status};
use crate::harness::trial::Effort;
use crate::harness::{KIB, MIB, TIMEOUT, checksum, noise};
use crate::report::{Bound, Cell, Report, Table, mebibytes, progress};

const WORKERS: u32 = 8;
const JOB: Job = Job::Sleep(Duration::from_millis(10));
const LOADS: [f64; 5] = [0.5, 1.0, 2.0, 5.0, 10.0];

/// A waiting query's parameters stay in the writer's memory. With this many bytes of them, the
/// higher loads reach its bound within seconds.
const PARAMS_BYTES: usize = 8 * KIB;
/// The default of `ServiceBuilder::backlog_limit`.
const BACKLOG_LIMIT_MIB: f64 = 64.0;
/// How often the arrivals that are due are dispatched, and the writer's memory is read.
const TICK: Duration = Duration::from_millis(2);

/// Of a hundred queries, one has a large plan, ten a middling one, and the rest a small one.
fn plan_bytes(query: u32) -> usize {
    match query % 100 {
        55 => MIB,
        rest if rest.is_multiple_of(10) => 64 * KIB,
        _ => 4 * KIB,
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    offered: u32,
    completed: u32,
    /// With `Busy`, which is the right answer to too much.
    refused: u32,
    /// With any other error.
    failed: u32,
}

struct Figures {
    counts: Counts,
    seconds: f64,
    writer_cpu: Duration,
    /// The most by which the writer's private memory grew.
    writer_bytes: u64,
    store_bytes: u64,
}

impl Figures {
    fn per_second(&self, count: u32) -> f64 {
        f64::from(count) / self.seconds
    }
}

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("overload: capacity");
    let capacity = capacity(effort.budget(1000))?;

    let mut table = Table::new(
        format!("Offered load on a host that completes {capacity:.0} queries a second"),
        &[
            "Load",
            "Offered a second",
            "Completed a second",
            "Refused a second",
            "Failed",
            "Writer's CPU",
            "Writer's peak MiB",
            "Store's peak MiB",
        ],
    );
    let mut peak_rate = capacity;
    let mut lowest_rate = f64::INFINITY;
    let mut most_memory = 0;
    let mut failures = 0;

    for load in LOADS {
        progress(format_args!("overload: {load} times capacity"));
        let figures = offer(load * capacity, effort.budget(4000))?;
        let counts = figures.counts;
        let rate = figures.per_second(counts.completed);

        // Below its capacity, a host can complete only what it is offered.
        if load >= 1.0 {
            peak_rate = peak_rate.max(rate);
            lowest_rate = lowest_rate.min(rate);
        }
        most_memory = most_memory.max(figures.writer_bytes);
        failures += counts.failed;

        let cpu_share = figures.writer_cpu.as_secs_f64() / figures.seconds;
        table.row([
            Cell::ratio(load),
            figures.per_second(counts.offered).into(),
            rate.into(),
            figures.per_second(counts.refused).into(),
            Cell::Count(counts.failed.into()),
            Cell::Number(cpu_share * 100.0, "%"),
            mebibytes(figures.writer_bytes).into(),
            mebibytes(figures.store_bytes).into(),
        ]);
    }

    let measure = "Queries completed a second at 1 to 10 times capacity: the lowest ÷ the peak";
    report.ratio_target(measure, lowest_rate / peak_rate, Bound::AtLeast(0.8));

    let measure = "Growth of an overloaded writer's memory (the bound is its backlog limit)";
    let bound = Bound::AtMost(BACKLOG_LIMIT_MIB);
    report.target(measure, mebibytes(most_memory), " MiB", bound);

    let measure = "Queries that overload fails with anything but Busy";
    report.target(measure, failures.into(), "", Bound::AtMost(0.0));
    report.print(&table)
}

/// Queries completed a second, while each worker has just one more waiting for it.
fn capacity(window: Duration) -> Result<f64> {
    let (_testbed, cluster) = Cluster::start(1, WORKERS, JOB)?;
    let mut client = Client::new(&cluster);

    let start = Instant::now();
    while start.elapsed() < window || client.counts.completed == 0 {
        while client.open.len() < 2 * WORKERS as usize {
            client.dispatch()?;
        }
        client.collect_for(TICK)?;
    }
    Ok(f64::from(client.counts.completed) / start.elapsed().as_secs_f64())
}

/// Offers a new host this many queries a second, however it copes.
fn offer(rate: f64, window: Duration) -> Result<Figures> {
    let (testbed, cluster) = Cluster::start(1, WORKERS, JOB)?;
    let mut client = Client::new(&cluster);

    // Resident memory as a whole would count the store's pages too.
    let writer = testbed.first_pid();
    let idle_bytes = status(writer, "RssAnon")?;
    let mut peak_bytes = idle_bytes;
    let cpu_before = cpu(writer)?;

    let start = Instant::now();
    while start.elapsed() < window {
        // A coordinator that falls behind still collects, and still ends on time.
        let tick = Instant::now();
        let due = (start.elapsed().as_secs_f64() * rate) as u32;
        while client.counts.offered < due && tick.elapsed() < TICK {
            client.dispatch()?;
        }

        client.collect_for(TICK.saturating_sub(tick.elapsed()))?;
        peak_bytes = peak_bytes.max(status(writer, "RssAnon")?);
    }
    let seconds = start.elapsed().as_secs_f64();
    let writer_cpu = cpu(writer)? - cpu_before;

    let store = Store::open(Site::new(&testbed.scratch, 0).store())?;
    Ok(Figures {
        counts: client.counts,
        seconds,
        writer_cpu,
        writer_bytes: peak_bytes - idle_bytes,
        store_bytes: store.stat()?.counters.high_water_bytes,
    })
}

/// Follows thousands of queries on one thread, as an async runtime would. Dropping it cancels them.
struct Client<'a> {
    cluster: &'a Cluster,
    /// Every plan's bytes, and the parameters, are a prefix of this.
    noise: Vec<u8>,
    open: HashMap<u32, (Query, Waker)>,
    wake_sender: mpsc::Sender<u32>,
    woken: mpsc::Receiver<u32>,
    counts: Counts,
}

/// Says which query is worth polling again.
struct QueryWaker {
    number: u32,
    sender: mpsc::Sender<u32>,
}

impl Wake for QueryWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.sender.send(self.number);
    }
}

impl<'a> Client<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let (wake_sender, woken) = mpsc::channel();
        Self {
            cluster,
            noise: noise(MIB),
            open: HashMap::new(),
            wake_sender,
            woken,
            counts: Counts::default(),
        }
    }

    /// Sends a new plan to the next worker in turn.
    fn dispatch(&mut self) -> Result<()> {
        self.counts.offered += 1;
        let number = self.counts.offered;

        let plan = probe::plan(1, &self.noise[..plan_bytes(number)], number.into())?;
        let round = self
            .cluster
            .round(1, number)
            .place(StageId(0), self.cluster.hosts[0], [number % WORKERS])
            .params(&self.noise[..PARAMS_BYTES])
            .queue()
            .wait_for_space();

        match self.cluster.coordinator.dispatch(&plan, round, TIMEOUT) {
            Ok(query) => {
                let sender = self.wake_sender.clone();
                let waker = Arc::new(QueryWaker { number, sender });
                self.open.insert(number, (query, waker.into()));
                self.poll(number)?;
            }
            Err(error) => self.count_error(&error),
        }
        Ok(())
    }

    /// Counts the queries that have ended, and those that end within this time.
    fn collect_for(&mut self, time: Duration) -> Result<()> {
        std::thread::sleep(time);
        while let Ok(number) = self.woken.try_recv() {
            self.poll(number)?;
        }
        Ok(())
    }

    fn poll(&mut self, number: u32) -> Result<()> {
        let Some((query, waker)) = self.open.get_mut(&number) else {
            return Ok(());
        };
        let Poll::Ready(result) = Pin::new(query).poll(&mut Context::from_waker(waker)) else {
            return Ok(());
        };

        self.open.remove(&number);
        match result {
            Ok(outcomes) => {
                verify(&outcomes, 1, checksum(&self.noise[..PARAMS_BYTES]))?;
                self.counts.completed += 1;
            }
            Err(error) => self.count_error(&error),
        }
        Ok(())
    }

    fn count_error(&mut self, error: &plancast::Error) {
        if error.kind() == ErrorKind::Busy {
            self.counts.refused += 1;
            return;
        }

        if self.counts.failed == 0 {
            eprintln!("bench: the first query to fail: {error}");
        }
        self.counts.failed += 1;
    }
}
