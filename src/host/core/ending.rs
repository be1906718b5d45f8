//! How tasks and queries end on this host.
//!
//! The writer does not cancel a query for a failure that it finds. It reports it, and the
//! coordinator's `Stop` brings the one cause that every host is to give.

use super::parts::batch::TaskState;
use super::parts::cancels::Target;
use super::parts::ids::{QueryId, TaskRef, Turn};
use super::parts::query::Phase;
use super::state::HostCore;
use crate::error::error;
use crate::host::machine::Machine;
use crate::store::{Cause, Collected};
use crate::wire::message::{Body, Delay, StopMode, TaskEnding, Trouble};
use crate::worker::Ending;
use crate::{Error, Key};

/// One call copies no more outcomes than this, so that others get their turn.
const COLLECT_BYTES: usize = 2 << 20;
/// A query is released unasked only if its last report is sure to fit a socket's buffer. Otherwise
/// a drained writer could exit before the coordinator has it.
const RELEASE_BYTES: usize = 16 << 10;
/// How many times its backlog limit a writer keeps in outcomes that a coordinator does not read.
const UNREAD_FACTOR: usize = 4;

impl<M: Machine> HostCore<M> {
    /// Takes the endings of tasks out of their inboxes. Returns whether there were any.
    pub(crate) fn collect_outcomes(&mut self) -> bool {
        let mut has_collected = false;
        let mut bytes = 0;
        let mut next = 0;

        while bytes < COLLECT_BYTES
            && let Some(assigned) = self.assigned.get(next)
        {
            let Some(collected) = self.machine.collect(&assigned.assignment) else {
                next += 1;
                continue;
            };
            has_collected = true;
            if let Collected::Outcome(Ok(record)) = &collected {
                bytes += record.len();
            }

            let assigned = self.assigned.swap_remove(next);
            self.board.touch_worker(assigned.worker);
            if let Some(task) = assigned.task {
                self.on_collected(task, assigned.worker, collected);
            }
        }
        has_collected
    }

    fn on_collected(&mut self, task: TaskRef, worker: u32, collected: Collected) {
        let record = match collected {
            Collected::Outcome(Ok(record)) => record,
            Collected::Outcome(Err(error)) => Ending::Failed(error.into()).encode(),
            Collected::WorkerGone => {
                let batch = &self.batches[task.turn];
                let query = &self.queries[batch.query];
                let claim = batch.tasks()[task.index].claim;
                let was_never_taken = query.common.queue
                    && claim.is_some_and(|it| self.machine.has_claim(it.round, it.position));

                match (was_never_taken, query.phase) {
                    (true, Phase::Halted) => Ending::Skipped.encode(),
                    (true, _) => return self.requeue(task),
                    (false, _) => {
                        let error = error!(WorkerDied, "the worker died or closed its inbox");
                        Ending::Failed(error.into()).encode()
                    }
                }
            }
        };
        self.end_task(task, Some(worker), record);
    }

    /// Has a task that no worker saw wait for another, at its old place in line.
    fn requeue(&mut self, task: TaskRef) {
        let batch = &mut self.batches[task.turn];
        batch.set_state(task.index, TaskState::Queued);

        let takers = batch.tasks()[task.index].takers.clone();
        self.board.put_back(task, takers);
        self.maybe_idle.push(task.turn);
    }

    fn end_task(&mut self, task: TaskRef, worker: Option<u32>, record: Vec<u8>) {
        let batch = &mut self.batches[task.turn];
        batch.set_state(task.index, TaskState::Ended);

        let id = batch.query;
        let ended = &batch.tasks()[task.index];
        let part = ended.part;
        let ending = TaskEnding {
            task: ended.id,
            record,
            worker: ended.spec.pool.and(worker),
        };

        // Before the report, so that the round is gone by the time that the coordinator hears.
        match (batch.assigned(), batch.queued()) {
            (0, 0) => self.remove_batch(task.turn, Cause::Consumed),
            (0, _) => self.maybe_idle.push(task.turn),
            _ => {}
        }

        let is_eager = self.queries[id].reports_eagerly();
        let news = self.queries[id].parts.get_mut(&part);
        let news = news.expect("a part stays until its tasks have ended");
        let had_news = news.has_news();
        let is_due = news.add_ending(ending);
        if is_due || is_eager {
            self.report_part(id, part);
        } else if !had_news {
            self.unreported.insert((id, part));
        }
    }

