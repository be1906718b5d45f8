//! The writer's state machine. It is given the time, and reaches the store and the disk only through
//! [`HostStore`] and [`Disk`], so a whole cluster of them can run in one test.
//!
//! [`HostCore`] reads the coordinators' messages, hands each to the part that it concerns, and sends
//! on what the parts say has happened.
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
mod connections;
mod directories;
mod needs;
mod plans;
mod queries;
mod scheduler;
#[cfg(all(test, not(loom)))]
mod tests;

use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::error;
use crate::mailbox::Locations;
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::store::{Cause, HostStore, StoreLimits, WAIT_SLICE};
use crate::wire::frame::Kind;
use crate::wire::message::{
    Body, Common, Delay, EndingPart, GangName, Hello, Open, Stop, StopMode, Tasks, Trouble,
    Welcome, Withdraw, Workers, moment_after,
};
use crate::{Error, ErrorKind, Key, Result, Session};
use budget::Budget;
use cancels::{CancelTarget, PendingCancels};
pub use connections::Peer;
#[cfg(any(test, feature = "net"))]
pub(crate) use connections::SocketRequest;
use connections::{Connections, Role};
use directories::Directories;
pub(crate) use directories::Disk;
use plans::{ContentKind, EndedTransfer, Plans};
use queries::{OpenQuery, Queries, QueryId};
use scheduler::{Event, Resources, Scheduler, Terms};

/// How often deadlines, local cancels and stalled plans and workers are looked for, and waiting news
/// is sent. Shorter tasks are never reported as running.
const TICK: Duration = Duration::from_millis(100);
/// How soon to look again for room, the writers' lock or a new worker, none of which rings.
const POLL: Duration = Duration::from_millis(5);

/// A peer that goes on sending with this many messages unread is dropped. Each takes under 100 bytes.
const MAX_UNREAD_MESSAGES: usize = 100_000;
/// How many times its backlog limit a writer keeps in outcomes that a coordinator does not read.
const UNREAD_FACTOR: usize = 4;
/// A query is released unasked only if its last report is sure to fit a socket's buffer. Otherwise
/// a drained writer could exit before the coordinator has it.
const RELEASE_BYTES: usize = 16 << 10;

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
        Resources {
            store: &$core.store,
            cache: &mut $core.plans.cache,
            budget: &mut $core.budget,
            now: $core.now,
        }
    };
}

/// Turns.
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

/// Frames and messages come in, and connections begin and end.
impl<S: HostStore, D: Disk> HostCore<S, D> {
    pub(crate) fn connect(&mut self) -> Peer {
        self.connections.add(Role::Unknown)
    }

    pub(crate) fn disconnect(&mut self, peer: Peer, reason: &str, now: Instant) {
        self.begin_turn(now);
        self.dismiss(peer, reason);
        self.connections.remove(peer);
        self.plans.on_writer_lost(&mut self.connections, peer, now);

        // Others may have been waiting for its workers, or for its room.
        self.is_step_due = true;
    }

    /// Lets go of everything that a coordinator has here, which that has not asked for.
    pub(crate) fn dismiss(&mut self, peer: Peer, reason: &str) {
        let connection = self.connections.get_mut(peer).ok();
        let Some(connection) = connection.filter(|it| it.role == Role::Coordinator) else {
            return;
        };
        connection.jobs.clear();

        for id in self.queries.of_peer(peer) {
            // A verdict would refuse the query when it comes back.
            if self.is_resumable(id) {
                self.remove_query(id);
            } else {
                self.stop(id, StopMode::Cancel, reason);
            }
        }
        if let Some(directories) = &mut self.directories {
            directories.remove_all(peer);
        }
        self.plans.end_leases(&self.store, peer);
    }

    /// Keyed readers have used the key up, and must be told why they are to stop.
    fn is_resumable(&self, id: QueryId) -> bool {
        self.queries[id].may_resume && !self.scheduler.has_keyed_round(id)
    }

