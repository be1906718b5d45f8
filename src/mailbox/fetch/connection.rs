//! A writer's socket, as all the threads of a process share it.
//!
//! No thread of ours runs it. Whoever needs a reply takes a turn at the socket, and meanwhile takes
//! in the replies that come first, whosever they are. Those have been asked for, so there is room
//! for them, and a reader that pauses holds up no other.
//!
//! The connections belong to the process and not to a `Fetcher`, as many programs make one of those
//! for each task.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use super::socket::{Call, Peer, Socket};
use crate::mailbox::protocol::IDLE_TIMEOUT;
use crate::mailbox::reader::Fault;
use crate::sys::fork::{ForkGuard, without_fork};
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Result};

/// How long a wait lasts, so that its caller notices a cancel.
const WAIT: Duration = Duration::from_millis(10);

/// The most that a process keeps for later, and the most on which one input is asked for ahead. The
/// rest of its descriptors are the engine's, however many hosts there are.
pub(super) fn max_connections() -> usize {
    (crate::sys::file::descriptor_limit() / 4) as usize
}

pub(super) struct SharedConnection {
    /// Never held across a system call that could take long.
    shared: Mutex<Shared>,
    turn_ended: Condvar,
}

struct Shared {
    /// `None` while a thread has its turn.
    socket: Option<Socket>,
    /// The calls that the next turn will send.
    submitted: Vec<Weak<Call>>,
    /// Whether a task has ended since the last turn began.
    may_have_abandoned: bool,
    /// How many threads wait for the turn to end.
    waiters: usize,
}

impl SharedConnection {
    /// The process's connection to `peer`. It is dialled when it is first used.
    pub(super) fn to(peer: Peer) -> Result<Arc<Self>> {
        /// Locked only while no thread can fork, so a child never finds it locked.
        static POOL: Mutex<Option<(Pool, ForkGuard)>> = Mutex::new(None);

        without_fork(|| {
            let mut slot = unpoisoned(POOL.lock());
            let (pool, _) = match &mut *slot {
                Some(found) if !found.1.inherited() => found,
                slot => slot.insert((Pool::default(), ForkGuard::new()?)),
            };
            pool.connection(peer, max_connections())
        })
    }

    fn new(socket: Socket) -> Arc<Self> {
        let shared = Shared {
            socket: Some(socket),
            submitted: Vec::new(),
            may_have_abandoned: false,
            waiters: 0,
        };
        Arc::new(Self {
            shared: Mutex::new(shared),
            turn_ended: Condvar::new(),
        })
    }

    /// Queues a call. It leaves with the next [`send`](Self::send) or [`read`](Self::read), and is
    /// abandoned when its caller drops it.
    pub(super) fn submit(&self, call: &Arc<Call>) {
        let mut shared = unpoisoned(self.shared.lock());
        shared.submitted.push(Arc::downgrade(call));
    }

    /// Sends the queued calls, without waiting. False if the connection is still being dialled.
    pub(super) fn send(&self) -> bool {
        // A thread that has its turn is reading, so it sees to the dial.
        self.take_turn().is_none_or(|mut turn| {
            let socket = turn.socket();
            socket.advance(None);
            !socket.is_dialing()
        })
    }

    /// Lets go of the calls of a task that has ended.
    pub(super) fn drop_abandoned(&self) {
        unpoisoned(self.shared.lock()).may_have_abandoned = true;
        self.take_turn();
    }

    /// Reads the next bytes of the reply to `call`. If there are none, it waits until there may be,
    /// or for a few milliseconds, and returns 0.
    pub(super) fn read(
        &self,
        call: &Call,
        buffer: &mut [u8],
        deadline: Deadline,
    ) -> Result<usize, Fault> {
        // Another thread may have taken bytes in until this turn began, and those come first.
        let turn = self.take_turn();
        if call.has_news() {
            drop(turn);
            return call.read(buffer);
        }

        let Some(mut turn) = turn else {
            self.wait_for_turn(call, deadline);
            return Ok(0);
        };
        let socket = turn.socket();
        let count = socket.advance(Some((call, buffer)));
        if count > 0 {
            return Ok(count);
        }

        if !call.has_news()
            && let Some(longest) = deadline.slice(WAIT)
        {
            socket.wait(longest);
        }
        call.read(buffer)
    }

