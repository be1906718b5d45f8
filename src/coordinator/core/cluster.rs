//! What a coordinator's queries work with: the hosts, and what those hold for it.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::conversation::Compression;
use super::exchange::{Discards, Exchanges};
use super::peers::Peers;
use super::plans::Plans;
use crate::coordinator::host::{Host, Relay};
use crate::wire::message::Body;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// A random number that sets this coordinator apart from all others.
    pub(crate) origin: u64,
    /// Random numbers that nobody else learns, from which its tickets are made.
    pub(crate) secret: [u64; 2],
    /// The time since the Unix epoch when it was made.
    pub(crate) born: Duration,
    pub(crate) compression: Compression,
    pub(crate) relay: Relay,
    /// How long its queries' fetches bear a host's silence.
    pub(crate) peer_timeout: Duration,
    /// Whether it is ticked several times a second even if nothing wakes it.
    pub(crate) ticks_unasked: bool,
}

#[derive(Debug)]
pub(super) struct Cluster {
    pub(super) settings: Settings,
    /// The time, as of the last tick.
    pub(super) now: Instant,
    pub(super) peers: Peers,
    pub(super) plans: Plans,
    pub(super) exchanges: Exchanges,
    pub(super) discards: Discards,
    pub(super) jobs: Jobs,
    pub(super) gangs: GangOrder,
    last_id: u64,
}

impl Cluster {
    pub(super) fn new(settings: Settings, on_plan_drop: Waker, now: Instant) -> Self {
        Self {
            settings,
            now,
            peers: Peers::new(settings.origin, settings.compression),
            plans: Plans::new(on_plan_drop, settings.ticks_unasked, settings.relay),
            exchanges: Exchanges::default(),
            discards: Discards::new(),
            jobs: Jobs::default(),
            gangs: GangOrder::new(settings.born, now),
            last_id: 0,
        }
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// A number that nobody can guess, even from other tickets.
    pub(super) fn new_ticket(&mut self) -> u64 {
        let [high, low] = self.settings.secret;
        let seed = [high, low, self.next_id()].map(u64::to_le_bytes);
        let hash = blake3::hash(seed.as_flattened());
        u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
    }
}

#[derive(Debug)]
struct OpenJob {
    /// The engine's handle, and each open query. So a drain cannot end under a query that reads
    /// the job's outputs.
    users: usize,
    /// The hosts that have had one of its rounds.
    hosts: BTreeSet<Host>,
}

#[derive(Debug, Default)]
pub(super) struct Jobs(BTreeMap<u64, OpenJob>);

impl Jobs {
    pub(super) fn contains(&self, job: u64) -> bool {
        self.0.contains_key(&job)
    }

    /// The first user begins the job.
    pub(super) fn add_user(&mut self, job: u64) {
        let new = || OpenJob {
            users: 0,
            hosts: BTreeSet::new(),
        };
        self.0.entry(job).or_insert_with(new).users += 1;
    }

    pub(super) fn remove_user(&mut self, job: u64, peers: &mut Peers) {
        let open = self.get(job);
        open.users -= 1;
        if open.users != 0 {
            return;
        }

        for host in std::mem::take(&mut open.hosts) {
            peers.send(host, Body::EndJob(job));
        }
        self.0.remove(&job);
    }

    pub(super) fn add_host(&mut self, job: u64, host: Host) {
        self.get(job).hosts.insert(host);
    }

    pub(super) fn on_host_lost(&mut self, host: Host) {
        for job in self.0.values_mut() {
            job.hosts.remove(&host);
        }
    }

    fn get(&mut self, job: u64) -> &mut OpenJob {
        self.0
            .get_mut(&job)
            .expect("a job stays while it has a user")
    }
}

/// Keeps gangs that queue from deadlocking one another.
///
/// A gang whose tasks start as workers become free holds some while it waits for others. That is
/// safe only among gangs that every host has in one order, so only a coordinator that has its hosts
/// to itself does it. Any other gang gets a rank, and starts once all its hosts have set workers
/// aside. An earlier rank can take those away, so clocks affect fairness but not safety.
#[derive(Debug)]
pub(super) struct GangOrder {
    born: (Duration, Instant),
    last_rank: u64,
    /// How many gangs have a rank, and have neither started nor ended.
    ranked: usize,
}

impl GangOrder {
    fn new(since_epoch: Duration, now: Instant) -> Self {
        Self {
            born: (since_epoch, now),
            last_rank: 0,
            ranked: 0,
        }
    }

    /// The rank of a new gang, unless it needs none. Call [`Self::settle`] for each that is given.
    pub(super) fn rank(&mut self, is_alone_on_its_hosts: bool, now: Instant) -> Option<u64> {
        // A gang without a rank would overtake this coordinator's earlier ones that have one.
        if is_alone_on_its_hosts && self.ranked == 0 {
            return None;
        }

        let (since_epoch, born_at) = self.born;
        let clock = since_epoch + now.saturating_duration_since(born_at);
        self.last_rank = (self.last_rank + 1).max(clock.as_micros() as u64);
        self.ranked += 1;
        Some(self.last_rank)
    }

    /// Notes that this many ranked gangs have started, or never will.
    pub(super) fn settle(&mut self, gangs: usize) {
        self.ranked -= gangs;
    }
}
