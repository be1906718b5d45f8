//! Writes one output, which becomes visible whole or not at all.
//!
//! Small batches gather in a buffer for each partition, so that a reader finds them in long runs.
//! Nothing is kept, and nothing is done, for a partition that has no batch.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::mem;
use std::path::Path;
use std::sync::Arc;

use super::index::{IndexBuilder, Run, VERSION, header};
use crate::Result;
use crate::mailbox::disk::{IfExists, PendingFile, Process};
use crate::mailbox::frames::{Chain, FRAME_BYTES};
use crate::mailbox::id::OutputId;
use crate::mailbox::records::Piece;

/// A run of this length is worth its own system call, so it waits no longer.
const LONG_RUN_BYTES: usize = 32 << 10;
/// The most that all partitions together may buffer.
pub(super) const BUFFER_BYTES: usize = 8 << 20;

/// Dropping it before [`commit`](Self::commit) removes what it wrote. So must any failure.
#[derive(Debug)]
pub(in crate::mailbox) struct OutputWriter {
    file: PendingFile,
    id: OutputId,
    ticket: u64,
    pieces: BTreeMap<u32, PieceWriter>,
    /// The partitions whose buffers have been allocated.
    buffered: Vec<u32>,
    /// The sum of those buffers' capacities.
    buffered_bytes: usize,
}

#[derive(Debug)]
struct PieceWriter {
    chain: Chain,
    /// Frames and batches that follow those in the runs.
    buffer: Vec<u8>,
    runs: Vec<Run>,
    /// The sum of the runs' lengths.
    stored_bytes: u64,
}

impl PieceWriter {
    /// Notes that the piece's next `len` bytes are at `offset` in the file.
    fn add_run(&mut self, offset: u64, len: usize) {
        let start = self.stored_bytes;
        self.stored_bytes += len as u64;

        let last = self.runs.last();
        let extends_last = last.is_some_and(|run| run.offset + (start - run.start) == offset);
        if !extends_last {
            self.runs.push(Run { start, offset });
        }
    }
}

impl OutputWriter {
    /// Starts an output in `dir`, in place of any that an earlier attempt has left.
    pub(in crate::mailbox) fn create(
        dir: &Path,
        id: OutputId,
        ticket: u64,
        process: &Arc<Process>,
    ) -> Result<Self> {
        let mut file = PendingFile::create(dir, &id.file_name(), IfExists::Replace, process)?;
        file.append(&mut [IoSlice::new(&header(id, ticket))])?;
        Ok(Self {
            file,
            id,
            ticket,
            pieces: BTreeMap::new(),
            buffered: Vec::new(),
            buffered_bytes: 0,
        })
    }

    /// Appends a batch that is within the limit.
    pub(in crate::mailbox) fn write(&mut self, partition: u32, batch: &[u8]) -> Result<()> {
        let piece = self.pieces.entry(partition).or_insert_with(|| PieceWriter {
            chain: Chain::new(VERSION, self.id.partition(partition), self.ticket),
            buffer: Vec::new(),
            runs: Vec::new(),
            stored_bytes: 0,
        });
        let frame = piece.chain.push(batch);

        // A long run goes to the file at once, so a large batch is never copied.
        let run_bytes = piece.buffer.len() + FRAME_BYTES + batch.len();
        if run_bytes >= LONG_RUN_BYTES {
            piece.add_run(self.file.len(), run_bytes);
            let parts = [&piece.buffer[..], &frame, batch];
            self.file.append(&mut parts.map(IoSlice::new))?;
            piece.buffer.clear();
            return Ok(());
        }

        let old_capacity = piece.buffer.capacity();
        if old_capacity == 0 {
            self.buffered.push(partition);
        }
        if old_capacity < run_bytes {
            let capacity = (2 * old_capacity).clamp(run_bytes, LONG_RUN_BYTES);
            piece.buffer.reserve_exact(capacity - piece.buffer.len());
            self.buffered_bytes += piece.buffer.capacity() - old_capacity;
        }
        piece.buffer.extend_from_slice(&frame);
        piece.buffer.extend_from_slice(batch);

        if self.buffered_bytes >= BUFFER_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    /// Writes every buffer as a run, and frees it.
    pub(super) fn flush(&mut self) -> Result<()> {
        let mut buffers = Vec::with_capacity(self.buffered.len());
        let mut offset = self.file.len();
        self.buffered.sort_unstable();
        for partition in self.buffered.drain(..) {
            let Some(piece) = self.pieces.get_mut(&partition) else {
                continue;
            };
            let buffer = mem::take(&mut piece.buffer);
            if !buffer.is_empty() {
                piece.add_run(offset, buffer.len());
                offset += buffer.len() as u64;
                buffers.push(buffer);
            }
        }
        self.buffered_bytes = 0;

        let mut slices: Vec<_> = buffers.iter().map(|run| IoSlice::new(run)).collect();
        self.file.append(&mut slices)
    }

    /// Makes the output visible, and returns its pieces in ascending order of partition.
    pub(in crate::mailbox) fn commit(mut self) -> Result<Vec<Piece>> {
        self.flush()?;

        let mut index = IndexBuilder::new(self.file.len());
        let mut pieces = Vec::with_capacity(self.pieces.len());
        for (partition, piece) in self.pieces {
            pieces.push(Piece {
                producer: self.id.producer,
                partition,
                locator: index.add_runs(&piece.runs, piece.stored_bytes),
                batches: piece.chain.batches(),
                bytes: piece.chain.bytes(),
            });
        }

        self.file
            .append(&mut [IoSlice::new(&index.finish(&pieces))])?;
        self.file.commit()?;
        Ok(pieces)
    }

    #[cfg(test)]
    pub(super) fn buffer_capacity(&self) -> usize {
        let buffers = self.pieces.values().map(|piece| &piece.buffer);
        buffers.map(Vec::capacity).sum()
    }
}
