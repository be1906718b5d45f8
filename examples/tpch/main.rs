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

mod operators;

use std::process::Command;
use std::time::Duration;

use operators::{Stage, Totals};
use plancast::lookahead::Pool;
use plancast::{
    Coordinator, Credentials, Deadline, Edge, Fetcher, LocalHost, Plan, Round, Store, Worker,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const QUANTITY_BELOW: i64 = 25;
const TIMEOUT: Duration = Duration::from_secs(300);
const WORKERS_PER_HOST: u32 = 4;
/// Unlike its arguments, a worker's environment is hidden from other users.
const TOKEN_VARIABLE: &str = "TPCH_TOKEN";

fn work(mut worker: Worker) -> Result<()> {
    let credentials = Credentials::new().token(std::env::var(TOKEN_VARIABLE)?.as_bytes())?;
    let fetcher = Fetcher::new(credentials).spawner(Pool::new(1));
    loop {
        let task = worker.inbox.next(Deadline::NEVER)?;
        match operators::execute(&task, &fetcher) {
            Ok(()) => task.succeed(&[])?,
            Err(error) => task.fail(error)?,
        }
    }
}

fn start_host(token: &str) -> Result<LocalHost> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(TOKEN_VARIABLE, token);
    let host = LocalHost::builder(command, WORKERS_PER_HOST)
        .store(Store::options().size(2 << 20))
        .listen("127.0.0.1:0", Credentials::new().token(token.as_bytes())?);
    Ok(host.start(TIMEOUT)?)
}

fn main() -> Result<()> {
    if let Some(worker) = Worker::attach()? {
        return work(worker);
    }
    let scale = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => 0.01,
        [scale] => scale.parse()?,
        _ => return Err("the only argument is a scale factor".into()),
    };

    let token = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    let hosts = [
        start_host(&token)?,
        start_host(&token)?,
        start_host(&token)?,
    ];
    let credentials = Credentials::new().token(token.as_bytes())?;
    let coordinator = Coordinator::builder()
        .credentials(credentials.clone())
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
    for host in &hosts {
        let host = coordinator.host(host.address())?;
        round = round
            .place(orders, host, 0..half)
            .place(lines, host, half..WORKERS_PER_HOST)
            .place(join, host, 0..WORKERS_PER_HOST)
            .place(aggregate, host, [0]);
    }

    let query = coordinator.dispatch(&plan.build()?, round, TIMEOUT)?;
    let task = query.next_local(TIMEOUT)?.ok_or("the gather never ran")?;
    let fetcher = Fetcher::new(credentials);
    let answer = operators::merge(&fetcher, &task.input(aggregate)?)?;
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
