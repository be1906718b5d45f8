//! A `Start` arrives: its query is admitted or refused, and its tasks get in line.
//!
//! They get in line at once, whether or not their plan is here. That is what keeps the order of
//! dispatch the same on every host.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::parts::backlog::cost_of_query;
use super::parts::batch::{Batch, HostTask, TaskState};
use super::parts::board::Takers;
use super::parts::ids::{Peer, QueryId, Turn};
use super::parts::query::{HostQuery, Part, Phase};
use super::room::{Obstacle, Urgency};
use super::state::HostCore;
use crate::error::error;
use crate::host::machine::Machine;
use crate::plan::{Digest, shared_len, tasks_len};
use crate::wire::message::{Body, Common, Open, Tasks, Trouble, moment_after};
use crate::{Keep, Result};

/// Tasks of several `Start`s share a round while they add no more than this to it.
const MERGE_BYTES: u64 = 256 << 10;

impl<M: Machine> HostCore<M> {
    /// `message_bytes` is the length of the message, which stays in memory with what it brought.
    pub(super) fn on_open(
        &mut self,
        peer: Peer,
        mut open: Open,
        message_bytes: usize,
    ) -> Result<()> {
        let id = (peer, open.query);
        let common = open.common.take().unwrap_or_default();
        self.begin(id, &mut open, *common, message_bytes)?;

        if self.queries.contains(id) {
            if open.wants_answer {
                self.connections.send(peer, Body::Opened(open.query));
            }
            self.prefetch_plan(id, open.plan_follows);
        }
        Ok(())
    }

    /// Adds to a query, unless it has been refused or has ended. An error fails the query.
    pub(super) fn extend(&mut self, id: QueryId, add: impl FnOnce(&mut Self) -> Result<()>) {
        if !self.queries.contains(id) || self.queries[id].phase == Phase::Halted {
            return;
        }
        if let Err(error) = self.check_backlog().and_then(|()| add(self)) {
            self.fail(id, &error);
        }
    }

    /// Opens a query, or tells its coordinator why not. An error ends the connection.
    fn begin(
        &mut self,
        id: QueryId,
        start: &mut Open,
        common: Common,
        message_bytes: usize,
    ) -> Result<()> {
        let (peer, _) = id;
        if self.queries.contains(id) {
            return Err(error!(Protocol, "the peer began one query twice"));
        }
        let digest = Digest::try_from(&common.digest[..])
            .map_err(|_| error!(Protocol, "the peer sent a malformed digest"))?;
        let leased = self
            .connections
            .get_mut(peer)?
            .plans
            .get(&common.plan)
            .copied();
        if leased.is_some_and(|other| other != digest) {
            return Err(error!(Protocol, "the peer gave two plans one id"));
        }

        // A query that is refused leaves no record, so its `Stop` cannot touch the key's owner.
        let admitted = self
            .admit(peer, start, &common, message_bytes)
            .and_then(|()| {
                let mailboxes = common.mailboxes.as_ref();
                let create = |it| {
                    self.directories
                        .create(&mut self.machine, peer, start.ticket, it)
                };
                mailboxes.map(create).transpose()
            });
        let dir = match admitted {
            Ok(dir) => dir,
            Err(error) => {
                let trouble = Trouble {
                    query: id.1,
                    problem: (&error).into(),
                };
                self.connections.send(peer, Body::Refused(trouble));
                return Ok(());
            }
        };

        self.plans
            .add_query(digest, common.plan_len, peer, common.plan);
        let connection = self.connections.get_mut(peer)?;
        connection.jobs.extend(common.job);
        if leased.is_none() {
            connection.plans.insert(common.plan, digest);
            self.plans.change(digest, |plan| plan.leases += 1);
        }

        let deadline = moment_after(start.remaining_us, self.now);
        let mut query = HostQuery::new(common, digest, deadline);
        query.plan_source = start.plan_source.take();
        query.dir = dir;
        query.ticket = start.ticket;
        query.locate(self.info.instance);

        let bytes = message_bytes + query.locations.len();
        self.queries.insert(id, query, bytes);
        Ok(())
    }

