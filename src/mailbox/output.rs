//! What a task writes for one stage, in whichever format its round uses.

use std::sync::Arc;

use super::context::TaskContext;
use super::disk::Process;
use super::frames::MAX_BATCH_BYTES;
use super::handle::Handle;
use super::id::{BROADCAST, OutputId};
use super::ledger::{Claim, Ledger, Receipt};
use super::records::{Commit, Piece};
use super::v1::PartitionWriter;
use super::v2::OutputWriter;
use crate::error::error;
use crate::plan::MailboxFormat;
use crate::{Error, ErrorKind, Result};

/// A producer's mailboxes for one consumer stage: a partition for each of its tasks.
///
/// Nobody sees a partition before [`commit`](Self::commit). Dropping this instead removes them and
/// gives their bytes back to the quota, and the task can then start the output again.
///
/// It keeps one file open, and buffers up to 8 MiB. Under an older coordinator or writer it keeps a
/// file open for each partition.
///
/// ```
/// # use plancast::{Edge, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut producer = store.inbox(0)?;
/// # let mut consumer = store.inbox(1)?;
/// # let mut plan = Plan::builder();
/// # let scan = plan.stage("scan orders")?;
/// # let sort = plan.stage("sort")?;
/// plan.edge(scan, sort, Edge::Materialized);
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).place(sort, host, [1]);
/// let query = coordinator.dispatch(&plan.build()?, round.staged(), timeout)?;
///
/// let task = producer.next(timeout)?;
/// let mut output = task.output(sort)?;
/// output.write(0, b"some rows")?;
/// output.commit()?;
/// task.succeed(b"")?;
///
/// let task = consumer.next(timeout)?;
/// let mut batches = task.inputs(scan)?[0].open_local()?;
/// assert_eq!(batches.next_batch()?, Some(&b"some rows"[..]));
/// # task.succeed(b"")?;
/// # query.wait()?;
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "the consumer gets nothing until `commit`"]
pub struct Output {
    context: Arc<TaskContext>,
    id: OutputId,
    partition_count: u32,
    /// Given from then on, so that an output that lacks a batch cannot be committed.
    failure: Option<Error>,
    /// Dropped before `claim`, so that the files are gone before the output can start again.
    files: Files,
    claim: Claim,
}

#[derive(Debug)]
enum Files {
    V1(Vec<PartitionWriter>),
    V2(OutputWriter),
}

impl Output {
    pub(super) fn create(
        context: &Arc<TaskContext>,
        ledger: &Arc<Ledger>,
        format: MailboxFormat,
        id: OutputId,
        partition_count: u32,
    ) -> Result<Self> {
        let process = Process::current()?;
        let claim = ledger.start(id.to, &process)?;

        // An output that nobody reads leaves no file and no record, as format 1 does by itself.
        let dir = &context.locations.dir;
        let ticket = context.locations.ticket;
        let files = if format == MailboxFormat::V2 && partition_count > 0 {
            Files::V2(OutputWriter::create(dir, id, ticket, &process)?)
        } else {
            let create = |n| PartitionWriter::create(dir, id.partition(n), ticket, &process);
            Files::V1((0..partition_count).map(create).collect::<Result<_>>()?)
        };

        Ok(Self {
            context: Arc::clone(context),
            id,
            partition_count,
            failure: None,
            files,
            claim,
        })
    }

    /// How many partitions there are. The consumer with [index](crate::Task::index) `n` gets the `n`th.
    pub fn partition_count(&self) -> u32 {
        self.partition_count
    }

    /// Appends a batch of at most 64 MiB to one partition.
    ///
    /// # Errors
    /// Those of [`Task::check`](crate::Task::check); `InvalidInput` if there is no such partition,
    /// or the task has ended. After `TooLarge`, or `Full` for a full disk, a spent quota or the
    /// file size limit, the output can only be dropped.
    pub fn write(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        self.context.check()?;
        if partition >= self.partition_count {
            return Err(error!(
                InvalidInput,
                "there is no partition {partition}: each task of the consumer has one, {} in all",
                self.partition_count
            ));
        }
        self.append(partition, batch)
    }

    /// Appends a batch of at most 64 MiB that every consumer reads. It is stored, and counts against
    /// the quota, once; under an older coordinator or writer, once for each partition.
    ///
    /// A consumer gets it before anything that is [written](Self::write) later, and may get it
    /// before what was written earlier.
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn broadcast(&mut self, batch: &[u8]) -> Result<()> {
        self.context.check()?;
        match self.files {
            Files::V1(_) => (0..self.partition_count).try_for_each(|n| self.append(n, batch)),
            Files::V2(_) => self.append(BROADCAST, batch),
        }
    }

    fn append(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        self.check_intact()?;
        let appended = self.try_append(partition, batch);
        if let Err(failure) = &appended {
            self.failure = Some(failure.clone());
        }
        appended
    }

    fn try_append(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        if batch.len() > MAX_BATCH_BYTES {
            return Err(error!(
                TooLarge,
                "a batch of {} bytes for {} is past the limit of {MAX_BATCH_BYTES}; split it",
                batch.len(),
                self.id.partition(partition)
            ));
        }
        self.claim.charge(batch.len() as u64)?;

        match &mut self.files {
            Files::V1(writers) => writers[partition as usize].write(batch),
            Files::V2(writer) => writer.write(partition, batch),
        }
    }

    fn check_intact(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Ends every partition. Consumers learn of them through the task's success.
    ///
    /// # Errors
    /// As for [`write`](Self::write), except `Finished`.
    pub fn commit(self) -> Result<()> {
        match self.context.check() {
            Err(error) if error.kind() != ErrorKind::Finished => return Err(error),
            _ => self.check_intact()?,
        }

        let receipt = match self.files {
            Files::V1(writers) => {
                let mut handles = Vec::with_capacity(writers.len());
                for (partition, writer) in (0..).zip(writers) {
                    handles.push(Handle {
                        id: self.id.partition(partition),
                        host: self.context.locations.host,
                        len: writer.commit()?,
                    });
                }
                Receipt::V1(handles)
            }
            Files::V2(writer) => Receipt::V2(Commit {
                to: self.id.to,
                pieces: Piece::pack(&writer.commit()?),
            }),
        };
        self.claim.commit(receipt)
    }
}
