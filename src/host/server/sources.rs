//! The connections that a server opens itself, to pull plans from other writers.
//!
//! They keep no time of their own. The service gives up on a source that is silent, and then has
//! its connection closed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use mio::{Registry, Token};

use super::client::{Occasion, converse};
use super::clients::Context;
use crate::error::error;
use crate::host::core::SocketRequest;
use crate::net::{Address, Credentials, Dialer, Purpose, Stream};
use crate::wire::message::PlanSource;
use crate::{Peer, Result};

/// A source's token is this and its peer's number. Clients' tokens never count so far.
const FIRST_TOKEN: usize = 1 << 62;

enum SourceState {
    Dialing(Box<Dialer>),
    Open(Stream),
}

struct Source {
    address: String,
    state: SourceState,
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

    pub(super) fn owns(token: Token) -> bool {
        token.0 >= FIRST_TOKEN
    }

    pub(super) fn mark_ready(&mut self, token: Token) {
        if let Some(source) = self.by_peer.get_mut(&Peer((token.0 - FIRST_TOKEN) as u64)) {
            source.is_ready = true;
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        self.by_peer.values().any(|source| source.is_ready)
    }

    /// Opens and closes what the service has asked for, and serves each source that has work.
    pub(super) fn serve(&mut self, cx: &mut Context<'_>) {
        for request in cx.service.take_socket_requests() {
            match request {
                SocketRequest::Open(peer, named) => self.open(cx, peer, &named),
                SocketRequest::Close(peer) => self.close(cx, peer),
            }
        }

        let mut failed = Vec::new();
        for (&peer, source) in &mut self.by_peer {
            if let Err(cause) = source.take_turn(cx, peer) {
                tracing::info!(writer = source.address, %cause, "connection to another writer ended");
                failed.push(peer);
            }
        }
        for peer in failed {
            self.close(cx, peer);
        }
    }

    /// Ends every connection, which merely closing would not while a forked child has it too.
    pub(super) fn shut_down(&mut self, registry: &Registry) {
        for source in std::mem::take(&mut self.by_peer).into_values() {
            source.close(registry);
        }
    }

    fn open(&mut self, cx: &mut Context<'_>, peer: Peer, named: &PlanSource) {
        match self.dial(named) {
            Ok(dialer) => {
                let source = Source {
                    address: named.resolved.clone(),
                    state: SourceState::Dialing(Box::new(dialer)),
                    is_ready: true,
                };
                self.by_peer.insert(peer, source);
            }
            Err(cause) => {
                tracing::info!(writer = named.resolved, %cause, "cannot dial another writer");
                cx.service.disconnect(peer);
            }
        }
    }

    fn dial(&self, named: &PlanSource) -> Result<Dialer> {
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
        Dialer::new(
            address,
            &self.credentials,
            Purpose::Dispatch,
            self.peer_timeout,
        )
    }

    fn close(&mut self, cx: &mut Context<'_>, peer: Peer) {
        if let Some(source) = self.by_peer.remove(&peer) {
            source.close(cx.registry);
        }
        cx.service.disconnect(peer);
    }
}

impl Source {
    fn take_turn(&mut self, cx: &mut Context<'_>, peer: Peer) -> Result<()> {
        let token = Token(FIRST_TOKEN + peer.0 as usize);
        let was_ready = std::mem::take(&mut self.is_ready);

        if let SourceState::Dialing(dialer) = &mut self.state {
            match dialer.advance()? {
                Some(stream) => self.state = SourceState::Open(stream),
                None => return dialer.watch(cx.registry, token),
            }
        }

        if let SourceState::Open(stream) = &mut self.state
            && (was_ready || cx.service.has_output(peer))
        {
            let occasion = if was_ready {
                Occasion::Event
            } else {
                Occasion::Output
            };
            stream.begin_turn();
            let end = converse(cx.service, peer, stream, occasion)?;

            stream.watch(cx.registry, token, end.has_output)?;
            self.is_ready = end.was_cut || stream.turn_was_cut();
        }
        Ok(())
    }

    fn close(self, registry: &Registry) {
        match self.state {
            SourceState::Dialing(dialer) => dialer.close(registry),
            SourceState::Open(stream) => stream.close(registry),
        }
    }
}