    /// Takes the socket if it is free, and keeps it for as long as the turn lives.
    fn take_turn(&self) -> Option<Turn<'_>> {
        let mut shared = unpoisoned(self.shared.lock());
        let mut socket = shared.socket.take()?;
        for call in shared.submitted.drain(..) {
            socket.add(call);
        }
        let may_have_abandoned = mem::take(&mut shared.may_have_abandoned);
        drop(shared);

        if may_have_abandoned {
            socket.drop_abandoned();
        }
        Some(Turn {
            connection: self,
            socket: Some(socket),
        })
    }

    fn wait_for_turn(&self, call: &Call, deadline: Deadline) {
        let mut shared = unpoisoned(self.shared.lock());
        if shared.socket.is_none()
            && !call.has_news()
            && let Some(longest) = deadline.slice(WAIT)
        {
            shared.waiters += 1;
            (shared, _) = unpoisoned(self.turn_ended.wait_timeout(shared, longest));
            shared.waiters -= 1;
        }
    }
}

struct Turn<'a> {
    connection: &'a SharedConnection,
    socket: Option<Socket>,
}

impl Turn<'_> {
    fn socket(&mut self) -> &mut Socket {
        self.socket.as_mut().expect("only dropping it takes that")
    }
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

/// The connections that a process keeps, by address.
#[derive(Default)]
struct Pool(HashMap<String, Vec<Pooled>>);

struct Pooled {
    peer: Peer,
    connection: Arc<SharedConnection>,
    used_at: Instant,
}

impl Pool {
    fn connection(&mut self, peer: Peer, capacity: usize) -> Result<Arc<SharedConnection>> {
        let mut kept = self.0.get_mut(&peer.address).into_iter().flatten();
        if let Some(kept) = kept.find(|kept| kept.peer == peer) {
            kept.used_at = Instant::now();
            return Ok(Arc::clone(&kept.connection));
        }

        self.make_room(capacity);
        let connection = SharedConnection::new(Socket::new(peer.clone())?);
        self.0
            .entry(peer.address.clone())
            .or_default()
            .push(Pooled {
                peer,
                connection: Arc::clone(&connection),
                used_at: Instant::now(),
            });
        Ok(connection)
    }

    /// Forgets those that their writers have closed by now, and the longest unused if there are too
    /// many. One that is forgotten stays open for those who still read from it.
    fn make_room(&mut self, capacity: usize) {
        let times = self.0.values().flatten().map(|kept| kept.used_at);
        let is_full = times.clone().count() >= capacity;
        let evicted = times.min().filter(|_| is_full);

        self.0.retain(|_, kept| {
            kept.retain(|it| it.used_at.elapsed() < IDLE_TIMEOUT && Some(it.used_at) != evicted);
            !kept.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Credentials;
    use crate::net::ClientSecrets;

    fn peer(address: &str, token: u8) -> Peer {
        let credentials = Credentials::new().token(&[token; 32]).unwrap();
        Peer {
            address: address.into(),
            secrets: ClientSecrets::of(&credentials).unwrap(),
            timeout: Duration::MAX,
        }
    }

    #[test]
    fn a_connection_is_shared_only_for_one_address_and_equal_credentials() {
        let mut pool = Pool::default();
        let first = pool.connection(peer("/a", b'1'), 10).unwrap();
        assert!(!Arc::ptr_eq(
            &first,
            &pool.connection(peer("/a", b'2'), 10).unwrap()
        ));
        assert!(!Arc::ptr_eq(
            &first,
            &pool.connection(peer("/b", b'1'), 10).unwrap()
        ));
        assert!(Arc::ptr_eq(
            &first,
            &pool.connection(peer("/a", b'1'), 10).unwrap()
        ));
    }

    #[test]
    fn the_pool_stays_within_its_bound() {
        let mut pool = Pool::default();
        for host in 0..20 {
            pool.connection(peer(&format!("/{host}"), b'1'), 10)
                .unwrap();
        }
        assert!(pool.0.len() <= 10);
        assert!(!pool.0.contains_key("/0"));
    }
}
