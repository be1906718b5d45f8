//! Sessions on threads of one coordinator, each running query after query on four workers of its
//! own.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use plancast::Plan;

use super::cluster::Cluster;
use super::probe;
use super::worker::Job;
use crate::harness::noise;
use crate::harness::trial::Effort;
use crate::report::{Cell, Report, Table, progress};

const SESSIONS: [usize; 3] = [1, 8, 64];
const WORKERS: u32 = 4;
const TURNS: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Plans {
    New,
    Prepared,
}

/// The sum of some turns.
#[derive(Clone, Copy, Default)]
struct Throughput {
    queries: u32,
    time: Duration,
}

impl Throughput {
    fn per_second(self) -> f64 {
        f64::from(self.queries) / self.time.as_secs_f64()
    }
}

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("sessions");
    let most = SESSIONS[2] as u32;
    let (_testbed, cluster) = Cluster::start(1, most * WORKERS, Job::Answer)?;
    let mut sessions: Vec<_> = (0..most).map(Session::new).collect();

    // The first turn only warms every worker.
    let turn = effort.budget(1000) / TURNS;
    run_together(&cluster, &mut sessions, Plans::New, turn)?;

    let mut totals = [[Throughput::default(); 2]; SESSIONS.len()];
    for _ in 0..TURNS {
        for (count, totals) in SESSIONS.into_iter().zip(&mut totals) {
            for (plans, total) in [Plans::New, Plans::Prepared].into_iter().zip(totals) {
                let start = Instant::now();
                total.queries += run_together(&cluster, &mut sessions[..count], plans, turn)?;
                total.time += start.elapsed();
            }
        }
    }

    let title = "Plans per second: 8 KiB, 4 stages and 4 workers each, outcomes collected";
    let mut table = Table::new(title, &["Sessions", "New plans", "Prepared plans"]);
    for (count, [new, prepared]) in SESSIONS.into_iter().zip(totals) {
        table.row([
            Cell::Count(count as u64),
            new.per_second().into(),
            prepared.per_second().into(),
        ]);
    }
    report.print(&table)
}

/// Runs each session on a thread for this long, and counts their queries.
fn run_together(
    cluster: &Cluster,
    sessions: &mut [Session],
    plans: Plans,
    time: Duration,
) -> Result<u32> {
    let stage = &noise(2 << 10);
    let end = Instant::now() + time;

    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for session in sessions {
            threads.push(scope.spawn(move || session.run_until(cluster, stage, plans, end)));
        }

        let mut queries = 0;
        for thread in threads {
            queries += thread.join().map_err(|_| anyhow!("a session panicked"))??;
        }
        Ok(queries)
    })
}

struct Session {
    number: u32,
    last_query: u32,
}

impl Session {
    fn new(number: u32) -> Self {
        Self {
            number,
            last_query: 0,
        }
    }

    fn run_until(
        &mut self,
        cluster: &Cluster,
        stage: &[u8],
        plans: Plans,
        end: Instant,
    ) -> Result<u32> {
        let workers = self.number * WORKERS..(self.number + 1) * WORKERS;
        let first = self.last_query;

        let mut plan = self.next_plan(stage)?;
        loop {
            self.last_query += 1;
            probe::execute(cluster, &plan, workers.clone(), self.last_query)?;

            if Instant::now() >= end {
                return Ok(self.last_query - first);
            }
            if plans == Plans::New {
                plan = self.next_plan(stage)?;
            }
        }
    }

    /// One that no other session or query has.
    fn next_plan(&self, stage: &[u8]) -> Result<Plan> {
        let id = u64::from(self.number) << 32 | u64::from(self.last_query + 1);
        probe::plan(WORKERS, stage, id)
    }
}
