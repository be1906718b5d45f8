//! Requests and replies on one connection to a writer, which is opened whenever it is needed.
//!
//! ```text
//! Closed ─▶ Dialing ─▶ Open
//!    ▲         │        │
//!    └─────────┴────────┘ a failure
//! ```
//!
//! A read changes nothing, so it can be asked for again. A writer may therefore close an idle
//! connection at any moment, and a kept one may turn out to be dead, without failing anybody.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rustix::event::PollFd;

use crate::error::error;
use crate::mailbox::protocol::{
    GREETING, MAX_MESSAGE_BYTES, REPLY_HEADER_BYTES, ReadRequest, ReplyHeader,
};
use crate::net::{
    Address, CHECK_INTERVAL, Credentials, DEFAULT_PEER_TIMEOUT, Dialer, Purpose, Stream,
};
use crate::{Error, ErrorKind, Result};

/// How many connections in a row may be lost without a reply.
const MAX_LOSSES: u32 = 3;

/// One request, and the place for its reply.
pub(super) struct Call {
    pub(super) request: ReadRequest,
    pub(super) reply: OnceLock<Result<Vec<u8>>>,
}

/// It never blocks.
pub(super) struct Socket {
    address: Address,
    credentials: Credentials,
    state: State,
    /// The calls that have no reply yet, in the order in which the writer will answer.
    calls: VecDeque<Arc<Call>>,
    /// How many connections have been lost since the last reply.
    losses: u32,
}

enum State {
    Closed,
    Dialing(Box<Dialer>),
    Open(Box<Session>),
}

impl Socket {
    pub(super) fn new(address: Address, credentials: Credentials) -> Self {
        Self {
            address,
            credentials,
            state: State::Closed,
            calls: VecDeque::new(),
            losses: 0,
        }
    }

    pub(super) fn add(&mut self, call: Arc<Call>) {
        if let State::Open(session) = &mut self.state {
            call.request.encode(&mut session.unsent);
        }
        self.calls.push_back(call);
    }

    /// Sends what it can. Then it takes in replies until `wanted` has its own, and no further, so
    /// that later ones wait in the kernel. A failure becomes the reply of every call.
    pub(super) fn advance(&mut self, wanted: Option<&Call>) {
        while let Err(error) = self.try_advance(wanted) {
            let was_open = matches!(self.state, State::Open(_));
            self.state = State::Closed;

            self.losses += 1;
            let may_retry = was_open && error.kind() == ErrorKind::Unreachable;
            if !may_retry || self.losses >= MAX_LOSSES {
                self.fail_calls(&error);
            }
        }
        self.check_answering();
    }

    fn try_advance(&mut self, wanted: Option<&Call>) -> Result<()> {
        while !self.calls.is_empty() {
            match &mut self.state {
                State::Closed => {
                    self.state = State::Dialing(Box::new(Dialer::new(
                        self.address.clone(),
                        &self.credentials,
                        Purpose::Fetch,
                        DEFAULT_PEER_TIMEOUT,
                    )?));
                }
                State::Dialing(dialer) => {
                    let Some(stream) = dialer.advance()? else {
                        break;
                    };
                    self.state = State::Open(Box::new(Session::new(stream, &self.calls)));
                }
                State::Open(session) => {
                    session.stream.send(&mut session.unsent)?;
                    while wanted.is_some_and(|call| call.reply.get().is_none())
                        && let Some(call) = self.calls.front()
                        && let Some(reply) = session.receive(&call.request)?
                    {
                        let reply = reply.map_err(|error| error.on_host(self.address.text()));
                        let _ = call.reply.set(reply);
                        self.calls.pop_front();
                        self.losses = 0;
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    /// A machine that has been silent for a whole timeout gets no second one.
    fn check_answering(&mut self) {
        if let State::Open(session) = &mut self.state
            && session.checked_at.elapsed() >= CHECK_INTERVAL
        {
            session.checked_at = Instant::now();
            if let Err(error) = session.stream.check_answering(DEFAULT_PEER_TIMEOUT) {
                self.state = State::Closed;
                self.fail_calls(&error);
            }
        }
    }

    fn fail_calls(&mut self, error: &Error) {
        self.losses = 0;
        let error = error.clone().on_host(self.address.text());
        for call in self.calls.drain(..) {
            let _ = call.reply.set(Err(error.clone()));
        }
    }

    /// What to wait for before [`advance`](Self::advance) can get further.
    pub(super) fn poll_fd(&self) -> Option<PollFd<'_>> {
        match &self.state {
            State::Closed => None,
            State::Dialing(dialer) => dialer.poll_fd(),
            State::Open(session) => Some(session.stream.poll_fd(!session.unsent.is_empty())),
        }
    }
}

/// A connection on which the writer has let us in.
struct Session {
    stream: Stream,
    unsent: Vec<u8>,
    incoming: Incoming,
    checked_at: Instant,
}

/// The part of a reply that is arriving.
enum Incoming {
    Header(Vec<u8>),
    Body {
        error: Option<ErrorKind>,
        bytes: Vec<u8>,
        filled: usize,
    },
}

impl Session {
    fn new(stream: Stream, calls: &VecDeque<Arc<Call>>) -> Self {
        let mut unsent = GREETING.to_vec();
        for call in calls {
            call.request.encode(&mut unsent);
        }
        Self {
            stream,
            unsent,
            incoming: Incoming::Header(Vec::new()),
            checked_at: Instant::now(),
        }
    }

    /// The reply to `request`, once all of it is there. The outer error ends the connection, and
    /// the inner one is the writer's refusal.
    fn receive(&mut self, request: &ReadRequest) -> Result<Option<Result<Vec<u8>>>> {
        loop {
            match &mut self.incoming {
                Incoming::Header(bytes) => {
                    if !self.stream.expect(bytes, REPLY_HEADER_BYTES)? {
                        return Ok(None);
                    }
                    let header = ReplyHeader::decode(bytes);
                    check_reply_len(header, request)?;
                    self.incoming = Incoming::Body {
                        error: header.error,
                        bytes: vec![0; header.len as usize],
                        filled: 0,
                    };
                }
                Incoming::Body { bytes, filled, .. } if *filled < bytes.len() => {
                    match self.stream.read(&mut bytes[*filled..]) {
                        Ok(0) => return Err(error!(Unreachable, "the connection was closed")),
                        Ok(count) => *filled += count,
                        Err(e) if e.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                        Err(e) => {
                            return Err(error!(Unreachable, "a reply broke off: {e}").caused_by(e));
                        }
                    }
                }
                Incoming::Body { error, bytes, .. } => {
                    let reply = match error {
                        Some(kind) => Err(Error::new(*kind, String::from_utf8_lossy(bytes))),
                        None => Ok(mem::take(bytes)),
                    };
                    self.incoming = Incoming::Header(Vec::new());
                    return Ok(Some(reply));
                }
            }
        }
    }
}

fn check_reply_len(header: ReplyHeader, request: &ReadRequest) -> Result<()> {
    let is_valid = match header.error {
        Some(_) => header.len <= MAX_MESSAGE_BYTES as u64,
        None => header.len == u64::from(request.len),
    };
    if !is_valid {
        return Err(error!(
            Protocol,
            "the writer answered a read of {} bytes with {}", request.len, header.len
        ));
    }
    Ok(())
}
