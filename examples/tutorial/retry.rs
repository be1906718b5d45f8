use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{Coordinator, Deadline, Plan, Round, Server, Service, Store, TaskState};

const TIMEOUT: Duration = Duration::from_secs(30);
const UNLUCKY_TASK: u32 = 2;

fn work(path: &str, id: u32) -> Result<(), Box<dyn Error>> {
    let mut inbox = Store::open(path)?.inbox(id)?;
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
    if let [_, path, id] = &std::env::args().collect::<Vec<_>>()[..] {
        return work(path, id.parse()?);
    }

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

    let coordinator = Coordinator::builder().build()?;
    let mut plan = Plan::builder();
    let scan = plan.stage("scan orders")?;
    let round = Round::new(coordinator.key(7, 1, 0))
        .place_on_any(scan, coordinator.host(&socket)?, 0..2, 4)
        .attempts(2);
    let query = coordinator.dispatch(&plan.build()?, round, TIMEOUT)?;

    // Follow the query, and send SIGKILL to whichever worker takes the unlucky task.
    while let Some(event) = query.next_event(TIMEOUT)? {
        if event.index == UNLUCKY_TASK
            && event.attempt == 0
            && event.state == TaskState::Running
            && let Some(id) = event.worker
        {
            workers[id as usize].kill()?;
            println!("killed the worker of task {}", event.index);
        }
    }

    for task in query.wait()?.tasks {
        println!("task {} succeeded in attempt {}", task.index, task.attempt);
    }

    for mut worker in workers {
        worker.kill()?;
        worker.wait()?;
    }
    Ok(())
}
