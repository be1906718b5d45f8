//! Reading mailboxes wherever they are.

use std::sync::{Arc, Mutex, mpsc};
use std::{fmt, iter, mem};

use super::batches::{BatchSource, Batches};
use super::gather::Gather;
use super::input::{Partition, SharedInput, StageInput};
use super::opener::Opener;
use super::remote::Stop;
use crate::Result;
use crate::lookahead::{Lookahead, Spawner};
use crate::net::Credentials;
use crate::sys::sync::unpoisoned;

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
/// # assert!(!task.inputs(scan)?[0].is_local());
/// let fetcher = Fetcher::new(Credentials::new()).spawner(Pool::new(2));
/// let mut rows = Vec::new();
/// for partition in task.inputs(scan)? {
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
    /// Takes credentials that the writers accept, as a coordinator does.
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
    /// address under which the coordinator knows that host.
    ///
    /// That writer is also asked for the beginnings of the task's next partitions there, so small
    /// ones take no round trip of their own. An empty one takes no I/O at all.
    ///
    /// # Errors
    /// `Unreachable` or `Denied` for its host; `NotFound` or `Damaged` for its file; those of
    /// [`Task::check`](crate::Task::check), which end every wait here. `InvalidInput` if the host
    /// is on TCP and there are no credentials, or is a [`Link`](crate::Link) not named by an address.
    pub fn open(&self, partition: &Partition) -> Result<Batches> {
        let context = &partition.input.context;
        context.check()?;
        let Some(position) = partition.position else {
            return Ok(Batches::new(context, None));
        };

        let opener = Opener::new(&partition.input, &self.credentials);
        let opened = opener
            .open(position)
            .map_err(|error| context.explain(error))?;
        let source = if opened.may_wait {
            self.one_ahead(opened.source, opener.stop)
        } else {
            opened.source
        };
        Ok(Batches::new(context, Some(source)))
    }

    /// Reads all of a task's input from one stage, from up to 16 hosts at once.
    ///
    /// A partition's batches keep their order, but those of different partitions are interleaved as
    /// they arrive. About 12 MiB at most are asked for ahead, however large the input is.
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
    pub fn read(&self, input: &StageInput) -> Result<StageBatches> {
        let input = &input.0;
        input.context.check()?;

        let opener = Opener::new(input, &self.credentials);
        let stop = opener.stop.clone();
        let mut gather = Gather::new(opener);
        let source = self.one_ahead(Box::new(move |batch| gather.next(batch)), stop);
        Ok(StageBatches {
            batches: Batches::new(&input.context, Some(source)),
            input: Arc::clone(input),
        })
    }

    /// Makes `source` run one batch ahead, if there is a spawner.
    fn one_ahead(&self, mut source: BatchSource, stop: Stop) -> BatchSource {
        let Some(spawner) = self.spawner.clone() else {
            return source;
        };

        // Two buffers take turns: one is being filled while the other is lent out.
        let (give_back, spare) = mpsc::channel();
        let batches = iter::from_fn(move || {
            let mut batch = spare.try_recv().unwrap_or_default();
            match source(&mut batch) {
                Ok(true) => Some(Ok(batch)),
                Ok(false) => None,
                Err(error) => Some(Err(error)),
            }
        });
        let mut ahead = Lookahead::builder(batches)
            .spawner(move |job| unpoisoned(spawner.lock()).spawn(job))
            .on_cancel(move || stop.abandon())
            .build();

        Box::new(move |batch| {
            let _ = give_back.send(mem::take(batch));
            let Some(next) = ahead.next() else {
                return Ok(false);
            };
            *batch = next?;
            Ok(true)
        })
    }
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").finish_non_exhaustive()
    }
}

/// All the batches of a task's input from one stage. [`Fetcher::read`] has an example.
pub struct StageBatches {
    batches: Batches,
    input: Arc<SharedInput>,
}

/// One batch, and where it comes from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Batch<'a> {
    /// Its [producer's index](Partition::producer).
    pub producer: u32,
    /// Its [partition's number](Partition::number).
    pub partition: u32,
    /// What the producer wrote.
    pub bytes: &'a [u8],
}

impl StageBatches {
    /// The next batch, after verifying its checksum, or `None` once all have been read.
    ///
    /// # Errors
    /// Those of [`Fetcher::open`] and of [`Batches::next_batch`].
    pub fn next_batch(&mut self) -> Result<Option<Batch<'_>>> {
        let Some(buffer) = self.batches.next_buffer()? else {
            return Ok(None);
        };
        let id = self.input.catalog.mailboxes[buffer.mailbox].id;
        Ok(Some(Batch {
            producer: id.producer,
            partition: id.partition,
            bytes: &buffer.bytes,
        }))
    }

    /// Like [`next_batch`](Self::next_batch), for any runtime, in the way of
    /// [`Batches::next_batch_async`]. [`Fetcher::read`] does no I/O, so nothing blocks the caller.
    ///
    /// # Errors
    /// As for [`next_batch`](Self::next_batch).
    pub async fn next_batch_async(
        &mut self,
        spawner: &(impl Spawner + ?Sized),
    ) -> Result<Option<Batch<'_>>> {
        self.batches.read_on(spawner).await?;
        self.next_batch()
    }
}

impl fmt::Debug for StageBatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StageBatches").finish_non_exhaustive()
    }
}
