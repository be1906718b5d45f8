//! What the producers of each materialized edge have committed, and what each consumer reads of it.
//!
//! An exchange belongs to the query whose edge it is, until the consumers have ended, or else to the
//! engine's handle and every query that uses it. Its files go when its last user does.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::coordinator::host::Host;
use crate::coordinator::outcomes::PartitionSize;
use crate::mailbox::records::{BROADCAST, Listed, Piece, PieceList, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EdgeFiles {
    pub(super) ticket: u64,
    pub(super) from: u32,
    pub(super) to: u32,
}

pub(super) type ExchangeId = u64;

/// Where one producer's output is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub(super) host: Host,
    pub(super) edge: EdgeFiles,
    pub(super) writer: u64,
    pub(super) attempt: u32,
}

/// What one attempt of one producer committed.
#[derive(Debug)]
struct Output {
    location: Location,
    /// In ascending order of partition.
    pieces: Vec<Piece>,
    broadcast: Option<Piece>,
}

#[derive(Debug)]
pub(crate) struct Exchange {
    partitions: u32,
    /// By producer.
    outputs: Vec<Option<Output>>,
    /// Built when consumers start, and dropped when an output changes.
    index: Option<ConsumerIndex>,
    /// Every place where a producer may have written, whether or not it succeeded.
    files: BTreeSet<(Host, EdgeFiles)>,
    users: usize,
}

#[derive(Debug)]
struct ConsumerIndex {
    /// With their producers, by partition and then by producer.
    pieces: Vec<(u32, Piece)>,
    missing: Vec<u32>,
}

impl Exchange {
    pub(crate) fn producers(&self) -> u32 {
        self.outputs.len() as u32
    }

    pub(crate) fn partitions(&self) -> u32 {
        self.partitions
    }

    /// The producers that have no output, or have lost it.
    pub(crate) fn missing(&self) -> Vec<u32> {
        let outputs = (0..).zip(&self.outputs);
        outputs
            .filter(|(_, output)| output.is_none())
            .map(|(producer, _)| producer)
            .collect()
    }

    /// By partition, summed over the producers.
    pub(crate) fn sizes(&self) -> Vec<PartitionSize> {
        let mut broadcasts = PartitionSize::default();
        for piece in self
            .present()
            .filter_map(|output| output.broadcast.as_ref())
        {
            add(&mut broadcasts, piece);
        }

        let mut sizes = vec![broadcasts; self.partitions as usize];
        for piece in self.present().flat_map(|output| &output.pieces) {
            add(&mut sizes[piece.partition as usize], piece);
        }
        sizes
    }

