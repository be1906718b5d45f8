//! What a task has to read from one stage, worked out from the coordinator's records.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use prost::Message;

use super::handle::Handle;
use super::id::{BROADCAST, OutputId, PartitionId};
use super::records::{Inputs, Piece, Source, Sources};
use crate::error::error;
use crate::{Error, Result};

/// What one producer wrote for one partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mailbox {
    /// As the round that wrote it numbered its stages.
    pub(super) id: PartitionId,
    pub(super) ticket: u64,
    /// A position in the round's addresses.
    pub(super) host: u32,
    pub(super) stored: Stored,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Stored {
    /// A file of its own, with this length.
    V1 { len: u64 },
    /// The producer's broadcast, and then the partition's own batches. At least one is there.
    V2 { pieces: [Option<Piece>; 2] },
}

impl Mailbox {
    /// Its length in format 1.
    pub(super) fn size(&self) -> u64 {
        match &self.stored {
            Stored::V1 { len } => *len,
            Stored::V2 { pieces } => Piece::v1_len(pieces.iter().flatten()),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.size() == Piece::EMPTY_V1_LEN
    }

    /// Its pieces in the order of reading. Format 1 has none.
    pub(super) fn pieces(&self) -> impl Iterator<Item = Piece> + use<> {
        let pieces = match self.stored {
            Stored::V1 { .. } => [None, None],
            Stored::V2 { pieces } => pieces,
        };
        pieces.into_iter().flatten()
    }
}

/// Which partitions of which producers a task reads, and where those that hold something are.
#[derive(Debug)]
pub(super) struct Catalog {
    pub(super) partitions: Range<u32>,
    /// Consecutive producers and their host, in ascending order.
    pub(super) producers: Vec<(Range<u32>, u32)>,
    /// In ascending order of producer and then partition. Only a task of format 1 has empty ones.
    pub(super) mailboxes: Vec<Mailbox>,
}

impl Catalog {
    /// Empty ones included.
    pub(super) fn partition_count(&self) -> usize {
        let producers: usize = self.producers.iter().map(|(run, _)| run.len()).sum();
        producers.saturating_mul(self.partitions.len())
    }

    /// For a task of format 1, in the round with `ticket`.
    pub(super) fn from_handles(handles: &[u8], ticket: u64, from: u32) -> Result<Self> {
        let mut handles = Handle::decode_all(handles).ok_or_else(damaged_list)?;
        handles.retain(|handle| handle.id.from == from);
        handles.sort_by_key(|handle| handle.id);
        let partition = handles.first().ok_or_else(|| no_edge(from))?.id.partition;

        let only = |number: u32| number..number.saturating_add(1);
        let place = |handle: &Handle| (only(handle.id.producer), handle.host);
        let mailbox = |handle: &Handle| Mailbox {
            id: handle.id,
            ticket,
            host: handle.host,
            stored: Stored::V1 { len: handle.len },
        };
        Ok(Self {
            partitions: only(partition),
            producers: handles.iter().map(place).collect(),
            mailboxes: handles.iter().map(mailbox).collect(),
        })
    }

