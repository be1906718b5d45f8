//! A plan's chunks land in the store, and it is published if it matches its digest.
//!
//! A chunk counts only if it is the next one of the transfer in progress, and any other is read and
//! dropped. So either side can abandon or restart a transfer without agreeing on it first.

use std::io::Read;

use super::parts::ids::Peer;
use super::parts::plans::{Place, State, Stored, Transfer};
use super::state::HostCore;
use crate::error::error;
use crate::host::machine::{Machine, Room};
use crate::plan::Digest;
use crate::wire::chunk::decompress;
use crate::wire::frame::{CHUNK_BYTES, Header, Kind};
use crate::{ErrorKind, Result};

impl<M: Machine> HostCore<M> {
    /// Reads one chunk, straight into the store if it is not compressed. False if it is incomplete.
    pub(super) fn read_chunk(
        &mut self,
        peer: Peer,
        header: Header,
        source: &mut impl Read,
    ) -> Result<bool> {
        let connection = self.connections.get_mut(peer)?;

        let mut wanted = None;
        if let Some(&digest) = connection.plans.get(&header.plan)
            && let Some(transfer) = self.plans.transfer_mut(digest)
            && transfer.sender() == peer
        {
            transfer.moved_at = self.now;
            if transfer.next_chunk == header.chunk {
                wanted = Some((digest, transfer));
            }
        }

        // A transfer that began in the middle of this chunk has not got its first bytes.
        let serial = wanted.as_ref().map(|(_, transfer)| transfer.serial);
        if connection.reader.is_at_body_start() {
            connection.chunk_transfer = serial;
        }
        let (digest, transfer) = match wanted {
            Some(wanted) if connection.chunk_transfer == serial => wanted,
            _ => return Ok(connection.reader.body(source, header.len)?.is_some()),
        };

        let len = transfer.room.remaining().min(CHUNK_BYTES);
        let target = match transfer.room.unfilled(len) {
            Ok(target) => target,
            Err(error) => {
                // That is the plan's trouble. The connection goes on, and drops the chunk.
                self.end_transfer(digest, Err(error));
                return self.read_chunk(peer, header, source);
            }
        };

        let is_sound = if header.kind == Kind::Chunk && header.len == len {
            if !connection.reader.body_into(source, target)? {
                return Ok(false);
            }
            true
        } else {
            let Some(body) = connection.reader.body(source, header.len)? else {
                return Ok(false);
            };
            transfer.was_compressed = true;
            header.kind == Kind::Lz4Chunk && decompress(&body, target)
        };

        // Hashing each chunk as it lands finds it still in the cache.
        transfer.hasher.update(target);
        transfer.room.advance(len);
        transfer.next_chunk += 1;
        transfer.advanced_at = self.now;

        if !is_sound {
            self.end_transfer(digest, Ok(false));
        } else if transfer.room.remaining() == 0 {
            let matches = transfer.hasher.finalize() == digest;
            self.end_transfer(digest, Ok(matches));
        }
        if let Some(plan) = self.plans.find(digest) {
            self.feeds.on_progress(digest, plan.len);
        }
        Ok(true)
    }

    /// `filled` says whether the room holds the plan, unless the room itself has failed.
    fn end_transfer(&mut self, digest: Digest, filled: Result<bool>) {
        let (state, parked) = self.plans.change(digest, |plan| {
            let state = std::mem::replace(&mut plan.state, State::Absent);
            (state, std::mem::take(&mut plan.parked))
        });
        let State::Arriving(transfer) = state else {
            unreachable!("a chunk was wanted for it");
        };

        // They publish now, or else ask for the plan again.
        for turn in parked {
            self.admission.enter(turn);
        }
        if let Some(pull) = transfer.pull {
            self.end_pull(pull);
        }

        let owner = transfer.owner;
        let source = transfer.pull.map(|pull| pull.source);
        let result = match filled {
            Ok(true) => self.publish_plan(digest, *transfer),
            Ok(false) if transfer.is_all_from_owner => Err(error!(
                Damaged,
                "the plan of {} bytes arrived corrupt: it does not match its digest",
                self.plans.get(digest).len
            )),
            // Another sender may be to blame, so the owner gets a chance of its own.
            Ok(false) => {
                tracing::warn!(
                    writer = source.and_then(|it| self.connections.source_address(it)),
                    "a plan from another sender does not match its digest; asking the coordinator"
                );
                return self.blame_source(digest, owner);
            }
            Err(error) => Err(error),
        };

        // Other coordinators' queries for the same plan go on, and are asked for their own copies.
        if let Err(error) = result {
            for id in self.queries.of_peer(owner) {
                // Another process has taken the memory meanwhile. Those that may wait for it do.
                let query = &self.queries[id];
                let waits = error.kind() == ErrorKind::Full && query.common.wait_for_space;
                if query.digest == digest && !waits {
                    self.fail(id, &error);
                }
            }
        }
    }

    fn publish_plan(&mut self, digest: Digest, transfer: Transfer<M::Room>) -> Result<()> {
        let place = if transfer.room.is_overflow() {
            Place::Overflow
        } else {
            Place::Arena
        };
        let stored = Stored {
            entry: self.machine.commit(transfer.room)?,
            place,
            was_compressed: transfer.was_compressed,
        };

        self.plans
            .change(digest, |plan| plan.state = State::Present(stored));
        self.counters.plans_received += 1;
        tracing::debug!(bytes = self.plans.get(digest).len, "plan received");
        Ok(())
    }
}
