//! The slots: one for each attached handle.
//!
//! A slot is clean, or dirty with its byte of the file locked (alive), or dirty and unlocked
//! (dead). Attaching locks a clean slot and then marks it dirty; detaching does the reverse. A kill
//! in between leaves it clean and unlocked. Only a reaper makes a dead slot clean again.

use std::ops::Range;

use super::file::StoreFile;
use crate::Key;
use crate::store::format::{Slot, SlotWord};
use crate::sys::records::Records;
use crate::sys::sync::{Acquire, Relaxed, Release};
use crate::sys::{crash_point, liveness};

#[derive(Clone)]
pub(crate) struct Slots {
    records: Records<Slot>,
    file: StoreFile,
}

impl Slots {
    pub(crate) fn new(records: Records<Slot>, file: StoreFile) -> Self {
        Self { records, file }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.records.len()
    }

    #[inline]
    pub(crate) fn record(&self, slot: usize) -> &Slot {
        &self.records[slot]
    }

    /// The slots that have ever been attached.
    #[inline]
    pub(crate) fn used(&self) -> Range<usize> {
        // Relaxed: a slot raises it before doing anything that another process could react to.
        let used = self.file.status().slots_used.load(Relaxed);
        0..self.len().min(used as usize)
    }

    pub(crate) fn word(&self, slot: usize) -> SlotWord {
        // Acquire: pairs with the releases that attach, own, detach and reap the slot.
        SlotWord(self.records[slot].word.load(Acquire))
    }

    /// Whether a handle has the slot's lock. It takes the kernel a step for each lock on the file.
    pub(crate) fn is_locked(&self, slot: usize) -> bool {
        liveness::is_held(self.file.as_file(), slot as u64)
    }

    /// False only for the dead and the detached. One of those can seem alive for a moment, while
    /// another process tries its slot.
    pub(crate) fn is_alive(&self, slot: usize, incarnation: u64) -> bool {
        if slot >= self.len() || !self.is_locked(slot) {
            return false;
        }
        let word = self.word(slot);
        word.has(SlotWord::DIRTY) && word.incarnation() == incarnation
    }

    /// Marks a clean slot as dirty, and returns its new word. The caller has locked it.
    pub(crate) fn occupy(&self, slot: usize, flags: u64) -> SlotWord {
        let slots_used = &self.file.status().slots_used;
        slots_used.fetch_max(slot as u32 + 1, Relaxed); // Published by the word.
        crash_point!("attach.counted");

        let word = self.word(slot).next_incarnation(flags);
        self.records[slot].word.store(word.0, Release); // Pairs with `word`.
        crash_point!("attach.dirty");
        word
    }

    /// Marks the caller's own slot as clean.
    pub(crate) fn vacate(&self, slot: usize) {
        // Release: pairs with `word` in the next to attach.
        let word = &self.records[slot].word;
        word.fetch_and(!(SlotWord::DIRTY | SlotWord::OWNS), Release);
        crash_point!("detach.clean");
    }

    /// Marks a dead handle's slot as clean. What it owned stays on record.
    pub(crate) fn mark_reaped(&self, slot: usize) {
        // Release: pairs with `word` in the next to attach.
        self.records[slot].word.fetch_and(!SlotWord::DIRTY, Release);
        crash_point!("reap.clean");
    }

    /// Sets how many successes the writer in `slot` wants to be rung for.
    #[cfg(feature = "dispatch")]
    pub(crate) fn set_quorum(&self, slot: usize, quorum: u32) {
        // Relaxed: ordered by the fence with which the writer arms its doorbell next.
        self.records[slot].quorum.store(quorum, Relaxed);
        crash_point!("quorum.set");
    }

    /// Counts an outcome for the writer in `slot`. Returns whether that has all that it waits for.
    #[inline]
    pub(crate) fn count_towards_quorum(&self, slot: usize) -> bool {
        let Some(record) = self.records.get(slot) else {
            return false;
        };
        // Relaxed: the count is a hint, as the writer also looks on a timer.
        let quorum = &record.quorum;
        let before = quorum.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        crash_point!("quorum.counted");
        !before.is_ok_and(|left| left > 1)
    }
}

/// What a handle notes about itself for `stat`. Relaxed throughout: it is only for display.
impl Slots {
    pub(crate) fn note_attached(&self, slot: usize, now_ms: u64) {
        let record = &self.records[slot];
        record.pid.store(std::process::id(), Relaxed);
        record.attached_at_ms.store(now_ms, Relaxed);
        record.holding_since_ms.store(0, Relaxed);
        record.waiting_since_ms.store(0, Relaxed);
        crash_point!("attach.described");
    }

    #[inline]
    pub(crate) fn note_holding(&self, slot: usize, now_ms: u64) {
        self.records[slot].holding_since_ms.store(now_ms, Relaxed);
        crash_point!("pin.dated");
    }

    #[inline]
    pub(crate) fn note_waiting(&self, slot: usize, key: Key, now_ms: u64) {
        let record = &self.records[slot];
        record.waiting_for.store(key);
        record.waiting_since_ms.store(now_ms, Relaxed);
        crash_point!("wait.described");
    }

    #[inline]
    pub(crate) fn note_not_waiting(&self, slot: usize) {
        self.records[slot].waiting_since_ms.store(0, Relaxed);
        crash_point!("wait.ended");
    }
}
