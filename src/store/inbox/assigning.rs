//! The writer's side of the inbox protocol.

use super::{MAX_TRAILER_BYTES, OUTCOME_PART_BYTES};
use crate::Result;
use crate::error::error;
use crate::store::attachment::Attachment;
use crate::store::format::{InboxWord, Phase, SlotWord};
use crate::store::parts::EntryRef;
use crate::sys::map::HUGE_PAGE_BYTES;

/// A task in an inbox. The inbox is this writer's until it has collected or withdrawn it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub(crate) slot: usize,
}

/// An open inbox.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InboxState {
    pub(crate) is_busy: bool,
    /// Its worker left a task untaken for long, or was probed, and has not looked at the inbox since.
    pub(crate) is_stalled: bool,
    /// Its worker is of release 0.1, which can attach to the store but not read today's rounds.
    pub(crate) is_old: bool,
}

/// Why a worker cannot be given a task now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Absent,
    Busy,
}

/// How a task has ended.
pub(crate) enum Collected {
    /// What was left of its outcome.
    Outcome(Result<Vec<u8>>),
    /// More than one part of its outcome is left, so the inbox is not free yet.
    Long,
    WorkerGone,
}

/// A writer, as the inboxes see it.
#[derive(Clone, Copy)]
pub(crate) struct Assigner<'a>(pub(in crate::store) &'a Attachment);

impl Assigner<'_> {
    /// `None` unless `worker` is in `slot`.
    pub(crate) fn inbox(self, slot: usize, worker: u32) -> Option<InboxState> {
        let store = &self.0.store;
        let (found, is_busy) = store.inboxes.worker_in(slot)?;

        // The slot was attached before the inbox was opened, so its flags are this worker's.
        let is_old = !store.slots.word(slot).has(SlotWord::CURRENT_WORKER);
        (found == worker).then_some(InboxState {
            is_busy,
            is_stalled: store.inboxes.word(slot).has(InboxWord::STALLED),
            is_old,
        })
    }

    /// Gives `worker` the task at `position` of a round, if it is still in `slot`.
    pub(crate) fn assign(
        self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> Result<Assignment, Refusal> {
        let inboxes = &self.0.store.inboxes;
        if inboxes.assign(slot, worker, self.0.slot(), round, position) {
            Ok(Assignment { slot })
        } else if inboxes.has_worker(slot, worker) {
            Err(Refusal::Busy)
        } else {
            Err(Refusal::Absent)
        }
    }

    /// Wakes the workers that have just been given these tasks.
    pub(crate) fn wake<'a>(self, assignments: impl IntoIterator<Item = &'a Assignment>) {
        let mut slots = Vec::from_iter(assignments.into_iter().map(|assignment| assignment.slot));
        slots.sort_unstable();
        self.0.store.wake_workers(&slots);
    }

    /// Arms the doorbell for the next failure, or for this many more successes. Look afterwards.
    pub(crate) fn await_outcomes(self, quorum: usize) {
        self.0.store.slots.set_quorum(self.0.slot(), quorum as u32);
        self.0.arm(None);
    }

    /// Takes the task's ending, if it has one, and frees the inbox. Parts have `taken` that many bytes.
    pub(crate) fn collect(self, assignment: &Assignment, taken: u64) -> Option<Collected> {
        let store = &self.0.store;
        let word = store.inboxes.word(assignment.slot);
        let collected = match word.phase() {
            Phase::Assigned | Phase::Running => return None,
            Phase::Done => {
                let len = store.inboxes.outcome_len(assignment.slot);
                let limit = store
                    .geometry
                    .limits
                    .max_plan
                    .saturating_add(MAX_TRAILER_BYTES);
                Collected::Outcome(if len > limit {
                    Err(error!(
                        TooLarge,
                        "an outcome of {len} bytes is over the limit of {limit}"
                    ))
                } else if len.saturating_sub(taken) > OUTCOME_PART_BYTES {
                    return Some(Collected::Long);
                } else {
                    store
                        .inboxes
                        .read_outcome(assignment.slot, taken.min(len)..len)
                })
            }
            Phase::Idle | Phase::Filling | Phase::Lost => Collected::WorkerGone,
        };
        store.inboxes.release(assignment.slot, word);
        Some(collected)
    }

    /// Takes the next part of a [long](Collected::Long) outcome. It is empty unless it `is_wanted`.
    pub(crate) fn take_part(
        self,
        assignment: &Assignment,
        taken: u64,
        is_wanted: bool,
    ) -> Result<Vec<u8>> {
        let inboxes = &self.0.store.inboxes;
        let end = taken + OUTCOME_PART_BYTES;
        let part = match is_wanted {
            true => inboxes.read_outcome(assignment.slot, taken..end),
            false => Ok(Vec::new()),
        };

        // Its memory goes back as it is read, since all at once would take the writer too long.
        let huge_page = HUGE_PAGE_BYTES as u64;
        if end.is_multiple_of(huge_page) {
            inboxes.punch_outcome(assignment.slot, end - huge_page..end);
        }
        part
    }

    /// Takes the task back if the worker has not started it, and returns true; that frees the inbox.
    pub(crate) fn withdraw(self, assignment: &Assignment, is_stalled: bool) -> bool {
        let doubter = is_stalled.then(|| self.0.slot());
        self.0
            .store
            .inboxes
            .reset(assignment.slot, Phase::Assigned, doubter)
    }

    /// Marks the idle worker in `slot` as stalled, and wakes it to show otherwise.
    pub(crate) fn probe(self, slot: usize) {
        let store = &self.0.store;
        store.inboxes.reset(slot, Phase::Idle, Some(self.0.slot()));
        store.wake_workers(&[slot]);
    }

    /// Tells the worker of a running task to stop. The ending is still to be collected.
    pub(crate) fn stop(self, assignment: &Assignment, gracefully: bool) {
        let store = &self.0.store;
        let flag = if gracefully {
            InboxWord::FINISH
        } else {
            InboxWord::CANCEL
        };
        store.inboxes.stop(assignment.slot, flag);
        store.wake_workers(&[assignment.slot]);
    }
}
