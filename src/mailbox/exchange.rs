//! One task's connection to its query's mailboxes.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{Handle, Locations, Output, Partition, PartitionId};
use crate::error::error;
use crate::sys::sync::unpoisoned;
use crate::{Error, Result, StageId};

/// Fails once the task should stop.
pub(crate) type Watch = Box<dyn Fn() -> Result<()> + Send + Sync>;

pub(crate) struct Exchange {
    pub(crate) locations: Locations,
    watch: Watch,
    /// Relaxed: a count that orders nothing.
    written: AtomicU64,
    /// `None` once the task has ended.
    produced: Mutex<Option<Produced>>,
}

#[derive(Default)]
struct Produced {
    started: HashSet<StageId>,
    handles: Vec<u8>,
}

impl Exchange {
    pub(crate) fn new(locations: Locations, watch: Watch) -> Arc<Self> {
        Arc::new(Self {
            locations,
            watch,
            written: 0.into(),
            produced: Mutex::new(Some(Produced::default())),
        })
    }

    /// `None` for a round without mailboxes.
    pub(crate) fn decode(bytes: &[u8], watch: impl FnOnce() -> Watch) -> Result<Option<Arc<Self>>> {
        if bytes.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self::new(
            Locations::decode(bytes).ok_or_else(damaged)?,
            watch(),
        )))
    }

    /// Fails once the task has ended or should stop.
    pub(crate) fn check(&self) -> Result<()> {
        // The watch comes first: in a forked child it fails, and the lock may be held for ever.
        (self.watch)()?;
        self.with_produced(|_| ())
    }

    fn with_produced<T>(&self, change: impl FnOnce(&mut Produced) -> T) -> Result<T> {
        let changed = unpoisoned(self.produced.lock()).as_mut().map(change);
        changed.ok_or_else(|| {
            error!(
                InvalidInput,
                "the task has ended; use its mailboxes before that"
            )
        })
    }

    pub(crate) fn output(
        self: &Arc<Self>,
        from: StageId,
        producer: u32,
        to: StageId,
        partitions: u32,
    ) -> Result<Output> {
        if !self.with_produced(|produced| produced.started.insert(to))? {
            return Err(error!(
                InvalidInput,
                "this task has started its output to stage {to} already"
            ));
        }
        let id = |partition| PartitionId {
            from: from.0,
            producer,
            to: to.0,
            partition,
        };
        Output::create(self, (0..partitions).map(id))
    }

    pub(super) fn charge(&self, bytes: usize) -> Result<()> {
        let (total, quota) = (
            self.written.fetch_add(bytes as u64, Relaxed) + bytes as u64,
            self.locations.quota,
        );
        if total > quota {
            return Err(error!(
                Full,
                "the task's mailboxes would reach {total} bytes, over its quota of {quota}; raise \
                 the round's mailbox quota"
            ));
        }
        Ok(())
    }

    pub(super) fn committed(&self, id: PartitionId, len: u64) -> Result<()> {
        self.with_produced(|produced| {
            Handle {
                id,
                host: self.locations.host,
                len,
            }
            .encode(&mut produced.handles)
        })
    }

    /// Ends the task's use of mailboxes, and returns the handles of those that it committed.
    pub(crate) fn end(&self) -> Vec<u8> {
        unpoisoned(self.produced.lock())
            .take()
            .unwrap_or_default()
            .handles
    }

    pub(crate) fn inputs(
        self: &Arc<Self>,
        handles: &[u8],
        from: StageId,
    ) -> Result<Vec<Partition>> {
        let handles = Handle::decode_all(handles).ok_or_else(damaged)?.into_iter();
        let partitions: Vec<_> = handles
            .filter(|handle| handle.id.from == from.0)
            .map(|handle| Partition {
                handle,
                exchange: Arc::clone(self),
            })
            .collect();
        if partitions.is_empty() {
            return Err(error!(
                InvalidInput,
                "no materialized edge leads from stage {from} to this task's"
            ));
        }
        Ok(partitions)
    }
}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Exchange").finish_non_exhaustive()
    }
}

fn damaged() -> Error {
    error!(Damaged, "the round's list of mailboxes is damaged")
}

pub(crate) fn not_staged() -> Error {
    error!(
        InvalidInput,
        "this round has no mailboxes; give its plan a materialized edge, and make it staged"
    )
}
