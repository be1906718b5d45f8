//! Requests and replies on one connection to a writer, which is opened whenever it is needed.
//!
//! A read changes nothing, so it can be asked for again. A writer may therefore close an idle
//! connection at any moment, and a kept one may turn out to be dead, without failing anybody. And
//! closing it is how a consumer takes requests back.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, poll};

use crate::error::error;
use crate::mailbox::context::TaskContext;
use crate::mailbox::protocol::{ReadRequest, ReplyHeader};
use crate::mailbox::reader::Fault;
use crate::net::{Address, CHECK_INTERVAL, ClientSecrets, Connection, Purpose};
use crate::sys::sync::unpoisoned;
use crate::{Error, ErrorKind, Result};

/// How many connections in a row may be lost without a byte of a reply: one that had been kept, one
/// that the writer closed as it was opened, and one to be sure.
const MAX_LOSSES: u32 = 3;
/// How much of another call's reply is read at once. It is on the stack.
const SPILL_BYTES: usize = 32 << 10;

/// A writer, and how to reach it.
#[derive(Clone, PartialEq)]
pub(super) struct Peer {
    pub(super) address: String,
    pub(super) secrets: ClientSecrets,
    pub(super) timeout: Duration,
}

/// Names the host in an error, and its address as a likely cause if it is one.
fn explain(error: Error, address: &Address) -> Error {
    let text = address.text();
    if error.kind() != ErrorKind::Unreachable || !address.is_of_one_machine() {
        return error.on_host(text);
    }
    let error = error!(
        Unreachable,
        "{error} (the address {text} leads to the consumer's own machine; if the producer is on \
         another, its writer must advertise one that other machines can reach)"
    );
    error.on_host(text)
}

/// One request, and what has arrived of its reply while its caller was not at the socket.
pub(super) struct Call {
    request: ReadRequest,
    task: Arc<TaskContext>,
    arrived: Mutex<Arrived>,
}

#[derive(Default)]
struct Arrived {
    bytes: VecDeque<u8>,
    /// What comes after those bytes.
    fault: Option<Fault>,
}

impl Call {
    pub(super) fn new(request: ReadRequest, task: &Arc<TaskContext>) -> Arc<Self> {
        Arc::new(Self {
            request,
            task: Arc::clone(task),
            arrived: Mutex::default(),
        })
    }

    /// Where in the piece its bytes end.
    pub(super) fn end(&self) -> u64 {
        self.request.position + u64::from(self.request.len)
    }

    pub(super) fn has_failed(&self) -> bool {
        unpoisoned(self.arrived.lock()).fault.is_some()
    }

    /// Whether [`read`](Self::read) has something to give.
    pub(super) fn has_news(&self) -> bool {
        let arrived = unpoisoned(self.arrived.lock());
        !arrived.bytes.is_empty() || arrived.fault.is_some()
    }

    /// Consumes what has arrived, which may be nothing.
    pub(super) fn read(&self, buffer: &mut [u8]) -> Result<usize, Fault> {
        let mut arrived = unpoisoned(self.arrived.lock());
        match (arrived.bytes.read(buffer), &arrived.fault) {
            (Ok(count @ 1..), _) => Ok(count),
            (_, Some(fault)) => Err(fault.clone()),
            (_, None) => Ok(0),
        }
    }
}

/// A call whose reply has not all been taken from the socket.
struct Pending {
    call: Weak<Call>,
    /// The part of its request that is still to come.
    rest: ReadRequest,
    /// It was added in the middle of a dial, whose failure is then too old to count against it.
    has_joined_dial: bool,
}

impl Pending {
    /// `None` if nobody wants the reply any more.
    fn wanted_call(&self) -> Option<Arc<Call>> {
        self.call.upgrade().filter(|call| !call.task.has_ended())
    }

    fn fail(&self, fault: Fault) {
        if let Some(call) = self.wanted_call() {
            unpoisoned(call.arrived.lock()).fault = Some(fault);
        }
    }
}

/// It blocks only in [`wait`](Self::wait).
pub(super) struct Socket {
    connection: Connection,
    /// In the order in which the writer will answer.
    pending: VecDeque<Pending>,
    /// While the connection is open, the requests that it has not taken yet.
    unsent: Vec<u8>,
    decoder: ReplyDecoder,
    /// How many connections have been lost since the last bytes of a reply.
    losses: u32,
    /// When the writer's machine was last checked for silence.
    checked_at: Instant,
}

