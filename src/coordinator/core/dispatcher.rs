//! Finds the query that a call or a message is for, and afterwards sets its timer and wakes whoever
//! waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::task::{Poll, Waker};
use std::time::Instant;

use super::QueryId;
use super::contacts::brief;
use super::conversation::{Greeting, Outgoing, Route};
use super::exchanges::Exchange;
use super::launch::{check_twin, launch, round_key};
use super::peers::wrong_writer;
use super::query::{LocalWork, Phase, QueryState};
use super::shared::{Settings, Shared};
use crate::coordinator::host::{Host, HostInfo, WorkerInfo};
use crate::coordinator::outcomes::{Outcome, Outcomes};
use crate::coordinator::progress::{StageProgress, TaskEvent};
use crate::coordinator::round::{HandleId, Round};
use crate::error::error;
use crate::wire::Features;
use crate::wire::chunk::HashedPlan;
use crate::wire::frame::Kind;
use crate::wire::message::{Body, Cancel, Message, VERSIONS, WireKey, Workers};
use crate::worker::Ending;
use crate::{Error, Key, Result, Session};

/// What a [`Coordinator`](crate::Coordinator) has done, and what it holds now.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CoordinatorStats {
    /// How many times a whole plan has been sent to a host.
    pub plan_transfers: u64,
    /// Protocol bytes written, to all hosts.
    pub bytes_sent: u64,
    /// Protocol bytes read, from all hosts.
    pub bytes_received: u64,
    /// Plans hashed. It is once per plan, whatever the number of hosts.
    #[doc(hidden)]
    pub plans_hashed: u64,
    /// Chunks of 64 KiB put through the compressor. It is at most once each.
    #[doc(hidden)]
    pub chunks_compressed: u64,
    /// Queries whose handles exist now.
    pub queries: usize,
    /// Plans that are leased on hosts now.
    pub plans: usize,
}

/// What a waiter wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// The query's end, its publication, a local task's turn, or a change of its timer.
    Milestones,
    /// Those, and every event of its tasks.
    Events,
}

/// What waiters can see of a query. They are woken when it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Milestones {
    has_ended: bool,
    is_published: bool,
    ready_locals: usize,
    locals_left: usize,
    timer: Option<Instant>,
}

struct Tracked {
    state: QueryState,
    seen: Milestones,
    waiters: Vec<(Interest, Waker)>,
}

/// A request for a host's workers.
struct Question {
    host: Host,
    answer: Option<Result<Vec<WorkerInfo>>>,
}

pub(crate) struct Dispatcher {
    shared: Shared,
    queries: BTreeMap<QueryId, Box<Tracked>>,
    timers: BTreeSet<(Instant, QueryId)>,
    questions: BTreeMap<u64, Question>,
    /// To be woken once the caller has let go of its lock.
    wakers: Vec<Waker>,
    bytes_received: u64,
    plans_hashed: u64,
    is_closed: bool,
}

/// Time, and the bookkeeping after every change.
impl Dispatcher {
    /// `on_plan_drop` is woken when a plan is dropped; [`Self::tick`] then ends its leases.
    pub(crate) fn new(settings: Settings, on_plan_drop: Waker, now: Instant) -> Self {
        Self {
            shared: Shared::new(settings, on_plan_drop, now),
            queries: BTreeMap::new(),
            timers: BTreeSet::new(),
            questions: BTreeMap::new(),
            wakers: Vec::new(),
            bytes_received: 0,
            plans_hashed: 0,
            is_closed: false,
        }
    }

