//! Decodes and checks one partition, from a file or a socket.

use std::io;

use super::layout::{END, TOTALS_BYTES, VERSION, end_marker};
use crate::error::{Result, error};
use crate::mailbox::frames::{Chain, Frame, FrameReader, body_len, check_version, identity};
use crate::mailbox::id::PartitionId;

/// Hands out a batch only once its checksum has passed.
#[derive(Debug)]
pub(in crate::mailbox) struct PartitionReader<R> {
    frames: FrameReader<R>,
    ticket: u64,
    has_started: bool,
    /// Set at the end or at the first failure, and given from then on.
    outcome: Option<Result<bool>>,
}

impl<R: io::Read> PartitionReader<R> {
    /// Does no I/O. `len` is what the producer's commit returned, and no more is ever read.
    pub(in crate::mailbox) fn new(source: R, id: PartitionId, ticket: u64, len: u64) -> Self {
        Self {
            frames: FrameReader::new(source, id, Chain::new(VERSION, id, ticket), len),
            ticket,
            has_started: false,
            outcome: None,
        }
    }

    /// Replaces `batch` with the next one. At the end it returns false; then, and after a failure,
    /// `batch` is empty.
    pub(in crate::mailbox) fn next(&mut self, batch: &mut Vec<u8>) -> Result<bool> {
        let outcome = match &self.outcome {
            Some(outcome) => outcome.clone(),
            None => self.decode(batch),
        };
        if !matches!(outcome, Ok(true)) {
            batch.clear();
            self.outcome = Some(outcome.clone());
        }
        outcome
    }

    fn decode(&mut self, batch: &mut Vec<u8>) -> Result<bool> {
        if !self.has_started {
            self.has_started = true;
            self.check_header()?;
        }

        let frame = self.frames.read()?;
        if body_len(frame) == END {
            self.check_end(frame)?;
            return Ok(false);
        }
        self.frames.read_body(frame, batch)?;
        Ok(true)
    }

    fn check_header(&mut self) -> Result<()> {
        let id = self.frames.id;
        check_version(id, self.frames.read()?, VERSION)?;

        let rest: [u8; 24] = self.frames.read()?;
        if !identity(VERSION, id, self.ticket).ends_with(&rest) {
            return Err(self
                .frames
                .damaged("its header names another partition or query"));
        }
        Ok(())
    }

    fn check_end(&mut self, frame: Frame) -> Result<()> {
        let frames = &mut self.frames;
        let totals: [u8; TOTALS_BYTES] = frames.read()?;
        let expected = end_marker(&frames.chain);
        if !expected.starts_with(&frame) || !expected.ends_with(&totals) {
            return Err(frames.damaged("its end marker does not match its batches"));
        }

        match frames.bytes_left() {
            0 => Ok(()),
            extra => Err(frames.damaged(format_args!("it ends {extra} bytes before its length"))),
        }
    }
}

/// Fails unless a partition has the length with which it was committed.
pub(in crate::mailbox) fn check_len(id: PartitionId, committed: u64, found: u64) -> Result<()> {
    if found != committed {
        return Err(error!(
            Damaged,
            "{id} has {found} bytes, but {committed} were committed; it was truncated or altered"
        ));
    }
    Ok(())
}
