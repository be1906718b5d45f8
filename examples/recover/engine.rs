//! All that the engine does to survive the loss of workers and hosts: a pool, and attempts.

use std::time::Duration;

use plancast::{Coordinator, Edge, Key, Plan, Query, Result, Round, WorkerPool};

use super::operators::{JOIN, SCAN, SUM, Stage, Totals};

pub fn start(coordinator: &Coordinator, key: Key, pool: &WorkerPool, scan: Stage) -> Result<Query> {
    let mut plan = Plan::builder();
    for stage in [scan, Stage::Join, Stage::Sum] {
        plan.stage(&stage)?;
    }
    plan.edge(SCAN, JOIN, Edge::Materialized);
    plan.edge(JOIN, SUM, Edge::Materialized);

    let round = Round::new(key)
        .place_on_pool(SCAN, pool, 12)
        .place_on_pool(JOIN, pool, 12)
        .place_on_pool(SUM, pool, 4)
        .attempts(10);
    coordinator.dispatch(&plan.build()?, round, Duration::from_secs(60))
}

pub fn answer(query: Query) -> Result<Totals> {
    let mut totals = Totals::default();
    for task in query.wait()?.tasks.iter().filter(|task| task.stage == SUM) {
        for (total, part) in totals.0.iter_mut().zip(task.get::<Totals>()?.0) {
            *total += u64::from(part);
        }
    }
    Ok(totals)
}
