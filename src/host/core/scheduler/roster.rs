//! The workers: which slot each is in, and which task it has or is kept for.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::board::TaskRef;
use crate::Result;
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::store::{Assignment, Collected, EntryRef, HostStore, InboxState, Refusal};

/// A worker that leaves a task untaken for this long counts as stalled. Waking takes microseconds,
/// and a busy machine's scheduler tens of milliseconds. A mistake only moves one task.
const PATIENCE: Duration = Duration::from_millis(100);

/// A task in an inbox.
#[derive(Debug)]
pub(super) struct Assigned {
    assignment: Assignment,
    pub(super) worker: u32,
    /// `None` once its query has ended. It stays until the worker has let go of the inbox.
    pub(super) task: Option<TaskRef>,
    /// When the worker should have taken it. `None` once it has been seen to.
    pub(super) due: Option<Instant>,
    /// It has ended with an outcome that is leaving in parts, which have taken this much so far.
    pub(super) is_long: bool,
    pub(super) taken_bytes: u64,
}

/// Whether any of a task's takers can be expected to take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attendance {
    Present,
    /// All that have an inbox open are stalled.
    Stalled,
    Absent,
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    /// A cache of the store's inboxes. Nothing rings when a worker comes or goes, so every answer is
    /// checked, and a miss reads all the slots, once in a pass at most.
    slots: FxHashMap<u32, usize>,
    is_fresh: bool,
    /// No more than the store has slots, so it can be searched.
    assigned: Vec<Assigned>,
    long_outcomes: usize,
    unwoken: Vec<Assignment>,
    set_aside: FxHashMap<u32, TaskRef>,
    /// The workers that have yet to answer a probe, and when they should have.
    probed: FxHashMap<u32, Option<Instant>>,
    /// How often each worker has been found stalled since it last ended a task. Each time doubles
    /// the patience, so that one which looks at its inbox only now and then still gets work.
    stalls: FxHashMap<u32, u32>,
}

impl Roster {
    /// Lets the next miss read the slots again.
    pub(super) fn begin_pass(&mut self) {
        self.is_fresh = false;
    }

    /// Reads the slots, and returns each worker with its own.
    pub(super) fn refresh(&mut self, store: &impl HostStore) -> Vec<(u32, usize)> {
        let workers = store.workers();
        self.slots.clear();
        self.slots.extend(workers.iter().copied());
        self.stalls
            .retain(|worker, _| self.slots.contains_key(worker));
        self.is_fresh = true;
        workers
    }

    /// The slot and the state of a worker's inbox, or `None` if it has none open.
    pub(super) fn find(
        &mut self,
        store: &impl HostStore,
        worker: u32,
    ) -> Option<(usize, InboxState)> {
        let found = self.check(store, worker);
        if found.is_some() || self.is_fresh {
            return found;
        }

        self.refresh(store);
        self.check(store, worker)
    }

    fn check(&self, store: &impl HostStore, worker: u32) -> Option<(usize, InboxState)> {
        let slot = *self.slots.get(&worker)?;
        Some((slot, store.inbox(slot, worker)?))
    }

    pub(super) fn attendance(
        &mut self,
        store: &impl HostStore,
        workers: impl IntoIterator<Item = u32>,
    ) -> Attendance {
        let mut attendance = Attendance::Absent;
        for worker in workers {
            match self.find(store, worker) {
                Some((_, inbox)) if inbox.is_stalled && !self.is_probed(worker) => {
                    attendance = Attendance::Stalled;
                }
                Some(_) => return Attendance::Present,
                None => {}
            }
        }
        attendance
    }

    pub(super) fn set_aside(&mut self, worker: u32, task: TaskRef) {
        self.set_aside.insert(worker, task);
    }

    pub(super) fn release(&mut self, worker: u32) {
        self.set_aside.remove(&worker);
    }

    /// The task that `worker` is kept free for.
    pub(super) fn set_aside_for(&self, worker: u32) -> Option<TaskRef> {
        self.set_aside.get(&worker).copied()
    }

    /// Asks a free worker for a sign of life.
    pub(super) fn probe(
        &mut self,
        store: &impl HostStore,
        (worker, slot): (u32, usize),
        now: Instant,
    ) {
        store.probe(slot);
        self.probed.insert(worker, self.due(worker, now));
    }

    pub(super) fn is_probed(&self, worker: u32) -> bool {
        self.probed.contains_key(&worker)
    }

    pub(super) fn has_probes(&self) -> bool {
        !self.probed.is_empty()
    }

