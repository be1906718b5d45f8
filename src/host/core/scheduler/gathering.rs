//! Tentative gangs gather their workers, as [`gangs`] describes.

use super::board::{Takers, TaskRef};
use super::gangs::{self, GangOrder, GangState, HostGang};
use super::roster::Attendance;
use super::task_set::TaskState;
use super::{Event, Resources, Scheduler};
use crate::Result;
use crate::error::error;
use crate::host::core::needs::SetId;
use crate::host::core::queries::QueryId;
use crate::store::HostStore;

impl Scheduler {
    pub(super) fn set_aside<S: HostStore>(
        &mut self,
        rs: &Resources<'_, S>,
        task: TaskRef,
        worker: u32,
        slot: usize,
    ) {
        if matches!(self.sets.task(task).takers, Takers::Pool(_)) {
            self.roster.probe(rs.store, (worker, slot), rs.now);
        }
        self.roster.set_aside(worker, task);
        self.sets[task.set].set_task_state(task.index, TaskState::SetAside(worker));
        if self.sets[task.set].queued() == 0 {
            self.gathered.insert(task.set);
        }
    }

    /// Deals with the probes that are over. Returns whether there were any.
    pub(super) fn collect_probes<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) -> bool {
        let ended = self.roster.end_probes(rs.store, rs.now);
        for &(worker, has_answered) in &ended {
            // Its gang may have let it go meanwhile, and it could not be offered anything else.
            self.board.touch_worker(worker);
            let Some(task) = self.roster.set_aside_for(worker) else {
                continue;
            };

            if has_answered || self.is_irreplaceable(rs.store, task, worker) {
                self.gathered.insert(task.set);
            } else {
                self.roster.release(worker);
                self.requeue(rs, task);
            }
        }
        !ended.is_empty()
    }

    /// Whether a gang must wait for a stalled worker, as it would if that were named for the task.
    /// Its engine may be waiting in another inbox first, for a task of this very gang.
    fn is_irreplaceable(&mut self, store: &impl HostStore, task: TaskRef, worker: u32) -> bool {
        let is_spare = |other: &u32| {
            self.roster
                .set_aside_for(*other)
                .is_none_or(|it| it.set != task.set)
        };
        let spare = Vec::from_iter(
            self.sets
                .task(task)
                .takers
                .ids()
                .iter()
                .copied()
                .filter(is_spare),
        );
        self.roster.find(store, worker).is_some()
            && self.roster.attendance(store, spare) != Attendance::Present
    }

    /// The tasks of a set for which workers are set aside, and those workers.
    pub(super) fn set_aside_of(&self, set: SetId) -> Vec<(TaskRef, u32)> {
        let set_aside = self.sets[set]
            .task_states()
            .filter_map(|(index, state)| match state {
                TaskState::SetAside(worker) => Some((TaskRef { set, index }, worker)),
                _ => None,
            });
        set_aside.collect()
    }

    pub(super) fn promise_if_gathered(&mut self, id: SetId) {
        // It may have been halted, or lost a worker, since it was noted.
        if self.sets.get(id).is_some_and(|set| set.queued() == 0)
            && !self
                .set_aside_of(id)
                .iter()
                .any(|(_, worker)| self.roster.is_probed(*worker))
            && let query = self.sets[id].query
            && let Some(gang) = &mut self.sets[id].gang
            && let GangState::Gathering(rank) = gang.state
        {
            gang.state = GangState::Promised(rank);
            self.events.push_back((query, Event::SetAside(gang.number)));
        }
    }

    /// Gets a set-aside worker back if an earlier gang wants it.
    pub(super) fn settle_contest<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, worker: u32) {
        if let Some(task) = self.roster.set_aside_for(worker)
            && let Some(first) = self.board.first_gang_for(worker)
            && Some(first) < self.gang_order(task.set)
        {
            self.take_back(rs, task, worker);
        }
    }

    /// Leaves the tentative gangs behind the first one idle, so that their rounds can be taken out.
    pub(super) fn take_back_from_later_gangs<S: HostStore>(&mut self, rs: &mut Resources<'_, S>) {
        let Some(first) = self.gangs.first_overtaken(&self.sets) else {
            return;
        };
        for set in self.gangs.tentative_after(first) {
            if self.sets[set].holding() != 0 {
                for (task, worker) in self.set_aside_of(set) {
                    self.take_back(rs, task, worker);
                }
            }
        }
    }

    /// Frees a set-aside worker or, if the coordinator counts on it, asks for it.
    fn take_back<S: HostStore>(&mut self, rs: &mut Resources<'_, S>, task: TaskRef, worker: u32) {
        let set = &mut self.sets[task.set];
        let gang = set
            .gang
            .as_mut()
            .expect("only a gang has workers set aside");
        match gang.state {
            GangState::Gathering(_) => {
                self.roster.release(worker);
                self.requeue(rs, task);
                self.board.touch_worker(worker);
            }
            GangState::Promised(rank) => {
                gang.state = GangState::Recalled(rank);
                self.events
                    .push_back((set.query, Event::Recall(gang.number)));
            }
            _ => {}
        }
    }

    /// The set and the rank of a gang that has been promised to its coordinator.
    fn find_promised(&self, id: QueryId, number: u32) -> Result<(SetId, gangs::Rank)> {
        let promised = self.queries[&id].sets.iter().find_map(|&set| {
            match self.sets[set]
                .gang
                .filter(|gang| gang.number == number)?
                .state
            {
                GangState::Promised(rank) | GangState::Recalled(rank) => Some((set, rank)),
                _ => None,
            }
        });
        promised.ok_or_else(|| {
            error!(
                Protocol,
                "the coordinator answered for a gang that was not set aside"
            )
        })
    }

    /// Starts a gang's tasks on the workers that were set aside. Its query must not be halted.
    pub(crate) fn on_go<S: HostStore>(
        &mut self,
        rs: &mut Resources<'_, S>,
        id: QueryId,
        number: u32,
    ) -> Result<()> {
        let (set, rank) = self.find_promised(id, number)?;
        let state = GangState::Begun(rank);
        self.sets[set].gang = Some(HostGang { number, state });
        self.gangs.remove(GangOrder::Tentative(rank, set));
        self.gangs.insert(GangOrder::Begun(rank, set));

        self.roster.begin_pass();
        for (task, worker) in self.set_aside_of(set) {
            self.roster.release(worker);
            let found = self
                .roster
                .find(rs.store, worker)
                .filter(|(_, inbox)| !inbox.is_old);
            let is_assigned =
                found.is_some_and(|(slot, _)| self.assign(rs, task, worker, slot).is_ok());

            // The worker has left meanwhile, so the task waits for its successor or another of its pool.
            if !is_assigned {
                self.requeue(rs, task);
            }
        }
        self.roster.wake(rs.store);
        Ok(())
    }

    /// Makes what a gang holds free to take. Its query must not be halted.
    pub(crate) fn on_yield(&mut self, id: QueryId, number: u32) -> Result<()> {
        let (set, rank) = self.find_promised(id, number)?;
        let state = GangState::Gathering(rank);
        self.sets[set].gang = Some(HostGang { number, state });

        // If nobody wants its workers any more, the next pass promises them again.
        for (_, worker) in self.set_aside_of(set) {
            self.board.touch_worker(worker);
        }
        self.gathered.insert(set);
        Ok(())
    }
}
