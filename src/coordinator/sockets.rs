//! The coordinator's sockets: one for each host, opened when there is something to send.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rustc_hash::FxHashMap;
use socket2::SockAddr;

use super::core::{Dispatcher, Route};
use super::host::Host;
use crate::net::{
    Address, CheckSchedule, Credentials, Dialer, Poller, Purpose, ReadyQueue, Stream, TURN_BYTES,
};
use crate::{Error, Result};

/// No host's turn begins after the lock has been held this long, so that callers get it in between.
const PROCESS_TIME: Duration = Duration::from_millis(2);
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
    registry: Arc<Registry>,
    options: SocketOptions,
    /// By the index of their host, which is also their token.
    sockets: FxHashMap<usize, HostSocket>,
    by_address: HashMap<String, Host>,
    /// Hosts that wait for a turn.
    ready: ReadyQueue,
    /// Hosts whose names wait for a caller to look them up.
    unresolved: BTreeSet<usize>,
    /// Every host whose socket is not closed is in here.
    checks: CheckSchedule,
}

struct HostSocket {
    host: Host,
    address: Address,
    state: SocketState,
    /// The poller has reported the end of its connection, which must therefore be read to the end.
    is_closing: bool,
}

enum SocketState {
    Closed,
    Dialing(Box<Dialer>),
    Open(Stream),
}

/// Why a socket is being served.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// The poller reported it, so there may be something to read.
    Event,
    /// The dispatcher has something new to send.
    Output,
}

/// What a socket needs after its turn.
enum Need {
    Event,
    AnotherTurn,
    Lookup,
}

