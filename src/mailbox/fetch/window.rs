//! How far ahead of its readers one input is asked for.
//!
//! Asking is what gives a writer leave to send, so each piece has its own back-pressure although
//! they share a connection. Half of an input's window is shared among its readers, each for the piece
//! that it is at. The other half goes to the pieces that come next, on whatever host, so that they
//! take no round trip of their own.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::connection::{SharedConnection, max_connections};
use super::socket::{Call, Peer};
use crate::mailbox::context::TaskContext;
use crate::mailbox::format::stored_len;
use crate::mailbox::input::SharedInput;
use crate::mailbox::protocol::{MAX_READ_BYTES, ReadRequest};
use crate::net::{ClientSecrets, Credentials};
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Result};

/// What 10 Gbit/s carry in a round trip of 3 ms, twice.
const WINDOW_BYTES: u64 = 8 << 20;
/// The bounds of one piece's share. The upper one is two reads, one to travel while the other is
/// consumed. The lower one keeps a merge of thousands from asking for a few bytes at a time.
const MAX_SHARE_BYTES: u64 = 2 * MAX_READ_BYTES as u64;
const MIN_SHARE_BYTES: u64 = 8 << 10;
/// What it takes in memory to have asked for a piece, beside its bytes.
const PIECE_COST_BYTES: u64 = 512;
/// How many hosts are dialled at once for pieces that are not needed yet. Each takes a system call
/// for every batch that is read meanwhile.
const MAX_UNSENT: usize = 16;
/// How long a wait for one host lasts while others are being dialled.
const WAIT_WHILE_DIALING: Duration = Duration::from_millis(1);

/// Its atomics are Relaxed: they guard no data.
#[derive(Default)]
pub(in crate::mailbox) struct Window {
    /// `None` until a piece is started.
    ahead: Mutex<Option<ReadAhead>>,
    /// Whether `ahead` has connections with requests unsent.
    has_unsent: AtomicBool,
    /// How many readers share the window.
    readers: AtomicU64,
}

/// The remote pieces that no reader has started, by their places in the input.
struct ReadAhead {
    secrets: ClientSecrets,
    /// By writer. Only requests and the process's pool keep them open, as an input may have more
    /// hosts than the process has descriptors.
    connections: HashMap<u64, Weak<SharedConnection>>,
    unasked: BTreeSet<usize>,
    asked: HashMap<usize, Requests>,
    asked_cost: u64,
    /// How many of the asked pieces each writer has, if any, and how many writers may have some.
    asked_of: HashMap<u64, usize>,
    max_writers: usize,
    /// The connections whose requests have not all left, as they are being dialled.
    unsent: Vec<Arc<SharedConnection>>,
}

impl Window {
    /// How many bytes of one piece may be asked for and not consumed.
    fn share(&self) -> u64 {
        let readers = self.readers.load(Relaxed).max(1);
        (WINDOW_BYTES / 2 / readers).clamp(MIN_SHARE_BYTES, MAX_SHARE_BYTES)
    }

    /// Takes the dials for later pieces a step further, as no thread of ours does. Returns the moment
    /// until which the caller may wait before it comes back.
    pub(in crate::mailbox) fn tend(&self, deadline: Deadline) -> Deadline {
        if !self.has_unsent.load(Relaxed) {
            return deadline;
        }
        if let Some(ahead) = &mut *unpoisoned(self.ahead.lock()) {
            self.send(ahead);
        }
        deadline
            .slice(WAIT_WHILE_DIALING)
            .unwrap_or_default()
            .into()
    }

    fn send(&self, ahead: &mut ReadAhead) {
        ahead.unsent.retain(|connection| !connection.send());
        self.has_unsent.store(!ahead.unsent.is_empty(), Relaxed);
    }

    /// Withdraws the requests of a task that has ended.
    pub(in crate::mailbox) fn close(&self) {
        let ahead = unpoisoned(self.ahead.lock()).take();
        let connections = ahead.iter().flat_map(|it| it.connections.values());
        for connection in connections.filter_map(Weak::upgrade) {
            connection.drop_abandoned();
        }
    }
}

/// One reader's way to the hosts of an input, and its share of the window.
pub(in crate::mailbox) struct Route {
    input: Arc<SharedInput>,
    secrets: ClientSecrets,
}

impl Route {
    pub(super) fn new(input: &Arc<SharedInput>, credentials: &Credentials) -> Result<Self> {
        let secrets = ClientSecrets::of(credentials)?;
        input.window.readers.fetch_add(1, Relaxed);
        Ok(Self {
            input: Arc::clone(input),
            secrets,
        })
    }

    /// Asks for the piece at `place`, unless it is local, and for those that follow. It does not wait.
    pub(in crate::mailbox) fn start(&self, place: usize) -> Result<Option<RemotePiece>> {
        let input = &self.input;
        let mut ahead = unpoisoned(input.window.ahead.lock());
        let ahead = match &mut *ahead {
            // What other credentials were given, or refused, says nothing about these.
            Some(ahead) if ahead.secrets == self.secrets => ahead,
            other => other.insert(ReadAhead::new(input, &self.secrets)),
        };

        let requests = if input.is_local(&input.pieces[place]) {
            None
        } else {
            Some(ahead.take(input, place)?)
        };
        ahead.ask_after(input, place);
        input.window.send(ahead);

        Ok(requests.map(|requests| RemotePiece {
            input: Arc::clone(input),
            requests,
            consumed: 0,
            deadline: Deadline::NEVER,
        }))
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.input.window.readers.fetch_sub(1, Relaxed);
    }
}

