//! One connection that a server has accepted.
//!
//! When what a client showed in its handshake lapses, it may finish what it has, and is then
//! closed. A coordinator has its open queries. A consumer has the queries that it had read from.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::error::error;
use crate::mailbox::{Upload, UploadState};
use crate::net::{
    ConnectionId, Endpoint, MIN_PEER_TIMEOUT, Purpose, ServerHandshake, Stream, Wakeup,
    send_and_receive,
};
use crate::sys::epoll::{EventKey, Poller};
use crate::{Error, ErrorKind, Peer, Result, Service};

/// A connection that has not authenticated in this time is closed. A handshake takes three round
/// trips with TLS, so this allows for a lost packet or two. A client that is too late dials again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Client {
    stream: Stream,
    role: ClientRole,
    /// When it took on that role.
    since: Instant,
    /// Whether its credentials had lapsed at the last look.
    has_lapsed: bool,
}

enum ClientRole {
    Unauthenticated(ServerHandshake),
    /// A coordinator, or another writer that pulls plans.
    Coordinator(Peer),
    Consumer {
        upload: Upload,
        /// What had been written when it was let in. Every request is answered, so until more has
        /// been, it has made none.
        handshake_bytes: u64,
        /// The tickets of the open queries that it has read from while its credentials held.
        tickets: FxHashSet<u64>,
    },
    /// It has come only to show credentials for that connection.
    Renewal(ConnectionId),
}

impl Client {
    pub(super) fn new(stream: Stream, handshake: ServerHandshake, now: Instant) -> Self {
        Self {
            stream,
            role: ClientRole::Unauthenticated(handshake),
            since: now,
            has_lapsed: false,
        }
    }

    pub(super) fn is_authenticated(&self) -> bool {
        !matches!(self.role, ClientRole::Unauthenticated(_))
    }

    pub(super) fn is_consumer(&self) -> bool {
        matches!(self.role, ClientRole::Consumer { .. })
    }

    /// For a consumer that merely keeps its connection, and would open another if it were closed.
    pub(super) fn idle_since(&self) -> Option<Instant> {
        match &self.role {
            ClientRole::Consumer { upload, .. } => upload.idle_since(),
            _ => None,
        }
    }

    /// Who a coordinator is to the service, and what a renewal would call its connection.
    pub(super) fn coordinator(&self) -> Option<(Peer, ConnectionId)> {
        match self.role {
            ClientRole::Coordinator(peer) => Some((peer, self.stream.id()?)),
            _ => None,
        }
    }

    /// The connection that it has come to renew, if that is its purpose.
    pub(super) fn renewed_connection(&self) -> Option<ConnectionId> {
        match self.role {
            ClientRole::Renewal(id) => Some(id),
            _ => None,
        }
    }

    /// Has the credentials that `renewal` showed count for this client.
    pub(super) fn renew(&mut self, renewal: Self) {
        self.stream.renew_trust(renewal.stream);
    }

    /// Reads and writes one turn's share. Returns whether there is more to do, for which no event
    /// will come. After an error, the caller closes it.
    pub(super) fn take_turn(
        &mut self,
        service: &mut Service,
        wakeup: Wakeup,
        poller: &Poller,
        key: EventKey,
    ) -> Result<bool> {
        if let ClientRole::Unauthenticated(handshake) = &mut self.role {
            self.stream.begin_turn();
            let Some(purpose) = handshake.advance(&mut self.stream)? else {
                self.stream.watch(poller, key, handshake.has_output())?;
                return Ok(self.stream.turn_was_cut());
            };
            self.admit(service, purpose);
        }

        // Before anything is read, so that no query starts once a reload has returned.
        if wakeup == Wakeup::Event {
            self.note_lapse(service);
        }

        let stream = &mut self.stream;
        match &mut self.role {
            ClientRole::Unauthenticated(_) | ClientRole::Renewal(_) => Ok(false),
            &mut ClientRole::Coordinator(peer) => send_and_receive(
                &mut PeerEndpoint { service, peer },
                stream,
                wakeup,
                poller,
                key,
            ),
            ClientRole::Consumer {
                upload, tickets, ..
            } => {
                stream.begin_turn();
                let state = upload.drive(stream, service.spool())?;
                if !self.has_lapsed {
                    tickets.extend(upload.served_tickets());
                }
                stream.watch(poller, key, state == UploadState::WaitsToWrite)?;
                Ok(state == UploadState::HasMore || stream.turn_was_cut())
            }
        }
    }

