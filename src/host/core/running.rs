//! Publishing rounds, and handing their tasks to inboxes.
//!
//! A free worker is offered the first task in its lane. If that task is not in the store yet, its
//! batch gets in line for room, and the worker is offered it again once it has been published.

use super::parts::batch::TaskState;
use super::parts::ids::{QueryId, TaskRef, Turn};
use super::parts::query::{KeyedRound, Phase};
use super::room::{Obstacle, Urgency};
use super::state::{Assigned, HostCore};
use crate::error::error;
use crate::host::machine::{Machine, Room};
use crate::plan::{Tag, encode_round};
use crate::store::{Cause, EntryRef, Refusal, Request};
use crate::{Error, ErrorKind, Keep, Result};

/// One pass tries no more batches than this, so that others get their turn.
const TRIES_PER_PASS: usize = 256;

impl<M: Machine> HostCore<M> {
    /// Starts all that can start now.
    pub(super) fn advance(&mut self) {
        self.roster.begin_pass();
        self.admission.begin_pass(self.now);
        self.cancels.record_some(&mut self.machine, self.now);

        for tries in 0.. {
            while let Some(worker) = self.board.take_changed() {
                self.offer(worker);
            }
            // What this frees may be what the next in line needs.
            self.unpublish_idle();

            let Some(turn) = self.admission.next() else {
                break;
            };
            if !self.cancels.allows_publishing(self.now) {
                break;
            }
            if tries == TRIES_PER_PASS {
                self.is_step_due = true;
                break;
            }
            self.try_batch(turn);
        }

        self.machine.wake();
        self.feed_pullers();
    }

    /// Gives `worker` its next task if it is free, or else brings that nearer.
    fn offer(&mut self, worker: u32) {
        let Some(task) = self.board.first_for(worker) else {
            return;
        };
        let Some((slot, inbox)) = self.roster.find(&self.machine, worker) else {
            return;
        };
        if inbox.is_busy {
            return;
        }

        let batch = &self.batches[task.turn];
        if batch.tasks()[task.index].claim.is_none() {
            return self.admission.enter(task.turn);
        }
        // A worker that has just left, or been taken by another writer, is polled for.
        if self.assign(task, slot, worker).is_ok() {
            self.board.pop_for(worker);
        }
    }

    fn assign(&mut self, task: TaskRef, slot: usize, worker: u32) -> Result<(), Refusal> {
        let batch = &mut self.batches[task.turn];
        let claim = batch.tasks()[task.index].claim.expect("it is published");
        let assignment = self
            .machine
            .assign(slot, worker, claim.round, claim.position)?;

        batch.set_state(task.index, TaskState::Assigned);
        self.assigned.push(Assigned {
            assignment,
            worker,
            task: Some(task),
            is_reported: false,
        });
        Ok(())
    }

    /// Takes the rounds that only wait out of the store. They are published again when they can run.
    fn unpublish_idle(&mut self) {
        while let Some(turn) = self.maybe_idle.pop() {
            if !self.batches.contains(turn) {
                continue;
            }
            let batch = &self.batches[turn];
            if batch.assigned() != 0 || !batch.is_published() {
                continue;
            }

            let is_halted = self.queries[batch.query].phase == Phase::Halted;
            self.unpublish(turn, Cause::Consumed);
            if !is_halted {
                self.set_need(turn, Some(self.batches[turn].unpublished_len()));
            }
        }
    }

    /// Deals with the batch whose turn in the line for room it is.
    fn try_batch(&mut self, turn: Turn) {
        let id = self.batches[turn].query;
        let may_wait = self.queries[id].may_wait();
        let place = self.place_of(id, turn);

        if self.admission.is_behind(place, may_wait) {
            if place != turn {
                self.admission.block_ahead(turn);
            } else if may_wait {
                self.admission.block(turn);
            } else {
                self.admission.hold(turn);
            }
            return self.report_delay(id, true);
        }

        let lack = match self.publish(id, turn) {
            Ok(()) => return self.report_delay(id, false),
            Err(Obstacle::Lock) => return,
            Err(Obstacle::NotItsTurn(lack)) => lack,
            Err(Obstacle::Full(lack)) if self.queries[id].common.wait_for_space => lack,
            Err(Obstacle::Full(lack)) => {
                self.machine.count_refusal();
                return self.fail(id, &lack);
            }
            Err(Obstacle::Fatal(error)) => return self.fail(id, &error),
        };
        self.lack = lack.to_string();
        if place == turn {
            self.admission.block(turn);
        } else {
            self.admission.block_ahead(turn);
        }
        self.report_delay(id, true);
    }