    /// Sets the time, and does what has become due. Call it before and after anything else.
    pub(crate) fn tick(&mut self, now: Instant) {
        self.shared.now = now;

        while let Some(&(due, id)) = self.timers.first()
            && due <= now
        {
            self.update(id, QueryState::on_timer);
        }
        for (id, error) in self.shared.peers.take_refused() {
            match self.questions.get_mut(&id) {
                Some(question) => question.answer = Some(Err(error)),
                None => self.abort(id, error),
            }
        }
        self.shared.tend_plans();
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        let first = self.timers.first().map(|(due, _)| *due);
        first.into_iter().chain(self.shared.next_timer()).min()
    }

    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.wakers)
    }

    pub(crate) fn stats(&self) -> CoordinatorStats {
        let traffic = &self.shared.peers.traffic;
        CoordinatorStats {
            plan_transfers: traffic.plan_transfers,
            bytes_sent: traffic.bytes_sent,
            bytes_received: self.bytes_received,
            plans_hashed: self.plans_hashed,
            chunks_compressed: traffic.chunks_compressed,
            queries: self.queries.len(),
            plans: self.shared.plans.len(),
        }
    }

    /// Acts on a query. `None` if it is gone, as it may be for a late report or a local task.
    fn update<T>(
        &mut self,
        id: QueryId,
        act: impl FnOnce(&mut QueryState, &mut Shared) -> T,
    ) -> Option<T> {
        let query = self.queries.get_mut(&id)?;
        let result = act(&mut query.state, &mut self.shared);

        let now_seen = milestones(&query.state);
        let seen = std::mem::replace(&mut query.seen, now_seen);
        if seen.timer != now_seen.timer {
            if let Some(due) = seen.timer {
                self.timers.remove(&(due, id));
            }
            self.timers.extend(now_seen.timer.map(|due| (due, id)));
        }

        let has_events = query.state.schedule.has_events();
        let woken = query.waiters.extract_if(.., |(interest, _)| {
            seen != now_seen || (has_events && *interest == Interest::Events)
        });
        self.wakers.extend(woken.map(|(_, waker)| waker));
        Some(result)
    }

    fn abort(&mut self, id: QueryId, error: Error) {
        self.update(id, |query, shared| query.abort(shared, error));
    }

    /// The open queries that `wanted` picks.
    fn open_queries(&self, wanted: impl Fn(&QueryState) -> bool) -> Vec<QueryId> {
        let queries = self.queries.iter();
        queries
            .filter(|(_, query)| query.state.is_open() && wanted(&query.state))
            .map(|(id, _)| *id)
            .collect()
    }

    fn check_not_closed(&self) -> Result<()> {
        if self.is_closed {
            return Err(error!(InvalidInput, "the coordinator has been closed"));
        }
        Ok(())
    }
}

/// Hosts, and the bytes to and from them.
impl Dispatcher {
    pub(crate) fn add_host(&mut self, address: &str) -> Host {
        self.shared.peers.add(address)
    }

    /// Whether it is paced takes effect with the next connection.
    #[cfg_attr(not(any(test, feature = "net")), expect(dead_code))]
    pub(crate) fn set_route(&mut self, host: Host, route: Route) {
        self.shared.peers.get(host).route = route;
    }

    /// Has nothing sent to `host` unless its writer gives this name.
    pub(crate) fn expect_name(&mut self, host: Host, name: &str) -> Result<()> {
        let remote = self.shared.peers.find(host)?;
        let is_connected = remote.conversation.features().is_some();
        if is_connected && remote.name.as_deref() != Some(name) {
            let error = wrong_writer(name, remote.name.as_deref());
            return Err(self.shared.peers.blame(host, error));
        }

        let remote = self.shared.peers.get(host);
        remote.name = Some(name.into());
        remote.conversation.checks_name = true;
        Ok(())
    }

    pub(crate) fn host_info(&self, host: Host) -> Result<HostInfo> {
        Ok(self.shared.peers.find(host)?.info())
    }

    /// Takes a host out of service, and fails the queries that depend on it.
    pub(crate) fn remove_host(&mut self, host: Host, reason: &str) {
        if self.shared.peers.find(host).is_ok() {
            self.reset(host, error!(Unreachable, "{reason}"));
            self.shared.peers.remove(host);
            self.shared.relays.forget_host(host);
        }
    }

