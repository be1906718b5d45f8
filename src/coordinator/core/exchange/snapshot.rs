//! An exchange's outputs at one moment, arranged for its consumers.

use std::ops::Range;
use std::sync::Arc;

use super::files::{Committed, EdgePath};
use crate::coordinator::core::peers::Peers;
use crate::coordinator::outcomes::PartitionSize;
use crate::mailbox::records::{Listed, Piece, PieceList, Source};

/// It never changes, and keeps its files. So every attempt of every consumer that is told of its
/// inputs from one snapshot reads the same copies.
#[derive(Debug)]
pub(crate) struct Snapshot {
    partitions: u32,
    /// Stands for all of its producers' digests.
    content: u64,
    /// By producer.
    outputs: Vec<Option<Arc<Committed>>>,
    /// The producers that have no output, in ascending order.
    missing: Vec<u32>,
    /// Each piece with its producer, by partition and then producer.
    pieces: Vec<(u32, Piece)>,
    /// Where the outputs are, in ascending order.
    directories: Vec<EdgePath>,
}

impl Snapshot {
    pub(super) fn new(partitions: u32, content: u64, outputs: Vec<Option<Arc<Committed>>>) -> Self {
        let mut missing = Vec::new();
        let mut pieces = Vec::new();
        for (producer, output) in (0..).zip(&outputs) {
            match output {
                Some(output) => pieces.extend(output.pieces.iter().map(|it| (producer, *it))),
                None => missing.push(producer),
            }
        }

        // The sort is stable, so each partition's producers stay in order.
        pieces.sort_by_key(|(_, piece)| piece.partition);
        let directories = directories_of(outputs.iter().flatten().map(|output| &**output));
        Self {
            directories,
            partitions,
            content,
            outputs,
            missing,
            pieces,
        }
    }

    pub(crate) fn content(&self) -> u64 {
        self.content
    }

    pub(crate) fn output(&self, producer: u32) -> Option<&Committed> {
        self.outputs.get(producer as usize)?.as_deref()
    }

    pub(crate) fn outputs(&self) -> impl Iterator<Item = &Committed> {
        self.outputs.iter().flatten().map(|output| &**output)
    }

    /// Those of `producers` that have no output.
    pub(crate) fn missing(&self, producers: &Range<u32>) -> &[u32] {
        let position = |producer| self.missing.partition_point(|other| *other < producer);
        &self.missing[position(producers.start)..position(producers.end)]
    }

    /// By partition, summed over the producers. A broadcast counts in each.
    pub(crate) fn sizes(&self) -> Vec<PartitionSize> {
        let mut broadcasts = PartitionSize::default();
        for piece in self.outputs().filter_map(|output| output.broadcast) {
            broadcasts.add(&piece);
        }

        let mut sizes = vec![broadcasts; self.partitions as usize];
        for (_, piece) in &self.pieces {
            sizes[piece.partition as usize].add(piece);
        }
        sizes
    }

    /// By producer, for one partition.
    pub(crate) fn sizes_of(&self, partition: u32) -> Vec<PartitionSize> {
        let mut sizes = vec![PartitionSize::default(); self.outputs.len()];
        let all = 0..self.outputs.len() as u32;
        let only = partition..partition + 1;
        let own = self.pieces_in(&only, &all);
        for (producer, piece) in own.chain(self.broadcasts()) {
            sizes[producer as usize].add(&piece);
        }
        sizes
    }

    /// Whether these producers have written, or may yet write, anything for these partitions alone.
    pub(crate) fn may_hold_rows(&self, partitions: &Range<u32>, producers: &Range<u32>) -> bool {
        !self.missing(producers).is_empty()
            || self.pieces_in(partitions, producers).next().is_some()
    }

    /// What these producers have written for these partitions, for a consumer that calls them
    /// `stage`. `None` if that is nothing.
    pub(crate) fn list(
        &self,
        stage: u32,
        partitions: &Range<u32>,
        producers: &Range<u32>,
        peers: &Peers,
    ) -> Option<PieceList> {
        self.locate(stage, self.sorted_pieces_in(partitions, producers), peers)
    }

