//! From an address to a connection on which the writer has let us in.
//!
//! ```text
//! Unresolved ─▶ Resolving ─▶ Resolved ─▶ Connecting ─▶ a Stream
//!                               ▲            │
//!                               └────────────┘ another try, or the name's next address
//! ```
//!
//! A name is looked up for every dial, since it may have moved. A path or an IP address begins at
//! `Resolved`, and never involves a thread. Nothing is lost by starting again before the handshake
//! is over, so a failure is tried again unless it is an answer, such as a refusal.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::SockAddr;

use super::address::Address;
use super::credentials::Credentials;
use super::handshake::{ClientHandshake, Purpose};
use super::lookup::Lookup;
use super::stream::Stream;
use super::turns::CHECK_INTERVAL;
use crate::error::error;
use crate::sys::epoll::{EventKey, Poller};
use crate::{Error, ErrorKind, Result};

/// A writer drops a handshake that takes too long, as it does if either end stalls. Two more tries
/// get past a stall, and still report a writer that is down at once.
const TRIES_PER_CANDIDATE: u32 = 3;
/// A caller that has missed two of its checks is itself to blame for a dropped handshake.
const IDLE_CALLER_THRESHOLD: Duration = CHECK_INTERVAL.saturating_mul(2);
/// A try that has had no answer for this long makes way for a new one, or for the next candidate.
/// Left to itself, the kernel would wait twice as long each time, and miss the end of a brief cut.
/// This leaves room for its first retransmission, after one second.
const UNANSWERED_TRY_TIME: Duration = Duration::from_secs(2);

/// Opens one connection. It never blocks.
///
/// In an event loop, call [`advance`](Self::advance) and then [`watch`](Self::watch): at first, on
/// each event, and every [`CHECK_INTERVAL`] so that silence is noticed.
/// Its errors do not name the host.
pub(super) struct Dialer {
    address: Address,
    credentials: Credentials,
    purpose: Purpose,
    peer_timeout: Duration,
    state: DialStep,
    /// What the address led to and has not been given up. The first is the one being tried.
    candidates: VecDeque<Candidate>,
    last_advanced: Instant,
}

enum DialStep {
    Unresolved,
    Resolving { lookup: Lookup, is_watched: bool },
    Resolved,
    Connecting(Box<DialTry>),
}

/// One of the socket addresses that the address leads to.
struct Candidate {
    at: SockAddr,
    failures: u32,
    /// Since when its machine has answered none of the tries.
    silent_since: Option<Instant>,
    /// Keeps the tries apart where a router reports the silence at once.
    not_before: Option<Instant>,
}

/// Why a try has ended, which decides what follows it.
enum Setback {
    /// Its machine has not been heard from since then. It may only be cut off for a moment.
    Silent(Instant),
    /// It answered at first, and has now been silent for a whole timeout.
    Lost,
    /// The writer may have dropped the handshake because our caller left it half done.
    CallerWasIdle,
    Failed,
}

/// One try at one candidate.
struct DialTry {
    stream: Stream,
    handshake: ClientHandshake,
    began: Instant,
}

impl Dialer {
    /// Fails if `credentials` could not get a client in at `address`. A candidate whose machine is
    /// silent for `peer_timeout` is given up.
    pub(super) fn new(
        address: Address,
        credentials: &Credentials,
        purpose: Purpose,
        peer_timeout: Duration,
    ) -> Result<Self> {
        credentials.check_for_client(&address)?;
        let state = match address.fixed() {
            Some(_) => DialStep::Resolved,
            None => DialStep::Unresolved,
        };
        Ok(Self {
            candidates: address
                .fixed()
                .cloned()
                .map(Candidate::new)
                .into_iter()
                .collect(),
            address,
            credentials: credentials.clone(),
            purpose,
            peer_timeout,
            state,
            last_advanced: Instant::now(),
        })
    }

    /// Whether [`advance`](Self::advance) would start a thread to look the name up. A caller that
    /// may start none first passes [`Address::resolve`]'s answer to
    /// [`set_candidates`](Self::set_candidates).
    pub(super) fn needs_lookup(&self) -> bool {
        matches!(self.state, DialStep::Unresolved)
    }

    pub(super) fn set_candidates(&mut self, candidates: Vec<SockAddr>) {
        self.candidates = candidates.into_iter().map(Candidate::new).collect();
        self.state = DialStep::Resolved;
    }

    /// Goes as far as it can without waiting. The dialer is spent once it has given a stream or an
    /// error. The stream may hold bytes already, for which no event will come.
    pub(super) fn advance(&mut self) -> Result<Option<Stream>> {
        let mut caller_was_idle = self.last_advanced.elapsed() >= IDLE_CALLER_THRESHOLD;
        self.last_advanced = Instant::now();

        loop {
            match &mut self.state {
                DialStep::Unresolved => {
                    self.state = DialStep::Resolving {
                        lookup: Lookup::start(&self.address)?,
                        is_watched: false,
                    };
                }
                DialStep::Resolving { lookup, .. } => match lookup.answer() {
                    Some(answer) => self.set_candidates(answer?),
                    None => return Ok(None),
                },
                DialStep::Resolved => {
                    if self.is_pausing() {
                        return Ok(None);
                    }
                    caller_was_idle = false;
                    match self.connect() {
                        Ok(attempt) => self.state = DialStep::Connecting(Box::new(attempt)),
                        Err(error) => {
                            let setback = Setback::of(&error, Instant::now(), false);
                            self.recover(error, setback)?;
                        }
                    }
                }
                DialStep::Connecting(attempt) => {
                    let (error, setback) = match attempt
                        .handshake
                        .advance(&mut attempt.stream, self.address.host())
                    {
                        Ok(true) => return Ok(self.take_stream()),
                        Ok(false) => match self.check_attempt() {
                            Ok(()) => return Ok(None),
                            Err(ending) => ending,
                        },
                        Err(error) => {
                            let setback = Setback::of(&error, attempt.began, caller_was_idle);
                            (error, setback)
                        }
                    };
                    self.recover(error, setback)?;
                }
            }
        }
    }

