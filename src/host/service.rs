//! The writer's core on this machine, with the real clock.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::core::{HostCore, Options, Peer, ServiceStats};
use crate::mailbox::Spool;
use crate::store::HostWriter;
use crate::wire::frame::Unblocked;
use crate::{Doorbell, Result, Store};

const DEFAULT_BACKLOG_LIMIT: usize = 64 << 20;

/// Configures a [`Service`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServiceBuilder {
    mailbox_dir: Option<PathBuf>,
    name: String,
    advertised: String,
    backlog_limit: Option<usize>,
}

impl ServiceBuilder {
    /// Where this host's mailboxes go. Workers must see it under the same path. Without one,
    /// queries that need mailboxes fail. Services may share it, and each sweeps what dead ones left.
    pub fn mailbox_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self {
            mailbox_dir: Some(dir.into()),
            ..self
        }
    }

    /// What the writer says that it is called. A coordinator that finds another name at an address
    /// than it did before, or than it was told to expect, runs nothing there.
    ///
    /// The default is made of the host's name, its machine id and the store's path. Set one if any of
    /// those changes when the writer restarts, as a new container's host name does.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    /// The address at which workers and other writers reach this one, if that is not the one that
    /// coordinators dial.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self {
            advertised: address.into(),
            ..self
        }
    }

    /// Bounds the memory that open queries take in this process: their parameters, 384 bytes for each
    /// task, and 3 KiB for each query. The default is 64 MiB.
    ///
    /// A new query counts with all the tasks that it will have here. If it would pass the limit it
    /// gets `Busy`, unless no other is open, and once it is in, those tasks have their room. It gets
    /// `TooLarge` if its own tasks, with their parameters and lists of inputs, take more than twice
    /// the limit and more than 1 MiB: by default, past 349,525 tasks.
    ///
    /// Lists of inputs are not known in advance. If they take the backlog past four times the limit,
    /// an open query whose lists have more than an equal share of that gets `Busy` too.
    pub fn backlog_limit(self, bytes: usize) -> Self {
        Self {
            backlog_limit: Some(bytes),
            ..self
        }
    }

    /// Attaches to `store` as its [owner](crate::Writer::own_store).
    ///
    /// # Errors
    /// Those of [`Store::writer`]; `Denied` or `Io` for the mailbox directory or the doorbell's pipe;
    /// `InvalidInput` for a malformed advertised address.
    pub fn build(self, store: &Store) -> Result<Service> {
        // A mistake would otherwise show only when some consumer tries to fetch.
        #[cfg(feature = "net")]
        if !self.advertised.is_empty() {
            crate::net::Address::parse(&self.advertised)?;
        }

        let instance = crate::sys::random()?;
        let open_spool = |root| Spool::open(root, instance);
        let spool = self.mailbox_dir.as_deref().map(open_spool).transpose()?;
        let writer = HostWriter::attach(store)?;
        let doorbell = writer.doorbell()?;

        let options = Options {
            instance,
            name: match self.name.is_empty() {
                true => default_name(store),
                false => self.name,
            },
            advertised: self.advertised,
            backlog_limit: self.backlog_limit.unwrap_or(DEFAULT_BACKLOG_LIMIT),
            can_dial: false,
        };
        let core = HostCore::new(writer, spool, options, Instant::now());
        Ok(Service { doorbell, core })
    }
}

/// A name that outlasts a restart and a reboot, and that no other writer has.
fn default_name(store: &Store) -> String {
    // A container may have no machine id, and cloned machines may share one, or a host name.
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let host = read("/proc/sys/kernel/hostname");
    let machine = read("/etc/machine-id");

    // machine-id(5) asks that the id leave the host only as a hash that is keyed by the application.
    let hash = blake3::derive_key("plancast writer name", machine.trim().as_bytes());
    let hash = &blake3::Hash::from(hash).to_hex()[..8];

    let path = store.path().canonicalize();
    let path = path.as_deref().unwrap_or(store.path());
    format!("{}-{hash}:{}", host.trim(), path.display())
}

/// A host's writer: it takes plans and rounds from coordinators, publishes them, hands tasks to
/// inboxes, and sends outcomes back.
///
/// It opens no connection of its own. With the `net` feature, a `Server` runs it over sockets. Over another
/// transport, carry bytes in order with [`receive`](Self::receive) and [`transmit`](Self::transmit),
/// and call [`step`](Self::step) after receiving, when the [doorbell](Self::doorbell) rings and when
/// the time that it returned is up. Authentication is then the transport's job.
///
/// Dropping it cancels its queries.
///
/// ```
/// # use std::time::Duration;
/// # use plancast::{Coordinator, Keep, Plan, Round, Service};
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let coordinator = Coordinator::builder().threadless().build()?;
/// # let key = coordinator.key(7, 1, 0);
/// let mut service = Service::builder().build(&store)?;
/// let peer = service.connect();
/// let link = coordinator.link("host 1")?;
/// let round = Round::new(key).readers(link.host(), Keep::claims(1));
/// let query = coordinator.dispatch(&Plan::new("select 42")?, round, timeout)?;
///
/// while !query.wait_done(Duration::ZERO)? {
///     // These stand for the engine's transport.
///     let mut there = Vec::new();
///     let mut back = Vec::new();
///     while link.transmit(&mut there)? != 0 {}
///     service.receive(peer, &there)?;
///     service.step()?;
///     while service.transmit(peer, &mut back)? != 0 {}
///     link.receive(&back)?;
/// }
///
/// query.wait()?;
/// assert_eq!(store.reader()?.wait(key, timeout)?.bytes()?, b"select 42");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Service {
    doorbell: Doorbell,
    core: HostCore<HostWriter, Spool>,
}

