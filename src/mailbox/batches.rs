//! The batches of one partition, wherever they come from.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::{fmt, mem};

use super::background::BackgroundRead;
use super::context::TaskContext;
use crate::error::error;
use crate::lookahead::Spawner;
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
    /// A spawner has the source and the buffer, and gives them back with what the source returned.
    Spawned(BackgroundRead<(BatchSource, BatchBuffer, Result<bool>)>),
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

    /// Like [`next_batch`](Self::next_batch), for any runtime. The read blocks a thread of
    /// `spawner`, such as a [`Pool`](crate::lookahead::Pool) or the runtime's own for blocking work.
    ///
    /// A future that is dropped loses nothing: the next call of either kind gives its batch. A
    /// cancel ends a read that has started. If `spawner` may be too busy to start it, select with
    /// [`Task::sleep_async`](crate::Task::sleep_async). If it drops the read, the future does it.
    ///
    /// ```
    /// # use plancast::{Batches, lookahead::Pool};
    /// async fn count_bytes(mut batches: Batches, pool: Pool) -> plancast::Result<usize> {
    ///     let mut bytes = 0;
    ///     while let Some(batch) = batches.next_batch_async(&pool).await? {
    ///         bytes += batch.len();
    ///     }
    ///     Ok(bytes)
    /// }
    /// ```
    ///
    /// # Errors
    /// As for [`next_batch`](Self::next_batch).
    pub async fn next_batch_async(
        &mut self,
        spawner: &(impl Spawner + ?Sized),
    ) -> Result<Option<&[u8]>> {
        self.read_on(spawner).await?;
        self.next_batch()
    }

    /// Waits until `spawner` has done the read that the next call needs.
    pub(super) async fn read_on(&mut self, spawner: &(impl Spawner + ?Sized)) -> Result<()> {
        self.context.check()?;

        match mem::replace(&mut self.state, State::Ended) {
            State::Reading(mut source) => {
                let mut batch = mem::take(&mut self.batch);
                self.state = State::Spawned(BackgroundRead::new(move || {
                    let has_batch = source(&mut batch);
                    (source, batch, has_batch)
                }));

                // Only now, so that a spawner that panics leaves the stream whole.
                if let State::Spawned(read) = &self.state {
                    read.start(spawner);
                }
            }
            other => self.state = other,
        }

        poll_fn(move |context| {
            self.context.check()?;
            match &self.state {
                State::Spawned(read) => read.poll(context.waker()).map(Ok),
                _ => Poll::Ready(Ok(())),
            }
        })
        .await
    }

    pub(super) fn next_buffer(&mut self) -> Result<Option<&BatchBuffer>> {
        self.context.check()?;
        let has_batch = match &mut self.state {
            State::Reading(source) => source(&mut self.batch),
            State::Spawned(_) => self.finish_spawned(),
            State::Ended => return Ok(None),
            State::Failed(failure) => return Err(failure.clone()),
        };

        match has_batch {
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

    fn finish_spawned(&mut self) -> Result<bool> {
        // This state stays only if the read has panicked.
        let broken = State::Failed(error!(Failed, "an earlier read of these batches panicked"));
        let State::Spawned(read) = mem::replace(&mut self.state, broken) else {
            unreachable!("the caller has seen that state");
        };

        let (source, batch, has_batch) = read.finish();
        self.state = State::Reading(source);
        self.batch = batch;
        has_batch
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").finish_non_exhaustive()
    }
}
