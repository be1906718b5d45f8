//! The inbox protocol. An inbox holds one task and then its outcome, so there is no shared queue
//! for a death to wedge.
//!
//! ```text
//!        writer      writer       worker      worker     writer
//! IDLE ─▶ FILLING ─▶ ASSIGNED ─▶ RUNNING ─▶ DONE ─▶ IDLE
//!                        └───────────┴─────▶ LOST ─▶ IDLE      (the worker died or left)
//! ```
//!
//! Each step is one compare-and-swap, so a task is delivered at most once. An outcome outlives its
//! worker: the slot is not reused until the inbox is IDLE. If the writer goes, its reaper resets
//! the inbox, or marks a running task as cancelled and orphaned, for the worker to reset.

use std::num::NonZeroU32;
#[cfg(feature = "dispatch")]
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::entries::EntryRef;
use super::file::StoreFile;
use super::tail::{Extent, Padding, Tail};
use crate::store::format::{
    INLINE_OUTCOME_BYTES, Inbox, InboxWord, Phase, Signal, WAKE_GROUP_SIZE, WakeGroup, store_bytes,
};
use crate::sys::crash_point;
use crate::sys::records::Records;
use crate::sys::sync::{AcqRel, Acquire, Relaxed, Release, fence};
use crate::{Error, Result};

/// The most by which one worker can take the overflow past its limit. It is a huge page.
const BACKING_STEP_BYTES: usize = crate::sys::map::HUGE_PAGE_BYTES;

/// An inbox for each slot.
pub(crate) struct Inboxes {
    records: Records<Inbox>,
    tail: Tail,
    file: StoreFile,
}

/// What anyone does.
impl Inboxes {
    pub(crate) fn new(records: Records<Inbox>, tail: Tail, file: StoreFile) -> Self {
        Self {
            records,
            tail,
            file,
        }
    }

    #[inline]
    pub(crate) fn word(&self, slot: usize) -> InboxWord {
        InboxWord(self.records[slot].word.load(Acquire)) // Pairs with the release in `swap_word`.
    }

    /// Release: publishes the id, the task or the outcome. Acquire: pairs with the same from the
    /// other side.
    #[inline]
    fn swap_word(&self, slot: usize, old: InboxWord, new: InboxWord) -> bool {
        let word = &self.records[slot].word;
        word.compare_exchange(old.0, new.0, AcqRel, Acquire).is_ok()
    }

    /// Returns the word before, if `next` gave one to replace it.
    #[inline]
    fn change_word(
        &self,
        slot: usize,
        next: impl Fn(InboxWord) -> Option<InboxWord>,
    ) -> Option<InboxWord> {
        loop {
            let word = self.word(slot);
            if self.swap_word(slot, word, next(word)?) {
                return Some(word);
            }
        }
    }

    /// Whether it has neither a worker nor a task.
    pub(crate) fn is_vacant(&self, slot: usize) -> bool {
        let word = self.word(slot);
        word.phase() == Phase::Idle && !word.has(InboxWord::OPEN)
    }

    /// The id of the worker in `slot`, and whether it is busy.
    pub(crate) fn worker_in(&self, slot: usize) -> Option<(u32, bool)> {
        let word = self.word(slot);
        if !word.has(InboxWord::OPEN) {
            return None;
        }
        let id = self.records[slot].worker.load(Relaxed); // Written before the OPEN just acquired.
        Some((id, word.phase() != Phase::Idle))
    }

    pub(crate) fn has_worker(&self, slot: usize, id: u32) -> bool {
        self.worker_in(slot).is_some_and(|(found, _)| found == id)
    }

    /// Where the worker in `slot` announces its sleep.
    #[inline]
    pub(crate) fn signal(&self, slot: usize) -> &Signal {
        &self.records[slot].signal
    }

    /// Where the worker in `slot` sleeps.
    #[inline]
    pub(crate) fn wake_group(&self, slot: usize) -> &WakeGroup {
        &self.records[slot - slot % WAKE_GROUP_SIZE].wake_group
    }

