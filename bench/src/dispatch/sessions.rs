//! Sessions on threads of one coordinator, each running query after query on four workers of its own.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::cluster::Cluster;
use super::probe;
use super::worker::Job;
use crate::harness::noise;
use crate::options::Options;
use crate::report::{Cell, Report, Table, progress};

const SESSIONS: [u32; 3] = [1, 8, 64];
const WORKERS: u32 = 4;
const TURNS: u32 = 4;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("sessions");
    let (_team, cluster) = Cluster::start(1, SESSIONS[2] * WORKERS, Job::Answer)?;
    let mut last_queries = [0; SESSIONS[2] as usize];
    let turn = options.budget(1000) / TURNS;
    burst(&cluster, &mut last_queries, false, turn)?;
    let mut totals = [[(0, Duration::ZERO); 2]; SESSIONS.len()];
    for _ in 0..TURNS {
        for (sessions, totals) in SESSIONS.into_iter().zip(&mut totals) {
            for (is_prepared, (plans, time)) in [false, true].into_iter().zip(totals) {
                let start = Instant::now();
                *plans += burst(
                    &cluster,
                    &mut last_queries[..sessions as usize],
                    is_prepared,
                    turn,
                )?;
                *time += start.elapsed();
            }
        }
    }
    let title = "Plans per second: 8 KiB, 4 stages and 4 workers each, outcomes collected";
    let mut table = Table::new(title, &["Sessions", "New plans", "Prepared plans"]);
    for (sessions, totals) in SESSIONS.into_iter().zip(totals) {
        let [new, prepared] = totals.map(|(plans, time)| f64::from(plans) / time.as_secs_f64());
        table.row([Cell::Count(sessions.into()), new.into(), prepared.into()]);
    }
    report.print(&table)
}

/// Runs a session for each of `last_queries`, and counts the queries.
fn burst(
    cluster: &Cluster,
    last_queries: &mut [u32],
    is_prepared: bool,
    time: Duration,
) -> Result<u32> {
    let (stage, end) = (noise(2 << 10), Instant::now() + time);
    let session = |session: u32, query: &mut u32| -> Result<u32> {
        let build =
            |query| probe::plan(WORKERS, &stage, u64::from(session) << 32 | u64::from(query));
        let (first, mut plan) = (*query, build(*query + 1)?);
        loop {
            *query += 1;
            probe::execute(
                cluster,
                &plan,
                session * WORKERS..(session + 1) * WORKERS,
                *query,
            )?;
            if Instant::now() >= end {
                return Ok(*query - first);
            }
            if !is_prepared {
                plan = build(*query + 1)?;
            }
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..)
            .zip(last_queries)
            .map(|(n, query)| scope.spawn(move || session(n, query)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a session panicked"))?)
            .sum()
    })
}