impl Sockets {
    pub(super) fn new(registry: Arc<Registry>, options: SocketOptions) -> Self {
        Self {
            registry,
            options,
            sockets: FxHashMap::default(),
            by_address: HashMap::new(),
            ready: ReadyQueue::default(),
            unresolved: BTreeSet::new(),
            checks: CheckSchedule::default(),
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
        self.options.credentials.check_for_client(&address)?;

        let host = dispatcher.add_host(address.text());
        dispatcher.set_route(host, route_to(resolved));
        self.by_address.insert(address.text().into(), host);
        let socket = HostSocket {
            host,
            address,
            state: SocketState::Closed,
            is_closing: false,
        };
        self.sockets.insert(host.index, socket);
        Ok(host)
    }

    /// Closes and forgets the socket of `host`, if it has one.
    pub(super) fn remove(&mut self, host: Host) {
        if let Some(mut socket) = self.sockets.remove(&host.index) {
            socket.close(&self.registry);
            self.by_address.remove(socket.address.text());
            self.unresolved.remove(&host.index);
        }
    }

    /// Whether `host` is reached through a socket, and not through a link.
    pub(super) fn contains(&self, host: Host) -> bool {
        self.sockets.contains_key(&host.index)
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

    /// Sends what `host` has waiting.
    pub(super) fn flush(&mut self, dispatcher: &mut Dispatcher, host: Host) {
        self.serve(dispatcher, host.index, Occasion::Output);
    }

    /// Acts on what `poller` has found. Returns whether any host had a turn.
    pub(super) fn process(&mut self, dispatcher: &mut Dispatcher, poller: &Poller) -> bool {
        let began = Instant::now();
        for token in poller.ready() {
            self.ready.push(token);
        }
        for Token(index) in poller.closing() {
            if let Some(socket) = self.sockets.get_mut(&index) {
                socket.is_closing = true;
            }
        }
        self.expire_connections(dispatcher, began);

        // One that queues again waits for the next call.
        let waiting = self.ready.len();
        for _ in 0..waiting {
            if let Some(Token(index)) = self.ready.pop() {
                self.serve(dispatcher, index, Occasion::Event);
            }
            if began.elapsed() >= PROCESS_TIME {
                break;
            }
        }
        waiting > 0
    }

    /// A name for the caller to look up, with no lock held, and pass to [`Self::finish_lookup`].
    pub(super) fn take_lookup(&mut self) -> Option<(Host, Address)> {
        let socket = self.sockets.get(&self.unresolved.pop_first()?)?;
        Some((socket.host, socket.address.clone()))
    }

    pub(super) fn finish_lookup(
        &mut self,
        dispatcher: &mut Dispatcher,
        host: Host,
        answer: Result<Vec<SockAddr>>,
    ) {
        let socket = self.sockets.get_mut(&host.index);
        let dialer = match socket.map(|socket| &mut socket.state) {
            Some(SocketState::Dialing(dialer)) if dialer.needs_lookup() => dialer,
            _ => return,
        };
        match answer {
            Ok(candidates) => {
                dialer.set_candidates(candidates);
                self.flush(dispatcher, host);
            }
            Err(cause) => self.disconnect(dispatcher, host.index, cause),
        }
    }

    /// Ends every connection, which merely closing would not while a forked child has it too.
    pub(super) fn close(&mut self) {
        for socket in self.sockets.values_mut() {
            socket.close(&self.registry);
        }
    }

    /// Ends the connections that are due for a check and have been silent for too long.
    fn expire_connections(&mut self, dispatcher: &mut Dispatcher, now: Instant) {
        for token in self.checks.take_due(now) {
            let checked = match self.sockets.get(&token.0).map(|socket| &socket.state) {
                None | Some(SocketState::Closed) => continue,
                // A dialer keeps its own time, and only needs a turn.
                Some(SocketState::Dialing(_)) => {
                    self.ready.push(token);
                    Ok(())
                }
                Some(SocketState::Open(stream)) => {
                    stream.check_answering(self.options.peer_timeout)
                }
            };
            match checked {
                Ok(()) => self.checks.add(token, now),
                Err(cause) => self.disconnect(dispatcher, token.0, cause),
            }
        }
    }

    fn serve(&mut self, dispatcher: &mut Dispatcher, index: usize, occasion: Occasion) {
        let Some(socket) = self.sockets.get_mut(&index) else {
            return;
        };
        let was_closed = socket.is_closed();
        let turn = socket.take_turn(dispatcher, &self.registry, &self.options, occasion);
        if was_closed && !socket.is_closed() {
            self.checks.add(Token(index), Instant::now());
        }

        match turn {
            Ok(Need::Event) => {}
            Ok(Need::AnotherTurn) => self.ready.push(Token(index)),
            Ok(Need::Lookup) => {
                self.unresolved.insert(index);
            }
            Err(cause) => self.disconnect(dispatcher, index, cause),
        }
    }

    /// Closes a host's connection, and fails its queries.
    fn disconnect(&mut self, dispatcher: &mut Dispatcher, index: usize, cause: Error) {
        if let Some(socket) = self.sockets.get_mut(&index) {
            socket.close(&self.registry);
            dispatcher.reset(socket.host, cause);
        }
    }
}

impl HostSocket {
    fn is_closed(&self) -> bool {
        matches!(self.state, SocketState::Closed)
    }

    fn take_turn(
        &mut self,
        dispatcher: &mut Dispatcher,
        registry: &Registry,
        options: &SocketOptions,
        occasion: Occasion,
    ) -> Result<Need> {
        let token = Token(self.host.index);
        loop {
            match &mut self.state {
                SocketState::Closed if !dispatcher.has_output(self.host) => return Ok(Need::Event),
                SocketState::Closed => {
                    let dialer = Dialer::new(
                        self.address.clone(),
                        &options.credentials,
                        Purpose::Dispatch,
                        options.peer_timeout,
                    )?;
                    self.state = SocketState::Dialing(Box::new(dialer));
                    if self.address.fixed().is_none() && !options.has_lookup_threads {
                        return Ok(Need::Lookup);
                    }
                }
                // Some caller is looking its name up, or soon will be.
                SocketState::Dialing(dialer)
                    if dialer.needs_lookup() && !options.has_lookup_threads =>
                {
                    return Ok(Need::Event);
                }
                SocketState::Dialing(dialer) => match dialer.advance()? {
                    Some(stream) => {
                        // Its name may have moved since it was last looked up.
                        dispatcher.set_route(self.host, route_to(stream.peer_address()));
                        self.state = SocketState::Open(stream);
                    }
                    None => {
                        dialer.watch(registry, token)?;
                        return Ok(Need::Event);
                    }
                },
                SocketState::Open(stream) => {
                    stream.skip_empty_reads(!self.is_closing);
                    let need = exchange(dispatcher, self.host, stream, occasion)?;
                    stream.watch(registry, token, dispatcher.has_output(self.host))?;
                    return Ok(need);
                }
            }
        }
    }

    fn close(&mut self, registry: &Registry) {
        self.is_closing = false;
        match std::mem::replace(&mut self.state, SocketState::Closed) {
            SocketState::Closed => {}
            SocketState::Dialing(dialer) => dialer.close(registry),
            SocketState::Open(stream) => stream.close(registry),
        }
    }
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

/// Reads and writes one turn's share of an open connection.
fn exchange(
    dispatcher: &mut Dispatcher,
    host: Host,
    stream: &mut Stream,
    occasion: Occasion,
) -> Result<Need> {
    stream.begin_turn();
    if occasion == Occasion::Event {
        dispatcher.receive(host, stream)?;
        if let Some(speed) = stream.sample_speed() {
            let mut route = route_to(stream.peer_address());
            route.is_fast |= speed >= FAST_BYTES_PER_SECOND;
            dispatcher.set_route(host, route);
        }
    }

    stream.push()?;
    let mut sent = 0;
    while sent < TURN_BYTES {
        match dispatcher.transmit(host, stream) {
            Ok(0) => break,
            Ok(written) => sent += written,
            Err(error) => {
                // The writer may have said why before it closed.
                stream.skip_empty_reads(false);
                dispatcher.receive(host, stream)?;
                return Err(error);
            }
        }
    }

    if sent >= TURN_BYTES || stream.turn_was_cut() {
        Ok(Need::AnotherTurn)
    } else {
        Ok(Need::Event)
    }
}