    fn admit(&self, peer: Peer, start: &Open, common: &Common, message_bytes: usize) -> Result<()> {
        let connection = self.connections.get(peer);
        if let Some(refusal) = connection.and_then(|it| it.refusal.clone()) {
            return Err(refusal);
        }

        let continues_job = common
            .job
            .is_some_and(|job| connection.is_some_and(|it| it.jobs.contains(&job)));
        if self.is_draining && !continues_job {
            return Err(error!(
                Busy,
                "the writer is draining before it exits; try again when it is back"
            )
            .of_drain());
        }

        // A query that comes alone is always let in, whatever the limit.
        let backlog = self.backlog_bytes();
        let own = cost_of_query(start.tasks.min(1024) as usize, message_bytes);
        if backlog != 0 && backlog + own > self.options.backlog_limit {
            return Err(self.backlog_error());
        }

        let key = common.key.get();
        self.machine.check_unused(key)?;
        self.machine.check_unused(key.for_group(0))?;
        if self.queries.has_key(key) {
            return Err(error!(
                AlreadyExists,
                "duplicate key: {key} is running already; choose a new query or round"
            ));
        }

        if common.plan_len == 0 {
            return Err(error!(Damaged, "the plan is empty, without even a header"));
        }
        if common.mailboxes.is_some() {
            self.info.check_mailbox_dir()?;
        }

        // What could never fit must not get in line, where later batches would leave room for it.
        self.info.check_size("the plan", common.plan_len)?;
        self.info.check_width(start.widest as usize)
    }

    fn backlog_error(&self) -> crate::Error {
        error!(
            Busy,
            "the writer's open queries take {} bytes, and its limit is {}; try again later, send \
             fewer at once, or raise its backlog limit",
            self.backlog_bytes(),
            self.options.backlog_limit
        )
    }

    fn check_backlog(&self) -> Result<()> {
        // An open query may go past the limit that keeps new ones out, since it must be able to end.
        if self.backlog_bytes() / 2 > self.options.backlog_limit {
            if self.queries.len() > 1 {
                return Err(self.backlog_error());
            }
            return Err(error!(
                TooLarge,
                "this query alone queues more than twice the writer's backlog limit of {} bytes; \
                 run fewer of its tasks in each round, or raise that limit",
                self.options.backlog_limit
            ));
        }
        Ok(())
    }

    pub(super) fn enqueue_readers(
        &mut self,
        id: QueryId,
        keep: Keep,
        message_bytes: usize,
    ) -> Result<()> {
        let turn = self.open_batch(id);
        self.batches.charge(turn, 0, message_bytes);

        let batch = &mut self.batches[turn];
        batch.readers = Some(keep);
        let need = batch.unpublished_len();
        self.info.check_size("the round", need)?;

        self.set_need(turn, Some(need));
        self.admission.enter(turn);
        Ok(())
    }

    pub(super) fn enqueue_tasks(
        &mut self,
        id: QueryId,
        start: Tasks,
        mut message_bytes: usize,
    ) -> Result<()> {
        let part = start.first;
        let is_final = start.is_final;
        let mut tasks = self.read_tasks(id, part, start)?;
        if tasks.len() > self.limits.slots {
            let pinned = tasks.iter().filter(|task| task.spec.pool.is_none());
            let workers: BTreeSet<_> = pinned.map(|task| task.spec.worker).collect();
            self.info.check_width(workers.len())?;
        }

        let query = &mut self.queries[id];
        query.parts.insert(part, Part::new(tasks.len()));
        if is_final {
            query.phase = Phase::Final;
        }

        // A round has a claim for each task, and a store names no more readers than it has slots.
        let mut shares = Vec::new();
        while tasks.len() > self.limits.slots {
            let last_start = (tasks.len() - 1) / self.limits.slots * self.limits.slots;
            shares.push(tasks.split_off(last_start));
        }
        tasks.shrink_to_fit();
        shares.push(tasks);

        while let Some(tasks) = shares.pop() {
            let turn = self.batch_for(id, &tasks);
            self.batches
                .charge(turn, tasks.len(), std::mem::take(&mut message_bytes));
            self.add_tasks(turn, tasks)?;
        }
        Ok(())
    }

