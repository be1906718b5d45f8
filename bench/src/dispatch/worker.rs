//! A host's worker: it waits on its inbox, and does the same job for every task.

use std::time::Duration;

use anyhow::{Context, Result};
use plancast::{
    BroadcastId, Credentials, Deadline, ErrorKind, Failure, Fetcher, Task, View, Worker,
};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::exchange::Shuffle;
use super::tree::{Common, Node};
use crate::harness::board::Board;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::{checksum, sys};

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
    /// Reads the [`ends`] of the broadcast that its stage names, if any, and acknowledges.
    Ends,
    /// The same, but keeps its view of the one broadcast that there is, as an engine's cache would.
    KeptEnds,
    /// Does nothing.
    Empty,
    /// Sleeps for this long, and gives the nanoseconds that it took.
    Sleep(Duration),
    /// Plays its part in the [`Shuffle`] that the round's parameters describe.
    Shuffle,
}

#[derive(Serialize, Deserialize)]
pub struct HostWorker {
    pub paths: Paths,
    pub job: Job,
}

/// The token goes in a directory that only this user can read.
pub fn create_token(paths: &Paths) -> Result<()> {
    let token: String = std::iter::repeat_with(fastrand::alphanumeric)
        .take(32)
        .collect();
    Ok(std::fs::write(paths.path("token"), token)?)
}

pub fn credentials(paths: &Paths) -> Result<Credentials> {
    let credentials = Credentials::new().token(&std::fs::read(paths.path("token"))?)?;
    Ok(credentials.allow_plaintext())
}

impl Role for HostWorker {
    fn run(self) -> Result<()> {
        if matches!(self.job, Job::Opaque) {
            sys::keep_heap();
        }

        let board = Board::open(&self.paths)?;
        let fetcher = Fetcher::new(credentials(&self.paths)?);
        let mut worker = Worker::attach()?.context("no host started this worker")?;
        let mut kept = None;

        loop {
            let task = match worker.inbox.next(Deadline::NEVER) {
                Err(error) if error.kind() == ErrorKind::Removed => return Ok(()),
                task => task?,
            };
            match self.work(&task, &board, &fetcher, &mut kept)? {
                Some(result) => task.succeed(&result.to_le_bytes())?,
                None => task.fail(Failure::new(1, "as it was asked to").retryable())?,
            }
        }
    }
}

impl HostWorker {
    /// Gives `None` if the task is to be tried again.
    fn work(
        &self,
        task: &Task,
        board: &Board,
        fetcher: &Fetcher,
        kept: &mut Option<View>,
    ) -> Result<Option<u64>> {
        let acknowledge = |sum| {
            board.acknowledge(sum);
            sum
        };
        Ok(Some(match self.job {
            Job::Touch => acknowledge(touch(task)?),
            Job::Answer => touch(task)?,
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
            Job::Ends => match broadcast(task)? {
                Some(view) => acknowledge(ends(view.bytes()?)),
                None => acknowledge(0),
            },
            Job::KeptEnds => {
                if kept.is_none() {
                    *kept = broadcast(task)?;
                }
                let view = kept.as_ref().context("the stage names no broadcast")?;
                acknowledge(ends(view.bytes()?))
            }
            Job::Empty => 0,
            Job::Sleep(time) => {
                let start = sys::now();
                std::thread::sleep(time);
                (sys::now() - start).as_nanos() as u64
            }
            Job::Shuffle => return Shuffle::of(task)?.perform(task, fetcher),
        }))
    }
}

/// The broadcast whose id is the task's stage, unless that is empty.
fn broadcast(task: &Task) -> Result<Option<View>> {
    let Ok(id) = task.payload()?.bytes().try_into() else {
        return Ok(None);
    };
    Ok(Some(task.broadcast(BroadcastId(u64::from_le_bytes(id)))?))
}

/// The sum of the first word and the last.
pub fn ends(value: &[u8]) -> u64 {
    checksum(&value[..8]).wrapping_add(checksum(&value[value.len() - 8..]))
}

fn touch(task: &Task) -> Result<u64> {
    let first = task
        .payload()?
        .bytes()
        .get(..8)
        .context("the stage is too short")?;
    Ok(checksum(first).wrapping_add(checksum(task.params()?.bytes())))
}
