//! Decodes and checks one partition, from a file or a socket.

use std::{fmt, io};

use super::PartitionId;
use super::format::{
    self, Chain, END, FRAME_BYTES, HEADER_BYTES, MAGIC, MAX_BATCH_BYTES, TOTALS_BYTES, VERSION,
};
use crate::error::{Error, Result, error};

/// Hands out a batch only once its checksum has passed. It does not buffer: each batch takes one
/// read for its frame and one straight into the caller's vector.
#[derive(Debug)]
pub(crate) struct PartitionReader<R> {
    source: R,
    id: PartitionId,
    header: [u8; HEADER_BYTES],
    chain: Chain,
    length: u64,
    offset: u64,
    /// Set at the end or at the first failure, and given from then on.
    outcome: Option<Result<()>>,
}

impl<R: io::Read> PartitionReader<R> {
    /// Does no I/O. `length` is what the producer's commit returned, and no more is ever read.
    pub(crate) fn new(source: R, id: PartitionId, ticket: u64, length: u64) -> Self {
        let header = format::header(id, ticket);
        Self {
            source,
            id,
            header,
            chain: Chain::new(&header),
            length,
            offset: 0,
            outcome: None,
        }
    }

    /// Replaces `batch` with the next one. At the end it returns false; then, and after a failure,
    /// `batch` is empty.
    pub(crate) fn next(&mut self, batch: &mut Vec<u8>) -> Result<bool> {
        let outcome = match self.outcome.take() {
            Some(outcome) => outcome,
            None => match self.decode(batch) {
                Ok(true) => return Ok(true),
                last => last.map(drop),
            },
        };
        batch.clear();
        self.outcome.insert(outcome).clone().map(|()| false)
    }

    fn decode(&mut self, batch: &mut Vec<u8>) -> Result<bool> {
        if self.offset == 0 {
            self.check_header()?;
        }
        let frame @ [a, b, c, d, ..] = self.read::<FRAME_BYTES>()?;
        let claimed = u32::from_le_bytes([a, b, c, d]);
        if claimed == END {
            return self.check_end(frame).map(|()| false);
        }
        let (index, bytes) = (self.chain.batches(), claimed as usize);
        if bytes > MAX_BATCH_BYTES {
            return Err(self.damaged(format_args!(
                "batch {index} claims {bytes} bytes, past the limit of {MAX_BATCH_BYTES}"
            )));
        }
        self.check_left(bytes)?;
        // Exact, because doubling could take twice the limit. The old bytes stay, to be read over.
        batch
            .try_reserve_exact(bytes.saturating_sub(batch.len()))
            .map_err(|_| {
                error!(
                    Full,
                    "no memory for a batch of {bytes} bytes of {}; use smaller ones", self.id
                )
            })?;
        batch.resize(bytes, 0);
        self.fill(batch)?;
        if self.chain.push(batch) != frame {
            return Err(self.damaged(format_args!("batch {index} fails its checksum")));
        }
        Ok(true)
    }

    fn check_header(&mut self) -> Result<()> {
        if self.read()? != MAGIC {
            return Err(self.damaged("it is not a mailbox file"));
        }
        let version = u32::from_le_bytes(self.read()?);
        if version != VERSION {
            return Err(error!(
                WrongVersion,
                "{} has format {version}, and this build reads {VERSION}; \
                 run the same release of plancast on every host",
                self.id
            ));
        }
        const IDENTITY_BYTES: usize = HEADER_BYTES - MAGIC.len() - size_of::<u32>();
        let identity = self.read::<IDENTITY_BYTES>()?;
        if !self.header.ends_with(&identity) {
            return Err(self.damaged("its header names another partition or query"));
        }
        Ok(())
    }

    fn check_end(&mut self, frame: [u8; FRAME_BYTES]) -> Result<()> {
        if (frame, self.read::<TOTALS_BYTES>()?) != self.chain.end() {
            return Err(self.damaged("its end marker does not match its batches"));
        }
        match self.length - self.offset {
            0 => Ok(()),
            extra => Err(self.damaged(format_args!("it ends {extra} bytes before its length"))),
        }
    }

    fn check_left(&self, bytes: usize) -> Result<()> {
        let (offset, length) = (self.offset, self.length);
        if bytes as u64 > length - offset {
            return Err(self.damaged(format_args!(
                "it is truncated or altered: {bytes} bytes at {offset} pass its length of {length}"
            )));
        }
        Ok(())
    }

    fn read<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.check_left(N)?;
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.source
            .read_exact(bytes)
            .map_err(|cause| match cause.downcast::<Error>() {
                Ok(ours) => ours,
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => self.damaged(
                    format_args!("it is truncated, and should have {} bytes", self.length),
                ),
                Err(cause) => Error::os(format_args!("read {}", self.id), cause),
            })?;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn damaged(&self, how: impl fmt::Display) -> Error {
        error!(
            Damaged,
            "{} is damaged: {how}; check the mailbox directory's disk and rerun the query", self.id
        )
    }
}
