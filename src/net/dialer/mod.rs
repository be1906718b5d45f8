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
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::PollFlags;
use socket2::SockAddr;

use super::address::Address;
use super::credentials::Credentials;
use super::handshake::{Handshake, Purpose};
use super::lookup::Lookup;
use super::poller::wait_briefly;
use super::stream::Stream;
use crate::error::error;
use crate::{Error, ErrorKind, Result};

/// A writer drops a handshake that takes too long, as it does if either end stalls.
const TRIES_PER_CANDIDATE: u32 = 3;
/// A caller that stays away for this long is itself to blame for a dropped handshake.
const IDLE_CALLER_THRESHOLD: Duration = Duration::from_secs(1);

/// Opens one connection. It never blocks, unless asked to [`wait`](Self::wait).
///
/// In an event loop, call [`advance`](Self::advance) and then [`watch`](Self::watch): at first, on
/// each event, and every [`CHECK_INTERVAL`](super::CHECK_INTERVAL) so that silence is noticed.
/// Its errors do not name the host.
pub(crate) struct Dialer {
    address: Address,
    credentials: Credentials,
    purpose: Purpose,
    peer_timeout: Duration,
    state: State,
    /// What the address led to and has not been given up. The first is the one being tried.
    candidates: VecDeque<SockAddr>,
    /// How often the first candidate has failed.
    failures: u32,
    last_advanced: Instant,
}

enum State {
    Unresolved,
    Resolving { lookup: Lookup, is_watched: bool },
    Resolved,
    Connecting(Box<Attempt>),
}

/// One try at one candidate.
struct Attempt {
    stream: Stream,
    handshake: Handshake,
    began: Instant,
}

impl Dialer {
    /// Fails if `credentials` could not get a client in at `address`. A candidate whose machine is
    /// silent for `peer_timeout` is given up.
    pub(crate) fn new(
        address: Address,
        credentials: &Credentials,
        purpose: Purpose,
        peer_timeout: Duration,
    ) -> Result<Self> {
        credentials.check_for_client(&address)?;
        let state = match address.fixed() {
            Some(_) => State::Resolved,
            None => State::Unresolved,
        };
        Ok(Self {
            candidates: address.fixed().into_iter().cloned().collect(),
            address,
            credentials: credentials.clone(),
            purpose,
            peer_timeout,
            state,
            failures: 0,
            last_advanced: Instant::now(),
        })
    }

    /// Whether [`advance`](Self::advance) would start a thread to look the name up. A caller that
    /// may start none first passes [`Address::resolve`]'s answer to
    /// [`set_candidates`](Self::set_candidates).
    pub(crate) fn needs_lookup(&self) -> bool {
        matches!(self.state, State::Unresolved)
    }

    pub(crate) fn set_candidates(&mut self, candidates: Vec<SockAddr>) {
        self.candidates = candidates.into();
        self.state = State::Resolved;
    }

    /// Goes as far as it can without waiting. The dialer is spent once it has given a stream or an
    /// error. The stream may hold bytes already, for which no event will come.
    pub(crate) fn advance(&mut self) -> Result<Option<Stream>> {
        let mut caller_was_idle = self.last_advanced.elapsed() >= IDLE_CALLER_THRESHOLD;
        self.last_advanced = Instant::now();

        loop {
            match &mut self.state {
                State::Unresolved => {
                    self.state = State::Resolving {
                        lookup: Lookup::start(&self.address)?,
                        is_watched: false,
                    };
                }
                State::Resolving { lookup, .. } => match lookup.answer() {
                    Some(answer) => self.set_candidates(answer?),
                    None => return Ok(None),
                },
                State::Resolved => {
                    caller_was_idle = false;
                    match self.connect() {
                        Ok(attempt) => self.state = State::Connecting(Box::new(attempt)),
                        Err(error) => self.fail(error, 1)?,
                    }
                }
                State::Connecting(attempt) => match attempt.shake_hands(&self.credentials) {
                    Ok(true) => return Ok(self.take_stream()),
                    Ok(false) => match attempt.check_answering(self.peer_timeout) {
                        Ok(()) => return Ok(None),
                        // It has had a whole timeout, and gets no second one.
                        Err(error) => self.fail(error, TRIES_PER_CANDIDATE)?,
                    },
                    Err(error) if caller_was_idle => self.fail(error, 0)?,
                    Err(error) => self.fail(error, 1)?,
                },
            }
        }
    }