    /// Wakes those of these workers that sleep, with a system call for each run in one wake group.
    pub(crate) fn wake(&self, slots: &[usize]) {
        for run in slots.chunk_by(|a, b| a / WAKE_GROUP_SIZE == b / WAKE_GROUP_SIZE) {
            let mut members = 0;
            for &slot in run {
                if self.signal(slot).take_sleepers() {
                    members |= 1 << (slot % WAKE_GROUP_SIZE);
                }
            }
            if let Some(members) = NonZeroU32::new(members) {
                self.wake_group(run[0]).wake(members);
            }
        }
    }

    /// Where the outcome of the task that `word` belongs to is, if that is in the tail.
    pub(crate) fn long_outcome(&self, slot: usize, word: InboxWord) -> Option<(Extent, Padding)> {
        let inbox = &self.records[slot];
        let len = inbox.outcome_len.load(Acquire); // Pairs with the releases in `write_outcome`.
        if len <= INLINE_OUTCOME_BYTES as u64 {
            return None;
        }
        let offset = inbox.outcome_offset.load(Relaxed);
        let padding = Padding(inbox.outcome_padding.load(Relaxed));

        fence(Acquire); // Pairs with those releases too: a later task's values show a later sequence.
        let is_same_task = self.word(slot).sequence() == word.sequence();
        is_same_task.then_some((Extent { offset, len }, padding))
    }

    fn discard_outcome(&self, slot: usize, word: InboxWord) {
        if let Some((extent, padding)) = self.long_outcome(slot, word) {
            self.tail
                .punch_recorded(self.tail.range_of(extent, padding), || {
                    let now = self.word(slot);
                    now.sequence() == word.sequence() && now.phase() != Phase::Idle
                });
        }
    }

    /// Records that the worker in `slot` is gone. The caller is that worker or its reaper. Returns
    /// the slot of the writer that has to hear of it, if it had a task.
    pub(crate) fn shut(&self, slot: usize) -> Option<usize> {
        let word = self.word(slot);
        if word.phase() == Phase::Running {
            self.discard_outcome(slot, word);
        }

        let before = self.change_word(slot, |word| {
            let next = match word.phase() {
                _ if !word.has(InboxWord::OPEN) => return None,
                Phase::Running if word.has(InboxWord::ORPHAN) => word.without_task(),
                Phase::Assigned | Phase::Running => word.with_phase(Phase::Lost),
                _ => word,
            };
            Some(next.without_flags(InboxWord::OPEN | InboxWord::STALLED))
        })?;
        crash_point!("inbox.shut");

        let had_task = before.phase() != Phase::Idle;
        had_task.then_some(before.writer())
    }

    /// Ends the task in `slot` if it belongs to `writer`, which is gone. Returns whether it did.
    pub(crate) fn orphan_task(&self, slot: usize, writer: usize) -> bool {
        loop {
            let word = self.word(slot);
            if word.phase() == Phase::Idle || word.writer() != writer || word.has(InboxWord::ORPHAN)
            {
                return false;
            }

            if word.phase() == Phase::Done {
                self.discard_outcome(slot, word);
            }
            let next = match word.phase() {
                Phase::Running => word.with_flags(InboxWord::CANCEL | InboxWord::ORPHAN),
                _ => word.without_task(),
            };
            if self.swap_word(slot, word, next) {
                crash_point!("inbox.orphaned");
                return true;
            }
        }
    }
}

/// What the worker in `slot` does.
impl Inboxes {
    pub(crate) fn open(&self, slot: usize, id: u32) {
        self.records[slot].worker.store(id, Relaxed); // Published by OPEN.
        crash_point!("inbox.named");
        self.change_word(slot, |word| Some(word.next_opening()));
        crash_point!("inbox.opened");
    }

    /// Starts the assigned task, if there is one. Gives its round, and its position there.
    #[inline(always)]
    pub(crate) fn start(&self, slot: usize) -> Option<(EntryRef, u32)> {
        self.change_word(slot, |word| {
            (word.phase() == Phase::Assigned).then_some(word.with_phase(Phase::Running))
        })?;
        crash_point!("inbox.running");

        // Relaxed: published by ASSIGNED, and stable until the inbox is IDLE again.
        let inbox = &self.records[slot];
        let round = EntryRef {
            index: inbox.entry.load(Relaxed) as usize,
            generation: inbox.generation.load(Relaxed),
        };
        Some((round, inbox.position.load(Relaxed)))
    }

