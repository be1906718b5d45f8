//! A join of three stages on real processes survives the loss of a worker, and then of a whole host.
//!
//! ```sql
//! select region, sum(amount) from orders join customers using (customer) group by region
//! ```
//!
//! A scan that runs again gives its rows in another order, and the join deals its own round-robin. So
//! a task that is run again does not write what it wrote before, and plancast must see to it that no
//! row is lost or doubled. This file does the killing, and checks the answer.
//!
//! `cargo run --example recover --features net`

mod engine;
mod operators;

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use operators::{JOIN, SCAN, SUM, Stage};
use plancast::{
    Coordinator, Credentials, Deadline, Fetcher, LocalHost, Store, TaskState, Worker, WorkerPool,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ORDERS: u32 = 30_000;
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    if let Some(mut worker) = Worker::attach()? {
        let fetcher = Fetcher::new(Credentials::new());
        loop {
            operators::run(worker.inbox.next(Deadline::NEVER)?, &fetcher)?;
        }
    }

    let coordinator = Coordinator::builder().build()?;
    let mut machines = Vec::new();
    let mut pool = WorkerPool::new();
    for _ in 0..3 {
        let machine = LocalHost::builder(Command::new(std::env::current_exe()?), 3)
            .store(Store::options().size(1 << 20))
            .start(PATIENCE)?;
        let host = coordinator.host(machine.address())?;
        pool = pool.with(host, 0..3);
        machines.push((host, machine));
    }

    let scan = Stage::Scan {
        orders: ORDERS,
        hangs: true,
    };
    let query = engine::start(&coordinator, coordinator.key(1, 1, 0), &pool, scan)?;

    // The first attempts of one scan and of one sum hang, and wait to be killed.
    let mut repeated = BTreeSet::new();
    while let Some(event) = query.next_event(PATIENCE)? {
        if event.attempt != 0 {
            repeated.insert((event.stage, event.index));
        }
        let position = machines
            .iter()
            .position(|(host, _)| event.host == Some(*host));
        let (TaskState::Running, 0, 0, Some(position), Some(worker)) = (
            event.state,
            event.index,
            event.attempt,
            position,
            event.worker,
        ) else {
            continue;
        };

        if event.stage == SCAN {
            println!("killing worker {worker} of host {position}, in the middle of a scan");
            machines[position].1.kill_worker(worker)?;
        } else if event.stage == SUM {
            println!("killing host {position}, with its outputs of the scan and the join");
            machines.remove(position);
        }
    }

    for (stage, name) in [(SCAN, "scan"), (JOIN, "join"), (SUM, "sum")] {
        let again = repeated.iter().filter(|(other, _)| *other == stage);
        println!(
            "{name}: ran again {:?}",
            Vec::from_iter(again.map(|(_, index)| index))
        );
    }
    let answer = engine::answer(query)?;
    assert_eq!(
        (machines.len(), &answer),
        (2, &operators::in_one_process(ORDERS))
    );
    println!("{answer:?}, as in one process");
    Ok(())
}
