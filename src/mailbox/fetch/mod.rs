//! Reading mailboxes wherever they are.

mod connection;
mod socket;
mod window;

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fmt, iter, mem};

#[cfg(fuzzing)]
pub(super) use socket::ReplyDecoder;
pub(super) use window::{RemotePiece, Route, Window};

use super::batches::{BatchSource, Batches, OwnedBatch};
use super::context::TaskContext;
use super::input::{Partition, SharedInput, StageInput};
use super::reader::{BatchBuffer, ReadError, Reader, Step};
use crate::lookahead::{Lookahead, Spawner};
use crate::net::Credentials;
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Result};

/// Reads mailboxes wherever they are.
///
/// A process keeps one connection to each writer for all its fetchers that have equal credentials,
/// so making a fetcher is cheap.
///
/// ```
/// use plancast::{Credentials, Fetcher, lookahead::Pool};
///
/// # use plancast::{Edge, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut inbox = store.inbox(0)?;
/// # let mut plan = Plan::builder();
/// # let scan = plan.stage("scan orders")?;
/// # let gather = plan.stage("gather")?;
/// # plan.edge(scan, gather, Edge::Materialized);
/// # let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).staged();
/// # let query = coordinator.dispatch(&plan.build()?, round.place_in_coordinator(gather), timeout)?;
/// # let producer = inbox.next(timeout)?;
/// # let mut output = producer.output(gather)?;
/// # output.write(0, b"first batch, ")?;
/// # output.write(0, b"second batch")?;
/// # output.commit()?;
/// # producer.succeed(b"")?;
/// # let task = query.next_local(timeout)?.unwrap();
/// # assert!(task.input(scan)?.partitions().all(|partition| !partition.is_local()));
/// let fetcher = Fetcher::new(Credentials::new()).spawner(Pool::new(2));
/// let mut rows = Vec::new();
/// for partition in task.input(scan)?.partitions() {
///     let mut batches = fetcher.open(&partition)?;
///     while let Some(batch) = batches.next_batch()? {
///         rows.extend_from_slice(batch); // Meanwhile the next one is on its way.
///     }
/// }
/// assert_eq!(rows, b"first batch, second batch");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Fetcher {
    credentials: Credentials,
    spawner: Option<Arc<Mutex<dyn Spawner>>>,
}

impl Fetcher {
    /// Takes credentials that the writers accept, as a coordinator does. A host may be silent for as
    /// long as the `peer_timeout` of the query's coordinator.
    pub fn new(credentials: Credentials) -> Self {
        Self {
            credentials,
            spawner: None,
        }
    }

    /// Reads remote partitions one batch ahead, on `spawner`. Without one, the only thread
    /// is a short-lived one that looks up a host's name, so that a cancel can end that wait too.
    pub fn spawner(self, spawner: impl Spawner) -> Self {
        Self {
            spawner: Some(Arc::new(Mutex::new(spawner))),
            ..self
        }
    }

    /// Reads a partition: from its file if it is local, and otherwise from its host's writer, at the
    /// address under which the coordinator knows that host. Any number can be open at once.
    ///
    /// Reading it also asks for the task's next partitions, so small ones take no round trip of their
    /// own. An empty one takes no I/O at all.
    ///
    /// # Errors
    /// As for [`Partition::open_local`], if it is local. It waits for no other host, so their errors
    /// come with the batches.
    pub fn open(&self, partition: &Partition) -> Result<Batches> {
        let Partition { input, pieces, .. } = partition;
        Batches::open(input, || {
            let route = Route::new(input, &self.credentials)?;
            let mut reader = Reader::routed(input, pieces.clone(), route);
            if partition.is_local() {
                reader.open_first()?;
                return Ok(reader.into_source());
            }
            Ok(self.one_ahead(reader, &input.context))
        })
    }

