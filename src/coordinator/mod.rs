//! The coordinator's handles: the state machine behind a lock, and whatever drives it.

mod dispatcher;
mod driver;
mod groups;
mod link;
mod outcomes;
mod query;
mod round;
mod schedule;
#[cfg(test)]
mod simulation;
#[cfg(feature = "net")]
mod sockets;

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

#[cfg(feature = "net")]
use crate::Credentials;
use crate::error::error;
use crate::wire::wire_plan::WirePlan;
use crate::{Deadline, Key, Plan, Result, Session};
pub use dispatcher::CoordinatorStats;
use driver::{Driver, DriverOptions};
pub use link::Link;
pub use outcomes::{GroupTiming, Outcome, Outcomes};
pub use query::{LocalTask, Query};
pub use round::{Host, Round};

/// Configures a [`Coordinator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CoordinatorBuilder {
    threadless: bool,
    compress: bool,
    #[cfg(feature = "net")]
    credentials: Credentials,
    #[cfg(feature = "net")]
    peer_timeout: Duration,
    #[cfg(feature = "net")]
    lookup_threads: bool,
}

impl CoordinatorBuilder {
    /// Starts no thread. Sockets and deadlines are then served only while some call waits, or in
    /// [`Coordinator::step`]. Connections stay alive however long the caller idles.
    pub fn threadless(self) -> Self {
        Self {
            threadless: true,
            ..self
        }
    }

    /// Sends every plan as it is, which is quicker on a link faster than about 1 GB/s. Otherwise
    /// those of 256 KiB or more are compressed, where that saves an eighth.
    pub fn no_compression(self) -> Self {
        Self {
            compress: false,
            ..self
        }
    }

    /// What to show to writers on TCP.
    #[cfg(feature = "net")]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self {
            credentials,
            ..self
        }
    }

    /// How long a host's machine may be silent before its queries fail. The default is 10 seconds;
    /// the least that works is 2. A stopped writer is not silent: the query's deadline covers that.
    #[cfg(feature = "net")]
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self {
            peer_timeout,
            ..self
        }
    }

    /// Lets a [threadless](Self::threadless) coordinator look names up as others do: on short-lived
    /// threads, which take no signals. Without this, the wait or step that connects to a host by its
    /// name waits for the system's resolver, whatever its own deadline.
    #[cfg(feature = "net")]
    pub fn lookup_threads(self) -> Self {
        Self {
            lookup_threads: true,
            ..self
        }
    }

    /// Makes the coordinator, with a new random [origin](Coordinator::origin).
    ///
    /// # Errors
    /// `Io` if the process is out of descriptors or threads.
    pub fn build(self) -> Result<Coordinator> {
        let options = DriverOptions {
            threadless: self.threadless,
            compress: self.compress,
            #[cfg(feature = "net")]
            sockets: sockets::SocketOptions {
                credentials: self.credentials,
                peer_timeout: self.peer_timeout,
                has_lookup_threads: self.lookup_threads || !self.threadless,
            },
        };
        Driver::start(options).map(Coordinator)
    }
}

/// Sends plans to hosts and follows their queries, any number at once over one connection per host.
///
/// Clones and threads share it. It has at most one thread, and others only while they look up hosts'
/// names. In a forked child its methods give `Forked` or do nothing. Until such a child exits or
/// calls `exec`, it keeps the connections open, so hosts cannot see the parent die.
///
/// ```
/// use plancast::{Coordinator, Plan, Round};
///
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let (cluster, patience) = (doc::Cluster::start()?, std::time::Duration::from_secs(30));
/// # (0..8).try_for_each(|id| cluster.worker(id))?;
/// # let socket = &cluster.socket;
/// let coordinator = Coordinator::builder().build()?;
/// let host = coordinator.host(socket)?; // A server's address, with workers 0 to 7 behind it.
///
/// let mut plan = Plan::builder();
/// let scan = plan.stage("scan orders")?;
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, 0..8);
/// let outcomes = coordinator.dispatch(&plan.build()?, round, patience)?.wait()?;
/// assert_eq!(outcomes.tasks.len(), 8);
/// assert_eq!(coordinator.stats().plan_transfers, 1);
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Coordinator(Arc<Driver>);

impl Coordinator {
    /// Starts to configure a coordinator.
    pub fn builder() -> CoordinatorBuilder {
        CoordinatorBuilder {
            threadless: false,
            compress: true,
            #[cfg(feature = "net")]
            credentials: Credentials::new(),
            #[cfg(feature = "net")]
            peer_timeout: crate::net::DEFAULT_PEER_TIMEOUT,
            #[cfg(feature = "net")]
            lookup_threads: false,
        }
    }

    /// The random number that sets this coordinator's keys apart from all others'.
    pub fn origin(&self) -> u64 {
        self.0.origin
    }

    /// A key with this coordinator's origin.
    pub fn key(&self, session: u64, query: u64, round: u32) -> Key {
        Key::new(session, query, round).with_origin(self.origin())
    }

    /// A session with this coordinator's origin.
    pub fn session(&self, number: u64) -> Session {
        Session::new(number).with_origin(self.origin())
    }

