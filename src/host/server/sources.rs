//! The connections that a server opens itself, to pull plans from other writers.
//!
//! They keep no time of their own. The service gives up on a source that is silent, and then has
//! its connection closed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::client::PeerEndpoint;
use crate::error::error;
use crate::host::core::SocketRequest;
use crate::net::{Address, Connection, Credentials, Purpose, Wakeup};
use crate::sys::epoll::{EventKey, Poller};
use crate::wire::message::PlanSource;
use crate::{Peer, Result, Service};

/// A source's key is this and its peer's number. Clients' keys never count so far.
const FIRST_KEY: usize = 1 << 62;

struct Source {
    connection: Connection,
    /// The poller has reported it, or its last turn was cut short.
    is_ready: bool,
}

/// There are few: one for each parent that this host has had in a tree within the last minute.
pub(super) struct Sources {
    by_peer: BTreeMap<Peer, Source>,
    credentials: Credentials,
    peer_timeout: Duration,
}

impl Sources {
    pub(super) fn new(credentials: Credentials, peer_timeout: Duration) -> Self {
        Self {
            by_peer: BTreeMap::new(),
            credentials,
            peer_timeout,
        }
    }

    pub(super) fn owns(key: EventKey) -> bool {
        key.0 >= FIRST_KEY
    }

    pub(super) fn mark_ready(&mut self, key: EventKey) {
        if let Some(source) = self.by_peer.get_mut(&Peer((key.0 - FIRST_KEY) as u64)) {
            source.is_ready = true;
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        self.by_peer.values().any(|source| source.is_ready)
    }

    /// Opens and closes what the service has asked for, and serves each source that has work.
    pub(super) fn serve(&mut self, service: &mut Service, poller: &Poller) {
        for request in service.take_socket_requests() {
            match request {
                SocketRequest::Open(peer, named) => self.open(service, peer, &named),
                SocketRequest::Close(peer) => {
                    self.by_peer.remove(&peer);
                    service.disconnect(peer);
                }
            }
        }

        self.by_peer.retain(|&peer, source| {
            let Err(cause) = source.take_turn(service, poller, peer) else {
                return true;
            };
            let writer = source.connection.address().text();
            tracing::info!(writer, %cause, "connection to another writer ended");
            service.disconnect(peer);
            false
        });
    }

    fn open(&mut self, service: &mut Service, peer: Peer, named: &PlanSource) {
        match self.address_of(named) {
            Ok(address) => {
                let source = Source {
                    connection: Connection::new(
                        address,
                        &self.credentials,
                        Purpose::Dispatch,
                        self.peer_timeout,
                    ),
                    is_ready: true,
                };
                self.by_peer.insert(peer, source);
            }
            Err(cause) => {
                tracing::info!(writer = named.resolved, %cause, "cannot dial another writer");
                service.disconnect(peer);
            }
        }
    }

    /// Where a source is, if this writer may dial it. It takes no lookup.
    fn address_of(&self, named: &PlanSource) -> Result<Address> {
        let resolved: SocketAddr = named.resolved.parse().map_err(|_| {
            error!(
                Protocol,
                "the coordinator named a source with no IP address"
            )
        })?;
        let address = Address::parse(&named.address)?.at_ip(resolved.ip());
        if address.is_unix() {
            return Err(error!(
                Protocol,
                "the coordinator named a source that is not on TCP"
            ));
        }

        self.credentials.check_for_pull(&address)?;
        Ok(address)
    }
}

impl Source {
    fn take_turn(&mut self, service: &mut Service, poller: &Poller, peer: Peer) -> Result<()> {
        let wakeup = if self.is_ready {
            Wakeup::Event
        } else if service.has_output(peer) || self.connection.needs_turn() {
            Wakeup::Output
        } else {
            return Ok(());
        };

        let key = EventKey(FIRST_KEY + peer.0 as usize);
        let endpoint = &mut PeerEndpoint { service, peer };
        self.is_ready = self.connection.take_turn(endpoint, wakeup, poller, key)?;
        self.connection.lapse().map_or(Ok(()), Err)
    }
}