    /// Publishes a batch's round, or else has it wait for its plan.
    fn publish(&mut self, id: QueryId, turn: Turn) -> Result<(), Obstacle> {
        let digest = self.queries[id].digest;
        let Some(plan) = self.obtain_plan(id, turn, Urgency::Now, false)? else {
            self.admission.leave(turn);
            self.plans.change(digest, |plan| plan.parked.insert(turn));
            return Ok(());
        };

        let is_queued = self.queries[id].common.queue;
        if !is_queued {
            self.check_workers(turn)?;
        }

        let round = match self.write_round(id, turn, plan) {
            // Someone cancelled the plan's entry under us, so it has to come again.
            Err(Obstacle::Fatal(error)) if error.kind() == ErrorKind::NotFound => {
                self.evict(digest);
                return Ok(());
            }
            written => written?,
        };
        tracing::debug!(parent: &self.queries[id].span, "published");

        let batch = &mut self.batches[turn];
        if !batch.is_published() {
            self.plans.change(digest, |plan| plan.pins += 1);
        }

        if let Some(keep) = &batch.readers {
            self.queries[id].keyed = Some(KeyedRound {
                entry: round,
                is_leased: keep.is_lease(),
            });
            self.remove_batch(turn, Cause::Consumed);

            // The readers may have moved to a new store, and nothing else would show it.
            self.machine.look_for_removal()?;
            self.report_published(id);
            return Ok(());
        }

        batch.on_published(round);
        self.set_need(turn, None);
        if is_queued {
            self.board.touch_batch(turn);
            self.maybe_idle.push(turn);
            return Ok(());
        }
        Ok(self.assign_all(turn)?)
    }

    fn write_round(
        &mut self,
        id: QueryId,
        turn: Turn,
        plan: EntryRef,
    ) -> Result<EntryRef, Obstacle> {
        let query = &self.queries[id];
        let batch = &self.batches[turn];

        // A cancel's reason goes under the query's own key, whichever key the round has.
        if let Some(verdict) = self.machine.verdict(query.key) {
            return Err(verdict.into());
        }
        let (key, keep) = match &batch.readers {
            Some(keep) => (query.key, keep.clone()),
            None => (
                query.key.for_group(query.rounds_published),
                Keep::tasks(batch.unpublished().count() as u32),
            ),
        };

        // The length is known without encoding, which a batch that must wait would do in vain.
        let len = batch.need.expect("it is in line for room") as usize;
        let mut request = Request::new(key, len, Tag::ROUND, &keep);
        request.plan = Some(plan);
        let mut room = self.reserve(id, turn, request, Urgency::Now)?;

        let query = &mut self.queries[id];
        let batch = &self.batches[turn];
        if batch.readers.is_none() {
            query.rounds_published += 1;
        }
        let tasks: Vec<_> = batch.unpublished().collect();
        let round = encode_round(query.shared_sections(&batch.locations), &tasks)?;

        // The overflow gets its memory only now, and another process may have taken that.
        let target = room.unfilled(len).map_err(|error| match error.kind() {
            ErrorKind::Full => Obstacle::Full(error),
            _ => Obstacle::Fatal(error),
        })?;
        let (content, padding) = target.split_at_mut(round.len());
        content.copy_from_slice(&round);
        padding.fill(0);
        room.advance(len);
        Ok(self.machine.commit(room)?)
    }

    /// A round that does not queue starts only if all its workers are free.
    fn check_workers(&mut self, turn: Turn) -> Result<()> {
        for index in 0..self.batches[turn].tasks().len() {
            let task = TaskRef { turn, index };
            let worker = self.batches[turn].tasks()[index].spec.worker;

            let Some((_, inbox)) = self.roster.find(&self.machine, worker) else {
                return Err(self.refusal(task, Refusal::Absent));
            };
            let is_spoken_for = self
                .board
                .first_for(worker)
                .is_some_and(|first| first < task);
            if inbox.is_busy || is_spoken_for {
                return Err(self.refusal(task, Refusal::Busy));
            }
        }
        Ok(())
    }

    fn assign_all(&mut self, turn: Turn) -> Result<()> {
        for index in 0..self.batches[turn].tasks().len() {
            let task = TaskRef { turn, index };
            let worker = self.batches[turn].tasks()[index].spec.worker;

            let assigned = match self.roster.find(&self.machine, worker) {
                Some((slot, _)) => self.assign(task, slot, worker),
                None => Err(Refusal::Absent),
            };
            if let Err(refusal) = assigned {
                return Err(self.refusal(task, refusal));
            }
        }
        Ok(())
    }

    fn refusal(&self, task: TaskRef, refusal: Refusal) -> Error {
        // Workers that seem absent may have moved to a new store.
        if let Err(removed) = self.machine.look_for_removal() {
            return removed;
        }

        let task = &self.batches[task.turn].tasks()[task.index];
        let state = match refusal {
            Refusal::Absent => "has no inbox open",
            Refusal::Busy => "is busy with another task",
        };
        let error = error!(
            Busy,
            "worker {} {state}, so stage {} cannot start; have the round queue its tasks to wait \
             for it",
            task.spec.worker,
            task.spec.stage
        );
        error.about(task.name(Some(task.spec.worker)))
    }
}
