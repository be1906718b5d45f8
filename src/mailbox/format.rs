//! The names and the bytes of mailbox files. They never outlive their writer, so they have no version.
//!
//! ```text
//! file       runs, then a run list for each piece that has more than one
//! piece      the frames and batches of one partition, joined from its runs
//! frame      the batch's length: u32, its checksum: u64
//! run list   the number of runs: u64, then (start in the piece: u64, offset in the file: u64) for
//!            each, and one more whose start is the piece's length
//! ```
//!
//! Numbers are little-endian. A run list has no checksum of its own: damage to it leads to the wrong
//! bytes, which fail the batches' checksums.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::{fmt, io};

use twox_hash::XxHash3_64;

use super::records::Piece;
use crate::Error;
use crate::error::error;

/// The longest batch that a mailbox carries, and so the most that a reader allocates for one.
pub(super) const MAX_BATCH_BYTES: usize = 64 << 20;
pub(super) const FRAME_BYTES: usize = 12;
const RUN_ROW_BYTES: u64 = 16;
const COUNT_BYTES: u64 = 8;
/// How many rows of a run list are read, and kept, at once: a kibibyte for each open piece.
const CACHED_RUNS: u64 = 64;

/// Names what one attempt of one producer wrote for one stage. It is made of numbers only, so one
/// from a peer cannot name anything outside a round's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FileId {
    pub(super) ticket: u64,
    pub(super) from: u32,
    pub(super) producer: u32,
    pub(super) to: u32,
    pub(super) attempt: u32,
}

impl FileId {
    pub(super) fn file_name(self) -> String {
        let Self {
            from,
            producer,
            to,
            attempt,
            ..
        } = self;
        format!("{from}-{producer}-{to}-{attempt}.mailbox")
    }
}

impl fmt::Display for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the mailbox from stage {} task {} to stage {}",
            self.from, self.producer, self.to
        )
    }
}

/// The producer's and the consumer's stage of the file with this name.
pub(super) fn edge_of_file(name: &str) -> Option<(u32, u32)> {
    let mut parts = name.split('-');
    let from = parts.next()?.parse().ok()?;
    let to = parts.nth(1)?.parse().ok()?;
    Some((from, to))
}

/// The name of the directory of the round with this ticket.
pub(super) fn dir_name(ticket: u64) -> String {
    format!("{ticket:016x}")
}

/// Whether the directory's group is meant to use it too.
pub(super) fn is_shared(dir: &Metadata) -> bool {
    let bits = libc::S_ISGID | libc::S_IWGRP;
    dir.mode() & bits == bits
}

pub(super) type Frame = [u8; FRAME_BYTES];

/// The length that a frame claims for its batch.
pub(super) fn batch_len([a, b, c, d, ..]: Frame) -> usize {
    u32::from_le_bytes([a, b, c, d]) as usize
}

/// The length of a piece's batches and their frames.
pub(super) fn stored_len(piece: &Piece) -> u64 {
    let frames = piece.batches.saturating_mul(FRAME_BYTES as u64);
    frames.saturating_add(piece.bytes)
}

/// How far a piece has come. The writer and the reader each derive every frame from one of these,
/// and the reader accepts only what it would have written itself.
#[derive(Debug)]
pub(super) struct Chain {
    /// Covers the partition's number and its batches so far, and nothing else.
    pub(super) digest: u64,
    /// Mixed into each checksum, so that a batch passes only in its own file.
    file_hash: u64,
    pub(super) batches: u64,
    /// The sum of the batches' lengths.
    pub(super) bytes: u64,
}

impl Chain {
    pub(super) fn new(file: FileId, partition: u32) -> Self {
        let name = [file.from, file.producer, file.to, file.attempt].map(u32::to_le_bytes);
        Self {
            digest: partition.into(),
            file_hash: mix(file.ticket, XxHash3_64::oneshot(name.as_flattened())),
            batches: 0,
            bytes: 0,
        }
    }

