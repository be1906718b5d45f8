//! All of a server's connections: whose turn it is, and which are to go.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::client::{Client, Occasion};
use crate::error::error;
use crate::net::{CheckSchedule, ReadyQueue, ServerHandshake, Stream};
use crate::{Error, Peer, Service};

/// Beyond this many that have not authenticated, the oldest is closed at once.
const MAX_UNAUTHENTICATED: usize = 256;
/// In one turn of the loop, a lane begins no client's turn after this long.
const LANE_TIME: Duration = Duration::from_millis(1);

/// Consumers queue apart, so that however many mailboxes are being read, a query waits for few.
#[derive(Clone, Copy)]
enum Lane {
    Control,
    Mailboxes,
}

/// What a client's turn acts on.
pub(super) struct Context<'a> {
    pub(super) service: &'a mut Service,
    pub(super) registry: &'a Registry,
}

pub(super) struct Clients {
    by_token: HashMap<Token, Client>,
    coordinators: HashMap<Peer, Token>,
    /// Tokens only grow, so the first is the oldest.
    unauthenticated: BTreeSet<Token>,
    /// The consumers that only keep their connections, by when they became idle.
    idle: BTreeSet<(Instant, Token)>,
    /// Every worker of the cluster may keep one, so they get only a part of the descriptors.
    max_idle: usize,
    /// By [`Lane`].
    ready: [ReadyQueue; 2],
    checks: CheckSchedule,
    next_token: Token,
    peer_timeout: Duration,
}

impl Clients {
    /// Tokens below `first_token` are the caller's.
    pub(super) fn new(first_token: Token, peer_timeout: Duration) -> Self {
        Self {
            by_token: HashMap::new(),
            coordinators: HashMap::new(),
            unauthenticated: BTreeSet::new(),
            idle: BTreeSet::new(),
            max_idle: (crate::sys::file::descriptor_limit() / 4) as usize,
            ready: Default::default(),
            checks: CheckSchedule::default(),
            next_token: first_token,
            peer_timeout,
        }
    }

    /// Takes in a new connection, and gives it its first turn.
    pub(super) fn add(&mut self, cx: &mut Context<'_>, stream: Stream, handshake: ServerHandshake) {
        let token = self.next_token;
        self.next_token.0 += 1;

        let now = Instant::now();
        self.by_token
            .insert(token, Client::new(stream, handshake, now));
        self.unauthenticated.insert(token);
        self.checks.add(token, now);
        self.serve(cx, token, Occasion::Event);

        if self.unauthenticated.len() > MAX_UNAUTHENTICATED
            && let Some(&oldest) = self.unauthenticated.first()
        {
            let cause = error!(Busy, "too many connections are waiting to authenticate");
            self.close(cx, oldest, &cause);
        }
    }

    /// Queues a client for a turn.
    pub(super) fn mark_ready(&mut self, token: Token) {
        let lane = match self.by_token.get(&token) {
            Some(client) if client.is_consumer() => Lane::Mailboxes,
            Some(_) => Lane::Control,
            None => return,
        };
        self.ready[lane as usize].push(token);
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
    pub(super) fn serve_control(&mut self, cx: &mut Context<'_>) {
        self.serve_lane(cx, Lane::Control);
    }

    pub(super) fn serve_consumers(&mut self, cx: &mut Context<'_>) {
        self.serve_lane(cx, Lane::Mailboxes);
    }

    /// Writes to the coordinators for which the service has something new.
    pub(super) fn send_pending_output(&mut self, cx: &mut Context<'_>) {
        for peer in cx.service.take_peers_with_output() {
            // The others are sources, or the engine's own over another transport.
            if let Some(&token) = self.coordinators.get(&peer) {
                self.serve(cx, token, Occasion::Output);
            }
        }
    }

    /// Closes those that are due for a check and have no reason to stay.
    pub(super) fn expire_connections(&mut self, cx: &mut Context<'_>, now: Instant) {
        let timeout = self.peer_timeout;
        for token in self.checks.take_due(now) {
            // If it is this process that was held up, what the client owes may be there unread.
            let client = self.by_token.get(&token);
            if client.is_some_and(|client| client.is_overdue(now, timeout)) {
                self.serve(cx, token, Occasion::Event);
            }

            let Some(client) = self.by_token.get(&token) else {
                continue;
            };
            match client.check(cx.service, now, timeout) {
                Ok(()) => self.checks.add(token, now),
                Err(cause) => self.close(cx, token, &cause),
            }
        }
    }

    /// Ends every connection, which merely closing would not while a forked child has it too.
    pub(super) fn shut_down(&mut self) {
        for (_, client) in self.by_token.drain() {
            client.shut_down();
        }
    }

    fn serve_lane(&mut self, cx: &mut Context<'_>, lane: Lane) {
        let began = Instant::now();
        // One that queues again waits for the loop's next turn.
        for _ in 0..self.ready[lane as usize].len() {
            if let Some(token) = self.ready[lane as usize].pop() {
                self.serve(cx, token, Occasion::Event);
            }
            if began.elapsed() >= LANE_TIME {
                break;
            }
        }
    }

    fn serve(&mut self, cx: &mut Context<'_>, token: Token, occasion: Occasion) {
        let Some(client) = self.by_token.get_mut(&token) else {
            return;
        };
        let was_authenticated = client.is_authenticated();
        if let Some(since) = client.idle_since() {
            self.idle.remove(&(since, token));
        }

        let turn = client.take_turn(cx.service, cx.registry, token, occasion);

        if let Some(since) = client.idle_since() {
            self.idle.insert((since, token));
        }
        if client.is_authenticated() && !was_authenticated {
            self.unauthenticated.remove(&token);
            if let Some(peer) = client.peer() {
                self.coordinators.insert(peer, token);
            }
        }

        match turn {
            Ok(true) => self.mark_ready(token),
            Ok(false) => {}
            Err(cause) => self.close(cx, token, &cause),
        }

        if self.idle.len() > self.max_idle
            && let Some(&(_, longest_idle)) = self.idle.first()
        {
            let cause = error!(Finished, "too many connections are idle");
            self.close(cx, longest_idle, &cause);
        }
    }

    fn close(&mut self, cx: &mut Context<'_>, token: Token, cause: &Error) {
        let Some(client) = self.by_token.remove(&token) else {
            return;
        };
        self.unauthenticated.remove(&token);
        if let Some(since) = client.idle_since() {
            self.idle.remove(&(since, token));
        }
        if let Some(peer) = client.peer() {
            self.coordinators.remove(&peer);
        }
        client.close(cx.service, cx.registry, cause);
    }
}
