//! What producers, the coordinator and consumers tell each other about mailboxes.
//!
//! A producer's success carries its [`Commits`]. The coordinator gives each consumer its [`Inputs`],
//! and each host the [`PieceList`]s that several consumers share. Only partitions that hold
//! something are listed, so the cost follows the tasks and the data, and not the pairs of tasks.
//!
//! All but [`Locations`] are protobuf messages, specified in `proto/plancast.proto`.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::error;
use crate::{Error, Result};

/// The partition number of the batches that every consumer reads, before those of its own.
pub(crate) const BROADCAST: u32 = u32::MAX;

/// One partition of one producer's output, which has at least one batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) partition: u32,
    /// Lets a reader find it in the producer's file. It means nothing to anyone else.
    pub(crate) locator: u64,
    pub(crate) batches: u64,
    /// The sum of its batches' lengths.
    pub(crate) bytes: u64,
}

impl Piece {
    /// Four numbers for each piece. Protobuf packs them into a few bytes.
    pub(crate) fn pack<'a>(pieces: impl IntoIterator<Item = &'a Self>) -> Vec<u64> {
        pieces.into_iter().flat_map(|it| it.to_row()).collect()
    }

    /// The inverse of [`Self::pack`], or `None` if `numbers` are malformed.
    pub(crate) fn unpack(numbers: &[u64]) -> Option<Vec<Self>> {
        let (rows, []) = numbers.as_chunks() else {
            return None;
        };
        rows.iter().copied().map(Self::from_row).collect()
    }

    fn to_row(self) -> [u64; 4] {
        [
            self.partition.into(),
            self.locator,
            self.batches,
            self.bytes,
        ]
    }

    fn from_row([partition, locator, batches, bytes]: [u64; 4]) -> Option<Self> {
        Some(Self {
            partition: partition.try_into().ok()?,
            locator,
            batches,
            bytes,
        })
    }
}

/// A piece, and the file that it is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Listed {
    /// A position in its list's sources.
    pub(crate) source: u32,
    pub(crate) producer: u32,
    pub(crate) attempt: u32,
    pub(crate) piece: Piece,
}

impl Listed {
    /// Seven numbers for each piece.
    pub(crate) fn pack<'a>(pieces: impl IntoIterator<Item = &'a Self>) -> Vec<u64> {
        let row = |it: &Self| {
            let file = [it.source, it.producer, it.attempt].map(u64::from);
            file.into_iter().chain(it.piece.to_row())
        };
        pieces.into_iter().flat_map(row).collect()
    }

    /// The inverse of [`Self::pack`], or `None` if `numbers` are malformed.
    pub(crate) fn unpack(numbers: &[u64]) -> Option<Vec<Self>> {
        let (rows, []) = numbers.as_chunks() else {
            return None;
        };
        let listed = |&[source, producer, attempt, piece @ ..]: &[u64; 7]| {
            Some(Self {
                source: source.try_into().ok()?,
                producer: producer.try_into().ok()?,
                attempt: attempt.try_into().ok()?,
                piece: Piece::from_row(piece)?,
            })
        };
        rows.iter().map(listed).collect()
    }
}

/// Everything that one task has committed.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Commits {
    #[prost(message, repeated, tag = "1")]
    pub(crate) outputs: Vec<Commit>,
}

/// One task's output to one stage.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Commit {
    #[prost(uint32, tag = "1")]
    pub(crate) to: u32,
    /// [Packed](Piece::pack), in ascending order of partition. So a broadcast comes last.
    #[prost(uint64, repeated, tag = "2")]
    pub(crate) pieces: Vec<u64>,
    /// Equal for two outputs whose partitions have the same batches in the same order.
    #[prost(fixed64, tag = "3")]
    pub(crate) digest: u64,
}

/// What one task reads.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Inputs {
    #[prost(message, repeated, tag = "1")]
    pub(crate) stages: Vec<Input>,
    /// The lists that this task shares with no other.
    #[prost(message, repeated, tag = "2")]
    pub(crate) lists: Vec<PieceList>,
}

/// What one task reads from one stage: the pieces of its lists that lie within these spans. A
/// producer's broadcast belongs to the first of the partitions.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Input {
    #[prost(uint32, tag = "1")]
    pub(crate) stage: u32,
    #[prost(message, required, tag = "2")]
    pub(crate) producers: Span,
    #[prost(message, required, tag = "3")]
    pub(crate) partitions: Span,
}

/// Some pieces of one stage's outputs.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PieceList {
    /// The stage that consumers ask for.
    #[prost(uint32, tag = "1")]
    pub(crate) stage: u32,
    /// If a task's own list has none, it has those of the stage's shared list that has no pieces.
    #[prost(message, repeated, tag = "2")]
    pub(crate) sources: Vec<Source>,
    /// [Packed](Listed::pack), in ascending order of producer and then partition.
    #[prost(uint64, repeated, tag = "3")]
    pub(crate) pieces: Vec<u64>,
}

/// The files of one edge in one directory.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Source {
    /// Where consumers on other hosts reach the writer.
    #[prost(string, tag = "1")]
    pub(crate) address: String,
    /// The writer's instance.
    #[prost(fixed64, tag = "2")]
    pub(crate) writer: u64,
    /// That of the round that wrote them, which for kept outputs is an earlier one.
    #[prost(fixed64, tag = "3")]
    pub(crate) ticket: u64,
    /// The edge that they were written for, as that round's plan numbered its stages.
    #[prost(uint32, tag = "4")]
    pub(crate) from: u32,
    #[prost(uint32, tag = "5")]
    pub(crate) to: u32,
}

/// A half-open range.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Span {
    #[prost(uint32, tag = "1")]
    pub(crate) start: u32,
    #[prost(uint32, tag = "2")]
    pub(crate) end: u32,
}

impl Span {
    pub(crate) fn range(self) -> Range<u32> {
        self.start..self.end
    }
}

impl From<Range<u32>> for Span {
    fn from(Range { start, end }: Range<u32>) -> Self {
        Self { start, end }
    }
}

/// What a writer tells its workers about a round's mailboxes.
#[derive(Clone, Debug)]
pub(crate) struct Locations {
    /// Random, and known only to the query's own processes. It names their directory, and lets them
    /// fetch.
    pub(crate) ticket: u64,
    /// The most that one task may write.
    pub(crate) quota: u64,
    /// The instance of this host's writer. In the coordinator, which is on no host, it is 0.
    pub(crate) writer: u64,
    /// How long a fetch bears a host's silence: the coordinator's own `peer_timeout`.
    pub(crate) peer_timeout: Duration,
    /// The round's directory. Those of other rounds are beside it.
    pub(crate) dir: PathBuf,
}

impl Locations {
    /// Four `u64`, and then the directory.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let timeout_ms = self.peer_timeout.as_millis().try_into().unwrap_or(u64::MAX);
        let numbers = [self.ticket, self.quota, self.writer, timeout_ms].map(u64::to_le_bytes);
        [numbers.as_flattened(), self.dir.as_os_str().as_bytes()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let (numbers, dir) = bytes.split_first_chunk::<32>().ok_or_else(damaged_list)?;
        let [ticket, quota, writer, timeout_ms] =
            std::array::from_fn(|i| u64::from_le_bytes(numbers.as_chunks().0[i]));
        Ok(Self {
            ticket,
            quota,
            writer,
            peer_timeout: Duration::from_millis(timeout_ms),
            dir: OsStr::from_bytes(dir).into(),
        })
    }
}

pub(super) fn damaged_list() -> Error {
    error!(Damaged, "the round's list of mailboxes is damaged")
}