    /// The frame for the next batch, which is no longer than [`MAX_BATCH_BYTES`].
    pub(super) fn push(&mut self, batch: &[u8]) -> Frame {
        self.digest = mix(self.digest, XxHash3_64::oneshot(batch));
        self.batches += 1;
        self.bytes += batch.len() as u64;

        let mut frame = [0; FRAME_BYTES];
        frame[..4].copy_from_slice(&(batch.len() as u32).to_le_bytes());
        frame[4..].copy_from_slice(&(self.digest ^ self.file_hash).to_le_bytes());
        frame
    }
}

/// Extends `digest` by the hash of what comes next.
pub(super) fn mix(digest: u64, next: u64) -> u64 {
    XxHash3_64::oneshot([digest, next].map(u64::to_le_bytes).as_flattened())
}

/// Adjacent bytes of one piece. It ends where the next one starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    /// Its position in the piece.
    pub(super) start: u64,
    /// Its position in the file.
    pub(super) offset: u64,
}

/// Where a piece is. It travels as the offset, doubled, plus 1 for a list.
enum Locator {
    OnlyRun { offset: u64 },
    RunList { offset: u64 },
}

impl Locator {
    fn encode(self) -> u64 {
        match self {
            Self::OnlyRun { offset } => offset << 1,
            Self::RunList { offset } => offset << 1 | 1,
        }
    }

    fn decode(locator: u64) -> Self {
        let offset = locator >> 1;
        match locator & 1 {
            0 => Self::OnlyRun { offset },
            _ => Self::RunList { offset },
        }
    }
}

/// Returns the locator of a piece that is `len` bytes long. If it needs a run list, that is
/// appended to `lists`, which will start at `lists_offset` in the file.
pub(super) fn add_run_list(runs: &[Run], len: u64, lists: &mut Vec<u8>, lists_offset: u64) -> u64 {
    if let [Run { offset, .. }] = *runs {
        return Locator::OnlyRun { offset }.encode();
    }

    let offset = lists_offset + lists.len() as u64;
    let rows = runs.iter().flat_map(|run| [run.start, run.offset]);
    let numbers = [runs.len() as u64].into_iter().chain(rows).chain([len, 0]);
    lists.extend(numbers.flat_map(u64::to_le_bytes));
    Locator::RunList { offset }.encode()
}

/// Reads any part of one piece. It remembers a few runs, so that reading on needs no search.
#[derive(Debug)]
pub(super) struct RunCursor {
    locator: u64,
    /// Consecutive rows of the piece's list. The last one only ends the one before.
    runs: Vec<Run>,
}

impl RunCursor {
    pub(super) fn new(locator: u64) -> Self {
        Self {
            locator,
            runs: Vec::new(),
        }
    }

    /// Fills `buffer` with the piece's bytes from `position` on.
    pub(super) fn read_exact_at(
        &mut self,
        file: &File,
        mut buffer: &mut [u8],
        mut position: u64,
    ) -> io::Result<()> {
        while !buffer.is_empty() {
            let (offset, adjacent_bytes) = self.locate(file, position)?;
            let len = adjacent_bytes.min(buffer.len() as u64);
            let (part, rest) = buffer.split_at_mut(len as usize);
            read_exact_at(file, part, offset)?;

            buffer = rest;
            position = position.saturating_add(len);
        }
        Ok(())
    }

    /// Where `position` is in the file, and how many of the piece's bytes at most lie there in a row.
    pub(super) fn locate(&mut self, file: &File, position: u64) -> io::Result<(u64, u64)> {
        let list_offset = match Locator::decode(self.locator) {
            Locator::OnlyRun { offset } => return Ok((offset.saturating_add(position), u64::MAX)),
            Locator::RunList { offset } => offset,
        };
        if let Some(found) = self.locate_cached(position) {
            return Ok(found);
        }

        self.load_runs(file, list_offset, position)?;
        self.locate_cached(position).ok_or_else(bad_index)
    }

