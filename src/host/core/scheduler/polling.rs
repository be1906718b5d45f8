//! What rings no bell, and must be looked for: workers that come, stall or stay away.

use super::board::{Takers, TaskRef};
use super::roster::Attendance;
use super::task_set::HostTask;
use super::{Event, Resources, Scheduler, Stranded, is_untaken};
use crate::Error;
use crate::error::error;
use crate::host::core::queries::QueryId;
use crate::store::HostStore;

impl Scheduler {
    /// Looks for workers that have come or stirred, and for a gang that is stuck in the line for room.
    pub(crate) fn poll(&mut self, store: &impl HostStore) {
        // This goes over the workers that are here, so tasks for absent ones cost nothing.
        if !self.board.is_empty() {
            for (worker, _) in self.roster.refresh(store) {
                self.board.touch_worker(worker);
            }
        }
        self.promote_for_first_gang();
    }

    pub(crate) fn tick<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        self.roster.begin_pass();
        self.unpublish_idle(rs);
        self.events.shrink_to_fit();
        self.inspect_inboxes(rs);

        for task in std::mem::take(&mut self.narrowed) {
            if self.sets.is_queued(task) && !self.is_halted(self.sets[task.set].query) {
                self.widen_if_stranded(rs.store, task);
            }
        }

        let is_missing = |worker| self.roster.attendance(rs.store, [worker]) != Attendance::Present;
        self.is_anyone_missing = self.board.wanted_workers().any(is_missing);
    }

    /// Reports the tasks that have been taken, and moves those that a stalled worker has not. Tasks
    /// that end within a tick are never reported as running, which keeps short ones cheap.
    fn inspect_inboxes<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        // Backwards, since a withdrawal moves the last.
        for position in (0..self.roster.assigned().len()).rev() {
            let assigned = &mut self.roster.assigned_mut()[position];
            let (Some(task), Some(due), worker) = (assigned.task, assigned.due, assigned.worker)
            else {
                continue;
            };

            let set = &self.sets[task.set];
            if !is_untaken(rs.store, set, task.index) {
                assigned.due = None;
                let task = set.tasks()[task.index].id;
                self.events
                    .push_back((set.query, Event::Started { task, worker }));
            } else if due <= rs.now
                && self.can_go_elsewhere(rs.store, task, worker)
                && self.roster.withdraw(rs.store, position, rs.now).is_some()
            {
                self.requeue(rs, task);
            }
        }
    }

    /// Whether someone other than `worker` could be expected to take a task.
    fn can_go_elsewhere(&mut self, store: &impl HostStore, task: TaskRef, worker: u32) -> bool {
        let takers = &self.sets.task(task).takers;
        let takers = takers.widened().unwrap_or_else(|| takers.clone());
        let others = takers
            .ids()
            .iter()
            .copied()
            .filter(|other| *other != worker);
        takers.is_movable() || self.roster.attendance(store, others) == Attendance::Present
    }

    /// Says when a query begins or ceases to lack a worker, and fails it when it has for too long.
    /// It follows a [tick](Self::tick).
    pub(crate) fn inspect_absence<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, id: QueryId) {
        let query = &self.queries[&id];
        let (before, timeout) = (query.stranded, query.terms.absent_timeout);

        // A task that still has no worker at all keeps its clock running.
        if let Some(Stranded {
            task,
            attendance: Attendance::Absent,
            since,
        }) = before
            && self.sets.is_queued(task)
            && let spec = self.sets.task(task)
            && self
                .roster
                .attendance(rs.store, spec.takers.ids().iter().copied())
                == Attendance::Absent
        {
            if let Some(timeout) = timeout.filter(|_| !spec.takers.is_movable())
                && rs.now.saturating_duration_since(since) >= timeout
            {
                let error = lacks_worker(
                    spec,
                    &format!("has had no inbox open for {timeout:?}; start it"),
                );
                self.fail(rs, id, error);
            }
            return;
        }

        let found = self
            .is_anyone_missing
            .then(|| self.find_stranded(rs, id))
            .flatten();
        let what = |it: Stranded| (it.task, it.attendance);
        if found.map(what) != before.map(what) {
            self.query_mut(id).stranded = found;
            let cause = found.map(|it| match it.attendance {
                Attendance::Absent => {
                    lacks_worker(self.sets.task(it.task), "has had no inbox open")
                }
                _ => lacks_worker(
                    self.sets.task(it.task),
                    "does not look at its inbox; it may be stopped",
                ),
            });
            self.events.push_back((id, Event::LacksWorker(cause)));
        }
    }

    /// A task whose workers are absent, or failing that one whose workers are stalled.
    fn find_stranded<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
    ) -> Option<Stranded> {
        let mut stalled = None;
        for &set in &self.queries[&id].sets {
            for (task, takers) in self.board.next_tasks(set) {
                rs.budget.count_look();
                let attendance = self
                    .roster
                    .attendance(rs.store, takers.ids().iter().copied());
                let stranded = Some(Stranded {
                    task,
                    attendance,
                    since: rs.now,
                });
                match attendance {
                    Attendance::Absent => return stranded,
                    Attendance::Stalled => stalled = stalled.or(stranded),
                    Attendance::Present => {}
                }
            }
        }
        stalled
    }
}

fn lacks_worker(task: &HostTask, state: &str) -> Error {
    match &task.takers {
        Takers::One(worker) => {
            error!(TimedOut, "worker {worker} {state}").about(task.name(Some(*worker)))
        }
        Takers::Pool(pool) => {
            let first = pool.workers[0];
            error!(
                TimedOut,
                "worker {first}, like the rest of its pool, {state}"
            )
            .about(task.name(None))
        }
    }
}
