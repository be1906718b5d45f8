use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{Coordinator, Deadline, Failure, Inbox, LocalHost, Plan, Round, Task, Worker};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Task 0 divides 100 by the round's parameter, task 1 divides 200, and so on.
fn divide(task: &Task) -> Result<u32, Failure> {
    let divisor = task.params()?.bytes()[0];
    let quotient = (100 * (task.index() + 1)).checked_div(divisor.into());
    quotient.ok_or_else(|| Failure::new(22012, "division by zero"))
}

fn work(mut inbox: Inbox) -> plancast::Result<()> {
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match divide(&task) {
            Ok(quotient) => task.succeed(quotient.to_string().as_bytes())?,
            Err(failure) => task.fail(failure)?,
        }
    }
}

pub fn main() -> Result<(), Box<dyn Error>> {
    // A worker is this program again.
    if let Some(worker) = Worker::attach()? {
        return Ok(work(worker.inbox)?);
    }
    let local = LocalHost::builder(Command::new(std::env::current_exe()?), 2).start(TIMEOUT)?;

    // The coordinator runs one plan twice, as four tasks each time.
    let coordinator = Coordinator::builder().build()?;
    let host = coordinator.host(local.address())?;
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
    Ok(())
}
