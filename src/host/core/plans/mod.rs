//! Getting plans and broadcasts into the store, keeping them there, and passing them on.
//!
//! The `cache` knows what is here and what it is needed for, a `transfer` lands one content's chunks,
//! and the `relay` feeds other writers. [`Plans`] joins them, and chooses each transfer's sender. It
//! knows nothing of queries: to it a plan or a broadcast is a *content*, which is bytes with a digest.

mod cache;
mod relay;
mod transfer;

use std::collections::BTreeMap;
use std::io::Read;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::budget::Budget;
use super::connections::{Connections, Peer, Role};
use crate::error::error;
use crate::plan::Digest;
use crate::store::{HostStore, Room};
use crate::wire::frame::{Header, Kind};
use crate::wire::message::{Body, PlanSource, Pull, Want};
use crate::{Error, Result};
pub(super) use cache::{Cache, ContentKind, Declared, Demand, Obstacle, Obtained};
use relay::{MAX_PULLS, Relay};
use transfer::{Landing, PullFrom, Transfer};

/// A transfer that has ended. Unless its content is in the store now, it is absent again.
#[derive(Debug)]
pub(super) struct EndedTransfer {
    pub(super) digest: Digest,
    /// The coordinator that answers for a failure, if one does, and what went wrong.
    pub(super) fault: Option<(Peer, Error)>,
}

#[derive(Debug)]
pub(super) struct Plans<R> {
    pub(super) cache: Cache<R>,
    pub(super) relay: Relay,
    /// One for each content that is arriving.
    transfers: BTreeMap<Digest, Box<Transfer>>,
    /// Contents by the ids that their chunks carry: a coordinator's leases, or the pulls from a source.
    ids: BTreeMap<(Peer, u64), Digest>,
    last_pull: u64,
    ended: Vec<EndedTransfer>,
    /// How many whole contents have arrived.
    pub(super) received: u64,
}

impl<R: Room> Plans<R> {
    pub(super) fn new() -> Self {
        Self {
            cache: Cache::new(),
            relay: Relay::new(),
            transfers: BTreeMap::new(),
            ids: BTreeMap::new(),
            last_pull: 0,
            ended: Vec::new(),
            received: 0,
        }
    }

    /// Fails if `peer` has given a content's id to another.
    pub(super) fn check_id(&self, peer: Peer, content: &Declared) -> Result<()> {
        match self.ids.get(&(peer, content.id)) {
            Some(other) if *other != content.digest => {
                Err(error!(Protocol, "the peer gave two plans one id"))
            }
            _ => Ok(()),
        }
    }

    /// Records a new query's use of a content, and its coordinator's lease if that is new.
    pub(super) fn add_user(&mut self, peer: Peer, content: Declared) {
        self.cache.add_user(peer, content);
        if self
            .ids
            .insert((peer, content.id), content.digest)
            .is_none()
        {
            self.cache.add_lease(content.digest);
        }
    }

    /// Undoes [`Self::add_user`], but for the lease.
    pub(super) fn remove_user(
        &mut self,
        store: &impl HostStore,
        connections: &mut Connections,
        peer: Peer,
        digest: Digest,
        now: Instant,
    ) {
        if !self.cache.remove_user(digest, peer) {
            return;
        }

        // A coordinator stops sending a content when its last query for it ends.
        if self
            .transfers
            .get(&digest)
            .is_some_and(|it| it.owner == peer)
        {
            if let Some(&heir) = self.cache.users(digest).keys().next() {
                self.ask_coordinator(connections, digest, heir, now);
            } else {
                self.remove_transfer(connections, digest);
                self.cache.evict(store, digest);
            }
        }
        self.cache.remove_if_unwanted(store, digest);
    }

    pub(super) fn end_lease(&mut self, store: &impl HostStore, peer: Peer, id: u64) {
        if let Some(digest) = self.ids.remove(&(peer, id)) {
            self.cache.remove_lease(digest);
            self.cache.remove_if_unwanted(store, digest);
        }
    }

    pub(super) fn end_leases(&mut self, store: &impl HostStore, coordinator: Peer) {
        for id in Vec::from_iter(self.ids_of(coordinator)) {
            self.end_lease(store, coordinator, id);
        }
    }

    fn ids_of(&self, peer: Peer) -> impl Iterator<Item = u64> {
        let ids = self.ids.range((peer, 0)..=(peer, u64::MAX));
        ids.map(|((_, id), _)| *id)
    }