    /// Forgets a connection that has ended, and fails the queries that depend on it. The next thing
    /// sent to the host starts a new conversation.
    pub(crate) fn reset(&mut self, host: Host, cause: Error) {
        if self.shared.peers.find(host).is_err() {
            return;
        }
        let cause = self.shared.peers.blame(host, cause);
        tracing::debug!(%cause, "connection ended");

        let doomed = self.open_queries(|query| query.depends_on(&self.shared, host));
        self.shared.on_host_lost(host, &cause);
        for query in self.queries.values_mut() {
            if let Some(contacts) = &mut query.state.contacts {
                contacts.on_host_lost(host);
            }
        }

        for id in doomed {
            self.abort(id, cause.clone());
        }
        for question in self.questions.values_mut() {
            if question.host == host && question.answer.is_none() {
                question.answer = Some(Err(cause.clone()));
            }
        }
    }

    /// The hosts that have had something new to send since the last call.
    pub(crate) fn take_hosts_with_output(&mut self) -> impl Iterator<Item = Host> + use<> {
        self.shared.peers.take_with_output()
    }

    pub(crate) fn has_output(&self, host: Host) -> bool {
        let remote = self.shared.peers.find(host);
        remote.is_ok_and(|remote| remote.conversation.has_output())
    }

    /// Makes one write to `host`. Zero means that there is nothing to send, or that `sink` is full.
    pub(crate) fn transmit(&mut self, host: Host, sink: &mut impl Write) -> Result<usize> {
        self.shared.peers.transmit(host, sink, self.shared.now)
    }

    /// Reads from `host` until `source` would block. After an error, the caller closes the
    /// connection and calls [`Self::reset`].
    pub(crate) fn receive(&mut self, host: Host, source: &mut impl Read) -> Result<()> {
        self.shared.peers.find(host)?;
        loop {
            let reader = &mut self.shared.peers.get(host).conversation.reader;
            let Some(header) = reader.header(source)? else {
                return Ok(());
            };
            if header.kind != Kind::Control {
                return Err(error!(
                    Protocol,
                    "the peer sent a plan; is it a coordinator too?"
                ));
            }
            let Some(message) = reader.message(source, header.len)? else {
                return Ok(());
            };

            self.bytes_received += header.frame_len() as u64;
            self.on_message(host, message)?;
        }
    }

    fn on_message(&mut self, host: Host, message: Message) -> Result<()> {
        let shared = &mut self.shared;
        match message.body {
            Some(Body::Report(report)) => {
                self.update(report.query, |query, shared| {
                    query.on_report(shared, host, report)
                });
            }
            Some(Body::Want(plan)) => shared.peers.send_plan(host, plan, message.first_chunk),
            Some(Body::Received(total)) => shared.peers.on_receipt(host, total, shared.now),
            Some(Body::SourceFailed(plan)) => shared.on_source_failed(host, plan),
            Some(Body::Workers(workers)) => self.on_workers(host, workers),
            Some(Body::Goodbye(())) => shared.peers.get(host).conversation.awaits_goodbye = false,
            Some(Body::Refuse(problem)) => return Err(problem.into()),

            Some(Body::Welcome(version)) => {
                if !(VERSIONS.oldest..=VERSIONS.newest).contains(&version) {
                    return Err(error!(
                        WrongVersion,
                        "the writer chose protocol version {version}, which was not offered"
                    ));
                }
                shared
                    .peers
                    .on_welcome(host, message.features, message.writer)?;
                self.abort_twins(host);
            }

            // A newer writer's message that this build can do without.
            None => {}
            Some(_) => return Err(error!(Protocol, "the peer sent a coordinator's message")),
        }
        Ok(())
    }

