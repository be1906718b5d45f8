//! The batches of one partition, wherever they come from.

use std::fmt;
use std::sync::Arc;

use super::context::TaskContext;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct BatchBuffer {
    pub(super) bytes: Vec<u8>,
    /// Its mailbox's place in the catalog. Only a source of several mailboxes sets it.
    #[cfg(feature = "net")]
    pub(super) mailbox: usize,
}

/// Replaces the buffer with the next batch, or returns false at the end. It is not called again
/// after that, or after a failure.
pub(super) type BatchSource = Box<dyn FnMut(&mut BatchBuffer) -> Result<bool> + Send>;

/// A partition's batches, in the order that they were written.
pub struct Batches {
    context: Arc<TaskContext>,
    state: State,
    batch: BatchBuffer,
}

enum State {
    Reading(BatchSource),
    Ended,
    /// Given from then on, so that a broken stream never reads as one that has ended.
    Failed(Error),
}

impl Batches {
    /// Without a source, there are none.
    pub(super) fn new(context: &Arc<TaskContext>, source: Option<BatchSource>) -> Self {
        Self {
            context: Arc::clone(context),
            state: source.map_or(State::Ended, State::Reading),
            batch: BatchBuffer::default(),
        }
    }

    /// The next batch, after verifying its checksum, or `None` at the end.
    ///
    /// # Errors
    /// `Damaged` for a truncated or altered file; `WrongVersion`; `Unreachable` if its host is lost;
    /// `InvalidInput` once the task has ended; those of [`Task::check`](crate::Task::check).
    pub fn next_batch(&mut self) -> Result<Option<&[u8]>> {
        Ok(self.next_buffer()?.map(|batch| &batch.bytes[..]))
    }

    pub(super) fn next_buffer(&mut self) -> Result<Option<&BatchBuffer>> {
        self.context.check()?;
        let source = match &mut self.state {
            State::Reading(source) => source,
            State::Ended => return Ok(None),
            State::Failed(failure) => return Err(failure.clone()),
        };

        match source(&mut self.batch) {
            Ok(true) => Ok(Some(&self.batch)),
            Ok(false) => {
                self.state = State::Ended;
                self.batch = BatchBuffer::default();
                Ok(None)
            }
            Err(error) => {
                let failure = self.context.explain(error);
                self.state = State::Failed(failure.clone());
                Err(failure)
            }
        }
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").finish_non_exhaustive()
    }
}
