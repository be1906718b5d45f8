use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{Coordinator, Credentials, Deadline, Inbox, LocalHost, Plan, Round, Store, Worker};

const TIMEOUT: Duration = Duration::from_secs(30);

fn work(mut inbox: Inbox) -> plancast::Result<()> {
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        let stage = String::from_utf8_lossy(task.payload()?.bytes());
        let report = format!("{stage}, part {} of {}", task.index(), task.task_count()?);
        task.succeed(report.as_bytes())?;
    }
}

fn start_host(credentials: &Credentials) -> Result<LocalHost, Box<dyn Error>> {
    let host = LocalHost::builder(Command::new(std::env::current_exe()?), 2)
        .store(Store::options().size(1 << 20))
        .listen("127.0.0.1:0", credentials.clone());
    Ok(host.start(TIMEOUT)?)
}

pub fn main() -> Result<(), Box<dyn Error>> {
    if let Some(worker) = Worker::attach()? {
        return Ok(work(worker.inbox)?);
    }

    let credentials = Credentials::new().token(b"a secret that all hosts share")?;
    let east = start_host(&credentials)?;
    let west = start_host(&credentials)?;

    let mut plan = Plan::builder();
    let scan = plan.stage("scan orders")?;
    let plan = plan.build()?;

    let coordinator = Coordinator::builder().credentials(credentials).build()?;
    let round = Round::new(coordinator.key(7, 1, 0))
        .place(scan, coordinator.host(east.address())?, 0..2)
        .place(scan, coordinator.host(west.address())?, 0..2);
    for task in coordinator.dispatch(&plan, round, TIMEOUT)?.wait()?.tasks {
        println!("{}", str::from_utf8(&task.data)?);
    }
    println!("plans sent: {}", coordinator.stats().plan_transfers);

    // A coordinator with another token is turned away.
    let guess = Credentials::new().token(b"a guess at what the secret is")?;
    let stranger = Coordinator::builder().credentials(guess).build()?;
    let round = Round::new(stranger.key(7, 1, 0)).place(scan, stranger.host(east.address())?, [0]);
    if let Err(error) = stranger.dispatch(&plan, round, TIMEOUT)?.wait() {
        println!("with the wrong token: {:?}", error.kind());
    }
    Ok(())
}
