//! What surrounds the runs in a file, and how it leads to a piece's bytes.
//!
//! ```text
//! header      the identity of the broadcast partition
//! runs
//! run lists   for each piece of several runs: their number, then a row for each and one to end
//! directory   a row for each piece, in ascending order of partition
//! trailer     the number of those rows
//! ```
//!
//! None of this has a checksum of its own. Damage to it leads to the wrong bytes, which fail the
//! batches' checksums, or to a wrong size, which differs from the one that was committed.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::Result;
use crate::mailbox::disk::{damaged, read_error};
use crate::mailbox::frames::{check_version, identity};
use crate::mailbox::id::{BROADCAST, OutputId};
use crate::mailbox::records::Piece;

pub(super) const VERSION: u32 = 2;

const HEADER_BYTES: u64 = 36;
const RUN_ROW_BYTES: u64 = 16;
const DIRECTORY_ROW_BYTES: u64 = 32;
const COUNT_BYTES: u64 = 8;

/// How many rows of a run list are read, and kept, at once.
const CACHED_RUNS: u64 = 64;

pub(super) fn header(id: OutputId, ticket: u64) -> [u8; HEADER_BYTES as usize] {
    identity(VERSION, id.partition(BROADCAST), ticket)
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

/// Builds all that follows the runs.
pub(super) struct IndexBuilder {
    /// Where in the file it will start.
    offset: u64,
    bytes: Vec<u8>,
}

impl IndexBuilder {
    pub(super) fn new(offset: u64) -> Self {
        Self {
            offset,
            bytes: Vec::new(),
        }
    }

    /// Notes the runs of a piece that is `len` bytes long, and returns its locator.
    pub(super) fn add_runs(&mut self, runs: &[Run], len: u64) -> u64 {
        if let [Run { offset, .. }] = *runs {
            return Locator::OnlyRun { offset }.encode();
        }

        let offset = self.offset + self.bytes.len() as u64;
        self.push([runs.len() as u64]);
        for run in runs {
            self.push([run.start, run.offset]);
        }
        self.push([len, 0]);
        Locator::RunList { offset }.encode()
    }

    /// `pieces` are in ascending order of partition.
    pub(super) fn finish(mut self, pieces: &[Piece]) -> Vec<u8> {
        for piece in pieces {
            let partition = piece.partition.into();
            self.push([partition, piece.locator, piece.batches, piece.bytes]);
        }
        self.push([pieces.len() as u64]);
        self.bytes
    }

    fn push<const N: usize>(&mut self, numbers: [u64; N]) {
        self.bytes
            .extend_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
    }
}

/// A file's list of its pieces, for a reader that was not told where they are.
pub(super) struct Directory<'a> {
    file: &'a File,
    id: OutputId,
    offset: u64,
    rows: u64,
}

impl<'a> Directory<'a> {
    pub(super) fn open(file: &'a File, id: OutputId, ticket: u64) -> Result<Self> {
        let failed = |cause| read_error(id, cause);

        let mut found = [0; HEADER_BYTES as usize];
        file.read_exact_at(&mut found, 0).map_err(failed)?;
        check_version(id, std::array::from_fn(|i| found[i]), VERSION)?;
        if found != header(id, ticket) {
            return Err(damaged(id, "its header names another output or query"));
        }

        let file_len = file.metadata().map_err(failed)?.len();
        let trailer_offset = file_len.saturating_sub(COUNT_BYTES);
        let [rows] = read_numbers(file, trailer_offset).map_err(failed)?;
        let offset = trailer_offset
            .checked_sub(rows.saturating_mul(DIRECTORY_ROW_BYTES))
            .ok_or_else(|| damaged(id, "it is truncated or altered: its directory does not fit"))?;
        Ok(Self {
            file,
            id,
            offset,
            rows,
        })
    }

    /// `None` if the partition is empty.
    pub(super) fn find(&self, partition: u32) -> Result<Option<Piece>> {
        let mut rows = 0..self.rows;
        while !rows.is_empty() {
            let middle = rows.start.midpoint(rows.end);
            let [found, locator, batches, bytes] =
                read_numbers(self.file, self.offset + middle * DIRECTORY_ROW_BYTES)
                    .map_err(|cause| read_error(self.id, cause))?;

            match found.cmp(&partition.into()) {
                std::cmp::Ordering::Less => rows.start = middle + 1,
                std::cmp::Ordering::Greater => rows.end = middle,
                std::cmp::Ordering::Equal => {
                    return Ok(Some(Piece {
                        producer: self.id.producer,
                        partition,
                        locator,
                        batches,
                        bytes,
                    }));
                }
            }
        }
        Ok(None)
    }
}

/// Reads any part of one piece. It remembers a few runs, so that reading on needs no search.
#[derive(Debug)]
pub(in crate::mailbox) struct RunCursor {
    locator: u64,
    /// Consecutive rows of the piece's list. The last one only ends the one before.
    runs: Vec<Run>,
}

impl RunCursor {
    pub(in crate::mailbox) fn new(locator: u64) -> Self {
        Self {
            locator,
            runs: Vec::new(),
        }
    }

    /// Fills `buffer` with the piece's bytes from `position` on.
    pub(in crate::mailbox) fn read_exact_at(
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
    fn locate(&mut self, file: &File, position: u64) -> io::Result<(u64, u64)> {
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
