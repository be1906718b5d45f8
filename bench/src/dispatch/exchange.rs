//! A plan of a producer and a consumer of its mailbox, and what its workers do.

use anyhow::{Context, Result, ensure};
use plancast::lookahead::Pool;
use plancast::{Edge, Fetcher, Outcomes, Plan, StageId, Task};

use super::site::credentials;
use crate::harness::board::Board;
use crate::harness::scratch::Paths;
use crate::harness::sys::now;
use crate::harness::trial::PAUSE;
use crate::harness::{MIB, checksum, noise};

pub const PRODUCER: StageId = StageId(0);
pub const CONSUMER: StageId = StageId(1);
pub const BATCH_BYTES: usize = MIB;

pub fn plan() -> Result<Plan> {
    let mut plan = Plan::builder();
    plan.stage("produce")?;
    plan.stage("consume")?;
    plan.edge(PRODUCER, CONSUMER, Edge::Materialized);
    Ok(plan.build()?)
}

/// The number that the only worker of `stage` returned.
pub fn result_of(outcomes: &Outcomes, stage: StageId) -> Result<u64> {
    let outcome = outcomes
        .tasks
        .iter()
        .find(|task| task.stage == stage && task.ran)
        .with_context(|| format!("stage {stage} did not run"))?;
    Ok(checksum(&outcome.data))
}

/// Moves no rows, and gives the time: a producer's last moment, or a consumer's first.
pub fn time_barrier(task: &Task, board: &Board) -> Result<u64> {
    let woken = now();
    if task.stage_id() == CONSUMER {
        board.acknowledge(task.inputs(PRODUCER)?.len() as u64);
        return Ok(woken.as_nanos() as u64);
    }

    task.output(CONSUMER)?.commit()?;
    // Everyone else falls asleep, as before the bare figures.
    std::thread::sleep(PAUSE);
    Ok(now().as_nanos() as u64)
}

/// Writes or reads this many batches, and gives a hash of them in their order.
pub fn move_batches(task: &Task, paths: &Paths, batches: u64) -> Result<u64> {
    let mut seen = Seen::default();

    if task.stage_id() == PRODUCER {
        let mut output = task.output(CONSUMER)?;
        let mut batch = noise(BATCH_BYTES);
        for number in 0..batches {
            batch[..8].copy_from_slice(&number.to_le_bytes());
            output.write(0, &batch)?;
            seen.add(&batch);
        }
        output.commit()?;
    } else {
        let fetcher = Fetcher::new(credentials(paths)?).spawner(Pool::new(1));
        for partition in task.inputs(PRODUCER)? {
            let mut stream = fetcher.open(&partition)?;
            while let Some(batch) = stream.next_batch()? {
                seen.add(batch);
            }
        }
    }

    let count = seen.count;
    ensure!(
        count == batches,
        "there were {count} batches, not {batches}"
    );
    Ok(seen.hash)
}

/// Checks the outcomes of [`move_batches`].
pub fn verify_batches(outcomes: &Outcomes) -> Result<()> {
    ensure!(
        result_of(outcomes, PRODUCER)? == result_of(outcomes, CONSUMER)?,
        "the consumer read other batches than were written"
    );
    Ok(())
}

#[derive(Default)]
struct Seen {
    hash: u64,
    count: u64,
}

impl Seen {
    fn add(&mut self, batch: &[u8]) {
        self.hash = self.hash.wrapping_mul(31).wrapping_add(checksum(batch));
        self.count += 1;
    }
}
