//! What producers, the coordinator and consumers tell each other about mailboxes of format 2.
//!
//! A producer's success carries its [`Commits`]. The coordinator gives each host the [`Sources`] of
//! a group once, and each consumer the [`Inputs`] that are its own. Only partitions that hold
//! something are listed, so the cost follows the tasks and the data, and not the pairs of tasks.
//!
//! They are protobuf messages, specified in `proto/plancast.proto`.

use std::ops::Range;

use super::handle::Handle;
pub(crate) use super::id::BROADCAST;
use super::id::PartitionId;

/// What a stream of format 1 takes beside its batches, and what it takes for each.
const V1_STREAM_OVERHEAD: u64 = 64;
const V1_BATCH_OVERHEAD: u64 = 12;

/// One partition of one producer's output, which has at least one batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) producer: u32,
    pub(crate) partition: u32,
    /// Lets a reader find it in the producer's file. It means nothing to anyone else.
    pub(crate) locator: u64,
    pub(crate) batches: u64,
    /// The sum of its batches' lengths.
    pub(crate) bytes: u64,
}

impl Piece {
    /// The length of a stream of format 1 that holds no batch.
    pub(crate) const EMPTY_V1_LEN: u64 = V1_STREAM_OVERHEAD;

    /// The length of its batches and their frames.
    pub(crate) fn stored_len(&self) -> u64 {
        self.batches
            .saturating_mul(V1_BATCH_OVERHEAD)
            .saturating_add(self.bytes)
    }

    /// What a file of format 1 holds, or `None` if that is nothing. A handle does not tell batches
    /// from their frames, so it all counts as bytes.
    pub(crate) fn from_handle(handle: &Handle) -> Option<Self> {
        (handle.len != V1_STREAM_OVERHEAD).then(|| Self {
            producer: handle.id.producer,
            partition: handle.id.partition,
            locator: 0,
            batches: 0,
            bytes: handle.len.saturating_sub(V1_STREAM_OVERHEAD),
        })
    }

    /// The length of the stream of format 1 that holds these pieces.
    pub(crate) fn v1_len<'a>(pieces: impl IntoIterator<Item = &'a Self>) -> u64 {
        pieces.into_iter().fold(V1_STREAM_OVERHEAD, |len, piece| {
            len.saturating_add(piece.batches.saturating_mul(V1_BATCH_OVERHEAD))
                .saturating_add(piece.bytes)
        })
    }

    /// Five numbers for each piece. Protobuf packs them into a few bytes.
    pub(crate) fn pack<'a>(pieces: impl IntoIterator<Item = &'a Self>) -> Vec<u64> {
        let numbers = |piece: &Self| {
            [
                piece.producer.into(),
                piece.partition.into(),
                piece.locator,
                piece.batches,
                piece.bytes,
            ]
        };
        pieces.into_iter().flat_map(numbers).collect()
    }

    /// The inverse of [`Self::pack`], or `None` if `numbers` are malformed.
    pub(crate) fn unpack(numbers: &[u64]) -> Option<Vec<Self>> {
        let (rows, []) = numbers.as_chunks() else {
            return None;
        };
        let piece = |&[producer, partition, locator, batches, bytes]: &[u64; 5]| {
            Some(Self {
                producer: producer.try_into().ok()?,
                partition: partition.try_into().ok()?,
                locator,
                batches,
                bytes,
            })
        };
        rows.iter().map(piece).collect()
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
}

/// Where the producers are whose outputs some stages read.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Sources {
    /// Those of one consumer and stage are adjacent, in ascending order of producer.
    #[prost(message, repeated, tag = "1")]
    pub(crate) runs: Vec<Source>,
}

/// Consecutive producers whose files are in one directory.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Source {
    /// The stage that reads them.
    #[prost(uint32, tag = "1")]
    pub(crate) consumer: u32,
    /// The stage that its tasks ask for.
    #[prost(uint32, tag = "2")]
    pub(crate) stage: u32,
    #[prost(message, required, tag = "3")]
    pub(crate) producers: Span,
    /// A position in the round's addresses.
    #[prost(uint32, tag = "4")]
    pub(crate) host: u32,
    /// That of the round that wrote them, which for kept outputs is an earlier one.
    #[prost(fixed64, tag = "5")]
    pub(crate) ticket: u64,
    /// The edge that they were written for, as that round's plan numbered its stages.
    #[prost(uint32, tag = "6")]
    pub(crate) from: u32,
    #[prost(uint32, tag = "7")]
    pub(crate) to: u32,
    /// Older workers wrote them, in format 1.
    #[prost(bool, tag = "8")]
    pub(crate) is_v1: bool,
    /// Their broadcasts, [packed](Piece::pack), in ascending order of producer.
    #[prost(uint64, repeated, tag = "9")]
    pub(crate) broadcasts: Vec<u64>,
}

/// What one task reads.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Inputs {
    #[prost(message, repeated, tag = "1")]
    pub(crate) stages: Vec<Input>,
}

/// What one task reads from one stage: some partitions of some producers. A producer's broadcast
/// belongs to the first of those partitions.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Input {
    #[prost(uint32, tag = "1")]
    pub(crate) stage: u32,
    #[prost(message, required, tag = "2")]
    pub(crate) producers: Span,
    #[prost(message, required, tag = "3")]
    pub(crate) partitions: Span,
    /// [Packed](Piece::pack), in ascending order of producer and then partition.
    #[prost(uint64, repeated, tag = "4")]
    pub(crate) pieces: Vec<u64>,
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

impl Inputs {
    /// The most handles that a consumer of format 1 is given. They fill a control message.
    const MAX_HANDLES: usize = 1 << 20;

    /// The same inputs as handles of format 1, for the task `index` of `consumer` in the round with
    /// `ticket`. Each comes with whether it exists as a file of that format.
    ///
    /// `None` if handles cannot express them, as for the outputs of an earlier round.
    pub(crate) fn to_handles(
        &self,
        sources: &Sources,
        ticket: u64,
        consumer: u32,
        index: u32,
    ) -> Option<Vec<(Handle, bool)>> {
        let mut handles = Vec::new();
        for input in &self.stages {
            if input.partitions.range() != (index..index.checked_add(1)?) {
                return None;
            }
            let pieces = Piece::unpack(&input.pieces)?;

            let is_wanted = |run: &&Source| run.consumer == consumer && run.stage == input.stage;
            for run in sources.runs.iter().filter(is_wanted) {
                let is_of_this_round =
                    run.ticket == ticket && run.from == input.stage && run.to == consumer;
                let count = handles.len() + run.producers.range().len();
                if !is_of_this_round || count > Self::MAX_HANDLES {
                    return None;
                }
                let broadcasts = Piece::unpack(&run.broadcasts)?;

                for producer in run.producers.range() {
                    if !input.producers.range().contains(&producer) {
                        return None;
                    }
                    let held = [&broadcasts, &pieces].map(|all| piece_of(all, producer));
                    let handle = Handle {
                        id: PartitionId {
                            from: run.from,
                            producer,
                            to: run.to,
                            partition: index,
                        },
                        host: run.host,
                        len: Piece::v1_len(held.into_iter().flatten()),
                    };
                    handles.push((handle, run.is_v1));
                }
            }
        }
        Some(handles)
    }
}

/// `pieces` are in ascending order of producer.
fn piece_of(pieces: &[Piece], producer: u32) -> Option<&Piece> {
    let position = pieces.binary_search_by_key(&producer, |piece| piece.producer);
    pieces.get(position.ok()?)
}
