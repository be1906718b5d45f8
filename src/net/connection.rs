//! A client's connection to one writer, which is dialled whenever it is needed.
//!
//! ```text
//! Closed ─▶ Dialing ─▶ Open
//!    ▲         │        │
//!    └─────────┴────────┘ its owner closes it, as it must after any error
//! ```
//!
//! A connection for dispatch can outlast any token or certificate, and its queries would end with
//! it. So when this end's credentials change, or the writer's lapse, it is *renewed*: a second
//! connection is dialled only for its handshake, which then counts for the first at both ends.

use std::time::{Duration, Instant, SystemTime};

use rustix::event::PollFd;
use socket2::SockAddr;

use super::address::Address;
use super::credentials::Credentials;
use super::dialer::Dialer;
use super::handshake::Purpose;
use super::stream::Stream;
use super::trust::Proof;
use super::turns::{Endpoint, Wakeup, send_and_receive};
use crate::sys::epoll::{EventKey, Poller};
use crate::{Error, Result};

/// How long output waits for a renewal, so that a new query does not overtake it and get refused.
/// It is many times what a handshake takes.
const RENEWAL_TIME: Duration = Duration::from_secs(1);
/// How soon a renewal that failed is tried again, which keeps those waits to a tenth of the time.
const RENEWAL_INTERVAL: Duration = RENEWAL_TIME.saturating_mul(10);

/// It never blocks, and its errors do not name the host.
///
/// An event loop calls [`take_turn`](Self::take_turn). A caller without one calls
/// [`advance`](Self::advance), and waits on [`poll_fd`](Self::poll_fd). Both call
/// [`check_answering`](Self::check_answering) every [`CHECK_INTERVAL`](super::CHECK_INTERVAL).
pub(crate) struct Connection {
    target: Target,
    /// Without them, a dial waits for [`Self::set_candidates`].
    has_lookup_threads: bool,
    state: ConnectionState,
    /// The generation of the credentials when the writer was last shown them.
    shown: u64,
    renewal: Option<Renewal>,
}

/// Whom to dial, and how.
struct Target {
    address: Address,
    credentials: Credentials,
    purpose: Purpose,
    peer_timeout: Duration,
}

enum ConnectionState {
    Closed,
    Dialing(Box<Dialer>),
    Open(Box<Stream>),
}

/// Whether the writer at the other end may be given new work.
pub(crate) enum Verdict {
    /// Until then, or for ever, unless the credentials change. So it is while there is no stream.
    Trusted(Option<SystemTime>),
    /// Its proof has lapsed, but a renewal may yet mend that, within [`RENEWAL_TIME`].
    InDoubt,
    Lapsed(Error),
}

/// A renewal that has not succeeded.
struct Renewal {
    /// `None` once it has failed.
    dialer: Option<Box<Dialer>>,
    /// Whether one with the same credentials has failed before it.
    is_retry: bool,
    generation: u64,
    began: Instant,
    advanced_at: Instant,
}

impl Connection {
    /// Does no I/O. A writer whose machine is silent for `peer_timeout` is given up.
    pub(crate) fn new(
        address: Address,
        credentials: &Credentials,
        purpose: Purpose,
        peer_timeout: Duration,
    ) -> Self {
        Self {
            target: Target {
                address,
                credentials: credentials.clone(),
                purpose,
                peer_timeout,
            },
            has_lookup_threads: true,
            state: ConnectionState::Closed,
            shown: 0,
            renewal: None,
        }
    }

    /// Says whether it may start threads to look its name up, as it does by default.
    pub(crate) fn with_lookup_threads(self, has_lookup_threads: bool) -> Self {
        Self {
            has_lookup_threads,
            ..self
        }
    }