    /// By producer, for one partition.
    pub(crate) fn sizes_of(&self, partition: u32) -> Vec<PartitionSize> {
        let size = |output: &Output| {
            let found = output
                .pieces
                .binary_search_by_key(&partition, |piece| piece.partition);
            let own = found.ok().map(|position| &output.pieces[position]);

            let mut size = PartitionSize::default();
            for piece in own.into_iter().chain(&output.broadcast) {
                add(&mut size, piece);
            }
            size
        };
        let outputs = self.outputs.iter();
        outputs
            .map(|output| output.as_ref().map(size).unwrap_or_default())
            .collect()
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = Host> {
        self.present().map(|output| output.location.host)
    }

    pub(super) fn expect_files(&mut self, host: Host, edge: EdgeFiles) {
        self.files.insert((host, edge));
    }

    /// Records a producer's output. False unless `pieces` are in range and in order.
    pub(super) fn commit(
        &mut self,
        producer: u32,
        location: Location,
        mut pieces: Vec<Piece>,
    ) -> bool {
        let broadcast = pieces.pop_if(|piece| piece.partition == BROADCAST);
        let is_sound = pieces.is_sorted_by(|a, b| a.partition < b.partition)
            && pieces
                .last()
                .is_none_or(|last| last.partition < self.partitions);
        if !is_sound {
            return false;
        }

        self.index = None;
        self.outputs[producer as usize] = Some(Output {
            location,
            pieces,
            broadcast,
        });
        true
    }

    /// What one task reads from `stage`, or else a producer whose output it lacks.
    pub(super) fn input(
        &mut self,
        stage: u32,
        partitions: Range<u32>,
        producers: Range<u32>,
        mut address: impl FnMut(Host) -> String,
    ) -> Result<PieceList, u32> {
        if self.index.is_none() {
            self.index = Some(self.build_index());
        }
        let index = self.index.as_ref().expect("it has just been built");

        let first_missing = index.missing.partition_point(|it| *it < producers.start);
        if let Some(&producer) = index.missing.get(first_missing)
            && producer < producers.end
        {
            return Err(producer);
        }

        let position = |partition| {
            index
                .pieces
                .partition_point(|it| it.1.partition < partition)
        };
        let own = &index.pieces[position(partitions.start)..position(partitions.end)];
        let candidates = own.iter().chain(&index.pieces[position(BROADCAST)..]);

        let mut sources = Vec::new();
        let mut positions = BTreeMap::new();
        let mut pieces = Vec::new();
        for &(producer, piece) in candidates.filter(|it| producers.contains(&it.0)) {
            let output = self.outputs[producer as usize].as_ref();
            let at = output.expect("it has a piece").location;
            let source = *positions.entry((at.host, at.edge)).or_insert_with(|| {
                sources.push(Source {
                    address: address(at.host),
                    writer: at.writer,
                    ticket: at.edge.ticket,
                    from: at.edge.from,
                    to: at.edge.to,
                });
                sources.len() as u32 - 1
            });
            pieces.push(Listed {
                source,
                producer,
                attempt: at.attempt,
                piece,
            });
        }
        pieces.sort_by_key(|it| it.producer);

        Ok(PieceList {
            stage,
            sources,
            pieces: Listed::pack(&pieces),
        })
    }

    fn build_index(&self) -> ConsumerIndex {
        let mut pieces = Vec::new();
        for (producer, output) in (0..).zip(&self.outputs) {
            let all = output
                .iter()
                .flat_map(|it| it.pieces.iter().chain(&it.broadcast));
            pieces.extend(all.map(|piece| (producer, *piece)));
        }
        pieces.sort_by_key(|(_, piece)| piece.partition);
        ConsumerIndex {
            pieces,
            missing: self.missing(),
        }
    }

    fn present(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().flatten()
    }
}

/// The sizes come from workers, so they may be anything.
fn add(size: &mut PartitionSize, piece: &Piece) {
    size.bytes = size.bytes.saturating_add(piece.bytes);
    size.batches = size.batches.saturating_add(piece.batches);
}

#[derive(Debug, Default)]
pub(super) struct Exchanges(BTreeMap<ExchangeId, Exchange>);

impl Exchanges {
    /// Makes an exchange with one user.
    pub(super) fn create(&mut self, id: ExchangeId, producers: u32, partitions: u32) {
        let exchange = Exchange {
            partitions,
            outputs: (0..producers).map(|_| None).collect(),
            index: None,
            files: BTreeSet::new(),
            users: 1,
        };
        self.0.insert(id, exchange);
    }

    pub(super) fn find(&self, id: ExchangeId) -> Option<&Exchange> {
        self.0.get(&id)
    }

    /// An exchange that the caller is a user of.
    pub(super) fn get(&mut self, id: ExchangeId) -> &mut Exchange {
        self.0
            .get_mut(&id)
            .expect("an exchange stays while it has a user")
    }

    pub(super) fn add_user(&mut self, id: ExchangeId) {
        self.get(id).users += 1;
    }

    /// Returns the files to discard, if that was the last user.
    pub(super) fn remove_user(&mut self, id: ExchangeId) -> BTreeSet<(Host, EdgeFiles)> {
        let exchange = self.get(id);
        exchange.users -= 1;
        if exchange.users != 0 {
            return BTreeSet::new();
        }

        let files = std::mem::take(&mut exchange.files);
        self.0.remove(&id);
        files
    }

    /// A writer removes a coordinator's files when their connection ends.
    pub(super) fn on_host_lost(&mut self, host: Host) {
        for exchange in self.0.values_mut() {
            exchange.files.retain(|(other, _)| *other != host);
            for output in &mut exchange.outputs {
                if output.as_ref().is_some_and(|it| it.location.host == host) {
                    *output = None;
                    exchange.index = None;
                }
            }
        }
    }
}
