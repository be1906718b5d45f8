use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{Coordinator, Deadline, Inbox, LocalHost, Plan, Round, TaskState, Worker};

const TIMEOUT: Duration = Duration::from_secs(30);
const UNLUCKY_TASK: u32 = 2;

fn work(mut inbox: Inbox) -> plancast::Result<()> {
    loop {
        let task = inbox.next(Deadline::NEVER)?;

        // One task is slow the first time, so that the kill finds it running.
        if task.index() == UNLUCKY_TASK && task.attempt() == 0 {
            task.sleep(TIMEOUT)?;
        }
        task.succeed(b"")?;
    }
}

pub fn main() -> Result<(), Box<dyn Error>> {
    if let Some(worker) = Worker::attach()? {
        return Ok(work(worker.inbox)?);
    }
    let local = LocalHost::builder(Command::new(std::env::current_exe()?), 2).start(TIMEOUT)?;

    let coordinator = Coordinator::builder().build()?;
    let mut plan = Plan::builder();
    let scan = plan.stage("scan orders")?;
    let round = Round::new(coordinator.key(7, 1, 0))
        .place_on_any(scan, coordinator.host(local.address())?, 0..2, 4)
        .attempts(2);
    let query = coordinator.dispatch(&plan.build()?, round, TIMEOUT)?;

    // Follow the query, and send SIGKILL to whichever worker takes the unlucky task.
    while let Some(event) = query.next_event(TIMEOUT)? {
        if event.index == UNLUCKY_TASK
            && event.attempt == 0
            && event.state == TaskState::Running
            && let Some(id) = event.worker
        {
            local.kill_worker(id)?;
            println!("killed the worker of task {}", event.index);
        }
    }

    for task in query.wait()?.tasks {
        println!("task {} succeeded in attempt {}", task.index, task.attempt);
    }
    Ok(())
}