    pub(crate) fn address(&self) -> &Address {
        &self.target.address
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(self.state, ConnectionState::Closed)
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, ConnectionState::Open(_))
    }

    pub(crate) fn close(&mut self) {
        self.state = ConnectionState::Closed;
        self.renewal = None;
    }

    /// Dials as far as it can without waiting, and gives the stream once it is open. A new stream
    /// may hold bytes already, for which no event will come.
    pub(crate) fn advance(&mut self) -> Result<Option<&mut Stream>> {
        if self.is_closed() {
            let target = &self.target;
            self.shown = target.credentials.generation();
            let dialer = target.dial(target.address.clone(), target.purpose)?;
            self.state = ConnectionState::Dialing(dialer);
        }

        if !self.awaits_lookup()
            && let ConnectionState::Dialing(dialer) = &mut self.state
            && let Some(stream) = dialer.advance()?
        {
            self.state = ConnectionState::Open(Box::new(stream));
        }

        match &mut self.state {
            ConnectionState::Open(stream) => Ok(Some(stream)),
            _ => Ok(None),
        }
    }

    /// What to wait for before there is more to do. `None` if only time will help.
    pub(crate) fn poll_fd(&self, has_output: bool) -> Option<PollFd<'_>> {
        match &self.state {
            ConnectionState::Closed => None,
            ConnectionState::Dialing(dialer) => dialer.poll_fd(),
            ConnectionState::Open(stream) => Some(stream.poll_fd(has_output)),
        }
    }

    /// Fails if it is open, and the writer's machine has been silent for too long. A dial keeps its
    /// own time.
    pub(crate) fn check_answering(&self) -> Result<()> {
        match &self.state {
            ConnectionState::Open(stream) => stream.check_answering(self.target.peer_timeout),
            _ => Ok(()),
        }
    }

    /// Whether it waits for its owner to look its name up.
    pub(crate) fn awaits_lookup(&self) -> bool {
        !self.has_lookup_threads
            && matches!(&self.state, ConnectionState::Dialing(dialer) if dialer.needs_lookup())
    }

    /// Takes the answer that it [awaits](Self::awaits_lookup).
    pub(crate) fn set_candidates(&mut self, candidates: Vec<SockAddr>) {
        if let ConnectionState::Dialing(dialer) = &mut self.state {
            dialer.set_candidates(candidates);
        }
    }

    /// Dials if `endpoint` has output, or else [sends and receives](send_and_receive) one turn's share. Returns
    /// whether it needs another turn, for which no event will come.
    pub(crate) fn take_turn(
        &mut self,
        endpoint: &mut impl Endpoint,
        wakeup: Wakeup,
        poller: &Poller,
        key: EventKey,
    ) -> Result<bool> {
        if self.is_closed() && !endpoint.has_output() {
            return Ok(false);
        }

        // While a handshake is under way nothing is read, so its events are lost.
        let was_open = self.is_open();
        let has_missed_events = !was_open || self.is_renewing();
        self.renew(poller, key);
        if self.is_renewing() && wakeup != Wakeup::UrgentOutput {
            return Ok(false);
        }

        if let Some(stream) = self.advance()? {
            if !was_open {
                endpoint.on_open(stream);
            }
            let wakeup = if has_missed_events {
                Wakeup::Event
            } else {
                wakeup
            };
            return send_and_receive(endpoint, stream, wakeup, poller, key);
        }

        if let ConnectionState::Dialing(dialer) = &mut self.state {
            dialer.watch(poller, key)?;
        }
        Ok(false)
    }

    /// Whether it should get a turn even without an event, since a handshake must keep its time.
    pub(crate) fn needs_turn(&mut self) -> bool {
        matches!(self.state, ConnectionState::Dialing(_))
            || self.is_renewing()
            || self.is_renewal_due()
    }

    pub(crate) fn verdict(&mut self) -> Verdict {
        let ConnectionState::Open(stream) = &mut self.state else {
            return Verdict::Trusted(None);
        };
        let has_failed = |renewal: &Renewal| renewal.dialer.is_none() || renewal.is_retry;
        match stream.check_trust() {
            Ok(until) => Verdict::Trusted(until),
            Err(cause) if self.renewal.as_ref().is_some_and(has_failed) => Verdict::Lapsed(cause),
            Err(_) => Verdict::InDoubt,
        }
    }

    /// Why the writer is no longer to be trusted, once a renewal has failed to mend that.
    pub(crate) fn lapse(&mut self) -> Option<Error> {
        match self.verdict() {
            Verdict::Lapsed(cause) => Some(cause),
            Verdict::Trusted(_) | Verdict::InDoubt => None,
        }
    }

    fn is_renewing(&self) -> bool {
        self.renewal.as_ref().is_some_and(|it| it.dialer.is_some())
    }

    fn is_renewal_due(&mut self) -> bool {
        let ConnectionState::Open(stream) = &mut self.state else {
            return false;
        };
        let generation = self.target.credentials.generation();
        if let Some(last) = &self.renewal {
            let is_time = last.generation != generation || last.began.elapsed() >= RENEWAL_INTERVAL;
            return last.dialer.is_none() && is_time;
        }

        let is_local = stream
            .trust
            .as_ref()
            .is_some_and(|it| matches!(it.proof, Proof::Local));
        !is_local && (self.shown != generation || stream.check_trust().is_err())
    }

    /// Begins a renewal if one is due, and takes it as far as it can go. Its failure leaves the
    /// connection as it was.
    fn renew(&mut self, poller: &Poller, key: EventKey) {
        let is_due = self.is_renewal_due();
        let ConnectionState::Open(stream) = &mut self.state else {
            return;
        };
        if is_due {
            let generation = self.target.credentials.generation();
            let last = self.renewal.as_ref();
            self.renewal = Some(Renewal {
                is_retry: last.is_some_and(|last| last.generation == generation),
                generation,
                dialer: self.target.dial_renewal(stream),
                began: Instant::now(),
                advanced_at: Instant::now(),
            });
        }

        let Some(renewal) = &mut self.renewal else {
            return;
        };
        let Some(mut dialer) = renewal.dialer.take() else {
            return;
        };

        // The time for which a threadless owner was away is not the writer's fault.
        let now = Instant::now();
        if now - std::mem::replace(&mut renewal.advanced_at, now) >= RENEWAL_TIME {
            renewal.began = now;
        }

        match dialer.advance() {
            Ok(Some(fresh)) => {
                stream.renew_trust(fresh);
                self.shown = renewal.generation;
                self.renewal = None;
            }
            Ok(None) if renewal.began.elapsed() < RENEWAL_TIME => {
                renewal.dialer = dialer.watch(poller, key).is_ok().then_some(dialer);
            }
            Ok(None) => {}
            Err(cause) => {
                let writer = self.target.address.text();
                tracing::warn!(writer, %cause, "cannot renew a connection's credentials");
            }
        }
    }
}

impl Target {
    fn dial(&self, address: Address, purpose: Purpose) -> Result<Box<Dialer>> {
        Dialer::new(address, &self.credentials, purpose, self.peer_timeout).map(Box::new)
    }

    /// Dials the writer at the other end of `stream`, wherever its name leads by now. `None` if
    /// the stream has been lost.
    fn dial_renewal(&self, stream: &Stream) -> Option<Box<Dialer>> {
        let mut address = self.address.clone();
        if !address.is_unix() {
            address = address.at_ip(stream.peer_address()?.ip());
        }
        self.dial(address, Purpose::Renew(stream.id()?)).ok()
    }
}