    /// Whether it has had its time to authenticate, or to make its first request, and has not.
    pub(super) fn is_overdue(&self, now: Instant, peer_timeout: Duration) -> bool {
        let waited = now.saturating_duration_since(self.since);
        match self.role {
            ClientRole::Unauthenticated(_) => waited >= HANDSHAKE_TIMEOUT,
            ClientRole::Coordinator(_) | ClientRole::Renewal(_) => false,
            ClientRole::Consumer {
                handshake_bytes, ..
            } => {
                self.stream.bytes_written() == handshake_bytes
                    && waited >= peer_timeout.max(MIN_PEER_TIMEOUT)
            }
        }
    }

    /// Fails if it has no reason to stay.
    pub(super) fn check(
        &mut self,
        service: &mut Service,
        now: Instant,
        peer_timeout: Duration,
    ) -> Result<()> {
        if self.is_overdue(now, peer_timeout) {
            return Err(if self.is_authenticated() {
                error!(TimedOut, "the consumer did not ask for a mailbox in time")
            } else {
                error!(TimedOut, "the client did not authenticate in time")
            });
        }

        let has_work = match &mut self.role {
            ClientRole::Unauthenticated(_) | ClientRole::Renewal(_) => false,
            ClientRole::Coordinator(peer) => service.is_in_use(*peer),
            ClientRole::Consumer {
                upload, tickets, ..
            } => {
                upload.check()?;
                tickets.retain(|ticket| service.spool().and_then(|it| it.dir(*ticket)).is_some());
                !tickets.is_empty()
            }
        };

        // A lapse that is only now seen gets until the next check, for a renewal that is on its way.
        let had_lapsed = self.has_lapsed;
        self.note_lapse(service);
        if had_lapsed && self.has_lapsed && !has_work {
            return Err(error!(Finished, "its credentials have lapsed"));
        }
        self.stream.check_answering(peer_timeout)
    }

    /// Ends the connection, and whatever it has in the service.
    pub(super) fn close(self, service: &mut Service, cause: &Error) {
        let from = self.stream.peer_address().map(tracing::field::display);
        match cause.kind() {
            ErrorKind::Unreachable | ErrorKind::Finished | ErrorKind::Cancelled => {
                tracing::debug!(from, %cause, "connection ended");
            }
            _ if self.is_authenticated() => tracing::warn!(from, %cause, "connection dropped"),
            _ => tracing::warn!(from, %cause, "connection refused"),
        }

        drop(self.stream);
        if let ClientRole::Coordinator(peer) = self.role {
            service.disconnect(peer);
        }
    }

    fn admit(&mut self, service: &mut Service, purpose: Purpose) {
        self.since = Instant::now();
        self.role = match purpose {
            Purpose::Dispatch => {
                let peer = service.connect();
                tracing::debug!(?peer, "coordinator connected");
                ClientRole::Coordinator(peer)
            }
            Purpose::Fetch => ClientRole::Consumer {
                upload: Upload::new(),
                handshake_bytes: self.stream.bytes_written(),
                tickets: FxHashSet::default(),
            },
            Purpose::Renew(id) => ClientRole::Renewal(id),
        };
    }

    /// Finds whether its credentials have lapsed or been renewed, and tells the service.
    fn note_lapse(&mut self, service: &mut Service) {
        let lapse = self.stream.check_trust().err();
        if lapse.is_some() == self.has_lapsed {
            return;
        }
        self.has_lapsed = lapse.is_some();

        if let Some(cause) = &lapse {
            let from = self.stream.peer_address().map(tracing::field::display);
            tracing::info!(from, %cause, "closing a connection once it is unused");
        }
        if let ClientRole::Coordinator(peer) = self.role {
            service.set_refusal(peer, lapse);
        }
    }
}

/// The service, as one peer's connection sees it.
pub(super) struct PeerEndpoint<'a> {
    pub(super) service: &'a mut Service,
    pub(super) peer: Peer,
}

impl Endpoint for PeerEndpoint<'_> {
    fn receive(&mut self, stream: &mut Stream) -> Result<()> {
        self.service.read_from(self.peer, stream)
    }

    fn transmit(&mut self, stream: &mut Stream) -> Result<usize> {
        self.service.transmit(self.peer, stream)
    }

    fn has_output(&self) -> bool {
        self.service.has_output(self.peer)
    }
}