    /// Fails the queries that have turned out to name one writer twice.
    fn abort_twins(&mut self, host: Host) {
        let remote = self.shared.peers.get(host);
        let (Some(twin), Some(info)) = (remote.twin, remote.conversation.info()) else {
            return;
        };
        let instance = info.instance;
        let Err(error) = check_twin(&self.shared, twin, instance) else {
            return;
        };
        let error = self.shared.peers.blame(host, error);
        tracing::warn!(%error, "two hosts are one");

        let names_both = |query: &QueryState| {
            let contacts = query.contacts.as_ref();
            contacts.is_some_and(|it| it.has_contacted(host) && it.has_contacted(twin))
        };
        for id in self.open_queries(names_both) {
            self.abort(id, error.clone());
        }
    }

    /// Returns the number by which to poll for the answer.
    pub(crate) fn ask_workers(&mut self, host: Host) -> Result<u64> {
        self.check_not_closed()?;
        let backlog = self
            .shared
            .peers
            .find(host)?
            .conversation
            .check_backlog(self.shared.now);
        backlog.map_err(|error| self.shared.peers.blame(host, error))?;

        let id = self.shared.next_id();
        self.questions.insert(id, Question { host, answer: None });
        let outgoing = Outgoing {
            owner: id,
            needs: Features::WORKER_LIST,
            ..Body::AskWorkers(id).into()
        };
        self.shared.peers.send(host, outgoing);
        Ok(id)
    }

    fn on_workers(&mut self, host: Host, answer: Workers) {
        let question = self.questions.get_mut(&answer.question);
        let Some(question) = question.filter(|question| question.host == host) else {
            return;
        };

        let free = answer
            .free
            .iter()
            .map(|&id| WorkerInfo { id, is_free: true });
        let busy = answer
            .busy
            .iter()
            .map(|&id| WorkerInfo { id, is_free: false });
        let mut workers: Vec<_> = free.chain(busy).collect();
        workers.sort_unstable_by_key(|worker| worker.id);
        question.answer = Some(Ok(workers));
    }

    pub(crate) fn poll_workers(&mut self, question: u64) -> Poll<Result<Vec<WorkerInfo>>> {
        match self
            .questions
            .get_mut(&question)
            .and_then(|it| it.answer.take())
        {
            Some(answer) => Poll::Ready(answer),
            None => Poll::Pending,
        }
    }

    pub(crate) fn forget_question(&mut self, question: u64) {
        self.questions.remove(&question);
    }
}

/// What the coordinator's own handle asks for.
impl Dispatcher {
    /// `ticket` is a random number. It is used only if the round has mailboxes.
    pub(crate) fn dispatch(
        &mut self,
        plan: HashedPlan,
        round: Round,
        deadline: Option<Instant>,
        ticket: u64,
    ) -> Result<QueryId> {
        self.plans_hashed += u64::from(plan.was_hashed_now);
        self.check_not_closed()?;

        let (id, state) = launch(&mut self.shared, plan, round, deadline, ticket)?;
        let seen = milestones(&state);
        self.timers.extend(seen.timer.map(|due| (due, id)));

        let waiters = Vec::new();
        self.queries.insert(
            id,
            Box::new(Tracked {
                state,
                seen,
                waiters,
            }),
        );
        Ok(id)
    }

    /// Cancels `key` on the hosts of its query or, if it has none just now, on every host.
    pub(crate) fn cancel_key(&mut self, key: Key, reason: &str) -> Result<()> {
        let wire_key = round_key(key)?;
        let running = self.open_queries(|query| query.key == key);

        if running.is_empty() {
            self.broadcast(&Body::CancelKey(Cancel {
                key: wire_key,
                reason: brief(reason),
            }));
        }
        for id in running {
            self.cancel(id, reason);
        }
        Ok(())
    }

    pub(crate) fn end_session(&mut self, session: Session, reason: &str) {
        for id in self.open_queries(|query| query.key.session() == Some(session)) {
            self.cancel(id, reason);
        }
        self.broadcast(&Body::EndSession(Cancel {
            key: WireKey::of_session(session),
            reason: brief(reason),
        }));
    }