    /// Registers whatever it is waiting for now. The stream keeps the same token.
    pub(crate) fn watch(&mut self, registry: &Registry, token: Token) -> Result<()> {
        match &mut self.state {
            State::Resolving { lookup, is_watched } if !*is_watched => {
                *is_watched = true;
                let source = &mut SourceFd(&lookup.as_fd().as_raw_fd());
                registry
                    .register(source, token, Interest::READABLE)
                    .map_err(|e| Error::os("watch a name lookup", e))
            }
            State::Connecting(attempt) => {
                let has_output = attempt.handshake.has_output();
                attempt.stream.watch(registry, token, has_output)
            }
            _ => Ok(()),
        }
    }

    /// Blocks until the connection is open. `check` is called every 10 ms, and its error ends the wait.
    pub(crate) fn wait(mut self, mut check: impl FnMut() -> Result<()>) -> Result<Stream> {
        loop {
            if let Some(stream) = self.advance()? {
                return Ok(stream);
            }

            check()?;
            match &self.state {
                State::Resolving { lookup, .. } => wait_briefly(lookup.as_fd(), PollFlags::IN),
                State::Connecting(attempt) => {
                    attempt.stream.wait_briefly(attempt.handshake.has_output());
                }
                State::Unresolved | State::Resolved => {}
            }
        }
    }

    /// Gives up, and ends a connection that a forked child would otherwise keep open.
    pub(crate) fn close(mut self, registry: &Registry) {
        if let Some(stream) = self.take_stream() {
            stream.close(registry);
        }
    }

    fn connect(&self) -> Result<Attempt> {
        let Some(to) = self.candidates.front() else {
            return Err(error!(Unreachable, "its name has no address"));
        };
        Ok(Attempt {
            stream: Stream::connect(&self.address, to, &self.credentials, self.peer_timeout)?,
            handshake: Handshake::new(Some(self.purpose))?,
            began: Instant::now(),
        })
    }

    fn take_stream(&mut self) -> Option<Stream> {
        match std::mem::replace(&mut self.state, State::Resolved) {
            State::Connecting(attempt) => Some(attempt.stream),
            _ => None,
        }
    }

    /// Ends a try that uses up `tries` of its candidate's. Gives `error` back if it was the last.
    fn fail(&mut self, error: Error, tries: u32) -> Result<()> {
        if let Some(stream) = self.take_stream() {
            stream.shut_down();
        }

        self.failures += tries;
        if self.failures >= TRIES_PER_CANDIDATE {
            self.candidates.pop_front();
            self.failures = 0;
        }

        // Any other kind is an answer, which stands.
        if error.kind() == ErrorKind::Unreachable && !self.candidates.is_empty() {
            Ok(())
        } else {
            Err(error)
        }
    }
}

impl Attempt {
    /// True once the writer has let us in.
    fn shake_hands(&mut self, credentials: &Credentials) -> Result<bool> {
        self.handshake.drive_client(&mut self.stream, credentials)
    }

    /// A writer that is stopped passes this, as its kernel answers for it.
    fn check_answering(&self, timeout: Duration) -> Result<()> {
        if self.began.elapsed() < timeout {
            Ok(())
        } else if self.stream.is_connected() {
            self.stream.check_answering(timeout)
        } else {
            Err(error!(Unreachable, "cannot connect within {timeout:?}"))
        }
    }
}

#[cfg(test)]
mod tests;
