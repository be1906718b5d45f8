//! What a shuffle moves, and its producers and consumers.
//!
//! Each batch begins with the indexes of both, which the consumer checks.

use anyhow::{Result, ensure};
use plancast::{Edge, Fetcher, Plan, StageId, Task};
use serde::{Deserialize, Serialize};

pub const PRODUCERS: StageId = StageId(0);
pub const CONSUMERS: StageId = StageId(1);

/// It travels as the round's parameters.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Shuffle {
    /// How many producers there are, and how many consumers.
    pub width: u32,
    /// How many partitions each producer fills.
    pub filled: u32,
    /// How many batches each of those has.
    pub batches: u32,
    pub batch_bytes: usize,
    /// How many attempts of each consumer fail before it reads anything.
    pub failures: u32,
}

impl Shuffle {
    /// Every producer fills every partition.
    pub fn dense(width: u32, batches: u32, batch_bytes: usize) -> Self {
        Self {
            width,
            filled: width,
            batches,
            batch_bytes,
            failures: 0,
        }
    }

    /// Every producer puts a small batch in ten partitions.
    pub fn sparse(width: u32) -> Self {
        Self {
            filled: width.min(10),
            ..Self::dense(width, 1, 100)
        }
    }

    pub fn plan() -> Result<Plan> {
        let mut plan = Plan::builder();
        plan.stage("produce")?;
        plan.stage("consume")?;
        plan.edge(PRODUCERS, CONSUMERS, Edge::Materialized);
        Ok(plan.build()?)
    }

    pub fn of(task: &Task) -> Result<Self> {
        Ok(serde_json::from_slice(task.params()?.bytes())?)
    }

    pub fn total_bytes(self) -> u64 {
        let batches = u64::from(self.width) * u64::from(self.filled) * u64::from(self.batches);
        batches * self.batch_bytes as u64
    }

    /// Gives the bytes that the task has read, or `None` if this attempt is to fail.
    pub fn perform(self, task: &Task, fetcher: &Fetcher) -> Result<Option<u64>> {
        if task.stage_id() == PRODUCERS {
            self.produce(task)?;
            return Ok(Some(0));
        }
        if task.attempt() < self.failures {
            return Ok(None);
        }

        let mut bytes = 0;
        let mut batches = fetcher.read(&task.input(PRODUCERS)?)?;
        while let Some(batch) = batches.next_batch()? {
            let is_ours = batch
                .bytes
                .starts_with(&label(batch.producer, task.index()));
            ensure!(is_ours, "a batch reached the wrong consumer");
            bytes += batch.bytes.len() as u64;
        }
        Ok(Some(bytes))
    }

    fn produce(self, task: &Task) -> Result<()> {
        // The stride spreads a producer's partitions over all consumers.
        let stride = self.width / self.filled;
        let mut output = task.output(CONSUMERS)?;
        let mut batch = vec![7; self.batch_bytes];

        for _ in 0..self.batches {
            for partition in (0..self.filled).map(|n| (task.index() + n * stride) % self.width) {
                batch[..8].copy_from_slice(&label(task.index(), partition));
                output.write(partition, &batch)?;
            }
        }
        Ok(output.commit()?)
    }
}

fn label(producer: u32, consumer: u32) -> [u8; 8] {
    (u64::from(producer) << 32 | u64::from(consumer)).to_le_bytes()
}
