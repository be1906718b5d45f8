//! What a coordinator and its workers agree on: the type of a stage, and the bytes that they move.

use plancast::{Fetcher, Partition, Schema, StageId};

use crate::Result;

/// What a stage tells its workers to do.
#[derive(rkyv::Archive, rkyv::Serialize)]
pub enum Job {
    /// Returns the task's place in the round, and all that the round has for it.
    Describe,
    /// Returns the plan's common section.
    ReturnCommon,
    /// Returns its parameters, and those of the last such task that this worker ran.
    Follow,
    /// Waits until it is told to stop.
    Hold,
    /// Waits for the test's cue, and fails.
    Fail,
    /// Writes mailboxes for [`JOIN`].
    Scan,
    /// Reads those of [`SCAN`], and writes its own for [`GATHER`].
    Join,
}

impl Schema for Job {
    const NAME: &str = "releases.Job/1";
}

// The stages of the staged query.
pub const SCAN: StageId = StageId(0);
pub const JOIN: StageId = StageId(1);
pub const GATHER: StageId = StageId(2);

/// Bytes that depend on the seed, and do not compress.
pub fn noise(seed: u32, len: usize) -> Vec<u8> {
    let mut state = u64::from(seed);
    let mut bytes = Vec::with_capacity(len + 4);
    while bytes.len() < len {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        bytes.extend_from_slice(&state.to_be_bytes()[..4]);
    }
    bytes.truncate(len);
    bytes
}

/// What one task sends to another: no batch, one or two, and a length that is the pair's own.
pub fn batches(producer: u32, consumer: u32) -> Vec<Vec<u8>> {
    let pair = producer * 10 + consumer;
    (0..(producer + consumer) % 3)
        .map(|number| noise(pair * 10 + number, 100_000 + pair as usize))
        .collect()
}

/// Checks that each partition holds its [`batches`], and returns its producer, place and size.
pub fn consume(fetcher: &Fetcher, inputs: &[Partition], consumer: u32) -> Result<String> {
    let mut seen = Vec::new();
    for partition in inputs {
        let producer = partition.producer();

        let mut stream = fetcher.open(partition)?;
        let mut received = Vec::new();
        while let Some(batch) = stream.next_batch()? {
            received.push(batch.to_vec());
        }
        if received != batches(producer, consumer) {
            return Err(format!("task {consumer} got wrong bytes from task {producer}").into());
        }

        let place = if partition.is_local() {
            "local"
        } else {
            "remote"
        };
        seen.push(format!("{producer} {place} {}", partition.size()));
    }
    Ok(seen.join(", "))
}
