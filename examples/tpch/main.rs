//! A shuffle join and aggregation on TPC-H data, across three hosts of real processes.
//!
//! ```sql
//! select o_orderpriority, count(*), sum(l_extendedprice * (1 - l_discount))
//! from orders join lineitem on l_orderkey = o_orderkey
//! where l_quantity < 25 group by o_orderpriority
//! ```
//!
//! It runs in four waves: both scans, the join, the aggregation, and the gather in the coordinator.
//! The answer is compared with a single-process computation.
//!
//! `cargo run --release --example tpch --features net [SCALE]`

mod cluster;
mod operators;

use std::time::Duration;

use cluster::{Cluster, WORKERS_PER_HOST};
use operators::{Stage, Totals};
use plancast::{Coordinator, Edge, Fetcher, Plan, Round};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const QUANTITY_BELOW: i64 = 25;
const TIMEOUT: Duration = Duration::from_secs(300);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let scale = match &arguments[..] {
        [] => 0.01,
        [scale] => scale.parse()?,
        role => return cluster::run_child(role),
    };

    let cluster = Cluster::start(3)?;
    let coordinator = Coordinator::builder()
        .credentials(cluster.credentials()?)
        .build()?;

    let mut plan = Plan::builder();
    let orders = plan.stage(&Stage::ScanOrders { scale })?;
    let lines = plan.stage(&Stage::ScanLines {
        scale,
        quantity_below: QUANTITY_BELOW,
    })?;
    let join = plan.stage(&Stage::Join {
        orders: orders.0,
        lines: lines.0,
    })?;
    let aggregate = plan.stage(&Stage::Aggregate { input: join.0 })?;
    let gather = plan.stage(&Stage::Aggregate { input: aggregate.0 })?;
    for (from, to) in [
        (orders, join),
        (lines, join),
        (join, aggregate),
        (aggregate, gather),
    ] {
        plan.edge(from, to, Edge::Materialized);
    }

    // The scans run side by side, each on half of the workers. Later waves use them all again.
    let half = WORKERS_PER_HOST / 2;
    let mut round = Round::new(coordinator.key(1, 1, 0))
        .staged()
        .place_in_coordinator(gather);
    for address in &cluster.addresses {
        let host = coordinator.host(address)?;
        round = round
            .place(orders, host, 0..half)
            .place(lines, host, half..WORKERS_PER_HOST)
            .place(join, host, 0..WORKERS_PER_HOST)
            .place(aggregate, host, [0]);
    }

    let query = coordinator.dispatch(&plan.build()?, round, TIMEOUT)?;
    let task = query.next_local(TIMEOUT)?.ok_or("the gather never ran")?;
    let fetcher = Fetcher::new(cluster.credentials()?);
    let answer = operators::merge(&fetcher, &task.inputs(aggregate)?)?;
    task.succeed(&[])?;

    for group in query.wait()?.groups {
        println!(
            "stage {}: {:>8.1?} to {:>8.1?}",
            group.stages[0], group.started, group.finished
        );
    }

    for (priority, Totals { lines, revenue }) in &answer {
        println!(
            "priority {priority}: {lines:>8} lines, revenue {:>16.2}",
            *revenue as f64 / 10_000.0
        );
    }

    assert!(!answer.is_empty());
    assert_eq!(answer, operators::in_one_process(scale, QUANTITY_BELOW));
    println!(
        "equal to the single-process answer; the plan crossed {} times",
        coordinator.stats().plan_transfers
    );
    Ok(coordinator.close(TIMEOUT)?)
}
