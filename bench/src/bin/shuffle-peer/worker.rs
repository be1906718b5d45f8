//! Producers and consumers. Each batch begins with the indexes of both, which the consumer checks.

use plancast::{Deadline, Failure, Fetcher, Store, Task};

use crate::shape::{CONSUMERS, PRODUCERS, Shape};
use crate::{Result, credentials};

pub fn run(store: &str, id: u32) -> Result<()> {
    let mut inbox = Store::open(store)?.inbox(id)?;
    println!("ready");

    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match perform(&task) {
            Ok(bytes_read) => task.succeed(&bytes_read.to_le_bytes())?,
            Err(error) => task.fail(Failure::new(1, error.to_string()))?,
        }
    }
}

fn perform(task: &Task) -> Result<u64> {
    let shape = Shape::parse(str::from_utf8(task.params()?.bytes())?)?;
    if task.stage_id() == PRODUCERS {
        produce(task, &shape)?;
        return Ok(0);
    }

    let fetcher = Fetcher::new(credentials()?);
    if shape.reads_at_once {
        read_at_once(task, &fetcher)
    } else {
        read_in_turn(task, &fetcher)
    }
}

fn label(producer: u32, consumer: u32) -> [u8; 8] {
    (u64::from(producer) << 32 | u64::from(consumer)).to_le_bytes()
}

fn produce(task: &Task, shape: &Shape) -> Result<()> {
    let mut output = task.output(CONSUMERS)?;
    let mut batch = vec![7; shape.batch_bytes];
    for _ in 0..shape.batches {
        for partition in shape.partitions_of(task.index()) {
            batch[..8].copy_from_slice(&label(task.index(), partition));
            output.write(partition, &batch)?;
        }
    }
    Ok(output.commit()?)
}

/// Returns the batch's length.
fn check(task: &Task, producer: u32, batch: &[u8]) -> Result<u64> {
    if !batch.starts_with(&label(producer, task.index())) {
        return Err("a batch reached the wrong consumer".into());
    }
    Ok(batch.len() as u64)
}

fn read_in_turn(task: &Task, fetcher: &Fetcher) -> Result<u64> {
    let mut bytes = 0;
    for partition in task.inputs(PRODUCERS)? {
        let mut batches = fetcher.open(&partition)?;
        while let Some(batch) = batches.next_batch()? {
            bytes += check(task, partition.producer(), batch)?;
        }
    }
    Ok(bytes)
}

#[cfg(not(feature = "old-release"))]
fn read_at_once(task: &Task, fetcher: &Fetcher) -> Result<u64> {
    let mut bytes = 0;
    let mut batches = fetcher.read(&task.input(PRODUCERS)?)?;
    while let Some(batch) = batches.next_batch()? {
        bytes += check(task, batch.producer, batch.bytes)?;
    }
    Ok(bytes)
}

#[cfg(feature = "old-release")]
fn read_at_once(_: &Task, _: &Fetcher) -> Result<u64> {
    Err("this release has no Fetcher::read".into())
}