    /// Shows that the worker is not stalled. Returns the slot of the writer that thought so, if any.
    #[inline]
    pub(crate) fn stir(&self, slot: usize) -> Option<usize> {
        let before = self.change_word(slot, |word| {
            word.has(InboxWord::STALLED).then(|| word.without_task())
        });
        crash_point!("inbox.stirred");
        before.map(InboxWord::writer)
    }

    /// Ends the running task with the outcome that `data` and `trailer` make up, and returns its
    /// writer's slot. After an error the task is still running.
    #[inline]
    pub(crate) fn finish(&self, slot: usize, data: &[u8], trailer: &[u8]) -> Result<usize> {
        self.write_outcome(slot, data, trailer)?;
        loop {
            let word = self.word(slot);
            let mut next = word.with_phase(Phase::Done);
            if word.has(InboxWord::ORPHAN) {
                // Nobody is left to collect it.
                self.discard_outcome(slot, word);
                next = word.without_task();
            }
            if self.swap_word(slot, word, next) {
                crash_point!("inbox.done");
                return Ok(word.writer());
            }
        }
    }

    #[inline]
    fn write_outcome(&self, slot: usize, data: &[u8], trailer: &[u8]) -> Result<()> {
        let inbox = &self.records[slot];
        let len = data.len() + trailer.len();
        if let Some(outcome) = [0; INLINE_OUTCOME_BYTES].get_mut(..len) {
            outcome[..data.len()].copy_from_slice(data);
            outcome[data.len()..].copy_from_slice(trailer);
            store_bytes(inbox.outcome.as_flattened(), outcome);
            inbox.outcome_len.store(len as u64, Release); // Pairs with `long_outcome`.
        } else {
            self.write_long_outcome(inbox, data, trailer)?;
        }
        crash_point!("outcome.written");
        Ok(())
    }

    fn write_long_outcome(&self, inbox: &Inbox, data: &[u8], trailer: &[u8]) -> Result<()> {
        let len = (data.len() + trailer.len()) as u64;
        self.tail.check_limit(len)?;
        let room = self.tail.take(len)?;
        let (extent, padding) = (room.extent, room.padding);

        // The range is recorded before it takes any memory, so that a reaper can find it.
        // Release, all three: pairs with `long_outcome`.
        inbox.outcome_padding.store(padding.0, Release);
        inbox.outcome_offset.store(extent.offset, Release);
        crash_point!("outcome.placed");
        inbox.outcome_len.store(extent.len, Release);
        crash_point!("outcome.located");
        drop(room);

        let copied = self.copy_to_tail(data, trailer, extent, padding);
        if copied.is_err() {
            self.tail.punch(self.tail.range_of(extent, padding));

            // Other workers would wait for this room, and the next try records another range.
            inbox.outcome_len.store(0, Release); // Pairs with `long_outcome`.
        }
        crash_point!("outcome.copied");
        copied
    }

    fn copy_to_tail(
        &self,
        data: &[u8],
        trailer: &[u8],
        extent: Extent,
        padding: Padding,
    ) -> Result<()> {
        // Workers take no lock, so others may be taking memory too. Each looks again after every step.
        for start in (0..extent.len).step_by(BACKING_STEP_BYTES) {
            if start != 0 {
                self.tail.check_limit(extent.len - start)?;
            }
            let end = extent.len.min(start + BACKING_STEP_BYTES as u64);
            self.tail.back(extent, padding, start..end)?;
        }

        let file = self.file.as_file();
        file.write_all_at(data, extent.offset)
            .and_then(|()| file.write_all_at(trailer, extent.offset + data.len() as u64))
            .map_err(|e| Error::os("store the outcome", e))
    }
}