impl Socket {
    /// Does no I/O.
    pub(super) fn new(peer: Peer) -> Result<Self> {
        let address = Address::parse(&peer.address)?;
        let credentials = peer.secrets.to_credentials();
        Ok(Self {
            connection: Connection::new(address, &credentials, Purpose::Fetch, peer.timeout),
            pending: VecDeque::new(),
            unsent: Vec::new(),
            decoder: ReplyDecoder::default(),
            losses: 0,
            checked_at: Instant::now(),
        })
    }

    pub(super) fn is_dialing(&self) -> bool {
        !self.connection.is_closed() && !self.connection.is_open()
    }

    pub(super) fn add(&mut self, call: Weak<Call>) {
        let Some(request) = call.upgrade().map(|call| call.request) else {
            return;
        };
        if self.connection.is_open() {
            request.encode(&mut self.unsent);
        }
        self.pending.push_back(Pending {
            call,
            rest: request,
            has_joined_dial: self.is_dialing(),
        });
    }

    /// Ends the connection or the dial if half of its calls are no longer wanted. The writer then
    /// does not serve those, and the others are asked for again. Fewer are left to be passed over.
    pub(super) fn drop_abandoned(&mut self) {
        let is_wanted = |pending: &Pending| pending.wanted_call().is_some();
        let abandoned = self.pending.iter().filter(|it| !is_wanted(it)).count();
        if abandoned > 0 && 2 * abandoned >= self.pending.len() {
            self.close();
            self.pending.retain(is_wanted);
            for pending in &mut self.pending {
                pending.has_joined_dial = false;
            }
            self.losses = 0;
        }
    }

    /// Sends what it can. Given a call, it then takes in replies until it comes to that one's, and
    /// reads from that straight into the buffer. Later ones wait in the kernel. Returns how many
    /// bytes the buffer got. A failure becomes the reply of the calls that it concerns.
    pub(super) fn advance(&mut self, mut wanted: Option<(&Call, &mut [u8])>) -> usize {
        loop {
            let error = match self.try_advance(&mut wanted) {
                Ok(0) => break,
                Ok(count) => return count,
                Err(error) => error,
            };

            let was_open = self.connection.is_open();
            self.close();
            self.losses += 1;
            if !was_open || error.kind() != ErrorKind::Unreachable || self.losses >= MAX_LOSSES {
                self.fail_calls(error);
            }
        }

        // A machine that has been silent for a whole timeout gets no second one.
        if self.checked_at.elapsed() >= CHECK_INTERVAL {
            self.checked_at = Instant::now();
            if let Err(error) = self.connection.check_answering() {
                self.close();
                self.fail_calls(error);
            }
        }
        0
    }

    fn try_advance(&mut self, wanted: &mut Option<(&Call, &mut [u8])>) -> Result<usize> {
        if self.pending.is_empty() {
            return Ok(0);
        }
        let was_open = self.connection.is_open();
        let Some(stream) = self.connection.advance()? else {
            return Ok(0);
        };

        // A new connection is asked for all that is still wanted.
        if !was_open {
            self.pending.retain(|it| it.wanted_call().is_some());
            for pending in &mut self.pending {
                pending.has_joined_dial = false;
                pending.rest.encode(&mut self.unsent);
            }
        }
        stream.send(&mut self.unsent)?;

        match wanted {
            Some((call, buffer)) => self.receive(call, buffer),
            None => Ok(0),
        }
    }

    fn close(&mut self) {
        self.connection.close();
        self.unsent.clear();
        self.decoder = ReplyDecoder::default();
    }