impl Service {
    /// Removes the mailboxes that killed services have left in their [mailbox
    /// directory](ServiceBuilder::mailbox_dir), as the next one to start there would.
    ///
    /// # Errors
    /// `Denied` or `Io` for the directory, if it exists.
    pub fn sweep_mailbox_dir(dir: impl AsRef<std::path::Path>) -> Result<()> {
        Spool::sweep(dir.as_ref())
    }

    /// Starts to configure a service.
    pub fn builder() -> ServiceBuilder {
        ServiceBuilder::default()
    }

    /// Starts a conversation with a coordinator.
    pub fn connect(&mut self) -> Peer {
        self.core.connect()
    }

    /// Ends a conversation: the coordinator's queries are cancelled, and its leases end.
    pub fn disconnect(&mut self, peer: Peer) {
        if self.check_process().is_ok() {
            let reason = "the connection to its coordinator was lost";
            self.core.disconnect(peer, reason, Instant::now());
        }
    }

    /// Takes the next bytes from a coordinator, split anywhere.
    ///
    /// # Errors
    /// `Protocol` or `WrongVersion`: [`transmit`](Self::transmit) the refusal if you can, then
    /// [`disconnect`](Self::disconnect). Other peers are not affected. `NotFound`; `Forked`.
    pub fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Result<()> {
        self.read_from(peer, &mut Unblocked(bytes))
    }

    /// Makes one write of what is waiting for `peer`, and returns its length. Call it until it
    /// returns 0, which is also what it does when `sink` would block.
    ///
    /// # Errors
    /// `Unreachable` if `sink` fails; `NotFound`; `Forked`.
    pub fn transmit(&mut self, peer: Peer, sink: &mut impl Write) -> Result<usize> {
        self.check_process()?;
        self.core.connections.transmit(peer, sink)
    }

    /// Whether bytes are waiting for `peer`. After a [`transmit`](Self::transmit) that returned 0,
    /// it means that the sink would block: transmit again when it is writable.
    pub fn has_output(&self, peer: Peer) -> bool {
        self.core.has_output(peer)
    }

    /// Does what can be done within a few milliseconds, and returns the longest time until the
    /// next call.
    ///
    /// # Errors
    /// `Removed` if the store is: the service can do no more. `Forked`.
    pub fn step(&mut self) -> Result<Duration> {
        self.doorbell.clear();
        self.step_without_clearing()
    }

    /// Rings when workers have outcomes worth sending. [`step`](Self::step) clears it.
    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    /// Refuses new queries from now on, with `Busy`, and lets the open ones end. Later rounds of a
    /// [`Job`](crate::Job) that has had one here are still taken.
    pub fn drain(&mut self) {
        self.core.drain();
    }

    /// Whether [`drain`](Self::drain) has been called, and no query, job or kept output is left.
    pub fn is_drained(&self) -> bool {
        self.core.is_drained()
    }

    /// Counters and table sizes.
    pub fn stats(&self) -> ServiceStats {
        self.core.stats()
    }

    pub(crate) fn step_without_clearing(&mut self) -> Result<Duration> {
        self.core.store.maintain()?;
        Ok(self.core.step(Instant::now()))
    }

    /// Reads from `peer` until `source` would block.
    pub(crate) fn read_from(&mut self, peer: Peer, source: &mut impl Read) -> Result<()> {
        self.check_process()?;
        self.core.read_from(peer, source, Instant::now())
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        self.core.store.check_process()
    }
}

/// What a server needs beside the public methods.
#[cfg(feature = "net")]
impl Service {
    /// Promises that [`Self::take_socket_requests`] is acted on.
    pub(super) fn allow_dialling(&mut self) {
        self.core.options.can_dial = true;
    }

    pub(super) fn take_socket_requests(&mut self) -> Vec<super::core::SocketRequest> {
        self.core.connections.take_requests()
    }

    /// The peers that have had something new to send since the last call.
    pub(super) fn take_peers_with_output(&mut self) -> std::collections::BTreeSet<Peer> {
        self.core.connections.take_with_output()
    }

    /// Has the new queries of `peer` refused with `refusal`, or taken again.
    pub(super) fn set_refusal(&mut self, peer: Peer, refusal: Option<crate::Error>) {
        if let Ok(connection) = self.core.connections.get_mut(peer) {
            connection.refusal = refusal;
        }
    }

    /// Whether disconnecting `peer` would lose something.
    pub(super) fn is_in_use(&self, peer: Peer) -> bool {
        self.core.is_in_use(peer)
    }

    pub(super) fn is_step_due(&self) -> bool {
        self.core.is_step_due()
    }

    pub(super) fn collect_outcomes(&mut self) {
        self.core.collect_outcomes();
    }

    pub(crate) fn spool(&self) -> Option<&Spool> {
        Some(&self.core.directories.as_ref()?.disk)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.check_process().is_ok() {
            let peers: Vec<_> = self.core.connections.iter().map(|(peer, _)| peer).collect();
            for peer in peers {
                self.core.dismiss(peer, "this host's writer shut down");
            }
        }
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Service").field(&self.stats()).finish()
    }
}
