//! All of a server's connections: whose turn it is, and which are to go.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::client::Client;
use crate::error::error;
use crate::net::{
    Budget, CheckSchedule, ConnectionId, ReadyQueue, ServerHandshake, Stream, Wakeup,
};
use crate::sys::epoll::{EventKey, Poller};
use crate::{Error, Peer, Service};

/// Beyond this many that have not authenticated, the oldest is closed at once. It is a quarter of
/// the usual limit of 1,024 descriptors.
const MAX_UNAUTHENTICATED: usize = 256;

/// Consumers queue apart, so that however many mailboxes are being read, a query waits for few.
#[derive(Clone, Copy)]
enum Traffic {
    Control,
    Mailboxes,
}

pub(super) struct Clients {
    by_key: HashMap<EventKey, Client>,
    coordinators: HashMap<Peer, EventKey>,
    /// The same clients, by what a renewal calls them.
    renewable: HashMap<ConnectionId, EventKey>,
    /// Keys only grow, so the first is the oldest.
    unauthenticated: BTreeSet<EventKey>,
    /// The consumers that only keep their connections, by when they became idle.
    idle: BTreeSet<(Instant, EventKey)>,
    /// Every worker of the cluster may keep one, so they get only a part of the descriptors.
    max_idle: usize,
    /// By [`Traffic`].
    ready: [ReadyQueue; 2],
    checks: CheckSchedule,
    next_key: EventKey,
    peer_timeout: Duration,
}

impl Clients {
    /// Keys below `first_key` are the caller's.
    pub(super) fn new(first_key: EventKey, peer_timeout: Duration) -> Self {
        Self {
            by_key: HashMap::new(),
            coordinators: HashMap::new(),
            renewable: HashMap::new(),
            unauthenticated: BTreeSet::new(),
            idle: BTreeSet::new(),
            max_idle: (crate::sys::file::descriptor_limit() / 4) as usize,
            ready: Default::default(),
            checks: CheckSchedule::default(),
            next_key: first_key,
            peer_timeout,
        }
    }

    /// Takes in a new connection, and gives it its first turn.
    pub(super) fn add(
        &mut self,
        service: &mut Service,
        poller: &Poller,
        stream: Stream,
        handshake: ServerHandshake,
    ) {
        let key = self.next_key;
        self.next_key.0 += 1;

        let now = Instant::now();
        self.by_key.insert(key, Client::new(stream, handshake, now));
        self.unauthenticated.insert(key);
        self.checks.add(key, now);
        self.serve(service, poller, key, Wakeup::Event);

        if self.unauthenticated.len() > MAX_UNAUTHENTICATED
            && let Some(&oldest) = self.unauthenticated.first()
        {
            let cause = error!(Busy, "too many connections are waiting to authenticate");
            self.close(service, oldest, &cause);
        }
    }

    /// Queues a client for a turn.
    pub(super) fn mark_ready(&mut self, key: EventKey) {
        let traffic = match self.by_key.get(&key) {
            Some(client) if client.is_consumer() => Traffic::Mailboxes,
            Some(_) => Traffic::Control,
            None => return,
        };
        self.ready[traffic as usize].push(key);
    }

    /// The longest that the loop may wait for events.
    pub(super) fn timeout(&self, now: Instant) -> Duration {
        if self.ready.iter().all(ReadyQueue::is_empty) {
            self.checks.timeout(now)
        } else {
            Duration::ZERO
        }
    }

    /// Gives turns to coordinators, and to clients that are authenticating.
    pub(super) fn serve_control(&mut self, service: &mut Service, poller: &Poller) {
        self.serve_queue(service, poller, Traffic::Control);
    }

    pub(super) fn serve_consumers(&mut self, service: &mut Service, poller: &Poller) {
        self.serve_queue(service, poller, Traffic::Mailboxes);
    }

    /// Writes to the coordinators for which the service has something new.
    pub(super) fn send_pending_output(&mut self, service: &mut Service, poller: &Poller) {
        for peer in service.take_peers_with_output() {
            // The others are sources, or the engine's own over another transport.
            if let Some(&key) = self.coordinators.get(&peer) {
                self.serve(service, poller, key, Wakeup::Output);
            }
        }
    }

    /// Closes those that are due for a check and have no reason to stay.
    pub(super) fn check_due(&mut self, service: &mut Service, poller: &Poller, now: Instant) {
        let timeout = self.peer_timeout;
        let budget = Budget::begin();
        while let Some(key) = self.checks.pop_due(now) {
            // If it is this process that was held up, what the client owes may be there unread.
            let client = self.by_key.get(&key);
            if client.is_some_and(|client| client.is_overdue(now, timeout)) {
                self.serve(service, poller, key, Wakeup::Event);
            }

            let Some(client) = self.by_key.get_mut(&key) else {
                continue;
            };
            match client.check(service, now, timeout) {
                Ok(()) => self.checks.add(key, now),
                Err(cause) => self.close(service, key, &cause),
            }
            if budget.is_spent() {
                break;
            }
        }
    }

    fn serve_queue(&mut self, service: &mut Service, poller: &Poller, traffic: Traffic) {
        let budget = Budget::begin();
        // One that queues again waits for the loop's next turn.
        for _ in 0..self.ready[traffic as usize].len() {
            if let Some(key) = self.ready[traffic as usize].pop() {
                self.serve(service, poller, key, Wakeup::Event);
            }
            if budget.is_spent() {
                break;
            }
        }
    }

    fn serve(&mut self, service: &mut Service, poller: &Poller, key: EventKey, wakeup: Wakeup) {
        let Some(client) = self.by_key.get_mut(&key) else {
            return;
        };

        // The turn may end its idleness, or begin another.
        let was_authenticated = client.is_authenticated();
        if let Some(since) = client.idle_since() {
            self.idle.remove(&(since, key));
        }

        let turn = client.take_turn(service, wakeup, poller, key);

        if let Some(since) = client.idle_since() {
            self.idle.insert((since, key));
        }
        if client.is_authenticated() && !was_authenticated {
            self.unauthenticated.remove(&key);
            if let Some((peer, id)) = client.coordinator() {
                self.coordinators.insert(peer, key);
                self.renewable.insert(id, key);
            }
            if let Some(id) = client.renewed_connection() {
                return self.renew(id, key);
            }
        }

        match turn {
            Ok(true) => self.mark_ready(key),
            Ok(false) => {}
            Err(cause) => self.close(service, key, &cause),
        }

        if self.idle.len() > self.max_idle
            && let Some(&(_, longest_idle)) = self.idle.first()
        {
            let cause = error!(Finished, "too many connections are idle");
            self.close(service, longest_idle, &cause);
        }
    }

    /// Closes the client `renewal`, and has what it showed count for the connection `id`.
    fn renew(&mut self, id: ConnectionId, renewal: EventKey) {
        if let Some(renewal) = self.by_key.remove(&renewal)
            && let Some(key) = self.renewable.get(&id)
            && let Some(client) = self.by_key.get_mut(key)
        {
            client.renew(renewal);
        }
    }

    fn close(&mut self, service: &mut Service, key: EventKey, cause: &Error) {
        let Some(client) = self.by_key.remove(&key) else {
            return;
        };
        self.unauthenticated.remove(&key);
        if let Some(since) = client.idle_since() {
            self.idle.remove(&(since, key));
        }
        if let Some((peer, id)) = client.coordinator() {
            self.coordinators.remove(&peer);
            self.renewable.remove(&id);
        }
        client.close(service, cause);
    }
}
