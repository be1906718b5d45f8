//! Batches as the engine gets them: lent or kept, by a call that blocks or by a future.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;
use std::{fmt, mem};

use super::background::BackgroundRead;
use super::context::{TaskContext, batch_timed_out};
use super::input::SharedInput;
use super::reader::{BatchBuffer, ReadError, Step};
use crate::error::error;
use crate::lookahead::Spawner;
use crate::{Deadline, Error, Result};

/// Works as [`Reader::next`](super::reader::Reader::next) does. It is not called again after the end
/// or a failure.
pub(super) type BatchSource =
    Box<dyn FnMut(&mut BatchBuffer, Deadline) -> Result<Step, ReadError> + Send>;

/// A partition's batches, in the order that they were written. Each starts at an address that is a
/// multiple of 64.
///
/// A task may stop reading at any point. But after any error other than `Finished` it can only fail:
/// [`Task::succeed`](crate::Task::succeed) would report that error.
pub struct Batches {
    context: Arc<TaskContext>,
    state: State,
    batch: BatchBuffer,
    /// Whether `batch` is one that the last call gave out.
    is_lent: bool,
    has_timed_out: bool,
}

enum State {
    Reading(BatchSource),
    /// A spawner has the source and the buffer, and gives them back with what the source returned.
    Spawned(BackgroundRead<(BatchSource, BatchBuffer, Result<Step, ReadError>)>),
    Ended,
    /// Given from then on, so that a broken stream never reads as one that has ended.
    Failed(Error),
}

impl Batches {
    /// Reads from the source that `open` makes, if the task should go on.
    pub(super) fn open(
        input: &SharedInput,
        open: impl FnOnce() -> Result<BatchSource, ReadError>,
    ) -> Result<Self> {
        let context = &input.context;
        context.check().map_err(|error| context.note(error))?;
        let source = open().map_err(|it| context.note_with(it.error, it.unreadable))?;
        Ok(Self {
            context: Arc::clone(context),
            state: State::Reading(source),
            batch: BatchBuffer::default(),
            is_lent: false,
            has_timed_out: false,
        })
    }

    /// The next batch, after verifying its checksum, or `None` at the end.
    ///
    /// # Errors
    /// `NotFound` or `Damaged` for its file; `Unreachable` or `Denied` for its host; those of
    /// [`Task::check`](crate::Task::check), which end every wait here. `InvalidInput` once the task
    /// has ended, or if the host is on TCP and there are no credentials, or is a
    /// [`Link`](crate::Link) not named by an address.
    pub fn next_batch(&mut self) -> Result<Option<&[u8]>> {
        self.next_batch_until(Deadline::NEVER)
    }