/// What a writer does. From `assign` until `release` or a withdrawal, the inbox is its own.
#[cfg(feature = "dispatch")]
impl Inboxes {
    /// Hands the task at `position` of `round` to `worker`. False unless that is idle in `slot`.
    pub(crate) fn assign(
        &self,
        slot: usize,
        worker: u32,
        writer: usize,
        round: EntryRef,
        position: u32,
    ) -> bool {
        // The sequence in the word makes the swap fail if the slot has changed hands.
        let before = self.change_word(slot, |word| {
            let is_ready = word.phase() == Phase::Idle && self.has_worker(slot, worker);
            is_ready.then_some(word.next_task(writer))
        });
        if before.is_none() {
            return false;
        }
        crash_point!("inbox.filling");

        // Relaxed: published by ASSIGNED.
        let inbox = &self.records[slot];
        inbox.entry.store(round.index as u32, Relaxed);
        inbox.generation.store(round.generation, Relaxed);
        inbox.position.store(position, Relaxed);
        inbox.outcome_len.store(0, Relaxed);
        crash_point!("inbox.filled");

        // If the worker has left meanwhile, the task is lost as if it had left a moment later.
        self.change_word(slot, |word| {
            if word.has(InboxWord::OPEN) {
                Some(word.with_phase(Phase::Assigned))
            } else {
                Some(word.with_phase(Phase::Lost))
            }
        });
        crash_point!("inbox.assigned");
        true
    }

    /// The length of the outcome in a DONE inbox; unchecked. Relaxed: published by DONE.
    pub(crate) fn outcome_len(&self, slot: usize) -> u64 {
        self.records[slot].outcome_len.load(Relaxed)
    }

    /// Copies `part` of the outcome out of a DONE inbox. One that fits the inbox is read whole.
    pub(crate) fn read_outcome(&self, slot: usize, part: Range<u64>) -> Result<Vec<u8>> {
        let inbox = &self.records[slot];
        let len = self.outcome_len(slot);
        if len <= INLINE_OUTCOME_BYTES as u64 {
            let cells = inbox.outcome.as_flattened();
            return Ok(crate::store::format::load_bytes(cells, len));
        }

        let offset = inbox.outcome_offset.load(Relaxed); // Published by DONE.
        let mut bytes = vec![0; (part.end - part.start) as usize];
        let file = self.file.as_file();
        file.read_exact_at(&mut bytes, offset.saturating_add(part.start))
            .map_err(|e| Error::os("read an outcome", e))?;
        Ok(bytes)
    }

    /// Returns the memory of `part` of the long outcome in a DONE inbox to the system.
    pub(crate) fn punch_outcome(&self, slot: usize, part: Range<u64>) {
        if let Some((extent, _)) = self.long_outcome(slot, self.word(slot))
            && self.tail.contains(extent)
            && let Some(end) = extent.offset.checked_add(part.end.min(extent.len))
        {
            self.tail
                .punch(extent.offset.saturating_add(part.start)..end);
        }
    }

    /// Makes an inbox IDLE again, after its `word` has shown that the task has ended.
    pub(crate) fn release(&self, slot: usize, word: InboxWord) {
        self.discard_outcome(slot, word);
        self.change_word(slot, |word| Some(word.without_task()));
        crash_point!("inbox.collected");
    }

    /// Leaves an open inbox IDLE if it is in the phase `from`, which takes back a task that has not
    /// started, and returns true. Given a writer's slot, it also marks the worker as stalled.
    pub(crate) fn reset(&self, slot: usize, from: Phase, doubter: Option<usize>) -> bool {
        let before = self.change_word(slot, |word| {
            let next = doubter.map_or(word.without_task(), |writer| word.stalled(writer));
            (word.phase() == from && word.has(InboxWord::OPEN)).then_some(next)
        });
        crash_point!("inbox.reset");
        before.is_some()
    }

    /// Gives a running task `flag`.
    pub(crate) fn stop(&self, slot: usize, flag: u64) {
        self.change_word(slot, |word| {
            (word.phase() == Phase::Running).then(|| word.with_flags(flag))
        });
        crash_point!("inbox.stopped");
    }
}