    /// Sends the news of a part, and releases its query if that was the last.
    pub(super) fn report_part(&mut self, id: QueryId, part: u32) {
        let (peer, number) = id;
        self.unreported.remove(&(id, part));

        let query = &mut self.queries[id];
        let news = query.parts.get_mut(&part).expect("the part has news");
        let (started, mut report) = news.take_reports(number);
        if news.outstanding() == 0 {
            query.parts.remove(&part);
        }
        let is_done = query.phase == Phase::Final && query.parts.is_empty();

        let unread = self.connections.outbox(peer).len();
        if unread / UNREAD_FACTOR > self.options.backlog_limit {
            let error = error!(
                Busy,
                "the coordinator has left {unread} bytes of outcomes unread; step it more often, \
                 or raise the writer's backlog limit"
            );
            return self.fail(id, &error);
        }

        let len: usize = report.endings.iter().map(|it| it.record.len()).sum();
        if is_done && !self.is_draining && unread + len <= RELEASE_BYTES {
            report.is_released = true;
            self.remove_query(id);
            if let Ok(connection) = self.connections.get_mut(peer) {
                connection.owes_last_report = true;
            }
        }
        if !started.tasks.is_empty() {
            self.connections.send(peer, Body::Started(started));
        }
        if !report.endings.is_empty() {
            self.connections.send(peer, Body::Ended(report));
        }
    }

    /// Reports a failure. The query starts nothing more, and waits for its `Stop`.
    pub(super) fn fail(&mut self, id: QueryId, error: &Error) {
        // These kinds pass on a reason that the engine gave. The others are this writer's own words.
        let logged = match error.kind() {
            crate::ErrorKind::Cancelled | crate::ErrorKind::Failed => error.redacted(),
            _ => error.to_string(),
        };
        tracing::warn!(parent: &self.queries[id].span, error = %logged, "failed");
        self.halt(id);
        let trouble = Trouble {
            query: id.1,
            problem: error.into(),
        };
        self.connections.send(id.0, Body::Failed(trouble));
    }

    /// Tells the coordinator when a wait for room begins, and when it is over.
    pub(super) fn report_delay(&mut self, id: QueryId, is_waiting: bool) {
        let query = &mut self.queries[id];
        if query.is_delay_reported == is_waiting {
            return;
        }
        query.is_delay_reported = is_waiting;

        let delay = Delay {
            query: id.1,
            cause: is_waiting.then(|| (&error!(Full, "{}", self.lack)).into()),
        };
        self.connections.send(id.0, Body::LacksRoom(delay));
    }

    /// Takes a query out of every line.
    fn halt(&mut self, id: QueryId) {
        self.queries[id].phase = Phase::Halted;
        for turn in self.queries[id].batches.clone() {
            self.board.remove_batch(turn);
            self.set_need(turn, None);
        }
    }

    /// Stops an open query.
    pub(super) fn stop(&mut self, id: QueryId, mode: StopMode, reason: &str) {
        let query = &self.queries[id];
        tracing::debug!(parent: &query.span, ?mode, reason_bytes = reason.len(), "stopping");

        // The reason comes first, so that a worker finds it when it sees the flag. If a local
        // writer has taken the key meanwhile, its entry is not ours to cancel.
        if query.keyed.is_some() || self.is_key_free(query.key, mode) {
            self.record_verdict(query.key, mode, reason);
        }
        self.halt(id);

        let gracefully = mode == StopMode::Finish;
        self.stop_assigned(id, gracefully);
        if gracefully {
            self.report_delay(id, false);
            self.skip_queued(id);
        } else {
            self.remove_query(id);
        }
    }

    /// Leaves the cause of a query that was released here before it failed elsewhere.
    pub(super) fn stop_released(&mut self, key: Key, mode: StopMode, reason: &str) {
        if !self.queries.has_key(key) && self.is_key_free(key, mode) {
            self.record_verdict(key, mode, reason);
        }
    }

