//! The coordinator's sockets: one for each host, opened when there is something to send.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::dispatcher::Dispatcher;
use crate::Host;
use crate::error::error;
use crate::net::address::Attempt;
use crate::net::handshake::{Handshake, Purpose};
use crate::net::stream::Stream;
use crate::net::{Address, Credentials, PATROL_INTERVAL, Poller, TURN_BYTES};
use crate::{Error, ErrorKind, Result};

/// A coordinator that is being driven looks at its sockets ten times in this.
const NEGLECT: Duration = Duration::from_secs(1);

struct Endpoint {
    host: Host,
    address: Address,
    connection: Option<Connection>,
}

struct Connection {
    stream: Stream,
    /// `None` once the writer has let us in.
    handshake: Option<Handshake>,
    attempt: Attempt,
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
        let connection = self
            .endpoints
            .remove(&host.index)
            .and_then(|endpoint| endpoint.connection);
        self.endpoints.insert(
            host.index,
            Endpoint {
                host,
                address,
                connection,
            },
        );
        Ok(host)
    }

    pub(crate) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Sends what `host` has waiting. False if it is not a socket's host.
    pub(crate) fn flush(&mut self, dispatcher: &mut Dispatcher, host: Host) -> bool {
        self.serve(dispatcher, host.index, false, Attempt::default());
        self.endpoints.contains_key(&host.index)
    }

    /// Acts on what `poller` has found.
    pub(crate) fn process(&mut self, dispatcher: &mut Dispatcher, poller: &Poller) {
        let mut ready = std::mem::take(&mut self.unfinished);
        ready.extend(poller.ready().map(|token| token.0));
        ready
            .into_iter()
            .for_each(|index| self.serve(dispatcher, index, true, Attempt::default()));
        self.attended = Instant::now();
        if self.patrolled.elapsed() >= PATROL_INTERVAL {
            self.patrol(dispatcher);
        }
    }

    /// Ends the connections that have been silent for too long.
    fn patrol(&mut self, dispatcher: &mut Dispatcher) {
        self.patrolled = Instant::now();
        let silent = |(index, endpoint): (&usize, &Endpoint)| {
            let connection = endpoint.connection.as_ref()?;
            let error = connection.check(self.peer_timeout).err()?;
            let next = connection
                .opening()
                .and_then(|it| it.next(&endpoint.address, &error, true));
            Some((*index, error, next))
        };
        for (index, error, next) in self.endpoints.iter().filter_map(silent).collect::<Vec<_>>() {
            self.disconnect(dispatcher, index, next.is_none().then_some(error));
            if let Some(attempt) = next {
                self.serve(dispatcher, index, false, attempt);
            }
        }
    }

    /// `attempt` is for a connection that has to be opened.
    fn serve(
        &mut self,
        dispatcher: &mut Dispatcher,
        index: usize,
        readable: bool,
        mut attempt: Attempt,
    ) {
        while let Err(error) = self.try_serve(dispatcher, index, readable, attempt) {
            let Some(Endpoint {
                address,
                connection,
                ..
            }) = self.endpoints.get(&index)
            else {
                return;
            };
            // A writer drops a handshake that an idle caller has left half done, and that does not
            // count as a try.
            let was_neglected = error.kind() == ErrorKind::Unreachable
                && self.attended.elapsed() >= NEGLECT
                && connection
                    .as_ref()
                    .is_some_and(|c| c.began.elapsed() >= NEGLECT);
            let next = match connection
                .as_ref()
                .map_or(Some(attempt), Connection::opening)
            {
                Some(failed) if !was_neglected => failed.next(address, &error, false),
                same => same,
            };
            self.disconnect(dispatcher, index, next.is_none().then_some(error));
            let Some(next) = next else { return };
            attempt = next;
        }
    }

    fn try_serve(
        &mut self,
        dispatcher: &mut Dispatcher,
        index: usize,
        readable: bool,
        attempt: Attempt,
    ) -> Result<()> {
        let Some(Endpoint {
            host,
            address,
            connection,
        }) = self.endpoints.get_mut(&index)
        else {
            return Ok(());
        };
        let connection = match connection {
            Some(connection) => connection,
            None if !dispatcher.has_output(*host) => return Ok(()),
            None => {
                let to = attempt.target(address);
                let stream = Stream::connect(address, to, &self.credentials, self.peer_timeout)?;
                let handshake = Some(Handshake::new(Some(Purpose::Dispatch))?);
                connection.insert(Connection {
                    stream,
                    handshake,
                    attempt,
                    began: Instant::now(),
                })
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
        self.endpoints
            .values_mut()
            .for_each(|endpoint| endpoint.disconnect(&self.registry));
    }

    /// With a cause, the host's queries fail. Without one, they wait for the next attempt.
    fn disconnect(&mut self, dispatcher: &mut Dispatcher, index: usize, cause: Option<Error>) {
        let Some(endpoint) = self.endpoints.get_mut(&index) else {
            return;
        };
        endpoint.disconnect(&self.registry);
        if let Some(cause) = cause {
            dispatcher.reset(endpoint.host, cause);
        }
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
    /// Its attempt, until the writer has let us in.
    fn opening(&self) -> Option<Attempt> {
        self.handshake.as_ref().map(|_| self.attempt)
    }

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

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;
    use std::os::fd::AsFd;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use socket2::{SockAddr, Socket, Type};

    use super::*;

    /// A listener whose queue one connection fills.
    fn listen(at: &SockAddr) -> Socket {
        let listener = Socket::new(at.domain(), Type::STREAM, None).unwrap();
        listener.bind(at).and_then(|()| listener.listen(0)).unwrap();
        listener
    }

    fn is_reached(listener: &Socket) -> bool {
        let patience = Timespec {
            tv_sec: 30,
            tv_nsec: 0,
        };
        poll(
            &mut [PollFd::new(&listener.as_fd(), PollFlags::IN)],
            Some(&patience),
        ) == Ok(1)
    }

    fn fill(listener: &Socket) -> Socket {
        let at = listener.local_addr().unwrap();
        let client = Socket::new(at.domain(), Type::STREAM, None).unwrap();
        client.connect(&at).unwrap();
        assert!(is_reached(listener));
        client
    }

    #[test]
    fn a_name_whose_first_address_is_silent_is_reached_at_its_second() {
        let listeners = [(); 2].map(|()| listen(&SocketAddr::from(([127, 0, 0, 1], 0)).into()));
        // With its queue full, it drops what comes, as a filter does.
        let _filler = fill(&listeners[0]);
        let candidates = listeners
            .iter()
            .map(|it| it.local_addr().unwrap())
            .collect();

        let (poller, waker) = Poller::new().unwrap();
        let credentials = Credentials::new()
            .token(b"a token of the test's own")
            .unwrap();
        let mut sockets = Sockets::new(&poller, credentials, Duration::ZERO).unwrap();
        let dispatcher = &mut Dispatcher::new(1, false, waker);
        let host = sockets
            .add(
                dispatcher,
                Address {
                    text: "both:1".into(),
                    candidates,
                },
            )
            .unwrap();
        dispatcher
            .end_session(crate::Session::new(1), "something to send")
            .unwrap();
        sockets.flush(dispatcher, host);
        sockets.patrol(dispatcher);
        assert!(dispatcher.has_output(host) && is_reached(&listeners[1]));
    }

    #[test]
    fn a_socket_with_a_full_queue_is_busy_rather_than_unreachable() {
        let dir = tempfile::tempdir().unwrap();
        let address = Address::resolve(dir.path().join("socket").to_str().unwrap()).unwrap();
        let at = &address.candidates[0];
        let listener = listen(at);
        let _filler = fill(&listener);
        let refusal = Stream::connect(&address, at, &Credentials::new(), Duration::ZERO).err();
        assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Busy));
    }
}
