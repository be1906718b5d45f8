//! The writer's state machine. It is given the time, and reaches the store and the disk only through
//! [`HostStore`] and [`Disk`], so a whole cluster of them can run in one test.
//!
//! [`HostCore`] reads the coordinators' messages, hands each to the part that it concerns, and sends
//! on what the parts say has happened. This file has its state and its turns, and `incoming`,
//! `opening`, `reporting` and `closing` have the rest of its methods.
//!
//! | Part | Owns |
//! | --- | --- |
//! | `connections` | Each peer's role, and the frames to and from it |
//! | `queries` | Who is let in, and the news that each open query is owed |
//! | `plans` | The plans and broadcasts in the store, and their transfers to and from this host |
//! | `scheduler` | The tasks, the workers, and the line for room |
//! | `cancels` | Cancels that wait for the store's lock |
//! | `directories` | How long mailboxes stay |
//!
//! The writer does not cancel a query for a failure that it finds. It reports it, and the
//! coordinator's `Stop` brings the one cause that every host is to give.

mod budget;
mod cancels;
mod closing;
mod connections;
mod directories;
mod incoming;
mod needs;
mod opening;
mod plans;
mod queries;
mod reporting;
mod scheduler;
#[cfg(all(test, not(loom)))]
mod tests;

use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use crate::Error;
use crate::error::error;
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::store::{HostStore, StoreLimits, WAIT_SLICE};
use crate::wire::message::{Body, Trouble, Welcome};
use budget::Budget;
use cancels::PendingCancels;
pub use connections::Peer;
#[cfg(any(test, feature = "net"))]
pub(crate) use connections::SocketRequest;
use connections::{Connections, Role};
use directories::Directories;
pub(crate) use directories::Disk;
use plans::Plans;
use queries::{Queries, QueryId};
use scheduler::Scheduler;

/// How often deadlines, local cancels and stalled plans and workers are looked for, and waiting news
/// is sent. Shorter tasks are never reported as running.
const TICK: Duration = Duration::from_millis(100);
/// How soon to look again for room, the writers' lock or a new worker, none of which rings.
const POLL: Duration = Duration::from_millis(5);

/// What a [`Service`](crate::Service) has done, and what it holds now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServiceStats {
    /// Coordinators connected now.
    pub peers: usize,
    /// Queries open now.
    pub queries: usize,
    /// Plans and broadcasts leased now.
    pub plans: usize,
    /// Tasks that are queued or in an inbox now.
    pub tasks: usize,
    /// The memory that open queries take or have been promised, as their
    /// [limit](crate::ServiceBuilder::backlog_limit) counts it.
    pub backlog_bytes: usize,
    /// Whole plans and broadcasts received over a connection.
    pub plans_received: u64,
    /// Whole plans and broadcasts passed on to other writers.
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

pub(crate) struct HostCore<S: HostStore, D> {
    pub(crate) options: Options,
    /// What it tells each new peer, and the rules that it holds queries to.
    welcome: Welcome,

    pub(crate) connections: Connections,
    queries: Queries,
    plans: Plans<S::Room>,
    scheduler: Scheduler,
    cancels: PendingCancels,
    pub(crate) directories: Option<Directories<D>>,

    /// The time and the work done, as of the call that is running.
    now: Instant,
    budget: Budget,
    ticked_at: Instant,
    polled_at: Instant,
    /// Where the last tick's budget ran out.
    last_inspected: Option<QueryId>,
    is_step_due: bool,
    bytes_received: u64,

    /// Last, so that the parts' reservations are dropped before it.
    pub(crate) store: S,
}

/// What the core lends its scheduler. It is a macro so that it borrows only these fields.
macro_rules! resources {
    ($core:ident) => {
        $crate::host::core::scheduler::Resources {
            store: &$core.store,
            cache: &mut $core.plans.cache,
            budget: &mut $core.budget,
            now: $core.now,
        }
    };
}
use resources;

impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Without a `disk`, it refuses queries that need mailboxes.
    pub(crate) fn new(store: S, disk: Option<D>, options: Options, now: Instant) -> Self {
        let queries = Queries::new(options.backlog_limit);
        let StoreLimits {
            slots,
            max_entry_bytes,
            max_outcome_bytes,
            ..
        } = store.limits();
        let identity = store.identity();
        let welcome = Welcome {
            instance: options.instance,
            name: options.name.clone(),
            advertised: options.advertised.clone(),
            slots: slots as u32,
            max_plan: max_entry_bytes,
            has_mailbox_dir: disk.is_some(),
            max_tasks: queries.max_tasks(),
            is_alone: false,
            is_draining: false,
            store_path: identity.path.into_os_string().into_vec(),
            store_id: identity.id,
            max_outcome: max_outcome_bytes,
        };

        Self {
            options,
            welcome,
            connections: Connections::default(),
            queries,
            plans: Plans::new(),
            scheduler: Scheduler::default(),
            cancels: PendingCancels::default(),
            directories: disk.map(Directories::new),
            now,
            budget: Budget::default(),
            ticked_at: now,
            polled_at: now,
            last_inspected: None,
            is_step_due: false,
            bytes_received: 0,
            store,
        }
    }

    pub(crate) fn stats(&self) -> ServiceStats {
        let roles = self
            .connections
            .iter()
            .map(|(_, connection)| connection.role);
        ServiceStats {
            peers: roles
                .filter(|role| matches!(role, Role::Unknown | Role::Coordinator))
                .count(),
            queries: self.queries.len(),
            plans: self.plans.cache.len(),
            tasks: self.scheduler.task_count(),
            backlog_bytes: self.backlog_bytes(),
            plans_received: self.plans.received,
            plans_relayed: self.plans.relay.relayed,
            bytes_received: self.bytes_received,
        }
    }

    fn backlog_bytes(&self) -> usize {
        self.queries.bytes() + self.scheduler.backlog_bytes() + self.cancels.bytes()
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

    /// Whether something has happened since the last step that the next must deal with.
    #[cfg(any(test, feature = "net"))]
    pub(crate) fn is_step_due(&self) -> bool {
        self.is_step_due || self.next_long_outcome().is_some()
    }

    /// Refuses new queries from now on, but for the later rounds of jobs.
    pub(crate) fn drain(&mut self) {
        if !std::mem::replace(&mut self.welcome.is_draining, true) {
            self.connections.tell_coordinators(&Body::Draining(()));
            self.is_step_due = true;
        }
    }

    /// Whether it is draining, and exiting would lose nobody a query, a report or an output.
    pub(crate) fn is_drained(&self) -> bool {
        let mut connections = self.connections.iter();
        self.welcome.is_draining
            && self.queries.is_empty()
            && self.directories.as_ref().is_none_or(Directories::is_empty)
            && connections.all(|(_, it)| it.jobs.is_empty() && !it.owes_last_report)
    }

    /// Does what can be done now, and returns the longest time until the next call.
    pub(crate) fn step(&mut self, now: Instant) -> Duration {
        self.begin_turn(now);
        self.is_step_due = false;

        self.store.reclaim_some();
        if let Some(directories) = &mut self.directories {
            directories.disk.remove_some();
        }

        self.schedule(|scheduler, rs| scheduler.collect(rs));
        self.send_long_outcomes();
        if now >= self.polled_at + POLL {
            self.polled_at = now;
            self.plans.relay.sender.suspend_silent(now);
            self.scheduler.poll(&self.store);
        }
        if now >= self.ticked_at + TICK {
            self.tick();
        }
        self.advance();

        // An outcome from before the quorum was set has not counted towards it. Ringing, rather
        // than looping, gives the connections their turn during a long backlog.
        self.store.await_outcomes(self.scheduler.quorum());
        if self.schedule(|scheduler, rs| scheduler.collect(rs)) {
            self.store.ring_self();
        }
        self.is_step_due |= self.budget.is_spent();
        self.timeout()
    }

    fn timeout(&self) -> Duration {
        let is_removing = self
            .directories
            .as_ref()
            .is_some_and(|it| it.disk.is_removing());
        let is_polling = self.scheduler.needs_polling()
            || !self.cancels.is_empty()
            || self.plans.relay.sender.is_holding_back();

        let has_work =
            is_removing || self.store.is_reclaiming() || self.next_long_outcome().is_some();
        if self.is_step_due || has_work {
            Duration::ZERO
        } else if is_polling {
            POLL
        } else if !self.queries.is_empty() || self.scheduler.has_assigned_tasks() {
            TICK
        } else {
            WAIT_SLICE
        }
    }

    /// Reports the tasks that have ended, without waiting for a step.
    #[cfg(feature = "net")]
    pub(crate) fn collect_outcomes(&mut self) {
        self.budget = Budget::default();
        self.schedule(|scheduler, rs| scheduler.collect(rs));
    }

    /// Sends parts of the outcomes that are too long for one turn, as fast as they are read.
    fn send_long_outcomes(&mut self) {
        while let Some(position) = self.next_long_outcome() {
            self.schedule(|scheduler, rs| scheduler.take_part(rs, position));

            // By the next step, the part may have left, and no event would say so.
            self.is_step_due = true;
            if self.budget.is_spent() {
                break;
            }
        }
    }

    /// The rest stays in the store, so other messages wait behind a part or two at most.
    fn next_long_outcome(&self) -> Option<usize> {
        self.scheduler.next_long_outcome(|(peer, _)| {
            let connection = self.connections.get(peer);
            connection.is_some_and(|it| (it.outbox().len() as u64) < OUTCOME_PART_BYTES)
        })
    }

    fn begin_turn(&mut self, now: Instant) {
        self.now = now;
        self.budget = Budget::default();
    }

    /// Starts all that can start now.
    fn advance(&mut self) {
        self.cancels
            .record_some(&self.store, &mut self.budget, self.now);
        let may_publish = self.cancels.allows_publishing(self.now);
        self.schedule(|scheduler, rs| scheduler.advance(rs, may_publish));

        self.plans.feed_pullers(
            &self.store,
            &mut self.connections,
            &mut self.budget,
            self.now,
        );
    }

    fn tick(&mut self) {
        self.ticked_at = self.now;
        self.schedule(|scheduler, rs| scheduler.tick(rs));
        self.plans
            .tick(&self.store, &mut self.connections, self.now);

        // Successes that wait for slower tasks go now, so that a deadline blames only those.
        while let Some(id) = self.queries.first_with_news() {
            self.report(id);
        }

        // With more queries than one turn can look at, the next tick goes on from there.
        loop {
            self.last_inspected = self.queries.after(self.last_inspected);
            let Some(id) = self.last_inspected else {
                break;
            };
            self.inspect(id);
            self.budget.count_look();
            if self.budget.is_spent() {
                break;
            }
        }
    }

    /// Looks for what nothing rings for: a deadline, a cancel made on this host, an absent worker.
    fn inspect(&mut self, id: QueryId) {
        let query = &self.queries[id];
        if query.deadline.is_some_and(|deadline| deadline <= self.now) {
            // The coordinator keeps the deadline too, but it may be stopped.
            let error = error!(TimedOut, "the deadline of {} passed", query.key);
            return self.cancel(id, error, "its deadline passed");
        }
        if self.scheduler.is_halted(id) {
            return;
        }

        match self.store.verdict(query.key) {
            Some(verdict) => self.cancel(id, verdict, "its key was cancelled on this host"),
            None => self.schedule(|scheduler, rs| scheduler.inspect_absence(rs, id)),
        }
    }
}

fn trouble((_, query): QueryId, error: &Error) -> Trouble {
    Trouble {
        query,
        problem: error.into(),
    }
}