    fn broadcast(&mut self, body: &Body) {
        if self.is_closed {
            return;
        }

        // A host that reads nothing is left to its times to live.
        let peers = self.shared.peers.iter();
        let hosts: Vec<_> = peers
            .filter(|(_, it)| !it.conversation.is_hopeless())
            .map(|(host, _)| host)
            .collect();
        for host in hosts {
            self.shared.peers.send(host, body.clone());
        }
    }

    /// Cancels every query, and says goodbye to every host that has heard from us.
    pub(crate) fn close(&mut self) {
        if self.is_closed {
            return;
        }
        self.is_closed = true;

        for id in self.open_queries(|_| true) {
            self.cancel(id, "the coordinator closed");
        }
        self.shared.plans.clear();

        let peers = self.shared.peers.iter();
        let greeted: Vec<_> = peers
            .filter(|(_, remote)| !matches!(remote.conversation.greeting, Greeting::NotSent))
            .map(|(host, _)| host)
            .collect();
        for host in greeted {
            self.shared.forget_kept_on(host);
            self.shared.peers.get(host).conversation.awaits_goodbye = true;
            self.shared.peers.send(host, Body::Goodbye(()));
        }
    }

    /// The address of a host that has not answered [`Self::close`] yet.
    pub(crate) fn unanswered_goodbye(&self) -> Option<&str> {
        let mut peers = self.shared.peers.iter();
        let (_, remote) = peers.find(|(_, remote)| remote.conversation.awaits_goodbye)?;
        Some(&remote.address)
    }
}

/// What the handles of jobs and their outputs ask for.
impl Dispatcher {
    pub(crate) fn begin_job(&mut self) -> HandleId {
        let job = self.new_handle();
        self.shared.jobs.insert(job.number, BTreeSet::new());
        job
    }

    pub(crate) fn end_job(&mut self, job: HandleId) {
        self.shared.end_job(job.number);
    }

    pub(crate) fn keep_outputs(&mut self, producers: u32, partitions: u32) -> HandleId {
        let outputs = self.new_handle();
        self.shared
            .exchanges
            .create(outputs.number, producers, partitions);
        outputs
    }

    pub(crate) fn kept_outputs(&mut self, outputs: HandleId) -> &Exchange {
        self.shared.exchanges.get(outputs.number)
    }

    pub(crate) fn drop_outputs(&mut self, outputs: HandleId) {
        self.shared.release_exchange(outputs.number);
    }

    fn new_handle(&mut self) -> HandleId {
        HandleId {
            coordinator: self.shared.origin,
            number: self.shared.next_id(),
        }
    }
}

/// What the handles of a query and of its local tasks ask for.
impl Dispatcher {
    fn get(&self, id: QueryId) -> Result<&QueryState> {
        match self.queries.get(&id) {
            Some(query) => Ok(&query.state),
            None => Err(error!(Cancelled, "the query has ended")),
        }
    }

    /// Has `waker` woken once, when what the `poll` methods look at may have changed.
    pub(crate) fn watch(&mut self, id: QueryId, interest: Interest, waker: &Waker) {
        let Some(query) = self.queries.get_mut(&id) else {
            return;
        };
        let is_same =
            |(other, waiting): &(_, Waker)| *other == interest && waiting.will_wake(waker);
        if !query.waiters.iter().any(is_same) {
            query.waiters.push((interest, waker.clone()));
        }
    }

    pub(crate) fn unwatch(&mut self, id: QueryId, waker: &Waker) {
        if let Some(query) = self.queries.get_mut(&id) {
            query
                .waiters
                .retain(|(_, waiting)| !waiting.will_wake(waker));
        }
    }

    pub(crate) fn cancel(&mut self, id: QueryId, reason: &str) {
        self.abort(id, error!(Cancelled, "{reason}"));
    }

    pub(crate) fn finish(&mut self, id: QueryId) {
        self.update(id, QueryState::finish);
    }