    /// Reads from `peer` until `source` would block, and starts what can start. After an error the
    /// caller sends what is waiting, if it can, and disconnects the peer.
    pub(crate) fn read_from(
        &mut self,
        peer: Peer,
        source: &mut impl Read,
        now: Instant,
    ) -> Result<()> {
        self.begin_turn(now);
        self.connections.get_mut(peer)?;

        let mut has_read = false;
        loop {
            match self.read_frame(peer, source) {
                Ok(true) => has_read = true,
                Ok(false) => break,
                Err(error) => {
                    self.connections.send(peer, Body::Refuse((&error).into()));
                    return Err(error);
                }
            }
        }
        if !has_read {
            return Ok(());
        }

        let receipts = self.connections.get_mut(peer)?.receipts.as_mut();
        if let Some(total) = receipts.and_then(|receipts| receipts.take_due()) {
            self.connections.send(peer, Body::Received(total));
        }

        // Workers whose tasks have just ended must not count as busy.
        self.schedule(|scheduler, rs| scheduler.collect(rs));
        self.advance();
        self.is_step_due = true;
        Ok(())
    }

    /// False if the frame is incomplete.
    fn read_frame(&mut self, peer: Peer, source: &mut impl Read) -> Result<bool> {
        let connection = self.connections.get_mut(peer)?;
        let Some(header) = connection.reader.header(source)? else {
            return Ok(false);
        };
        if connection.outbox().frames() >= MAX_UNREAD_MESSAGES {
            return Err(error!(
                Protocol,
                "the peer has left {MAX_UNREAD_MESSAGES} messages unread"
            ));
        }

        let role = connection.role;
        if header.kind == Kind::Control {
            let Some(message) = connection.reader.message(source, header.len)? else {
                return Ok(false);
            };
            self.on_message(peer, role, message.body, header.len)?;
        } else if role == Role::Unknown {
            return Err(no_greeting());
        } else {
            let read = self.plans.read_chunk(
                &self.store,
                &mut self.connections,
                peer,
                header,
                source,
                self.now,
            );
            while let Some(ended) = self.plans.take_ended() {
                self.on_transfer_ended(ended);
            }
            if !read? {
                return Ok(false);
            }
            if let Some(receipts) = &mut self.connections.get_mut(peer)?.receipts {
                receipts.count(header.len);
            }
        }

        self.bytes_received += header.frame_len() as u64;
        Ok(true)
    }

