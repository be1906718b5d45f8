//! The writer's side of the inbox protocol.

use std::collections::HashMap;

use super::*;
use crate::store::layout::load_bytes;

/// A task in an inbox. The inbox is this writer's until it has collected or withdrawn it.
#[derive(Debug)]
pub(crate) struct Assignment {
    slot: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Absent,
    Busy,
}

pub(crate) enum Collected {
    Outcome(Result<Vec<u8>>),
    WorkerGone,
}

impl Attachment {
    /// Gives `worker` the task at `position` of a round. `directory` remembers workers' slots.
    pub(crate) fn assign(
        &self,
        directory: &mut HashMap<u32, usize>,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> std::result::Result<Assignment, Refusal> {
        let segment = &*self.segment;
        let is_there = |slot: &usize| segment.worker_in(*slot).is_some_and(|(id, _)| id == worker);
        if !directory.get(&worker).is_some_and(is_there) {
            directory.clear();
            directory.extend(
                segment
                    .used_slots()
                    .filter_map(|slot| Some((segment.worker_in(slot)?.0, slot))),
            );
        }
        let slot = *directory.get(&worker).ok_or(Refusal::Absent)?;
        self.assign_in_slot(slot, worker, round, position)
    }

    /// Gives `worker` the task at `position` of a round, if it is still in `slot`.
    pub(in crate::store) fn assign_in_slot(
        &self,
        slot: usize,
        worker: u32,
        round: EntryRef,
        position: u32,
    ) -> std::result::Result<Assignment, Refusal> {
        let segment = &*self.segment;
        let is_there = || segment.worker_in(slot).is_some_and(|(id, _)| id == worker);
        // The sequence in the word makes the swap fail if the slot has changed hands.
        let before = segment.change_inbox(slot, |word| {
            (word & PHASE == IDLE && is_there())
                .then(|| word.wrapping_add(SEQUENCE_ONE) | (self.slot as u64) << 8 | FILLING)
        });
        match before {
            Some(_) => {}
            None if is_there() => return Err(Refusal::Busy),
            None => return Err(Refusal::Absent),
        }
        crash_point!("inbox.filling");
        // Relaxed: published by ASSIGNED.
        let inbox = &segment.inboxes[slot];
        inbox.entry.store(round.index as u32, Relaxed);
        inbox.generation.store(round.generation, Relaxed);
        inbox.position.store(position, Relaxed);
        inbox.outcome_len.store(0, Relaxed);
        crash_point!("inbox.filled");
        // If the worker has left meanwhile, the task is lost as if it had left a moment later.
        segment.change_inbox(slot, |word| {
            Some(with_phase(
                word,
                if word & OPEN == 0 { LOST } else { ASSIGNED },
            ))
        });
        crash_point!("inbox.assigned");
        Ok(Assignment { slot })
    }

    /// Wakes the workers that have just been given these tasks.
    pub(crate) fn wake_assigned<'a>(&self, assignments: impl IntoIterator<Item = &'a Assignment>) {
        let mut slots: Vec<_> = assignments
            .into_iter()
            .map(|assignment| assignment.slot)
            .collect();
        slots.sort_unstable();
        self.segment.wake_workers(slots);
    }

    /// Arms the doorbell for the next failure, or for this many more successes. Look afterwards.
    pub(crate) fn await_outcomes(&self, quorum: usize) {
        // Relaxed: ordered by the fence in `arm`.
        self.segment.slots[self.slot]
            .quorum
            .store(quorum as u32, Relaxed);
        crash_point!("quorum.set");
        self.arm(None);
    }

    /// Takes the task's ending, if it has one, and frees the inbox.
    pub(crate) fn collect(&self, assignment: &Assignment, max_bytes: u64) -> Option<Collected> {
        let (segment, slot) = (&*self.segment, assignment.slot);
        let word = segment.inbox_word(slot);
        let collected = match word & PHASE {
            ASSIGNED | RUNNING => return None,
            DONE => Collected::Outcome(self.read_outcome(slot, max_bytes)),
            _ => Collected::WorkerGone,
        };
        segment.discard_outcome(slot, word);
        segment.change_inbox(slot, |word| Some(idle(word)));
        crash_point!("inbox.collected");
        Some(collected)
    }

    fn read_outcome(&self, slot: usize, max_bytes: u64) -> Result<Vec<u8>> {
        // Relaxed: published by DONE.
        let inbox = &self.segment.inboxes[slot];
        let (offset, len) = (
            inbox.outcome_offset.load(Relaxed),
            inbox.outcome_len.load(Relaxed),
        );
        if len <= INLINE_OUTCOME_BYTES as u64 {
            return Ok(load_bytes(inbox.outcome.as_flattened(), len));
        }
        if len > max_bytes {
            return Err(error!(
                TooLarge,
                "an outcome of {len} bytes is over the limit of {max_bytes}"
            ));
        }
        let mut outcome = vec![0; len as usize];
        self.segment
            .file
            .read_exact_at(&mut outcome, offset)
            .map_err(|e| Error::os("read an outcome", e))?;
        Ok(outcome)
    }

    /// Withdraws the task if the worker has not started it, and returns true; that frees the
    /// inbox. Otherwise tells the worker to stop, and the ending is still to be collected.
    pub(crate) fn stop_task(&self, assignment: &Assignment, gracefully: bool) -> bool {
        let before = self
            .segment
            .change_inbox(assignment.slot, |word| match word & PHASE {
                ASSIGNED => Some(idle(word)),
                RUNNING => Some(word | if gracefully { FINISH } else { CANCEL }),
                _ => None,
            });
        crash_point!("inbox.stopped");
        self.segment.wake_worker(assignment.slot);
        before.is_some_and(|word| word & PHASE == ASSIGNED)
    }
}