impl ReadAhead {
    fn new(input: &SharedInput, secrets: &ClientSecrets) -> Self {
        Self {
            secrets: secrets.clone(),
            connections: HashMap::new(),
            unasked: remote_places(input),
            asked: HashMap::new(),
            asked_cost: 0,
            asked_of: HashMap::new(),
            max_writers: max_connections(),
            unsent: Vec::new(),
        }
    }

    /// Hands a piece over to a reader, with its first share asked for.
    fn take(&mut self, input: &SharedInput, place: usize) -> Result<Requests> {
        // Every piece has been started, so the input is being read once more.
        if self.unasked.is_empty() && self.asked.is_empty() {
            self.unasked = remote_places(input);
        }
        self.unasked.remove(&place);

        let asked = self.asked.remove(&place);
        if let Some(requests) = &asked {
            self.asked_cost -= requests.cost();
            match self.asked_of.entry(requests.next.writer) {
                Entry::Occupied(last) if *last.get() == 1 => _ = last.remove(),
                others => _ = others.and_modify(|count| *count -= 1),
            }
        }
        match asked {
            // A failure from before the piece was needed may be long past.
            Some(requests) if !requests.calls.iter().any(|call| call.has_failed()) => Ok(requests),
            _ => self.ask(input, place),
        }
    }

    /// Spends the window's second half on the pieces after `place`. After the last comes the first,
    /// for engines that begin in the middle.
    fn ask_after(&mut self, input: &SharedInput, place: usize) {
        // Waiting until half of that is free makes requests leave many at a time.
        if self.asked_cost > WINDOW_BYTES / 4 {
            return;
        }
        while self.asked_cost < WINDOW_BYTES / 2
            && self.unsent.len() < MAX_UNSENT
            && self.asked_of.len() < self.max_writers
            && let Some(&next) = self.unasked.range(place..).chain(&self.unasked).next()
        {
            self.unasked.remove(&next);

            // An error will come again when the piece is needed.
            if let Ok(requests) = self.ask(input, next) {
                self.asked_cost += requests.cost();
                *self.asked_of.entry(requests.next.writer).or_default() += 1;
                self.asked.insert(next, requests);
            }
        }
    }

    /// Queues the requests for a piece's first share.
    fn ask(&mut self, input: &SharedInput, place: usize) -> Result<Requests> {
        let piece = &input.pieces[place];
        let connection = self.connect(input, place)?;
        if !self.unsent.iter().any(|it| Arc::ptr_eq(it, &connection)) {
            self.unsent.push(Arc::clone(&connection));
        }

        let mut requests = Requests {
            connection,
            next: ReadRequest {
                writer: piece.source.writer,
                file: piece.file(),
                locator: piece.piece.locator,
                position: 0,
                len: 0,
            },
            piece_len: stored_len(&piece.piece),
            calls: VecDeque::new(),
        };
        requests.ask_up_to(input.window.share(), &input.context);
        Ok(requests)
    }

    fn connect(&mut self, input: &SharedInput, place: usize) -> Result<Arc<SharedConnection>> {
        let source = &input.pieces[place].source;
        if let Some(connection) = self.connections.get(&source.writer).and_then(Weak::upgrade) {
            return Ok(connection);
        }
        let connection = SharedConnection::to(Peer {
            address: source.address.clone(),
            secrets: self.secrets.clone(),
            timeout: input.context.locations.peer_timeout,
        })?;
        self.connections
            .insert(source.writer, Arc::downgrade(&connection));
        Ok(connection)
    }
}

fn remote_places(input: &SharedInput) -> BTreeSet<usize> {
    let places = 0..input.pieces.len();
    places
        .filter(|place| !input.is_local(&input.pieces[*place]))
        .collect()
}

/// The reads of one piece.
struct Requests {
    connection: Arc<SharedConnection>,
    /// For the first byte that has not been asked for. Its length is yet to be chosen.
    next: ReadRequest,
    piece_len: u64,
    /// Those whose replies have not been consumed.
    calls: VecDeque<Arc<Call>>,
}

impl Requests {
    /// Queues reads for the bytes before `end`.
    fn ask_up_to(&mut self, end: u64, context: &Arc<TaskContext>) {
        let end = end.min(self.piece_len);
        while self.next.position < end {
            let len = (end - self.next.position).min(MAX_READ_BYTES.into());
            self.next.len = len as u32;
            let call = Call::new(self.next, context);
            self.connection.submit(&call);
            self.calls.push_back(call);
            self.next.position += len;
        }
    }

    /// What a piece that has not been started takes of the window.
    fn cost(&self) -> u64 {
        self.next.position + PIECE_COST_BYTES
    }
}

/// The bytes of a piece on another host. A read that finds none waits briefly, and then says that it
/// would block.
pub(in crate::mailbox) struct RemotePiece {
    input: Arc<SharedInput>,
    requests: Requests,
    consumed: u64,
    /// Ends that wait sooner.
    pub(in crate::mailbox) deadline: Deadline,
}

impl Read for RemotePiece {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let requests = &mut self.requests;
        let Some(call) = requests.calls.front() else {
            return Ok(0);
        };
        let count = match requests.connection.read(call, buffer, self.deadline) {
            Ok(0) => return Err(io::ErrorKind::WouldBlock.into()),
            Ok(count) => count,
            Err(fault) => return Err(io::Error::other(fault)),
        };
        self.consumed += count as u64;
        if self.consumed == call.end() {
            requests.calls.pop_front();
        }

        // The share is filled up once half of it has been consumed.
        let share = self.input.window.share();
        let asked = requests.next.position;
        if asked < requests.piece_len && asked - self.consumed <= share / 2 {
            requests.ask_up_to(asked.saturating_add(share / 2), &self.input.context);
            requests.connection.send();
        }
        Ok(count)
    }
}
