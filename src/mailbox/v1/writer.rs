//! Writes one partition, which becomes visible whole or not at all.

use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;

use super::layout::{VERSION, end_marker};
use crate::Result;
use crate::mailbox::disk::{IfExists, PendingFile, Process};
use crate::mailbox::frames::{Chain, identity};
use crate::mailbox::id::PartitionId;

/// Small, because a shuffle keeps one writer open for each consumer.
const BUFFER_BYTES: usize = 8 << 10;

/// Dropping it before [`commit`](Self::commit) removes what it wrote. So must any failure.
#[derive(Debug)]
pub(in crate::mailbox) struct PartitionWriter {
    file: PendingFile,
    chain: Chain,
    /// Not a `BufWriter`, which would flush when a forked child drops it.
    buffer: Vec<u8>,
}

impl PartitionWriter {
    pub(in crate::mailbox) fn create(
        dir: &Path,
        id: PartitionId,
        ticket: u64,
        process: &Arc<Process>,
    ) -> Result<Self> {
        Ok(Self {
            file: PendingFile::create(dir, &id.file_name(), IfExists::Fail, process)?,
            chain: Chain::new(VERSION, id, ticket),
            buffer: identity(VERSION, id, ticket).to_vec(),
        })
    }

    /// Appends a batch that is within the limit.
    pub(in crate::mailbox) fn write(&mut self, batch: &[u8]) -> Result<()> {
        let frame = self.chain.push(batch);
        self.append(&frame)?;
        self.append(batch)
    }

    /// Ends the stream, makes the partition visible, and returns the length of its file.
    pub(in crate::mailbox) fn commit(mut self) -> Result<u64> {
        self.flush(&end_marker(&self.chain))?;
        self.file.commit()
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.buffer.len() + bytes.len() > BUFFER_BYTES {
            if bytes.len() > BUFFER_BYTES / 2 {
                return self.flush(bytes);
            }
            self.flush(&[])?;
        }

        self.buffer.reserve_exact(BUFFER_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    /// Writes the buffer, then `more`.
    fn flush(&mut self, more: &[u8]) -> Result<()> {
        self.file
            .append(&mut [IoSlice::new(&self.buffer), IoSlice::new(more)])?;
        self.buffer.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mailbox::testing::{ID, TICKET};

    #[test]
    fn the_buffer_stays_small_whatever_the_batches() {
        let dir = tempfile::tempdir().unwrap();
        let process = Process::current().unwrap();
        let mut writer = PartitionWriter::create(dir.path(), ID, TICKET, &process).unwrap();
        for bytes in (0..3 * BUFFER_BYTES).step_by(511) {
            writer.write(&vec![7; bytes]).unwrap();
            assert!(writer.buffer.capacity() <= BUFFER_BYTES);
        }
    }
}
