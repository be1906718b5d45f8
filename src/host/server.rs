//! The writer's event loop.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Token};

use crate::error::error;
use crate::mailbox::Upload;
use crate::net::handshake::{Handshake, Purpose};
use crate::net::listener::Listener;
use crate::net::stream::Stream;
use crate::net::{Address, CHECK_INTERVAL, Credentials, DEFAULT_PEER_TIMEOUT, Poller};
use crate::{Deadline, Error, ErrorKind, Peer, Result, Service};

const LISTENER: Token = Token(0);
const DOORBELL: Token = Token(1);

/// A connection that has not authenticated in this time is closed.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// Beyond this many of those, the oldest is closed at once.
const MAX_STRANGERS: usize = 256;

// What a `ServerHandle` can ask for. Relaxed: the flags guard no data, and the waker follows.
const DRAIN: u8 = 1;
const STOP: u8 = 2;

enum Role {
    Stranger(Handshake),
    Coordinator(Peer),
    Consumer(Upload),
}

struct Connection {
    stream: Stream,
    role: Role,
}

/// Configures a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    credentials: Credentials,
    peer_timeout: Duration,
}

impl ServerBuilder {
    /// What clients must show on TCP.
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self {
            credentials,
            ..self
        }
    }

    /// How long a coordinator's machine may be silent before its queries are cancelled. The default
    /// is 10 seconds; the least that works is 2.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self {
            peer_timeout,
            ..self
        }
    }

    /// Listens at `host:port`, or at a socket path if `address` has a slash.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed address, TCP without credentials, or an address beyond
    /// loopback with neither TLS nor [`Credentials::allow_plaintext`]; `AlreadyExists` if it is in use;
    /// `Unreachable` if its name does not resolve; `NotFound`, `Denied` or `Io` if it cannot be bound.
    pub fn bind(self, service: Service, address: &str) -> Result<Server> {
        let address = Address::parse(address)?;
        let at = &address.resolve().map_err(|e| e.on_host(address.text()))?[0];
        self.credentials.check_for_server(&address, at)?;
        #[cfg(feature = "tls")]
        self.credentials.tls.server()?;
        let (listener, (poller, waker)) = (Listener::bind(&address, at)?, Poller::new()?);
        for (fd, token) in [
            (listener.as_raw_fd(), LISTENER),
            (service.doorbell().as_raw_fd(), DOORBELL),
        ] {
            poller
                .registry()
                .register(&mut SourceFd(&fd), token, Interest::READABLE)
                .map_err(|e| Error::os("watch a socket", e))?;
        }
        Ok(Server {
            address: listener.address.clone(),
            listener: Some(listener),
            handle: ServerHandle {
                requests: Arc::default(),
                waker,
            },
            connections: HashMap::new(),
            strangers: BTreeMap::new(),
            coordinators: HashMap::new(),
            consumers: BTreeSet::new(),
            unfinished: BTreeSet::new(),
            last_token: DOORBELL.0,
            step_at: Instant::now(),
            patrolled: Instant::now(),
            options: self,
            poller,
            service,
        })
    }
}

/// A [`Service`] on a socket. It starts no thread: [`run`](Self::run) or [`step`](Self::step) it.
///
/// ```
/// # use plancast::{Coordinator, Keep, Plan, Round, Server, Service};
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let patience = std::time::Duration::from_secs(30);
/// # let socket = format!("{}/writer.sock", dir.path().display());
/// # let coordinator = Coordinator::builder().build()?;
/// # let key = coordinator.key(7, 1, 0);
/// let server = Server::builder().bind(Service::builder().build(&store)?, &socket)?;
/// let handle = server.handle();
/// let serving = std::thread::spawn(move || server.run());
///
/// // In the coordinator:
/// let round = Round::new(key).readers(coordinator.host(&socket)?, Keep::claims(1));
/// coordinator.dispatch(&Plan::new("select 42")?, round, patience)?.wait()?;
///
/// assert_eq!(store.reader()?.wait(key, patience)?.bytes()?, b"select 42");
/// handle.drain();
/// serving.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    service: Service,
    options: ServerBuilder,
    address: String,
    listener: Option<Listener>,
    poller: Poller,
    handle: ServerHandle,
    connections: HashMap<Token, Connection>,
    /// Tokens only grow, so the first stranger is the oldest.
    strangers: BTreeMap<Token, Instant>,
    coordinators: HashMap<Peer, Token>,
    consumers: BTreeSet<Token>,
    /// Those whose turn ended with more to do.
    unfinished: BTreeSet<Token>,
    last_token: usize,
    /// When the service needs its next step.
    step_at: Instant,
    patrolled: Instant,
}

