//! Who sends a plan to this host, and who gets it from here.
//!
//! A plan comes from its coordinator, or from another writer that the coordinator has named. If the
//! sender fails or stalls, the transfer keeps its room and its chunks, and a coordinator is asked
//! for the rest. The digest vouches for the whole, wherever the pieces came from.

use std::time::Duration;

use bytes::Bytes;

use super::parts::feeds::{Feed, MAX_PULLS};
use super::parts::ids::{Peer, QueryId, Turn};
use super::parts::plans::{Pull, State, Transfer};
use super::room::{Obstacle, Urgency};
use super::state::HostCore;
use crate::host::machine::{Machine, Room};
use crate::plan::{Digest, Tag};
use crate::store::{EntryRef, Request};
use crate::wire::MAX_WINDOW_BYTES;
use crate::wire::chunk::{chunk_count, compress};
use crate::wire::frame::{CHUNK_BYTES, Kind};
use crate::wire::message::{self, Body, Want};
use crate::{Keep, Key};

/// A coordinator that is silent for this long loses its transfer to another with the same plan.
const STALL: Duration = Duration::from_secs(1);
/// A source that is not silent has this much longer for each whole chunk.
const TRICKLE: Duration = Duration::from_secs(2);

/// One pass reads and compresses no more chunks than this, so that others get their turn.
const CHUNKS_PER_PASS: usize = 16;
/// Honest receipts never let this much wait for one puller.
const MAX_UNREAD_BYTES: usize = 2 * MAX_WINDOW_BYTES as usize;

/// A chunk that a feed can send now.
struct Available {
    feed: Feed,
    entry: EntryRef,
    plan_len: u64,
    was_compressed: bool,
}

impl<M: Machine> HostCore<M> {
    /// The entry of a query's plan, or `None` while it is on its way. If it is absent, this takes
    /// room for it and asks for it, unless it `follows` unasked.
    pub(super) fn obtain_plan(
        &mut self,
        id: QueryId,
        turn: Turn,
        urgency: Urgency,
        follows: bool,
    ) -> Result<Option<EntryRef>, Obstacle> {
        let digest = self.queries[id].digest;
        match &self.plans.get(digest).state {
            State::Present(stored) => return Ok(Some(stored.entry)),
            State::Arriving(_) => return Ok(None),
            State::Absent => {}
        }

        let len = self.queries[id].common.plan_len;
        let keep = Keep::plan();
        let request = Request::new(Key::from_digest(digest), len as usize, Tag::PLAN, &keep);
        let room = self.reserve(id, turn, request, urgency)?;

        let (owner, _) = id;
        let pull = self.begin_pull(id);
        if pull.is_none() && !follows {
            self.connections.send(
                owner,
                Body::Want(Want {
                    plan: self.queries[id].common.plan,
                    first_chunk: 0,
                }),
            );
        }

        let transfer = Transfer {
            serial: self.next_serial(),
            owner,
            pull,
            is_all_from_owner: pull.is_none(),
            was_compressed: false,
            next_chunk: 0,
            moved_at: self.now,
            advanced_at: self.now,
            hasher: blake3::Hasher::new(),
            room,
        };
        self.plans.change(digest, |plan| {
            plan.len = len;
            plan.state = State::Arriving(Box::new(transfer));
        });
        Ok(None)
    }

    /// Asks the writer that the query's coordinator has named, if there is one.
    fn begin_pull(&mut self, id: QueryId) -> Option<Pull> {
        let named = self.queries[id].plan_source.take()?;
        if !self.options.can_dial {
            return None;
        }

        let pull = Pull {
            source: self.connections.source(&named, self.now),
            id: self.next_serial(),
            timeout: Duration::from_micros(named.timeout_us),
        };
        let pulls = &mut self.connections.get_mut(pull.source).ok()?.plans;
        if pulls.len() >= MAX_PULLS {
            return None;
        }

        let digest = self.queries[id].digest;
        pulls.insert(pull.id, digest);
        let request = message::Pull {
            plan: pull.id,
            digest: Bytes::copy_from_slice(&digest),
        };
        self.connections.send(pull.source, Body::Pull(request));
        Some(pull)
    }

    pub(super) fn end_pull(&mut self, pull: Pull) {
        if let Ok(connection) = self.connections.get_mut(pull.source) {
            connection.plans.remove(&pull.id);
            self.connections.send(pull.source, Body::EndPull(pull.id));
        }
    }

    /// Gives up on the writer that a plan is being pulled from, if it is.
    pub(super) fn fall_back(&mut self, digest: Digest) {
        let Some(transfer) = self.plans.transfer_mut(digest) else {
            return;
        };
        let Some(pull) = transfer.pull else {
            return;
        };

        let owner = transfer.owner;
        tracing::info!(
            writer = self.connections.source_address(pull.source),
            "another writer did not pass a plan on; asking the coordinator"
        );
        self.blame_source(digest, owner);
        self.ask_coordinator(digest, owner);

        // Its connection may be what is stuck, so the next pull gets a new one.
        let connection = self.connections.get(pull.source);
        if connection.is_some_and(|connection| connection.plans.is_empty()) {
            self.connections.close_source(pull.source);
        }
    }

