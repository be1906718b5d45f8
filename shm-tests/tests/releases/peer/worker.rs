//! A worker, which runs [`Job`](crate::job::Job)s from its inbox.

use std::sync::mpsc::Receiver;

use plancast::{Deadline, ErrorKind, Failure, Fetcher, StageId, Store, Task};

use crate::job::{ArchivedJob, GATHER, JOIN, Job, SCAN, batches, consume};
use crate::{Result, TIMEOUT, credentials};

pub fn run(store: &str, id: u32, cues: Receiver<String>) -> Result<()> {
    let mut inbox = Store::open(store)?.inbox(id)?;
    let fetcher = Fetcher::new(credentials()?);
    let mut last_params = String::from("nothing");
    println!("ready");

    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match task.stage::<Job>()? {
            ArchivedJob::Describe => {
                let description = describe(&task)?;
                task.succeed(description.as_bytes())?;
            }
            ArchivedJob::ReturnCommon => {
                let common = task.view()?.plan()?.common()?.bytes().to_vec();
                task.succeed(&common)?;
            }
            ArchivedJob::Follow => {
                let params = str::from_utf8(task.params()?.bytes())?.to_owned();
                task.succeed(format!("{params} after {last_params}").as_bytes())?;
                last_params = params;
            }
            ArchivedJob::Hold => hold(task)?,
            ArchivedJob::Fail => {
                println!("started");
                cues.recv()?;
                task.fail(Failure::new(22012, "division by zero").with_data(b"line 7"))?;
            }
            ArchivedJob::Scan => {
                produce(&task, JOIN)?;
                task.succeed(b"scanned")?;
            }
            ArchivedJob::Join => {
                let seen = consume(&fetcher, &task.inputs(SCAN)?, task.index())?;
                produce(&task, GATHER)?;
                task.succeed(seen.as_bytes())?;
            }
        }
    }
}

fn describe(task: &Task) -> Result<String> {
    let stage = task.stage_id();
    let width = task.view()?.round()?.worker_count(stage)?;
    let mut description = format!("stage {stage}, task {} of {width}:", task.index());

    for part in [task.params()?, task.context()?, task.task_params()?] {
        if !part.bytes().is_empty() {
            description.push(' ');
            description.push_str(str::from_utf8(part.bytes())?);
        }
    }
    Ok(description)
}

/// Prints why the task was stopped, once the worker is free for the next.
fn hold(task: Task) -> Result<()> {
    println!("started");
    let Err(error) = task.sleep(TIMEOUT) else {
        return Err("nothing stopped the task".into());
    };

    let report = format!("{:?}: {error}", error.kind());
    match error.kind() {
        ErrorKind::Finished => task.succeed(b"so far")?,
        _ => task.fail(error)?,
    }
    println!("{report}");
    Ok(())
}

fn produce(task: &Task, to: StageId) -> Result<()> {
    let mut output = task.output(to)?;
    for consumer in 0..output.partition_count() {
        for batch in batches(task.index(), consumer) {
            output.write(consumer, &batch)?;
        }
    }
    Ok(output.commit()?)
}
