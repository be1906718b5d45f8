//! Tasks go to workers.

use super::board::{Choice, Takers, TaskRef};
use super::gangs::GangOrder;
use super::roster::Attendance;
use super::task_set::{HostTask, SetState, TaskState};
use super::{Resources, Scheduler, refused, skipped};
use crate::error::error;
use crate::host::core::needs::SetId;
use crate::store::{HostStore, Refusal};
use crate::{Error, Result};

impl Scheduler {
    /// Starts all that can start now. Unless it `may_publish`, that is only what is in the store.
    pub(crate) fn advance<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        mut may_publish: bool,
    ) {
        self.roster.begin_pass();
        self.admission.begin_pass(rs.now);
        for worker in std::mem::take(&mut self.deferred) {
            self.board.touch_worker(worker);
        }

        loop {
            if self.board.has_changed() {
                for worker in self.board.take_changed() {
                    self.offer(rs, worker);
                }
            } else if let Some(set) = self.admission.next().filter(|_| may_publish) {
                may_publish = self.admit(rs, set) && !rs.budget.is_spent();
            } else if let Some(worker) = self.contested.pop_first() {
                // This comes last, since the earlier gang may have found other workers by now.
                self.settle_contest(rs, worker);
            } else {
                break;
            }
        }

        while let Some(set) = self.gathered.pop_first() {
            self.promise_if_gathered(set);
        }
        self.roster.wake(rs.store);
    }

    /// Gives `worker` its next task if it is free, or else brings that nearer.
    fn offer<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, worker: u32) {
        if !self.board.has_task_for(worker) {
            return;
        }
        if self.roster.set_aside_for(worker).is_some() {
            self.contested.insert(worker);
            return;
        }

        // A worker that is absent or stalled, or has another writer's task, is polled for.
        let found = self.roster.find(rs.store, worker);
        let Some((slot, inbox)) = found.filter(|(_, inbox)| !inbox.is_busy && !inbox.is_stalled)
        else {
            return;
        };
        self.board.on_free(worker);
        let Some(choice) = self.choose(rs.store, worker) else {
            return;
        };

        // The worker waits for a set's first try, and is offered a task again after that.
        match self.sets[choice.set()].state() {
            SetState::Published(_) => {}
            SetState::Queued => return self.set_state(rs, choice.set(), SetState::InLine),
            _ => return,
        }

        let task = self.board.task_of(choice);
        if inbox.is_old {
            let error = too_old(self.sets.task(task), worker);
            self.fail(rs, self.sets[task.set].query, error);
        } else if self
            .gang_order(task.set)
            .is_some_and(GangOrder::is_tentative)
        {
            self.board.take(worker, choice);
            self.set_aside(rs, task, worker, slot);
        } else if self.assign(rs, task, worker, slot).is_ok() {
            self.board.take(worker, choice);
        }
    }

    /// The first of a free worker's choices that is not known to be held up.
    fn choose(&mut self, store: &impl HostStore, worker: u32) -> Option<Choice> {
        let mut is_deferred = false;
        let choice = self.board.choose(worker, |id| {
            let set = &self.sets[id];
            let is_ready = match set.state() {
                SetState::Queued | SetState::Published(_) => true,
                SetState::InLine => self.admission.is_fresh(id),
                _ => false,
            };

            // A gang that cannot give the worker back must be sure that no earlier one will need it.
            let gang = set
                .gang
                .map(|gang| gang.order(id))
                .filter(|it| !it.is_tentative());
            if is_ready && gang.is_some() {
                is_deferred = is_deferred
                    || gang.is_some_and(|it| self.gangs.may_need(store, &self.sets, it, worker));
                return !is_deferred;
            }
            is_ready
        });

        if is_deferred {
            self.deferred.push(worker);
        }
        choice
    }

    /// Puts a task of a published set in a worker's inbox.
    pub(super) fn assign<S: HostStore>(
        &mut self,
        rs: &Resources<'_, S>,
        task: TaskRef,
        worker: u32,
        slot: usize,
    ) -> Result<(), Refusal> {
        let set = &mut self.sets[task.set];
        let claim = set.claim(task.index).expect("its set is published");
        self.roster
            .assign(rs.store, (worker, slot), task, claim, rs.now)?;
        set.set_task_state(task.index, TaskState::Assigned);

        if let (Some(gang), Takers::Pool(_)) = (set.gang, &set.tasks()[task.index].takers) {
            self.gangs.on_pool_task_assigned(gang.order(task.set));
        }
        Ok(())
    }

    /// A set that does not queue starts only if all its workers are free. Returns them, with their slots.
    pub(super) fn free_workers_of(
        &mut self,
        store: &impl HostStore,
        set: SetId,
    ) -> Result<Vec<(u32, usize)>> {
        let mut workers = Vec::with_capacity(self.sets[set].tasks().len());
        for (index, spec) in self.sets[set].tasks().iter().enumerate() {
            let worker = spec.takers.ids()[0];
            let is_spoken_for = self.roster.set_aside_for(worker).is_some()
                || self
                    .board
                    .earliest_for(worker)
                    .is_some_and(|it| it < TaskRef { set, index });

            match self.roster.find(store, worker) {
                None => return Err(refused(store, spec, Refusal::Absent)),
                Some((_, inbox)) if inbox.is_old => return Err(too_old(spec, worker)),
                Some((_, inbox)) if inbox.is_busy || is_spoken_for => {
                    return Err(refused(store, spec, Refusal::Busy));
                }
                Some((slot, _)) => workers.push((worker, slot)),
            }
        }
        Ok(workers)
    }

    /// Has a task that no worker saw wait for another, at its old place in line.
    pub(super) fn requeue<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, task: TaskRef) {
        if self.queries[&self.sets[task.set].query].is_halted {
            return self.end_task(rs, task, skipped());
        }

        self.sets[task.set].set_task_state(task.index, TaskState::Queued);
        self.board.put_back(
            task,
            &self.sets.task(task).takers,
            self.precedence(task.set),
        );
        self.widen_if_stranded(rs.store, task);
        self.idle.insert(task.set);
    }

    /// Lets a queued task go to the workers that have failed it, if no other is there to take it.
    pub(super) fn widen_if_stranded(&mut self, store: &impl HostStore, task: TaskRef) {
        let takers = &self.sets.task(task).takers;
        let Some(widened) = takers.widened() else {
            return;
        };
        if self.roster.attendance(store, takers.ids().iter().copied()) == Attendance::Present {
            self.narrowed.insert(task);
            return;
        }

        self.board.remove(task);
        self.board
            .put_back(task, &widened, self.precedence(task.set));
        self.sets[task.set].set_takers(task.index, widened);
    }
}

fn too_old(task: &HostTask, worker: u32) -> Error {
    let error = error!(
        WrongVersion,
        "worker {worker} runs plancast 0.1, and its writer {}; run one release in every process",
        env!("CARGO_PKG_VERSION")
    );
    error.about(task.name(Some(worker)))
}
