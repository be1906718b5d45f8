use std::sync::Arc;

use super::{Exchange, PartitionId, PartitionWriter, Process};
use crate::error::error;
use crate::{ErrorKind, Result};

/// A producer's mailboxes for one consumer stage: a partition for each of its workers.
///
/// Nobody sees a partition before [`commit`](Self::commit); dropping this instead removes them. It
/// keeps a file open for each.
///
/// ```
/// # use plancast::{Edge, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let (cluster, patience) = (doc::Cluster::start()?, std::time::Duration::from_secs(30));
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let (mut producer, mut consumer) = (store.inbox(0)?, store.inbox(1)?);
/// # let mut plan = Plan::builder();
/// # let (scan, sort) = (plan.stage("scan orders")?, plan.stage("sort")?);
/// plan.edge(scan, sort, Edge::Materialized);
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).place(sort, host, [1]);
/// let query = coordinator.dispatch(&plan.build()?, round.staged(), patience)?;
///
/// let task = producer.next(patience)?;
/// let mut output = task.output(sort)?;
/// output.write(0, b"some rows")?;
/// output.commit()?;
/// task.succeed(b"")?;
///
/// let task = consumer.next(patience)?;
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
    exchange: Arc<Exchange>,
    partitions: Vec<(PartitionId, PartitionWriter)>,
}

impl Output {
    pub(super) fn create(
        exchange: &Arc<Exchange>,
        ids: impl Iterator<Item = PartitionId>,
    ) -> Result<Self> {
        let (locations, process) = (&exchange.locations, Process::current()?);
        let create = |id| {
            Ok((
                id,
                PartitionWriter::create(&locations.dir, id, locations.ticket, &process)?,
            ))
        };
        Ok(Self {
            exchange: Arc::clone(exchange),
            partitions: ids.map(create).collect::<Result<_>>()?,
        })
    }

    /// How many partitions there are. The consumer with [index](crate::Task::index) `n` gets the `n`th.
    pub fn partition_count(&self) -> u32 {
        self.partitions.len() as u32
    }

    /// Appends a batch of at most 64 MiB to one partition.
    ///
    /// # Errors
    /// Those of [`Task::check`](crate::Task::check); `Full` for a full disk, a spent quota or the
    /// file size limit; `TooLarge`; `InvalidInput` if there is no such partition, or the task has
    /// ended.
    pub fn write(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        self.exchange.check()?;
        let count = self.partitions.len();
        let (_, writer) = self.partitions.get_mut(partition as usize).ok_or_else(|| {
            error!(
                InvalidInput,
                "there is no partition {partition}: each task of the consumer has one, {count} in all"
            )
        })?;
        self.exchange.charge(batch.len())?;
        writer.write(batch)
    }

    /// Ends the stream of every partition. Their handles travel with the task's success.
    ///
    /// # Errors
    /// As for [`write`](Self::write), except `Finished`.
    pub fn commit(self) -> Result<()> {
        match self.exchange.check() {
            Err(error) if error.kind() != ErrorKind::Finished => return Err(error),
            _ => {}
        }
        // A batch that the quota refused is missing, so the rest must not pass for the whole.
        self.exchange.charge(0)?;
        self.partitions
            .into_iter()
            .try_for_each(|(id, writer)| self.exchange.committed(id, writer.commit()?))
    }
}
