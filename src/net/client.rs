//! The coordinator's sockets: one for each host, opened when there is something to send.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token};

use super::handshake::{Handshake, Purpose};
use super::stream::Stream;
use super::{Address, Credentials, PATROL_INTERVAL, TURN_BYTES};
use crate::error::error;
use crate::protocol::{Dispatcher, Host};
use crate::{Error, ErrorKind, Result};

/// Other tokens are hosts' indexes.
const WAKER: Token = Token(usize::MAX);
/// A coordinator that is being driven looks at its sockets ten times in this.
const NEGLECT: Duration = Duration::from_secs(1);

/// Waits for sockets. It is apart from them, so that waiting holds up no other thread.
#[derive(Debug)]
pub(crate) struct Poller {
    poll: Poll,
    events: Events,
}

struct Interrupt(mio::Waker);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        // If this fails, the wait still ends at its time limit.
        let _ = self.0.wake();
    }
}

impl Poller {
    /// Also gives what interrupts it.
    pub(crate) fn new() -> Result<(Self, Waker)> {
        let poll = Poll::new().map_err(|e| Error::os("create an epoll instance", e))?;
        let waker = mio::Waker::new(poll.registry(), WAKER)
            .map_err(|e| Error::os("create an eventfd", e))?;
        Ok((Self { poll, events: Events::with_capacity(256) }, Arc::new(Interrupt(waker)).into()))
    }

    pub(super) fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    pub(crate) fn wait(&mut self, longest: Duration) -> Result<()> {
        match self.poll.poll(&mut self.events, Some(longest)) {
            Err(e) if e.kind() != std::io::ErrorKind::Interrupted => {
                Err(Error::os("wait for sockets", e))
            }
            _ => Ok(()),
        }
    }

    /// What the last wait found ready.
    pub(super) fn ready(&self) -> impl Iterator<Item = Token> {
        self.events.iter().map(mio::event::Event::token).filter(|token| *token != WAKER)
    }
}

struct Endpoint {
    host: Host,
    address: Address,
    connection: Option<Connection>,
}

struct Connection {
    stream: Stream,
    /// `None` once the writer has let us in.
    handshake: Option<Handshake>,
    /// Counts tries since there was last a working connection, and picks the address.
    attempt: usize,
    began: Instant,
}

pub(crate) struct Sockets {
    registry: Registry,
    credentials: Credentials,
    peer_timeout: Duration,
    endpoints: HashMap<usize, Endpoint>,
    by_address: HashMap<String, Host>,
    /// Hosts whose turn ended with more to do.
    unfinished: BTreeSet<usize>,
    patrolled: Instant,
    /// When events were last dealt with. Without a thread, that can be long ago.
    attended: Instant,
}

