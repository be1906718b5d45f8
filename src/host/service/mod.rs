//! The writer service's state machine. `intake` gets plans into the store, `queries` publishes
//! rounds, `tasks` minds the inboxes, `stopping` ends queries, and `chores` records cancels. Nothing
//! here sleeps: what cannot be done now is tried again later.

mod chores;
mod intake;
mod queries;
mod stopping;
mod tasks;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::error::error;
use crate::mailbox::Spool;
use crate::store::{Cause, HostWriter, WAIT_SLICE};
use crate::wire::frame::{FrameReader, Kind, Outbox, Unblocked};
use crate::wire::message::{Body, Hello, How, Message, VERSIONS};
use crate::wire::wire_plan::Digest;
use crate::{Doorbell, Key, Result, Store};
use chores::Chore;
use intake::{IdlePlans, StoredPlan};
use queries::{Query, QueryId};
use tasks::Tasks;

/// How often deadlines, local cancels and dead workers are looked for while queries run.
const TICK: Duration = Duration::from_millis(100);
/// How soon to try again for room, the writers' lock or a busy inbox, none of which rings.
const RETRY: Duration = Duration::from_millis(5);
/// The longest that the whole service stands still for the writers' lock.
const LOCK_PATIENCE: Duration = Duration::from_millis(2);
/// A peer that goes on sending with this many messages unread is dropped.
const MAX_UNREAD_MESSAGES: usize = 100_000;

/// One coordinator's connection to a [`Service`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub(crate) u64);

/// What a [`Service`] has done, and what it holds now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServiceStats {
    /// Coordinators connected now.
    pub peers: usize,
    /// Queries open now.
    pub queries: usize,
    /// Plans leased now.
    pub plans: usize,
    /// Tasks that are queued or in an inbox now.
    pub tasks: usize,
    /// Whole plans received.
    pub plans_received: u64,
    /// Protocol bytes read.
    pub bytes_received: u64,
}

#[derive(Debug, Default)]
struct Connection {
    reader: FrameReader,
    outbox: Outbox,
    greeted: bool,
    /// Its leases, by its own ids for the plans.
    plans: HashMap<u64, Digest>,
    /// The transfer that the chunk being read belongs to, if that is still wanted.
    transfer: Option<(Digest, u64)>,
}

/// Configures a [`Service`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServiceBuilder {
    mailbox_dir: Option<PathBuf>,
}

impl ServiceBuilder {
    /// Where this host's mailboxes go. Workers must see it under the same path. Without one,
    /// queries that need mailboxes fail. Services may share it, and each sweeps what dead ones left.
    pub fn mailbox_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self {
            mailbox_dir: Some(dir.into()),
        }
    }

    /// Attaches to `store` as its [owner](crate::Writer::own_store).
    ///
    /// # Errors
    /// Those of [`Store::writer`]; `Denied` or `Io` for the mailbox directory or the doorbell's pipe.
    pub fn build(self, store: &Store) -> Result<Service> {
        let spool = self.mailbox_dir.map(|dir| Spool::open(&dir)).transpose()?;
        let writer = HostWriter::attach(store)?;
        Ok(Service {
            doorbell: writer.doorbell()?,
            peers: HashMap::new(),
            stirred: BTreeSet::new(),
            plans: HashMap::new(),
            idle_plans: IdlePlans::default(),
            queries: HashMap::new(),
            keys: HashMap::new(),
            waiting: VecDeque::new(),
            tasks: Tasks::default(),
            chores: VecDeque::new(),
            must_retry: false,
            is_step_due: false,
            last_id: 0,
            ticked: Instant::now(),
            draining: false,
            stats: ServiceStats::default(),
            spool,
            writer,
        })
    }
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
/// # let patience = std::time::Duration::from_secs(30);
/// # let coordinator = Coordinator::builder().threadless().build()?;
/// # let key = coordinator.key(7, 1, 0);
/// let mut service = Service::builder().build(&store)?;
/// let (peer, link) = (service.connect(), coordinator.link("host 1")?);
/// let round = Round::new(key).readers(link.host(), Keep::claims(1));
/// let query = coordinator.dispatch(&Plan::new("select 42")?, round, patience)?;
/// while !query.wait_done(Duration::ZERO)? {
///     let (mut there, mut back) = (Vec::new(), Vec::new()); // The engine's transport.
///     while link.transmit(&mut there)? != 0 {}
///     service.receive(peer, &there)?;
///     service.step()?;
///     while service.transmit(peer, &mut back)? != 0 {}
///     link.receive(&back)?;
/// }
/// query.wait()?;
/// assert_eq!(store.reader()?.wait(key, patience)?.bytes()?, b"select 42");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Service {
    peers: HashMap<Peer, Connection>,
    /// Peers that have had something to send since [`Self::take_stirred`].
    stirred: BTreeSet<Peer>,
    plans: HashMap<Digest, StoredPlan>,
    idle_plans: IdlePlans,
    queries: HashMap<QueryId, Query>,
    keys: HashMap<Key, QueryId>,
    /// Queries with something unpublished, oldest first.
    waiting: VecDeque<QueryId>,
    tasks: Tasks,
    chores: VecDeque<Chore>,
    must_retry: bool,
    is_step_due: bool,
    last_id: u64,
    ticked: Instant,
    draining: bool,
    stats: ServiceStats,
    spool: Option<Spool>,
    doorbell: Doorbell,
    writer: HostWriter,
}