    /// The connection is open.
    fn receive(&mut self, wanted: &Call, buffer: &mut [u8]) -> Result<usize> {
        let mut spill = None;

        while !wanted.has_failed()
            && let Some(first) = self.pending.front_mut()
            && let Some(stream) = self.connection.advance()?
        {
            let is_wanted = std::ptr::eq(first.call.as_ptr(), wanted);
            let room = match is_wanted {
                true => &mut *buffer,
                false => spill.get_or_insert([0; SPILL_BYTES]),
            };

            let count = match self.decoder.read(stream, first.rest.len, room)? {
                Ok(0) => break,
                Ok(count) => count,
                Err(refusal) => {
                    first.fail(match explain(refusal, self.connection.address()) {
                        error if error.kind() == ErrorKind::Unreachable => Fault::Host(error),
                        error => Fault::File(error),
                    });
                    self.pending.pop_front();
                    self.losses = 0;
                    continue;
                }
            };

            if !is_wanted && let Some(call) = first.wanted_call() {
                let bytes = &mut unpoisoned(call.arrived.lock()).bytes;
                bytes.reserve_exact(first.rest.len as usize);
                bytes.extend(&room[..count]);
            }
            first.rest.skip(count);
            if first.rest.len == 0 {
                self.pending.pop_front();
            }
            self.losses = 0;
            if is_wanted {
                return Ok(count);
            }
        }
        Ok(0)
    }

    /// Gives `error` to the calls that the closed connection was for.
    fn fail_calls(&mut self, error: Error) {
        use ErrorKind::{Busy, Protocol, Unreachable, WrongVersion};
        let error = explain(error, self.connection.address());
        let fault = match error.kind() {
            Unreachable | Busy | Protocol | WrongVersion => Fault::Host(error),
            // Such as this process's credentials, or its limit on descriptors.
            _ => Fault::Consumer(error),
        };

        self.losses = 0;
        self.pending.retain_mut(|pending| {
            let gets_next_dial = mem::take(&mut pending.has_joined_dial);
            if !gets_next_dial {
                pending.fail(fault.clone());
            }
            gets_next_dial
        });
    }

    /// Waits until [`advance`](Self::advance) may get further, or for `longest`, which is brief.
    pub(super) fn wait(&self, longest: Duration) {
        let mut fd = self.connection.poll_fd(!self.unsent.is_empty());
        let longest = Timespec {
            tv_sec: 0,
            tv_nsec: longest.subsec_nanos().into(),
        };
        // After a signal or a failure, the caller simply tries again.
        let _ = poll(fd.as_mut_slice(), Some(&longest));
    }
}

/// Takes replies apart, however their bytes arrive.
#[derive(Default)]
pub(in crate::mailbox) struct ReplyDecoder {
    /// As much as has arrived of the header, and then of a refusal's message.
    head: Vec<u8>,
    is_in_body: bool,
}

impl ReplyDecoder {
    /// Reads into `room` from the reply of which `left` bytes are still to come, and returns how many
    /// there were. The outer error ends the connection, and the inner one is the writer's refusal.
    pub(in crate::mailbox) fn read(
        &mut self,
        stream: &mut impl Read,
        left: u32,
        room: &mut [u8],
    ) -> Result<Result<usize>> {
        if !self.is_in_body {
            if !self.fill_head(stream, ReplyHeader::BYTES)? {
                return Ok(Ok(0));
            }
            let header = ReplyHeader::decode(std::array::from_fn(|i| self.head[i]), left)?;

            if let Some(kind) = header.refusal {
                if !self.fill_head(stream, ReplyHeader::BYTES + header.len as usize)? {
                    return Ok(Ok(0));
                }
                let head = mem::take(&mut self.head);
                let message = String::from_utf8_lossy(&head[ReplyHeader::BYTES..]);
                return Ok(Err(Error::new(kind, message)));
            }
            self.head.clear();
        }

        let len = room.len().min(left as usize);
        let count = read_some(stream, &mut room[..len])?;
        self.is_in_body = count < left as usize;
        Ok(Ok(count))
    }

    /// True once `head` has `len` bytes.
    fn fill_head(&mut self, stream: &mut impl Read, len: usize) -> Result<bool> {
        while self.head.len() < len {
            let filled = self.head.len();
            self.head.resize(len, 0);
            let count = read_some(stream, &mut self.head[filled..])?;
            self.head.truncate(filled + count);
            if count == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Returns 0 if it would block.
fn read_some(stream: &mut impl Read, buffer: &mut [u8]) -> Result<usize> {
    match stream.read(buffer) {
        Ok(0) => Err(error!(Unreachable, "the connection was closed")),
        Ok(count) => Ok(count),
        Err(e) if e.kind() == io::ErrorKind::WouldBlock => Ok(0),
        Err(e) => Err(error!(Unreachable, "a reply broke off: {e}").caused_by(e)),
    }
}
