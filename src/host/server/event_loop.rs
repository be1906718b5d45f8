//! The writer's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use mio::Token;

use super::clients::{Clients, Context};
use super::handle::{ServerHandle, StopMode};
use super::sources::Sources;
use crate::net::{CHECK_INTERVAL, Listener, Poller};
use crate::{Deadline, Result, Service};

const LISTENER: Token = Token(0);
const DOORBELL: Token = Token(1);
const FIRST_CLIENT: Token = Token(2);

/// So few that a flood neither starves the others nor evicts its own members before they could say
/// a word.
const ACCEPTS_PER_TURN: usize = 16;
/// A new connection's first turn can be most of a TLS handshake.
const ACCEPT_TIME: Duration = Duration::from_millis(1);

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
    service: Service,
    address: String,
    /// `None` once the server has ended.
    listener: Option<Listener>,
    clients: Clients,
    sources: Sources,
    poller: Poller,
    handle: ServerHandle,
    /// When the service needs its next step.
    step_at: Instant,
    /// When to accept, if connections may be waiting.
    accept_at: Option<Instant>,
}

impl Server {
    pub(super) fn new(
        mut service: Service,
        listener: Listener,
        sources: Sources,
        peer_timeout: Duration,
    ) -> Result<Self> {
        let (poller, waker) = Poller::new()?;
        poller.watch(listener.as_fd(), LISTENER)?;
        poller.watch(service.doorbell().as_fd(), DOORBELL)?;
        service.allow_dialling();

        Ok(Self {
            service,
            address: listener.address().into(),
            listener: Some(listener),
            clients: Clients::new(FIRST_CLIENT, peer_timeout),
            sources,
            poller,
            handle: ServerHandle::new(waker),
            step_at: Instant::now(),
            accept_at: None,
        })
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
        self.poller.wait(longest)?;

        let stop_mode = self.handle.requested();
        if stop_mode == Some(StopMode::Drain) {
            self.service.drain();
        }

        self.take_events();
        self.accept_if_due();
        self.serve()?;

        if stop_mode == Some(StopMode::Now) || self.service.is_drained() {
            self.listener = None;
        }
        Ok(self.listener.is_some())
    }

    /// Sorts what the last wait found. Only the doorbell is answered at once.
    fn take_events(&mut self) {
        let mut has_rung = false;
        for token in self.poller.ready() {
            match token {
                LISTENER => self.accept_at = Some(Instant::now()),
                DOORBELL => has_rung = true,
                source if Sources::owns(source) => self.sources.mark_ready(source),
                client => self.clients.mark_ready(client),
            }
        }

        if has_rung {
            // A later group may be waiting for these outcomes, so they leave first.
            self.service.collect_outcomes();
            self.clients.send_pending_output(&mut Context {
                service: &mut self.service,
                registry: self.poller.registry(),
            });
            self.service.doorbell().clear();
        }
    }

    fn accept_if_due(&mut self) {
        let (Some(listener), Some(due)) = (&self.listener, self.accept_at) else {
            self.accept_at = None;
            return;
        };
        let began = Instant::now();
        if began < due {
            return;
        }

        let cx = &mut Context {
            service: &mut self.service,
            registry: self.poller.registry(),
        };
        // If the batch ends first, `accept_at` stays due, and the next turn goes on.
        for _ in 0..ACCEPTS_PER_TURN {
            match listener.accept() {
                Ok(Some((stream, handshake))) => self.clients.add(cx, stream, handshake),
                Ok(None) => {
                    self.accept_at = None;
                    return;
                }
                Err(error) => {
                    // Descriptors or memory have run out, and no event will say when they are back.
                    tracing::warn!(%error, "cannot accept a connection");
                    self.accept_at = Some(began + CHECK_INTERVAL);
                    return;
                }
            }
            if began.elapsed() >= ACCEPT_TIME {
                return;
            }
        }
    }

    /// Gives the clients and the service their turns.
    fn serve(&mut self) -> Result<()> {
        let cx = &mut Context {
            service: &mut self.service,
            registry: self.poller.registry(),
        };
        self.clients.serve_control(cx);

        // If it is this process that was held up, the step must not take a source for silent.
        if self.sources.has_ready() {
            self.sources.serve(cx);
        }

        let until_next_step = cx.service.step_without_clearing()?;
        let now = Instant::now();
        self.step_at = now + until_next_step;

        self.sources.serve(cx);
        self.clients.expire_connections(cx, now);
        self.clients.send_pending_output(cx);

        // Last, so that no query's message waits for a mailbox.
        self.clients.serve_consumers(cx);
        Ok(())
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
        // In a forked child, the connections are the parent's.
        if self.service.check_process().is_ok() {
            self.clients.shut_down();
            self.sources.shut_down(self.poller.registry());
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
