//! A writer's socket, as all the threads of a process share it.
//!
//! No thread of ours runs it. Whoever needs a reply takes a turn at the socket, and meanwhile takes
//! in the replies that come first, whosever they are. Those have been asked for, so there is room
//! for them, and a reader that pauses holds up no other.

use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use rustix::event::{Timespec, poll};

use super::socket::{Call, Socket};
use crate::Result;
use crate::mailbox::protocol::ReadRequest;
use crate::net::{Address, Credentials};
use crate::sys::sync::unpoisoned;

/// How long a wait lasts, so that its caller notices a cancel.
const WAIT: Duration = Duration::from_millis(10);
/// The same, when a reply that it waits for could arrive without waking it.
const BLIND_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Connection {
    /// Never held across a system call that could take long.
    shared: Mutex<Shared>,
    turn_ended: Condvar,
}

struct Shared {
    /// `None` while a thread has its turn.
    socket: Option<Socket>,
    /// The calls that the next turn will send.
    submitted: Vec<Arc<Call>>,
    /// How many threads wait for the turn to end.
    waiters: usize,
}

impl Connection {
    /// Does no I/O.
    pub(super) fn new(address: Address, credentials: Credentials) -> Arc<Self> {
        let shared = Shared {
            socket: Some(Socket::new(address, credentials)),
            submitted: Vec::new(),
            waiters: 0,
        };
        Arc::new(Self {
            shared: Mutex::new(shared),
            turn_ended: Condvar::new(),
        })
    }

    /// Queues a request. It leaves with the next [`send`](Self::send) or wait.
    pub(super) fn submit(self: &Arc<Self>, request: ReadRequest) -> Chunk {
        let call = Arc::new(Call {
            request,
            reply: OnceLock::new(),
        });
        let mut shared = unpoisoned(self.shared.lock());
        shared.submitted.push(Arc::clone(&call));
        Chunk {
            connection: Arc::clone(self),
            call,
        }
    }

    /// Sends the queued requests, unless another thread has its turn. It does not wait.
    pub(super) fn send(&self) {
        self.take_turn(None);
    }

    /// Advances the socket if it is free, and keeps it for as long as the turn lives.
    fn take_turn(&self, wanted: Option<&Call>) -> Option<Turn<'_>> {
        let mut shared = unpoisoned(self.shared.lock());
        let mut socket = shared.socket.take()?;
        for call in shared.submitted.drain(..) {
            socket.add(call);
        }
        drop(shared);

        let mut turn = Turn {
            connection: self,
            socket: None,
        };
        turn.socket.insert(socket).advance(wanted);
        Some(turn)
    }

    fn wait_for_turn(&self, longest: Duration) {
        let mut shared = unpoisoned(self.shared.lock());
        if shared.socket.is_none() {
            shared.waiters += 1;
            (shared, _) = unpoisoned(self.turn_ended.wait_timeout(shared, longest));
            shared.waiters -= 1;
        }
    }
}

struct Turn<'a> {
    connection: &'a Connection,
    /// `None` only while it is being made or dropped.
    socket: Option<Socket>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut shared = unpoisoned(self.connection.shared.lock());
        shared.socket = self.socket.take();
        if shared.waiters > 0 {
            self.connection.turn_ended.notify_all();
        }
    }
}

/// Some bytes of a piece that have been asked for. Dropping it takes no lock, so a forked child may.
pub(in crate::mailbox) struct Chunk {
    connection: Arc<Connection>,
    call: Arc<Call>,
}

impl Chunk {
    /// What has arrived, if anything.
    pub(super) fn reply(&self) -> Option<&Result<Vec<u8>>> {
        self.call.reply.get()
    }

    /// Takes in what the socket has, without waiting. Returns whether the reply is there.
    pub(in crate::mailbox) fn poll(&self) -> bool {
        if self.reply().is_none() {
            self.connection.take_turn(Some(&self.call));
        }
        self.reply().is_some()
    }

    /// Waits until one of `chunks` may have arrived, or for a few milliseconds.
    pub(in crate::mailbox) fn wait_briefly(chunks: &[&Self]) {
        let mut turns = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            turns.extend(chunk.connection.take_turn(Some(&chunk.call)));
            if chunk.reply().is_some() {
                return;
            }
        }

        if let ([only], []) = (chunks, &turns[..]) {
            return only.connection.wait_for_turn(WAIT);
        }

        let sockets = turns.iter().filter_map(|turn| turn.socket.as_ref());
        let mut fds: Vec<_> = sockets.filter_map(Socket::poll_fd).collect();
        let longest = if fds.len() == chunks.len() {
            WAIT
        } else {
            BLIND_WAIT
        };
        let longest = Timespec {
            tv_sec: 0,
            tv_nsec: longest.subsec_nanos().into(),
        };
        // After a signal or a failure, the caller simply tries again.
        let _ = poll(&mut fds, Some(&longest));
    }
}