/// Ends a [`Server`] from another thread.
#[derive(Clone, Debug)]
pub struct ServerHandle {
    requests: Arc<AtomicU8>,
    waker: Waker,
}

impl ServerHandle {
    /// Makes the server refuse new queries, and end when the open ones have.
    pub fn drain(&self) {
        self.request(DRAIN);
    }

    /// Makes the server end now. Dropping it then cancels its queries.
    pub fn stop(&self) {
        self.request(STOP);
    }

    fn request(&self, flag: u8) {
        self.requests.fetch_or(flag, Relaxed);
        self.waker.wake_by_ref();
    }
}

impl Server {
    /// Starts to configure a server.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            credentials: Credentials::new(),
            peer_timeout: DEFAULT_PEER_TIMEOUT,
        }
    }

    /// Where it listens, with the real port if 0 was asked for.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// A handle for ending it.
    pub fn handle(&self) -> ServerHandle {
        self.handle.clone()
    }

    /// The service that it runs.
    pub fn service(&self) -> &Service {
        &self.service
    }

    /// The service, for also feeding it a [`Link`](crate::Link) over another transport while this
    /// server serves its mailboxes. [`step`](Self::step) the server rather than the service.
    pub fn service_mut(&mut self) -> &mut Service {
        &mut self.service
    }

    /// For a caller with an event loop of its own, which polls the server's [descriptor](AsFd): the
    /// longest that it may wait before it calls [`step`](Self::step) with a zero deadline.
    pub fn patience(&self) -> Duration {
        let is_due = !self.unfinished.is_empty() || self.service.is_step_due();
        if is_due {
            Duration::ZERO
        } else {
            self.step_at.saturating_duration_since(Instant::now())
        }
    }

    /// Serves until it is stopped or drained through its [handle](Self::handle).
    ///
    /// # Errors
    /// As for [`step`](Self::step).
    pub fn run(mut self) -> Result<()> {
        while self.step(Deadline::NEVER)? {}
        Ok(())
    }

    /// Waits until something happens, at most until `deadline`, and deals with it. Returns false
    /// once the server has been stopped or has drained.
    ///
    /// # Errors
    /// `Removed` if the store is; `Forked`. A peer's trouble ends only that peer's connection.
    pub fn step(&mut self, deadline: impl Into<Deadline>) -> Result<bool> {
        self.service.check_process()?;
        self.poller
            .wait(deadline.into().slice(self.patience()).unwrap_or_default())?;
        let requests = self.handle.requests.load(Relaxed);
        if requests & DRAIN != 0 {
            self.service.drain();
        }
        let mut ready = std::mem::take(&mut self.unfinished);
        ready.extend(self.poller.ready());
        for token in ready {
            match token {
                LISTENER => self.accept(),
                DOORBELL => {
                    // A later group may be waiting for these outcomes, so they leave first.
                    self.service.collect_outcomes();
                    self.send_stirred();
                    self.service.doorbell().clear();
                }
                _ => self.serve(token, true),
            }
        }
        let patience = self.service.step_without_clearing()?;
        self.step_at = Instant::now() + patience;
        self.patrol();
        self.send_stirred();
        if requests & STOP != 0 || self.service.is_drained() {
            self.listener = None;
        }
        Ok(self.listener.is_some())
    }

    fn send_stirred(&mut self) {
        for peer in self.service.take_stirred() {
            if let Some(&token) = self.coordinators.get(&peer) {
                self.serve(token, false);
            }
        }
    }

    fn accept(&mut self) {
        // A bounded batch, so that a flood neither starves the others nor evicts its own members
        // before they could say a word.
        for _ in 0..16 {
            let Some(listener) = &self.listener else {
                return;
            };
            let socket = match listener.accept() {
                Ok(socket) => socket,
                Err(e) if e.kind() == std::io::ErrorKind::WouldBlock => return,
                Err(e) if e.kind() == std::io::ErrorKind::ConnectionAborted => continue,
                // Out of descriptors or memory. The patrol tries again.
                Err(error) => return tracing::warn!(%error, "cannot accept a connection"),
            };
            let stream = Stream::accepted(
                socket,
                listener.is_unix(),
                &self.options.credentials,
                self.options.peer_timeout,
            );
            let Ok((stream, handshake)) =
                stream.and_then(|stream| Ok((stream, Handshake::new(None)?)))
            else {
                continue;
            };
            self.last_token += 1;
            let token = Token(self.last_token);
            self.connections.insert(
                token,
                Connection {
                    stream,
                    role: Role::Stranger(handshake),
                },
            );
            self.strangers.insert(token, Instant::now());
            self.serve(token, true);
            if let Some((&oldest, _)) = self
                .strangers
                .first_key_value()
                .filter(|_| self.strangers.len() > MAX_STRANGERS)
            {
                self.close(
                    oldest,
                    &error!(Busy, "too many connections are waiting to authenticate"),
                );
            }
        }
        self.unfinished.insert(LISTENER);
    }

    fn serve(&mut self, token: Token, readable: bool) {
        if let Err(error) = self.try_serve(token, readable) {
            self.close(token, &error);
        }
    }

    fn try_serve(&mut self, token: Token, readable: bool) -> Result<()> {
        let Some(Connection { stream, role }) = self.connections.get_mut(&token) else {
            return Ok(());
        };
        stream.begin_turn();
        if let Role::Stranger(handshake) = role {
            *role = match handshake.drive_server(stream, &self.options.credentials)? {
                None => return stream.watch(self.poller.registry(), token, handshake.has_output()),
                Some(Purpose::Dispatch) => {
                    let peer = self.service.connect();
                    tracing::debug!(?peer, "coordinator connected");
                    self.coordinators.insert(peer, token);
                    Role::Coordinator(peer)
                }
                Some(Purpose::Fetch) => {
                    self.consumers.insert(token);
                    Role::Consumer(Upload::default())
                }
            };
            self.strangers.remove(&token);
        }
        let (has_output, was_cut) = match role {
            Role::Stranger(_) => (false, false),
            Role::Consumer(upload) => upload.drive(stream, &self.service)?,
            Role::Coordinator(peer) => {
                let received = if readable {
                    self.service.read_from(*peer, stream)
                } else {
                    Ok(())
                };
                // Also after an error, which has queued the reason for the refusal.
                let sent = stream.push().and_then(|()| {
                    while self.service.transmit(*peer, stream)? != 0 {}
                    Ok(())
                });
                received.and(sent)?;
                (self.service.has_output(*peer), stream.turn_was_cut())
            }
        };
        self.unfinished.extend(was_cut.then_some(token));
        stream.watch(self.poller.registry(), token, has_output)
    }

    fn close(&mut self, token: Token, cause: &Error) {
        let Some(Connection { stream, role }) = self.connections.remove(&token) else {
            return;
        };
        match cause.kind() {
            ErrorKind::Unreachable | ErrorKind::Finished | ErrorKind::Cancelled => {
                tracing::debug!(%cause, "connection ended")
            }
            _ if matches!(role, Role::Stranger(_)) => tracing::warn!(%cause, "connection refused"),
            _ => tracing::warn!(%cause, "connection dropped"),
        }
        stream.close(self.poller.registry());
        self.strangers.remove(&token);
        self.consumers.remove(&token);
        if let Role::Coordinator(peer) = role {
            self.coordinators.remove(&peer);
            self.service.disconnect(peer);
        }
    }

    /// Closes the connections that have no reason to stay.
    fn patrol(&mut self) {
        let mut doomed = Vec::new();
        let is_late = |(_, since): &(&Token, &Instant)| since.elapsed() >= HANDSHAKE_TIMEOUT;
        let late = self.strangers.iter().take_while(is_late);
        doomed.extend(late.map(|(token, _)| {
            (
                *token,
                error!(TimedOut, "the client did not authenticate in time"),
            )
        }));
        for token in &self.consumers {
            if let Some(Connection {
                role: Role::Consumer(upload),
                ..
            }) = self.connections.get(token)
            {
                doomed.extend(
                    upload
                        .check(&self.service)
                        .err()
                        .map(|error| (*token, error)),
                );
            }
        }
        if self.patrolled.elapsed() >= CHECK_INTERVAL {
            self.patrolled = Instant::now();
            let silent = |(token, connection): (&Token, &Connection)| {
                Some((
                    *token,
                    connection
                        .stream
                        .check_answering(self.options.peer_timeout)
                        .err()?,
                ))
            };
            doomed.extend(self.connections.iter().filter_map(silent));
            self.accept();
        }
        doomed
            .into_iter()
            .for_each(|(token, cause)| self.close(token, &cause));
    }
}

/// Readable when the server has something to do, outcomes included.
impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.registry().as_fd()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Merely closing would end no connection that a forked child has too.
        if self.service.check_process().is_ok() {
            self.connections
                .drain()
                .for_each(|(_, connection)| connection.stream.close(self.poller.registry()));
        }
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
