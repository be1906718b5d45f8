//! A pool of workers runs one prepared plan three times. The plan crosses to their host once.
//!
//! The workers are threads here, to keep it short. `tpch` has the same loop in real processes.
//!
//! `cargo run --example worker_loop --features net`

use std::time::Duration;

use plancast::{
    Coordinator, Deadline, ErrorKind, Failure, Inbox, Plan, Round, Schema, Server, Service, Store,
    Task,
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
    let (rows, workers) = (
        task.stage::<CountMultiples>()?.rows.to_native(),
        round.worker_count(task.stage_id())?,
    );
    let mut count = 0;
    for row in (task.index()..rows).step_by(workers as usize) {
        if task.should_stop() {
            task.check()?;
        }
        count += u32::from(
            row.checked_rem(divisor)
                .ok_or_else(|| Failure::new(22012, "division by zero"))?
                == 0,
        );
    }
    Ok(count)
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
    for (query, (divisor, expected)) in (0..).zip([(10, Some(100)), (250, Some(4)), (0, None)]) {
        let round = Round::new(coordinator.key(1, query, 0))
            .place(stage, host, 0..WORKERS)
            .params(&Params { divisor });
        let result = coordinator
            .dispatch(&plan, round, Duration::from_secs(10))?
            .wait()
            .map(|outcomes| {
                let counts = outcomes
                    .tasks
                    .iter()
                    .filter_map(|task| task.data.first_chunk().copied());
                counts.map(u32::from_le_bytes).sum::<u32>()
            });
        println!("multiples of {divisor}: {result:?}");
        assert_eq!(result.ok(), expected);
    }
    assert_eq!(coordinator.stats().plan_transfers, 1);
    Ok(Store::remove(store.path())?)
}