impl Sockets {
    pub(crate) fn new(
        poller: &Poller,
        credentials: Credentials,
        peer_timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            registry: poller
                .registry()
                .try_clone()
                .map_err(|e| Error::os("share an epoll instance", e))?,
            credentials,
            peer_timeout,
            endpoints: HashMap::new(),
            by_address: HashMap::new(),
            unfinished: BTreeSet::new(),
            patrolled: Instant::now(),
            attended: Instant::now(),
        })
    }

    /// Adds a host, or updates what a known one's address resolves to.
    pub(crate) fn add(&mut self, dispatcher: &mut Dispatcher, address: Address) -> Result<Host> {
        self.credentials.check_for_client(&address)?;
        let host = *self
            .by_address
            .entry(address.text.clone())
            .or_insert_with(|| dispatcher.add_host(&address.text));
        let connection =
            self.endpoints.remove(&host.index).and_then(|endpoint| endpoint.connection);
        self.endpoints.insert(host.index, Endpoint { host, address, connection });
        Ok(host)
    }

    pub(crate) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Sends what `host` has waiting. False if it is not a socket's host.
    pub(crate) fn flush(&mut self, dispatcher: &mut Dispatcher, host: Host) -> bool {
        self.serve(dispatcher, host.index, false);
        self.endpoints.contains_key(&host.index)
    }

    /// Acts on what `poller` has found.
    pub(crate) fn process(&mut self, dispatcher: &mut Dispatcher, poller: &Poller) {
        let mut ready = std::mem::take(&mut self.unfinished);
        ready.extend(poller.ready().map(|token| token.0));
        ready.into_iter().for_each(|index| self.serve(dispatcher, index, true));
        self.attended = Instant::now();
        if self.patrolled.elapsed() >= PATROL_INTERVAL {
            self.patrolled = Instant::now();
            let silent = |(index, endpoint): (&usize, &Endpoint)| {
                Some((*index, endpoint.connection.as_ref()?.check(self.peer_timeout).err()?))
            };
            for (index, error) in self.endpoints.iter().filter_map(silent).collect::<Vec<_>>() {
                self.give_up(dispatcher, index, error);
            }
        }
    }

    fn serve(&mut self, dispatcher: &mut Dispatcher, index: usize, readable: bool) {
        let mut attempt = 0;
        while let Err(error) = self.try_serve(dispatcher, index, readable, attempt) {
            let Some(endpoint) = self.endpoints.get_mut(&index) else { return };
            // Nothing is lost by starting again before the handshake is over. Each address gets two
            // tries. A writer drops a handshake that an idle caller has left half done, and that
            // does not count as one.
            let was_neglected = self.attended.elapsed() >= NEGLECT
                && endpoint.connection.as_ref().is_some_and(|c| c.began.elapsed() >= NEGLECT);
            let opening = endpoint
                .connection
                .as_ref()
                .map_or(Some(attempt), |c| c.handshake.as_ref().map(|_| c.attempt));
            match opening.filter(|_| error.kind() == ErrorKind::Unreachable) {
                Some(tried) if was_neglected => attempt = tried,
                Some(tried) if tried + 1 < 2 * endpoint.address.candidates.len() => {
                    attempt = tried + 1
                }
                _ => return self.give_up(dispatcher, index, error),
            }
            endpoint.disconnect(&self.registry);
        }
    }

    fn try_serve(
        &mut self,
        dispatcher: &mut Dispatcher,
        index: usize,
        readable: bool,
        attempt: usize,
    ) -> Result<()> {
        let Some(Endpoint { host, address, connection }) = self.endpoints.get_mut(&index) else {
            return Ok(());
        };
        let connection = match connection {
            Some(connection) => connection,
            None if !dispatcher.has_output(*host) => return Ok(()),
            None => {
                let to = &address.candidates[attempt % address.candidates.len()];
                let stream = Stream::connect(address, to, &self.credentials, self.peer_timeout)?;
                let handshake = Some(Handshake::new(Some(Purpose::Dispatch))?);
                connection.insert(Connection { stream, handshake, attempt, began: Instant::now() })
            }
        };
        let stream = &mut connection.stream;
        stream.begin_turn();
        if let Some(handshake) = &mut connection.handshake {
            if !handshake.drive_client(stream, &self.credentials)? {
                return stream.watch(&self.registry, Token(index), handshake.has_output());
            }
            connection.handshake = None;
        }
        if readable {
            dispatcher.receive(*host, stream)?;
        }
        stream.push()?;
        let mut sent = 0;
        while sent < TURN_BYTES {
            match dispatcher.transmit(*host, stream) {
                Ok(0) => break,
                Ok(written) => sent += written,
                // The writer may have said why before it closed.
                Err(error) => return Err(dispatcher.receive(*host, stream).err().unwrap_or(error)),
            }
        }
        if sent >= TURN_BYTES || stream.turn_was_cut() {
            self.unfinished.insert(index);
        }
        stream.watch(&self.registry, Token(index), dispatcher.has_output(*host))
    }

    /// Ends every connection, which merely closing would not while a forked child has it too.
    pub(crate) fn close(&mut self) {
        self.endpoints.values_mut().for_each(|endpoint| endpoint.disconnect(&self.registry));
    }

    fn give_up(&mut self, dispatcher: &mut Dispatcher, index: usize, cause: Error) {
        let Some(endpoint) = self.endpoints.get_mut(&index) else { return };
        endpoint.disconnect(&self.registry);
        dispatcher.reset(endpoint.host, cause);
    }
}

impl Endpoint {
    fn disconnect(&mut self, registry: &Registry) {
        if let Some(connection) = self.connection.take() {
            connection.stream.close(registry);
        }
    }
}

impl Connection {
    fn check(&self, timeout: Duration) -> Result<()> {
        if self.handshake.is_none() || self.stream.is_connected() {
            self.stream.check_answering(timeout)
        } else if self.began.elapsed() >= timeout {
            Err(error!(Unreachable, "cannot connect within {timeout:?}"))
        } else {
            Ok(())
        }
    }
}