    /// Tells the coordinator that named a source not to count on it.
    pub(super) fn blame_source(&mut self, digest: Digest, owner: Peer) {
        let plan_id = self.plans.get(digest).users[&owner].plan_id;
        self.connections.send(owner, Body::SourceFailed(plan_id));
    }

    /// Has `owner`, which has a query for the plan, send the rest of it.
    fn ask_coordinator(&mut self, digest: Digest, owner: Peer) {
        let serial = self.next_serial();
        let plan_id = self.plans.get(digest).users[&owner].plan_id;
        let transfer = self
            .plans
            .transfer_mut(digest)
            .expect("the plan is arriving");

        let first_chunk = transfer.next_chunk;
        transfer.serial = serial;
        transfer.owner = owner;
        transfer.is_all_from_owner = first_chunk == 0;
        transfer.moved_at = self.now;
        if let Some(pull) = transfer.pull.take() {
            self.end_pull(pull);
        }

        self.connections.send(
            owner,
            Body::Want(Want {
                plan: plan_id,
                first_chunk,
            }),
        );
    }

    /// A coordinator stops sending a plan when its last query for it ends.
    pub(super) fn on_user_left(&mut self, digest: Digest, peer: Peer) {
        let Some(transfer) = self.plans.transfer_mut(digest) else {
            return;
        };
        if transfer.owner != peer {
            return;
        }

        let pull = transfer.pull;
        match self.plans.get(digest).users.keys().next() {
            Some(&heir) => self.ask_coordinator(digest, heir),
            None => {
                self.evict(digest);
                if let Some(pull) = pull {
                    self.end_pull(pull);
                }
            }
        }
    }

    /// Finds other senders for the plans that have stopped coming.
    pub(super) fn replace_stalled_senders(&mut self) {
        for digest in self.plans.arriving() {
            let plan = self.plans.get(digest);
            let State::Arriving(transfer) = &plan.state else {
                unreachable!("it is listed as arriving");
            };
            let silence = self.now.saturating_duration_since(transfer.moved_at);

            if let Some(pull) = transfer.pull {
                let chunk_time = self.now.saturating_duration_since(transfer.advanced_at);
                if silence >= pull.timeout || chunk_time >= pull.timeout + TRICKLE {
                    self.fall_back(digest);
                }
            } else if silence >= STALL {
                // Each of the others gets its turn, as several can be stalled.
                let users = || plan.users.keys().copied();
                let later = users().find(|user| *user > transfer.owner);
                let earlier = users().find(|user| *user < transfer.owner);
                if let Some(next) = later.or(earlier) {
                    self.ask_coordinator(digest, next);
                }
            }
        }
    }

    /// Sends other writers the chunks that they are waiting for, as far as the link has room.
    pub(super) fn feed_pullers(&mut self) {
        let mut sent = 0;
        while let Some(puller) = self.feeds.pacer.grant() {
            let feeds = self.feeds.of(puller).iter();
            let Some(next) = feeds.copied().find_map(|feed| self.available(feed)) else {
                // The plan's next chunk puts it in line again.
                continue;
            };

            if self.connections.outbox(puller).len() > MAX_UNREAD_BYTES {
                tracing::warn!("another writer reports chunks that it has not read");
                self.feeds.remove_puller(puller);
                continue;
            }

            self.send_chunk(puller, &next);
            self.feeds.pacer.request(puller, next.plan_len);

            sent += 1;
            if sent == CHUNKS_PER_PASS {
                self.is_step_due = true;
                break;
            }
        }
    }

    fn available(&self, feed: Feed) -> Option<Available> {
        let plan = self.plans.find(feed.digest)?;
        let (entry, was_compressed) = match &plan.state {
            State::Present(stored) => (stored.entry, stored.was_compressed),
            State::Arriving(transfer) if feed.next_chunk < transfer.next_chunk => {
                (transfer.room.entry(), transfer.was_compressed)
            }
            State::Arriving(_) | State::Absent => return None,
        };
        Some(Available {
            feed,
            entry,
            plan_len: plan.len,
            was_compressed,
        })
    }

    fn send_chunk(&mut self, puller: Peer, next: &Available) {
        let feed = next.feed;
        let offset = u64::from(feed.next_chunk) * CHUNK_BYTES as u64;
        let len = next.plan_len.saturating_sub(offset).min(CHUNK_BYTES as u64);

        let mut bytes = vec![0; len as usize];
        if let Err(error) = self.machine.read(next.entry, offset, &mut bytes) {
            // The puller hears nothing more, and turns to its coordinator.
            tracing::warn!(%error, "cannot pass a plan on");
            return self.feeds.remove(puller, feed.id);
        }

        // The coordinator knows whether compressing pays on this network.
        let compressed = if next.was_compressed {
            compress(&bytes)
        } else {
            None
        };
        let (kind, body) = match compressed {
            Some(body) => (Kind::Lz4Chunk, body),
            None => (Kind::Chunk, bytes.into()),
        };
        let outbox = self.connections.outbox(puller);
        outbox.send_chunk(kind, feed.id, feed.next_chunk, &body);
        self.feeds.pacer.on_sent(puller, body.len(), self.now);

        let count = chunk_count(next.plan_len);
        self.feeds.advance(puller, feed, count);
        if feed.next_chunk + 1 == count {
            self.counters.plans_relayed += 1;
        }
    }
}
