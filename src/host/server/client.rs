//! One connection that a server has accepted.

use std::time::{Duration, Instant};

use mio::{Registry, Token};

use crate::error::error;
use crate::mailbox::{Upload, UploadState};
use crate::net::{MIN_PEER_TIMEOUT, Purpose, ServerHandshake, Stream, TURN_BYTES};
use crate::{Error, ErrorKind, Peer, Result, Service};

/// A connection that has not authenticated in this time is closed.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Client {
    stream: Stream,
    role: ClientRole,
    /// When it took on that role.
    since: Instant,
}

enum ClientRole {
    Unauthenticated(ServerHandshake),
    Coordinator(Peer),
    Consumer {
        upload: Upload,
        /// What had been written when it was let in. Every request is answered, so until more has
        /// been, it has made none.
        handshake_bytes: u64,
    },
}

/// Why a client gets a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// The poller reported it, so there may be something to read.
    Event,
    /// The service has something new to send.
    Output,
}

/// How a turn ended.
pub(super) struct TurnEnd {
    pub(super) has_output: bool,
    pub(super) was_cut: bool,
}

impl Client {
    pub(super) fn new(stream: Stream, handshake: ServerHandshake, now: Instant) -> Self {
        Self {
            stream,
            role: ClientRole::Unauthenticated(handshake),
            since: now,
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

    /// Who it is to the service, if it is a coordinator.
    pub(super) fn peer(&self) -> Option<Peer> {
        match self.role {
            ClientRole::Coordinator(peer) => Some(peer),
            _ => None,
        }
    }

    /// Reads and writes one turn's share. Returns whether there is more to do, for which no event
    /// will come. After an error, the caller closes it.
    pub(super) fn take_turn(
        &mut self,
        service: &mut Service,
        registry: &Registry,
        token: Token,
        occasion: Occasion,
    ) -> Result<bool> {
        self.stream.begin_turn();
        let end = self.exchange(service, occasion)?;
        self.stream.watch(registry, token, end.has_output)?;
        Ok(end.was_cut || self.stream.turn_was_cut())
    }

    /// Whether it has had its time to authenticate, or to make its first request, and has not.
    pub(super) fn is_overdue(&self, now: Instant, peer_timeout: Duration) -> bool {
        let waited = now.saturating_duration_since(self.since);
        match self.role {
            ClientRole::Unauthenticated(_) => waited >= HANDSHAKE_TIMEOUT,
            ClientRole::Coordinator(_) => false,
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
        &self,
        service: &Service,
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

        if let ClientRole::Consumer { upload, .. } = &self.role {
            upload.check(|ticket| service.mailbox_dir(ticket))?;
        }
        self.stream.check_answering(peer_timeout)
    }

    /// Ends the connection, and whatever it has in the service.
    pub(super) fn close(self, service: &mut Service, registry: &Registry, cause: &Error) {
        let from = self.stream.peer_address().map(tracing::field::display);
        match cause.kind() {
            ErrorKind::Unreachable | ErrorKind::Finished | ErrorKind::Cancelled => {
                tracing::debug!(from, %cause, "connection ended");
            }
            _ if self.is_authenticated() => tracing::warn!(from, %cause, "connection dropped"),
            _ => tracing::warn!(from, %cause, "connection refused"),
        }

        let peer = self.peer();
        self.stream.close(registry);
        if let Some(peer) = peer {
            service.disconnect(peer);
        }
    }

    /// Ends the connection alone, for a service that is about to be dropped.
    pub(super) fn shut_down(self) {
        self.stream.shut_down();
    }

    fn exchange(&mut self, service: &mut Service, occasion: Occasion) -> Result<TurnEnd> {
        let stream = &mut self.stream;
        match &mut self.role {
            ClientRole::Unauthenticated(handshake) => match handshake.advance(stream)? {
                Some(purpose) => {
                    self.admit(service, purpose);
                    self.exchange(service, occasion)
                }
                None => Ok(TurnEnd {
                    has_output: handshake.has_output(),
                    was_cut: false,
                }),
            },
            ClientRole::Coordinator(peer) => converse(service, *peer, stream, occasion),
            ClientRole::Consumer { upload, .. } => {
                let state = upload.drive(stream, |ticket| service.mailbox_dir(ticket))?;
                Ok(TurnEnd {
                    has_output: state == UploadState::WaitsToWrite,
                    was_cut: state == UploadState::HasMore,
                })
            }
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
            },
        };
    }
}

pub(super) fn converse(
    service: &mut Service,
    peer: Peer,
    stream: &mut Stream,
    occasion: Occasion,
) -> Result<TurnEnd> {
    let received = match occasion {
        Occasion::Event => service.read_from(peer, stream),
        Occasion::Output => Ok(()),
    };

    // Also after an error, which has queued the reason for the refusal.
    let sent = send_share(service, peer, stream);
    received?;

    Ok(TurnEnd {
        was_cut: sent? >= TURN_BYTES,
        has_output: service.has_output(peer),
    })
}

/// Writes until there is nothing left, the socket is full or the turn is over. Returns how much.
fn send_share(service: &mut Service, peer: Peer, stream: &mut Stream) -> Result<usize> {
    stream.push()?;
    let mut sent = 0;
    while sent < TURN_BYTES {
        match service.transmit(peer, stream)? {
            0 => break,
            written => sent += written,
        }
    }
    Ok(sent)
}
