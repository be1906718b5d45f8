//! A join of three stages on real processes survives the loss of a worker, and then of a whole host.
//!
//! ```sql
//! select region, sum(amount) from orders join customers using (customer) group by region
//! ```
//!
//! `engine.rs` is the part to copy. It keeps each stage's outputs, chooses the join's width from
//! the scan's sizes, and runs again only the tasks whose outputs are missing. This file does the
//! killing, and checks the answer and what was run twice.
//!
//! `cargo run --example recover --features net`

mod engine;
mod operators;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::Duration;

use engine::Execution;
use operators::{JOIN, SCAN, SUM, Stage};
use plancast::{
    Coordinator, Credentials, Deadline, Fetcher, Host, LocalHost, StageId, Store, TaskState, Worker,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ORDERS: u32 = 30_000;
/// This task of the scan is placed on the first host, and hangs until its worker is killed.
const STUCK_TASK: u32 = 3;

fn main() -> Result<()> {
    if let Some(mut worker) = Worker::attach()? {
        let fetcher = Fetcher::new(Credentials::new());
        loop {
            operators::run(worker.inbox.next(Deadline::NEVER)?, &fetcher)?;
        }
    }

    let coordinator = Coordinator::builder().build()?;
    let mut machines = Vec::new();
    let mut hosts = Vec::new();
    for _ in 0..3 {
        let machine = LocalHost::builder(Command::new(std::env::current_exe()?), 3)
            .store(Store::options().size(1 << 20))
            .start(Duration::from_secs(30))?;
        hosts.push(coordinator.host(machine.address())?);
        machines.push(machine);
    }

    // Where each task has been sent, by stage and index.
    let mut sent = BTreeMap::<(StageId, u32), Vec<Option<Host>>>::new();
    let mut unfinished_joins = BTreeSet::new();
    let mut is_host_lost = false;

    let scan = Stage::Scan {
        orders: ORDERS,
        stuck: Some(STUCK_TASK),
    };
    let answer = Execution::new(&coordinator, &hosts, 1, scan)?.run(|event| {
        let task = (event.stage, event.index);
        if event.state == TaskState::Queued {
            sent.entry(task).or_default().push(event.host);
        }

        if let (TaskState::Running, Some(worker)) = (event.state, event.worker)
            && task == (SCAN, STUCK_TASK)
            && event.attempt == 0
        {
            println!("killing worker {worker} of the first host, in the middle of a scan");
            machines[0].kill_worker(worker).expect("it can be killed");
        }

        if event.stage == JOIN && event.state == TaskState::Queued {
            unfinished_joins.insert(event.index);
        } else if event.stage == JOIN && event.state == TaskState::Done {
            unfinished_joins.remove(&event.index);
            if unfinished_joins.is_empty() && !is_host_lost {
                println!("killing the last host, with its outputs of the scan and the join");
                machines.pop();
                is_host_lost = true;
            }
        }
    })?;

    for (stage, name) in [(SCAN, "scan"), (JOIN, "join"), (SUM, "sum")] {
        let tasks = sent.range((stage, 0)..(stage, u32::MAX));
        let again = tasks.clone().filter(|(_, hosts)| hosts.len() > 1);
        let again: Vec<_> = again.map(|((_, index), _)| index).collect();
        println!("{name}: width {}, run again: {again:?}", tasks.count());
    }

    for (task, sent_to) in &sent {
        let was_lost = *task == (SCAN, STUCK_TASK) || sent_to[0] == Some(hosts[2]);
        assert_eq!(sent_to.len(), if was_lost { 2 } else { 1 }, "{task:?}");
    }
    assert!(is_host_lost);
    assert_eq!(answer, operators::in_one_process(ORDERS));
    println!("{answer:?}, as in one process");
    Ok(())
}
