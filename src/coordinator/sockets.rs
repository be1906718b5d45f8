//! The coordinator's sockets: one for each host, opened when there is something to send.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use socket2::SockAddr;

use super::dispatcher::Dispatcher;
use super::round::Host;
use crate::net::{
    Address, CHECK_INTERVAL, Credentials, Dialer, Poller, Purpose, Stream, TURN_BYTES,
};
use crate::{Error, Result};

/// How every socket is opened.
pub(super) struct SocketOptions {
    pub(super) credentials: Credentials,
    pub(super) peer_timeout: Duration,
    /// Without them, names wait for [`Sockets::take_lookup`].
    pub(super) has_lookup_threads: bool,
}

pub(super) struct Sockets {
    registry: Registry,
    options: SocketOptions,
    /// By the index of their host, which is also their token.
    sockets: HashMap<usize, HostSocket>,
    by_address: HashMap<String, Host>,
    /// Hosts whose turn ended with more to do.
    unfinished: BTreeSet<usize>,
    /// Hosts whose names wait for a caller to look them up.
    unresolved: BTreeSet<usize>,
    last_checked: Instant,
}

struct HostSocket {
    host: Host,
    address: Address,
    state: SocketState,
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
    pub(super) fn new(poller: &Poller, options: SocketOptions) -> Result<Self> {
        let registry = poller.registry().try_clone();
        Ok(Self {
            registry: registry.map_err(|e| Error::os("share an epoll instance", e))?,
            options,
            sockets: HashMap::new(),
            by_address: HashMap::new(),
            unfinished: BTreeSet::new(),
            unresolved: BTreeSet::new(),
            last_checked: Instant::now(),
        })
    }

    /// The host at `address`, which is added if it is new.
    pub(super) fn add(&mut self, dispatcher: &mut Dispatcher, address: Address) -> Result<Host> {
        if let Some(host) = self.by_address.get(address.text()) {
            return Ok(*host);
        }
        self.options.credentials.check_for_client(&address)?;

        let host = dispatcher.add_host(address.text());
        self.by_address.insert(address.text().into(), host);
        let socket = HostSocket {
            host,
            address,
            state: SocketState::Closed,
        };
        self.sockets.insert(host.index, socket);
        Ok(host)
    }

    /// Whether `host` is reached through a socket, and not through a link.
    pub(super) fn contains(&self, host: Host) -> bool {
        self.sockets.contains_key(&host.index)
    }

    /// Whether there is work for which no event will come.
    pub(super) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty() || !self.unresolved.is_empty()
    }

    /// Sends what `host` has waiting.
    pub(super) fn flush(&mut self, dispatcher: &mut Dispatcher, host: Host) {
        self.serve(dispatcher, host.index, Occasion::Output);
    }

    /// Acts on what `poller` has found.
    pub(super) fn process(&mut self, dispatcher: &mut Dispatcher, poller: &Poller) {
        let mut ready = std::mem::take(&mut self.unfinished);
        ready.extend(poller.ready().map(|token| token.0));
        for index in ready {
            self.serve(dispatcher, index, Occasion::Event);
        }

        if self.last_checked.elapsed() >= CHECK_INTERVAL {
            self.last_checked = Instant::now();
            self.expire_connections(dispatcher);
        }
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

    /// Ends the connections that have been silent for too long.
    fn expire_connections(&mut self, dispatcher: &mut Dispatcher) {
        let mut silent = Vec::new();
        for (&index, socket) in &self.sockets {
            match &socket.state {
                SocketState::Closed => {}
                // A dialer keeps its own time, and only needs a turn.
                SocketState::Dialing(_) => {
                    self.unfinished.insert(index);
                }
                SocketState::Open(stream) => {
                    if let Err(cause) = stream.check_answering(self.options.peer_timeout) {
                        silent.push((index, cause));
                    }
                }
            }
        }

        for (index, cause) in silent {
            self.disconnect(dispatcher, index, cause);
        }
    }

    fn serve(&mut self, dispatcher: &mut Dispatcher, index: usize, occasion: Occasion) {
        let Some(socket) = self.sockets.get_mut(&index) else {
            return;
        };
        match socket.take_turn(dispatcher, &self.registry, &self.options, occasion) {
            Ok(Need::Event) => {}
            Ok(Need::AnotherTurn) => {
                self.unfinished.insert(index);
            }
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
                    Some(stream) => self.state = SocketState::Open(stream),
                    None => {
                        dialer.watch(registry, token)?;
                        return Ok(Need::Event);
                    }
                },
                SocketState::Open(stream) => {
                    let need = exchange(dispatcher, self.host, stream, occasion)?;
                    stream.watch(registry, token, dispatcher.has_output(self.host))?;
                    return Ok(need);
                }
            }
        }
    }

    fn close(&mut self, registry: &Registry) {
        match std::mem::replace(&mut self.state, SocketState::Closed) {
            SocketState::Closed => {}
            SocketState::Dialing(dialer) => dialer.close(registry),
            SocketState::Open(stream) => stream.close(registry),
        }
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
    }

    stream.push()?;
    let mut sent = 0;
    while sent < TURN_BYTES {
        match dispatcher.transmit(host, stream) {
            Ok(0) => break,
            Ok(written) => sent += written,
            Err(error) => {
                // The writer may have said why before it closed.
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