    /// Like [`next_batch`](Self::next_batch), but waits for another host only until `deadline`.
    ///
    /// # Errors
    /// Also `TimedOut`, which loses nothing: call again. The task cannot succeed until a later call
    /// has got further.
    pub fn next_batch_until(&mut self, deadline: impl Into<Deadline>) -> Result<Option<&[u8]>> {
        Ok(self.next_buffer(deadline.into())?.map(BatchBuffer::bytes))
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

    /// Like [`next_batch`](Self::next_batch), for a batch that is to be kept.
    ///
    /// # Errors
    /// As for [`next_batch`](Self::next_batch).
    pub fn next_owned(&mut self) -> Result<Option<OwnedBatch>> {
        self.next_batch()?;
        Ok(self.keep())
    }

    /// Takes over the batch that the last call lent. `None` if it lent none, or that has been taken.
    pub fn keep(&mut self) -> Option<OwnedBatch> {
        mem::take(&mut self.is_lent).then(|| OwnedBatch(self.batch.take()))
    }

    /// Waits until `spawner` has done the read that the next call needs.
    pub(super) async fn read_on(&mut self, spawner: &(impl Spawner + ?Sized)) -> Result<()> {
        self.begin_call()?;

        match mem::replace(&mut self.state, State::Ended) {
            State::Reading(mut source) => {
                let mut batch = mem::take(&mut self.batch);
                let context = Arc::clone(&self.context);
                self.state = State::Spawned(BackgroundRead::new(move |deadline| {
                    let step = read(&mut source, &mut batch, &context, deadline);
                    (source, batch, step)
                }));

                // Only now, so that a spawner that panics leaves the stream whole.
                if let State::Spawned(read) = &self.state {
                    read.start(spawner);
                }
            }
            other => self.state = other,
        }

        poll_fn(move |context| {
            self.begin_call()?;
            match &self.state {
                State::Spawned(read) => read.poll(context.waker()).map(Ok),
                _ => Poll::Ready(Ok(())),
            }
        })
        .await
    }

    pub(super) fn next_buffer(&mut self, deadline: Deadline) -> Result<Option<&BatchBuffer>> {
        self.begin_call()?;
        let step = match &mut self.state {
            State::Reading(source) => read(source, &mut self.batch, &self.context, deadline),
            State::Spawned(_) => self.finish_spawned(deadline),
            State::Ended => return Ok(None),
            State::Failed(failure) => return Err(self.context.note(failure.clone())),
        };

        self.set_timed_out(matches!(step, Ok(Step::Waiting)));
        match step {
            Ok(Step::Batch) => {
                self.is_lent = true;
                Ok(Some(&self.batch))
            }
            Ok(Step::Waiting) => Err(batch_timed_out()),
            Ok(Step::End) => {
                self.state = State::Ended;
                self.batch = BatchBuffer::default();
                Ok(None)
            }
            Err(ReadError { error, unreadable }) => {
                let failure = self.context.note_with(error, unreadable);
                self.state = State::Failed(failure.clone());
                Err(failure)
            }
        }
    }

    fn begin_call(&mut self) -> Result<()> {
        self.is_lent = false;
        self.context.check().map_err(|stop| self.context.note(stop))
    }

    fn set_timed_out(&mut self, has_timed_out: bool) {
        let count = &self.context.timed_out;
        match (self.has_timed_out, has_timed_out) {
            (false, true) => _ = count.fetch_add(1, Relaxed),
            (true, false) => _ = count.fetch_sub(1, Relaxed),
            _ => {}
        }
        self.has_timed_out = has_timed_out;
    }

    fn finish_spawned(&mut self, deadline: Deadline) -> Result<Step, ReadError> {
        // This state stays only if the read has panicked.
        let broken = State::Failed(error!(Failed, "an earlier read of these batches panicked"));
        let State::Spawned(read) = mem::replace(&mut self.state, broken) else {
            unreachable!("the caller has seen that state");
        };

        match read.finish(deadline) {
            Ok((source, batch, step)) => {
                self.state = State::Reading(source);
                self.batch = batch;
                step
            }
            Err(running) => {
                self.state = State::Spawned(running);
                Ok(Step::Waiting)
            }
        }
    }
}

/// Asks `source` until it has an answer, `deadline` passes or the task should stop.
fn read(
    source: &mut BatchSource,
    batch: &mut BatchBuffer,
    context: &TaskContext,
    deadline: Deadline,
) -> Result<Step, ReadError> {
    loop {
        match source(batch, deadline)? {
            Step::Waiting if deadline.remaining() != Some(Duration::ZERO) => context.check()?,
            step => return Ok(step),
        }
    }
}

impl fmt::Debug for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").finish_non_exhaustive()
    }
}

/// A batch that is the engine's to keep: beyond the next one, and beyond its task.
///
/// Its bytes never move, and start at an address that is a multiple of 64. So it can be the owner of
/// a `bytes::Bytes`, and through that of an Arrow buffer.
///
/// ```
/// fn collect(mut batches: plancast::Batches) -> plancast::Result<Vec<bytes::Bytes>> {
///     let mut all = Vec::new();
///     while let Some(batch) = batches.next_owned()? {
///         all.push(bytes::Bytes::from_owner(batch));
///     }
///     Ok(all)
/// }
/// ```
pub struct OwnedBatch(BatchBuffer);

impl OwnedBatch {
    /// Its [producer's index](crate::Partition::producer).
    pub fn producer(&self) -> u32 {
        self.0.producer
    }

    /// Its [partition's number](crate::Partition::number).
    pub fn partition(&self) -> u32 {
        self.0.partition
    }
}

impl Deref for OwnedBatch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl AsRef<[u8]> for OwnedBatch {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for OwnedBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnedBatch")
            .field("producer", &self.producer())
            .field("partition", &self.partition())
            .field("len", &self.len())
            .finish()
    }
}
