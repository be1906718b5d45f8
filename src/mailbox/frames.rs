//! Batches as both formats store them: each behind a frame with its length and a chained checksum.

use std::{fmt, io};

use twox_hash::XxHash3_64;

use super::disk::{damaged, read_error};
use super::id::PartitionId;
use crate::error::{Error, Result, error};

/// The longest batch that a mailbox carries.
pub(super) const MAX_BATCH_BYTES: usize = 64 << 20;

pub(super) const MAGIC: [u8; 8] = *b"PLANMBOX";
pub(super) const FRAME_BYTES: usize = 12;

pub(super) type Frame = [u8; FRAME_BYTES];

/// The length that a frame claims for its body.
pub(super) fn body_len(frame: Frame) -> u32 {
    let [a, b, c, d, ..] = frame;
    u32::from_le_bytes([a, b, c, d])
}

/// The bytes that name a partition, which seed its [`Chain`]. In format 1 they are its header.
pub(super) fn identity(version: u32, id: PartitionId, ticket: u64) -> [u8; 36] {
    let words = [version, id.from, id.producer, id.to, id.partition];
    let mut identity = [0; 36];
    identity[..8].copy_from_slice(&MAGIC);
    identity[8..28].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
    identity[28..].copy_from_slice(&ticket.to_le_bytes());
    identity
}

/// How far a partition has come. The writer and the reader each derive every frame from one of
/// these, and the reader accepts only what it would have written itself.
#[derive(Debug)]
pub(super) struct Chain {
    /// Of the last frame, or of the identity. It seeds the next, which ties a batch to its place.
    checksum: u64,
    batches: u64,
    bytes: u64,
}

impl Chain {
    pub(super) fn new(version: u32, id: PartitionId, ticket: u64) -> Self {
        Self {
            checksum: XxHash3_64::oneshot(&identity(version, id, ticket)),
            batches: 0,
            bytes: 0,
        }
    }

    pub(super) fn batches(&self) -> u64 {
        self.batches
    }

    /// The sum of the batches' lengths.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The frame for the next batch, which is no longer than [`MAX_BATCH_BYTES`].
    pub(super) fn push(&mut self, batch: &[u8]) -> Frame {
        let len = batch.len() as u32;
        self.push_hashed(len, XxHash3_64::oneshot_with_seed(self.seed(len), batch))
    }

    /// [`Self::push`], for a batch that has been hashed with [`Self::seed`].
    pub(super) fn push_hashed(&mut self, len: u32, checksum: u64) -> Frame {
        self.checksum = checksum;
        self.batches += 1;
        self.bytes += u64::from(len);
        frame(len, checksum)
    }

    /// What the checksum of the next frame starts from, if it claims the length `len`.
    pub(super) fn seed(&self, len: u32) -> u64 {
        let place = [self.checksum, self.batches, len.into()].map(u64::to_le_bytes);
        XxHash3_64::oneshot(place.as_flattened())
    }
}

pub(super) fn frame(len: u32, checksum: u64) -> Frame {
    let mut frame = [0; FRAME_BYTES];
    frame[..4].copy_from_slice(&len.to_le_bytes());
    frame[4..].copy_from_slice(&checksum.to_le_bytes());
    frame
}

/// Reads and checks the frames of one partition, from a file or a socket. It does not buffer: each
/// batch takes one read for its frame and one straight into the caller's vector.
#[derive(Debug)]
pub(super) struct FrameReader<R> {
    pub(super) source: R,
    pub(super) id: PartitionId,
    pub(super) chain: Chain,
    len: u64,
    offset: u64,
}

impl<R: io::Read> FrameReader<R> {
    /// Does no I/O. It never reads more than `len` bytes.
    pub(super) fn new(source: R, id: PartitionId, chain: Chain, len: u64) -> Self {
        Self {
            source,
            id,
            chain,
            len,
            offset: 0,
        }
    }

    pub(super) fn bytes_left(&self) -> u64 {
        self.len - self.offset
    }

    /// Replaces `batch` with the body of `frame`, and verifies it.
    pub(super) fn read_body(&mut self, frame: Frame, batch: &mut Vec<u8>) -> Result<()> {
        let len = self.check_body_len(frame)?;

        // Exact, because doubling could take twice the limit. The old bytes stay, to be read over.
        let growth = len.saturating_sub(batch.len());
        if batch.try_reserve_exact(growth).is_err() {
            return Err(error!(
                Full,
                "no memory for a batch of {len} bytes of {}; use smaller ones", self.id
            ));
        }
        batch.resize(len, 0);
        self.fill(batch)?;

        let expected = self.chain.push(batch);
        self.check_frame(frame, expected)
    }

    /// The length of the body of `frame`, if a batch here can have it.
    pub(super) fn check_body_len(&self, frame: Frame) -> Result<usize> {
        let len = body_len(frame) as usize;
        if len > MAX_BATCH_BYTES {
            return Err(self.damaged(format_args!(
                "batch {} claims {len} bytes, past the limit of {MAX_BATCH_BYTES}",
                self.chain.batches()
            )));
        }
        self.check_left(len)?;
        Ok(len)
    }

    /// Compares the frame that was read with the one that the chain has just given.
    pub(super) fn check_frame(&self, found: Frame, expected: Frame) -> Result<()> {
        if found != expected {
            let index = self.chain.batches() - 1;
            return Err(self.damaged(format_args!("batch {index} fails its checksum")));
        }
        Ok(())
    }

    pub(super) fn read<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.check_left(bytes.len())?;
        self.source
            .read_exact(bytes)
            .map_err(|cause| read_error(self.id, cause))?;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn check_left(&self, bytes: usize) -> Result<()> {
        if bytes as u64 > self.bytes_left() {
            return Err(self.damaged(format_args!(
                "it is truncated or altered: {bytes} bytes at {} pass its length of {}",
                self.offset, self.len
            )));
        }
        Ok(())
    }

    pub(super) fn damaged(&self, how: impl fmt::Display) -> Error {
        damaged(self.id, how)
    }
}

/// Checks the magic and the version, with which the files of both formats begin.
pub(super) fn check_version(id: impl fmt::Display, start: [u8; 12], expected: u32) -> Result<()> {
    let [magic @ .., a, b, c, d] = start;
    if magic != MAGIC {
        return Err(damaged(id, "it is not a mailbox file"));
    }

    let version = u32::from_le_bytes([a, b, c, d]);
    if version != expected {
        return Err(error!(
            WrongVersion,
            "{id} has format {version} in place of {expected}; run the same release of plancast \
             on every host"
        ));
    }
    Ok(())
}