    fn locate_cached(&self, position: u64) -> Option<(u64, u64)> {
        let next = self.runs.partition_point(|run| run.start <= position);
        let run = self.runs.get(next.checked_sub(1)?)?;
        let end = self.runs.get(next)?.start;

        // In a damaged list the rows need not ascend.
        let skipped = position.checked_sub(run.start)?;
        (position < end).then(|| (run.offset.saturating_add(skipped), end - position))
    }

    /// Reads the rows around `position`.
    fn load_runs(&mut self, file: &File, list_offset: u64, position: u64) -> io::Result<()> {
        let [count] = read_numbers(file, list_offset)?;
        let row_offset = |row: u64| {
            row.saturating_mul(RUN_ROW_BYTES)
                .saturating_add(list_offset + COUNT_BYTES)
        };

        let mut rows = 0..count;
        while rows.end - rows.start > CACHED_RUNS {
            let middle = rows.start.midpoint(rows.end);
            let [start] = read_numbers(file, row_offset(middle))?;
            if start <= position {
                rows.start = middle;
            } else {
                rows.end = middle;
            }
        }

        let mut bytes = vec![0; ((rows.end - rows.start + 1) * RUN_ROW_BYTES) as usize];
        read_exact_at(file, &mut bytes, row_offset(rows.start))?;
        let (numbers, _) = bytes.as_chunks();
        let (pairs, _) = numbers.as_chunks();
        let run = |&[start, offset]: &[[u8; 8]; 2]| Run {
            start: u64::from_le_bytes(start),
            offset: u64::from_le_bytes(offset),
        };
        self.runs = pairs.iter().map(run).collect();
        Ok(())
    }
}

fn read_numbers<const N: usize>(file: &File, offset: u64) -> io::Result<[u64; N]> {
    let mut numbers = [[0; 8]; N];
    read_exact_at(file, numbers.as_flattened_mut(), offset)?;
    Ok(numbers.map(u64::from_le_bytes))
}

/// Reads at an offset that came from a file or a peer.
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    if i64::try_from(offset.saturating_add(buffer.len() as u64)).is_err() {
        return Err(bad_index());
    }
    file.read_exact_at(buffer, offset)
}

fn bad_index() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "its index does not lead to its batches",
    )
}

/// [`Error::os`], with a remedy for each resource that mailboxes can use up.
pub(super) fn disk_error(doing: impl fmt::Display, cause: io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::ENOSPC) => {
            "the disk is full; free space or put the mailbox directory on a larger one"
        }
        Some(libc::EDQUOT) => "the disk quota is used up; raise it or move the mailbox directory",
        Some(libc::EFBIG) => "the file size limit is reached; raise `ulimit -f` or add producers",
        Some(libc::EMFILE) => "the process has no descriptor left; raise `ulimit -n`",
        _ => return Error::os(doing, cause),
    };
    error!(Full, "cannot {doing}: {cause}: {remedy}").caused_by(cause)
}

/// Logs a failure to remove `path`, unless that is gone already.
pub(super) fn log_failed_removal(path: &Path, cause: &io::Error) {
    if cause.kind() != io::ErrorKind::NotFound {
        tracing::warn!(path = %path.display(), %cause, "cannot remove mailboxes");
    }
}

/// Says that a file has failed a check.
pub(super) fn damaged(file: FileId, how: impl fmt::Display) -> Error {
    error!(
        Damaged,
        "{file} is damaged: {how}; check the mailbox directory's disk and rerun the query"
    )
}

/// Explains a failure to open or read a file.
pub(super) fn read_error(file: FileId, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => damaged(file, "it is truncated"),
        io::ErrorKind::InvalidData => damaged(file, cause),
        _ => disk_error(format_args!("read {file}"), cause),
    }
}
