//! What a task reads: its input from a stage, and the partitions of which that consists.

use std::fmt;
use std::sync::Arc;

use super::batches::Batches;
use super::catalog::{Catalog, Mailbox, Stored};
use super::context::TaskContext;
use super::local;
use super::records::Piece;
use crate::Result;
use crate::error::error;

/// The longest list of partitions that is made, at 32 bytes each.
const MAX_PARTITIONS: usize = 1 << 24;

/// All that a task reads from one stage. `Fetcher::read` has an example.
///
/// It can be read until that task ends.
#[derive(Clone)]
pub struct StageInput(pub(super) Arc<SharedInput>);

pub(super) struct SharedInput {
    pub(super) context: Arc<TaskContext>,
    pub(super) catalog: Catalog,
    #[cfg(feature = "net")]
    pub(super) prefetch: super::remote::Prefetch,
}

impl StageInput {
    pub(super) fn new(context: &Arc<TaskContext>, catalog: Catalog) -> Self {
        Self(Arc::new(SharedInput {
            context: Arc::clone(context),
            catalog,
            #[cfg(feature = "net")]
            prefetch: Default::default(),
        }))
    }

    /// The partitions that hold at least one batch, in order of producer and then of number. The
    /// empty ones cost nothing, however many they are.
    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        let mailboxes = self.0.catalog.mailboxes.iter().enumerate();
        mailboxes
            .filter(|(_, mailbox)| !mailbox.is_empty())
            .map(|(position, mailbox)| Partition {
                input: Arc::clone(&self.0),
                producer: mailbox.id.producer,
                number: mailbox.id.partition,
                host: mailbox.host,
                position: Some(position),
            })
    }

    /// Every partition, empty or not, in the same order.
    pub(crate) fn all_partitions(&self) -> Result<Vec<Partition>> {
        let catalog = &self.0.catalog;
        let count = catalog.partition_count();
        if count > MAX_PARTITIONS {
            return Err(error!(
                TooLarge,
                "the task has {count} partitions, too many to list; use `input`, which leaves out \
                 the empty ones"
            ));
        }

        let mut partitions = Vec::with_capacity(count);
        if count == 0 {
            return Ok(partitions);
        }
        let mut next_stored = 0;
        for (producers, host) in &catalog.producers {
            for producer in producers.clone() {
                for number in catalog.partitions.clone() {
                    let is_stored = catalog.mailboxes.get(next_stored).is_some_and(|mailbox| {
                        mailbox.id.producer == producer && mailbox.id.partition == number
                    });
                    partitions.push(Partition {
                        input: Arc::clone(&self.0),
                        producer,
                        number,
                        host: *host,
                        position: is_stored.then_some(next_stored),
                    });
                    next_stored += usize::from(is_stored);
                }
            }
        }
        Ok(partitions)
    }
}

impl fmt::Debug for StageInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StageInput").finish_non_exhaustive()
    }
}

/// One committed mailbox: what one producer wrote for this task.
///
/// It can be read until that task ends. [`Output`](crate::Output) has an example.
#[derive(Clone)]
pub struct Partition {
    pub(super) input: Arc<SharedInput>,
    producer: u32,
    number: u32,
    host: u32,
    /// Its place among the catalog's mailboxes, unless nothing is stored for it.
    pub(super) position: Option<usize>,
}

impl Partition {
    /// The producer's [index](crate::Task::index) in its stage.
    pub fn producer(&self) -> u32 {
        self.producer
    }

    /// The number under which the producer [wrote](crate::Output::write) it. That is this task's
    /// index, unless the task was given other partitions of a kept output.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its size in bytes: that of its batches, plus 12 for each, plus 64. Knowing it takes no I/O.
    pub fn size(&self) -> u64 {
        self.mailbox().map_or(Piece::EMPTY_V1_LEN, Mailbox::size)
    }

    /// How many batches it has. That is unknown if it has some and an older release had a part in
    /// writing it or in running this task.
    pub fn batch_count(&self) -> Option<u64> {
        let Some(mailbox) = self.mailbox() else {
            return Some(0);
        };
        match mailbox.stored {
            Stored::V1 {
                len: Piece::EMPTY_V1_LEN,
            } => Some(0),
            Stored::V1 { .. } => None,
            Stored::V2 { .. } => {
                let counts = mailbox.pieces().map(|piece| piece.batches);
                Some(counts.fold(0, u64::saturating_add))
            }
        }
    }

    /// Whether it was written on this task's host. A task in the coordinator is on none.
    pub fn is_local(&self) -> bool {
        self.host == self.input.context.locations.host
    }

    /// Reads a local partition. With the `net` feature, `Fetcher::open` reads any.
    ///
    /// # Errors
    /// `InvalidInput` if it is on another host; `NotFound` if its file is gone; `Damaged` if that
    /// is truncated; those of [`Task::check`](crate::Task::check).
    pub fn open_local(&self) -> Result<Batches> {
        let context = &self.input.context;
        context.check()?;
        if !self.is_local() {
            return Err(error!(
                InvalidInput,
                "the partition is on another host, or this is the coordinator; open it with a fetcher"
            ));
        }

        let Some(mailbox) = self.mailbox() else {
            return Ok(Batches::new(context, None));
        };
        let source = local::open(context, mailbox).map_err(|error| context.explain(error))?;
        Ok(Batches::new(context, Some(source)))
    }

    pub(super) fn mailbox(&self) -> Option<&Mailbox> {
        self.input.catalog.mailboxes.get(self.position?)
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition")
            .field("producer", &self.producer)
            .field("number", &self.number)
            .field("size", &self.size())
            .field("is_local", &self.is_local())
            .finish()
    }
}