    /// Reads all of a task's input from one stage, in one fixed order: a task that runs again on the
    /// same input sees the same batches in the same order, wherever it and they are.
    ///
    /// The order is that of the producers, and for each that of its partitions. Task 0 begins with
    /// the first producer. Any other begins with one that its index decides, and goes round, so that
    /// a stage's tasks do not all wait for one host's link.
    ///
    /// Up to 8 MiB are asked for ahead, from all the hosts that have them.
    ///
    /// ```
    /// # use plancast::{Credentials, Edge, Fetcher, Plan, Round};
    /// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
    /// # let cluster = doc::Cluster::start()?;
    /// # let timeout = std::time::Duration::from_secs(30);
    /// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
    /// # let mut inbox = store.inbox(0)?;
    /// # let mut plan = Plan::builder();
    /// # let scan = plan.stage("scan nations")?;
    /// # let join = plan.stage("join")?;
    /// # plan.edge(scan, join, Edge::Materialized);
    /// # let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).place(join, host, [0]);
    /// # let query = coordinator.dispatch(&plan.build()?, round.staged(), timeout)?;
    /// # let fetcher = Fetcher::new(Credentials::new());
    /// let producer = inbox.next(timeout)?;
    /// let mut output = producer.output(join)?;
    /// output.broadcast(b"25 nations")?;
    /// output.commit()?;
    /// producer.succeed(b"")?;
    ///
    /// let consumer = inbox.next(timeout)?;
    /// let mut batches = fetcher.read(&consumer.input(scan)?)?;
    /// while let Some(batch) = batches.next_batch()? {
    ///     assert_eq!((batch.producer, batch.bytes), (0, &b"25 nations"[..]));
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Task::check`](crate::Task::check). It does no I/O, so any others come with the
    /// batches.
    pub fn read(&self, StageInput(input): &StageInput) -> Result<StageBatches> {
        let batches = Batches::open(input, || {
            let route = Route::new(input, &self.credentials)?;
            let reader = Reader::whole(input, first_piece(input), route);
            Ok(self.one_ahead(reader, &input.context))
        });
        batches.map(StageBatches)
    }

    /// Makes `reader` run one batch ahead, if there is a spawner.
    fn one_ahead(&self, mut reader: Reader, context: &Arc<TaskContext>) -> BatchSource {
        let Some(spawner) = self.spawner.clone() else {
            return reader.into_source();
        };

        // The spawner's thread reads on until it has a batch, or this deadline of the caller's passes.
        let deadline = Arc::new(Mutex::new(Deadline::NEVER));
        let set_deadline = {
            let deadline = Arc::clone(&deadline);
            move |to| *unpoisoned(deadline.lock()) = to
        };

        // Two buffers take turns: one is being filled while the other is lent out.
        let (give_back, spare) = mpsc::channel();
        let mut unfinished = None;
        let context = Arc::clone(context);
        let mut read_batch = move || -> Result<_, ReadError> {
            let buffer = unfinished.take().or_else(|| spare.try_recv().ok());
            let mut batch: BatchBuffer = buffer.unwrap_or_default();
            loop {
                let deadline = *unpoisoned(deadline.lock());
                match reader.next(&mut batch, deadline)? {
                    Step::Waiting if deadline.remaining() != Some(Duration::ZERO) => {
                        context.check()?;
                    }
                    Step::Waiting => {
                        unfinished = Some(batch);
                        return Ok((Step::Waiting, None));
                    }
                    step => return Ok((step, Some(batch))),
                }
            }
        };
        let steps = iter::from_fn(move || match read_batch() {
            Ok((Step::End, _)) => None,
            step => Some(step),
        });

        let interrupt = set_deadline.clone();
        let mut ahead = Lookahead::builder(steps)
            .spawner(move |job| unpoisoned(spawner.lock()).spawn(job))
            .on_cancel(move || interrupt(Duration::ZERO.into()))
            .build();

        Box::new(move |batch, deadline| {
            set_deadline(deadline);
            let (step, filled) = ahead.next().unwrap_or(Ok((Step::End, None)))?;
            if let Some(filled) = filled {
                // The other end is gone only if the reading is over.
                let _ = give_back.send(mem::replace(batch, filled));
            }
            Ok(step)
        })
    }
}

/// Where a reading of all of `input` begins. If all tasks began with the first producer, a shuffle
/// that is bound by the links of eight hosts would take about twice as long.
fn first_piece(input: &SharedInput) -> usize {
    // Multiples of the golden ratio spread any run of consecutive tasks evenly: Fibonacci hashing.
    let fraction = input.context.index.wrapping_mul(0x9e37_79b9);
    let place = (u64::from(fraction) * input.pieces.len() as u64) >> 32;

    let producer = input.pieces.get(place as usize).map_or(0, |it| it.producer);
    input.pieces.partition_point(|it| it.producer < producer)
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").finish_non_exhaustive()
    }
}

/// All the batches of a task's input from one stage. [`Fetcher::read`] has an example.
///
/// Its methods are those of [`Batches`], and also say where each batch comes from.
#[derive(Debug)]
pub struct StageBatches(Batches);

/// One batch, and where it comes from.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Batch<'a> {
    /// Its [producer's index](Partition::producer).
    pub producer: u32,
    /// Its [partition's number](Partition::number).
    pub partition: u32,
    /// What the producer wrote, at an address that is a multiple of 64.
    pub bytes: &'a [u8],
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("producer", &self.producer)
            .field("partition", &self.partition)
            .field("len", &self.bytes.len())
            .finish()
    }
}

impl StageBatches {
    /// The next batch, after verifying its checksum, or `None` once all have been read.
    ///
    /// # Errors
    /// As for [`Batches::next_batch`].
    pub fn next_batch(&mut self) -> Result<Option<Batch<'_>>> {
        self.next_batch_until(Deadline::NEVER)
    }

    /// See [`Batches::next_batch_until`].
    ///
    /// # Errors
    /// As there.
    pub fn next_batch_until(&mut self, deadline: impl Into<Deadline>) -> Result<Option<Batch<'_>>> {
        Ok(self.0.next_buffer(deadline.into())?.map(|buffer| Batch {
            producer: buffer.producer,
            partition: buffer.partition,
            bytes: buffer.bytes(),
        }))
    }

    /// See [`Batches::next_batch_async`].
    ///
    /// # Errors
    /// As there.
    pub async fn next_batch_async(
        &mut self,
        spawner: &(impl Spawner + ?Sized),
    ) -> Result<Option<Batch<'_>>> {
        self.0.read_on(spawner).await?;
        self.next_batch()
    }

    /// See [`Batches::next_owned`].
    ///
    /// # Errors
    /// As there.
    pub fn next_owned(&mut self) -> Result<Option<OwnedBatch>> {
        self.0.next_owned()
    }

    /// See [`Batches::keep`].
    pub fn keep(&mut self) -> Option<OwnedBatch> {
        self.0.keep()
    }
}
