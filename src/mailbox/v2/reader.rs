//! Decodes and checks one piece, from a file or from another host.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read};

use super::index::{RunCursor, VERSION};
use crate::Result;
use crate::mailbox::frames::{Chain, Frame, FrameReader};
use crate::mailbox::id::OutputId;
use crate::mailbox::records::Piece;

/// Small, because a merge keeps one for each producer. Larger reads bypass it.
const BUFFER_BYTES: u64 = 8 << 10;

/// Hands out a batch only once its checksum has passed. It must not be used after a failure.
#[derive(Debug)]
pub(in crate::mailbox) struct PieceReader<R> {
    pub(super) frames: FrameReader<R>,
    batches: u64,
}

impl<R: Read> PieceReader<R> {
    /// Does no I/O. `source` has the piece's frames and batches, and nothing else.
    pub(in crate::mailbox) fn new(source: R, id: OutputId, ticket: u64, piece: &Piece) -> Self {
        let id = id.partition(piece.partition);
        let chain = Chain::new(VERSION, id, ticket);
        Self {
            frames: FrameReader::new(source, id, chain, piece.stored_len()),
            batches: piece.batches,
        }
    }

    /// Replaces `batch` with the next one, or returns false at the end.
    pub(in crate::mailbox) fn next(&mut self, batch: &mut Vec<u8>) -> Result<bool> {
        let Some(frame) = self.next_frame()? else {
            return Ok(false);
        };
        self.frames.read_body(frame, batch)?;
        Ok(true)
    }

    /// [`Self::next`], through several pieces in turn. Each is dropped at its end.
    pub(in crate::mailbox) fn next_of(
        readers: &mut VecDeque<Self>,
        batch: &mut Vec<u8>,
    ) -> Result<bool> {
        while let Some(reader) = readers.front_mut() {
            if reader.next(batch)? {
                return Ok(true);
            }
            readers.pop_front();
        }
        Ok(false)
    }

    #[cfg(feature = "net")]
    pub(in crate::mailbox) fn source(&self) -> &R {
        &self.frames.source
    }

    pub(super) fn next_frame(&mut self) -> Result<Option<Frame>> {
        if self.frames.chain.batches() < self.batches {
            return self.frames.read().map(Some);
        }
        if self.frames.bytes_left() > 0 {
            return Err(self
                .frames
                .damaged("its batches are shorter than those that were committed"));
        }
        Ok(None)
    }
}

/// A way to reach a producer's file, which need not stay open between reads.
pub(in crate::mailbox) trait OutputFile {
    fn with_open(&mut self, read: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()>;
}

impl OutputFile for std::sync::Arc<File> {
    fn with_open(&mut self, read: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        read(self)
    }
}

/// A piece's frames and batches, joined from its runs.
///
/// They are read, not mapped: a mapping would turn a truncated file into SIGBUS.
#[derive(Debug)]
pub(in crate::mailbox) struct PieceBytes<F> {
    file: F,
    cursor: RunCursor,
    position: u64,
    len: u64,
}

impl<F: OutputFile> PieceBytes<F> {
    /// Does no I/O.
    pub(in crate::mailbox) fn buffered(file: F, piece: &Piece) -> BufReader<Self> {
        let bytes = Self {
            file,
            cursor: RunCursor::new(piece.locator),
            position: 0,
            len: piece.stored_len(),
        };
        BufReader::with_capacity(bytes.len.min(BUFFER_BYTES) as usize, bytes)
    }
}

impl<F: OutputFile> Read for PieceBytes<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.len - self.position).min(buffer.len() as u64) as usize;
        let buffer = &mut buffer[..len];
        self.file
            .with_open(|file| self.cursor.read_exact_at(file, buffer, self.position))?;
        self.position += len as u64;
        Ok(len)
    }
}
