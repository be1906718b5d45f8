//! One content on its way into the store: who sends it, and how its chunks land.
//!
//! It comes from a coordinator, or from another writer that the coordinator has named. If the sender
//! fails or stalls, the transfer keeps its room and its chunks, and a coordinator is asked for the
//! rest. A plan's digest vouches for the whole, wherever the pieces came from, and a broadcast's
//! chunks each have a checksum.
//!
//! A chunk counts only if it is the next one of the transfer, and any other is read and dropped. So
//! either side can abandon or restart a transfer without agreeing on it first.

use std::io::Read;
use std::time::{Duration, Instant};

use super::cache::ContentKind;
use crate::Result;
use crate::host::core::connections::Peer;
use crate::plan::Digest;
use crate::store::Room;
use crate::wire::chunk::{checksum, decompress};
use crate::wire::frame::{CHUNK_BYTES, FrameReader, Header, Kind};

/// A coordinator that is silent for this long loses its transfer to another with the same content.
/// It is several of TCP's shortest retransmission timeouts.
const COORDINATOR_SILENCE: Duration = Duration::from_secs(1);
/// A source that is not silent has this much longer for each whole chunk: 32 KB/s at the least.
const TRICKLE: Duration = Duration::from_secs(2);

/// A request to another writer for a content.
#[derive(Clone, Copy, Debug)]
pub(super) struct PullFrom {
    pub(super) source: Peer,
    /// The id that its chunks carry.
    pub(super) id: u64,
    /// How long the source may be silent.
    pub(super) timeout: Duration,
}

/// What reading a chunk has come to.
#[derive(Debug)]
pub(super) enum Landing {
    /// The rest of the chunk has yet to arrive.
    Incomplete,
    MoreToCome,
    /// The room is full, and its bytes have been verified.
    Whole,
    Corrupt,
    /// The room could not get its memory. Nothing of the chunk has been read.
    NoRoom(crate::Error),
}

#[derive(Debug)]
pub(super) struct Transfer {
    /// The coordinator that answers for it.
    pub(super) owner: Peer,
    /// The other writer that is sending it in the owner's place.
    pub(super) pull: Option<PullFrom>,
    /// Whether all its chunks so far have come from `owner`, who is then to blame if they are wrong.
    pub(super) is_all_from_owner: bool,
    next_chunk: u32,
    /// Whether the chunk that its sender is in the middle of began after that became its sender.
    has_chunk_start: bool,
    /// When a byte last came, and when a whole chunk last did.
    moved_at: Instant,
    advanced_at: Instant,
    /// `None` for a broadcast.
    hasher: Option<blake3::Hasher>,
}

impl Transfer {
    pub(super) fn new(
        kind: ContentKind,
        owner: Peer,
        pull: Option<PullFrom>,
        now: Instant,
    ) -> Self {
        Self {
            owner,
            pull,
            is_all_from_owner: pull.is_none(),
            next_chunk: 0,
            has_chunk_start: false,
            moved_at: now,
            advanced_at: now,
            hasher: (kind == ContentKind::Plan).then(blake3::Hasher::new),
        }
    }

    /// Makes `owner` the sender of the rest. Returns the first chunk of that.
    pub(super) fn hand_to(&mut self, owner: Peer, now: Instant) -> u32 {
        self.owner = owner;
        self.pull = None;
        self.is_all_from_owner = self.next_chunk == 0;
        self.has_chunk_start = false;
        self.moved_at = now;
        self.next_chunk
    }

    /// Whether its sender has been silent, or slow, for too long.
    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        match self.pull {
            Some(pull) => {
                let chunk_time = now.saturating_duration_since(self.advanced_at);
                now.saturating_duration_since(self.moved_at) >= pull.timeout
                    || chunk_time >= pull.timeout + TRICKLE
            }
            None => now >= self.moved_at + COORDINATOR_SILENCE,
        }
    }

    pub(super) fn on_source_heard(&mut self, now: Instant) {
        self.moved_at = now;
    }

    /// Notes that `peer` is sending a chunk of the content, and returns whether it counts.
    pub(super) fn wants(
        &mut self,
        peer: Peer,
        header: Header,
        is_at_start: bool,
        now: Instant,
    ) -> bool {
        if peer != self.pull.map_or(self.owner, |pull| pull.source) {
            return false;
        }
        self.moved_at = now;

        if is_at_start {
            self.has_chunk_start = header.chunk == self.next_chunk;
        }
        self.has_chunk_start
    }

    /// Reads a chunk that it [wants](Self::wants), straight into the store if it is not compressed.
    pub(super) fn land(
        &mut self,
        digest: Digest,
        room: &mut impl Room,
        header: Header,
        reader: &mut FrameReader,
        source: &mut impl Read,
    ) -> Result<Landing> {
        let len = room.remaining().min(CHUNK_BYTES);
        let target = match room.unfilled(len) {
            Ok(target) => target,
            Err(error) => return Ok(Landing::NoRoom(error)),
        };

        // Hashing each chunk as it lands finds it still in the processor's cache.
        let is_intact = |body: &[u8]| {
            self.hasher.is_some() || checksum(&digest, header.chunk, body) == header.checksum
        };
        let is_good = if header.kind == Kind::Chunk && header.len == len {
            if !reader.body_into(source, target)? {
                return Ok(Landing::Incomplete);
            }
            is_intact(target)
        } else {
            let Some(body) = reader.body(source, header.len)? else {
                return Ok(Landing::Incomplete);
            };
            header.kind == Kind::Lz4Chunk && is_intact(&body) && decompress(&body, target)
        };
        if !is_good {
            return Ok(Landing::Corrupt);
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.update(target);
        }

        room.advance(len);
        self.next_chunk += 1;
        self.has_chunk_start = false;
        self.advanced_at = self.moved_at;

        Ok(match (room.remaining(), &self.hasher) {
            (0, Some(hasher)) if hasher.finalize() != digest => Landing::Corrupt,
            (0, _) => Landing::Whole,
            _ => Landing::MoreToCome,
        })
    }
}
