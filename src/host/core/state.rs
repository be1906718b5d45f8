//! The core's fields, and the questions that change none of them.

use std::collections::BTreeSet;
use std::time::Instant;

use super::parts::admission::Admission;
use super::parts::backlog::{Batches, Queries};
use super::parts::board::Board;
use super::parts::cancels::PendingCancels;
use super::parts::connections::{Connections, Role};
use super::parts::directories::Directories;
use super::parts::feeds::Feeds;
use super::parts::ids::{Peer, QueryId, TaskRef, Turn};
use super::parts::plans::PlanCache;
use super::parts::roster::Roster;
use crate::host::machine::{Limits, Machine};
use crate::wire::message::Welcome;

/// What a [`Service`](crate::Service) has done, and what it holds now.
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
    /// The memory that open queries take now, as their
    /// [limit](crate::ServiceBuilder::backlog_limit) counts it.
    pub backlog_bytes: usize,
    /// Whole plans received.
    pub plans_received: u64,
    /// Whole plans passed on to other writers.
    pub plans_relayed: u64,
    /// Protocol bytes read.
    pub bytes_received: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// A random number, by which coordinators tell writers apart.
    pub(crate) instance: u64,
    pub(crate) name: String,
    pub(crate) advertised: String,
    pub(crate) backlog_limit: usize,
    /// Whether someone carries out `SocketRequest`s, so that plans can be pulled from other writers.
    pub(crate) can_dial: bool,
}

/// A task in an inbox.
#[derive(Debug)]
pub(super) struct Assigned<A> {
    pub(super) assignment: A,
    pub(super) worker: u32,
    /// `None` once its query has ended. It stays until the worker has let go of the inbox.
    pub(super) task: Option<TaskRef>,
    pub(super) is_reported: bool,
}

pub(crate) struct HostCore<M: Machine> {
    pub(crate) options: Options,
    pub(super) limits: Limits,
    /// What its Welcome says.
    pub(super) info: Welcome,
    /// The time, as of the call that is running.
    pub(super) now: Instant,

    pub(crate) connections: Connections,
    pub(super) queries: Queries,
    pub(super) batches: Batches,
    pub(super) plans: PlanCache<M::Room>,
    pub(super) feeds: Feeds,
    pub(super) directories: Directories,

    pub(super) board: Board,
    pub(super) admission: Admission,
    pub(super) cancels: PendingCancels,
    pub(super) roster: Roster,
    /// No more than the store has slots, so it can be searched.
    pub(super) assigned: Vec<Assigned<M::Assignment>>,

    /// Batches that may be in the store with no task in an inbox.
    pub(super) maybe_idle: Vec<Turn>,
    /// Parts with news that waits for the next tick.
    pub(super) unreported: BTreeSet<(QueryId, u32)>,
    /// What the first batch that is blocked for room lacks, for those behind it to quote.
    pub(super) lack: String,
    pub(super) last_inspected: Option<QueryId>,
    pub(super) ticked_at: Instant,
    pub(super) polled_at: Instant,
    pub(super) last_serial: u64,
    pub(super) is_draining: bool,
    pub(super) is_step_due: bool,
    pub(super) counters: ServiceStats,

    /// Last, so that the parts' reservations are dropped before it.
    pub(crate) machine: M,
}

impl<M: Machine> HostCore<M> {
    pub(crate) fn new(machine: M, options: Options, now: Instant) -> Self {
        let limits = machine.limits();
        let info = Welcome {
            instance: options.instance,
            name: options.name.clone(),
            advertised: options.advertised.clone(),
            slots: limits.slots as u32,
            max_plan: limits.max_entry_bytes,
            has_mailbox_dir: limits.has_mailbox_dir,
            max_tasks: 2 * options.backlog_limit as u64 / 256,
            is_alone: false,
            is_draining: false,
        };

        Self {
            options,
            limits,
            info,
            now,
            connections: Connections::default(),
            queries: Queries::default(),
            batches: Batches::default(),
            plans: PlanCache::new(),
            feeds: Feeds::new(),
            directories: Directories::default(),
            board: Board::default(),
            admission: Admission::default(),
            cancels: PendingCancels::default(),
            roster: Roster::default(),
            assigned: Vec::new(),
            maybe_idle: Vec::new(),
            unreported: BTreeSet::new(),
            lack: String::new(),
            last_inspected: None,
            ticked_at: now,
            polled_at: now,
            last_serial: 0,
            is_draining: false,
            is_step_due: false,
            counters: ServiceStats::default(),
            machine,
        }
    }

    pub(crate) fn stats(&self) -> ServiceStats {
        let coordinators = self
            .connections
            .iter()
            .filter(|(_, connection)| matches!(connection.role, Role::Unknown | Role::Coordinator));
        ServiceStats {
            peers: coordinators.count(),
            queries: self.queries.len(),
            plans: self.plans.len(),
            tasks: self.batches.queued_tasks() + self.assigned.len(),
            backlog_bytes: self.backlog_bytes(),
            ..self.counters
        }
    }

    pub(crate) fn has_output(&self, peer: Peer) -> bool {
        let connection = self.connections.get(peer);
        connection.is_some_and(|connection| !connection.outbox().is_empty())
    }

    /// Whether `peer` has an open query, or has yet to be sent something.
    #[cfg(feature = "net")]
    pub(crate) fn is_in_use(&self, peer: Peer) -> bool {
        self.has_output(peer) || !self.queries.of_peer(peer).is_empty()
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.is_draining
            && self.queries.is_empty()
            && self
                .connections
                .iter()
                .all(|(_, connection)| connection.jobs.is_empty() && !connection.owes_last_report)
    }

    /// Whether something has happened since the last step that the next must deal with.
    #[cfg(any(test, feature = "net"))]
    pub(crate) fn is_step_due(&self) -> bool {
        self.is_step_due
    }

    pub(super) fn backlog_bytes(&self) -> usize {
        self.queries.bytes() + self.batches.bytes() + self.cancels.bytes()
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}