    /// Has a content sent for which the cache has just made room: by the `source` that `owner` has
    /// named, or else by `owner`, who need not be asked if the content `follows`.
    pub(super) fn begin_transfer(
        &mut self,
        connections: &mut Connections,
        digest: Digest,
        owner: Peer,
        source: Option<&PlanSource>,
        follows: bool,
        now: Instant,
    ) {
        let pull = source.and_then(|source| self.begin_pull(connections, digest, source, now));
        let transfer = Transfer::new(self.cache.kind(digest), owner, pull, now);
        self.transfers.insert(digest, Box::new(transfer));

        if pull.is_none() && !follows {
            self.ask_coordinator(connections, digest, owner, now);
        }
    }

    /// Passes on a content that has come into the store without a transfer.
    pub(super) fn on_found(&mut self, digest: Digest) {
        self.relay.on_progress(&self.cache, digest);
    }

    /// `None` if the source is being asked for all that it would allow.
    fn begin_pull(
        &mut self,
        connections: &mut Connections,
        digest: Digest,
        named: &PlanSource,
        now: Instant,
    ) -> Option<PullFrom> {
        let source = connections.source(named, now);
        if self.ids_of(source).count() >= MAX_PULLS {
            return None;
        }

        self.last_pull += 1;
        self.ids.insert((source, self.last_pull), digest);
        let pull = Pull {
            plan: self.last_pull,
            digest: Bytes::copy_from_slice(&digest),
        };
        connections.send(source, Body::Pull(pull));

        Some(PullFrom {
            source,
            id: self.last_pull,
            timeout: Duration::from_micros(named.timeout_us),
        })
    }

    fn end_pull(&mut self, connections: &mut Connections, pull: Option<PullFrom>) {
        if let Some(PullFrom { source, id, .. }) = pull {
            self.ids.remove(&(source, id));
            if connections.get(source).is_some() {
                connections.send(source, Body::EndPull(id));
            }
        }
    }

    /// Has `owner`, which has a query for an arriving content, send the rest of it.
    fn ask_coordinator(
        &mut self,
        connections: &mut Connections,
        digest: Digest,
        owner: Peer,
        now: Instant,
    ) {
        let transfer = self.transfers.get_mut(&digest).expect("it is arriving");
        let pull = transfer.pull;
        let want = Want {
            plan: self.cache.users(digest)[&owner].id,
            first_chunk: transfer.hand_to(owner, now),
        };

        self.end_pull(connections, pull);
        connections.send(owner, Body::Want(want));
    }

    /// Gives up on the writer that the content with this id is being pulled from, if it is.
    fn fall_back(&mut self, connections: &mut Connections, peer: Peer, id: u64, now: Instant) {
        let Some(&digest) = self.ids.get(&(peer, id)) else {
            return;
        };
        let Some(transfer) = self.transfers.get(&digest) else {
            return;
        };
        let (owner, Some(pull)) = (transfer.owner, transfer.pull) else {
            return;
        };

        tracing::info!(
            writer = connections.source_address(pull.source),
            "another writer did not pass a plan on; asking the coordinator"
        );
        self.blame_source(connections, digest, owner);
        self.ask_coordinator(connections, digest, owner, now);

        // The connection may be what is stuck, so the next pull gets a new one.
        if connections.get(pull.source).is_some() && self.ids_of(pull.source).next().is_none() {
            connections.close_source(pull.source);
        }
    }

    /// Tells the coordinator that named a source not to count on it.
    fn blame_source(&self, connections: &mut Connections, digest: Digest, owner: Peer) {
        let id = self.cache.users(digest)[&owner].id;
        connections.send(owner, Body::SourceFailed(id));
    }

    /// Forgets another writer whose connection has ended.
    pub(super) fn on_writer_lost(
        &mut self,
        connections: &mut Connections,
        peer: Peer,
        now: Instant,
    ) {
        self.relay.remove_puller(peer);
        for id in Vec::from_iter(self.ids_of(peer)) {
            self.fall_back(connections, peer, id, now);
        }
    }

    /// Finds other senders for the contents that have stopped coming, and closes idle connections.
    pub(super) fn tick(
        &mut self,
        store: &impl HostStore,
        connections: &mut Connections,
        now: Instant,
    ) {
        self.cache.tick(store, now);

        let stalled = self.transfers.iter().filter(|(_, it)| it.is_stalled(now));
        let stalled = Vec::from_iter(stalled.map(|(digest, it)| (*digest, it.owner, it.pull)));

        for (digest, owner, pull) in stalled {
            if let Some(pull) = pull {
                self.fall_back(connections, pull.source, pull.id, now);
                continue;
            }

            // Each of the other coordinators gets its turn, as several can be stalled.
            let users = || self.cache.users(digest).keys().copied();
            let later = users().find(|user| *user > owner);
            let earlier = users().find(|user| *user < owner);
            if let Some(next) = later.or(earlier) {
                self.ask_coordinator(connections, digest, next, now);
            }
        }

        connections.close_idle_sources(now, |source| self.ids_of(source).next().is_some());
    }

