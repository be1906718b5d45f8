//! Tasks and queries end.

use super::board::{Takers, TaskRef};
use super::roster::Assigned;
use super::task_set::{SetState, TaskState};
use super::{Event, Resources, Scheduler, is_untaken, skipped};
use crate::Error;
use crate::error::error;
use crate::host::core::needs::SetId;
use crate::host::core::queries::QueryId;
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::store::{Cause, Collected, HostStore};
use crate::wire::message::TaskEnding;
use crate::worker::Ending;

impl Scheduler {
    /// Takes the endings of tasks, and the answers to probes, out of the inboxes. Returns whether
    /// there were any.
    pub(crate) fn collect<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) -> bool {
        let mut has_collected = self.roster.has_probes() && self.collect_probes(rs);
        let mut position = 0;
        while position < self.roster.assigned().len() && !(has_collected && rs.budget.is_spent()) {
            let Some((assigned, collected)) = self.roster.collect(rs.store, position) else {
                position += 1;
                continue;
            };
            has_collected = true;
            self.on_collected(rs, assigned, collected);
        }
        has_collected
    }

    /// The position among the assigned tasks of one whose long outcome can go on: its query
    /// `has_room`, or has ended.
    pub(crate) fn next_long_outcome(&self, has_room: impl Fn(QueryId) -> bool) -> Option<usize> {
        if !self.roster.has_long_outcomes() {
            return None;
        }
        self.roster.assigned().iter().position(|assigned| {
            let query = assigned.task.map(|task| self.sets[task.set].query);
            assigned.is_long && query.is_none_or(&has_room)
        })
    }

    /// Takes one part of a long outcome, and then the rest if that is short enough.
    pub(crate) fn take_part<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, position: usize) {
        rs.budget.count_bytes(OUTCOME_PART_BYTES as usize);
        let part = self.roster.take_part(rs.store, position);
        if let Some(task) = self.roster.assigned()[position].task {
            let (query, id) = (self.sets[task.set].query, self.sets.task(task).id);
            match part {
                Ok(bytes) => self
                    .events
                    .push_back((query, Event::Part { task: id, bytes })),
                // The rest is dropped as a cancelled task's would be.
                Err(error) => {
                    let assigned = &mut self.roster.assigned_mut()[position];
                    assigned.task = None;
                    let ending = failed(error, assigned.worker);
                    self.end_task(rs, task, ending);
                }
            }
        }

        if let Some((assigned, collected)) = self.roster.collect(rs.store, position) {
            self.on_collected(rs, assigned, collected);
        }
    }

    fn on_collected<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        assigned: Assigned,
        collected: Collected,
    ) {
        let worker = assigned.worker;
        self.board.touch_worker(worker);
        let Some(task) = assigned.task else {
            return;
        };

        let ending = match collected {
            Collected::Outcome(Ok(record)) => TaskEnding {
                record,
                worker: Some(worker),
                part_bytes: assigned.taken_bytes,
                ..TaskEnding::default()
            },
            Collected::Outcome(Err(error)) => failed(error, worker),
            Collected::Long => unreachable!("the roster keeps a task until all its outcome is out"),
            Collected::WorkerGone => {
                let set = &self.sets[task.set];
                if self.queries[&set.query].terms.queues && is_untaken(rs.store, set, task.index) {
                    return self.requeue(rs, task);
                }
                failed(
                    error!(WorkerDied, "the worker died or closed its inbox"),
                    worker,
                )
            }
        };
        rs.budget.count_bytes(ending.record.len());
        self.end_task(rs, task, ending);
    }

    /// `ending` lacks the task's id.
    pub(super) fn end_task<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        task: TaskRef,
        ending: TaskEnding,
    ) {
        let set = &mut self.sets[task.set];
        set.set_task_state(task.index, TaskState::Ended);

        let spec = &set.tasks()[task.index];
        let is_awaited = set.outstanding_with(task.index) == 0
            || Ending::is_failure(&ending.record)
            || self.queries[&set.query].terms.is_eager;
        let ending = TaskEnding {
            task: spec.id,
            worker: ending
                .worker
                .filter(|_| matches!(spec.takers, Takers::Pool(_))),
            ..ending
        };
        self.events
            .push_back((set.query, Event::Ended { ending, is_awaited }));

        // The round is gone by the time that the coordinator hears.
        self.on_task_left(rs, task.set);
    }

    /// Removes a set that has no task left, and notes one that holds no worker.
    fn on_task_left<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: SetId) {
        let set = &self.sets[id];
        match (set.holding(), set.queued(), set.state()) {
            (0, 0, _) => self.remove_set(rs, id),
            (0, _, _) if self.queries[&set.query].is_halted => {
                self.set_state(rs, id, SetState::Halted)
            }
            (0, _, SetState::Published(_)) => _ = self.idle.insert(id),
            _ => {}
        }
    }

    /// Gives up those of these tasks that no worker has taken, and returns their ids. A gang stays whole.
    pub(crate) fn withdraw<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        mut ids: Vec<u32>,
    ) -> Vec<u32> {
        ids.sort_unstable();
        let mut withdrawn = Vec::new();
        for set in self.queries[&id].sets.clone() {
            let tasks = self.sets[set].tasks();
            if self.sets[set].gang.is_some() || !self.queries[&id].terms.queues || tasks.is_empty()
            {
                continue;
            }

            // A set's ids ascend, so only those between its first and its last are looked for.
            let from = ids.partition_point(|it| *it < tasks[0].id);
            let to = ids.partition_point(|it| *it <= tasks[tasks.len() - 1].id);
            let find = |id| tasks.binary_search_by_key(id, |task| task.id).ok();
            for index in Vec::from_iter(ids[from..to].iter().filter_map(find)) {
                if self.give_up(rs, TaskRef { set, index }) {
                    withdrawn.push(self.sets[set].tasks()[index].id);
                }
            }
            self.on_task_left(rs, set);
        }
        withdrawn
    }

    /// Ends a task without an ending, unless a worker has taken it.
    fn give_up<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, task: TaskRef) -> bool {
        match self.sets[task.set].task_state(task.index) {
            TaskState::Queued => self.board.remove(task),
            TaskState::Assigned => {
                let position = self
                    .roster
                    .assigned()
                    .iter()
                    .position(|it| it.task == Some(task));
                let Some(assigned) =
                    position.and_then(|it| self.roster.withdraw(rs.store, it, rs.now))
                else {
                    return false;
                };
                self.board.touch_worker(assigned.worker);
            }
            TaskState::SetAside(_) | TaskState::Ended => return false,
        }
        self.sets[task.set].set_task_state(task.index, TaskState::Ended);
        true
    }

    /// Halts a query, and says why.
    pub(crate) fn fail<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        error: Error,
    ) {
        self.halt(rs, id);
        self.events.push_back((id, Event::Failed(error)));
    }

    /// Takes a query out of every line. Its tasks that are in inboxes stay there.
    fn halt<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        let query = self.query_mut(id);
        query.is_halted = true;

        for set in query.sets.clone() {
            self.board.remove_set(set);
            if let Some(gang) = self.gang_order(set) {
                self.gangs.remove(gang);
                for (task, worker) in self.set_aside_of(set) {
                    self.sets[set].set_task_state(task.index, TaskState::Queued);
                    self.roster.release(worker);
                    self.board.touch_worker(worker);
                }
            }

            self.idle.remove(&set);
            if self.sets[set].holding() == 0 {
                self.set_state(rs, set, SetState::Halted);
            }
        }
    }

    /// Withdraws a halted query's tasks that workers have not taken, and tells the others to stop.
    fn stop_assigned<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        gracefully: bool,
    ) {
        let sets = &self.queries[&id].sets;
        if sets.iter().all(|set| self.sets[*set].holding() == 0) {
            return;
        }

        // Backwards, since a withdrawal moves the last.
        for position in (0..self.roster.assigned().len()).rev() {
            let task = self.roster.assigned()[position].task;
            let Some(task) = task.filter(|task| sets.contains(&task.set)) else {
                continue;
            };

            if let Some(assigned) = self.roster.withdraw(rs.store, position, rs.now) {
                self.board.touch_worker(assigned.worker);
                self.sets[task.set].set_task_state(task.index, TaskState::Queued);
            } else {
                self.roster.stop(rs.store, position, gracefully);
            }
        }
    }

    /// Asks a query's running tasks to stop, and answers for all that it will now never start.
    pub(crate) fn finish<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        self.halt(rs, id);
        self.stop_assigned(rs, id, true);
        self.note_room(id, true);

        for set in self.queries[&id].sets.clone() {
            if self.sets[set].readers.is_some() {
                self.remove_set(rs, set);
                self.events.push_back((id, Event::Published));
                continue;
            }

            let states = self.sets[set].task_states();
            let queued = Vec::from_iter(states.filter(|(_, state)| *state == TaskState::Queued));
            for (index, _) in queued {
                self.end_task(rs, TaskRef { set, index }, skipped());
            }
        }
    }

    /// Cancels a query's running tasks, and forgets it. Its keyed readers keep their claims.
    pub(crate) fn remove_query<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        self.halt(rs, id);
        self.stop_assigned(rs, id, false);
        while let Some(&set) = self.queries[&id].sets.first() {
            self.remove_set(rs, set);
        }

        let query = self.queries.remove(&id).expect("the query is open");
        if let Some((round, is_leased)) = query.keyed {
            if is_leased {
                rs.store.close(round, Cause::LeaseEnded);
            }
            rs.cache.unpin(&query.terms.contents);
        }
    }

    /// The set has no task on the board, and the roster names none of them.
    pub(super) fn remove_set<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: SetId) {
        self.set_state(rs, id, SetState::Halted);
        let set = self.sets.remove(id);
        if let Some(gang) = set.gang {
            self.gangs.remove(gang.order(id));
        }

        let query = self.query_mut(set.query);
        query.sets.remove(&id);
        query.backlog_bytes -= set.backlog_bytes;
        self.backlog_bytes -= set.backlog_bytes;
    }
}

fn failed(error: Error, worker: u32) -> TaskEnding {
    TaskEnding {
        record: Ending::Failed(error.into()).encode(),
        worker: Some(worker),
        ..TaskEnding::default()
    }
}
