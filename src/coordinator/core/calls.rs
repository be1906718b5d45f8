//! What the engine's handles ask of the core.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::QueryId;
use super::conversation::Greeting;
use super::dispatcher::Dispatcher;
use super::exchange::Exchange;
use super::plans::PreparedPlan;
use super::query::{LocalWork, brief, launch, round_key};
use super::table::Interest;
use crate::coordinator::host::Host;
use crate::coordinator::outcomes::{Outcome, Outcomes};
use crate::coordinator::progress::{StageProgress, TaskEvent};
use crate::coordinator::round::{HandleId, Round};
use crate::error::error;
use crate::store::StoreIdentity;
use crate::wire::message::{Body, Cancel, WireKey};
use crate::worker::Ending;
use crate::{Key, Result, Session};

/// What the coordinator's own handle asks for.
impl Dispatcher {
    pub(crate) fn dispatch(
        &mut self,
        plan: PreparedPlan,
        round: Round,
        deadline: Option<Instant>,
    ) -> Result<QueryId> {
        self.check_not_closed()?;

        let cancelled = self.cancelled.verdict(round.key);
        let (id, state) = launch(&mut self.cluster, plan, round, deadline, cancelled)?;
        self.queries.insert(id, state);
        Ok(id)
    }

    /// The host on this machine into whose store broadcasts are to go.
    pub(crate) fn own_host(&self) -> Option<Host> {
        self.cluster.peers.own_host(|_| true)
    }

    /// A host on this machine that `round` names, and that has yet to get `plan`.
    pub(crate) fn own_host_lacking(&self, plan: &PreparedPlan, round: &Round) -> Option<Host> {
        let (digest, named) = (plan.outgoing.digest(), round.hosts());
        let lacks = |host| named.contains(&host) && !self.cluster.plans.is_leased(digest, host);
        self.cluster.peers.own_host(lacks)
    }

    /// Counts a plan that has gone straight into a host's store.
    pub(crate) fn count_direct_transfer(&mut self) {
        self.cluster.peers.traffic.plan_transfers += 1;
    }

    /// `None` unless the host's writer has answered.
    pub(crate) fn store_of(&self, host: Host) -> Option<StoreIdentity> {
        let welcome = self
            .cluster
            .peers
            .welcome(host)
            .filter(|_| !self.is_closed)?;
        Some(StoreIdentity {
            path: OsStr::from_bytes(&welcome.store_path).into(),
            id: welcome.store_id,
        })
    }