    /// Has `poller` report `key` when the dialer can go on. The stream keeps the same key.
    pub(super) fn watch(&mut self, poller: &Poller, key: EventKey) -> Result<()> {
        match &mut self.state {
            DialStep::Resolving { lookup, is_watched } if !*is_watched => {
                *is_watched = true;
                poller.add(lookup.as_fd(), key)
            }
            DialStep::Connecting(attempt) => {
                let has_output = attempt.handshake.has_output();
                attempt.stream.watch(poller, key, has_output)
            }
            _ => Ok(()),
        }
    }

    /// What [`watch`](Self::watch) would wait for, for a caller that has no poller. `None` during a
    /// pause between tries.
    pub(super) fn poll_fd(&self) -> Option<PollFd<'_>> {
        match &self.state {
            DialStep::Resolving { lookup, .. } => Some(PollFd::new(lookup, PollFlags::IN)),
            DialStep::Connecting(attempt) => {
                Some(attempt.stream.poll_fd(attempt.handshake.has_output()))
            }
            DialStep::Unresolved | DialStep::Resolved => None,
        }
    }

    fn is_pausing(&self) -> bool {
        let not_before = self.candidates.front().and_then(|next| next.not_before);
        not_before.is_some_and(|at| Instant::now() < at)
    }

    fn connect(&self) -> Result<DialTry> {
        let Some(candidate) = self.candidates.front() else {
            return Err(error!(Unreachable, "its name has no address"));
        };
        let secrets = self.credentials.current()?;
        let tls = if self.address.is_unix() {
            None
        } else {
            secrets.certificates.client_session(self.address.host())?
        };

        Ok(DialTry {
            stream: Stream::connect(&candidate.at, tls, self.peer_timeout)?,
            handshake: ClientHandshake::new(&self.credentials, secrets, self.purpose)?,
            began: Instant::now(),
        })
    }

    /// Fails if the try in progress has waited long enough. A writer that is stopped passes, as its
    /// kernel answers for it.
    fn check_attempt(&self) -> Result<(), (Error, Setback)> {
        let DialStep::Connecting(attempt) = &self.state else {
            return Ok(());
        };
        let timeout = self.peer_timeout;
        if attempt.stream.is_connected() {
            let answering = attempt.stream.check_answering(timeout);
            return answering.map_err(|error| (error, Setback::Lost));
        }

        let earlier_silence = self.candidates.front().and_then(|it| it.silent_since);
        let silent_since = earlier_silence.unwrap_or(attempt.began);
        // A long timeout may have been chosen for a slow network.
        let try_time = UNANSWERED_TRY_TIME.max(timeout / 5);
        if attempt.began.elapsed() < try_time && silent_since.elapsed() < timeout {
            return Ok(());
        }
        let error = error!(Unreachable, "cannot connect within {timeout:?}");
        Err((error, Setback::Silent(attempt.began)))
    }

    fn take_stream(&mut self) -> Option<Stream> {
        match std::mem::replace(&mut self.state, DialStep::Resolved) {
            DialStep::Connecting(attempt) => Some(attempt.stream),
            _ => None,
        }
    }

    /// Ends a try, and lines up the next. Gives `error` back if there is none.
    fn recover(&mut self, error: Error, setback: Setback) -> Result<()> {
        self.state = DialStep::Resolved;

        // Any other kind is an answer, which stands.
        if error.kind() != ErrorKind::Unreachable {
            return Err(error);
        }
        let Some(mut candidate) = self.candidates.pop_front() else {
            return Err(error);
        };

        let earlier_silence = candidate.silent_since.take();
        match setback {
            Setback::Silent(began) => {
                let since = earlier_silence.unwrap_or(began);
                if since.elapsed() < self.peer_timeout {
                    candidate.silent_since = Some(since);
                    candidate.not_before = Some(began + CHECK_INTERVAL);
                    self.candidates.push_back(candidate);
                }
            }
            Setback::Lost => {}
            Setback::CallerWasIdle => self.candidates.push_front(candidate),
            Setback::Failed => {
                candidate.failures += 1;
                if candidate.failures < TRIES_PER_CANDIDATE {
                    self.candidates.push_front(candidate);
                }
            }
        }

        if self.candidates.is_empty() {
            return Err(error);
        }
        Ok(())
    }
}

impl Candidate {
    fn new(at: SockAddr) -> Self {
        Self {
            at,
            failures: 0,
            silent_since: None,
            not_before: None,
        }
    }
}

impl Setback {
    /// What `error` means for a try that `began` then.
    fn of(error: &Error, began: Instant, caller_was_idle: bool) -> Self {
        let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<io::Error>());
        match cause.map(io::Error::kind) {
            // The first is how a router, or this kernel, says that the machine did not answer it.
            Some(io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut) => Self::Silent(began),
            Some(io::ErrorKind::ConnectionRefused) => Self::Failed,
            _ if caller_was_idle => Self::CallerWasIdle,
            _ => Self::Failed,
        }
    }
}

#[cfg(test)]
mod tests;
