use std::error::Error;
use std::path::Path;
use std::time::Duration;

use plancast::{Coordinator, Credentials, Deadline, Inbox, Plan, Round, Server, Service, Store};

const TIMEOUT: Duration = Duration::from_secs(30);

fn work(mut inbox: Inbox) -> plancast::Result<()> {
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        let stage = String::from_utf8_lossy(task.payload()?.bytes());
        let report = format!("{stage}, part {} of {}", task.index(), task.task_count()?);
        task.succeed(report.as_bytes())?;
    }
}

/// Starts a writer and two workers, and returns the writer's address.
fn start_host(path: &Path, credentials: &Credentials) -> plancast::Result<String> {
    let store = Store::options().size(1 << 20).create(path)?;
    for id in 0..2 {
        let inbox = store.inbox(id)?;
        std::thread::spawn(move || work(inbox));
    }

    let server = Server::builder()
        .credentials(credentials.clone())
        .bind(Service::builder().build(&store)?, "127.0.0.1:0")?;
    let address = server.address().to_string();
    std::thread::spawn(move || server.run());
    Ok(address)
}

pub fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let credentials = Credentials::new().token(b"a secret that all hosts share")?;
    let east = start_host(&dir.path().join("east"), &credentials)?;
    let west = start_host(&dir.path().join("west"), &credentials)?;

    let mut plan = Plan::builder();
    let scan = plan.stage("scan orders")?;
    let plan = plan.build()?;

    let coordinator = Coordinator::builder().credentials(credentials).build()?;
    let round = Round::new(coordinator.key(7, 1, 0))
        .place(scan, coordinator.host(&east)?, 0..2)
        .place(scan, coordinator.host(&west)?, 0..2);
    for task in coordinator.dispatch(&plan, round, TIMEOUT)?.wait()?.tasks {
        println!("{}", str::from_utf8(&task.data)?);
    }
    println!("plans sent: {}", coordinator.stats().plan_transfers);

    // A coordinator with another token is turned away.
    let guess = Credentials::new().token(b"a guess at what the secret is")?;
    let stranger = Coordinator::builder().credentials(guess).build()?;
    let round = Round::new(stranger.key(7, 1, 0)).place(scan, stranger.host(&east)?, [0]);
    if let Err(error) = stranger.dispatch(&plan, round, TIMEOUT)?.wait() {
        println!("with the wrong token: {:?}", error.kind());
    }
    Ok(())
}
