//! A pooled worker: it waits on its inbox, and does the same job for every task.

use std::time::Duration;

use anyhow::{Context, Result};
use plancast::{Deadline, Store, Task};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::exchange;
use super::site::Site;
use super::tree::{Common, Node};
use crate::harness::board::Board;
use crate::harness::processes::Role;
use crate::harness::{checksum, sys};

/// In [`Job::Uneven`], the last of this many tasks is slow.
pub const SLOW_TASK_EVERY: u32 = 64;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Job {
    /// Adds the first word of its stage to the round's parameter, and acknowledges.
    Touch,
    /// The same, but answers only through its outcome.
    Answer,
    /// Checks and walks its stage in place, and acknowledges.
    Typed,
    /// Decodes and walks its stage, and acknowledges.
    Opaque,
    /// Sleeps for this long, and then answers.
    Sleep(Duration),
    /// Does nothing.
    Empty,
    /// Sleeps for this long, or ten times as long in a slow task, and gives the time that it took.
    Uneven(Duration),
    /// Gives the time at which it ends a producer's task, or begins a consumer's.
    Barrier,
    /// Writes this many batches to a mailbox, or reads them.
    Mailbox { batches: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct Worker {
    pub site: Site,
    pub id: u32,
    pub job: Job,
}

impl Role for Worker {
    fn run(self) -> Result<()> {
        if matches!(self.job, Job::Opaque) {
            sys::keep_heap();
        }

        let board = Board::open(&self.site.paths)?;
        let mut inbox = Store::open(self.site.store())?.inbox(self.id)?;
        board.acknowledge(0);

        loop {
            let task = inbox.next(Deadline::NEVER)?;
            let result = self.work(&task, &board)?;
            task.succeed(&result.to_le_bytes())?;
        }
    }
}

impl Worker {
    fn work(&self, task: &Task, board: &Board) -> Result<u64> {
        let acknowledge = |sum| {
            board.acknowledge(sum);
            Ok(sum)
        };
        match self.job {
            Job::Touch => acknowledge(touch(task)?),
            Job::Answer => touch(task),
            Job::Typed => {
                let common = task.view()?.get::<Common>()?;
                let stage = task.stage::<Node>()?;
                acknowledge(stage.walk().wrapping_add(common.walk()))
            }
            Job::Opaque => {
                let common = Common::decode(task.view()?.bytes()?)?;
                let stage = Node::decode(task.payload()?.bytes())?;
                acknowledge(stage.walk().wrapping_add(common.walk()))
            }
            Job::Sleep(time) => {
                // A cancel does not cut it short, and so is no error of the worker's.
                std::thread::sleep(time);
                touch(task)
            }
            Job::Empty => Ok(0),
            Job::Uneven(usual) => Ok(sleep_unevenly(task, usual).as_nanos() as u64),
            Job::Barrier => exchange::time_barrier(task, board),
            Job::Mailbox { batches } => exchange::move_batches(task, &self.site.paths, batches),
        }
    }
}

fn sleep_unevenly(task: &Task, usual: Duration) -> Duration {
    let is_slow = (task.index() + 1).is_multiple_of(SLOW_TASK_EVERY);
    let start = sys::now();
    std::thread::sleep(if is_slow { usual * 10 } else { usual });
    sys::now() - start
}

fn touch(task: &Task) -> Result<u64> {
    let first = task
        .payload()?
        .bytes()
        .get(..8)
        .context("the stage is too short")?;
    Ok(checksum(first).wrapping_add(checksum(task.params()?.bytes())))
}