    /// For a task of format 2, in the stage `consumer`.
    pub(super) fn from_records(
        inputs: &[u8],
        sources: &SourceTable,
        consumer: u32,
        from: u32,
    ) -> Result<Self> {
        let mut inputs = Inputs::decode(inputs).map_err(|_| damaged_list())?.stages;
        inputs.retain(|input| input.stage == from);
        let input = match &inputs[..] {
            [] => return Err(no_edge(from)),
            [input] => input,
            _ => return Err(damaged_list()),
        };
        let producers = input.producers.range();
        let partitions = input.partitions.range();
        let sources = sources.of_edge(from, consumer)?;

        // Each piece comes with its place: producer, partition, and broadcasts first.
        let mut pieces = Vec::new();
        for piece in Piece::unpack(&input.pieces).ok_or_else(damaged_list)? {
            if !producers.contains(&piece.producer) || !partitions.contains(&piece.partition) {
                return Err(damaged_list());
            }
            pieces.push(((piece.producer, piece.partition, OWN), piece));
        }
        for piece in &sources.broadcasts {
            if producers.contains(&piece.producer) && !partitions.is_empty() {
                pieces.push(((piece.producer, partitions.start, SHARED), *piece));
            }
        }
        pieces.sort_by_key(|(place, _)| *place);

        let is_same_mailbox =
            |(a, _): &(Place, Piece), (b, _): &(Place, Piece)| (a.0, a.1) == (b.0, b.1);
        let mailboxes = pieces
            .chunk_by(is_same_mailbox)
            .map(|pieces| sources.mailbox(pieces).ok_or_else(damaged_list))
            .collect::<Result<_>>()?;

        let within_input = |run: &Source| {
            let start = run.producers.start.max(producers.start);
            (start..run.producers.end.min(producers.end), run.host)
        };
        Ok(Self {
            partitions,
            producers: sources.runs.iter().map(within_input).collect(),
            mailboxes,
        })
    }
}

/// A producer, a partition, and [`SHARED`] or [`OWN`].
type Place = (u32, u32, usize);
const SHARED: usize = 0;
const OWN: usize = 1;

/// An encoded [`Sources`], decoded on first use. The tasks that a worker runs for one group share
/// it, as it can be as long as the stages before are wide.
#[derive(Debug)]
pub(crate) struct SourceTable {
    encoded: Vec<u8>,
    /// By the producers' stage and the consumers'. `None` if the bytes are malformed.
    edges: OnceLock<Option<HashMap<(u32, u32), EdgeSources>>>,
}

#[derive(Debug, Default)]
struct EdgeSources {
    /// In ascending order of producer, without overlap.
    runs: Vec<Source>,
    broadcasts: Vec<Piece>,
}

impl SourceTable {
    pub(crate) fn new(encoded: Vec<u8>) -> Self {
        Self {
            encoded,
            edges: OnceLock::new(),
        }
    }

    pub(crate) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    fn of_edge(&self, from: u32, consumer: u32) -> Result<&EdgeSources> {
        static NONE: EdgeSources = EdgeSources {
            runs: Vec::new(),
            broadcasts: Vec::new(),
        };
        let edges = self.edges.get_or_init(|| decode_edges(&self.encoded));
        let edges = edges.as_ref().ok_or_else(damaged_list)?;
        Ok(edges.get(&(from, consumer)).unwrap_or(&NONE))
    }
}

fn decode_edges(encoded: &[u8]) -> Option<HashMap<(u32, u32), EdgeSources>> {
    let mut edges = HashMap::<_, EdgeSources>::new();
    for run in Sources::decode(encoded).ok()?.runs {
        let edge = edges.entry((run.stage, run.consumer)).or_default();
        let previous_end = edge.runs.last().map_or(0, |last| last.producers.end);
        if run.producers.start < previous_end || run.producers.end < run.producers.start {
            return None;
        }

        for piece in Piece::unpack(&run.broadcasts)? {
            if piece.partition != BROADCAST || !run.producers.range().contains(&piece.producer) {
                return None;
            }
            edge.broadcasts.push(piece);
        }
        edge.runs.push(run);
    }
    Some(edges)
}

impl EdgeSources {
    /// Joins the pieces of one producer and partition. `None` if the records disagree.
    fn mailbox(&self, placed: &[(Place, Piece)]) -> Option<Mailbox> {
        let ((producer, partition, _), _) = *placed.first()?;
        let position = self
            .runs
            .partition_point(|run| run.producers.end <= producer);
        let run = self.runs.get(position)?;
        if producer < run.producers.start {
            return None;
        }

        let mut pieces = [None, None];
        for &((_, _, slot), piece) in placed {
            if pieces[slot].is_some() {
                return None;
            }
            pieces[slot] = Some(piece);
        }
        let stored = match (run.is_v1, pieces) {
            (false, pieces) => Stored::V2 { pieces },
            (true, [None, Some(piece)]) => Stored::V1 {
                len: Piece::v1_len([&piece]),
            },
            (true, _) => return None,
        };

        let output = OutputId {
            from: run.from,
            producer,
            to: run.to,
        };
        Some(Mailbox {
            id: output.partition(partition),
            ticket: run.ticket,
            host: run.host,
            stored,
        })
    }
}

pub(super) fn damaged_list() -> Error {
    error!(Damaged, "the round's list of mailboxes is damaged")
}

fn no_edge(from: u32) -> Error {
    error!(
        InvalidInput,
        "no materialized edge leads from stage {from} to this task's; name a stage that feeds it"
    )
}