    /// Ends the probes that have been answered or are overdue. Returns their workers in ascending
    /// order, each with whether it has answered.
    pub(super) fn end_probes(&mut self, store: &impl HostStore, now: Instant) -> Vec<(u32, bool)> {
        let mut ended = Vec::new();
        for (&worker, due) in &self.probed {
            match self.check(store, worker) {
                Some((_, inbox)) if !inbox.is_stalled => ended.push((worker, true)),
                Some(_) if due.is_none_or(|due| now < due) => {}
                _ => ended.push((worker, false)),
            }
        }

        ended.sort_unstable();
        for &(worker, has_answered) in &ended {
            self.probed.remove(&worker);
            if !has_answered {
                self.note_stall(worker);
            }
        }
        ended
    }

    /// When `worker` should have looked at its inbox, if it is woken now.
    fn due(&self, worker: u32, now: Instant) -> Option<Instant> {
        let stalls = self.stalls.get(&worker).copied().unwrap_or(0);
        now.checked_add(PATIENCE.saturating_mul(2_u32.saturating_pow(stalls)))
    }

    fn note_stall(&mut self, worker: u32) {
        tracing::info!(
            worker,
            "a worker does not look at its inbox; it may be stopped"
        );
        *self.stalls.entry(worker).or_default() += 1;
    }

    pub(super) fn assigned(&self) -> &[Assigned] {
        &self.assigned
    }

    pub(super) fn has_long_outcomes(&self) -> bool {
        self.long_outcomes != 0
    }

    pub(super) fn assigned_mut(&mut self) -> &mut [Assigned] {
        &mut self.assigned
    }

    /// Puts a task in the inbox at `slot`. The worker may sleep on until [`Self::wake`].
    pub(super) fn assign(
        &mut self,
        store: &impl HostStore,
        (worker, slot): (u32, usize),
        task: TaskRef,
        (round, position): (EntryRef, u32),
        now: Instant,
    ) -> Result<(), Refusal> {
        let assignment = store.assign(slot, worker, round, position)?;
        let due = self.due(worker, now);

        self.unwoken.push(assignment);
        self.assigned.push(Assigned {
            assignment,
            worker,
            task: Some(task),
            due,
            is_long: false,
            taken_bytes: 0,
        });
        Ok(())
    }

    pub(super) fn wake(&mut self, store: &impl HostStore) {
        if !self.unwoken.is_empty() {
            store.wake(&self.unwoken);
            self.unwoken.clear();
        }
    }

    // These take a position among the assigned tasks. When that one goes, the last takes its place.

    /// Takes a task's ending out of its inbox, if it has one and no more than a part of it is left.
    pub(super) fn collect(
        &mut self,
        store: &impl HostStore,
        position: usize,
    ) -> Option<(Assigned, Collected)> {
        let assigned = &mut self.assigned[position];
        let collected = store.collect(&assigned.assignment, assigned.taken_bytes)?;
        if matches!(collected, Collected::Long) {
            self.long_outcomes += usize::from(!assigned.is_long);
            assigned.is_long = true;
            return None;
        }

        let assigned = self.assigned.swap_remove(position);
        self.long_outcomes -= usize::from(assigned.is_long);
        self.stalls.remove(&assigned.worker);
        Some((assigned, collected))
    }

    /// Takes the next part of a long outcome. It is empty if the task's query has ended.
    pub(super) fn take_part(&mut self, store: &impl HostStore, position: usize) -> Result<Vec<u8>> {
        let assigned = &mut self.assigned[position];
        let is_wanted = assigned.task.is_some();
        let part = store.take_part(&assigned.assignment, assigned.taken_bytes, is_wanted);
        assigned.taken_bytes += OUTCOME_PART_BYTES;
        part
    }

    /// Takes a task back if its worker has not taken it. If that is overdue, the worker is stalled.
    pub(super) fn withdraw(
        &mut self,
        store: &impl HostStore,
        position: usize,
        now: Instant,
    ) -> Option<Assigned> {
        let assigned = &self.assigned[position];
        let is_stalled = assigned.due.is_some_and(|due| due <= now);
        if !store.withdraw(&assigned.assignment, is_stalled) {
            return None;
        }

        if is_stalled {
            self.note_stall(assigned.worker);
        }
        Some(self.assigned.swap_remove(position))
    }

    /// Tells a running task to stop. Unless it does so `gracefully`, its ending will be dropped.
    pub(super) fn stop(&mut self, store: &impl HostStore, position: usize, gracefully: bool) {
        let assigned = &mut self.assigned[position];
        store.stop_task(&assigned.assignment, gracefully);
        if !gracefully {
            assigned.task = None;
        }
    }
}