    fn is_key_free(&self, key: Key, mode: StopMode) -> bool {
        // A release records nothing, so it spares the look-up.
        mode != StopMode::Release && self.machine.check_unused(key).is_ok()
    }

    fn record_verdict(&mut self, key: Key, mode: StopMode, reason: &str) {
        let cause = match mode {
            StopMode::Cancel => Cause::Cancelled,
            StopMode::Fail => Cause::Failed,
            StopMode::Finish => Cause::Finished,
            StopMode::Release => return,
        };
        let target = Target::Key(key, cause);
        self.cancels
            .add(&mut self.machine, target, reason, self.now);
    }

    /// Withdraws a query's tasks that workers have not taken, and tells the others to stop.
    fn stop_assigned(&mut self, id: QueryId, gracefully: bool) {
        let turns = &self.queries[id].batches;
        if turns.iter().all(|turn| self.batches[*turn].assigned() == 0) {
            return;
        }

        let mut next = 0;
        while let Some(assigned) = self.assigned.get_mut(next) {
            let Some(task) = assigned.task.filter(|task| turns.contains(&task.turn)) else {
                next += 1;
                continue;
            };

            if self.machine.stop_task(&assigned.assignment, gracefully) {
                self.board.touch_worker(assigned.worker);
                self.batches[task.turn].set_state(task.index, TaskState::Queued);
                self.assigned.swap_remove(next);
            } else {
                if !gracefully {
                    assigned.task = None;
                }
                next += 1;
            }
        }
    }

    /// Answers for all that a finishing query will never start.
    fn skip_queued(&mut self, id: QueryId) {
        for turn in self.queries[id].batches.clone() {
            if self.batches[turn].readers.is_some() {
                self.remove_batch(turn, Cause::Finished);
                self.report_published(id);
                continue;
            }

            let tasks = self.batches[turn].tasks().iter().enumerate();
            let queued: Vec<_> = tasks
                .filter(|(_, task)| task.state == TaskState::Queued)
                .map(|(index, task)| (index, task.claim))
                .collect();
            for (index, claim) in queued {
                if let Some(claim) = claim {
                    self.machine.revoke_claim(claim.round, claim.position);
                }
                self.end_task(TaskRef { turn, index }, None, Ending::Skipped.encode());
            }
        }
    }

    /// Tells the coordinator that keyed readers need wait no longer.
    pub(super) fn report_published(&mut self, (peer, query): QueryId) {
        self.connections.send(peer, Body::Published(query));
    }

    /// Takes a batch's rounds out of the store.
    pub(super) fn unpublish(&mut self, turn: Turn, cause: Cause) {
        let batch = &mut self.batches[turn];
        if !batch.is_published() {
            return;
        }

        // The last worker has freed a round already, unless some task has left its claim behind.
        for round in batch.unpublish() {
            self.machine.close(round, cause);
        }
        self.plans.change(batch.digest, |plan| plan.pins -= 1);
    }

    /// The batch has no task on the board, and no entry of `assigned` names it.
    pub(super) fn remove_batch(&mut self, turn: Turn, cause: Cause) {
        self.set_need(turn, None);
        self.unpublish(turn, cause);

        let batch = self.batches.remove(turn);
        self.queries[batch.query].batches.remove(&turn);
    }

    fn remove_query(&mut self, id: QueryId) {
        let (peer, _) = id;
        for turn in self.queries[id].batches.clone() {
            self.remove_batch(turn, Cause::LeaseEnded);
        }

        let query = self.queries.remove(id);
        for part in query.parts.keys() {
            self.unreported.remove(&(id, *part));
        }
        if let Some(ticket) = query.ticket() {
            self.directories
                .on_query_ended(&mut self.machine, peer, ticket);
        }
        if let Some(keyed) = query.keyed {
            if keyed.is_leased {
                self.machine.close(keyed.entry, Cause::LeaseEnded);
            }
            self.plans.change(query.digest, |plan| plan.pins -= 1);
        }

        if self.plans.remove_query(query.digest, peer) {
            self.on_user_left(query.digest, peer);
            self.drop_plan_if_unwanted(query.digest);
        }
    }
}
