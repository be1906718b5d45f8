//! A worker and a coordinator share one tokio thread, so neither may ever block it.
//!
//! `cargo run --example tokio --features net`

use std::time::Duration;

use plancast::{Coordinator, Doorbell, ErrorKind, Inbox, Plan, Round, Server, Service, Store};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Calls `attempt` until it gives something, sleeping on the doorbell in between.
async fn wait_for<T>(
    bell: &AsyncFd<Doorbell>,
    mut attempt: impl FnMut() -> plancast::Result<Option<T>>,
) -> Result<T> {
    loop {
        bell.get_ref().clear();
        if let Some(value) = attempt()? {
            return Ok(value);
        }

        // A death rings no bell, so the sleep has a limit.
        if let Ok(ready) = tokio::time::timeout(Doorbell::PATIENCE, bell.readable()).await {
            ready?.clear_ready();
        }
    }
}

/// Answers one task, then holds another until it is cancelled.
async fn worker(mut inbox: Inbox, started: impl FnOnce()) -> Result<plancast::Error> {
    // SAFETY: a doorbell keeps one descriptor open for as long as it lives.
    #[allow(unsafe_code)]
    let bell = unsafe { AsyncFd::register_with_interest(inbox.doorbell()?, Interest::READABLE) }
        .map_err(std::io::Error::from)?;

    let task = wait_for(&bell, || inbox.try_next()).await?;
    let answer = task.payload()?.bytes().to_ascii_uppercase();
    task.succeed(&answer)?;

    let task = wait_for(&bell, || inbox.try_next()).await?;
    started();
    wait_for(&bell, || Ok(task.check().err())).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let store = Store::options()
        .size(1 << 20)
        .create(dir.path().join("store"))?;
    let socket = format!("{}/writer.sock", dir.path().display());
    let server = Server::builder().bind(Service::builder().build(&store)?, &socket)?;
    std::thread::spawn(move || server.run());

    let coordinator = Coordinator::builder().build()?;
    let host = coordinator.host(&socket)?;

    let mut plan = Plan::builder();
    let stage = plan.stage("scan orders")?;
    let plan = plan.build()?;

    let dispatch = |query| {
        let round = Round::new(coordinator.key(1, query, 0)).place(stage, host, [0]);
        coordinator.dispatch(&plan, round, Duration::from_secs(10))
    };

    let queries = async {
        let outcomes = dispatch(1)?.await?;
        println!(
            "first query: {}",
            String::from_utf8_lossy(&outcomes.tasks[0].data)
        );
        assert_eq!(outcomes.tasks[0].data, b"SCAN ORDERS");
        dispatch(2)?.await
    };

    let cancel = || {
        coordinator
            .cancel(coordinator.key(1, 2, 0), "the user lost interest")
            .expect("it is a round's key")
    };

    let (seen_by_worker, second) = tokio::join!(worker(store.inbox(0)?, cancel), queries);

    let seen_by_worker = seen_by_worker?;
    println!("second query, as the worker saw it: {seen_by_worker}");
    assert_eq!(seen_by_worker.kind(), ErrorKind::Cancelled);
    assert_eq!(
        second.map_err(|error| error.kind()).err(),
        Some(ErrorKind::Cancelled)
    );
    Ok(())
}