    /// A list of all the sources and no piece, if it is worth sending to each host. Otherwise every
    /// consumer of a sparse shuffle would be told of more sources, the more hosts there are.
    pub(crate) fn source_list(&self, stage: u32, peers: &Peers) -> Option<PieceList> {
        // The consumers have about as many hosts as the producers, and are told of at most one
        // source for each piece.
        let count = self.directories.len();
        (count * count < self.pieces.len()).then(|| PieceList {
            stage,
            sources: sources_at(&self.directories, peers),
            pieces: Vec::new(),
        })
    }

    /// Like [`Self::list`], for a consumer that also gets the [`Self::source_list`].
    pub(crate) fn bare_list(
        &self,
        stage: u32,
        partitions: &Range<u32>,
        producers: &Range<u32>,
    ) -> Option<PieceList> {
        let pieces = self.sorted_pieces_in(partitions, producers);
        (!pieces.is_empty()).then(|| PieceList {
            stage,
            sources: Vec::new(),
            pieces: self.pack(&pieces, &self.directories),
        })
    }

    /// The producers' broadcasts, in the same way.
    pub(crate) fn broadcast_list(&self, stage: u32, peers: &Peers) -> Option<PieceList> {
        self.locate(stage, self.broadcasts().collect(), peers)
    }

    fn broadcasts(&self) -> impl Iterator<Item = (u32, Piece)> {
        let outputs = self.outputs();
        outputs.filter_map(|output| Some((output.producer, output.broadcast?)))
    }

    fn sorted_pieces_in(
        &self,
        partitions: &Range<u32>,
        producers: &Range<u32>,
    ) -> Vec<(u32, Piece)> {
        let mut pieces: Vec<_> = self.pieces_in(partitions, producers).collect();
        pieces.sort_by_key(|(producer, _)| *producer);
        pieces
    }

    fn pieces_in(
        &self,
        partitions: &Range<u32>,
        producers: &Range<u32>,
    ) -> impl Iterator<Item = (u32, Piece)> {
        // For one partition the search is exact, so splitting a skewed one costs no more than it holds.
        let position = |partition, producer| {
            let is_before =
                |(other, piece): &(u32, Piece)| (piece.partition, *other) < (partition, producer);
            self.pieces.partition_point(is_before)
        };
        let first = position(partitions.start, producers.start);
        let end = match partitions.clone().next_back() {
            Some(last) => position(last, producers.end),
            None => first,
        };

        let candidates = self.pieces[first..end].iter().copied();
        candidates.filter(|(producer, _)| producers.contains(producer))
    }

    /// A list of these pieces, which names only the directories that it needs.
    fn locate(&self, stage: u32, pieces: Vec<(u32, Piece)>, peers: &Peers) -> Option<PieceList> {
        let outputs = pieces
            .iter()
            .map(|(producer, _)| self.output_with_pieces(*producer));
        let directories = directories_of(outputs);
        (!pieces.is_empty()).then(|| PieceList {
            stage,
            sources: sources_at(&directories, peers),
            pieces: self.pack(&pieces, &directories),
        })
    }

    /// Adds to each piece its attempt, and the position of its directory among these.
    fn pack(&self, pieces: &[(u32, Piece)], directories: &[EdgePath]) -> Vec<u64> {
        let listed = |&(producer, piece): &(u32, Piece)| {
            let output = self.output_with_pieces(producer);
            let source = directories.binary_search(&output.files.path);
            Listed {
                source: source.expect("the caller has them all") as u32,
                producer,
                attempt: output.attempt,
                piece,
            }
        };
        Listed::pack(&Vec::from_iter(pieces.iter().map(listed)))
    }

    fn output_with_pieces(&self, producer: u32) -> &Committed {
        self.output(producer).expect("it has a piece")
    }
}

fn directories_of<'a>(outputs: impl Iterator<Item = &'a Committed>) -> Vec<EdgePath> {
    let mut directories: Vec<_> = outputs.map(|output| output.files.path).collect();
    directories.sort_unstable();
    directories.dedup();
    directories
}

fn sources_at(directories: &[EdgePath], peers: &Peers) -> Vec<Source> {
    let source = |path: &EdgePath| {
        let (address, writer) = peers.whereabouts(path.connection.host);
        Source {
            address,
            writer,
            ticket: path.ticket,
            from: path.from,
            to: path.to,
        }
    };
    directories.iter().map(source).collect()
}
