//! The coordinator's sockets: a connection for each host, dialled when there is something to send.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;
use socket2::SockAddr;

use super::core::{Dispatcher, Route};
use super::host::Host;
use crate::net::{
    Address, Budget, CheckSchedule, Connection, Credentials, Endpoint, Purpose, ReadyQueue, Stream,
    Verdict, Wakeup,
};
use crate::sys::epoll::{EventKey, Poller};
use crate::{Error, Result};

/// About what one core compresses plans at. Over a faster link, they arrive sooner as they are.
const FAST_BYTES_PER_SECOND: u64 = 800_000_000;

/// How every socket is opened.
pub(super) struct SocketOptions {
    pub(super) credentials: Credentials,
    pub(super) peer_timeout: Duration,
    /// Without them, names wait for [`Sockets::take_lookup`].
    pub(super) has_lookup_threads: bool,
}

pub(super) struct Sockets {
    poller: Arc<Poller>,
    options: SocketOptions,
    connections: FxHashMap<EventKey, (Host, Connection)>,
    by_address: HashMap<String, Host>,
    /// Hosts that wait for a turn.
    ready: ReadyQueue,
    /// Hosts whose names wait for a caller to look them up.
    unresolved: BTreeSet<EventKey>,
    /// Every host whose connection is not closed is in here.
    checks: CheckSchedule,
    /// The generation of the credentials by which every writer was last judged.
    judged_generation: u64,
    /// The first time at which one of those verdicts may no longer stand.
    next_judgement: Option<SystemTime>,
}

impl Sockets {
    pub(super) fn new(poller: Arc<Poller>, options: SocketOptions) -> Self {
        Self {
            poller,
            options,
            connections: FxHashMap::default(),
            by_address: HashMap::new(),
            ready: ReadyQueue::default(),
            unresolved: BTreeSet::new(),
            checks: CheckSchedule::default(),
            judged_generation: 0,
            next_judgement: None,
        }
    }

    /// The host at `address`, which is added if it is new. `resolved` is where on TCP it leads now.
    pub(super) fn add(
        &mut self,
        dispatcher: &mut Dispatcher,
        address: Address,
        resolved: Option<SocketAddr>,
    ) -> Result<Host> {
        if let Some(host) = self.by_address.get(address.text()) {
            return Ok(*host);
        }
        let options = &self.options;
        options.credentials.check_for_client(&address)?;

        let host = dispatcher.add_host(address.text());
        dispatcher.set_route(host, route_to(resolved));
        self.by_address.insert(address.text().into(), host);

        let connection = Connection::new(
            address,
            &options.credentials,
            Purpose::Dispatch,
            options.peer_timeout,
        );
        let connection = connection.with_lookup_threads(options.has_lookup_threads);
        self.connections.insert(key_of(host), (host, connection));
        Ok(host)
    }

    /// Closes and forgets the socket of `host`, if it has one.
    pub(super) fn remove(&mut self, host: Host) {
        if let Some((_, connection)) = self.connections.remove(&key_of(host)) {
            self.by_address.remove(connection.address().text());
            self.unresolved.remove(&key_of(host));
        }
    }

    /// Closes and forgets every socket.
    pub(super) fn close(&mut self) {
        self.connections.clear();
    }

    /// Whether `host` is reached through a socket, and not through a link.
    pub(super) fn contains(&self, host: Host) -> bool {
        self.connections.contains_key(&key_of(host))
    }

    /// Whether there is work for which no event will come.
    pub(super) fn has_unfinished(&self) -> bool {
        !self.ready.is_empty() || !self.unresolved.is_empty()
    }

    /// The longest that the wait for events may be.
    pub(super) fn timeout(&self) -> Duration {
        if self.has_unfinished() {
            Duration::ZERO
        } else {
            self.checks.timeout(Instant::now())
        }
    }

    /// Sends what `host` has waiting. What `is_urgent` does not even wait for a renewal.
    pub(super) fn flush(&mut self, dispatcher: &mut Dispatcher, host: Host, is_urgent: bool) {
        let wakeup = if is_urgent {
            Wakeup::UrgentOutput
        } else {
            Wakeup::Output
        };
        self.serve(dispatcher, key_of(host), wakeup);
    }

    /// Brings the dispatcher's refusals up to date, before a query starts. Returns whether it could,
    /// as it cannot while a renewal has yet to decide on a writer.
    pub(super) fn judge_writers(&mut self, dispatcher: &mut Dispatcher) -> bool {
        if !self.is_judgement_due() {
            return true;
        }

        self.judged_generation = self.options.credentials.generation();
        self.next_judgement = None;
        let open = self.connections.iter().filter(|(_, (_, it))| it.is_open());
        for key in Vec::from_iter(open.map(|(key, _)| *key)) {
            self.serve(dispatcher, key, Wakeup::Output);
        }
        !self.is_judgement_due()
    }

    fn is_judgement_due(&self) -> bool {
        self.judged_generation != self.options.credentials.generation()
            || self
                .next_judgement
                .is_some_and(|at| at <= SystemTime::now())
    }