impl Service {
    /// Starts to configure a service.
    pub fn builder() -> ServiceBuilder {
        ServiceBuilder::default()
    }

    /// Starts a conversation with a coordinator.
    pub fn connect(&mut self) -> Peer {
        let peer = Peer(self.next_id());
        self.peers.insert(peer, Connection::default());
        peer
    }

    /// Ends a conversation: the coordinator's queries are cancelled, and its leases end.
    pub fn disconnect(&mut self, peer: Peer) {
        if !self.writer.is_inherited() {
            self.dismiss(peer, "the connection to its coordinator was lost");
            self.peers.remove(&peer);
            self.stirred.remove(&peer);
            // Others may have been waiting for its plan, or for its room.
            self.is_step_due = true;
        }
    }

    /// Takes the next bytes from a coordinator, split anywhere.
    ///
    /// # Errors
    /// `Protocol` or `WrongVersion`: [`transmit`](Self::transmit) the refusal if you can, then
    /// [`disconnect`](Self::disconnect). Other peers are not affected. `NotFound`; `Forked`.
    pub fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Result<()> {
        self.is_step_due |= !bytes.is_empty();
        self.read_from(peer, &mut Unblocked(bytes))
    }

    /// Makes one write of what is waiting for `peer`, and returns its length. Call it until it
    /// returns 0, which is also what it does when `sink` would block.
    ///
    /// # Errors
    /// `Unreachable` if `sink` fails; `NotFound`; `Forked`.
    pub fn transmit(&mut self, peer: Peer, sink: &mut impl Write) -> Result<usize> {
        self.connection(peer)?.outbox.write_to(sink)
    }

    /// Whether bytes are waiting for `peer`. After a [`transmit`](Self::transmit) that returned 0,
    /// it means that the sink would block: transmit again when it is writable.
    pub fn has_output(&self, peer: Peer) -> bool {
        self.peers
            .get(&peer)
            .is_some_and(|connection| connection.outbox.len() != 0)
    }

    /// Does all that can be done now, and returns the longest time until the next call.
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

    /// Refuses new queries from now on, with `Busy`, and lets the open ones end.
    pub fn drain(&mut self) {
        (self.draining, self.is_step_due) = (true, true);
    }

    /// Whether [`drain`](Self::drain) has been called and no query is left.
    pub fn is_drained(&self) -> bool {
        self.draining && self.queries.is_empty()
    }

    /// Counters and table sizes.
    pub fn stats(&self) -> ServiceStats {
        let (peers, queries, plans) = (self.peers.len(), self.queries.len(), self.plans.len());
        ServiceStats {
            peers,
            queries,
            plans,
            tasks: self.tasks.len(),
            ..self.stats
        }
    }

    pub(crate) fn step_without_clearing(&mut self) -> Result<Duration> {
        self.writer.maintain()?;
        (self.must_retry, self.is_step_due) = (false, false);
        if self.ticked.elapsed() >= TICK {
            self.ticked = Instant::now();
            self.collect_outcomes();
            self.inspect_queries();
            self.report_unsent();
        }
        self.do_chores();
        if !self.waiting.is_empty() {
            self.collect_outcomes();
            self.advance_waiting();
        }
        self.tend_inboxes();
        let has_files_to_remove = self.spool.as_mut().is_some_and(Spool::step);
        let has_memory_to_return = self.writer.is_reclaiming();
        self.writer.reclaim_some();
        Ok(match () {
            () if has_files_to_remove || has_memory_to_return => Duration::ZERO,
            () if self.must_retry => RETRY,
            () if self.queries.is_empty() && self.tasks.len() == 0 => WAIT_SLICE,
            () => TICK,
        })
    }

