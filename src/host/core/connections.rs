//! The writer's conversations: with coordinators, and with other writers that pass plans on.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::time::{Duration, Instant};

use crate::Result;
use crate::error::error;
use crate::wire::frame::FrameReader;
use crate::wire::message::{Body, Hello, Message, PlanSource};
use crate::wire::{Outbox, Receipts};

/// A connection to another writer is closed when it has not been used for this long.
const SOURCE_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// One coordinator's connection to a [`Service`](crate::Service).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub(crate) u64);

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
    /// The random number that its coordinator gave in `Hello`.
    pub(crate) origin: u64,
    pub(crate) reader: FrameReader,
    /// `None` if the peer wants to hear nothing of the chunks that it sends.
    pub(crate) receipts: Option<Receipts>,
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
    coordinators: BTreeSet<Peer>,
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
            origin: 0,
            reader: FrameReader::default(),
            receipts: (role == Role::Source).then(Receipts::default),
            jobs: BTreeSet::new(),
            owes_last_report: false,
            refusal: None,
            outbox: Outbox::default(),
        };
        self.by_peer.insert(peer, connection);
        peer
    }

    /// Takes a peer's greeting. Returns whether it is the only coordinator.
    pub(crate) fn on_hello(&mut self, peer: Peer, hello: Hello) -> Result<bool> {
        let connection = self.get_mut(peer)?;
        connection.origin = hello.origin;
        connection.receipts = hello.has_receipts.then(Receipts::default);
        if hello.is_puller {
            connection.role = Role::Puller;
            return Ok(false);
        }

        connection.role = Role::Coordinator;
        self.tell_lone_coordinator(false);
        self.coordinators.insert(peer);
        Ok(self.coordinators.len() == 1)
    }

    /// A coordinator that is alone need not have its gangs wait for `Go`.
    fn tell_lone_coordinator(&mut self, is_alone: bool) {
        if let (Some(&lone), 1) = (self.coordinators.first(), self.coordinators.len()) {
            self.send(lone, Body::Alone(is_alone));
        }
    }

    pub(crate) fn tell_coordinators(&mut self, body: &Body) {
        for peer in self.coordinators.clone() {
            self.send(peer, body.clone());
        }
    }

    pub(crate) fn remove(&mut self, peer: Peer) {
        if self.coordinators.remove(&peer) {
            self.tell_lone_coordinator(true);
        }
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

    pub(crate) fn close_idle_sources(&mut self, now: Instant, has_pulls: impl Fn(Peer) -> bool) {
        let is_idle = |(peer, used_at): &&(Peer, Instant)| {
            *used_at + SOURCE_IDLE_TIMEOUT <= now && !has_pulls(*peer)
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