    /// Cancels `key` on the hosts of its query or, if it has none just now, on every host.
    pub(crate) fn cancel_key(&mut self, key: Key, reason: &str) -> Result<()> {
        let wire_key = round_key(key)?;
        self.cancelled.insert(key, reason);
        let running = self.queries.open_where(|query| query.key == key);

        if running.is_empty() {
            self.tell_every_host(&Body::CancelKey(Cancel {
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
        for id in self
            .queries
            .open_where(|query| query.key.session() == Some(session))
        {
            self.cancel(id, reason);
        }
        self.tell_every_host(&Body::EndSession(Cancel {
            key: WireKey::of_session(session),
            reason: brief(reason),
        }));
    }

    fn tell_every_host(&mut self, body: &Body) {
        if self.is_closed {
            return;
        }

        self.has_lasting_output = true;

        // A host that reads nothing is left to its times to live.
        let peers = self.cluster.peers.iter();
        let hosts: Vec<_> = peers
            .filter(|(_, it)| !it.conversation.is_hopeless())
            .map(|(host, _)| host)
            .collect();
        for host in hosts {
            self.cluster.peers.send(host, body.clone());
        }
    }

    /// Cancels every query, and says goodbye to every host that has heard from us.
    pub(crate) fn close(&mut self) {
        if self.is_closed {
            return;
        }
        self.is_closed = true;

        for id in self.queries.open_where(|_| true) {
            self.cancel(id, "the coordinator closed");
        }
        self.cluster.plans.clear();

        let peers = self.cluster.peers.iter();
        let greeted: Vec<_> = peers
            .filter(|(_, remote)| !matches!(remote.conversation.greeting, Greeting::NotSent))
            .map(|(host, _)| host)
            .collect();
        for host in greeted {
            self.cluster.jobs.on_host_lost(host);
            self.cluster.peers.say_goodbye(host);
        }
        self.cluster
            .exchanges
            .drop_lost_outputs(&self.cluster.peers);
    }

    /// The address of a host that has not answered [`Self::close`] yet.
    pub(crate) fn unanswered_goodbye(&self) -> Option<&str> {
        let mut peers = self.cluster.peers.iter();
        let (_, remote) = peers.find(|(_, remote)| remote.conversation.awaits_goodbye)?;
        Some(&remote.address)
    }
}

/// What the handles of jobs and their outputs ask for.
impl Dispatcher {
    pub(crate) fn begin_job(&mut self) -> HandleId {
        let job = self.new_handle();
        self.cluster.jobs.add_user(job.number);
        job
    }

    pub(crate) fn end_job(&mut self, job: HandleId) {
        self.cluster
            .jobs
            .remove_user(job.number, &mut self.cluster.peers);
    }

    pub(crate) fn keep_outputs(&mut self, producers: u32, partitions: u32) -> HandleId {
        let outputs = self.new_handle();
        self.cluster
            .exchanges
            .create(outputs.number, producers, partitions);
        outputs
    }

    pub(crate) fn kept_outputs(&mut self, outputs: HandleId) -> &mut Exchange {
        self.cluster.exchanges.get_mut(outputs.number)
    }

    pub(crate) fn drop_outputs(&mut self, outputs: HandleId) {
        self.cluster.exchanges.remove_user(outputs.number);
        self.cluster.discards.send(&mut self.cluster.peers);
    }

    fn new_handle(&mut self) -> HandleId {
        HandleId {
            coordinator: self.cluster.settings.origin,
            number: self.cluster.next_id(),
        }
    }
}

/// What the handles of a query and of its local tasks ask for.
impl Dispatcher {
    /// Has `waker` woken once, when what the `poll` methods look at may have changed.
    pub(crate) fn watch(&mut self, id: QueryId, interest: Interest, waker: &Waker) {
        self.queries.watch(id, interest, waker);
    }

    pub(crate) fn unwatch(&mut self, id: QueryId, waker: &Waker) {
        self.queries.unwatch(id, waker);
    }

    pub(crate) fn cancel(&mut self, id: QueryId, reason: &str) {
        self.has_lasting_output = true;
        self.abort(id, error!(Cancelled, "{reason}"));
    }

    pub(crate) fn finish(&mut self, id: QueryId) {
        self.has_lasting_output = true;
        self.queries
            .update(id, |query| query.finish(&mut self.cluster));
    }

    pub(crate) fn set_deadline(&mut self, id: QueryId, deadline: Option<Instant>) {
        self.queries
            .update(id, |query| query.set_deadline(&mut self.cluster, deadline));
    }

    /// Whether a task of this query should go on.
    pub(crate) fn status(&self, id: QueryId) -> Result<()> {
        self.queries.get(id)?.status()
    }

    pub(crate) fn progress(&self, id: QueryId) -> Result<Vec<StageProgress>> {
        Ok(self.queries.get(id)?.progress())
    }

    pub(crate) fn successes(&self, id: QueryId) -> Result<Vec<Outcome>> {
        Ok(self.queries.get(id)?.successes())
    }

    /// `None` once the query has ended and all its events have been given.
    pub(crate) fn poll_event(&mut self, id: QueryId) -> Poll<Option<TaskEvent>> {
        let polled = self.queries.update(id, |query| match query.next_event() {
            None if !query.has_ended() => Poll::Pending,
            event => Poll::Ready(event),
        });
        polled.unwrap_or(Poll::Ready(None))
    }

    /// `None` once the query has succeeded and all its outcomes have been taken.
    pub(crate) fn poll_outcome(&mut self, id: QueryId) -> Poll<Result<Option<Outcome>>> {
        self.queries.get(id)?.check_not_failed()?;
        let polled = self
            .queries
            .update(id, |query| match query.next_outcome(&mut self.cluster) {
                None if !query.has_ended() => Poll::Pending,
                outcome => Poll::Ready(Ok(outcome)),
            });
        polled.expect("it has just been found")
    }

    pub(crate) fn poll_published(&self, id: QueryId) -> Poll<Result<()>> {
        let query = self.queries.get(id)?;
        query.check_not_failed()?;
        if query.milestones().is_published {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    pub(crate) fn poll_done(&self, id: QueryId) -> Poll<()> {
        match self.queries.get(id) {
            Ok(query) if !query.has_ended() => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    /// Gives the result and forgets the query.
    pub(crate) fn poll_result(&mut self, id: QueryId) -> Poll<Result<Outcomes>> {
        if !self.queries.get(id)?.has_ended() {
            return Poll::Pending;
        }
        let query = self.queries.remove(id).expect("it has just been found");

        // Without its `Stop`, a lost connection would cancel the readers of a query that succeeded.
        self.has_lasting_output |= query.has_keyed_readers();
        Poll::Ready(query.into_result(&mut self.cluster))
    }

    /// Fails a query whose owner is about to block on it, with local tasks still to be taken.
    pub(crate) fn refuse_untaken_locals(&mut self, id: QueryId) {
        if self
            .queries
            .get(id)
            .is_ok_and(|query| query.milestones().locals_left != 0)
        {
            let error = error!(
                InvalidInput,
                "a stage is placed in the coordinator; take its local task and run it before waiting"
            );
            self.abort(id, error);
        }
    }

    pub(crate) fn abandon(&mut self, id: QueryId) {
        if self.queries.get(id).is_ok() {
            self.cancel(id, "the query was dropped");
            self.queries.remove(id);
        }
    }

    pub(crate) fn poll_local(&mut self, id: QueryId) -> Poll<Result<Option<LocalWork>>> {
        let query = self.queries.get(id)?;
        query.check_not_failed()?;
        if query.milestones().locals_left == 0 {
            return Poll::Ready(Ok(None));
        }

        let taken = self
            .queries
            .update(id, |query| query.take_local(&self.cluster));
        match taken.expect("it has just been found") {
            Ok(None) => Poll::Pending,
            Ok(work) => Poll::Ready(Ok(work)),
            Err(error) => {
                self.abort(id, error.clone());
                Poll::Ready(Err(error))
            }
        }
    }

    pub(crate) fn end_local(&mut self, id: QueryId, task: usize, ending: Ending) {
        self.queries.update(id, |query| {
            query.on_local_ending(&mut self.cluster, task, ending)
        });
    }
}