    pub(crate) fn set_deadline(&mut self, id: QueryId, deadline: Option<Instant>) {
        self.update(id, |query, shared| query.set_deadline(shared, deadline));
    }

    /// Whether a task of this query should go on.
    pub(crate) fn status(&self, id: QueryId) -> Result<()> {
        let query = self.get(id)?;
        match &query.phase {
            Phase::Finishing => Err(error!(Finished, "{} needs no more rows", query.key)),
            _ => query.check_not_failed(),
        }
    }

    pub(crate) fn progress(&self, id: QueryId) -> Result<Vec<StageProgress>> {
        Ok(self.get(id)?.schedule.progress())
    }

    pub(crate) fn successes(&self, id: QueryId) -> Result<Vec<Outcome>> {
        Ok(self.get(id)?.schedule.successes())
    }

    /// `None` once the query has ended and all its events have been given.
    pub(crate) fn poll_event(&mut self, id: QueryId) -> Poll<Option<TaskEvent>> {
        let Some(query) = self.queries.get_mut(&id) else {
            return Poll::Ready(None);
        };
        match query.state.schedule.next_event() {
            None if !query.state.has_ended() => Poll::Pending,
            event => Poll::Ready(event),
        }
    }

    pub(crate) fn poll_published(&self, id: QueryId) -> Poll<Result<()>> {
        let query = self.get(id)?;
        query.check_not_failed()?;
        if query.unpublished.is_empty() {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    pub(crate) fn poll_done(&self, id: QueryId) -> Poll<()> {
        match self.get(id) {
            Ok(query) if !query.has_ended() => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    /// Gives the result and forgets the query.
    pub(crate) fn poll_result(&mut self, id: QueryId) -> Poll<Result<Outcomes>> {
        if !self.get(id)?.has_ended() {
            return Poll::Pending;
        }
        let query = self.remove(id).expect("it has just been found");
        Poll::Ready(query.into_result(&mut self.shared))
    }

    /// Fails a query whose owner is about to block on it, with local tasks still to be taken.
    pub(crate) fn refuse_untaken_locals(&mut self, id: QueryId) {
        if self.get(id).is_ok_and(|query| query.locals_left != 0) {
            let error = error!(
                InvalidInput,
                "a stage is placed in the coordinator; take its local task and run it before waiting"
            );
            self.abort(id, error);
        }
    }

    pub(crate) fn abandon(&mut self, id: QueryId) {
        if self.queries.contains_key(&id) {
            self.cancel(id, "the query was dropped");
            self.remove(id);
        }
    }

    fn remove(&mut self, id: QueryId) -> Option<QueryState> {
        let query = self.queries.remove(&id)?;
        if let Some(due) = query.seen.timer {
            self.timers.remove(&(due, id));
        }
        Some(query.state)
    }

    pub(crate) fn poll_local(&mut self, id: QueryId) -> Poll<Result<Option<LocalWork>>> {
        let query = self.get(id)?;
        query.check_not_failed()?;
        if query.locals_left == 0 {
            return Poll::Ready(Ok(None));
        }

        match self
            .update(id, QueryState::take_local)
            .expect("it has just been found")
        {
            Ok(None) => Poll::Pending,
            Ok(work) => Poll::Ready(Ok(work)),
            Err(error) => {
                self.abort(id, error.clone());
                Poll::Ready(Err(error))
            }
        }
    }

    pub(crate) fn end_local(&mut self, id: QueryId, task: usize, ending: Ending) {
        self.update(id, |query, shared| {
            query.on_ending(shared, task, ending);
            query.advance(shared);
        });
    }
}

fn milestones(query: &QueryState) -> Milestones {
    Milestones {
        has_ended: query.has_ended(),
        is_published: query.unpublished.is_empty(),
        ready_locals: query.ready_locals.len(),
        locals_left: query.locals_left,
        timer: query.timer(),
    }
}
