//! The engine's handle to a coordinator.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::core::{CoordinatorStats, PreparedPlan, crowded_hosts};
use super::driver::Driver;
use super::host::{Host, HostInfo, WorkerInfo};
use super::job::Job;
use super::link::Link;
use super::query::Query;
use super::round::Round;
use crate::error::error;
use crate::{Deadline, Key, Plan, Result, Session};

/// Sends plans to hosts and follows their queries, any number at once over one connection per host.
///
/// Clones and threads share it. It has at most one thread, and others only while they look up hosts'
/// names. In a forked child its methods give `Forked` or do nothing. The child does not keep the
/// connections, so hosts see the parent die.
///
/// ```
/// use plancast::{Coordinator, Plan, Round};
///
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # for id in 0..8 { cluster.worker(id)?; }
/// # let socket = &cluster.socket;
/// let coordinator = Coordinator::builder().build()?;
/// let host = coordinator.host(socket)?; // A server's address, with workers 0 to 7 behind it.
///
/// let mut plan = Plan::builder();
/// let scan = plan.stage("scan orders")?;
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, 0..8);
/// let outcomes = coordinator.dispatch(&plan.build()?, round, timeout)?.wait()?;
/// assert_eq!(outcomes.tasks.len(), 8);
/// assert_eq!(coordinator.stats().plan_transfers, 1);
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Coordinator(pub(super) Arc<Driver>);

impl Coordinator {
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

    /// *Feature `net`.*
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
        let candidates = parsed.resolve().map_err(|e| e.on_host(address))?;
        self.0.add_socket(parsed, candidates[0].as_socket())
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
        let host = self.0.with(|dispatcher| dispatcher.add_host(name))?;
        Ok(Link::new(&self.0, host))
    }

    /// Has nothing run on `host` unless its writer gives this [name](crate::ServiceBuilder::name).
    /// Without it, the first name that a host's writer gives is expected from then on.
    ///
    /// # Errors
    /// `Unreachable` if it is connected to a writer of another name; otherwise as for
    /// [`host_info`](Self::host_info).
    pub fn expect_name(&self, host: Host, name: &str) -> Result<()> {
        self.0
            .with(|dispatcher| dispatcher.expect_name(host, name))?
    }

    /// A host's address, and the state of the connection to it.
    ///
    /// # Errors
    /// `InvalidInput` for a host that has been forgotten, or is another coordinator's.
    pub fn host_info(&self, host: Host) -> Result<HostInfo> {
        self.0.catch_up()?;
        self.0.with(|dispatcher| dispatcher.host_info(host))?
    }

    /// Asks a host which workers have an inbox open, and which of them are free. One that has been
    /// killed can stay on the list for a second.
    ///
    /// # Errors
    /// `TimedOut`; those that a query on that
    /// host could meet, such as `Unreachable`; those of [`host_info`](Self::host_info).
    pub fn workers(&self, host: Host, deadline: impl Into<Deadline>) -> Result<Vec<WorkerInfo>> {
        let deadline = deadline.into();
        self.0.catch_up()?;
        let question = self.0.with(|dispatcher| dispatcher.ask_workers(host))??;

        let answer = self.0.block_on(None, deadline, |dispatcher| {
            dispatcher.poll_workers(question)
        });
        self.0
            .with(|dispatcher| dispatcher.forget_question(question))?;

        match answer? {
            Some(workers) => workers,
            None => {
                let address = self.host_info(host)?.address;
                Err(error!(TimedOut, "it did not list its workers in time").on_host(&address))
            }
        }
    }

    /// Closes the connection to a host and never dials it again. Queries that depend on it fail with
    /// `Unreachable`, and rounds can no longer name it. Its address can be added anew.
    ///
    /// # Errors
    /// As for [`host_info`](Self::host_info).
    pub fn forget(&self, host: Host) -> Result<()> {
        self.0.forget(host)
    }

    /// Starts a job: rounds that belong together, and the outputs that they pass to each other.
    ///
    /// # Errors
    /// `Forked`.
    pub fn job(&self) -> Result<Job> {
        Job::new(&self.0)
    }

    /// Sets what is woken when a [`Link`] may have something new to transmit. It must not call the
    /// coordinator itself. If it panics, the coordinator stops, and every call gives that cause.
    pub fn set_waker(&self, waker: Waker) {
        self.0.set_link_waker(waker);
    }

    /// Starts a round of `plan`. `deadline` covers the whole query. It waits for no host, unless it
    /// has over 100,000 tasks for one that has yet to say how many it can queue. With a plan of 2 MiB
    /// or more, it also gives a host on this machine 100 ms to connect, and copies the plan straight
    /// into its store.
    ///
    /// # Errors
    /// `InvalidInput` if the round is empty, has a digest for its key, does not fit the plan, has
    /// groups that cannot be ordered, or names a host of another coordinator or of a dropped
    /// [`Link`], and after [`close`](Self::close); `TooLarge` if the parameters, the context and one
    /// task's own parameters pass 32 MiB, or a host has more tasks than it can queue; `NotFound` if
    /// kept outputs that its first tasks read are missing; `Superseded` if it would add to results
    /// that were built on outputs that have changed since;
    /// `Busy` if a host has 64 MiB unread, or 4 MiB and has read nothing for a second. Nothing has
    /// been sent then.
    /// What goes wrong on a host is reported by the [`Query`].
    pub fn dispatch(
        &self,
        plan: &Plan,
        round: Round,
        deadline: impl Into<Deadline>,
    ) -> Result<Query> {
        let deadline = deadline.into();
        let key = round.key;
        self.0.catch_up()?;

        // All these take time, so they come before the lock.
        let mut plan = PreparedPlan::new(plan);
        self.publish_on_own_host(&mut plan, &round)?;
        self.await_limits(&crowded_hosts(&round), deadline)?;

        let id = self.0.with_writers_judged(deadline, |dispatcher| {
            dispatcher.dispatch(plan, round, deadline.instant())
        })??;
        Ok(Query::new(&self.0, id, key))
    }

    /// Waits until those of `hosts` that it dials itself have said how many tasks they can queue.
    fn await_limits(&self, hosts: &[Host], deadline: Deadline) -> Result<()> {
        if hosts.is_empty() {
            return Ok(());
        }
        let hosts = self.0.dialled_among(hosts)?;
        let connections = self.0.with(|dispatcher| dispatcher.greet(&hosts))?;

        // If the deadline passes or a connection fails, it is for the query to say so.
        self.0.block_on(None, deadline, |dispatcher| {
            dispatcher.poll_welcomed(&connections)
        })?;
        Ok(())
    }

    /// Cancels a round by its key: a running one, one that was left to its readers, or one that has
    /// not been dispatched yet and then fails with `Cancelled`. The last 200,000 keys are remembered.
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
            .with(|dispatcher| dispatcher.end_session(session, reason))
    }

    /// For a [threadless](crate::CoordinatorBuilder::threadless) coordinator: waits until something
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
        self.0.home.close();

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

/// *Feature `net`.*
/// Readable when a [threadless](crate::CoordinatorBuilder::threadless) coordinator has something to do.
/// See [`Coordinator::timeout`].
#[cfg(feature = "net")]
impl std::os::fd::AsFd for Coordinator {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.descriptor()
    }
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
