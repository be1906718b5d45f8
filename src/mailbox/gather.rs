//! Reads all of an input, from several hosts at once.
//!
//! Each remote host is a lane, in which its pieces are read in order. Lanes take turns, and one
//! whose bytes have not arrived loses its turn, so a slow host holds up no other.

use std::collections::{BTreeMap, VecDeque};

use super::batches::{BatchBuffer, BatchSource};
use super::catalog::Stored;
use super::opener::Opener;
use super::records::Piece;
use super::remote::{Chunk, PieceKey, RemotePiece, keyed_pieces};
use super::v2::PieceReader;
use crate::Result;

/// How many lanes are read at once.
const MAX_ACTIVE_LANES: usize = 16;
/// How much a lane may yield in one turn.
const TURN_BYTES: usize = 256 << 10;
/// What a batch costs beside its bytes, counted in bytes.
const BATCH_COST_BYTES: usize = 256;

pub(super) struct Gather {
    opener: Opener,
    /// It is the first one's turn.
    active: VecDeque<Lane>,
    waiting: VecDeque<Lane>,
    turn_bytes: usize,
}

enum Lane {
    /// The pieces of format 2 on one other host.
    Remote {
        current: Option<(PieceKey, PieceReader<RemotePiece>)>,
        later: VecDeque<(PieceKey, Piece)>,
    },
    /// The mailboxes that are simply opened in turn: local ones, and those of format 1.
    Sequential {
        current: Option<(usize, BatchSource)>,
        later: VecDeque<usize>,
    },
}

enum Progress {
    Batch,
    NotArrived,
    Ended,
}

impl Gather {
    /// Does no I/O.
    pub(super) fn new(opener: Opener) -> Self {
        let catalog = &opener.input.catalog;
        let mut sequential = VecDeque::new();
        let mut by_host = BTreeMap::<_, VecDeque<_>>::new();
        for (position, mailbox) in catalog.mailboxes.iter().enumerate() {
            match mailbox.stored {
                Stored::V2 { .. } if !opener.is_local(mailbox) => {
                    let pieces = by_host.entry(mailbox.host).or_default();
                    pieces.extend(keyed_pieces(position, mailbox));
                }
                _ if mailbox.is_empty() => {}
                _ => sequential.push_back(position),
            }
        }

        let remote = |later| Lane::Remote {
            current: None,
            later,
        };
        let mut waiting: VecDeque<_> = by_host.into_values().map(remote).collect();

        // The consumers of a stage begin with different hosts, to spread the load.
        if !waiting.is_empty() {
            waiting.rotate_left(catalog.partitions.start as usize % waiting.len());
        }
        waiting.push_front(Lane::Sequential {
            current: None,
            later: sequential,
        });

        Self {
            opener,
            active: VecDeque::new(),
            waiting,
            turn_bytes: 0,
        }
    }

    /// Replaces `batch` with the next one from any lane, or returns false at the end.
    pub(super) fn next(&mut self, batch: &mut BatchBuffer) -> Result<bool> {
        let mut lanes_not_arrived = 0;
        loop {
            self.activate_lanes()?;
            if self.turn_bytes >= TURN_BYTES {
                self.end_turn();
            }
            let Some(lane) = self.active.front_mut() else {
                return Ok(false);
            };

            match lane.next(&self.opener, batch)? {
                Progress::Batch => {
                    self.turn_bytes += batch.bytes.len() + BATCH_COST_BYTES;
                    return Ok(true);
                }
                Progress::NotArrived => {
                    lanes_not_arrived += 1;
                    self.end_turn();
                }
                Progress::Ended => {
                    self.active.pop_front();
                    self.turn_bytes = 0;
                    lanes_not_arrived = 0;
                }
            }

            if lanes_not_arrived > 0 && lanes_not_arrived >= self.active.len() {
                lanes_not_arrived = 0;
                self.opener.stop.check()?;
                let chunks: Vec<_> = self.active.iter().filter_map(Lane::next_chunk).collect();
                Chunk::wait_briefly(&chunks);
            }
        }
    }

    /// A remote lane asks its host at once, so that all of them send while the first is read.
    fn activate_lanes(&mut self) -> Result<()> {
        while self.active.len() < MAX_ACTIVE_LANES
            && let Some(mut lane) = self.waiting.pop_front()
        {
            if let Lane::Remote { current, later } = &mut lane {
                *current = start_next(&self.opener, later)?;
            }
            self.active.push_back(lane);
        }
        Ok(())
    }

    fn end_turn(&mut self) {
        self.turn_bytes = 0;
        if !self.active.is_empty() {
            self.active.rotate_left(1);
        }
    }
}

impl Lane {
    fn next(&mut self, opener: &Opener, batch: &mut BatchBuffer) -> Result<Progress> {
        match self {
            Self::Remote { current, later } => {
                while let Some((key, reader)) = current {
                    let has_arrived = reader.source().next_chunk().is_none_or(Chunk::poll);
                    if !has_arrived {
                        return Ok(Progress::NotArrived);
                    }
                    if reader.next(&mut batch.bytes)? {
                        batch.mailbox = key.mailbox;
                        return Ok(Progress::Batch);
                    }

                    // The old piece gives up its share of the window before the new one takes one.
                    *current = None;
                    *current = start_next(opener, later)?;
                }
                Ok(Progress::Ended)
            }
            Self::Sequential { current, later } => loop {
                if let Some((position, source)) = current
                    && source(batch)?
                {
                    batch.mailbox = *position;
                    return Ok(Progress::Batch);
                }

                let Some(position) = later.pop_front() else {
                    return Ok(Progress::Ended);
                };
                *current = Some((position, opener.open(position)?.source));
            },
        }
    }

    fn next_chunk(&self) -> Option<&Chunk> {
        match self {
            Self::Remote { current, .. } => current.as_ref()?.1.source().next_chunk(),
            Self::Sequential { .. } => None,
        }
    }
}

fn start_next(
    opener: &Opener,
    later: &mut VecDeque<(PieceKey, Piece)>,
) -> Result<Option<(PieceKey, PieceReader<RemotePiece>)>> {
    let Some((key, piece)) = later.pop_front() else {
        return Ok(None);
    };
    Ok(Some((key, opener.start_piece(key, &piece)?)))
}