    /// Reads from `peer` until `source` would block.
    pub(crate) fn read_from(&mut self, peer: Peer, source: &mut impl Read) -> Result<()> {
        loop {
            match self.read_frame(peer, source) {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) => {
                    self.send(peer, Body::Refuse((&error).into()));
                    return Err(error);
                }
            }
        }
    }

    fn read_frame(&mut self, peer: Peer, source: &mut impl Read) -> Result<bool> {
        let connection = self.connection(peer)?;
        let Some(header) = connection.reader.header(source)? else {
            return Ok(false);
        };
        if connection.outbox.parts() >= MAX_UNREAD_MESSAGES {
            return Err(error!(
                Protocol,
                "the peer has left {MAX_UNREAD_MESSAGES} messages unread"
            ));
        }
        if header.kind == Kind::Control {
            let Some(message) = connection.reader.message(source, header.len)? else {
                return Ok(false);
            };
            self.on_message(peer, message)?;
        } else if !self.read_chunk(peer, header, source)? {
            return Ok(false);
        }
        self.stats.bytes_received += header.frame_len() as u64;
        Ok(true)
    }

    fn on_message(&mut self, peer: Peer, message: Message) -> Result<()> {
        match (self.connection(peer)?.greeted, message.body) {
            (false, Some(Body::Hello(theirs))) => self.on_hello(peer, theirs)?,
            (false, _) => return Err(error!(Protocol, "the peer did not begin with a greeting")),
            (true, Some(Body::Start(start))) => self.on_start(peer, start, message.common)?,
            (true, Some(Body::Stop(stop))) => {
                self.stop((peer, stop.query), stop.how(), &stop.reason)
            }
            (true, Some(Body::Renew(renew))) => self.on_renew(peer, renew),
            (true, Some(Body::Forget(plan))) => self.forget_plan(peer, plan),
            (true, Some(Body::CancelKey(cancel))) => self.chore(Chore::Verdict(
                cancel.key.get(),
                Cause::Cancelled,
                cancel.reason,
            )),
            (true, Some(Body::EndSession(cancel))) => {
                self.end_session(cancel.key.session(), cancel.reason)
            }
            (true, Some(Body::Goodbye(()))) => {
                self.dismiss(peer, "its coordinator closed");
                self.send(peer, Body::Goodbye(()));
            }
            // A newer coordinator's message that this build can do without.
            (true, None) => {}
            (true, Some(_)) => return Err(error!(Protocol, "the peer sent a message out of turn")),
        }
        Ok(())
    }

    fn on_hello(&mut self, peer: Peer, theirs: Hello) -> Result<()> {
        let version = theirs.newest.min(VERSIONS.newest);
        if version < theirs.oldest.max(VERSIONS.oldest) {
            return Err(error!(
                WrongVersion,
                "no protocol version in common: the coordinator speaks {} to {}, the writer {} to {}; \
                 upgrade the older one",
                theirs.oldest,
                theirs.newest,
                VERSIONS.oldest,
                VERSIONS.newest
            ));
        }
        self.connection(peer)?.greeted = true;
        self.send(peer, Body::Welcome(version));
        Ok(())
    }

    /// Lets go of everything that `peer` has here.
    fn dismiss(&mut self, peer: Peer, reason: &str) {
        let queries: Vec<_> = self
            .queries
            .keys()
            .filter(|(owner, _)| *owner == peer)
            .copied()
            .collect();
        queries
            .into_iter()
            .for_each(|query| self.stop(query, How::Cancel, reason));
        let plans = self
            .peers
            .get(&peer)
            .into_iter()
            .flat_map(|connection| connection.plans.keys());
        plans
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|plan| self.forget_plan(peer, plan));
    }

    fn connection(&mut self, peer: Peer) -> Result<&mut Connection> {
        self.writer.check_process()?;
        self.peers
            .get_mut(&peer)
            .ok_or_else(|| error!(NotFound, "that peer is not connected"))
    }

    fn send(&mut self, peer: Peer, body: Body) {
        if let Some(connection) = self.peers.get_mut(&peer) {
            connection.outbox.send(body);
            self.stirred.insert(peer);
        }
    }

    /// The peers that have had something new to send since the last call.
    #[cfg(feature = "net")]
    pub(crate) fn take_stirred(&mut self) -> BTreeSet<Peer> {
        std::mem::take(&mut self.stirred)
    }

    #[cfg(feature = "net")]
    pub(crate) fn check_process(&self) -> Result<()> {
        self.writer.check_process()
    }

    /// Whether something has happened since the last step that the next must deal with.
    #[cfg(feature = "net")]
    pub(crate) fn is_step_due(&self) -> bool {
        self.is_step_due
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if !self.writer.is_inherited() {
            let peers: Vec<_> = self.peers.keys().copied().collect();
            peers
                .into_iter()
                .for_each(|peer| self.dismiss(peer, "this host's writer shut down"));
        }
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Service").field(&self.stats()).finish()
    }
}