    /// `len` is the length of the message. An error ends the connection.
    fn on_message(&mut self, peer: Peer, role: Role, body: Option<Body>, len: usize) -> Result<()> {
        match (role, body) {
            (Role::Unknown, Some(Body::Hello(hello))) => self.on_hello(peer, hello)?,
            (Role::Unknown, _) => return Err(no_greeting()),
            (Role::Coordinator, Some(body)) => self.on_command(peer, body, len)?,

            (Role::Puller, Some(Body::Pull(pull))) => self.plans.on_pull(peer, &pull)?,
            (Role::Puller, Some(Body::EndPull(id))) => self.plans.relay.remove(peer, id),
            (Role::Puller, Some(Body::Received(total))) => {
                self.plans.relay.sender.on_receipt(peer, total, self.now);
            }

            (Role::Source, Some(Body::Welcome(_))) => {}
            (Role::Source, Some(Body::Refuse(problem))) => return Err(problem.into()),
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn on_hello(&mut self, peer: Peer, hello: Hello) -> Result<()> {
        hello.check_version()?;
        let welcome = Welcome {
            is_alone: self.connections.on_hello(peer, hello)?,
            ..self.welcome.clone()
        };
        self.connections.send(peer, Body::Welcome(welcome));
        Ok(())
    }

    /// A command for a query that is not open is dropped: that has been refused, or has ended.
    fn on_command(&mut self, peer: Peer, body: Body, len: usize) -> Result<()> {
        match body {
            Body::ExpectName(name) => self.welcome.check_name(&name)?,
            Body::Open(open) => self.on_open(peer, open, len)?,
            Body::Publish(publish) => self.extend((peer, publish.query), |core, id| {
                let (keep, welcome) = (publish.readers.into(), &core.welcome);
                let rs = &mut resources!(core);
                core.scheduler.add_readers(rs, id, keep, len, welcome)
            }),
            Body::List(list) => self.extend((peer, list.query), |core, id| {
                core.queries.add_list(id, list.id, list.bytes, len);
                Ok(())
            }),
            Body::Tasks(tasks) => self.extend((peer, tasks.query), |core, id| {
                core.on_tasks(id, tasks, len)
            }),
            Body::Go(gang) => self.direct((peer, gang.query), |core, id| {
                core.scheduler.on_go(&mut resources!(core), id, gang.number)
            }),
            Body::Yield(gang) => self.direct((peer, gang.query), |core, id| {
                core.scheduler.on_yield(id, gang.number)
            }),
            Body::Withdraw(withdraw) => self.on_withdraw(peer, withdraw),
            Body::Hurry(query) => self.direct((peer, query), |core, id| {
                core.scheduler.hurry(id);
                core.report(id);
                Ok(())
            }),
            Body::Renew(renew) => {
                let id = (peer, renew.query);
                if self.queries.contains(id) {
                    self.queries[id].deadline = moment_after(renew.remaining_us, self.now);
                }
            }
            Body::Stop(stop) => self.on_stop(peer, &stop),

            Body::Forget(plan) => self.plans.end_lease(&self.store, peer, plan),
            Body::Discard(files) => {
                if let Some(directories) = &mut self.directories {
                    directories.discard(peer, &files);
                }
            }
            Body::EndJob(job) => _ = self.connections.get_mut(peer)?.jobs.remove(&job),
            Body::AskWorkers(question) => {
                // A worker whose outcome is still in its inbox would seem busy.
                self.schedule(|scheduler, rs| scheduler.collect(rs));
                let workers = self.scheduler.list_workers(&self.store);
                self.connections.send(
                    peer,
                    Body::Workers(Workers {
                        question,
                        ..workers
                    }),
                );
            }

            Body::CancelKey(cancel) => {
                self.add_cancel(
                    CancelTarget::Key(cancel.key.get(), Cause::Cancelled),
                    &cancel.reason,
                )?;
            }
            Body::EndSession(cancel) => self.end_session(cancel.key.session(), &cancel.reason)?,
            Body::Goodbye(()) => {
                let reason = "its coordinator closed";
                for id in self.queries.of_peer(peer) {
                    self.stop(id, StopMode::Cancel, reason);
                }
                self.dismiss(peer, reason);
                self.connections.send(peer, Body::Goodbye(()));
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Carries out a command for a query, if that is open and not halted. An error fails the query.
    fn direct(&mut self, id: QueryId, command: impl FnOnce(&mut Self, QueryId) -> Result<()>) {
        if self.queries.contains(id)
            && !self.scheduler.is_halted(id)
            && let Err(error) = command(self, id)
        {
            self.fail(id, error);
        }
        self.deliver_events();
    }

    /// As [`Self::direct`], for a command that takes memory.
    fn extend(&mut self, id: QueryId, command: impl FnOnce(&mut Self, QueryId) -> Result<()>) {
        self.direct(id, |core, id| {
            let queued_bytes = core.scheduler.backlog_bytes_of(id);
            core.queries
                .check_room_in(id, queued_bytes, core.backlog_bytes())?;
            command(core, id)
        });
    }
}

/// Queries begin.
impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Opens a query, or tells its coordinator why not. An error ends the connection.
    fn on_open(&mut self, peer: Peer, mut open: Open, len: usize) -> Result<()> {
        let id = (peer, open.query);
        let common = *open.common.take().unwrap_or_default();
        let (widest, wants_answer) = (open.widest, open.wants_answer);
        let query = OpenQuery::new(open, &common, len, self.now)?;
        for content in &query.contents {
            self.plans.check_id(peer, &content.declared)?;
        }
        if self.queries.contains(id) {
            return Err(error!(Protocol, "the peer began one query twice"));
        }

        // A query that is refused leaves no record, so its `Stop` cannot touch the key's owner.
        self.supersede(peer, query.key);
        let admitted = self.admit(peer, &query, &common, widest);
        let locations = match admitted.and_then(|()| self.create_directory(peer, &query, &common)) {
            Ok(locations) => locations,
            Err(error) => {
                self.connections
                    .send(peer, Body::Refused(trouble(id, &error)));
                return Ok(());
            }
        };

        let connection = self.connections.get_mut(peer)?;
        connection.jobs.extend(common.job);
        let terms = Terms {
            key: query.key,
            contents: query.digests().collect(),
            broadcast_table: common.broadcast_table,
            params: common.params,
            context: common.context,
            widths: common.widths,
            locations,
            origin: connection.origin,
            queues: common.queue,
            waits_for_room: common.wait_for_space,
            absent_timeout: common.absent_timeout_us.map(Duration::from_micros),
            is_eager: common.is_eager,
            may_resume: common.may_resume,
        };
        for content in &query.contents {
            self.plans.add_user(peer, content.declared);
        }
        self.queries.insert(id, query);
        self.scheduler.add_query(id, terms);

        if wants_answer {
            self.connections.send(peer, Body::Opened(id.1));
        }
        if self.cancels.allows_publishing(self.now) {
            self.schedule(|scheduler, rs| scheduler.prefetch(rs, id));
        }
        Ok(())
    }

    /// Drops a query that its coordinator is opening again on a newer connection. The coordinator can
    /// notice a cut before this writer does.
    fn supersede(&mut self, peer: Peer, key: Key) {
        let origin = |peer| {
            self.connections
                .get(peer)
                .map(|connection| connection.origin)
        };
        if let Some(old) = self.queries.with_key(key)
            && old.0 < peer
            && origin(old.0) == origin(peer)
            && self.is_resumable(old)
        {
            self.fail(
                old,
                error!(
                    Unreachable,
                    "{key} has been opened again on another connection"
                ),
            );
            self.remove_query(old);
        }
    }

    /// Fails with the reason why a new query is refused, if it is.
    fn admit(&mut self, peer: Peer, query: &OpenQuery, common: &Common, widest: u32) -> Result<()> {
        let connection = self.connections.get_mut(peer)?;
        if let Some(refusal) = &connection.refusal {
            return Err(refusal.clone());
        }
        let continues_job = common.job.is_some_and(|job| connection.jobs.contains(&job));
        if self.welcome.is_draining && !continues_job {
            let error = error!(
                Busy,
                "the writer is draining before it exits; try again when it is back"
            );
            return Err(error.of_drain());
        }
        self.queries.check_room_for(query, self.backlog_bytes())?;

        // Rounds of tasks have keys of their own. If the first is used, the query has run here before.
        let key = query.key;
        self.store.check_unused(key)?;
        if !query.may_resume {
            self.store.check_unused(key.for_group(0))?;
        }
        if self.queries.with_key(key).is_some() {
            return Err(error!(
                AlreadyExists,
                "duplicate key: {key} is running already; choose a new query or round"
            ));
        }

        if common.plan_len == 0 {
            return Err(error!(Damaged, "the plan is empty, without even a header"));
        }
        if common.mailboxes.is_some() {
            self.welcome.check_mailbox_dir()?;
        }

        // What could never fit must not get in line, where later sets would leave room for it.
        self.check_contents_fit(query)?;
        self.welcome.check_width(widest as usize)
    }

    fn check_contents_fit(&self, query: &OpenQuery) -> Result<()> {
        let mut total = 0_u64;
        for content in query.contents.iter().map(|content| content.declared) {
            let what = match content.kind {
                ContentKind::Plan => "the plan",
                ContentKind::Broadcast(_) => "a broadcast",
            };
            self.welcome.check_size(what, content.len)?;
            total = total.saturating_add(content.len);
        }

        let capacity = self.store.limits().capacity_bytes;
        if total > capacity {
            return Err(error!(
                TooLarge,
                "the plan and its broadcasts are {total} bytes, and the store holds {capacity}; \
                 name fewer in one round, or create the store with a higher overflow limit"
            ));
        }
        Ok(())
    }

    /// Makes the directory of a query that has mailboxes, and returns what its workers are told of it.
    fn create_directory(
        &mut self,
        peer: Peer,
        query: &OpenQuery,
        common: &Common,
    ) -> Result<Bytes> {
        let (Some(directories), Some(ticket), Some(mailboxes)) =
            (&mut self.directories, query.ticket, &common.mailboxes)
        else {
            return Ok(Bytes::new());
        };
        let locations = Locations {
            ticket,
            quota: mailboxes.quota,
            writer: self.welcome.instance,
            peer_timeout: Duration::from_millis(mailboxes.peer_timeout_ms),
            dir: directories.create(peer, ticket, mailboxes)?,
        };
        Ok(locations.encode().into())
    }

    fn on_tasks(&mut self, id: QueryId, tasks: Tasks, len: usize) -> Result<()> {
        let new = self.queries.add_tasks(id, tasks, len)?;
        self.scheduler
            .add_tasks(&mut resources!(self), id, new, &self.welcome)
    }

    fn on_transfer_ended(&mut self, EndedTransfer { digest, fault }: EndedTransfer) {
        // The sets that waited for it publish now, or else ask for it again.
        self.schedule(|scheduler, rs| scheduler.on_transfer_ended(rs, digest));

        // Other coordinators' queries for the same content go on, and are asked for their own copies.
        let Some((owner, error)) = fault else {
            return;
        };
        for id in self.queries.of_peer(owner) {
            // `Full` means that another process has taken the memory. Those that may wait for it do.
            let query = &self.queries[id];
            let waits = error.kind() == ErrorKind::Full && query.waits_for_room;
            if !waits && query.digests().any(|it| it == digest) {
                self.fail(id, error.clone());
            }
        }
    }
}

/// Coordinators hear what the scheduler has done.
impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Calls the scheduler, and deals with what comes of that.
    fn schedule<T>(&mut self, call: impl FnOnce(&mut Scheduler, &mut Resources<'_, S>) -> T) -> T {
        let result = call(&mut self.scheduler, &mut resources!(self));
        self.deliver_events();
        result
    }

    fn deliver_events(&mut self) {
        while let Some((id, event)) = self.scheduler.take_event() {
            // An earlier event may have released the query.
            if self.queries.contains(id) {
                self.on_event(id, event);
            }
        }
    }

    fn on_event(&mut self, id: QueryId, event: Event) {
        let (peer, query) = id;
        let delay = |cause: Option<Error>| Delay {
            query,
            cause: cause.as_ref().map(Into::into),
        };

        let body = match event {
            Event::Wanted {
                digest,
                is_prefetch,
            } => {
                let mut contents = self.queries[id].contents.iter_mut();
                let content = contents.find(|it| it.declared.digest == digest);
                let content = content.expect("a query asks only for its own contents");
                let source = content.source.take().filter(|_| self.options.can_dial);
                let follows = is_prefetch && content.follows;
                let connections = &mut self.connections;
                return self.plans.begin_transfer(
                    connections,
                    digest,
                    peer,
                    source.as_deref(),
                    follows,
                    self.now,
                );
            }
            Event::Found(digest) => return self.plans.on_found(digest),
            Event::LockTimedOut => return self.cancels.on_lock_timeout(self.now),
            Event::Started { task, worker } => return self.queries.on_started(id, task, worker),
            Event::Ended { ending, is_awaited } => {
                if self.queries.on_ended(id, ending, is_awaited) {
                    self.report(id);
                }
                return;
            }

            Event::Failed(error) => {
                // These kinds pass on a reason that the engine gave. The others are this writer's own words.
                let logged = match error.kind() {
                    ErrorKind::Cancelled | ErrorKind::Failed => error.redacted(),
                    _ => error.to_string(),
                };
                tracing::warn!(parent: &self.queries[id].span, error = %logged, "failed");
                Body::Failed(trouble(id, &error))
            }
            Event::Part { task, bytes } => Body::EndingPart(EndingPart {
                query,
                task,
                bytes: bytes.into(),
            }),
            Event::Published => Body::Published(query),
            Event::LacksRoom(cause) => Body::LacksRoom(delay(cause)),
            Event::LacksWorker(cause) => Body::LacksWorker(delay(cause)),
            Event::SetAside(number) => Body::SetAside(GangName { query, number }),
            Event::Recall(number) => Body::Recall(GangName { query, number }),
        };
        self.connections.send(peer, body);
    }

    /// Sends the news of a query's tasks, and releases the query if that was the last.
    fn report(&mut self, id: QueryId) {
        let (peer, _) = id;
        let (started, mut ended) = self.queries.take_news(id);
        if !started.tasks.is_empty() {
            self.connections.send(peer, Body::Started(started));
        }
        if ended.endings.is_empty() {
            return;
        }

        // The parts of a long outcome may be waiting, however promptly the coordinator reads.
        let unread = self.connections.outbox(peer).len();
        if unread / UNREAD_FACTOR > self.options.backlog_limit.max(OUTCOME_PART_BYTES as usize) {
            let error = error!(
                Busy,
                "the coordinator has left {unread} bytes of outcomes unread; step it more often, \
                 or raise the writer's backlog limit"
            );
            return self.fail(id, error);
        }

        // Releasing the query unasked spares the coordinator its `Stop`.
        let len: usize = ended.endings.iter().map(|it| it.record.len()).sum();
        ended.is_released = self.queries[id].is_done()
            && !self.scheduler.is_halted(id)
            && !self.welcome.is_draining
            && unread + len <= RELEASE_BYTES;
        if ended.is_released {
            self.remove_query(id);
            if let Ok(connection) = self.connections.get_mut(peer) {
                connection.owes_last_report = true;
            }
        }
        self.connections.send(peer, Body::Ended(ended));
    }

    fn on_withdraw(&mut self, peer: Peer, Withdraw { query, tasks }: Withdraw) {
        self.direct((peer, query), |core, id| {
            let tasks = core.scheduler.withdraw(&mut resources!(core), id, tasks);
            if !tasks.is_empty() {
                core.queries.on_withdrawn(id, tasks.len());
                core.connections
                    .send(peer, Body::Withdrawn(Withdraw { query, tasks }));

                // Endings may have been waiting for those of these very tasks.
                core.report(id);
            }
            Ok(())
        });
    }
}

/// Queries end.
impl<S: HostStore, D: Disk> HostCore<S, D> {
    /// Reports a failure. The query starts nothing more, and waits for its `Stop`.
    fn fail(&mut self, id: QueryId, error: Error) {
        self.schedule(|scheduler, rs| scheduler.fail(rs, id, error));
    }

    /// Ends a query without waiting for its coordinator.
    fn cancel(&mut self, id: QueryId, error: Error, reason: &str) {
        self.fail(id, error);
        self.stop(id, StopMode::Cancel, reason);
    }

    fn on_stop(&mut self, peer: Peer, stop: &Stop) {
        let id = (peer, stop.query);
        if self.queries.contains(id) {
            return self.stop(id, stop.mode(), &stop.reason);
        }

        // The query was released here before it failed elsewhere, and late readers should learn why.
        let key = stop.key.map(|key| key.get());
        if let Some(key) = key.filter(|key| self.queries.with_key(*key).is_none()) {
            self.record_verdict(key, false, stop.mode(), &stop.reason);
        }
    }

    fn stop(&mut self, id: QueryId, mode: StopMode, reason: &str) {
        let query = &self.queries[id];
        tracing::debug!(parent: &query.span, ?mode, reason_bytes = reason.len(), "stopping");

        // The reason comes first, so that a worker finds it when it sees the flag.
        self.record_verdict(query.key, self.scheduler.has_keyed_round(id), mode, reason);
        if mode == StopMode::Finish {
            self.schedule(|scheduler, rs| scheduler.finish(rs, id));
        } else {
            self.remove_query(id);
        }
    }

    /// Leaves the cause of a query's end under its key, which `has_own_entry` if the query published it.
    fn record_verdict(&mut self, key: Key, has_own_entry: bool, mode: StopMode, reason: &str) {
        let cause = match mode {
            StopMode::Cancel => Cause::Cancelled,
            StopMode::Fail => Cause::Failed,
            StopMode::Finish => Cause::Finished,
            StopMode::Release => return,
        };

        // If a local writer has taken the key meanwhile, its entry is not ours to cancel.
        if has_own_entry || self.store.check_unused(key).is_ok() {
            self.cancels
                .add(&self.store, CancelTarget::Key(key, cause), reason, self.now);
        }
    }

    /// The sender has stopped its own queries, but the session may be another coordinator's.
    fn end_session(&mut self, session: Session, reason: &str) -> Result<()> {
        for id in self.queries.of_session(session) {
            self.cancel(id, error!(Cancelled, "{reason}"), reason);
        }
        self.add_cancel(CancelTarget::Session(session), reason)
    }

    fn add_cancel(&mut self, target: CancelTarget, reason: &str) -> Result<()> {
        if !self.cancels.is_empty() && self.cancels.bytes() > self.options.backlog_limit {
            return Err(error!(
                Busy,
                "too many cancels are waiting for the store's lock; resume or kill the stopped \
                 writer that holds it"
            ));
        }
        self.cancels.add(&self.store, target, reason, self.now);
        Ok(())
    }

    fn remove_query(&mut self, id: QueryId) {
        let (peer, _) = id;
        self.scheduler.remove_query(&mut resources!(self), id);

        let query = self.queries.remove(id);
        if let (Some(directories), Some(ticket)) = (&mut self.directories, query.ticket) {
            directories.on_query_ended(peer, ticket);
        }
        for digest in query.digests() {
            let connections = &mut self.connections;
            self.plans
                .remove_user(&self.store, connections, peer, digest, self.now);
        }
    }
}

fn trouble((_, query): QueryId, error: &Error) -> Trouble {
    Trouble {
        query,
        problem: error.into(),
    }
}

fn no_greeting() -> Error {
    error!(Protocol, "the peer did not begin with a greeting")
}

fn out_of_turn() -> Error {
    error!(Protocol, "the peer sent a message out of turn")
}