    fn read_tasks(&self, id: QueryId, part: u32, start: Tasks) -> Result<Vec<HostTask>> {
        let query = &self.queries[id];
        let malformed = |what| error!(Protocol, "the coordinator sent {what}");
        if start.tasks.is_empty() || query.parts.contains_key(&part) {
            return Err(malformed("a part with no tasks, or one part twice"));
        }

        let mut pools: Vec<Arc<[u32]>> = Vec::new();
        for pool in start.pools {
            let is_sorted = pool.workers.is_sorted_by(|a, b| a < b);
            if pool.workers.is_empty() || !is_sorted || !query.common.queue {
                return Err(malformed("a malformed pool of workers"));
            }
            pools.push(pool.workers.into());
        }

        let mut tasks = Vec::with_capacity(start.tasks.len());
        for (position, spec) in (0..).zip(start.tasks) {
            let takers = match spec.pool.map(|pool| pools.get(pool as usize)) {
                None => Takers::One(spec.worker),
                Some(Some(pool)) => Takers::Pool(Arc::clone(pool)),
                Some(None) => return Err(malformed("a task of an unknown pool")),
            };
            let list = |id| query.lists.get(id).cloned();
            let lists = spec.lists.iter().map(list).collect::<Option<_>>();
            tasks.push(HostTask {
                part,
                id: part.wrapping_add(position),
                spec,
                lists: lists.ok_or_else(|| malformed("a task of an unknown list"))?,
                takers,
                state: TaskState::Queued,
                claim: None,
            });
        }
        Ok(tasks)
    }

    /// The batch that `tasks` join. If many groups become ready at once, sharing one spares the
    /// store a copy of the parameters and of every stage's width for each.
    fn batch_for(&mut self, id: QueryId, tasks: &[HostTask]) -> Turn {
        let query = &self.queries[id];
        let last = self.batches.last_turn();

        if query.batches.contains(&last) {
            let batch = &self.batches[last];
            let added = tasks_len(tasks.iter().map(HostTask::view)) as u64;
            let limit = MERGE_BYTES.min(self.limits.max_entry_bytes / 8) + batch.shared_len as u64;

            let is_untouched = batch.readers.is_none()
                && !batch.is_published()
                && batch.queued() == batch.tasks().len();
            let has_room = batch.tasks().len() + tasks.len() <= self.limits.slots
                && batch.need.is_some_and(|need| need + added <= limit);
            if is_untouched && has_room && batch.locations == query.locations {
                return last;
            }
        }
        self.open_batch(id)
    }

    fn open_batch(&mut self, id: QueryId) -> Turn {
        let query = &mut self.queries[id];
        let len = shared_len(query.shared_sections(&query.locations));
        let batch = Batch::new(id, query.digest, query.locations.clone(), len);

        let turn = self.batches.insert(batch);
        query.batches.insert(turn);
        query.first_turn.get_or_insert(turn);
        turn
    }

    fn add_tasks(&mut self, turn: Turn, tasks: Vec<HostTask>) -> Result<()> {
        let batch = &mut self.batches[turn];
        let first = batch.tasks().len();
        let need = batch.extend(tasks);
        self.info.check_size("the round", need)?;
        self.set_need(turn, Some(need));

        let batch = &self.batches[turn];
        if !self.queries[batch.query].common.queue {
            self.admission.enter(turn);
            return Ok(());
        }

        // Only neighbours share a run, so that every worker meets the tasks in their order.
        let same_takers = |a: &HostTask, b: &HostTask| {
            (a.spec.pool, a.spec.worker) == (b.spec.pool, b.spec.worker)
        };
        let mut next = first;
        for run in batch.tasks()[first..].chunk_by(same_takers) {
            let indexes = next..next + run.len();
            next = indexes.end;
            self.board
                .add(turn, run[0].takers.clone(), indexes.collect());
        }
        Ok(())
    }

    /// Gets a new query's plan now if room is to spare, since its chunks may be next on the wire.
    /// Otherwise it is asked for when a task can start.
    fn prefetch_plan(&mut self, id: QueryId, follows: bool) {
        let query = &self.queries[id];
        let next_turn = self.batches.last_turn() + 1;
        let turn = query.batches.first().copied().unwrap_or(next_turn);

        let is_behind = self.admission.is_behind(turn, query.may_wait());
        if is_behind || !self.cancels.allows_publishing(self.now) {
            return;
        }
        if let Err(Obstacle::Fatal(error)) = self.obtain_plan(id, turn, Urgency::Later, follows) {
            self.fail(id, &error);
        }
    }
}