    /// The writer at `host:port`, or at a socket path if `address` has a slash.
    ///
    /// It is connected when there is something to send, and again after a loss. A name is checked
    /// now, and looked up again for each connection. The same address always gives the same host.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed address, or TCP without credentials; `Unreachable` if the name
    /// does not resolve.
    #[cfg(feature = "net")]
    pub fn host(&self, address: &str) -> Result<Host> {
        let parsed = crate::net::Address::parse(address)?;
        parsed.resolve().map_err(|e| e.on_host(address))?;
        self.0.add_socket(parsed)
    }

    /// A host whose bytes the engine carries itself. Errors call it `name`, and remote mailboxes
    /// are fetched from there if it is an address.
    ///
    /// Keep the link while its host is in use. Dropping the last clone retires the host: its queries
    /// fail with `Unreachable`, and rounds can no longer name it.
    ///
    /// # Errors
    /// `Forked`.
    pub fn link(&self, name: &str) -> Result<Link> {
        Ok(Link::new(
            self,
            self.0.with(|dispatcher| dispatcher.add_host(name))?,
        ))
    }

    /// Sets what is woken when a [`Link`] may have something new to transmit. It must not call the
    /// coordinator itself.
    pub fn set_waker(&self, waker: Waker) {
        self.0.set_link_waker(waker);
    }

    /// Starts a round of `plan`, without waiting for any host. `deadline` covers the whole query.
    ///
    /// # Errors
    /// `InvalidInput` if the round is empty, has a digest for its key, does not fit the plan, has
    /// groups that cannot be ordered, or names a host of another coordinator or of a dropped
    /// [`Link`], and after [`close`](Self::close); `TooLarge` if one host's share of it passes 32 MiB;
    /// `Busy` if a host has 64 MiB unread, or 4 MiB and has read nothing for a second. Nothing has
    /// been sent then.
    /// What goes wrong on a host is reported by the [`Query`].
    pub fn dispatch(
        &self,
        plan: &Plan,
        round: Round,
        deadline: impl Into<Deadline>,
    ) -> Result<Query> {
        let (deadline, key) = (deadline.into(), round.key());
        self.0.catch_up()?;
        let plan = WirePlan::new(plan);
        let id = self
            .0
            .with(|dispatcher| dispatcher.dispatch(plan, round, deadline))??;
        Ok(Query::new(self, id, key))
    }

    /// Cancels a round by its key: a running one, one that was left to its readers, or one that has
    /// not been dispatched yet and then cannot be.
    ///
    /// # Errors
    /// `InvalidInput` for a digest.
    pub fn cancel(&self, key: Key, reason: &str) -> Result<()> {
        self.0
            .with(|dispatcher| dispatcher.cancel_key(key, reason))?
    }

    /// Cancels all of a session's queries, and whatever they have left on any host. Its number
    /// can be used again, with new query numbers.
    ///
    /// # Errors
    /// `Forked`.
    pub fn end_session(&self, session: Session, reason: &str) -> Result<()> {
        self.0
            .with(|dispatcher| dispatcher.end_session(session, reason))?
    }

    /// For a [threadless](CoordinatorBuilder::threadless) coordinator: waits until something
    /// happens, at most until `deadline` or for 100 ms, and deals with it.
    ///
    /// # Errors
    /// `InvalidInput` if the coordinator has a thread.
    pub fn step(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if !self.0.threadless {
            return Err(error!(
                InvalidInput,
                "this coordinator has a thread; only a threadless one is stepped"
            ));
        }
        self.0.turn(deadline.into())
    }

    /// For a threadless coordinator in an engine's own event loop, which polls its
    /// [descriptor](std::os::fd::AsFd): the longest that the loop may wait before it calls
    /// [`step`](Self::step) with a zero deadline. Ask just before each wait.
    pub fn timeout(&self) -> Duration {
        // In a forked child, the step has an error to report.
        self.0.timeout().unwrap_or_default()
    }

    /// Counters and table sizes.
    pub fn stats(&self) -> CoordinatorStats {
        self.0
            .with(|dispatcher| dispatcher.stats())
            .unwrap_or_default()
    }

    /// Cancels the open queries, ends every lease, and waits until each host has done so. Dropping
    /// the last handle has the same effect, without the wait.
    ///
    /// # Errors
    /// `TimedOut`, naming a host that has not answered.
    pub fn close(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.0.with(|dispatcher| dispatcher.close())?;
        let mut late = String::new();
        let answered = self.0.block_on(None, deadline.into(), |dispatcher| {
            match dispatcher.unanswered_goodbye() {
                Some(host) => {
                    host.clone_into(&mut late);
                    Poll::Pending
                }
                None => Poll::Ready(()),
            }
        })?;
        answered.ok_or_else(|| {
            error!(TimedOut, "it did not answer the coordinator's goodbye").on_host(&late)
        })
    }
}

/// Readable when a [threadless](CoordinatorBuilder::threadless) coordinator has something to do.
/// See [`Coordinator::timeout`].
#[cfg(feature = "net")]
impl std::os::fd::AsFd for Coordinator {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.descriptor()
    }
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator")
            .field("origin", &self.origin())
            .finish_non_exhaustive()
    }
}