    /// Acts on the events of one wait. Returns whether any host had a turn.
    ///
    /// The coordinator is locked meanwhile, so this stops at its budget, and callers get in between.
    pub(super) fn process(&mut self, dispatcher: &mut Dispatcher, events: &[EventKey]) -> bool {
        for &key in events {
            self.ready.push(key);
        }

        let now = Instant::now();
        let budget = Budget::begin();
        while let Some(key) = self.checks.pop_due(now) {
            match self.check(dispatcher, key, now) {
                Ok(()) => {}
                Err(cause) => self.disconnect(dispatcher, key, cause),
            }
            if budget.is_spent() {
                break;
            }
        }

        // One that queues again waits for the next call.
        let waiting = self.ready.len();
        for _ in 0..waiting {
            if let Some(key) = self.ready.pop() {
                self.serve(dispatcher, key, Wakeup::Event);
            }
            if budget.is_spent() {
                break;
            }
        }
        waiting > 0
    }

    /// A name for the caller to look up, with no lock held, and pass to [`Self::finish_lookup`].
    pub(super) fn take_lookup(&mut self) -> Option<(Host, Address)> {
        let (host, connection) = self.connections.get(&self.unresolved.pop_first()?)?;
        Some((*host, connection.address().clone()))
    }

    pub(super) fn finish_lookup(
        &mut self,
        dispatcher: &mut Dispatcher,
        host: Host,
        answer: Result<Vec<SockAddr>>,
    ) {
        let key = key_of(host);
        let connection = self.connections.get_mut(&key).map(|(_, it)| it);
        let Some(connection) = connection.filter(|it| it.awaits_lookup()) else {
            return;
        };
        match answer {
            Ok(candidates) => {
                connection.set_candidates(candidates);
                self.serve(dispatcher, key, Wakeup::Output);
            }
            Err(cause) => self.disconnect(dispatcher, key, cause),
        }
    }

    /// Fails if a connection has no reason to stay, and otherwise lines up its next check.
    fn check(&mut self, dispatcher: &Dispatcher, key: EventKey, now: Instant) -> Result<()> {
        let found = self.connections.get_mut(&key);
        let Some((host, connection)) = found.filter(|(_, it)| !it.is_closed()) else {
            return Ok(());
        };

        connection.check_answering()?;
        if let Some(lapse) = connection.lapse()
            && !dispatcher.is_in_use(*host)
        {
            return Err(lapse);
        }

        if connection.needs_turn() {
            self.ready.push(key);
        }
        self.checks.add(key, now);
        Ok(())
    }

    fn serve(&mut self, dispatcher: &mut Dispatcher, key: EventKey, wakeup: Wakeup) {
        let Some(&mut (host, ref mut connection)) = self.connections.get_mut(&key) else {
            return;
        };
        let was_closed = connection.is_closed();
        let endpoint = &mut HostEndpoint { dispatcher, host };
        match connection.take_turn(endpoint, wakeup, &self.poller, key) {
            Ok(true) => self.ready.push(key),
            Ok(false) => {}
            Err(cause) => return self.disconnect(dispatcher, key, cause),
        }

        if was_closed && !connection.is_closed() {
            self.checks.add(key, Instant::now());
            if connection.awaits_lookup() {
                self.unresolved.insert(key);
            }
        }

        let (stands_until, refusal) = match connection.verdict() {
            Verdict::Trusted(until) => (until, None),
            Verdict::InDoubt => (Some(SystemTime::UNIX_EPOCH), None),
            Verdict::Lapsed(cause) => (None, Some(cause)),
        };
        self.next_judgement = self.next_judgement.into_iter().chain(stands_until).min();
        dispatcher.set_refusal(host, refusal);
    }

    /// Closes a host's connection, and fails its queries.
    fn disconnect(&mut self, dispatcher: &mut Dispatcher, key: EventKey, cause: Error) {
        if let Some((host, connection)) = self.connections.get_mut(&key) {
            connection.close();
            dispatcher.reset(*host, cause);
        }
    }
}

fn key_of(host: Host) -> EventKey {
    EventKey(host.index)
}

/// Without an address on TCP, it is a Unix socket.
fn route_to(resolved: Option<SocketAddr>) -> Route {
    let is_local = resolved.is_none_or(|address| address.ip().is_loopback());
    Route {
        resolved,
        is_local,
        is_fast: is_local,
    }
}

/// Only a connection shows that an address beyond loopback is one of this machine's own.
fn route_of(stream: &Stream) -> Route {
    let mut route = route_to(stream.peer_address());
    if let Some((peer, own)) = route.resolved.zip(stream.own_address())
        && peer.ip() == own.ip()
    {
        (route.is_local, route.is_fast) = (true, true);
    }
    route
}

/// The core, as one host's connection sees it.
struct HostEndpoint<'a> {
    dispatcher: &'a mut Dispatcher,
    host: Host,
}

impl Endpoint for HostEndpoint<'_> {
    fn on_open(&mut self, stream: &Stream) {
        // Its name may have moved since it was last looked up.
        self.dispatcher.set_route(self.host, route_of(stream));
    }

    fn receive(&mut self, stream: &mut Stream) -> Result<()> {
        self.dispatcher.receive(self.host, stream)?;
        if let Some(speed) = stream.sample_speed() {
            let mut route = route_of(stream);
            route.is_fast |= speed >= FAST_BYTES_PER_SECOND;
            self.dispatcher.set_route(self.host, route);
        }
        Ok(())
    }

    fn transmit(&mut self, stream: &mut Stream) -> Result<usize> {
        self.dispatcher.transmit(self.host, stream)
    }

    fn has_output(&self) -> bool {
        self.dispatcher.has_output(self.host)
    }
}
