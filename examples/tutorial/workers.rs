use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{Coordinator, Deadline, Failure, Plan, Round, Server, Service, Store, Task};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Task 0 divides 100 by the round's parameter, task 1 divides 200, and so on.
fn divide(task: &Task) -> Result<u32, Failure> {
    let divisor = task.params()?.bytes()[0];
    let quotient = (100 * (task.index() + 1)).checked_div(divisor.into());
    quotient.ok_or_else(|| Failure::new(22012, "division by zero"))
}

fn work(path: &str, id: u32) -> Result<(), Box<dyn Error>> {
    let mut inbox = Store::open(path)?.inbox(id)?;
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match divide(&task) {
            Ok(quotient) => task.succeed(quotient.to_string().as_bytes())?,
            Err(failure) => task.fail(failure)?,
        }
    }
}

pub fn main() -> Result<(), Box<dyn Error>> {
    if let [_, path, id] = &std::env::args().collect::<Vec<_>>()[..] {
        return work(path, id.parse()?);
    }

    // The host has a store, a writer and two workers.
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let path = format!("{}/store", dir.path().display());
    let socket = format!("{path}.sock");
    let store = Store::options().size(1 << 20).create(&path)?;
    let server = Server::builder().bind(Service::builder().build(&store)?, &socket)?;
    std::thread::spawn(move || server.run());

    let program = std::env::current_exe()?;
    let mut workers = Vec::new();
    for id in ["0", "1"] {
        workers.push(Command::new(&program).args([&path, id]).spawn()?);
    }

    // The coordinator runs one plan twice, as four tasks each time.
    let coordinator = Coordinator::builder().build()?;
    let host = coordinator.host(&socket)?;
    let mut plan = Plan::builder();
    let stage = plan.stage("divide")?;
    let plan = plan.build()?;

    for (number, divisor) in [(1, 50_u8), (2, 0)] {
        let round = Round::new(coordinator.key(7, number, 0))
            .place_on_any(stage, host, 0..2, 4)
            .params(&vec![divisor]);

        match coordinator.dispatch(&plan, round, TIMEOUT)?.wait() {
            Ok(outcomes) => {
                for task in outcomes.tasks {
                    println!("task {} gave {}", task.index, str::from_utf8(&task.data)?);
                }
            }
            Err(error) => match error.failure() {
                Some(failure) => println!("error {}: {}", failure.code(), failure.message()),
                None => return Err(error.into()),
            },
        }
    }
    println!("plans sent: {}", coordinator.stats().plan_transfers);

    for mut worker in workers {
        worker.kill()?;
        worker.wait()?;
    }
    Ok(())
}
