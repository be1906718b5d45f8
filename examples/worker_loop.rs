//! A pool of workers runs one prepared plan three times. The plan crosses to their host once.
//!
//! The workers are threads here, to keep it short. `tpch` has the same loop in real processes.
//!
//! `cargo run --example worker_loop --features net`

use std::time::Duration;

use plancast::{
    Coordinator, Deadline, ErrorKind, Failure, Inbox, Outcomes, Plan, Round, Schema, Server,
    Service, Store, Task,
};

#[derive(rkyv::Archive, rkyv::Serialize)]
struct CountMultiples {
    rows: u32,
}

impl Schema for CountMultiples {
    const NAME: &str = "example.CountMultiples/1";
}

#[derive(rkyv::Archive, rkyv::Serialize)]
struct Params {
    divisor: u32,
}

impl Schema for Params {
    const NAME: &str = "example.Params/1";
}

const WORKERS: u32 = 4;

/// The whole life of a worker.
fn work(mut inbox: Inbox) -> plancast::Result<()> {
    loop {
        let task = match inbox.next(Deadline::NEVER) {
            Err(error) if error.kind() == ErrorKind::Removed => return Ok(()),
            task => task?,
        };
        match execute(&task) {
            Ok(count) => task.succeed(&count.to_le_bytes())?,
            Err(failure) => task.fail(failure)?,
        }
    }
}

fn execute(task: &Task) -> Result<u32, Failure> {
    let round = task.view()?.round()?;
    let divisor = round.params()?.get::<Params>()?.divisor.to_native();
    let rows = task.stage::<CountMultiples>()?.rows.to_native();
    let workers = round.worker_count(task.stage_id())?;

    let mut count = 0;
    for row in (task.index()..rows).step_by(workers as usize) {
        // The first call is one atomic load, and the second gives the reason.
        if task.should_stop() {
            task.check()?;
        }

        match row.checked_rem(divisor) {
            Some(0) => count += 1,
            Some(_) => {}
            None => return Err(Failure::new(22012, "division by zero")),
        }
    }
    Ok(count)
}

/// Adds up the workers' counts.
fn total(outcomes: Outcomes) -> u32 {
    let counts = outcomes
        .tasks
        .iter()
        .filter_map(|task| task.data.first_chunk());
    counts.map(|bytes| u32::from_le_bytes(*bytes)).sum()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // On each host: a store, a writer and some workers.
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let store = Store::options()
        .size(1 << 20)
        .create(dir.path().join("store"))?;
    let socket = format!("{}/writer.sock", dir.path().display());
    let server = Server::builder().bind(Service::builder().build(&store)?, &socket)?;
    std::thread::spawn(move || server.run());
    for id in 0..WORKERS {
        let inbox = store.inbox(id)?;
        std::thread::spawn(move || work(inbox));
    }

    // In the coordinator.
    let coordinator = Coordinator::builder().build()?;
    let host = coordinator.host(&socket)?;
    let mut plan = Plan::builder();
    let stage = plan.stage(&CountMultiples { rows: 1000 })?;
    let plan = plan.build()?;

    for (number, (divisor, expected)) in (0..).zip([(10, Some(100)), (250, Some(4)), (0, None)]) {
        let round = Round::new(coordinator.key(1, number, 0))
            .place(stage, host, 0..WORKERS)
            .params(&Params { divisor });
        let query = coordinator.dispatch(&plan, round, Duration::from_secs(10))?;

        let result = query.wait().map(total);
        println!("multiples of {divisor}: {result:?}");
        assert_eq!(result.ok(), expected);
    }

    assert_eq!(coordinator.stats().plan_transfers, 1);
    Ok(Store::remove(store.path())?)
}