    /// Reads one chunk from `peer`. False if it is incomplete.
    pub(super) fn read_chunk(
        &mut self,
        store: &impl HostStore<Room = R>,
        connections: &mut Connections,
        peer: Peer,
        header: Header,
        source: &mut impl Read,
        now: Instant,
    ) -> Result<bool> {
        // A source's contents take turns, so a chunk of any shows that none has been forgotten.
        let connection = connections.get_mut(peer)?;
        if connection.role == Role::Source {
            for (_, digest) in self.ids.range((peer, 0)..=(peer, u64::MAX)) {
                if let Some(transfer) = self.transfers.get_mut(digest) {
                    transfer.on_source_heard(now);
                }
            }
        }

        let reader = &mut connection.reader;
        let wanted = self.ids.get(&(peer, header.plan)).and_then(|digest| {
            let transfer = self.transfers.get_mut(digest)?;
            let counts = transfer.wants(peer, header, reader.is_at_body_start(), now);
            counts.then_some((*digest, transfer))
        });
        let Some((digest, transfer)) = wanted else {
            return Ok(reader.body(source, header.len)?.is_some());
        };

        let room = self.cache.room(digest, header.kind == Kind::Lz4Chunk);
        match transfer.land(digest, room, header, reader, source)? {
            Landing::Incomplete => return Ok(false),
            Landing::MoreToCome => {}
            Landing::Whole => {
                let owner = self.remove_transfer(connections, digest).owner;
                let fault = self
                    .cache
                    .publish(store, digest)
                    .err()
                    .map(|error| (owner, error));
                self.received += u64::from(fault.is_none());
                self.ended.push(EndedTransfer { digest, fault });
            }
            Landing::Corrupt => self.on_corrupt(store, connections, digest),

            // That is the content's trouble. The connection goes on, and drops the chunk.
            Landing::NoRoom(error) => {
                let fault = Some((self.remove_transfer(connections, digest).owner, error));
                self.cache.evict(store, digest);
                self.ended.push(EndedTransfer { digest, fault });
                return self.read_chunk(store, connections, peer, header, source, now);
            }
        }

        self.relay.on_progress(&self.cache, digest);
        Ok(true)
    }

    fn on_corrupt(
        &mut self,
        store: &impl HostStore,
        connections: &mut Connections,
        digest: Digest,
    ) {
        let len = self.cache.landed(digest).map_or(0, |landed| landed.len);
        let (what, proof) = match self.cache.kind(digest) {
            ContentKind::Plan => ("plan", "digest"),
            ContentKind::Broadcast(_) => ("broadcast", "checksums"),
        };
        let transfer = self.remove_transfer(connections, digest);
        self.cache.evict(store, digest);

        // If another sender may be to blame, the owner gets a chance of its own.
        let fault = if transfer.is_all_from_owner {
            let error = error!(
                Damaged,
                "the {what} of {len} bytes arrived corrupt: it does not match its {proof}"
            );
            Some((transfer.owner, error))
        } else {
            tracing::warn!(
                writer = transfer
                    .pull
                    .and_then(|it| connections.source_address(it.source)),
                "a {what} from another sender does not match its {proof}; asking the coordinator"
            );
            self.blame_source(connections, digest, transfer.owner);
            None
        };
        self.ended.push(EndedTransfer { digest, fault });
    }

    fn remove_transfer(&mut self, connections: &mut Connections, digest: Digest) -> Box<Transfer> {
        let transfer = self.transfers.remove(&digest).expect("it is arriving");
        self.end_pull(connections, transfer.pull);
        transfer
    }

    pub(super) fn take_ended(&mut self) -> Option<EndedTransfer> {
        self.ended.pop()
    }

    /// Starts to pass a content on to another writer.
    pub(super) fn on_pull(&mut self, puller: Peer, pull: &Pull) -> Result<()> {
        let digest = parse_digest(&pull.digest)?;
        self.relay.add(puller, pull.plan, digest)?;
        self.relay.on_progress(&self.cache, digest);
        Ok(())
    }

    /// Sends other writers the chunks that they are waiting for, as far as the link has room.
    pub(super) fn feed_pullers(
        &mut self,
        store: &impl HostStore<Room = R>,
        connections: &mut Connections,
        budget: &mut Budget,
        now: Instant,
    ) {
        self.relay
            .send_chunks(store, &self.cache, connections, budget, now);
    }
}

pub(super) fn parse_digest(bytes: &[u8]) -> Result<Digest> {
    Digest::try_from(bytes).map_err(|_| error!(Protocol, "the peer sent a malformed digest"))
}
