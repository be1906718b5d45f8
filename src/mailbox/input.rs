use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use super::{Exchange, Handle, PartitionReader};
use crate::error::error;
use crate::{Error, Result};

/// One committed mailbox: what one producer wrote for this task.
///
/// It can be read until that task ends. [`Output`](crate::Output) has an example.
#[derive(Clone, Debug)]
pub struct Partition {
    pub(crate) handle: Handle,
    pub(crate) exchange: Arc<Exchange>,
}

impl Partition {
    /// The producer's [index](crate::Task::index) in its stage.
    pub fn producer(&self) -> u32 {
        self.handle.id.producer
    }

    /// The size of its file, in bytes.
    pub fn size(&self) -> u64 {
        self.handle.len
    }

    /// Whether it was written on this task's host. A task in the coordinator is on none.
    pub fn is_local(&self) -> bool {
        self.handle.host == self.exchange.locations.host
    }

    /// Reads a local partition. With the `net` feature, `Fetcher::open` reads any.
    ///
    /// # Errors
    /// `InvalidInput` if it is on another host; `NotFound` if its file is gone; `Damaged` if its
    /// size has changed; those of [`Task::check`](crate::Task::check).
    pub fn open_local(&self) -> Result<Batches> {
        self.exchange.check()?;
        if !self.is_local() {
            return Err(error!(
                InvalidInput,
                "the partition is on another host, or this is the coordinator; open it with a fetcher"
            ));
        }
        let (Handle { id, len, .. }, locations) = (self.handle, &self.exchange.locations);
        let path = locations.dir.join(id.file_name());
        // Read, not mapped: a mapping would turn a truncated file into SIGBUS.
        let (size, file) = File::open(&path)
            .and_then(|file| Ok((file.metadata()?.len(), file)))
            .map_err(|e| Error::os(format_args!("open the mailbox {}", path.display()), e))?;
        self.check_size(size)?;
        let mut reader = PartitionReader::new(BufReader::new(file), id, locations.ticket, len);
        Ok(self.batches(move |batch| reader.next(batch)))
    }

    pub(crate) fn check_size(&self, found: u64) -> Result<()> {
        let Handle { id, len, .. } = self.handle;
        if found != len {
            return Err(error!(
                Damaged,
                "{id} has {found} bytes, but {len} were committed; it was truncated or altered"
            ));
        }
        Ok(())
    }

    pub(crate) fn batches(
        &self,
        source: impl FnMut(&mut Vec<u8>) -> Result<bool> + Send + 'static,
    ) -> Batches {
        Batches {
            exchange: Arc::clone(&self.exchange),
            source: Box::new(source),
            batch: Vec::new(),
            failure: None,
        }
    }
}

type Source = Box<dyn FnMut(&mut Vec<u8>) -> Result<bool> + Send>;

/// A partition's batches, in the order that they were written.
pub struct Batches {
    exchange: Arc<Exchange>,
    source: Source,
    batch: Vec<u8>,
    /// Given from then on, so that a broken stream never reads as one that has ended.
    failure: Option<Error>,
}

impl Batches {
    /// The next batch, after verifying its checksum, or `None` at the end.
    ///
    /// # Errors
    /// `Damaged` for a truncated or altered file; `WrongVersion`; `Unreachable` if its host is lost;
    /// `InvalidInput` once the task has ended; those of [`Task::check`](crate::Task::check).
    pub fn next_batch(&mut self) -> Result<Option<&[u8]>> {
        self.exchange.check()?;
        self.failure.clone().map_or(Ok(()), Err)?;
        let more = (self.source)(&mut self.batch).map_err(|error| {
            // A cancel also breaks the stream, and is the better explanation.
            self.failure
                .insert(self.exchange.check().err().unwrap_or(error))
                .clone()
        })?;
        Ok(more.then_some(&self.batch))
    }
}

impl std::fmt::Debug for Batches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batches").finish_non_exhaustive()
    }
}
