//! A coordinator, a worker and a reader share one tokio thread, so none may ever block it.
//!
//! Only `select!`, `join!` and `spawn_blocking` are tokio's: the futures work on any runtime.
//!
//! `cargo run --example tokio --features net`

use std::time::Duration;

use plancast::{
    Coordinator, Credentials, Deadline, Edge, ErrorKind, Fetcher, Host, Inbox, Keep, Plan, Query,
    Round, Server, Service, StageId, Store, TaskState, Watcher,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SCAN: StageId = StageId(0);
const GATHER: StageId = StageId(1);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs one scan, and then works on another until that is cancelled.
async fn work(mut inbox: Inbox, watcher: &Watcher) -> Result<()> {
    let task = inbox.next_async(TIMEOUT, watcher).await?;
    let mut output = task.output(GATHER)?;
    output.write(0, b"some rows, ")?;
    output.write(0, b"more rows")?;
    output.commit()?;
    task.succeed(b"")?;

    let task = inbox.next_async(TIMEOUT, watcher).await?;
    let long_scan = tokio::time::sleep(TIMEOUT);
    tokio::select! {
        () = long_scan => Err("the second scan was never cancelled".into()),
        Err(reason) = task.sleep_async(Deadline::NEVER, watcher) => {
            println!("the worker stops: {reason}");
            assert_eq!(reason.kind(), ErrorKind::Cancelled);
            Ok(task.fail(reason)?)
        }
    }
}

/// Runs the stage that is placed in the coordinator, and returns the rows that it read.
async fn gather(query: Query) -> Result<String> {
    let task = query.next_local_async().await?.ok_or("no local stage")?;

    // Files and sockets are read on the threads that tokio keeps for blocking work.
    let spawner = |read| drop(tokio::task::spawn_blocking(read));
    let mut batches = Fetcher::new(Credentials::new()).read(&task.input(SCAN)?)?;
    let mut rows = Vec::new();
    while let Some(batch) = batches.next_batch_async(&spawner).await? {
        rows.extend_from_slice(batch.bytes);
    }

    task.succeed(b"")?;
    query.await?;
    Ok(String::from_utf8(rows)?)
}

/// Follows a query's progress, and cancels it once a task is running.
async fn lose_interest(query: Query) -> Result<ErrorKind> {
    while let Some(event) = query.next_event_async().await? {
        println!("stage {}: {:?}", event.stage, event.state);
        if event.state == TaskState::Running {
            query.cancel("the user lost interest");
        }
    }
    Ok(query.await.err().ok_or("it was not cancelled")?.kind())
}

async fn run_queries(coordinator: &Coordinator, host: Host) -> Result<()> {
    let mut plan = Plan::builder();
    plan.stage("scan orders")?;
    plan.stage("gather")?;
    plan.edge(SCAN, GATHER, Edge::Materialized);
    let plan = plan.build()?;

    let dispatch = |query| {
        let round = Round::new(coordinator.key(1, query, 0))
            .staged()
            .place(SCAN, host, [0])
            .place_in_coordinator(GATHER);
        coordinator.dispatch(&plan, round, TIMEOUT)
    };

    let rows = gather(dispatch(1)?).await?;
    println!("the first query read: {rows}");
    assert_eq!(rows, "some rows, more rows");

    assert_eq!(lose_interest(dispatch(2)?).await?, ErrorKind::Cancelled);
    Ok(())
}

/// Publishes a plan for a reader that waits for it by its key.
async fn publish_and_read(
    coordinator: &Coordinator,
    host: Host,
    store: &Store,
    watcher: &Watcher,
) -> Result<()> {
    let key = coordinator.key(1, 3, 0);
    let round = Round::new(key).readers(host, Keep::claims(1));
    let query = coordinator.dispatch(&Plan::new("scan parts")?, round, TIMEOUT)?;

    let reader = store.reader()?;
    let (view, ()) = tokio::try_join!(reader.wait_async(key, TIMEOUT, watcher), query.published())?;
    assert_eq!(view.bytes()?, b"scan parts");
    println!("the reader has its plan");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // The host's writer is a thread here, to keep it short.
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let store = Store::options()
        .size(1 << 20)
        .create(dir.path().join("store"))?;
    let socket = format!("{}/writer.sock", dir.path().display());
    let service = Service::builder()
        .mailbox_dir(dir.path().join("mailboxes"))
        .build(&store)?;
    let server = Server::builder().bind(service, &socket)?;
    std::thread::spawn(move || server.run());

    let coordinator = Coordinator::builder().build()?;
    let host = coordinator.host(&socket)?;
    let watcher = Watcher::start()?;

    tokio::try_join!(
        work(store.inbox(0)?, &watcher),
        run_queries(&coordinator, host),
        publish_and_read(&coordinator, host, &store, &watcher),
    )?;
    Ok(())
}
