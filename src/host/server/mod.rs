//! A service on a socket.
//!
//! The event loop here joins the listener, the service, the `clients` that it has accepted, each of
//! which is a `client`, and the `sources` that this writer has dialled itself. An event costs the
//! same however many connections there are, and each kind of work stops at its [`Budget`]: what is
//! left waits in a queue for the loop's next turn.

mod client;
mod clients;
mod handle;
mod sources;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::net::{
    Accepted, Address, Budget, CHECK_INTERVAL, Credentials, DEFAULT_PEER_TIMEOUT, Listener,
};
use crate::sys::epoll::{EventKey, Poller};
use crate::{Deadline, Result, Service};
use clients::Clients;
pub use handle::ServerHandle;
use handle::Shutdown;
use sources::Sources;

const LISTENER: EventKey = EventKey(0);
const DOORBELL: EventKey = EventKey(1);
const FIRST_CLIENT: EventKey = EventKey(2);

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

    /// How long a coordinator's machine may be silent before its queries are cancelled, and how long
    /// a consumer may take to ask for its first mailbox. The default is 10 seconds; the least that
    /// works is 2.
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
    pub fn bind(self, mut service: Service, address: &str) -> Result<Server> {
        let address = Address::parse(address)?;
        let listener = Listener::bind(&address, self.credentials.clone(), self.peer_timeout)?;

        let poller = Poller::new()?;
        poller.add(listener.as_fd(), LISTENER)?;
        poller.add(service.doorbell().as_fd(), DOORBELL)?;
        service.allow_dialling();

        Ok(Server {
            service,
            address: listener.address().into(),
            listener: Some(listener),
            clients: Clients::new(FIRST_CLIENT, self.peer_timeout),
            sources: Sources::new(self.credentials, self.peer_timeout),
            handle: ServerHandle::new(poller.waker().clone()),
            poller,
            step_at: Instant::now(),
            accept_at: None,
        })
    }
}

/// A [`Service`] on a socket. It starts no thread: [`run`](Self::run) or [`step`](Self::step) it.
///
/// ```
/// # use plancast::{Coordinator, Keep, Plan, Round, Server, Service};
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let socket = format!("{}/writer.sock", dir.path().display());
/// # let coordinator = Coordinator::builder().build()?;
/// # let key = coordinator.key(7, 1, 0);
/// let server = Server::builder().bind(Service::builder().build(&store)?, &socket)?;
/// let handle = server.handle();
/// let serving = std::thread::spawn(move || server.run());
///
/// // In the coordinator:
/// let round = Round::new(key).readers(coordinator.host(&socket)?, Keep::claims(1));
/// coordinator.dispatch(&Plan::new("select 42")?, round, timeout)?.wait()?;
///
/// assert_eq!(store.reader()?.wait(key, timeout)?.bytes()?, b"select 42");
/// handle.drain();
/// serving.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    address: String,
    /// `None` once the server has ended.
    listener: Option<Listener>,
    clients: Clients,
    sources: Sources,
    /// After the connections, so that coordinators hear of the end before its queries are cleared away.
    service: Service,
    poller: Poller,
    handle: ServerHandle,
    /// When the service needs its next step.
    step_at: Instant,
    /// When to accept, if connections may be waiting.
    accept_at: Option<Instant>,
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
    pub fn timeout(&self) -> Duration {
        if self.service.is_step_due() || self.sources.has_ready() {
            return Duration::ZERO;
        }

        let now = Instant::now();
        let next = self.step_at.min(self.accept_at.unwrap_or(self.step_at));
        let until_next = next.saturating_duration_since(now);
        until_next.min(self.clients.timeout(now))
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
        let longest = deadline.into().slice(self.timeout()).unwrap_or_default();
        let events = self.poller.wait(longest)?;

        let shutdown = self.handle.requested();
        if shutdown == Some(Shutdown::Drain) {
            self.service.drain();
        }

        self.take_events(&events);
        self.accept_if_due();
        self.serve()?;

        if shutdown == Some(Shutdown::Now) || self.service.is_drained() {
            self.listener = None;
        }
        Ok(self.listener.is_some())
    }

    /// Sorts what the last wait found. Only the doorbell is answered at once.
    fn take_events(&mut self, events: &[EventKey]) {
        let mut has_rung = false;
        for &key in events {
            match key {
                LISTENER => self.accept_at = Some(Instant::now()),
                DOORBELL => has_rung = true,
                source if Sources::owns(source) => self.sources.mark_ready(source),
                client => self.clients.mark_ready(client),
            }
        }

        if has_rung {
            // A later group may be waiting for these outcomes, so they leave first.
            self.service.collect_outcomes();
            self.clients
                .send_pending_output(&mut self.service, &self.poller);
            self.service.doorbell().clear();
        }
    }

    fn accept_if_due(&mut self) {
        let (Some(listener), Some(due)) = (&self.listener, self.accept_at) else {
            self.accept_at = None;
            return;
        };
        if Instant::now() < due {
            return;
        }

        // If the budget ends first, `accept_at` stays due, and the next turn goes on.
        let budget = Budget::begin();
        loop {
            match listener.accept() {
                Ok(Accepted::Client(client)) => {
                    let (stream, handshake) = *client;
                    self.clients
                        .add(&mut self.service, &self.poller, stream, handshake);
                }
                Ok(Accepted::Lost) => {}
                Ok(Accepted::Nothing) => {
                    self.accept_at = None;
                    return;
                }
                Err(error) => {
                    // Descriptors or memory have run out, and no event will say when they are back.
                    tracing::warn!(%error, "cannot accept a connection");
                    self.accept_at = Some(Instant::now() + CHECK_INTERVAL);
                    return;
                }
            }
            if budget.is_spent() {
                return;
            }
        }
    }

    /// Gives the connections and the service their turns.
    fn serve(&mut self) -> Result<()> {
        let (service, poller) = (&mut self.service, &self.poller);
        self.clients.serve_control(service, poller);

        // If it is this process that was held up, the step must not take a source for silent.
        if self.sources.has_ready() {
            self.sources.serve(service, poller);
        }

        let until_next_step = service.step_without_clearing()?;
        let now = Instant::now();
        self.step_at = now + until_next_step;

        // The step may have asked for sources, and has left output.
        self.sources.serve(service, poller);
        self.clients.check_due(service, poller, now);
        self.clients.send_pending_output(service, poller);

        // Last, so that no query's message waits for a mailbox.
        self.clients.serve_consumers(service, poller);
        Ok(())
    }
}

/// Readable when the server has something to do, outcomes included.
impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
