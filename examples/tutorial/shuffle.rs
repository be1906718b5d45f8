use std::collections::BTreeMap;
use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{
    Coordinator, Credentials, Deadline, Edge, Fetcher, Inbox, LocalHost, Plan, Round, StageId,
    Store, Task, Worker,
};

const TIMEOUT: Duration = Duration::from_secs(30);

// Stages are numbered in the order in which they are added to the plan.
const SPLIT: StageId = StageId(0);
const COUNT: StageId = StageId(1);

/// Sends each word of this task's text to the consumer that its length picks.
fn split(task: &Task) -> plancast::Result<String> {
    let mut output = task.output(COUNT)?;
    for word in task.task_params()?.bytes().split(u8::is_ascii_whitespace) {
        output.write(word.len() as u32 % output.partition_count(), word)?;
    }
    output.commit()?;
    Ok(String::new())
}

/// Counts the words that the producers on all hosts have sent to this task.
fn count(task: &Task, fetcher: &Fetcher) -> plancast::Result<String> {
    let mut counts = BTreeMap::<String, u32>::new();
    let mut batches = fetcher.read(&task.input(SPLIT)?)?;
    while let Some(batch) = batches.next_batch()? {
        let word = String::from_utf8_lossy(batch.bytes).into_owned();
        *counts.entry(word).or_default() += 1;
    }
    Ok(format!("{counts:?}"))
}

fn work(mut inbox: Inbox, fetcher: &Fetcher) -> plancast::Result<()> {
    loop {
        let task = inbox.next(Deadline::NEVER)?;
        let result = match task.stage_id() {
            SPLIT => split(&task),
            _ => count(&task, fetcher),
        };
        match result {
            Ok(text) => task.succeed(text.as_bytes())?,
            Err(error) => task.fail(error)?,
        }
    }
}

fn start_host(credentials: &Credentials) -> Result<LocalHost, Box<dyn Error>> {
    let host = LocalHost::builder(Command::new(std::env::current_exe()?), 1)
        .store(Store::options().size(1 << 20))
        .listen("127.0.0.1:0", credentials.clone());
    Ok(host.start(TIMEOUT)?)
}

pub fn main() -> Result<(), Box<dyn Error>> {
    let credentials = Credentials::new().token(b"a secret that all hosts share")?;
    if let Some(worker) = Worker::attach()? {
        return Ok(work(worker.inbox, &Fetcher::new(credentials))?);
    }
    let east = start_host(&credentials)?;
    let west = start_host(&credentials)?;

    let mut plan = Plan::builder();
    plan.stage("split")?;
    plan.stage("count")?;
    plan.edge(SPLIT, COUNT, Edge::Materialized);
    let plan = plan.build()?;

    let coordinator = Coordinator::builder().credentials(credentials).build()?;
    let mut round = Round::new(coordinator.key(7, 1, 0))
        .task_params(SPLIT, 0, "to be or not to be")
        .task_params(SPLIT, 1, "not to see the sea")
        .staged();
    for address in [east.address(), west.address()] {
        let host = coordinator.host(address)?;
        round = round.place(SPLIT, host, [0]).place(COUNT, host, [0]);
    }

    let outcomes = coordinator.dispatch(&plan, round, TIMEOUT)?.wait()?;
    for task in outcomes.tasks.iter().filter(|task| task.stage == COUNT) {
        let size = &outcomes.edges[0].partitions[task.index as usize];
        println!("{} bytes: {}", size.bytes, str::from_utf8(&task.data)?);
    }
    Ok(())
}
