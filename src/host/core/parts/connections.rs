//! The writer's conversations: with coordinators, and with other writers that pass plans on.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::time::{Duration, Instant};

use super::ids::Peer;
use crate::Result;
use crate::error::error;
use crate::plan::Digest;
use crate::wire::frame::FrameReader;
use crate::wire::message::{Body, Hello, Message, PlanSource};
use crate::wire::{Outbox, Receipts};

/// A connection to another writer is closed when it has not been used for this long.
const SOURCE_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It has not said `Hello` yet.
    Unknown,
    Coordinator,
    /// Another writer, which pulls plans from this one.
    Puller,
    /// Another writer, which this one has dialled to pull plans from.
    Source,
}

/// What the core asks of whoever has the sockets.
#[derive(Debug)]
#[cfg_attr(not(any(test, feature = "net")), expect(dead_code))]
pub(crate) enum SocketRequest {
    /// Connect to another writer and carry this peer's bytes. If that fails, disconnect the peer.
    Open(Peer, PlanSource),
    /// The core has forgotten this peer.
    Close(Peer),
}

#[derive(Debug)]
pub(crate) struct HostConnection {
    pub(crate) role: Role,
    pub(crate) has_receipts: bool,
    pub(crate) reader: FrameReader,
    pub(crate) receipts: Receipts,
    /// Plans by the ids that their chunks carry: a coordinator's leases, or the pulls from a source.
    pub(crate) plans: BTreeMap<u64, Digest>,
    /// The serial of the transfer that the chunk being read belongs to, if any.
    pub(crate) chunk_transfer: Option<u64>,
    /// The jobs that have had a round here, and may have more.
    pub(crate) jobs: BTreeSet<u64>,
    /// The outbox has the last report of a query that is gone from here.
    pub(crate) owes_last_report: bool,
    /// Why its new queries are refused, while they are.
    pub(crate) refusal: Option<crate::Error>,
    outbox: Outbox,
}

impl HostConnection {
    pub(crate) fn outbox(&self) -> &Outbox {
        &self.outbox
    }
}

#[derive(Debug, Default)]
pub(crate) struct Connections {
    by_peer: BTreeMap<Peer, HostConnection>,
    last_peer: u64,
    /// Peers that have had something to send since [`Self::take_with_output`].
    with_output: BTreeSet<Peer>,
    /// The connections to sources, by address, and when each was last used.
    sources: BTreeMap<String, (Peer, Instant)>,
    requests: Vec<SocketRequest>,
}

impl Connections {
    pub(crate) fn add(&mut self, role: Role) -> Peer {
        self.last_peer += 1;
        let peer = Peer(self.last_peer);

        let connection = HostConnection {
            role,
            has_receipts: role == Role::Source,
            reader: FrameReader::default(),
            receipts: Receipts::default(),
            plans: BTreeMap::new(),
            chunk_transfer: None,
            jobs: BTreeSet::new(),
            owes_last_report: false,
            refusal: None,
            outbox: Outbox::default(),
        };
        self.by_peer.insert(peer, connection);
        peer
    }

    pub(crate) fn remove(&mut self, peer: Peer) {
        self.by_peer.remove(&peer);
        self.with_output.remove(&peer);
        self.sources.retain(|_, (source, _)| *source != peer);
    }

    pub(crate) fn get(&self, peer: Peer) -> Option<&HostConnection> {
        self.by_peer.get(&peer)
    }

    pub(crate) fn get_mut(&mut self, peer: Peer) -> Result<&mut HostConnection> {
        let connection = self.by_peer.get_mut(&peer);
        connection.ok_or_else(|| error!(NotFound, "that peer is not connected"))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Peer, &HostConnection)> {
        self.by_peer
            .iter()
            .map(|(peer, connection)| (*peer, connection))
    }

    /// The queue of a peer that is connected, for sending something.
    pub(crate) fn outbox(&mut self, peer: Peer) -> &mut Outbox {
        self.with_output.insert(peer);
        let connection = self.by_peer.get_mut(&peer);
        &mut connection
            .expect("nothing outlives its peer's connection")
            .outbox
    }

    pub(crate) fn send(&mut self, peer: Peer, message: impl Into<Message>) {
        self.outbox(peer).send(message);
    }

    /// Makes one write to `peer`.
    pub(crate) fn transmit(&mut self, peer: Peer, sink: &mut impl Write) -> Result<usize> {
        let connection = self.get_mut(peer)?;
        let written = connection.outbox.write_to(sink)?;
        if connection.outbox.is_empty() {
            connection.owes_last_report = false;
        }
        Ok(written)
    }

    #[cfg(any(test, feature = "net"))]
    pub(crate) fn take_with_output(&mut self) -> BTreeSet<Peer> {
        std::mem::take(&mut self.with_output)
    }

    /// The connection to another writer, which is opened if there is none.
    pub(crate) fn source(&mut self, source: &PlanSource, now: Instant) -> Peer {
        if let Some((peer, used_at)) = self.sources.get_mut(&source.resolved) {
            *used_at = now;
            return *peer;
        }

        let peer = self.add(Role::Source);
        let hello = Hello {
            has_receipts: true,
            is_puller: true,
            ..Hello::new()
        };
        self.send(peer, Body::Hello(hello));
        self.sources.insert(source.resolved.clone(), (peer, now));
        self.requests
            .push(SocketRequest::Open(peer, source.clone()));
        peer
    }

    /// `None` once the connection to that source has ended.
    pub(crate) fn source_address(&self, peer: Peer) -> Option<&str> {
        let mut sources = self.sources.iter();
        let (address, _) = sources.find(|(_, (source, _))| *source == peer)?;
        Some(address)
    }

    /// Ends the connection to a source. It must have no pulls left.
    pub(crate) fn close_source(&mut self, peer: Peer) {
        self.remove(peer);
        self.requests.push(SocketRequest::Close(peer));
    }

    pub(crate) fn close_idle_sources(&mut self, now: Instant) {
        let is_idle = |(peer, used_at): &&(Peer, Instant)| {
            *used_at + SOURCE_IDLE_TIMEOUT <= now && self.by_peer[peer].plans.is_empty()
        };
        let idle: Vec<_> = self.sources.values().filter(is_idle).copied().collect();
        for (peer, _) in idle {
            self.close_source(peer);
        }
    }

    #[cfg(any(test, feature = "net"))]
    pub(crate) fn take_requests(&mut self) -> Vec<SocketRequest> {
        std::mem::take(&mut self.requests)
    }
}
